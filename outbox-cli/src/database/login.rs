//! From a database's URL and password to what its driver takes, for as long as they rotate.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use sqlx::ConnectOptions;
use sqlx::mysql::MySqlConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use txoutbox::Rotating;
use txoutbox::postgres::Target;

use super::mysql_url;
use crate::error::usage;
use crate::secrets::{Secret, Watched};

/// The connections that are open stay in use, so a pool would be split between two databases.
const LEADS_ELSEWHERE: &str = "the database URL now leads elsewhere, which takes a restart or a reload";

#[derive(Clone, PartialEq)]
pub(super) struct Login {
    pub secret: Secret,
    /// What the secret held when this login was made.
    pub url: String,
    /// This takes the place of the password in the URL.
    pub password: Option<Secret>,
    /// A missing SQLite file is created, and the file is put in WAL mode.
    pub creates: bool,
}

fn mysql_place(at: &MySqlConnectOptions) -> (String, u16, Option<PathBuf>, Option<String>) {
    (at.get_host().to_owned(), at.get_port(), at.get_socket().cloned(), at.get_database().map(str::to_owned))
}

impl Login {
    async fn follow<T: Send + Sync + 'static>(
        &self,
        paths: Vec<String>,
        build: impl Fn(&Self) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Rotating<T>> {
        let secrets = [self.secret.clone()].into_iter().chain(self.password.clone()).collect();
        let login = self.clone();
        Watched { secrets, paths }.follow(move || std::future::ready(build(&login))).await
    }

    pub(super) async fn postgres(&self) -> Result<Rotating<String>> {
        let places = |url: &str| Target::parse(url).map(|target| target.places()).map_err(usage);
        let first = places(&self.url)?;
        let latest = move |login: &Self| {
            let mut url = login.secret.url()?.text;
            if let Some(password) = &login.password {
                let encoded =
                    String::from_iter(url::form_urlencoded::byte_serialize(password.reveal()?.as_bytes()));
                url += if url.contains('?') { "&password=" } else { "?password=" };
                // Only a form writes a space as a plus.
                url += &encoded.replace('+', "%20");
            }
            ensure!(places(&url)? == first, LEADS_ELSEWHERE);
            Ok(url)
        };
        self.follow(Vec::new(), latest).await
    }

    pub(super) async fn mysql(&self) -> Result<Rotating<MySqlConnectOptions>> {
        let first = mysql_place(&mysql_url::parse(&self.url).map_err(usage)?);
        let latest = move |login: &Self| {
            let options =
                mysql_url::parse(&login.secret.url()?.text).map_err(usage)?.disable_statement_logging();
            // No statement of ours needs that mode, and Vitess refuses it.
            let mut options = options.pipes_as_concat(false);
            if let Some(password) = &login.password {
                options = options.password(&password.reveal()?);
            }
            ensure!(mysql_place(&options) == first, LEADS_ELSEWHERE);
            Ok(options)
        };
        self.follow(mysql_url::files(&self.url), latest).await
    }

    pub(super) fn sqlite(&self) -> Result<SqliteConnectOptions> {
        ensure!(self.password.is_none(), usage("SQLite takes no database_password"));
        let mut options: SqliteConnectOptions =
            self.url.parse().map_err(|cause| usage(format!("the database URL cannot be used: {cause}")))?;
        if self.creates {
            options = options.create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
        }
        Ok(options.busy_timeout(Duration::from_secs(30)).row_buffer_size(1024).disable_statement_logging())
    }
}
