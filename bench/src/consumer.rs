//! From Kafka into PostgreSQL, with a handler that updates one row, beside the same statements with nothing around them.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use futures::future::try_join_all;
use sqlx::postgres::PgPoolOptions;
use sqlx::{PgConnection, PgPool};
use txoutbox::kafka::KafkaSource;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::postgres::{PgOutbox, PgTx};
use txoutbox::{Event, Uuid};

use crate::brokers::{KafkaTopic, filled, relay};
use crate::load::{KEYS, Pg, numbers_from, peak_memory, unique, variable};
use crate::report::Report;

const CONSUMER: &str = "shipping";
const CLIENTS: u64 = 8;
const WAIT: Duration = Duration::from_millis(5);
const ONE: &str = "one event in a transaction";
const MANY: &str = "100 in a transaction";
const TOGETHER: &str = "100 in a statement";
const WAITING: &str = "a handler that waits 5 ms";

/// Spares the database the question whether all is done, until it may be.
static UPDATED: AtomicI64 = AtomicI64::new(0);

/// Event `n` has the key `n % KEYS`. Its row counts it only if it is the next of that key.
async fn update(connection: &mut PgConnection, numbers: &[i64]) -> Result<()> {
    UPDATED.fetch_add(numbers.len() as i64, Relaxed);
    let update = match numbers {
        [n] => sqlx::query("UPDATE totals SET next = next + 1000 WHERE k = $1 % 1000 AND next = $1").bind(n),
        _ => sqlx::query(
            "UPDATE totals SET next = next + 1000 * count FROM (SELECT min(n) AS first, count(*) FROM unnest($1::bigint[]) n GROUP BY n % 1000) e
             WHERE k = first % 1000 AND next = first",
        )
        .bind(numbers),
    };
    Ok(update.execute(connection).await.map(drop)?)
}

fn number(event: &Event) -> Result<i64> {
    Ok(str::from_utf8(event.payload().and_then(|payload| payload.get(1..11)).context("a short payload")?)?
        .parse()?)
}

/// A process of its own, so that its memory can be told. It prints the seconds from its first event to its last
/// commit, and its peak memory in MiB.
pub(crate) async fn process(url: &str, topic: &str, way: &str, concurrency: u32) -> Result<()> {
    static FIRST: std::sync::OnceLock<Instant> = std::sync::OnceLock::new();
    let pool = PgPoolOptions::new().max_connections(concurrency + 3).connect(url).await?;
    let rows: i64 = sqlx::query_scalar("SELECT rows FROM expected").fetch_one(&pool).await?;
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", variable("TEST_KAFKA_BROKERS")?).set("group.id", unique());
    let source = KafkaSource::new(&config)?.topic(topic);
    let consumer =
        PgOutbox::default().consumer(pool.clone(), CONSUMER).from(source).backlog_metrics(false).id_from(
            |_| {
                FIRST.get_or_init(Instant::now);
                None
            },
        );
    let waits = way == WAITING;
    let consumer = match way {
        TOGETHER => consumer.on_batch(async |tx: &mut PgTx, events: Vec<Event>| {
            update(tx, &events.iter().map(number).collect::<Result<Vec<_>>>()?).await
        }),
        _ => consumer.on(async move |tx: &mut PgTx, event: Event| {
            if waits {
                tokio::time::sleep(WAIT).await;
            }
            update(tx, &[number(&event)?]).await
        }),
    };
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let consumer = consumer.batch(if matches!(way, ONE | WAITING) { 1 } else { 100 });
    let running = tokio::spawn(consumer.run_until(stopped.map(drop)));
    while !running.is_finished() && (UPDATED.load(Relaxed) < rows || !is_done(&pool, rows).await?) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let seconds = FIRST.get().map(|first| first.elapsed().as_secs_f64());
    drop(stop);
    running.await??;
    ensure!(is_done(&pool, rows).await?, "events were missing, repeated or out of order");
    println!("{} {}", seconds.context("no event came")?, peak_memory("self")?);
    Ok(())
}

async fn is_done(pool: &PgPool, rows: i64) -> Result<bool> {
    Ok(sqlx::query_scalar("SELECT min(next) >= $1 FROM totals").bind(rows).fetch_one(pool).await?)
}

async fn database(rows: u64) -> Result<Pg> {
    let pg = Pg::new().await?;
    pg.sql(&format!(
        "CREATE TABLE totals (k bigint PRIMARY KEY, next bigint) WITH (fillfactor = 20); INSERT INTO totals SELECT k, k FROM generate_series(0, {KEYS} - 1) k;
         ANALYZE totals; CREATE TABLE expected AS SELECT {rows}::bigint AS rows"
    ))
    .await
    .map(|()| pg)
}

/// Each client has keys of its own, and prepares its statements. With `staged` it also does what the intake
/// and the relay do for each thousand: inserts the rows, reads them and deletes them.
async fn bare(rows: u64, way: &'static str, staged: bool) -> Result<f64> {
    let pg = database(rows).await?;
    let size = if way == ONE { 1 } else { 100 };
    // The ids, names and topic are like the consumer's, because their order and length cost the indexes.
    let all_ids = Arc::from_iter((0..rows).map(|_| Uuid::now_v7().to_string()));
    let began = Instant::now();
    let client = |client: u64, pool: PgPool, all_ids: Arc<[String]>| async move {
        let own_name = format!("{}{client}", &CONSUMER[1..]);
        let mut connection = pool.acquire().await?;
        let own = Vec::from_iter((client..rows).step_by(CLIENTS as usize).map(|n| n as i64));
        for numbers in own.chunks(1000) {
            let ids: Vec<_> = numbers.iter().map(|&n| all_ids[n as usize].as_str()).collect();
            let mut received = Vec::new();
            if staged {
                let insert = "INSERT INTO outbox_received (consumer, event_id, stamp, shard, bytes, topic, message_key, order_key, payload)
                              SELECT $1, id, n, 0, 256, $5, 'k' || n % 1000, 'k' || n % 1000, payload FROM unnest($2::text[], $3::bigint[], $4::bytea[]) e(id, n, payload)
                              WHERE id NOT IN (SELECT event_id FROM outbox_inbox WHERE consumer = $6 AND event_id = ANY($2)) ON CONFLICT DO NOTHING";
                let payloads = vec![vec![b'x'; 256]; ids.len()];
                sqlx::query(insert)
                    .bind(&own_name)
                    .bind(&ids)
                    .bind(numbers)
                    .bind(payloads)
                    .bind(unique())
                    .bind(CONSUMER)
                    .execute(&mut *connection)
                    .await?;
                let read = sqlx::query_scalar::<_, i64>(
                    "SELECT * FROM outbox_received WHERE consumer = $1 AND state = 0 ORDER BY state, id LIMIT 1000",
                );
                received = read.bind(&own_name).fetch_all(&mut *connection).await?;
            }
            for (numbers, ids) in numbers.chunks(size).zip(ids.chunks(size)) {
                let mut tx = sqlx::Connection::begin(&mut *connection).await?;
                sqlx::query("INSERT INTO outbox_inbox (consumer, event_id) SELECT $1, unnest($2::text[])")
                    .bind(CONSUMER)
                    .bind(ids)
                    .execute(&mut *tx)
                    .await?;
                for numbers in numbers.chunks(if way == TOGETHER { size } else { 1 }) {
                    update(&mut tx, numbers).await?;
                }
                tx.commit().await?;
            }
            if staged {
                sqlx::query("DELETE FROM outbox_received WHERE id = ANY($1)")
                    .bind(received)
                    .execute(&mut *connection)
                    .await?;
            }
        }
        anyhow::Ok(())
    };
    for result in
        try_join_all((0..CLIENTS).map(|n| tokio::spawn(client(n, pg.pool.clone(), Arc::clone(&all_ids)))))
            .await?
    {
        result?;
    }
    ensure!(is_done(&pg.pool, rows as i64).await?, "the bare statements missed a row");
    Ok(began.elapsed().as_secs_f64())
}

pub(crate) async fn from_kafka(report: &mut Report, rows: u64) -> Result<()> {
    let program = std::env::current_exe()?.display().to_string();
    for (way, rows, concurrency) in [
        (ONE, rows / 5, 8),
        (MANY, rows, 8),
        (TOGETHER, 2 * rows, 8),
        (WAITING, rows / 25, 8),
        (WAITING, rows / 10, 32),
    ] {
        let topic = KafkaTopic::new(unique()).await?;
        relay(&filled(&topic.name, rows, KEYS).await?, &format!("--publish kafka://{}", topic.brokers))
            .await?;
        let pg = database(rows).await?;
        let arguments = ["--consume", &pg.url, &topic.name, way, &concurrency.to_string()];
        let [seconds, peak] = numbers_from(&program, &arguments).await?[..] else {
            anyhow::bail!("the consumer printed no figures")
        };
        if way == WAITING {
            report.rate(&format!("consumer, {way}, {concurrency} at once"), rows, seconds);
            continue;
        }
        report.rate(&format!("consumer, {way}"), rows, seconds);
        report.add(&format!("consumer, {way}, memory"), "MiB", peak);
        report.rate(&format!("bare SQL, {way}"), rows, bare(rows, way, true).await?);
        report.rate(&format!("bare SQL of the handlers alone, {way}"), rows, bare(rows, way, false).await?);
    }
    Ok(())
}
