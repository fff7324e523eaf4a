//! Starts the entries, starts them again when they fail or a source's secret changes, replaces them, and stops them.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::drain;
use super::entry::{Entries, Entry};

const RESTART_INTERVAL: Duration = Duration::from_secs(10);

/// What becomes of an entry that cannot start, or fails.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum OnFailure {
    /// The entry ends, and the process ends with the last one.
    #[default]
    End,
    Restart,
}

#[derive(Default)]
pub(super) struct Supervisor {
    entries: watch::Sender<Entries>,
    children: Vec<Child>,
    stop: CancellationToken,
    on_failure: Arc<Mutex<OnFailure>>,
    tasks: JoinSet<Result<()>>,
    first_error: Option<anyhow::Error>,
}

/// An entry under supervision.
#[derive(Clone)]
struct Child {
    entry: Arc<Entry>,
    on_failure: Arc<Mutex<OnFailure>>,
    /// The process is ending, so messages in flight get only the shutdown grace.
    stop: CancellationToken,
    /// A reload has replaced it, so it waits for its messages in flight, and hands over.
    replaced: CancellationToken,
    ended: CancellationToken,
}

impl Supervisor {
    pub(super) fn entries(&self) -> watch::Receiver<Entries> {
        self.entries.subscribe()
    }

    /// Starts the entries that are new, and has those that are gone hand over.
    pub(super) fn switch_to(&mut self, entries: Entries, on_failure: OnFailure) {
        *self.on_failure.lock() = on_failure;
        self.entries.send_replace(entries.clone());
        let former = std::mem::take(&mut self.children);
        for child in &former {
            if entries.iter().any(|entry| Arc::ptr_eq(entry, &child.entry)) {
                self.children.push(child.clone());
            } else {
                child.replaced.cancel();
            }
        }
        for entry in entries {
            if former.iter().any(|child| Arc::ptr_eq(&entry, &child.entry)) {
                continue;
            }
            let namesake = former.iter().find(|child| child.entry.settings.name() == entry.settings.name());
            let child = self.child(entry);
            self.tasks.spawn(child.clone().run_after(namesake.map(|namesake| namesake.ended.clone())));
            self.children.push(child);
        }
    }

    /// Runs the entries until all are empty.
    pub(super) fn drain(&mut self, entries: Entries) {
        self.entries.send_replace(entries.clone());
        let children = entries.into_iter().map(|entry| self.child(entry)).collect();
        self.tasks.spawn(drain::run(children, self.stop.clone()));
    }

    fn child(&self, entry: Arc<Entry>) -> Child {
        Child {
            entry,
            on_failure: Arc::clone(&self.on_failure),
            stop: self.stop.clone(),
            replaced: CancellationToken::new(),
            ended: CancellationToken::new(),
        }
    }

    /// Waits until no entry runs, and returns the first error of any. It is safe to cancel.
    pub(super) async fn all_ended(&mut self) -> Result<()> {
        while let Some(ended) = self.tasks.join_next().await {
            if let Err(error) = ended? {
                self.first_error.get_or_insert(error);
            }
        }
        self.first_error.take().map_or(Ok(()), Err)
    }

    /// Stops every entry, and closes the pools.
    pub(super) async fn stop(mut self) -> Result<()> {
        self.stop.cancel();
        let result = self.all_ended().await;
        let entries = self.entries.borrow().clone();
        join_all(entries.iter().map(|entry| entry.close())).await;
        result
    }
}

impl Child {
    /// Runs once the entry that it replaces has ended.
    async fn run_after(self, former_ended: Option<CancellationToken>) -> Result<()> {
        let _ended = self.ended.clone().drop_guard();
        if let Some(former_ended) = former_ended {
            former_ended.cancelled().await;
        }
        self.run().await
    }

    /// Runs until it is stopped or replaced, or with `until_empty` until it is empty.
    async fn run(&self) -> Result<()> {
        let result = tokio::select! {
            result = self.keep_running() => result,
            never = self.entry.pass_on_refusals() => match never {},
        };
        result.with_context(|| match self.entry.settings.consumer() {
            Some(consumer) => format!("cannot run the consumer {consumer:?}"),
            None => format!("cannot relay {}", self.entry.settings.name()),
        })
    }

    async fn keep_running(&self) -> Result<()> {
        let entry = &self.entry;
        let mut has_rotated = false;
        while !self.stop.is_cancelled() && !self.replaced.is_cancelled() {
            let rotated = entry.source_secrets.changed().shared();
            let hand_over = || self.replaced.run_until_cancelled(rotated.clone()).map(drop);
            let ended = AssertUnwindSafe(entry.run_once(&self.stop, hand_over())).catch_unwind().await;
            has_rotated |= rotated.peek().is_some();
            let restarts = has_rotated || *self.on_failure.lock() == OnFailure::Restart;
            match ended.unwrap_or_else(|_| Err(anyhow!("the relay panicked"))) {
                Ok(()) if rotated.peek().is_some() => continue,
                Err(error) if restarts => {
                    let error = format!("{error:#}");
                    tracing::error!(outbox = entry.settings.name(), error, "cannot relay; will try again");
                }
                result => return result,
            }
            entry.read_secrets_again();
            tokio::select! {
                () = sleep(RESTART_INTERVAL) => {}
                () = self.stop.cancelled() => {}
                () = hand_over() => {}
            }
        }
        Ok(())
    }
}

impl drain::Part for Child {
    fn entry(&self) -> &Entry {
        &self.entry
    }

    fn run_until_empty(&self) -> impl Future<Output = Result<()>> + Send {
        self.run()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use txoutbox::{Event, PublishError, Publisher, async_trait};

    use super::*;
    use crate::config::Settings;
    use crate::database::Database;

    /// A panic in `publish` would fail only its message. This one unwinds the relay.
    #[derive(Default)]
    struct PanicsOnce(AtomicBool);

    #[async_trait]
    impl Publisher for PanicsOnce {
        async fn publish(&self, _: &Event) -> Result<(), PublishError> {
            Ok(())
        }

        fn limits(&self, _topic: &str) -> txoutbox::publisher::Limits {
            assert!(self.0.swap(true, Relaxed), "an injected bug");
            Default::default()
        }
    }

    /// Relays one message until the outbox is empty.
    async fn relay_with_a_panic(on_failure: OnFailure) -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let url = format!("sqlite://{}/outbox.db", folder.path().display());
        let settings: Settings = toml::from_str(&format!("database = {url:?}\nuntil_empty = true")).unwrap();
        let database = Database::open(&settings, true).await.unwrap();
        database.table.migrate().await.unwrap();
        let pool = sqlx::SqlitePool::connect(&url).await.unwrap();
        sqlx::raw_sql("INSERT INTO outbox (topic) VALUES ('t')").execute(&pool).await.unwrap();
        let entry = Entry::with_publisher(settings, database, Arc::new(PanicsOnce::default())).await.unwrap();
        let mut supervisor = Supervisor::default();
        supervisor.switch_to(vec![Arc::new(entry)], on_failure);
        supervisor.all_ended().await
    }

    #[tokio::test]
    async fn a_relay_that_panics_ends_the_command_or_starts_again_beside_others() {
        let error = relay_with_a_panic(OnFailure::End).await.unwrap_err();
        assert!(format!("{error:#}").contains("the relay panicked"), "{error:#}");
        relay_with_a_panic(OnFailure::Restart).await.unwrap();
    }
}
