//! What a URL, the `PG…` variables and libpq's files say about a connection.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_rustls::rustls::ClientConfig;
use txoutbox_core::{BoxError, Error, ErrorKind, Result, url_options};
use txoutbox_tls::{Tls, Verify};

/// The options that are heeded, spelled plainly, and the variable that stands in for each.
const OPTIONS: [(&str, &str); 16] = [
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
];

/// libpq's variables that choose or verify the server, and that are judged like the options of their names.
const OTHER_VARIABLES: [(&str, &str); 10] = [
    ("service", "PGSERVICE"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("gssencmode", "PGGSSENCMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
];

/// Whether SCRAM proves that the server is the one that holds the TLS certificate.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Binding {
    Disable,
    Prefer,
    Require,
}

/// A PostgreSQL server, and how to log in to it.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "it holds a password")]
pub struct Target {
    /// What the certificate must name.
    pub(crate) host: String,
    /// Where to connect: a name, an address, or the folder of a Unix socket.
    pub(crate) address: String,
    pub(crate) port: u16,
    pub(crate) user: String,
    pub(crate) password: Option<String>,
    pub(crate) database: String,
    pub(crate) application: String,
    pub(crate) options: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) tls: Option<Arc<ClientConfig>>,
    pub(crate) tls_required: bool,
    pub(crate) binding: Binding,
}

type Settings = HashMap<String, String>;

impl Target {
    /// It refuses an option that it would not heed.
    pub fn parse(url: &str) -> Result<Self> {
        let target = settings(url).and_then(Self::new);
        target.map_err(|cause| {
            Error::new(ErrorKind::Config, "the database URL cannot be used").with_source(cause)
        })
    }

    /// Where it is, without credentials.
    pub fn address(&self) -> String {
        format!("{}:{}", self.address, self.port)
    }

    fn new(settings: Settings) -> Result<Self, BoxError> {
        let get = |name: &str| settings.get(name).cloned();
        let port =
            get("port").map_or(Ok(5432), |port| port.parse()).map_err(|_| "its port is not a number")?;
        let local = ["/var/run/postgresql", "/tmp"]
            .into_iter()
            .find(|folder| Path::new(&format!("{folder}/.s.PGSQL.{port}")).exists());
        let host = get("host").or(get("hostaddr")).unwrap_or(local.unwrap_or("localhost").to_owned());
        let user = get("user").map_or_else(whoami::username, Ok)?;
        let seconds = get("connecttimeout")
            .map_or(Ok(5), |text| text.parse())
            .map_err(|_| "connect_timeout is not a number of seconds")?;
        let (tls, tls_required) = tls(&settings)?;
        let mut target = Self {
            address: get("hostaddr").unwrap_or(host.clone()),
            host,
            port,
            password: get("password"),
            database: get("dbname").unwrap_or(user.clone()),
            user,
            application: get("applicationname")
                .or(get("fallbackapplicationname"))
                .unwrap_or("txoutbox".to_owned()),
            options: get("options"),
            timeout: if seconds == 0 { Duration::MAX } else { Duration::from_secs(seconds) },
            tls,
            tls_required,
            binding: match get("channelbinding").map(|mode| mode.to_lowercase()).as_deref() {
                Some("disable") => Binding::Disable,
                Some("prefer") | None => Binding::Prefer,
                Some("require") => Binding::Require,
                Some(_) => return Err("channel_binding is disable, prefer or require".into()),
            },
        };
        let file = get("passfile").map(PathBuf::from).or_else(|| in_home(".pgpass"));
        if let Some(lines) =
            file.filter(|_| target.password.is_none()).and_then(|file| std::fs::read_to_string(file).ok())
        {
            target.password = lines.lines().find_map(|line| target.password_in(line));
        }
        Ok(target)
    }

    /// A line is `host:port:database:user:password`, with `*` for any and `\` to escape.
    fn password_in(&self, line: &str) -> Option<String> {
        let host = if self.host.starts_with('/') { "localhost" } else { &self.host };
        let mut wanted = [host, &self.port.to_string(), &self.database, &self.user]
            .map(|part| part.replace('\\', r"\\").replace(':', r"\:"))
            .into_iter();
        let rest = wanted
            .try_fold(line, |rest, part| rest.strip_prefix("*:").or(rest.strip_prefix(&(part + ":"))))?;
        Some(rest.split(r"\\").map(|part| part.replace('\\', "")).collect::<Vec<_>>().join(r"\"))
    }
}

fn in_home(file: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(file)).filter(|path| path.exists())
}

/// Later sources override earlier ones: the environment, the URL's parts, and its options.
fn settings(url: &str) -> Result<Settings, BoxError> {
    let url = url::Url::parse(url).map_err(|cause| {
        format!("it is malformed ({cause}); percent-encode any / ? # @ or % in the password")
    })?;
    let variables =
        OPTIONS.iter().filter_map(|(name, variable)| Some((name.to_string(), std::env::var(variable).ok()?)));
    let mut settings: Settings = variables.collect();
    let (host, port) = (
        url.host_str().unwrap_or_default().trim_matches(['[', ']']),
        url.port().map(|port| port.to_string()),
    );
    let parts = [
        host,
        port.as_deref().unwrap_or_default(),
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
            // The next four are other drivers' spellings.
            ("sslca", _) => drop(settings.insert("sslrootcert".to_owned(), value.into())),
            ("ssl", "true") => drop(settings.entry("sslmode".to_owned()).or_insert("require".to_owned())),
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
            | ("targetsessionattrs", "any") => {}
            ("schema" | "currentschema" | "searchpath", "public")
            | ("targetsessionattrs", "read-write" | "primary") => {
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

/// Also whether TLS is required. Where libpq would want `root.crt` and there is none, the system's
/// authorities serve.
fn tls(settings: &Settings) -> Result<(Option<Arc<ClientConfig>>, bool), BoxError> {
    let system = settings.get("sslrootcert").is_some_and(|root| root == "system");
    let read = |name: &str, usual: &str| match settings.get(name) {
        Some(pem) if pem.trim_start().starts_with("-----BEGIN") => Ok(Some(pem.clone())),
        file => (file.map(PathBuf::from).or_else(|| in_home(usual)).map(std::fs::read_to_string).transpose())
            .map_err(|cause| format!("cannot read the file of {name}: {cause}")),
    };
    let mode = settings
        .get("sslmode")
        .map_or(if system { "verify-full" } else { "prefer" }.into(), |mode| mode.to_lowercase());
    if system && mode != "verify-full" {
        return Err("sslrootcert=system needs sslmode=verify-full, because anyone can get a certificate from those authorities".into());
    } else if mode == "disable" {
        return Ok((None, false));
    }
    let authorities = if system { None } else { read("sslrootcert", ".postgresql/root.crt")? };
    let verify = match &*mode {
        "require" if authorities.is_some() => Verify::Authority,
        "allow" | "prefer" | "require" => Verify::Nothing,
        "verify-ca" => Verify::Authority,
        "verify-full" => Verify::AuthorityAndName,
        _ => return Err(format!("{mode:?} is not an sslmode").into()),
    };
    let identity = match read("sslcert", ".postgresql/postgresql.crt")? {
        Some(certificate) => {
            Some((certificate, read("sslkey", ".postgresql/postgresql.key")?.ok_or("sslcert needs sslkey")?))
        }
        None => None,
    };
    Ok((
        Some(Arc::new(Tls { verify, authorities, identity }.config()?)),
        !matches!(&*mode, "allow" | "prefer"),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_spelling_asks_for_verification() {
        for query in [
            "sslmode=verify-full&sslrootcert",
            "ssl-mode=verify-full&ssl-root-cert",
            "ssl-mode=verify-ca&ssl-ca",
        ] {
            assert!(Target::parse(&format!("postgres://u@h/d?{query}=missing.pem")).is_err(), "{query}");
        }
        assert!(Target::parse("postgres://u@h/d?ssl-mode=require").unwrap().tls_required);
    }

    #[test]
    fn a_password_file_is_matched_by_every_field() {
        let target = Target::parse("postgres://u:x@h:1/a%3Ab").unwrap();
        for (line, password) in [
            (r"h:1:a\:b:u:p\:q\\r", Some(r"p:q\r")),
            ("*:*:*:u:p", Some("p")),
            ("h:2:*:u:p", None),
            ("h:1:*:uu:p", None),
        ] {
            assert_eq!(target.password_in(line).as_deref(), password, "{line}");
        }
    }
}
