//! A broker's URL and settings as its client takes them, for a publisher or a source.

use anyhow::{Context, Result};

use crate::config::{Route, Tls};
use crate::secrets::{Secret, Url, Watched};

const ACCEPT_LOSS: &str = "accept_loss";

/// Reads a broker's URL, and refuses an option that its client would ignore.
pub(crate) fn url(secret: &Secret) -> Result<Url> {
    let url = secret.url()?;
    // These clients ignore an option that they do not know. HTTP's query is the receiver's, and Kafka checks its own.
    let heeded: Option<&[&str]> = match url.scheme.as_str() {
        "stdout" | "nats" | "tls" => Some(&[]),
        "redis" | "rediss" | "valkey" | "valkeys" | "sns" => Some(&[ACCEPT_LOSS]),
        "amqp" | "amqps" => Some(&[
            "heartbeat",
            "connection_timeout",
            "channel_max",
            "frame_max",
            "auth_mechanism",
            ACCEPT_LOSS,
        ]),
        _ => None,
    };
    if let Some(heeded) = heeded {
        for (name, value) in options(&url.text) {
            if !heeded.contains(&name.as_str()) {
                return Err(txoutbox_core::url_options::unknown(&name).into());
            }
            anyhow::ensure!(
                name != ACCEPT_LOSS || matches!(&*value, "true" | "false"),
                "{ACCEPT_LOSS} is true or false"
            );
        }
    }
    Ok(url)
}

/// The options of a URL, or of each in a list. A `+` stays what it is, as it must in a password or a path.
fn options(urls: &str) -> Vec<(String, String)> {
    let (scheme, _) = urls.split_once(':').unwrap_or_default();
    let next_server = format!(",{scheme}://");
    let queries = urls.split(&next_server).filter_map(|url| url.split_once('?')).map(|(_, query)| query);
    let parse = |query: &str| {
        Vec::from_iter(url::form_urlencoded::parse(query.replace('+', "%2B").as_bytes()).into_owned())
    };
    queries.flat_map(parse).collect()
}

#[cfg(any(feature = "rabbitmq", feature = "sns"))]
pub(crate) fn accepts_loss(url: &str) -> bool {
    options(url).iter().any(|(name, value)| name == ACCEPT_LOSS && value == "true")
}

/// Adds what the client for this URL is built from. Other brokers' sections may name secrets that are not there.
pub(crate) async fn watch(route: &Route, watched: &mut Watched) -> Result<()> {
    fn add_kafka_properties(properties: &toml::Table, watched: &mut Watched) {
        for (name, value) in properties {
            match (value.clone().try_into(), value) {
                (Ok(Secret::Text(path)), _) if name.ends_with("location") => watched.paths.push(path),
                (Ok(secret), _) => watched.secrets.push(secret),
                (_, toml::Value::Table(nested)) => add_kafka_properties(nested, watched),
                _ => {}
            }
        }
    }

    route.publish.read(txoutbox::Reading::Routine).await?;
    let url = route.publish.url()?;
    let route = route.clone();
    let tls = match url.scheme.as_str() {
        "http" | "https" => {
            let http = route.http.unwrap_or_default();
            watched
                .secrets
                .extend(http.headers.into_values().chain(http.bearer_token).chain(http.signing_secret));
            http.tls
        }
        "nats" | "tls" => {
            let nats = route.nats.unwrap_or_default();
            watched.secrets.extend([nats.token, nats.nkey, nats.credentials].into_iter().flatten());
            nats.tls
        }
        "amqp" | "amqps" => route.rabbitmq.unwrap_or_default().tls,
        "kafka" => {
            let locations = options(&url.text).into_iter().filter(|(name, _)| name.ends_with("location"));
            watched.paths.extend(locations.map(|(_, path)| path));
            add_kafka_properties(&route.kafka.unwrap_or_default(), watched);
            None
        }
        _ => None,
    };
    if let Some(tls) = tls {
        watched.secrets.extend([Some(tls.ca), tls.certificate, tls.key].into_iter().flatten());
    }
    watched.secrets.push(route.publish);
    Ok(())
}

pub(crate) fn reveal(secret: Option<&Secret>) -> Result<Option<String>> {
    secret.map(Secret::reveal).transpose()
}

fn client_identity(tls: &Tls) -> Result<Option<(String, String)>> {
    match (reveal(tls.certificate.as_ref())?, reveal(tls.key.as_ref())?) {
        (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
        (None, None) => Ok(None),
        _ => anyhow::bail!("a client certificate needs both `certificate` and `key`"),
    }
}

pub(crate) fn rustls_config(tls: &Tls) -> Result<txoutbox::http::rustls::ClientConfig> {
    let authorities = Some(tls.ca.reveal()?);
    let identity = client_identity(tls)?;
    let config = txoutbox_tls::Tls { authorities, identity, ..Default::default() }.config();
    config.context("check `tls`; to read a file, write ca = { file = \"path\" }")
}

#[cfg(feature = "nats")]
pub(crate) fn nats(settings: crate::config::Nats) -> Result<txoutbox::nats::async_nats::ConnectOptions> {
    use txoutbox::nats::{NatsPublisher, async_nats::ConnectOptions};
    let mut options = match &settings.tls {
        // The default options would read the system's authorities, of which there may be none.
        Some(tls) => (ConnectOptions::new().connection_timeout(NatsPublisher::CONNECT_TIMEOUT))
            .require_tls(true)
            .tls_client_config(rustls_config(tls)?),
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
    Ok(options)
}

#[cfg(feature = "rabbitmq")]
pub(crate) fn rabbitmq(
    url: &str,
    settings: &crate::config::RabbitMq,
) -> Result<impl Fn() -> txoutbox::rabbitmq::lapin::tcp::OwnedTLSConfig + use<>> {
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
    Ok(tls)
}

/// `kafka://host:port,host:port?property=value`
#[cfg(feature = "kafka")]
pub(crate) fn kafka(
    url: &str,
    properties: Option<&toml::Table>,
) -> Result<txoutbox::kafka::rdkafka::ClientConfig> {
    use txoutbox::kafka::rdkafka::ClientConfig;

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

    let rest = url.strip_prefix("kafka://").unwrap_or_default();
    let brokers = rest.split('?').next().unwrap_or_default();
    let brokers = brokers.trim_end_matches('/').replace("kafka://", "");
    anyhow::ensure!(
        !brokers.contains(['@', '/']),
        "write Kafka's URL as kafka://host:port; credentials go under [kafka] in the config file"
    );
    let mut config = ClientConfig::new();
    add(&mut config, "", properties.unwrap_or(&toml::Table::new()))?;
    config.extend(options(url));
    if !brokers.is_empty() {
        config.set("bootstrap.servers", brokers);
    }
    Ok(config)
}

/// `AWS_MSK_IAM` is the name that Java's client has for that mechanism. To librdkafka it is OAUTHBEARER.
#[cfg(feature = "kafka")]
pub(crate) async fn kafka_tokens(
    config: &mut txoutbox::kafka::rdkafka::ClientConfig,
) -> Result<Option<txoutbox::Rotating<txoutbox::kafka::Token>>> {
    let is_msks =
        |name: &&str| config.get(name).is_some_and(|value| value.eq_ignore_ascii_case("AWS_MSK_IAM"));
    let Some(name) = ["sasl.mechanism", "sasl.mechanisms"].into_iter().find(is_msks) else { return Ok(None) };
    config.set(name, "OAUTHBEARER");
    if config.get("security.protocol").is_none() {
        config.set("security.protocol", "SASL_SSL");
    }
    #[cfg(feature = "kafka-msk-iam")]
    return Ok(Some(txoutbox::kafka::msk_iam_tokens().await?));
    #[cfg(not(feature = "kafka-msk-iam"))]
    anyhow::bail!("AWS_MSK_IAM needs a build with the feature kafka-msk-iam")
}
