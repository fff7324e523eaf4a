//! SQL alone, and the peers.

use std::time::Instant;

use anyhow::Result;

use crate::load::{KEYS, Order, Pg, numbers_from, variable};
use crate::report::Report;

/// Our public columns, and the one index that a simple relay needs.
pub(crate) const TEXTBOOK_TABLE: &str = "
    CREATE TABLE textbook (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, event_id uuid NOT NULL UNIQUE DEFAULT uuidv7(),
        topic text NOT NULL, message_key text, event_type text, headers jsonb, payload bytea,
        created_at timestamptz NOT NULL DEFAULT now(), published_at timestamptz);
    CREATE INDEX ON textbook (id) WHERE published_at IS NULL";

pub(crate) async fn sql_alone(report: &mut Report, rows: u64) -> Result<()> {
    let mark = "UPDATE textbook SET published_at = now() WHERE id = ANY($1)";
    for (name, limit, settle) in [
        ("textbook loop", "100 FOR UPDATE SKIP LOCKED", mark),
        ("SQL ceiling, marking", "1000", mark),
        ("SQL ceiling, deleting", "1000", "DELETE FROM textbook WHERE id = ANY($1)"),
    ] {
        let pg = Pg::empty().await?;
        pg.sql(TEXTBOOK_TABLE).await?;
        pg.fill("textbook", "t", rows, KEYS).await?;
        let select = format!(
            "SELECT id, topic, message_key, payload FROM textbook WHERE published_at IS NULL ORDER BY id LIMIT {limit}"
        );
        let mut connection = pg.pool.acquire().await?;
        let mut order = Order::new(rows, KEYS);
        let began = Instant::now();
        while order.left > 0 {
            let mut transaction = sqlx::Connection::begin(&mut *connection).await?;
            let batch: Vec<(i64, String, String, Vec<u8>)> =
                sqlx::query_as(sqlx::AssertSqlSafe(&*select)).fetch_all(&mut *transaction).await?;
            batch.iter().for_each(|row| order.see(&row.3));
            sqlx::query(settle)
                .bind(Vec::from_iter(batch.iter().map(|row| row.0)))
                .execute(&mut *transaction)
                .await?;
            transaction.commit().await?;
        }
        order.check()?;
        report.rate(name, rows, began.elapsed().as_secs_f64());
    }
    Ok(())
}

pub(crate) async fn peers(report: &mut Report, rows: u64) -> Result<()> {
    for (suffix, delay) in [("", "0"), (", 2 ms acknowledgement", "2")] {
        for (name, peer) in [("oxide-outbox", "oxide"), ("obix", "obix")] {
            let arguments =
                [&*Pg::empty().await?.url, &variable("BENCH_PEER_SOURCES")?, &rows.to_string(), delay];
            report.rate(
                &format!("{name}{suffix}"),
                rows,
                numbers_from(&format!("target/peers/{peer}"), &arguments).await?[0],
            );
        }
    }
    Ok(())
}
