//! Real Debezium and our CDC, on the same rows.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use txoutbox::kafka::event_from;
use txoutbox::kafka::rdkafka::message::{Headers, Message, OwnedMessage};
use txoutbox::postgres::{Adoption, CdcStore, PgOutbox, create_slot, remove_slot};

use crate::brokers::{KafkaTopic, relay};
use crate::load::{KEYS, Order, PAYLOAD, Pg, drain, numbers_from, unique, variable};
use crate::report::Report;

const OUR_CDC: &str = "--source cdc --source-table outboxevent --preset debezium";
/// With this count the engine runs until it is dropped, and confirms its slot often.
const ENDLESS: u64 = i64::MAX as u64;

/// Debezium's table, with a slot for each of us, and a topic for its rows.
async fn prepared() -> Result<(Pg, String, KafkaTopic)> {
    let pg = Pg::new().await?;
    let aggregate = unique().replace("bench", "Order");
    pg.sql(
        "CREATE TABLE outboxevent (id uuid PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
         type varchar(255) NOT NULL, payload jsonb); CREATE PUBLICATION debezium FOR TABLE outboxevent",
    )
    .await?;
    pg.sql("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')").await?;
    create_slot(&PgOutbox::default(), &pg.pool, Some(&Adoption::new("outboxevent"))).await?;
    let topic = KafkaTopic::new(format!("outbox.event.{aggregate}")).await?;
    Ok((pg, aggregate, topic))
}

/// The same with only Debezium's slot.
pub(crate) async fn alone() -> Result<(Pg, KafkaTopic)> {
    let (pg, _, topic) = prepared().await?;
    remove_slot(&PgOutbox::default(), &pg.pool, false).await?;
    Ok((pg, topic))
}

fn java_arguments(pg: &Pg, rows: u64, converter: &str, brokers: &str) -> Result<[String; 9]> {
    let classpath = variable("BENCH_DEBEZIUM_CLASSPATH")?;
    let quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=error";
    Ok([
        quiet,
        "-XX:+UseParallelGC",
        "-cp",
        &classpath,
        "Engine",
        &pg.url,
        &rows.to_string(),
        converter,
        brokers,
    ]
    .map(str::to_owned))
}

async fn engine(pg: &Pg, rows: u64, converter: &str, brokers: &str) -> Result<Vec<f64>> {
    numbers_from("java", &java_arguments(pg, rows, converter, brokers)?.each_ref().map(String::as_str)).await
}

pub(crate) fn endless(pg: &Pg, brokers: &str) -> Result<tokio::process::Command> {
    let mut command = tokio::process::Command::new("java");
    command.args(java_arguments(pg, ENDLESS, "string", brokers)?);
    Ok(command)
}

pub(crate) async fn rates(report: &mut Report, rows: u64) -> Result<()> {
    for to_kafka in [false, true] {
        let (pg, aggregate, topic) = prepared().await?;
        for from in (0..rows).step_by(1000) {
            let select = format!(
                "SELECT uuidv7(), '{aggregate}', 'k' || n % {KEYS}, 'Paid', {PAYLOAD}::jsonb FROM generate_series({from}, {from} + 999) n"
            );
            pg.sql(&format!("INSERT INTO outboxevent {select}")).await?;
        }
        if to_kafka {
            let (seconds, peak) =
                relay(&pg, &format!("{OUR_CDC} --publish kafka://{}", topic.brokers)).await?;
            topic.check(rows, KEYS).await?;
            report.rate("CDC to Kafka", rows, seconds);
            report.add("CDC to Kafka, memory", "MiB", peak);
            let measured = engine(&pg, rows, "string", &topic.brokers).await?;
            topic.check(rows, KEYS).await?;
            report.rate("Debezium Engine to Kafka", rows, measured[0]);
            report.add("Debezium Engine to Kafka, memory", "MiB", measured[1]);
        } else {
            let store = CdcStore::new(&PgOutbox::default(), pg.pool.clone(), &pg.url)?
                .source_table(Adoption::new("outboxevent"));
            report.rate("CDC", rows, drain(store, rows, Duration::ZERO).await?);
            report.rate("Debezium Engine", rows, engine(&pg, rows, "string", "-").await?[0]);
        }
    }
    Ok(())
}

/// What a consumer of Debezium relies on: the `id` header, the partition, the key and the value.
fn as_seen(messages: Vec<OwnedMessage>) -> Vec<(String, i32, String, String)> {
    let text = |bytes: Option<&[u8]>| format!("{:?}", bytes.map(String::from_utf8_lossy));
    let seen = messages.iter().map(|message| {
        let id =
            message.headers().and_then(|headers| headers.iter().find(|header| header.key == "id")?.value);
        (text(id), message.partition(), text(message.key()), text(message.payload()))
    });
    let mut seen: Vec<_> = seen.collect();
    seen.sort();
    seen
}

/// Fails unless Debezium, our CDC and `adopt` all put the same bytes on the same partitions.
pub(crate) async fn same_bytes() -> Result<()> {
    const ROWS: u64 = 60;
    for converter in ["string", "json", "json-with-schemas"] {
        let (pg, aggregate, topic) = prepared().await?;
        let rows = format!(
            r#"INSERT INTO outboxevent SELECT md5(n::text)::uuid, '{aggregate}', (ARRAY['42', 'é😀 "', '', E'a\\\n\x1f\x7f'])[n % 4 + 1] || repeat('k', n / 8), 'Paid',
               (ARRAY['{{"a":1}}', '{{"b": [], "a": null, "é": "\"\\/\u001f😀"}}', '"text"', '1.50', NULL])[n % 5 + 1]::jsonb
               FROM generate_series(1, {ROWS}) n; DELETE FROM outboxevent"#
        );
        pg.sql(&rows).await?;
        engine(&pg, ROWS, converter, &topic.brokers).await?;
        let theirs = as_seen(topic.read(ROWS).await?);
        let publish = format!("--converter {converter} --publish kafka://{}", topic.brokers);
        for source in [OUR_CDC, "--preset debezium"] {
            if source != OUR_CDC {
                PgOutbox::default().adopt(&pg.pool, &Adoption::new("outboxevent")).await?;
                pg.sql(&rows).await?;
            }
            relay(&pg, &format!("{source} {publish}")).await?;
            let ours = as_seen(topic.read(ROWS).await?);
            let difference = ours.iter().zip(&theirs).find(|(ours, theirs)| ours != theirs);
            ensure!(
                difference.is_none(),
                "with {converter} and {source}, we and Debezium differ: {difference:?}"
            );
        }
        eprintln!("{converter}: the same as Debezium, by CDC and by adopt");
    }
    Ok(())
}

async fn debezium_passes_now(pg: &Pg) -> Result<()> {
    let now: String = sqlx::query_scalar("SELECT pg_current_wal_lsn()::text").fetch_one(&pg.pool).await?;
    let passed =
        "SELECT confirmed_flush_lsn >= $1::pg_lsn FROM pg_replication_slots WHERE slot_name = 'debezium'";
    while !sqlx::query_scalar::<_, bool>(passed).bind(&now).fetch_one(&pg.pool).await? {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// The manual's cutover, by both ways in, while a writer goes on.
pub(crate) async fn cutover() -> Result<()> {
    const WRITTEN_KEYS: u64 = 7;
    for source in [OUR_CDC, "--preset debezium"] {
        let (pg, aggregate, topic) = prepared().await?;
        remove_slot(&PgOutbox::default(), &pg.pool, false).await?;
        let written = AtomicU64::new(0);
        let stop = AtomicBool::new(false);
        let writer = async {
            while !stop.load(SeqCst) {
                let n = written.load(SeqCst);
                let row =
                    format!("uuidv7(), '{aggregate}', 'k' || n % {WRITTEN_KEYS}, 'Paid', {PAYLOAD}::jsonb");
                pg.sql(&format!("INSERT INTO outboxevent SELECT {row} FROM (SELECT {n} AS n) one")).await?;
                written.store(n + 1, SeqCst);
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            anyhow::Ok(())
        };
        let publish = format!("{source} --publish kafka://{}", topic.brokers);
        let overlap = async {
            debezium_passes_now(&pg).await?;
            let outbox = PgOutbox::default();
            let adoption = Adoption::new("outboxevent").skip_existing();
            if source == OUR_CDC {
                create_slot(&outbox, &pg.pool, Some(&adoption)).await?;
            } else {
                outbox.adopt(&pg.pool, &adoption).await?;
            }
            debezium_passes_now(&pg).await?;
            relay(&pg, &publish).await
        };
        let operator = async {
            tokio::select! {
                ended = engine(&pg, ENDLESS, "string", &topic.brokers) => bail!("Debezium ended: {ended:?}"),
                relayed = overlap => relayed?,
            };
            relay(&pg, &publish).await?;
            stop.store(true, SeqCst);
            anyhow::Ok(())
        };
        tokio::try_join!(writer, operator)?;
        relay(&pg, &publish).await?;

        let mut order = Order::new(written.into_inner(), WRITTEN_KEYS);
        let mut seen = HashSet::new();
        let mut repeats = 0;
        while order.left > 0 {
            let message = topic.read(1).await?.remove(0);
            if seen.insert(event_from(&message, None)?.id().to_owned()) {
                order.see(message.payload().unwrap_or_default());
            } else {
                repeats += 1;
            }
        }
        order.check()?;
        eprintln!("cutover with {source}: {} events in order, {repeats} of them twice", seen.len());
    }
    Ok(())
}
