//! Texts that are never shown, where they come from, and following them as they change.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::process::Stdio;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout};
use txoutbox::{Reading, Rotating};

use crate::error::usage;
use crate::values::Period;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A third of the life of an RDS token.
const COMMAND_INTERVAL: Duration = Duration::from_secs(300);
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_OUTPUT: u64 = 1 << 20;

/// What a secret's command last printed.
struct Output {
    text: String,
    /// `None` once it has expired.
    printed_at: Option<Instant>,
}

static OUTPUTS: Mutex<BTreeMap<Vec<String>, Output>> = Mutex::new(BTreeMap::new());

/// Has every command run again at its next reading.
pub(crate) fn expire() {
    for output in OUTPUTS.lock().values_mut() {
        output.printed_at = None;
    }
}

/// A text that is never shown, and that the config file may take from elsewhere.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a string, { env = \"NAME\" }, { file = \"path\" } or { command = [\"program\", …], every = \"5m\" }"
)]
pub(crate) enum Secret {
    Text(String),
    Env { env: String },
    File { file: String },
    Command { command: Vec<String>, every: Option<Period> },
}

/// Reads a token or a key, which unlike a URL or a property cannot be checked by its form, or be meant to be empty.
pub(crate) fn credential<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Secret>, D::Error> {
    match Secret::deserialize(from)? {
        Secret::Text(text) if text.trim().is_empty() => {
            Err(D::Error::custom("the secret is empty; fill it in, or leave it out"))
        }
        secret => Ok(Some(secret)),
    }
}

impl Secret {
    /// The text, without the line end that files and some shells add. A command must have been [read](Self::read).
    pub(crate) fn reveal(&self) -> Result<String> {
        self.unless_empty(self.text()?)
    }

    /// Like [`reveal`](Self::reveal), and first runs a command if that is due.
    pub(crate) async fn read(&self, reading: Reading) -> Result<String> {
        self.unless_empty(self.read_even_if_empty(reading).await?)
    }

    /// A secret store that has yet to deliver, or is just writing, leaves nothing where the secret should be.
    fn unless_empty(&self, text: String) -> Result<String> {
        let source = match self {
            _ if !text.trim().is_empty() => return Ok(text),
            Self::Text(_) => return Ok(text),
            Self::Env { env } => format!("the variable {env}"),
            Self::File { file } => format!("the file {file}"),
            Self::Command { command, .. } => {
                format!("what {} prints", command.first().map_or("", String::as_str))
            }
        };
        Err(usage(format!("{source} is empty, and should have a secret")))
    }

    fn text(&self) -> Result<String> {
        let text = match self {
            Self::Text(text) => text.clone(),
            Self::Env { env } => {
                std::env::var(env).map_err(|_| usage(format!("the variable {env} is not set")))?
            }
            Self::File { file } => std::fs::read_to_string(file)
                .map_err(|cause| usage(format!("cannot read {file}: {cause}")))?,
            Self::Command { command, .. } => {
                OUTPUTS.lock().get(command).context("a secret's command has not run")?.text.clone()
            }
        };
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
    }

    pub(crate) async fn read_even_if_empty(&self, reading: Reading) -> Result<String> {
        match self {
            Self::Command { command, every } => {
                let lasts = if reading == Reading::Routine {
                    every.map_or(COMMAND_INTERVAL, |every| every.0)
                } else {
                    Duration::ZERO
                };
                let last_run = OUTPUTS.lock().get(command).and_then(|output| output.printed_at);
                if last_run.is_none_or(|at| at.elapsed() >= lasts) {
                    let text = run(command).await?;
                    OUTPUTS.lock().insert(command.clone(), Output { text, printed_at: Some(Instant::now()) });
                }
                self.text()
            }
            Self::File { .. } => {
                let file = self.clone();
                tokio::task::spawn_blocking(move || file.text()).await?
            }
            Self::Text(_) | Self::Env { .. } => self.text(),
        }
    }

    pub(crate) fn url(&self) -> Result<Url> {
        let text = self.reveal()?;
        let (scheme, rest) = text.trim().split_once(':').unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if rest.strip_prefix("//").unwrap_or_default().split("://").any(may_cut_a_password) {
            return Err(usage(format!(
                "a URL is ambiguous; {ENCODE_THE_PASSWORD}, and any `@` after the host"
            )));
        }
        Ok(Url { text: format!("{scheme}:{rest}"), scheme })
    }
}

/// A URL that may hold a password. Its scheme is in lower case.
pub(crate) struct Url {
    pub text: String,
    pub scheme: String,
}

pub(crate) const ENCODE_THE_PASSWORD: &str = "percent-encode any `/`, `#`, `?` or `@` in the password";

/// Whether an `@` comes after what reads as the host. A piece of the password would then be taken for
/// that, and be logged and looked up.
fn may_cut_a_password(after_scheme: &str) -> bool {
    let (authority, rest) =
        after_scheme.split_at(after_scheme.find(['/', '?', '#']).unwrap_or(after_scheme.len()));
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    let first_name = query.split('=').next().unwrap_or_default();
    (authority.contains('@') || rest.starts_with('#')) && (path.contains('@') || first_name.contains('@'))
}

impl FromStr for Secret {
    type Err = Infallible;
    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::Text(text.to_owned()))
    }
}

/// Its arguments and what it writes to stderr stay out of errors, because either may hold a secret.
async fn run(command: &[String]) -> Result<String> {
    let (program, arguments) = command.split_first().ok_or_else(|| usage("a secret's `command` is empty"))?;
    let running = async {
        let mut child = tokio::process::Command::new(program);
        let child = child.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = child.kill_on_drop(true).spawn()?;
        let mut output = Vec::new();
        child
            .stdout
            .take()
            .context("it has no output")?
            .take(LONGEST_OUTPUT + 1)
            .read_to_end(&mut output)
            .await?;
        ensure!(output.len() as u64 <= LONGEST_OUTPUT, "it printed over 1 MiB");
        let status = child.wait().await?;
        ensure!(status.success(), "it ended with {status}; run it by hand to see why");
        ensure!(!output.trim_ascii().is_empty(), "what it printed is empty");
        String::from_utf8(output).ok().context("what it printed is not UTF-8")
    };
    let ended = timeout(COMMAND_TIMEOUT, running)
        .await
        .ok()
        .with_context(|| format!("it did not end within {COMMAND_TIMEOUT:?}"));
    ended.flatten().with_context(|| format!("cannot get a secret from the command {program}"))
}

/// What one client is built from.
#[derive(Default)]
pub(crate) struct Watched {
    pub secrets: Vec<Secret>,
    /// Paths that the client reads by itself. One may be a folder, or a word that only it knows.
    pub paths: Vec<String>,
}

impl Watched {
    pub(crate) fn can_change(&self) -> bool {
        !self.paths.is_empty()
            || self
                .secrets
                .iter()
                .any(|secret| matches!(secret, Secret::File { .. } | Secret::Command { .. }))
    }

    pub(crate) async fn read(&self, reading: Reading) -> Result<Vec<String>> {
        let mut texts = Vec::new();
        for secret in &self.secrets {
            texts.push(secret.read(reading).await?);
        }
        for path in self.paths.iter().cloned() {
            texts.extend(
                tokio::task::spawn_blocking(|| std::fs::read(path))
                    .await?
                    .map(|bytes| bytes.escape_ascii().to_string()),
            );
        }
        Ok(texts)
    }

    /// Calls `build`, which reveals the secrets for itself, now and whenever one has changed.
    pub(crate) async fn follow<T: Send + Sync + 'static, F: Future<Output = Result<T>> + Send>(
        self,
        build: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Rotating<T>> {
        let count_empty = |texts: &[String]| texts.iter().filter(|text| text.is_empty()).count();
        let empty_at_first = count_empty(&self.read(Reading::Routine).await?);
        let watched = Arc::new(self);
        let provider = move |reading| {
            let watched = Arc::clone(&watched);
            async move {
                let texts = watched.read(reading).await?;
                // A file is empty for a moment while it is written.
                ensure!(
                    count_empty(&texts) <= empty_at_first,
                    "a file that a setting names has become empty"
                );
                Ok(texts)
            }
        };
        Rotating::new(LOOK_INTERVAL, provider, move |_| build()).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_refused_only_if_its_host_could_be_a_piece_of_the_password() {
        let read = |url: &str| Secret::Text(url.to_owned()).url();
        for url in [
            "postgres://u:P@ss#1@db/d",
            "mysql://u:P@ss/1=@db/d",
            "amqp://u:P@ss?1@mq",
            "https://u:12#34@h",
            "nats://a,nats://u:P@ss//1@b",
        ] {
            assert!(read(url).err().unwrap().to_string().contains("percent-encode"), "{url}");
        }
        for url in [
            "postgres://u:P@ss@db/d?application_name=me@here",
            "nats://u:p@a,nats://u:p@b",
            "https://h:8080/@me",
            "sqlite:///home/a@b/c@d.db",
            "kafka://h?sasl.username=a@b",
        ] {
            assert_eq!(read(url).unwrap().text, url);
        }
    }
}
