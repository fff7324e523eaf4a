//! Every option in a URL is heeded, refused by name, or passed over with a warning.

use crate::{Error, ErrorKind};

/// What other drivers put in a database's URL to tune themselves, in lower case without `_` and `-`.
const HARMLESS: [&str; 22] = [
    "allowpublickeyretrieval",
    "characterencoding",
    "connectionlimit",
    "connecttimeout",
    "keepalives",
    "keepalivescount",
    "keepalivesidle",
    "keepalivesinterval",
    "loadbalancehosts",
    "loc",
    "parsetime",
    "pgbouncer",
    "poolmaxconns",
    "poolminconns",
    "pooltimeout",
    "servertimezone",
    "sockettimeout",
    "sslcompression",
    "statementcachecapacity",
    "statementcachesize",
    "supa",
    "tcpusertimeout",
];

/// An option's name in lower case without `_` and `-`, so that each driver's spelling is the same.
pub fn spelled_plainly(name: &str) -> String {
    name.to_lowercase().replace(['_', '-'], "")
}

/// Decides about an option of a database's URL that we do not heed.
pub fn pass_over(name: &str) -> Result<(), Error> {
    if !HARMLESS.contains(&&*spelled_plainly(name)) {
        return Err(unknown(name));
    }
    tracing::warn!("the URL's option {name} is for another driver, and has no effect");
    Ok(())
}

/// The error does not quote what may be the rest of a password with a `?` in it.
pub fn unknown(name: &str) -> Error {
    let is_a_name =
        name.len() <= 64 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let name = if is_a_name { name } else { "after the ?" };
    Error::new(ErrorKind::Config, format!("the URL's option {name} is not supported; remove it"))
}

/// Refuses a list of whole URLs, since the later passwords would be read as a database's name or an option, and be
/// shown.
pub fn refuse_a_list(url: &str) -> Result<(), Error> {
    let starts_a_url = |piece: &str| {
        piece.split_once("://").is_some_and(|(scheme, _)| scheme.trim().chars().all(char::is_alphabetic))
    };
    if url.split(',').skip(1).any(starts_a_url) {
        let message = "a database has one URL; on PostgreSQL it may list hosts, as in postgres://user@db-1:5432,db-2:5432/shop";
        return Err(Error::new(ErrorKind::Config, message));
    }
    Ok(())
}
