//! What runs in a writer's transaction.

use std::collections::BTreeSet;

use txoutbox_core::store::{Delivery, NewRow};
use txoutbox_core::{Error, ErrorKind, Event, Result};

use crate::dialect::Dialect;
use crate::drivers::Transaction;
use crate::holes;
use crate::operations::{epoch_micros, micros};
use crate::statement::{Statement, Value};
use crate::table::Table;

/// Within SQLite's limit on parameters, and MariaDB's on a packet even beside the largest payload.
const STATEMENT_ROWS: usize = 2000;
const STATEMENT_BYTES: usize = 4 << 20;

/// Locks the keys in sorted order, so that two calls cannot deadlock, and before the rows get their ids.
pub(crate) async fn lock_keys<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    rows: &[NewRow],
) -> Result<()> {
    let keys = Vec::from_iter(rows.iter().filter_map(NewRow::effective_order_key).collect::<BTreeSet<_>>());
    let none = keys.is_empty();
    let sql = D::statements().fill("lock_keys", table, &holes![key = keys])?;
    if none { Ok(()) } else { transaction.run_if_any(&sql).await }
}

pub(crate) async fn insert<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    rows: &[NewRow],
) -> Result<()> {
    insert_or_undo(table, transaction, rows).await.map_err(|error| {
        if error.kind() != ErrorKind::Duplicate {
            error
        } else if format!("{error:#}").contains(D::EVENT_ID_INDEX) {
            let which = if let [row] = rows {
                format!("the event id {}", row.event_id)
            } else {
                "an event id".into()
            };
            let message =
                format!("{which} is already in {table}, so nothing was enqueued; give each event its own");
            Error::new(ErrorKind::Duplicate, message)
        } else {
            let message = format!(
                "the event is new, but {table} has a row with another of its values; run `outbox doctor`"
            );
            Error::new(ErrorKind::Other, message).with_source(error)
        }
    })
}

/// The message is laid out as PostgreSQL's second migration describes.
pub(crate) async fn emit<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    rows: &[NewRow; 1],
) -> Result<()> {
    let [NewRow { event, order_key, delivery: None, .. }] = rows else {
        return insert(table, transaction, rows).await;
    };
    let headers = headers_json(event);
    let texts = (event.topic(), event.key(), order_key, event.event_type(), &headers);
    let mut message = [rows[0].event_id.as_bytes(), serde_json::json!(texts).to_string().as_bytes()].concat();
    if let Some(payload) = event.payload() {
        message.push(0);
        message.extend_from_slice(payload);
    }
    if transaction.run(D::statements().bind("emit_checked", table, &holes![message = &*message])?).await? > 0
    {
        return Ok(());
    }
    let holes = holes![
        event_id = event.id(),
        topic = event.topic(),
        message_key = event.key(),
        order_key = order_key.as_deref(),
        event_type = event.event_type(),
        headers,
        payload = event.payload().map(|payload| &payload[..]),
    ];
    transaction.run(D::statements().bind("emit", table, &holes)?).await.map(drop)
}

fn headers_json(event: &Event) -> Option<String> {
    (!event.headers().is_empty()).then(|| serde_json::json!(event.headers()).to_string())
}

async fn insert_or_undo<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    rows: &[NewRow],
) -> Result<()> {
    if !rows.iter().any(|row| row.id_was_chosen) {
        return insert_all(table, transaction, rows).await;
    }
    // One row is tried without a savepoint. If it is passed over, only an error can tell why.
    if rows.len() == 1 && transaction.run(statement::<D>(table, rows, true)?.0).await? == 1 {
        return Ok(());
    }
    transaction.run_unprepared("SAVEPOINT txoutbox_enqueue").await?;
    let result = insert_all(table, transaction, rows).await;
    match &result {
        Err(error) if error.kind() != ErrorKind::Duplicate => return result,
        Err(_) => transaction.run_unprepared("ROLLBACK TO SAVEPOINT txoutbox_enqueue").await?,
        Ok(()) => {}
    }
    transaction.run_unprepared("RELEASE SAVEPOINT txoutbox_enqueue").await.and(result)
}

async fn insert_all<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    mut rows: &[NewRow],
) -> Result<()> {
    while !rows.is_empty() {
        let (statement, count) = statement::<D>(table, rows, false)?;
        if transaction.run(statement).await? != count as u64 {
            let message = format!("{table} did not take every row; look for a trigger or a rule on it");
            return Err(Error::new(ErrorKind::Other, message));
        }
        rows = &rows[count..];
    }
    Ok(())
}

/// The statement for as many of the rows as fit, and how many that is.
fn statement<D: Dialect>(
    table: &Table,
    rows: &[NewRow],
    pass_over_repeats: bool,
) -> Result<(Statement, usize)> {
    let mut headers = Vec::new();
    let mut bytes = 0;
    for NewRow { event, .. } in rows.iter().take(STATEMENT_ROWS) {
        let json = headers_json(event);
        bytes += event.payload().map_or(0, |payload| payload.len()) + json.as_ref().map_or(0, String::len);
        headers.push(json);
        if bytes >= STATEMENT_BYTES {
            break;
        }
    }
    let rows = &rows[..headers.len()];
    let holes = holes![
        event_id = Value::each(rows, |row| row.event.id()),
        topic = Value::each(rows, |row| row.event.topic()),
        message_key = Value::each(rows, |row| row.event.key()),
        order_key = Value::each(rows, |row| row.order_key.as_deref()),
        event_type = Value::each(rows, |row| row.event.event_type()),
        headers,
        payload = Value::each(rows, |row| row.event.payload().map(|payload| &payload[..])),
        at = Value::each(rows, |row| if let Some(Delivery::At(time)) = row.delivery {
            Some(epoch_micros(time))
        } else {
            None
        }),
        after = Value::each(rows, |row| if let Some(Delivery::After(delay)) = row.delivery {
            Some(micros(delay))
        } else {
            None
        }),
        pass_over_repeats,
    ];
    let statement = D::statements().bind("enqueue", table, &holes)?;
    Ok((Statement { recurs: rows.len() <= 4, ..statement }, rows.len()))
}
