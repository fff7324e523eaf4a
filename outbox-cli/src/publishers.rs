//! From `--publish` URLs and routes to a publisher.

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use futures::TryFutureExt;
use txoutbox::http::HttpPublisher;
use txoutbox::layer::{CloudEvents, time_header};
use txoutbox::{Layered, Publisher, Router};

use crate::brokers::{self, reveal, rustls_config};
use crate::config::{Http, Route, Settings};
use crate::database::Database;
use crate::error::usage;
use crate::secrets::{Url, Watched};
use crate::stdout::StdoutPublisher;

/// The routes, each with the broker sections that apply to it. `--publish` takes the topics that no route does.
fn listed(settings: &Settings) -> Vec<Route> {
    let completed = settings.routes.iter().flatten().cloned().map(|own| {
        let top = settings.route_to(&own.publish);
        Route {
            kafka: own.kafka.or(top.kafka),
            http: own.http.or(top.http),
            nats: own.nats.or(top.nats),
            rabbitmq: own.rabbitmq.or(top.rabbitmq),
            ..own
        }
    });
    completed.chain(settings.publishing.publish.iter().map(|url| settings.route_to(url))).collect()
}

/// A route's topics, and its publisher, which follows its secrets.
pub(crate) struct Routed {
    pub topics: Vec<String>,
    pub publisher: Box<dyn Publisher>,
}

pub(crate) async fn routes(settings: &Settings) -> Result<Vec<Routed>> {
    let mut routes = Vec::new();
    let mut has_kafka = false;
    for route in listed(settings) {
        if route.topics.is_empty()
            || route.topics.iter().any(|topic| topic.trim_end_matches('*').contains('*'))
        {
            return Err(usage("a route needs `topics`: each a name, or a prefix followed by `*`"));
        }
        let mut watched = Watched::default();
        brokers::watch(&route, &mut watched).await?;
        has_kafka |= route.publish.url()?.scheme == "kafka";
        let topics = route.topics.clone();
        let settings = settings.clone();
        let build = move || connect(route.clone(), settings.clone()).map_err(usage);
        let publisher =
            if watched.can_change() { Box::new(watched.follow(build).await?) } else { build().await? };
        routes.push(Routed { topics, publisher });
    }
    if !has_kafka
        && (settings.publishing.hot_key_transactions == Some(true) || settings.publishing.converter.is_some())
    {
        return Err(usage("--hot-key-transactions and --converter apply only to kafka://"));
    }
    Ok(routes)
}

pub(crate) async fn build(settings: &Settings) -> Result<Arc<dyn Publisher>> {
    let mut routes = routes(settings).await?;
    if let Some(only) = routes.pop_if(|_| settings.routes.as_ref().is_none_or(Vec::is_empty)) {
        return Ok(only.publisher.into());
    }
    if routes.is_empty() {
        return Err(usage("no broker is named; give --publish URL, or [[routes]] in the config file"));
    }
    Ok(Arc::new(router(routes)))
}

pub(crate) fn router(routes: Vec<Routed>) -> Router {
    let mut router = Router::new();
    for route in routes {
        router = router.route(route.topics, route.publisher);
    }
    router
}

async fn connect(route: Route, settings: Settings) -> Result<Box<dyn Publisher>> {
    let Url { text: url, scheme } = brokers::url(&route.publish)?;
    let mut publisher: Box<dyn Publisher> = match scheme.as_str() {
        "stdout" => Box::new(StdoutPublisher::default()),
        "inbox" => Box::new(intake(&url, &settings).await?),
        "http" | "https" => {
            let publisher = http(&url, route.http.unwrap_or_default())?;
            Box::new(match (settings.consumer(), settings.receiving.concurrency) {
                // The consumer keeps to the number. One topic gets only three quarters of the publisher's.
                (Some(_), Some(requests)) => {
                    publisher.escape_headers().concurrency(requests.saturating_mul(2))
                }
                (Some(_), None) => publisher.escape_headers(),
                (None, _) => publisher,
            })
        }
        #[cfg(feature = "kafka")]
        "kafka" => Box::new(kafka(&url, route.kafka.as_ref(), &settings).await?),
        #[cfg(feature = "nats")]
        "nats" | "tls" => {
            let options = brokers::nats(route.nats.unwrap_or_default())?;
            Box::new(txoutbox::nats::NatsPublisher::connect_with(&url, options).await?)
        }
        #[cfg(feature = "rabbitmq")]
        "amqp" | "amqps" => {
            let own = route.rabbitmq.unwrap_or_default();
            let publisher =
                txoutbox::rabbitmq::RabbitMqPublisher::connect_with(&url, brokers::rabbitmq(&url, &own)?)?;
            let publisher = publisher.exchange(own.exchange.as_deref().unwrap_or_default())?;
            Box::new(if brokers::accepts_loss(&url) { publisher.accept_loss() } else { publisher })
        }
        #[cfg(feature = "redis")]
        "redis" | "rediss" | "valkey" | "valkeys" => {
            Box::new(txoutbox::redis::RedisPublisher::connect(&url)?)
        }
        #[cfg(feature = "sns")]
        "sns" => {
            let account = url["sns:".len()..].split('?').next().unwrap_or_default().trim_matches('/');
            let publisher = txoutbox::sns::SnsPublisher::from_env(account).await?;
            Box::new(if brokers::accepts_loss(&url) { publisher.accept_loss() } else { publisher })
        }
        #[cfg(feature = "sqs")]
        "sqs" if url.trim_end_matches('/') == "sqs:" => {
            Box::new(txoutbox::sqs::SqsPublisher::from_env().await?)
        }
        _ => anyhow::bail!(
            "the broker's URL must be kafka://host:port, nats://host:port, amqp(s)://…, http(s)://…, redis(s)://…, \
             sns://ACCOUNT_ID, inbox:NAME, or just sqs:// or stdout:, and its feature must be in this build"
        ),
    };
    if let Some(source) = settings.publishing.cloudevents.as_deref().map(str::trim) {
        publisher = Box::new(Layered::new(publisher).layer(match scheme.as_str() {
            "kafka" => CloudEvents::kafka(source)?,
            "nats" | "tls" => CloudEvents::nats(source)?,
            "amqp" | "amqps" => CloudEvents::rabbitmq(source)?,
            "http" | "https" | "stdout" | "inbox" => CloudEvents::http(source)?,
            _ => anyhow::bail!("CloudEvents has no binding for {scheme}://; leave out --cloudevents"),
        }));
    }
    if settings.consumer().is_some() && scheme.starts_with("http") {
        publisher = Box::new(Layered::new(publisher).layer(CloudEvents::rebind_to_http));
    }
    if settings.publishing.time_header == Some(true) {
        publisher = Box::new(Layered::new(publisher).layer(time_header));
    }
    Ok(publisher)
}

fn http(url: &str, section: Http) -> Result<HttpPublisher> {
    let mut publisher = HttpPublisher::connect(url)?;
    for (name, value) in &section.headers {
        publisher = publisher.header(name, &value.reveal()?)?;
    }
    if let Some(token) = reveal(section.bearer_token.as_ref())? {
        publisher = publisher.bearer_token(&token)?;
    }
    if let Some(secret) = reveal(section.signing_secret.as_ref())? {
        publisher = publisher.signing_secret(&secret)?;
    }
    if let Some(statuses) = section.rejecting {
        publisher = publisher.rejecting(statuses)?;
    }
    if let Some(tls) = &section.tls {
        publisher = publisher.tls(rustls_config(tls)?)?;
    }
    if let Some(requests) = section.concurrency {
        publisher = publisher.concurrency(requests);
    }
    Ok(publisher)
}

/// `inbox:billing,shipping`.
async fn intake(url: &str, settings: &Settings) -> Result<txoutbox::Intake> {
    ensure!(settings.pattern().is_none(), "inbox: delivers within one outbox, and takes no pattern");
    let names =
        url.strip_prefix("inbox:").unwrap_or_default().trim_start_matches("//").split(',').map(str::trim);
    let names: std::collections::BTreeSet<_> = names.collect();
    for name in &names {
        txoutbox::limits::check_name("consumer name", name)
            .map_err(|fault| anyhow!("{fault}, as in inbox:billing,shipping"))?;
        ensure!(!name.contains('?'), "inbox: takes no options");
        ensure!(settings.consumer() != Some(name), "a consumer cannot deliver to itself");
    }
    Ok(Database::open(settings, false).await?.table.intake(&Vec::from_iter(names)))
}

#[cfg(feature = "kafka")]
async fn kafka(
    url: &str,
    properties: Option<&toml::Table>,
    settings: &Settings,
) -> Result<txoutbox::kafka::KafkaPublisher> {
    use txoutbox::kafka::{self, KafkaPublisher};

    use crate::values::Converter;
    let mut config = brokers::kafka(url, properties)?;
    let mut publisher = match brokers::kafka_tokens(&mut config).await? {
        Some(tokens) => KafkaPublisher::with_tokens(&config, tokens)?,
        None => KafkaPublisher::new(&config)?,
    };
    if settings.publishing.hot_key_transactions == Some(true) {
        publisher = publisher.hot_key_transactions();
    }
    Ok(match (settings.shape.preset, settings.publishing.converter) {
        (None, _) => publisher,
        (_, Some(Converter::Json)) => publisher.debezium(kafka::Converter::Json),
        (_, Some(Converter::JsonWithSchemas)) => publisher.debezium(kafka::Converter::JsonWithSchemas),
        (_, Some(Converter::String) | None) => publisher.debezium(kafka::Converter::String),
    })
}
