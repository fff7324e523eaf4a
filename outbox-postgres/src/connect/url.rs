//! Takes a URL apart as libpq does. A web URL's parser would not do: it allows one host, reads `+` as a space, ends at
//! `#`, and resolves `..` in the path.

use percent_encoding::percent_decode_str;
use txoutbox_core::BoxError;

/// Everything in it is decoded.
pub(super) struct Url {
    /// Each part has the name of the option that it stands for, and is empty if absent. Hosts and ports are lists, with
    /// commas.
    pub parts: [(&'static str, String); 5],
    pub options: Vec<(String, String)>,
}

impl Url {
    /// No error quotes the URL, because any piece of it may be part of a password.
    pub(super) fn parse(url: &str) -> Result<Self, BoxError> {
        let (_, rest) = url.trim().split_once("://").ok_or("it does not begin with postgres://")?;
        let (login, rest) = split_login(rest);
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (hosts, ports) = hosts_and_ports(servers);
        let parts = [
            ("host", decode(&hosts)?),
            ("port", decode(&ports)?),
            ("user", decode(user)?),
            ("password", decode(password)?),
            ("dbname", decode(database)?),
        ];
        let mut options = Vec::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option
                .split_once('=')
                .ok_or("one of its options has no value; percent-encode any / ? & @ or % in the password")?;
            options.push((decode(name)?, decode(value)?));
        }
        Ok(Self { parts, options })
    }
}

/// A login may hold a `?`. But where an `=` follows that, as in `host?password=a@b`, the options have begun. libpq
/// would send half of that password to the host `b`.
fn split_login(text: &str) -> (&str, &str) {
    let before_path = &text[..text.find('/').unwrap_or(text.len())];
    let has_options = |login: &str| login.split_once('?').is_some_and(|(_, after)| after.contains('='));
    match before_path.rmatch_indices('@').find(|&(at, _)| !has_options(&text[..at])) {
        Some((at, _)) => (&text[..at], &text[at + 1..]),
        None => ("", text),
    }
}

/// Turns `a:1,b:2` into `a,b` and `1,2`.
fn hosts_and_ports(servers: &str) -> (String, String) {
    let (hosts, ports): (Vec<_>, Vec<_>) = servers
        .split(',')
        .map(|server| server.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((server, "")))
        .map(|(host, port)| (host.trim().trim_matches(['[', ']']), port))
        .unzip();
    let ports = if ports.iter().all(|port| port.is_empty()) { String::new() } else { ports.join(",") };
    (hosts.join(","), ports)
}

fn decode(text: &str) -> Result<String, BoxError> {
    let text = percent_decode_str(text).decode_utf8().map_err(|_| "it is not UTF-8 once it is decoded")?;
    if text.contains('\0') { Err("it has a %00".into()) } else { Ok(text.into_owned()) }
}
