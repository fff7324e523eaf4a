//! What a URL and the `PG…` variables say about a connection.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use txoutbox_core::{BoxError, url_options};

/// The options that are heeded, spelled plainly, and the variable that stands in for each.
const OPTIONS: [(&str, &str); 17] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("dbname", "PGDATABASE"),
    ("applicationname", "PGAPPNAME"),
    ("fallbackapplicationname", ""),
    ("options", "PGOPTIONS"),
    ("connecttimeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channelbinding", "PGCHANNELBINDING"),
    ("targetsessionattrs", "PGTARGETSESSIONATTRS"),
];

/// libpq's variables that choose or verify the server, and that are judged like the options of their names.
const OTHER_VARIABLES: [(&str, &str); 9] = [
    ("service", "PGSERVICE"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("gssencmode", "PGGSSENCMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
];

/// By the names in `OPTIONS`. `host`, `hostaddr` and `port` are lists, with commas.
pub(super) type Settings = HashMap<String, String>;

/// Takes `a:1,b:2` out of the URL, since a URL proper has one host, and returns it as `a,b` and `1,2`.
fn without_hosts(url: &str) -> (String, String, String) {
    let url = url.trim();
    let Some((scheme, rest)) = url.split_once("://") else {
        return (url.to_owned(), String::new(), String::new());
    };
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, servers) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers
        .split(',')
        .map(|server| server.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((server, "")))
        .map(|(host, port)| (host.trim().trim_matches(['[', ']']), port))
        .unzip();
    let ports = if ports.iter().all(|port| port.is_empty()) { String::new() } else { ports.join(",") };
    (format!("{scheme}://{login}@host{path}"), hosts.join(","), ports)
}

/// Later sources override earlier ones: the environment, the URL's parts, and its options.
pub(super) fn read(url: &str) -> Result<Settings, BoxError> {
    url_options::refuse_a_list(url)?;
    let (url, hosts, ports) = without_hosts(url);
    let url = url::Url::parse(&url).map_err(|cause| {
        format!("it is malformed ({cause}); percent-encode any / ? # @ or % in the password")
    })?;
    let variables =
        OPTIONS.iter().filter_map(|(name, variable)| Some((name.to_string(), std::env::var(variable).ok()?)));
    let mut settings: Settings = variables.collect();
    let parts = [
        &hosts,
        &ports,
        url.username(),
        url.password().unwrap_or_default(),
        url.path().trim_start_matches('/'),
    ];
    for (name, part) in ["host", "port", "user", "password", "dbname"]
        .into_iter()
        .zip(parts)
        .filter(|(_, part)| !part.is_empty())
    {
        settings.insert(name.to_owned(), percent_decode_str(part).decode_utf8()?.into_owned());
    }
    let mut strict = false;
    let variables = OTHER_VARIABLES.iter().filter_map(|&(name, variable)| {
        let value = std::env::var(variable).ok().filter(|value| !value.is_empty())?;
        url.query_pairs()
            .all(|(given, _)| given != name)
            .then(|| ((name.into(), value.into()), Some(variable)))
    });
    for ((given, value), variable) in url.query_pairs().map(|pair| (pair, None)).chain(variables) {
        let name = url_options::spelled_plainly(&given);
        match (&*name, &*value.to_lowercase()) {
            _ if OPTIONS.iter().any(|(known, _)| *known == name) => drop(settings.insert(name, value.into())),
            // The next five are other drivers' spellings.
            ("sslca", _) => drop(settings.insert("sslrootcert".to_owned(), value.into())),
            ("ssl", "true") => drop(settings.entry("sslmode".to_owned()).or_insert("require".to_owned())),
            ("targetservertype", "primary" | "master") => {
                drop(settings.insert("targetsessionattrs".to_owned(), "primary".to_owned()))
            }
            ("sslaccept", "strict") => strict = true,
            _ if let Some(setting) =
                given.strip_prefix("options[").and_then(|rest| rest.strip_suffix(']')) =>
            {
                let value = value.replace('\\', r"\\").replace(' ', r"\ ");
                *settings.entry("options".to_owned()).or_default() += &format!(" -c {setting}={value}");
            }
            // These ask for what happens anyway.
            ("sslaccept", "accept_invalid_certs")
            | ("gssencmode", "disable" | "prefer")
            | ("sslnegotiation", "postgres")
            | ("clientencoding", "utf8" | "utf-8")
            | ("targetservertype", "any") => {}
            ("schema" | "currentschema" | "searchpath", "public") => {
                tracing::warn!("the URL's option {given} has no effect");
            }
            ("schema" | "currentschema" | "searchpath", _) => {
                return Err(format!("its option {given} is not supported; remove it, and name the table as SCHEMA.outbox, with --table").into());
            }
            _ if let Some(variable) = variable => {
                return Err(format!("the variable {variable} is not supported; unset it").into());
            }
            _ => url_options::pass_over(&given)?,
        }
    }
    settings.extend(strict.then(|| ("sslmode".to_owned(), "verify-full".to_owned())));
    settings.retain(|_, value| !value.is_empty());
    Ok(settings)
}
