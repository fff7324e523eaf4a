//! The statements that run in a writer's transaction.

use std::collections::BTreeSet;

use txoutbox_core::store::{Delivery, NewRow};
use txoutbox_core::{Error, ErrorKind, Result, Uuid};

use crate::Table;
use crate::dialect::{Dialect, epoch_micros, join, micros, quoted};
use crate::drivers::{Param, Statement, Transaction};

/// Within SQLite's limit on parameters, and MariaDB's on a packet even beside the largest payload.
const STATEMENT_ROWS: usize = 2000;
const STATEMENT_BYTES: usize = 4 << 20;
/// A message this close to its time cannot be cancelled, because a relay may be reading it.
const CANCEL_MARGIN_MICROS: &str = "100000";

/// In sorted order, so that two calls cannot deadlock, and before the rows get their ids.
pub(crate) async fn lock_keys<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    rows: &[NewRow],
) -> Result<()> {
    let keys = Vec::from_iter(rows.iter().filter_map(NewRow::effective_order_key).collect::<BTreeSet<_>>());
    match D::lock_keys(table, &keys).filter(|_| !keys.is_empty()) {
        Some(sql) => transaction.run_unprepared(&sql).await,
        None => Ok(()),
    }
}

pub(crate) async fn insert<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    rows: &[NewRow],
) -> Result<()> {
    let may_repeat = rows.iter().any(|row| row.id_was_chosen);
    let undoable = may_repeat && rows.len() > 1;
    if undoable {
        transaction.run_unprepared("SAVEPOINT txoutbox_enqueue").await?;
    }
    let (mut rest, mut repeated) = (rows, false);
    while !rest.is_empty() && !repeated {
        let (statement, count) = insert_statement::<D>(table, rest, may_repeat);
        repeated = !inserted(transaction.run(statement).await, count)?;
        rest = &rest[count..];
    }
    if undoable {
        if repeated {
            transaction.run_unprepared("ROLLBACK TO SAVEPOINT txoutbox_enqueue").await?;
        }
        transaction.run_unprepared("RELEASE SAVEPOINT txoutbox_enqueue").await?;
    }
    if repeated {
        let which =
            if let [row] = rows { format!("the event id {}", row.event_id) } else { "an event id".into() };
        let message =
            format!("{which} is already in {table}, so nothing was enqueued; give each event its own");
        return Err(Error::new(ErrorKind::Duplicate, message));
    }
    Ok(())
}

/// Whether an `INSERT` of `count` rows met no duplicate.
pub(crate) fn inserted(result: Result<u64>, count: usize) -> Result<bool> {
    match result {
        Err(error) if error.kind() == ErrorKind::Duplicate => Ok(false),
        result => Ok(result? == count as u64),
    }
}

/// The statement for as many of the rows as fit, and how many that is.
fn insert_statement<D: Dialect>(table: &Table, rows: &[NewRow], may_repeat: bool) -> (Statement, usize) {
    let (mut statement, mut tuples, mut bytes) = (Statement::new(), Vec::new(), 0);
    for NewRow { event, order_key, delivery, .. } in rows.iter().take(STATEMENT_ROWS) {
        let headers = (!event.headers().is_empty()).then(|| serde_json::json!(event.headers()).to_string());
        bytes += event.payload().map_or(0, |payload| payload.len()) + headers.as_ref().map_or(0, String::len);
        let values = [
            D::cast(statement.bind::<D>(event.id()), "event_id"),
            statement.bind::<D>(event.topic()),
            statement.bind::<D>(event.key()),
            statement.bind::<D>(order_key.as_deref()),
            statement.bind::<D>(event.event_type()),
            D::cast(statement.bind::<D>(Param::Text(headers)), "headers"),
            statement.bind::<D>(Param::Bytes(event.payload().cloned())),
            match *delivery {
                Some(Delivery::At(time)) => D::from_epoch(&statement.bind::<D>(epoch_micros(time))),
                Some(Delivery::After(delay)) => D::from_now(&statement.bind::<D>(micros(delay))),
                None => "NULL".to_owned(),
            },
        ];
        tuples.push(format!("({})", join(values)));
        if bytes >= STATEMENT_BYTES {
            break;
        }
    }
    statement.recurs = tuples.len() <= 4;
    let sql = format!(
        "INSERT INTO {} (event_id, topic, message_key, order_key, event_type, headers, payload, deliver_at) \
         VALUES {} {}",
        quoted::<D>(table, ""),
        join(&tuples),
        if may_repeat { D::IGNORE_DUPLICATE } else { "" }
    );
    (statement.with_sql(sql), tuples.len())
}

pub(crate) async fn cancel<D: Dialect>(
    table: &Table,
    transaction: &mut impl Transaction<D>,
    event_id: Uuid,
) -> Result<bool> {
    let mut statement = Statement::new();
    let sql = format!(
        "DELETE FROM {} WHERE event_id = {} AND published_at IS NULL AND {} > {}",
        quoted::<D>(table, ""),
        D::cast(statement.bind::<D>(event_id.to_string().as_str()), "event_id"),
        // MariaDB's DELETE takes no alias.
        D::deliver_at().replace("o.deliver_at", "deliver_at"),
        D::from_now(CANCEL_MARGIN_MICROS)
    );
    Ok(transaction.run(statement.with_sql(sql)).await? > 0)
}
