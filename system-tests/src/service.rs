//! Writes each event's number and key to the table `effects`. The payload `abort` ends the process.
//! Its lease and timeout are short, unless `DEFAULT_TIMES` is set.

use std::time::Duration;

use txoutbox::mysql::{MySqlOutbox, MySqlTx};
use txoutbox::postgres::{self, PgOutbox, PgTx, PooledTransaction};
use txoutbox::{Event, Source, kafka, nats, rabbitmq, sqs};

/// Kafka's `topic` may be several, with commas between them.
async fn source(from: &str, topic: &str) -> anyhow::Result<Box<dyn Source>> {
    Ok(match from.split_once("://") {
        Some(("kafka", brokers)) => {
            Box::new(topic.split(',').fold(kafka::KafkaSource::connect(brokers)?, kafka::KafkaSource::topic))
        }
        Some(("nats", _)) => Box::new(nats::NatsSource::connect(from).await?.subject(topic)),
        Some(("amqp", _)) => Box::new(rabbitmq::RabbitMqSource::connect(from)?.queue(topic)),
        _ => Box::new(sqs::SqsSource::from_env(topic).await?),
    })
}

#[tokio::main(flavor = "multi_thread", worker_threads = 2)]
pub(crate) async fn run(from: &str, topic: &str) -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let url = std::env::var("DATABASE_URL")?;
    let source = source(from, topic).await?;
    macro_rules! consume {
        ($outbox:ty, $pool:expr, |$tx:ident: $transaction:ty, $n:ident, $key:ident| $insert:expr) => {{
            let handler = async |$tx: &mut $transaction, event: Event| {
                if event.payload().is_some_and(|payload| payload == "abort") {
                    std::process::abort();
                }
                let $n = event.json::<i64>()?;
                let $key = event.key();
                $insert.await?;
                anyhow::Ok(())
            };
            let mut consumer = <$outbox>::default().consumer($pool, topic).from(source).on(handler).batch(5);
            if std::env::var_os("DEFAULT_TIMES").is_none() {
                consumer = consumer.lease(Duration::from_secs(2)).publish_timeout(Duration::from_secs(2));
            }
            consumer.max_attempts(1).run_until(std::future::pending()).await?
        }};
    }
    const INSERT: &str = "INSERT INTO effects (n, k) VALUES ($1, $2)";
    if !url.starts_with("postgres") {
        consume!(MySqlOutbox, sqlx::MySqlPool::connect_lazy(&url)?, |tx: MySqlTx, n, key| {
            sqlx::query("INSERT INTO effects (n, k) VALUES (?, ?)").bind(n).bind(key).execute(&mut **tx)
        });
    } else if url.contains("target_session_attrs") {
        consume!(PgOutbox, postgres::pool(&url, 10)?, |tx: PooledTransaction, n, key| tx
            .execute(INSERT, &[&n, &key]));
    } else {
        consume!(PgOutbox, sqlx::PgPool::connect_lazy(&url)?, |tx: PgTx, n, key| {
            sqlx::query(INSERT).bind(n).bind(key).execute(&mut **tx)
        });
    }
    Ok(())
}
