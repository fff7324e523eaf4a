//! Engines that speak PostgreSQL's protocol, and hand out ids in another order.

use txoutbox_core::Result;
use txoutbox_sql::database::Database;
use txoutbox_sql::holes;

use crate::postgres::Postgres;

/// What each has in its `version()`, and what to say of it.
const ENGINES: [(&str, &str); 2] = [
    (
        "CockroachDB",
        "CockroachDB does not promise ids that rise in commit order, so a key can go out of order; it is not supported",
    ),
    (
        "-YB-",
        "YugabyteDB caches ids for each connection, so a key can go out of order; start every yb-tserver with \
         --ysql_sequence_cache_minval=1, and leave the sequence at CACHE 1",
    ),
];

pub(crate) async fn fault(database: &Database<Postgres>) -> Result<Option<String>> {
    for mut record in database.pool.query_as_it_is(&database.sql("engine", &[])?).await? {
        let version: String = record.first()?;
        if let Some((_, fault)) = ENGINES.iter().find(|(mark, _)| version.contains(mark)) {
            return Ok(Some((*fault).to_owned()));
        }
    }
    let relation = database.name(database.owner.table_suffix());
    let is_distributed = database.exists("has_citus", &[]).await?
        && database.exists("is_distributed", &holes![relation = &*relation]).await?;
    Ok(is_distributed.then(|| {
        format!(
            "{relation} is a distributed Citus table, and each node has its own range of ids, so a key can go out \
             of order; keep it on the coordinator, with undistribute_table"
        )
    }))
}
