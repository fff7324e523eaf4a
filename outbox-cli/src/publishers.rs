//! From `--publish` URLs and routes to a publisher.

use std::sync::Arc;

use anyhow::{Context, Result};
use txoutbox::http::HttpPublisher;
use txoutbox::{Publisher, Router};

use crate::config::{Http, Route, Settings, Tls};
use crate::stdout::StdoutPublisher;
use crate::usage;
use crate::values::Secret;

/// Each route's topics and publisher. `--publish` takes the topics that no route does.
pub(crate) async fn routes(settings: &Settings) -> Result<Vec<(Vec<String>, Box<dyn Publisher>)>> {
    let rest = settings.publish.clone().map(|publish| Route {
        topics: vec!["*".to_owned()],
        publish,
        kafka: None,
        http: None,
        nats: None,
        rabbitmq: None,
    });
    let (mut routes, mut has_kafka) = (Vec::new(), false);
    for route in settings.routes.iter().flatten().cloned().chain(rest) {
        if route.topics.is_empty()
            || route.topics.iter().any(|topic| topic.trim_end_matches('*').contains('*'))
        {
            return Err(usage("a route needs `topics`: each a name, or a prefix followed by `*`"));
        }
        has_kafka |= route.publish.url()?.1 == "kafka";
        routes.push((route.topics.clone(), connect(route, settings).await.map_err(usage)?));
    }
    if !has_kafka && (settings.hot_key_transactions == Some(true) || settings.converter.is_some()) {
        return Err(usage("--hot-key-transactions and --converter apply only to kafka://"));
    }
    Ok(routes)
}

pub(crate) async fn build(settings: &Settings) -> Result<Arc<dyn Publisher>> {
    let mut routes = routes(settings).await?;
    if let Some((_, only)) = routes.pop_if(|_| settings.routes.is_none()) {
        return Ok(only.into());
    }
    if routes.is_empty() {
        return Err(usage("no broker is named; give --publish URL, or [[routes]] in the config file"));
    }
    Ok(Arc::new(
        routes.into_iter().fold(Router::new(), |router, (topics, publisher)| router.route(topics, publisher)),
    ))
}

async fn connect(route: Route, settings: &Settings) -> Result<Box<dyn Publisher>> {
    let (url, scheme) = route.publish.url()?;
    // These clients ignore an option that they do not know. HTTP's query is the receiver's, and Kafka checks its own.
    let heeded: Option<&[&str]> = match scheme.as_str() {
        "stdout" | "nats" | "tls" => Some(&[]),
        "amqp" | "amqps" => {
            Some(&["heartbeat", "connection_timeout", "channel_max", "frame_max", "auth_mechanism"])
        }
        _ => None,
    };
    let mut options = url::form_urlencoded::parse(url.split_once('?').unwrap_or_default().1.as_bytes());
    if let Some((name, _)) = heeded.and_then(|heeded| options.find(|(name, _)| !heeded.contains(&&**name))) {
        return Err(txoutbox_core::url_options::unknown(&name).into());
    }
    Ok(match scheme.as_str() {
        "stdout" => Box::new(StdoutPublisher::default()),
        "http" | "https" => Box::new(http(&url, route.http.or(settings.http.clone()).unwrap_or_default())?),
        #[cfg(feature = "kafka")]
        "kafka" => {
            Box::new(kafka::connect(&url, route.kafka.as_ref().or(settings.kafka.as_ref()), settings)?)
        }
        #[cfg(feature = "nats")]
        "nats" | "tls" => {
            Box::new(nats(&url, route.nats.or(settings.nats.clone()).unwrap_or_default()).await?)
        }
        #[cfg(feature = "rabbitmq")]
        "amqp" | "amqps" => {
            Box::new(rabbitmq(&url, route.rabbitmq.or(settings.rabbitmq.clone()).unwrap_or_default())?)
        }
        #[cfg(feature = "sqs")]
        "sqs" if url.trim_end_matches('/') == "sqs:" => {
            Box::new(txoutbox::sqs::SqsPublisher::from_env().await?)
        }
        _ => anyhow::bail!(
            "the broker's URL must be kafka://host:port, nats://host:port, amqp(s)://…, http(s)://…, or just sqs:// \
             or stdout:, and its feature must be in this build"
        ),
    })
}

fn reveal(secret: Option<&Secret>) -> Result<Option<String>> {
    secret.map(Secret::reveal).transpose()
}

fn client_identity(tls: &Tls) -> Result<Option<(String, String)>> {
    match (reveal(tls.certificate.as_ref())?, reveal(tls.key.as_ref())?) {
        (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
        (None, None) => Ok(None),
        _ => anyhow::bail!("a client certificate needs both `certificate` and `key`"),
    }
}

fn rustls_config(tls: &Tls) -> Result<txoutbox::http::rustls::ClientConfig> {
    let (authorities, identity) = (Some(tls.ca.reveal()?), client_identity(tls)?);
    let config = txoutbox_tls::Tls { authorities, identity, ..Default::default() }.config();
    config.context("check `tls`; to read a file, write ca = { file = \"path\" }")
}

fn http(url: &str, settings: Http) -> Result<HttpPublisher> {
    let mut publisher = HttpPublisher::connect(url)?;
    for (name, value) in &settings.headers {
        publisher = publisher.header(name, &value.reveal()?)?;
    }
    if let Some(token) = reveal(settings.bearer_token.as_ref())? {
        publisher = publisher.bearer_token(&token)?;
    }
    if let Some(secret) = reveal(settings.signing_secret.as_ref())? {
        publisher = publisher.signing_secret(&secret)?;
    }
    if let Some(tls) = &settings.tls {
        publisher = publisher.tls(rustls_config(tls)?)?;
    }
    Ok(settings.concurrency.into_iter().fold(publisher, HttpPublisher::concurrency))
}

#[cfg(feature = "nats")]
async fn nats(url: &str, settings: crate::config::Nats) -> Result<txoutbox::nats::NatsPublisher> {
    use txoutbox::nats::{NatsPublisher, async_nats::ConnectOptions};
    let mut options = match &settings.tls {
        Some(tls) => ConnectOptions::new().require_tls(true).tls_client_config(rustls_config(tls)?),
        None => NatsPublisher::default_options()?,
    };
    if let Some(token) = reveal(settings.token.as_ref())? {
        options = options.token(token);
    }
    if let Some(seed) = reveal(settings.nkey.as_ref())? {
        options = options.nkey(seed);
    }
    if let Some(credentials) = reveal(settings.credentials.as_ref())? {
        options = options.credentials(&(credentials + "\n"))?;
    }
    Ok(NatsPublisher::connect_with(url, options).await?)
}

#[cfg(feature = "rabbitmq")]
fn rabbitmq(url: &str, settings: crate::config::RabbitMq) -> Result<txoutbox::rabbitmq::RabbitMqPublisher> {
    use txoutbox::rabbitmq::lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
    anyhow::ensure!(
        settings.tls.is_none() || url.starts_with("amqps:"),
        "RabbitMQ's `tls` needs an amqps:// URL"
    );
    let ca = reveal(settings.tls.as_ref().map(|tls| &tls.ca))?;
    let identity = settings.tls.as_ref().map(client_identity).transpose()?.flatten();
    let tls = move || OwnedTLSConfig {
        cert_chain: ca.clone(),
        identity: identity
            .clone()
            .map(|(pem, key)| OwnedIdentity::PKCS8 { pem: pem.into(), key: key.into() }),
    };
    let publisher = txoutbox::rabbitmq::RabbitMqPublisher::connect_with(url, tls)?;
    Ok(publisher.exchange(settings.exchange.as_deref().unwrap_or_default())?)
}

#[cfg(feature = "kafka")]
mod kafka {
    use anyhow::Result;
    use txoutbox::kafka::rdkafka::ClientConfig;
    use txoutbox::kafka::{self, KafkaPublisher};

    use crate::config::Settings;
    use crate::values::{Converter, Secret};

    /// `kafka://host:port,host:port?property=value`
    pub(super) fn connect(
        url: &str,
        properties: Option<&toml::Table>,
        settings: &Settings,
    ) -> Result<KafkaPublisher> {
        let rest = url.strip_prefix("kafka://").unwrap_or_default();
        let (brokers, query) = rest.split_once('?').unwrap_or((rest, ""));
        let brokers = brokers.trim_end_matches('/').replace("kafka://", "");
        anyhow::ensure!(
            !brokers.contains(['@', '/']),
            "write Kafka's URL as kafka://host:port; credentials go under [kafka] in the config file"
        );
        let mut config = ClientConfig::new();
        add(&mut config, "", properties.unwrap_or(&toml::Table::new()))?;
        config.extend(url::form_urlencoded::parse(query.as_bytes()).into_owned());
        if !brokers.is_empty() {
            config.set("bootstrap.servers", brokers);
        }
        let mut publisher = KafkaPublisher::new(&config)?;
        if settings.hot_key_transactions == Some(true) {
            publisher = publisher.hot_key_transactions();
        }
        Ok(match (settings.preset, settings.converter) {
            (None, _) => publisher,
            (_, Some(Converter::Json)) => publisher.debezium(kafka::Converter::Json),
            (_, Some(Converter::JsonWithSchemas)) => publisher.debezium(kafka::Converter::JsonWithSchemas),
            (_, Some(Converter::String) | None) => publisher.debezium(kafka::Converter::String),
        })
    }

    /// TOML reads an unquoted `sasl.password` as nested tables, so they are joined again.
    fn add(config: &mut ClientConfig, prefix: &str, properties: &toml::Table) -> Result<()> {
        for (name, value) in properties {
            let name = format!("{prefix}{name}");
            match (value.clone().try_into::<Secret>(), value) {
                (Ok(secret), _) => drop(config.set(name, secret.reveal()?)),
                (_, toml::Value::Table(nested)) => add(config, &format!("{name}."), nested)?,
                (_, other) => drop(config.set(name, other.to_string())),
            }
        }
        Ok(())
    }
}
