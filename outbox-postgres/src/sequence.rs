//! Whether a table's sequence gives a later row a higher id, which key order rests on.

use txoutbox_core::Result;
use txoutbox_sql::database::Database;
use txoutbox_sql::holes;
use txoutbox_sql::owner::Owner;

use crate::postgres::Postgres;

/// Why it may not, and the fix. For a consumer, the table is that of its received rows.
pub(crate) async fn fault(database: &Database<Postgres>) -> Result<Option<String>> {
    let is_outbox = database.owner == Owner::Outbox;
    let relation = database.name(database.owner.table_suffix());
    // The statements are among the outbox's.
    let database = &database.for_owner(Owner::Outbox);
    match database.column("sequence_settings_fault", &holes![relation = &*relation]).await?.pop() {
        Some(fault) => Ok(Some(fault)),
        // A published row is not ordered with any other.
        None => behind(database, &relation, is_outbox).await,
    }
}

/// Says so if `relation` has ids that the sequence has yet to give.
pub(crate) async fn behind(
    database: &Database<Postgres>,
    relation: &str,
    only_unpublished: bool,
) -> Result<Option<String>> {
    let Some(sequence) = database.column::<String>("doubtful_sequence", &holes![relation]).await?.pop()
    else {
        return Ok(None);
    };
    Ok(database.column("sequence_behind", &holes![relation, sequence, only_unpublished]).await?.pop())
}
