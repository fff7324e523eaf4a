//! The simulation over the memory store, on virtual time, where a seed decides everything.
//!
//! `SIMULATION_SEEDS=100000` runs more seeds, and `SIMULATION_SEED=7` runs one.

use std::collections::BTreeMap;
use std::sync::Arc;

use txoutbox_core::memory::MemoryStore;
use txoutbox_core::{Message, Store, Uuid, async_trait};

use crate::faults::{Commit, Table, number};
use crate::simulation::Simulation;

#[async_trait]
impl Table for MemoryStore {
    fn is_instant(&self) -> bool {
        true
    }

    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    async fn begin(&self, messages: Vec<Message>) -> Commit {
        let transaction = Self::begin(self, messages).unwrap();
        Box::pin(async { drop(transaction.commit().unwrap()) })
    }

    async fn dead(&self) -> Vec<usize> {
        Self::dead(self).iter().map(number).collect()
    }

    async fn first_unsent(&self) -> Option<usize> {
        self.unsent().first().map(number)
    }

    async fn send_again(&self, event_id: Uuid) -> bool {
        Self::send_again(self, event_id)
    }

    async fn discard(&self, event_id: Uuid) -> bool {
        Self::discard(self, event_id)
    }
}

fn simulate(seed: u64) -> BTreeMap<&'static str, u64> {
    let run = std::panic::catch_unwind(|| {
        fastrand::seed(seed);
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        let world = runtime.block_on(async { Simulation::new(MemoryStore::new()).run().await });
        let mut ledger = world.ledger();
        assert!(ledger.breaches.is_empty(), "{}", ledger.breaches[0]);
        std::mem::take(&mut ledger.seen)
    });
    run.unwrap_or_else(|_| panic!("run it again with SIMULATION_SEED={seed}"))
}

#[test]
fn every_guarantee_holds_under_random_faults() {
    let variable = |name| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    if let Some(seed) = variable("SIMULATION_SEED") {
        return println!("{:#?}", simulate(seed));
    }
    let seeds = variable("SIMULATION_SEEDS").unwrap_or(2000);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let mut seen = BTreeMap::<_, u64>::new();
    std::thread::scope(|scope| {
        let share =
            move |first| (first as u64..seeds).step_by(threads).flat_map(simulate).collect::<Vec<_>>();
        for worker in (0..threads).map(|first| scope.spawn(move || share(first))).collect::<Vec<_>>() {
            worker
                .join()
                .unwrap()
                .into_iter()
                .for_each(|(what, count)| *seen.entry(what).or_default() += count);
        }
    });
    println!("{seeds} seeds: {seen:?}");
    assert_eq!(seen.len(), 25, "some kind of fault or outcome never happened");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..20 {
        assert_eq!(simulate(seed), simulate(seed));
    }
}
