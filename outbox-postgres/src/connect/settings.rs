//! What a URL and the `PG…` variables say about a connection.

use std::collections::HashMap;

use txoutbox_core::{BoxError, url_options};

use super::url::Url;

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

/// The settings have the names in `OPTIONS`. `host`, `hostaddr` and `port` are lists, with commas.
pub(super) type Settings = HashMap<String, String>;

/// Later sources override earlier ones: the environment, the URL's parts, and its options.
pub(super) fn read(url: &str) -> Result<Settings, BoxError> {
    url_options::refuse_a_list(url)?;
    let Url { parts, options } = Url::parse(url)?;
    let variables =
        OPTIONS.iter().filter_map(|(name, variable)| Some((name.to_string(), std::env::var(variable).ok()?)));
    let mut settings: Settings = variables.collect();
    for (name, part) in parts.into_iter().filter(|(_, part)| !part.is_empty()) {
        settings.insert(name.to_owned(), part);
    }
    let mut strict = false;
    let variables = OTHER_VARIABLES.iter().filter_map(|&(name, variable)| {
        let value = std::env::var(variable).ok().filter(|value| !value.is_empty())?;
        options.iter().all(|(given, _)| given != name).then(|| ((name.to_owned(), value), Some(variable)))
    });
    for ((given, value), variable) in options.iter().map(|pair| (pair.clone(), None)).chain(variables) {
        let name = url_options::spelled_plainly(&given);
        match (&*name, &*value.to_lowercase()) {
            // An empty value may come from a variable that was not set, and the default would be the weaker choice.
            ("sslmode" | "channelbinding", "") => return Err(format!("its option {given} is empty").into()),
            _ if OPTIONS.iter().any(|(known, _)| *known == name) => drop(settings.insert(name, value)),
            // The next five are other drivers' spellings.
            ("sslca", _) => drop(settings.insert("sslrootcert".to_owned(), value)),
            ("ssl", "true") => {
                if !settings.get("sslmode").is_some_and(|mode| mode.to_lowercase().starts_with("verify")) {
                    settings.insert("sslmode".to_owned(), "require".to_owned());
                }
            }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_taken_apart_as_libpq_does_it() {
        for (url, name, value) in [
            ("postgres://h/d?password=a+b", "password", "a+b"),
            ("postgres://h/d?password=a%20b%2B%26", "password", "a b+&"),
            ("postgres://h/d?password=a#b", "password", "a#b"),
            ("postgres://h/d?password=a#b&sslmode=verify-full", "sslmode", "verify-full"),
            ("postgres://h?password=a@b", "password", "a@b"),
            ("postgres://u:a+b:c#d?e@h/d", "password", "a+b:c#d?e"),
            ("postgres://u:a\tb@h/d", "password", "a\tb"),
            ("postgres://h/a#b", "dbname", "a#b"),
            ("postgres://h/a/../b", "dbname", "a/../b"),
            ("postgres://h//a", "dbname", "/a"),
            ("postgres://h/d?options=-c%20timezone%3DEtc/GMT+1", "options", "-c timezone=Etc/GMT+1"),
            ("postgres://h/d?sslmode=disable&ssl=true", "sslmode", "require"),
            ("postgres://h/d?sslmode=verify-full&ssl=true", "sslmode", "verify-full"),
        ] {
            assert_eq!(read(url).unwrap().get(name).map(String::as_str), Some(value), "{url}");
        }
    }

    #[test]
    fn what_libpq_refuses_is_not_read_as_something_else() {
        for query in ["sslmode", "sslmode=", "channel_binding=", "user=a%00b", "password=%ff"] {
            assert!(read(&format!("postgres://h/d?{query}")).is_err(), "{query}");
        }
    }
}
