//! A page's queries. One that is slow goes on after its page has been sent, and the next refresh finds the result.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout, timeout_at};
use txoutbox_core::Result;

use crate::lock;

const MOST_KEPT: usize = 64;
const SCANS_AT_ONCE: usize = 2;
/// One that nobody has asked for in this long is given up.
const MEMORY: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(600);
/// One that takes longer is not run again for ten times as long.
const QUICK: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cost {
    Indexed,
    /// It may read the whole table, so it waits its turn.
    Scan,
}

/// Why a page lacks a result.
#[derive(Clone)]
pub(crate) enum Gap {
    /// For this many seconds so far.
    Running(f64),
    Failed(String),
    /// What was asked for cannot be had, for this reason.
    Refused(String),
}

pub(crate) struct Found<T> {
    pub value: T,
    pub age_seconds: f64,
}

#[derive(Clone)]
struct Outcome {
    result: Result<Arc<dyn Any + Send + Sync>, String>,
    began: Instant,
    good_until: Instant,
}

struct Lookup {
    last: watch::Sender<Option<Outcome>>,
    running: Option<(Instant, Task)>,
    asked: Instant,
}

struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) struct Lookups {
    by_name: Mutex<HashMap<String, Lookup>>,
    scans: Arc<Semaphore>,
}

impl Default for Lookups {
    fn default() -> Self {
        Self { by_name: Mutex::default(), scans: Arc::new(Semaphore::new(SCANS_AT_ONCE)) }
    }
}

impl Lookups {
    pub(crate) fn clear(&self) {
        lock(&self.by_name).clear();
    }

    /// The result of `query` if it comes by the `deadline`, or else an earlier one of that `name`.
    pub(crate) async fn get<T: Clone + Send + Sync + 'static>(
        &self,
        name: String,
        cost: Cost,
        deadline: Instant,
        query: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Found<T>, Gap> {
        let (mut last, running_since) = self.begin(name, cost, query);
        if running_since.is_some() {
            let _ = timeout_at(deadline, last.changed()).await;
        }
        let running = || Gap::Running(running_since.map_or(0.0, |since| since.elapsed().as_secs_f64()));
        let Outcome { result, began, .. } = last.borrow().clone().ok_or_else(running)?;
        let value = result.map_err(Gap::Failed)?.downcast_ref::<T>().cloned().ok_or_else(running)?;
        Ok(Found { value, age_seconds: began.elapsed().as_secs_f64() })
    }

    fn begin<T: Send + Sync + 'static>(
        &self,
        name: String,
        cost: Cost,
        query: impl Future<Output = Result<T>> + Send + 'static,
    ) -> (watch::Receiver<Option<Outcome>>, Option<Instant>) {
        let (mut all, now) = (lock(&self.by_name), Instant::now());
        all.retain(|_, lookup| now < lookup.asked + MEMORY);
        if all.len() >= MOST_KEPT && !all.contains_key(&name) {
            let oldest = all.values().map(|lookup| lookup.asked).min();
            all.retain(|_, lookup| Some(lookup.asked) != oldest);
        }
        let lookup = all.entry(name).or_insert_with(|| Lookup {
            last: watch::Sender::default(),
            running: None,
            asked: now,
        });
        let mut last = lookup.last.subscribe();
        let (began, good_until) =
            last.borrow_and_update().as_ref().map(|last| (last.began, last.good_until)).unzip();
        lookup.asked = now;
        lookup.running.take_if(|(since, _)| began == Some(*since));
        if lookup.running.is_none() && good_until <= Some(now) {
            let turn = (cost == Cost::Scan).then(|| Arc::clone(&self.scans));
            let task = tokio::spawn(run(query, turn, now, lookup.last.clone()));
            lookup.running = Some((now, Task(task.abort_handle())));
        }
        (last, lookup.running.as_ref().map(|&(since, _)| since))
    }
}

async fn run<T: Send + Sync + 'static>(
    query: impl Future<Output = Result<T>>,
    turns: Option<Arc<Semaphore>>,
    began: Instant,
    last: watch::Sender<Option<Outcome>>,
) {
    let _turn = if let Some(turns) = &turns { turns.acquire().await.ok() } else { None };
    let started = Instant::now();
    let result = match timeout(TIMEOUT, query).await {
        Ok(result) => result.map(|value| Arc::new(value) as _).map_err(|error| format!("{error:#}")),
        Err(_) => Err(format!("the database did not answer within {} s", TIMEOUT.as_secs())),
    };
    let rests = result.is_ok() && turns.is_some() && started.elapsed() > QUICK;
    let rest = if rests { (started.elapsed() * 10).min(TIMEOUT) } else { Duration::ZERO };
    last.send_replace(Some(Outcome { result, began, good_until: Instant::now() + rest }));
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_query_runs_once_for_all_and_then_rests() {
        let (lookups, runs) = (Lookups::default(), Arc::new(AtomicU32::new(0)));
        let get = async || {
            let runs = Arc::clone(&runs);
            let query =
                async move { Ok((runs.fetch_add(1, Relaxed), sleep(Duration::from_secs(2)).await).0) };
            lookups
                .get("slow".to_owned(), Cost::Scan, Instant::now() + QUICK, query)
                .await
                .ok()
                .map(|found| found.value)
        };
        for (wait, expected) in
            [(0, None), (1, None), (1, Some(0)), (15, Some(0)), (10, Some(0)), (3, Some(1))]
        {
            sleep(Duration::from_secs(wait)).await;
            assert_eq!(get().await, expected);
        }
        lookups.clear();
        assert_eq!((get().await, runs.load(Relaxed)), (None, 3));
    }
}
