//! One server of a URL, with what libpq's files add.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::ClientConfig;
use txoutbox_core::{BoxError, Result};
use txoutbox_tls::{Tls, Verify};

use super::settings::Settings;

/// Whether SCRAM proves that the server is the one that holds the TLS certificate.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Binding {
    Disable,
    Prefer,
    Require,
}

/// A PostgreSQL server, and how to log in to it.
pub(crate) struct Server {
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

fn list<'a>(settings: &'a Settings, name: &str) -> impl Iterator<Item = &'a str> + Clone + use<'a> {
    settings.get(name).into_iter().flat_map(|values| values.split(',')).map(str::trim)
}

impl Server {
    /// One for each host. A single port serves them all.
    pub(super) fn all(settings: &Settings) -> Result<Vec<Self>, BoxError> {
        let [hosts, addresses, ports] = ["host", "hostaddr", "port"].map(|name| list(settings, name).count());
        let count = hosts.max(addresses).max(1);
        if ![hosts, addresses].iter().all(|given| [0, count].contains(given))
            || ![0, 1, count].contains(&ports)
        {
            return Err("its lists of host, hostaddr and port differ in length".into());
        } else if count > 1 && addresses == 0 && list(settings, "host").any(str::is_empty) {
            return Err("one of its hosts is empty; remove the extra comma".into());
        }
        (0..count).map(|place| Self::new(settings, place)).collect()
    }

    /// Where it is, without credentials.
    pub(super) fn name(&self) -> String {
        format!("{}:{}", self.address, self.port)
    }

    fn new(settings: &Settings, place: usize) -> Result<Self, BoxError> {
        let get = |name: &str| settings.get(name).cloned();
        let listed = |name: &str| {
            let value = list(settings, name).cycle().nth(place);
            value.filter(|value| !value.is_empty()).map(str::to_owned)
        };
        let port = listed("port")
            .map_or(Ok(5432), |port| port.parse())
            .map_err(|_| "its port is not a number; percent-encode any / ? # @ or % in the password")?;
        let local = ["/var/run/postgresql", "/tmp"]
            .into_iter()
            .find(|folder| Path::new(&format!("{folder}/.s.PGSQL.{port}")).exists());
        let host = listed("host").or(listed("hostaddr")).unwrap_or(local.unwrap_or("localhost").to_owned());
        let user = get("user").map_or_else(whoami::username, Ok)?;
        let seconds = get("connecttimeout")
            .map_or(Ok(5), |text| text.parse())
            .map_err(|_| "connect_timeout is not a number of seconds")?;
        let (tls, tls_required) = tls(settings)?;
        let mut server = Self {
            address: listed("hostaddr").unwrap_or(host.clone()),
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
            file.filter(|_| server.password.is_none()).and_then(|file| std::fs::read_to_string(file).ok())
        {
            server.password = lines.lines().find_map(|line| server.password_in(line));
        }
        Ok(server)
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

/// Returns the TLS set-up, and whether TLS is required. Where libpq would want `root.crt` and there is none, the
/// system's authorities serve.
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
    if authorities.is_some()
        && !matches!(verify, Verify::Nothing)
        && in_home(".postgresql/root.crl").is_some()
    {
        return Err(
            "libpq would heed ~/.postgresql/root.crl, and revocation lists are not supported; move it away"
                .into(),
        );
    }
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

    fn parse(url: &str) -> Result<Vec<Server>, BoxError> {
        Server::all(&super::super::settings::read(url)?)
    }

    #[test]
    fn hosts_are_listed_as_libpq_lists_them() {
        for (url, names) in [
            ("postgres://u:p,q@a:1,b,[::1]:3/d", Some("a:1 b:5432 ::1:3")),
            ("postgres://a,[::1]?port=7", Some("a:7 ::1:7")),
            ("postgres:///d?host=a,b&port=1,2", Some("a:1 b:2")),
            ("postgres://u@%2Ftmp:1/d", Some("/tmp:1")),
            ("postgres://a,b/d?port=1,2,3", None),
            ("postgres://a,b/d?hostaddr=127.0.0.1", None),
            ("postgres://a:1,/d", None),
            ("postgres://a:1,b:x/d", None),
        ] {
            let found = parse(url).ok().map(|all| all.iter().map(Server::name).collect::<Vec<_>>().join(" "));
            assert_eq!(found.as_deref(), names, "{url}");
        }
    }

    #[test]
    fn either_spelling_asks_for_verification() {
        for query in [
            "sslmode=verify-full&sslrootcert",
            "ssl-mode=verify-full&ssl-root-cert",
            "ssl-mode=verify-ca&ssl-ca",
        ] {
            assert!(parse(&format!("postgres://u@h/d?{query}=missing.pem")).is_err(), "{query}");
        }
        assert!(parse("postgres://u@h/d?ssl-mode=require").unwrap()[0].tls_required);
    }

    #[test]
    fn a_password_file_is_matched_by_every_field() {
        let servers = parse("postgres://u:x@h:1/a%3Ab").unwrap();
        for (line, password) in [
            (r"h:1:a\:b:u:p\:q\\r", Some(r"p:q\r")),
            ("*:*:*:u:p", Some("p")),
            ("h:2:*:u:p", None),
            ("h:1:*:uu:p", None),
        ] {
            assert_eq!(servers[0].password_in(line).as_deref(), password, "{line}");
        }
    }
}
