//! A URL's servers, and the latest way to log in to them.

use std::sync::Arc;

use parking_lot::Mutex;
use txoutbox_core::{BoxError, Error, ErrorKind, Rotating, printable};

use super::server::Server;
use super::settings;

type List = Arc<[Arc<Server>]>;

pub(super) struct Servers {
    url: Option<Rotating<String>>,
    /// The list, and the URL that it was read from, unless that is to be read again.
    latest: Mutex<(List, Option<Arc<String>>)>,
}

fn parse(url: &str) -> Result<List, BoxError> {
    Ok(Server::all(&settings::read(url)?)?.into_iter().map(Arc::new).collect())
}

/// The address and the database of each.
pub(super) fn places(list: &List) -> Vec<(String, String)> {
    list.iter().map(|server| (server.name(), server.database.clone())).collect()
}

impl Servers {
    pub(super) fn new(first: &str, url: Option<Rotating<String>>) -> Result<Self, BoxError> {
        let read = Some(Arc::new(first.to_owned()));
        Ok(Self { url, latest: Mutex::new((parse(first)?, read)) })
    }

    /// Always the same servers in the same order, because connections that are open stay in use.
    pub(super) fn current(&self) -> List {
        let (list, read) = &mut *self.latest.lock();
        if let Some(url) = self.url.as_ref().map(Rotating::current).filter(|url| read.as_ref() != Some(url)) {
            match parse(&url) {
                Ok(new) if places(&new) == places(list) => *list = new,
                Ok(_) => tracing::error!(
                    "the database URL now leads elsewhere; the last one stays in use until a restart or a reload"
                ),
                Err(cause) => {
                    tracing::error!(
                        error = printable(&cause.to_string()),
                        "the new database URL cannot be used; the last one stays in use"
                    );
                }
            }
            *read = Some(url);
        }
        Arc::clone(list)
    }

    /// After a refused login the URL is asked for again, and the certificates and password file are read again.
    pub(super) fn failed(&self, error: &Error) {
        if let Some(url) = self.url.as_ref().filter(|_| error.kind() == ErrorKind::Config) {
            self.latest.lock().1 = None;
            url.refused();
        }
    }
}
