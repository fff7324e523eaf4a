//! A broker's section that has credentials serves one server, so that no server is sent another's secret.

use std::collections::BTreeSet;

use anyhow::Result;

use super::sections::{Route, Tls};
use super::settings::Settings;
use crate::error::usage;
use crate::secrets::{Secret, Url};

/// Kafka's properties that begin like this say who the client is.
const KAFKA_LOGINS: [&str; 5] = ["sasl", "ssl.key", "ssl.certificate", "ssl_key", "ssl_certificate"];

#[derive(Clone, Copy)]
pub(super) enum Section {
    Http,
    Kafka,
    Nats,
    RabbitMq,
}

impl Section {
    pub(super) const ALL: [Self; 4] = [Self::Http, Self::Kafka, Self::Nats, Self::RabbitMq];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Kafka => "kafka",
            Self::Nats => "nats",
            Self::RabbitMq => "rabbitmq",
        }
    }

    fn applies_to(self, scheme: &str) -> bool {
        match self {
            Self::Http => matches!(scheme, "http" | "https"),
            Self::Kafka => scheme == "kafka",
            Self::Nats => matches!(scheme, "nats" | "tls"),
            Self::RabbitMq => matches!(scheme, "amqp" | "amqps"),
        }
    }

    /// `None` if the route lacks this section. Any header may be an API key.
    fn has_credentials(self, route: &Route) -> Option<bool> {
        Some(match self {
            Self::Http => {
                let http = route.http.as_ref()?;
                http.bearer_token.is_some()
                    || http.signing_secret.is_some()
                    || !http.headers.is_empty()
                    || has_identity(http.tls.as_ref())
            }
            Self::Kafka => has_kafka_login("", route.kafka.as_ref()?),
            Self::Nats => {
                let nats = route.nats.as_ref()?;
                nats.token.is_some()
                    || nats.nkey.is_some()
                    || nats.credentials.is_some()
                    || has_identity(nats.tls.as_ref())
            }
            Self::RabbitMq => has_identity(route.rabbitmq.as_ref()?.tls.as_ref()),
        })
    }
}

fn has_identity(tls: Option<&Tls>) -> bool {
    tls.is_some_and(|tls| tls.certificate.is_some() || tls.key.is_some())
}

fn has_kafka_login(prefix: &str, properties: &toml::Table) -> bool {
    properties.iter().any(|(name, value)| {
        let name = format!("{prefix}{name}");
        KAFKA_LOGINS.iter().any(|login| name.starts_with(login))
            || value.as_table().is_some_and(|nested| has_kafka_login(&format!("{name}."), nested))
    })
}

/// A URL that takes a section which is not its own.
struct Destination<'a> {
    /// Where it is written. The URL itself may be a secret.
    place: String,
    url: &'a Secret,
    /// `None` if the URL cannot be read here, so that it may lead anywhere.
    servers: Option<BTreeSet<String>>,
}

impl Destination<'_> {
    fn is_same_as(&self, other: &Self) -> bool {
        self.url == other.url || self.servers.is_some() && self.servers == other.servers
    }
}

/// The scheme, host and port of a URL, or of each in a list.
fn servers(url: &str, scheme: &str) -> Option<BTreeSet<String>> {
    let list = match scheme {
        "http" | "https" => return Some([url::Url::parse(url).ok()?.origin().ascii_serialization()].into()),
        "kafka" => url.split('?').next()?,
        _ => url,
    };
    let server = |one: &str| {
        let (scheme, rest) = one.trim().split_once("://").unwrap_or((scheme, one.trim()));
        let authority = rest.split(['/', '?', '#']).next()?;
        Some(format!("{scheme}://{}", authority.rsplit('@').next()?).to_lowercase())
    };
    list.split(',').map(server).collect()
}

fn destinations<'a>(section: Section, settings: &'a Settings, owner: &str) -> Vec<Destination<'a>> {
    let mut urls = Vec::new();
    urls.extend(settings.publishing.publish.iter().map(|url| (format!("`publish` {owner}"), url)));
    urls.extend(settings.receiving.from.iter().map(|url| (format!("`from` {owner}"), url)));
    for (index, route) in settings.routes.iter().flatten().enumerate() {
        if section.has_credentials(route).is_none() {
            urls.push((format!("route {} {owner}", index + 1), &route.publish));
        }
    }
    let mut destinations = Vec::new();
    for (place, url) in urls {
        // Another entry's command is not ours to run.
        let text = if matches!(url, Secret::Command { .. }) { None } else { url.url().ok() };
        match text {
            Some(Url { scheme, .. }) if !section.applies_to(&scheme) => {}
            Some(Url { text, scheme }) => {
                destinations.push(Destination { place, url, servers: servers(&text, &scheme) })
            }
            None => destinations.push(Destination { place, url, servers: None }),
        }
    }
    destinations
}

/// Refuses `settings`, which include the flags, if they use credentials that may be meant for another server.
/// `sharing` is each part of the file that takes the same section.
pub(super) fn check(section: Section, settings: &Settings, sharing: &[Settings]) -> Result<()> {
    let used = destinations(section, settings, "on the command line or in a variable");
    let Some(first) = used.first() else { return Ok(()) };
    if section.has_credentials(&settings.route_to(first.url)) != Some(true) {
        return Ok(());
    }
    let mut all = Vec::new();
    for part in sharing {
        let owner = part.target.name.as_ref().map_or("at the top".to_owned(), |name| format!("of {name}"));
        all.extend(destinations(section, part, &owner));
    }
    all.extend(used);
    match all.iter().find(|other| !other.is_same_as(&all[0])) {
        Some(other) => Err(ambiguous(section, &all[0], other)),
        None => Ok(()),
    }
}

fn ambiguous(section: Section, one: &Destination<'_>, other: &Destination<'_>) -> anyhow::Error {
    let name = section.name();
    let doubt = if one.servers.is_some() && other.servers.is_some() { "name" } else { "may name" };
    usage(format!(
        "the credentials in `{name}` would go to both {} and {}, which {doubt} different servers; move them into \
         the route or entry that they are for, or give the other its own section, which is `{name} = {{}}` for none",
        one.place, other.place
    ))
}
