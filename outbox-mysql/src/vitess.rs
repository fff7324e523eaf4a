use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::{Pool, Table};

use crate::dialect::MySql;

/// The shards of a Vitess keyspace that serve now, as database names such as `shop:-80`. `pool` leads to vtgate.
///
/// Each has an outbox of its own. To migrate or relay it, connect to vtgate with that name as the database.
pub async fn vitess_shards(pool: &impl Pool<MySql>, keyspace: &str) -> Result<Vec<String>> {
    let sql = MySql::statements().fill("vitess_shards", &Table::default(), &[])?;
    let records = pool.query_as_it_is(&sql).await.map_err(|error| {
        if error.kind() == ErrorKind::Other && format!("{error:#}").contains("VITESS_SHARDS") {
            Error::new(ErrorKind::Config, "only Vitess has shards, and this server is not vtgate")
        } else {
            error
        }
    })?;
    let mut shards = Vec::new();
    for mut record in records {
        if let Some(shard) = record.first::<String>()?.strip_prefix(&format!("{keyspace}/")) {
            shards.push(format!("{keyspace}:{shard}"));
        }
    }
    shards.sort_unstable();
    Ok(shards)
}
