//! sqlx ignores an option that it does not know, even one that asks to verify the server.

use anyhow::{Result, anyhow};
use sqlx::ConnectOptions;
use sqlx::mysql::{MySqlConnectOptions, MySqlSslMode};
use txoutbox_core::url_options;
use url::Url;

use crate::secrets::ENCODE_THE_PASSWORD;

/// The options that we heed, under sqlx's names.
const HEEDED: [&str; 9] = [
    "ssl-mode",
    "ssl-ca",
    "ssl-cert",
    "ssl-key",
    "charset",
    "collation",
    "tls-sni-servername",
    "socket",
    "timezone",
];

/// A `+` stays a plus, as in `timezone=+00:00`. Only a form writes a space in that way.
fn options(query: &str) -> Vec<(String, String)> {
    url::form_urlencoded::parse(query.replace('+', "%2B").as_bytes()).into_owned().collect()
}

pub(super) fn parse(url: &str) -> Result<MySqlConnectOptions> {
    url_options::refuse_a_list(url)?;
    let given = Url::parse(url)
        .map_err(|cause| anyhow!("the database URL is malformed ({cause}); {ENCODE_THE_PASSWORD}"))?;
    let mut url = given.clone();
    let mut asked = None;
    url.set_query(None);
    for (name, value) in options(given.query().unwrap_or_default()) {
        let plain = url_options::spelled_plainly(&name);
        if let Some(name) = HEEDED.iter().find(|name| url_options::spelled_plainly(name) == plain) {
            let value = if *name == "ssl-mode" { value.replace('-', "_") } else { value };
            url.query_pairs_mut().append_pair(name, &value);
            continue;
        }
        // Other drivers' words for TLS.
        match (&*plain, &*value.to_lowercase()) {
            ("sslaccept", "strict") | ("tls", "true") => asked = Some(MySqlSslMode::VerifyIdentity),
            ("ssl" | "usessl", "true") | ("tls", "skip-verify") => {
                asked = asked.or(Some(MySqlSslMode::Required))
            }
            ("sslaccept", "accept_invalid_certs") | ("tls", "preferred") => {}
            ("ssl" | "usessl" | "tls", "false") => asked = asked.or(Some(MySqlSslMode::Disabled)),
            _ => url_options::pass_over(&name)?,
        }
    }
    let has = |wanted| url.query_pairs().any(|(name, _)| name == wanted);
    let options = MySqlConnectOptions::from_url(&url)
        .map_err(|cause| anyhow!("the database URL cannot be used: {cause}"))?;
    Ok(match asked {
        Some(MySqlSslMode::VerifyIdentity) => options.ssl_mode(MySqlSslMode::VerifyIdentity),
        _ if has("ssl-mode") => options,
        // MySQL's own client does the same.
        _ if has("ssl-ca") => options.ssl_mode(MySqlSslMode::VerifyCa),
        Some(mode) => options.ssl_mode(mode),
        None => options,
    })
}

/// The certificates and keys that it names. sqlx reads them once for each set of options.
pub(super) fn files(url: &str) -> Vec<String> {
    let is_a_file =
        |name: &str| matches!(&*url_options::spelled_plainly(name), "sslca" | "sslcert" | "sslkey");
    let options = options(url.split_once('?').unwrap_or_default().1);
    options.into_iter().filter(|(name, _)| is_a_file(name)).map(|(_, path)| path).collect()
}
