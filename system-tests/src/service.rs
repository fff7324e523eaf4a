//! Writes each event's number and key to the table `effects`. The payload `abort` ends the process.

use std::time::Duration;

use txoutbox::mysql::{MySqlOutbox, MySqlTx};
use txoutbox::postgres::{PgOutbox, PgTx};
use txoutbox::{Event, Source, kafka, nats, rabbitmq, sqs};

async fn source(from: &str, topic: &str) -> anyhow::Result<Box<dyn Source>> {
    Ok(match from.split_once("://") {
        Some(("kafka", brokers)) => Box::new(kafka::KafkaSource::connect(brokers)?.topic(topic)),
        Some(("nats", _)) => Box::new(nats::NatsSource::connect(from).await?.subject(topic)),
        Some(("amqp", _)) => Box::new(rabbitmq::RabbitMqSource::connect(from)?.queue(topic)),
        _ => Box::new(sqs::SqsSource::from_env(topic).await?),
    })
}

#[tokio::main(flavor = "multi_thread", worker_threads = 2)]
pub(crate) async fn run(from: &str, topic: &str) -> anyhow::Result<()> {
    let (url, source) = (std::env::var("DATABASE_URL")?, source(from, topic).await?);
    macro_rules! consume {
        ($outbox:ty, $pool:ty, $transaction:ty, $insert:literal) => {{
            let handler = async |tx: &mut $transaction, event: Event| {
                if event.payload().is_some_and(|payload| payload == "abort") {
                    std::process::abort();
                }
                sqlx::query($insert).bind(event.json::<i64>()?).bind(event.key()).execute(&mut **tx).await?;
                anyhow::Ok(())
            };
            let consumer =
                <$outbox>::default().consumer(<$pool>::connect_lazy(&url)?, topic).from(source).on(handler);
            let consumer =
                consumer.lease(Duration::from_secs(2)).publish_timeout(Duration::from_secs(2)).batch(5);
            consumer.max_attempts(1).run_until(std::future::pending()).await
        }};
    }
    Ok(match url.starts_with("postgres") {
        true => consume!(PgOutbox, sqlx::PgPool, PgTx, "INSERT INTO effects (n, k) VALUES ($1, $2)"),
        false => consume!(MySqlOutbox, sqlx::MySqlPool, MySqlTx, "INSERT INTO effects (n, k) VALUES (?, ?)"),
    }?)
}
