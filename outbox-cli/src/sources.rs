//! From `--from` and `--topic` to a consumer's sources.

use anyhow::{Result, bail, ensure};
use txoutbox::Source;

use crate::brokers;
use crate::config::Settings;
use crate::secrets::Url;
use crate::values::Start;

#[cfg_attr(
    not(all(feature = "kafka", feature = "nats")),
    allow(unused, unreachable_code, reason = "a build may lack brokers")
)]
pub(crate) async fn connect(settings: &Settings) -> Result<Vec<Box<dyn Source>>> {
    let topics: std::collections::BTreeSet<_> =
        settings.receiving.topics.iter().flatten().map(|topic| topic.trim()).collect();
    let Some(from) = &settings.receiving.from else {
        ensure!(
            topics.is_empty() && settings.receiving.start.is_none() && settings.receiving.id_header.is_none(),
            "--topic, --start and --id-header need --from"
        );
        return Ok(Vec::new());
    };
    let Url { text: url, scheme } = brokers::url(from)?;
    let is_latest = settings.receiving.start == Some(Start::Latest);
    ensure!(!topics.is_empty() && !topics.contains(""), "--from needs --topic NAME");
    ensure!(
        !is_latest || !matches!(&*scheme, "amqp" | "amqps" | "sqs"),
        "--start latest is for a log; a queue has no history to pass over"
    );
    let source: Box<dyn Source> = match scheme.as_str() {
        #[cfg(feature = "kafka")]
        "kafka" => {
            use txoutbox::kafka::KafkaSource;
            let mut config = brokers::kafka(&url, settings.kafka.as_ref())?;
            let mut source = match brokers::kafka_tokens(&mut config).await? {
                Some(tokens) => KafkaSource::with_tokens(&config, tokens)?,
                None => KafkaSource::new(&config)?,
            };
            for topic in topics {
                source = source.topic(topic);
            }
            if settings.receiving.share_group == Some(true) {
                source = source.share_group();
            }
            Box::new(if is_latest { source.start_at_latest() } else { source })
        }
        #[cfg(feature = "nats")]
        "nats" | "tls" => {
            use txoutbox::nats::NatsSource;
            let mut source =
                NatsSource::connect_with(&url, brokers::nats(settings.nats.clone().unwrap_or_default())?)
                    .await?;
            for subject in topics {
                source = source.subject(subject);
            }
            Box::new(if is_latest { source.start_at_latest() } else { source })
        }
        #[cfg(feature = "rabbitmq")]
        "amqp" | "amqps" => {
            use txoutbox::rabbitmq::RabbitMqSource;
            let tls = brokers::rabbitmq(&url, &settings.rabbitmq.clone().unwrap_or_default())?;
            // One source for each, so that a missing queue does not stop the others.
            let tls = std::sync::Arc::new(tls);
            let one = |queue| {
                let tls = std::sync::Arc::clone(&tls);
                Ok(Box::new(RabbitMqSource::connect_with(&url, move || tls())?.queue(queue)) as _)
            };
            return topics.into_iter().map(one).collect();
        }
        #[cfg(feature = "redis")]
        "redis" | "rediss" | "valkey" | "valkeys" => {
            let one = |stream| {
                let source = txoutbox::redis::RedisSource::connect(&url, stream)?;
                Ok(Box::new(if is_latest { source.start_at_latest() } else { source }) as _)
            };
            return topics.into_iter().map(one).collect();
        }
        #[cfg(feature = "sqs")]
        "sqs" if url.trim_end_matches('/') == "sqs:" => {
            let one = async |queue| Ok(Box::new(txoutbox::sqs::SqsSource::from_env(queue).await?) as _);
            return futures::future::try_join_all(topics.into_iter().map(str::to_owned).map(one)).await;
        }
        _ => bail!(
            "--from must be kafka://host:port, nats://host:port, amqp(s)://…, redis(s)://… or just sqs://, and its feature must be in this build"
        ),
    };
    Ok(vec![source])
}
