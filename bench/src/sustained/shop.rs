//! The writers and the effect, which are the same for every outbox. The peers include this file.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use sqlx::{PgConnection, PgPool};
use tokio::time::{Instant, sleep, sleep_until};

const WRITERS: i64 = 20;
const KEYS: i64 = 1000;
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
/// The writers wait while this many messages have no effect yet, so that no backlog grows.
const MOST_BACKLOG: i64 = 5000;

pub(crate) fn now_micros() -> i64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64
}

/// The business update. It returns the payload: 256 bytes as JSON, with the key, its number and the time.
pub(crate) async fn sell(connection: &mut PgConnection, key: i64) -> Result<String> {
    let update =
        sqlx::query_scalar("UPDATE accounts SET written = written + 1 WHERE k = $1 RETURNING written");
    let number: i64 = update.bind(key).fetch_one(connection).await?;
    Ok(format!("{:x<254}", format!("{key} {number} {} ", now_micros())))
}

/// A key's row counts only its next numbers, so a message that is lost, repeated or early stops it for good.
pub(crate) async fn apply(
    connection: &mut PgConnection,
    payloads: impl IntoIterator<Item = impl AsRef<[u8]>>,
) -> Result<()> {
    let mut columns: [Vec<i64>; 3] = Default::default();
    for payload in payloads {
        let mut parts = str::from_utf8(payload.as_ref())?.trim_start_matches('"').split(' ');
        for column in &mut columns {
            column.push(parts.next().context("a short payload")?.parse()?);
        }
    }
    let [keys, numbers, times] = columns;
    let update = match (&keys[..], &numbers[..], &times[..]) {
        ([key], [number], [time]) => {
            sqlx::query("UPDATE totals SET applied = $2, sent = $3 WHERE k = $1 AND applied + 1 = $2").bind(key).bind(number).bind(time)
        }
        _ => sqlx::query(
            "UPDATE totals t SET applied = applied + count, sent = e.sent
             FROM (SELECT k, count(*), min(n) AS first, min(sent) AS sent FROM unnest($1::bigint[], $2::bigint[], $3::bigint[]) e(k, n, sent) GROUP BY k) e
             WHERE t.k = e.k AND applied + 1 = first",
        )
        .bind(&keys)
        .bind(&numbers)
        .bind(&times),
    };
    Ok(update.execute(connection).await.map(drop)?)
}

/// Calls `commit` with one key after another, at the rate in the table `pace`, where -1 is no limit. It ends only
/// with an error.
pub(crate) async fn write<F: Future<Output = Result<()>> + Send>(
    pool: &PgPool,
    commit: impl Fn(i64) -> F + Clone + Send + 'static,
) -> Result<()> {
    let rate = Arc::new(AtomicI64::new(0));
    let mut writers = tokio::task::JoinSet::<Result<()>>::new();
    for writer in 0..WRITERS {
        let rate = Arc::clone(&rate);
        let commit = commit.clone();
        writers.spawn(async move {
            let mut keys = (writer..KEYS).step_by(WRITERS as usize).cycle();
            let mut next = Instant::now();
            loop {
                match rate.load(Relaxed) {
                    0 => {
                        (
                            sleep(LOOK_INTERVAL.mul_f64((1 + writer) as f64 / WRITERS as f64)).await,
                            next = Instant::now(),
                        )
                            .0
                    }
                    rate => {
                        if rate > 0 {
                            next += Duration::from_secs_f64(WRITERS as f64 / rate as f64);
                            sleep_until(next).await;
                        }
                        commit(keys.next().unwrap_or_default()).await?;
                    }
                }
            }
        });
    }
    let allowed = "SELECT CASE WHEN waits AND (SELECT sum(written) FROM accounts) - (SELECT sum(applied) FROM totals) > $1 THEN 0 ELSE rate END FROM pace";
    loop {
        rate.store(sqlx::query_scalar(allowed).bind(MOST_BACKLOG).fetch_one(pool).await?, Relaxed);
        tokio::select! { ended = writers.join_next() => return ended.context("no writer")??, () = sleep(2 * LOOK_INTERVAL) => {} }
    }
}
