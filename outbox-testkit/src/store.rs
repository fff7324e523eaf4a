//! The conformance suite for a [`Store`].

use std::sync::Arc;
use std::time::Duration;

use txoutbox_core::store::{Change, Key, Lease, Read, Readiness, Row, RowRef, Scope, Shards};
use txoutbox_core::{Message, Store};

use crate::{drain, eventually, links};

const HOUR: Duration = Duration::from_secs(3600);

/// Checks that `store`, which is empty, keeps the [`Store`] contract. `enqueue` commits messages to
/// it in one transaction.
///
/// # Panics
/// At the first breach.
pub async fn check_store(store: impl Store + 'static, enqueue: impl AsyncFn(Vec<Message>)) {
    let suite = Suite { store: Arc::new(store), enqueue };
    suite.leases_are_shared_and_end().await;
    suite.rows_come_back_intact().await;
    suite.reads_keep_order_and_bounds().await;
    suite.keys_are_bytes().await;
    suite.a_failure_holds_its_key_alone().await;
    suite.stale_and_repeated_changes_do_nothing().await;
    suite.a_dead_row_holds_unless_skipped().await;
    suite.delayed_rows_wait_and_hold_nothing().await;
    suite.tails_only_move_on().await;
    suite.a_relay_drains_it_in_order().await;
}

/// Checks that `store`, which has nothing to send, finds a row that commits after later ones were sent.
/// `begin` enqueues in a new transaction, and `commit` commits it. Two are open at once.
///
/// # Panics
/// At the first breach.
pub async fn check_late_commit<T>(
    store: impl Store,
    begin: impl AsyncFn(Vec<Message>) -> T,
    commit: impl AsyncFn(T),
) {
    let publish = async |name: &str| {
        let mut rows = Vec::new();
        eventually(&format!("the {name} row is read"), async || {
            rows = store.fresh(&all()).await.unwrap();
            !rows.is_empty() || store.is_drained().await.unwrap()
        })
        .await;
        // It may have become visible between the two questions.
        if rows.is_empty() {
            rows = store.fresh(&all()).await.unwrap();
        }
        assert_eq!(names(&rows), [name], "exactly the committed rows are read, however late they commit");
        store.settle(&[(rows[0].reference, Change::Published)]).await.unwrap();
    };
    let late = begin(vec![keyed("a", "late")]).await;
    // Many rounds, for a store that moves its cursor only now and then.
    for _ in 0..30 {
        commit(begin(vec![keyed("b", "prompt")]).await).await;
        publish("prompt").await;
        assert!(store.fresh(&all()).await.unwrap().is_empty(), "an uncommitted row is not read");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    commit(late).await;
    publish("late").await;
}

struct Suite<S, E> {
    store: Arc<S>,
    enqueue: E,
}

fn keyed(key: &str, name: &str) -> Message {
    Message::new("topic", name.to_owned()).key(key)
}

fn all() -> Read {
    Read::new(Shards::ALL, 1000)
}

fn names<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Vec<String> {
    let payloads = rows.into_iter().map(|row| row.event.as_ref().unwrap().payload().unwrap());
    payloads.map(|payload| String::from_utf8_lossy(payload).into_owned()).collect()
}

fn retry(after: Duration, counted: bool) -> Change {
    Change::Retry { after, counted, error: "it's \\ \"broken\"; é😀".to_owned() }
}

impl<S: Store + 'static, E: AsyncFn(Vec<Message>)> Suite<S, E> {
    /// Enqueues, and returns the fresh rows once `total` are visible.
    async fn add(&self, messages: Vec<Message>, total: usize) -> Vec<Row> {
        (self.enqueue)(messages).await;
        eventually("the rows are visible", async || self.fresh(&all()).await.len() >= total).await;
        let rows = self.fresh(&all()).await;
        assert_eq!(rows.len(), total, "only fresh rows are read");
        rows
    }

    async fn fresh(&self, read: &Read) -> Vec<Row> {
        self.store.fresh(read).await.unwrap()
    }

    async fn due(&self, read: &Read) -> Vec<Row> {
        self.store.due(read).await.unwrap()
    }

    async fn settle<'a>(&self, rows: impl IntoIterator<Item = &'a Row>, change: Change) {
        let changes: Vec<_> = rows.into_iter().map(|row| (row.reference, change.clone())).collect();
        self.store.settle(&changes).await.unwrap();
    }

    async fn leases_are_shared_and_end(&self) {
        let live = async |claim: Option<Lease>| {
            let leases = self.store.lease(claim.as_ref()).await.unwrap().live;
            let mut live: Vec<_> = leases.into_iter().map(|lease| (lease.relay, lease.shards)).collect();
            live.sort_by(|a, b| a.0.cmp(&b.0));
            live
        };
        let first = Shards::from_bits(1);
        let last = Shards::from_bits(1 << 63 | 1);
        assert_eq!(live(None).await, []);
        assert_eq!(live(Some(Lease::new("a", Shards::ALL, HOUR))).await, [("a".into(), Shards::ALL)]);
        live(Some(Lease::new("b'é", last, HOUR))).await;
        assert_eq!(
            live(Some(Lease::new("a", first, HOUR))).await,
            [("a".into(), first), ("b'é".into(), last)]
        );
        assert_eq!(live(Some(Lease::new("a", Shards::NONE, Duration::ZERO))).await, [("b'é".into(), last)]);
        live(Some(Lease::new("b'é", last, Duration::from_millis(50)))).await;
        eventually("the lease expires", async || live(None).await.is_empty()).await;
    }

    async fn rows_come_back_intact(&self) {
        let id = |n| txoutbox_core::Uuid::from_u128(n);
        let messages = vec![
            Message::new("bytes", Vec::from_iter(0..=255))
                .event_id(id(1))
                .key("é".repeat(127))
                .event_type("T'\"\\"),
            Message::new("'; DROP TABLE x; -- é😀", "")
                .event_id(id(2))
                .key("")
                .header("", "")
                .header("a\n", "\\x\"😀"),
            Message::tombstone("gone").event_id(id(3)).key("broker's").order_key("ours"),
        ];
        let expected: Vec<_> = messages.iter().map(|message| message.clone().into_row().unwrap()).collect();
        let rows = self.add(messages, 3).await;
        let check = |rows: &[Row]| {
            for expected in &expected {
                let row = rows.iter().find(|row| row.event.as_ref() == Ok(&expected.event));
                let row = row.unwrap_or_else(|| panic!("{expected:?} came back changed: {rows:#?}"));
                assert_eq!(
                    (&row.order_key, row.readiness, row.attempts),
                    (&expected.effective_order_key().map(Key::new), Readiness::Ready, 0)
                );
                assert!(row.age < HOUR / 2 && row.shard < self.store.shard_count());
            }
        };
        check(&rows);
        self.settle(&rows, Change::Park { due: true }).await;
        let parked = self.due(&all()).await;
        check(&parked);
        self.settle(&parked, Change::Published).await;
        assert!(self.fresh(&all()).await.is_empty() && self.due(&all()).await.is_empty());
    }

    async fn reads_keep_order_and_bounds(&self) {
        let expected: Vec<_> = (100..200).map(|n| n.to_string()).collect();
        let rows = self.add(expected.iter().map(|name| keyed(&name[2..], name)).collect(), 100).await;
        assert_eq!(names(&rows), expected);

        let mut read = Read::new(Shards::ALL, 3);
        read.skip = vec![rows[0].reference.id, rows[2].reference.id];
        assert_eq!(names(&self.fresh(&read).await), ["101", "103", "104"], "skipped rows do not count");
        for (bytes, count) in [(1, 1), (3, 1), (4, 2)] {
            read.bytes = bytes;
            assert_eq!(
                self.fresh(&read).await.len(),
                count,
                "a read stops at the row that reaches its bytes"
            );
        }
        let shard = Shards::from_iter([rows[0].shard]);
        let in_shard = rows.iter().filter(|row| row.shard == rows[0].shard);
        assert_eq!(names(&self.fresh(&Read::new(shard, 1000)).await), names(in_shard));
        assert!(rows.iter().zip(&rows[10..]).all(|(a, b)| a.shard == b.shard), "a key keeps its shard");
        let spread: Shards = rows.iter().map(|row| row.shard).collect();
        assert!(spread.len() >= usize::from(self.store.shard_count()).min(4), "keys spread over the shards");
        self.settle(&rows, Change::Published).await;
    }

    async fn keys_are_bytes(&self) {
        let first = self.add(vec![keyed("e", "e")], 1).await;
        self.settle(&first, retry(Duration::ZERO, false)).await;
        let others = self.add(["E", "e ", "é", "e\t"].map(|key| keyed(key, key)).into(), 4).await;
        assert!(
            others.iter().all(|row| row.readiness == Readiness::Ready),
            "only the same bytes are the same key"
        );
        self.settle(others.iter().chain(&self.due(&all()).await), Change::Published).await;
    }

    async fn a_failure_holds_its_key_alone(&self) {
        let rows =
            self.add(vec![keyed("a", "a1"), keyed("a", "a2"), keyed("a", "a3"), keyed("b", "b1")], 4).await;
        self.store
            .settle(&[
                (rows[0].reference, retry(Duration::from_millis(50), true)),
                (rows[1].reference, Change::Park { due: false }),
            ])
            .await
            .unwrap();
        let fresh = self.fresh(&all()).await;
        assert_eq!(
            fresh.iter().map(|row| row.readiness).collect::<Vec<_>>(),
            [Readiness::Held, Readiness::Ready]
        );
        self.settle(&fresh[..1], Change::Park { due: false }).await;
        self.settle(&fresh[1..], Change::Published).await;
        assert!(!self.store.is_drained().await.unwrap());

        eventually("the retry is due", async || !self.due(&all()).await.is_empty()).await;
        let run = self.due(&all()).await;
        assert_eq!(names(&run), ["a1", "a2", "a3"][..run.len()], "a run is a prefix of its key");
        assert_eq!((run[0].attempts, run[0].readiness), (1, Readiness::Ready));
        let mut reads = [all(), all(), all()];
        reads[0].skip = vec![run[0].reference.id];
        reads[1].skip_topics = vec!["topic".to_owned()];
        reads[2].rows_per_key = 1;
        for (read, count) in reads.iter().zip([0, 0, 1]) {
            assert_eq!(self.due(read).await.len(), count, "{read:?}");
        }

        let mut head = run[0].clone();
        for (scope, next) in
            [(Scope::Keys(vec![Key::new("a"), Key::new("none")]), "a2"), (Scope::Shards(Shards::ALL), "a3")]
        {
            self.settle([&head], Change::Published).await;
            assert!(self.due(&all()).await.is_empty(), "a follower waits to be unblocked");
            self.store.unblock(&scope).await.unwrap();
            head = self.due(&all()).await.remove(0);
            assert_eq!(names([&head]), [next]);
        }
        self.settle([&head], Change::Published).await;
    }

    async fn stale_and_repeated_changes_do_nothing(&self) {
        let rows = self.add(vec![keyed("s", "s")], 1).await;
        // A row that is parked in flight can still be settled as it was read.
        self.settle(&rows, Change::Park { due: false }).await;
        for change in [
            retry(Duration::ZERO, true),
            retry(Duration::ZERO, true),
            Change::Park { due: false },
            Change::Published,
        ] {
            self.settle(&rows, change).await;
        }
        let due = self.due(&all()).await;
        assert_eq!(due.iter().map(|row| row.attempts).collect::<Vec<_>>(), [1]);
        self.settle(&due, retry(Duration::ZERO, false)).await;
        let due = self.due(&all()).await;
        assert_eq!(due[0].attempts, 1, "an outage counts no attempt");
        self.settle(&due, Change::Published).await;
        self.settle(&due, retry(Duration::ZERO, true)).await;
        assert!(self.due(&all()).await.is_empty(), "a published row stays published");
    }

    async fn a_dead_row_holds_unless_skipped(&self) {
        let rows = self
            .add(vec![keyed("held", "h1"), keyed("skip", "s1"), keyed("held", "h2"), keyed("skip", "s2")], 4)
            .await;
        self.settle(&rows[..1], Change::Dead { hold: true, error: "no".to_owned() }).await;
        self.settle(&rows[1..2], Change::Dead { hold: false, error: "no".to_owned() }).await;
        let fresh = self.fresh(&all()).await;
        assert_eq!(
            fresh.iter().map(|row| row.readiness).collect::<Vec<_>>(),
            [Readiness::Held, Readiness::Ready]
        );
        self.settle(&fresh[..1], Change::Park { due: true }).await;
        self.settle(&fresh[1..], Change::Published).await;
        self.store.unblock(&Scope::Shards(Shards::ALL)).await.unwrap();
        assert!(self.due(&all()).await.is_empty(), "nothing behind a dead row is due");
        eventually("only dead and held rows remain", async || self.store.is_drained().await.unwrap()).await;
    }

    async fn delayed_rows_wait_and_hold_nothing(&self) {
        let soon = keyed("d", "soon").deliver_after(Duration::from_millis(200));
        let rows = self.add(vec![keyed("d", "late").deliver_after(HOUR), soon, keyed("d", "now")], 3).await;
        assert_eq!(
            (rows[0].readiness, &rows[0].order_key, &rows[1].order_key),
            (Readiness::NotDue, &None, &None)
        );
        self.settle(&rows[..2], Change::Park { due: true }).await;
        let fresh = self.fresh(&all()).await;
        assert_eq!(fresh[0].readiness, Readiness::Ready);
        eventually("the short delay is over", async || !self.due(&all()).await.is_empty()).await;
        let due = self.due(&all()).await;
        assert_eq!(names(&due), ["soon"]);
        let published: Vec<(RowRef, _)> =
            fresh.iter().chain(&due).map(|row| (row.reference, Change::Published)).collect();
        self.store.settle(&published).await.unwrap();
    }

    /// A store need not keep tails.
    async fn tails_only_move_on(&self) {
        let Some(tails) = self.store.tails() else { return };
        let rows = self.add(vec![keyed("a", "1"), keyed("b", "2"), keyed("a", "3")], 3).await;
        links::tails_only_move_on(tails, &rows).await;
        let published = Vec::from_iter(rows.iter().map(|row| (row.reference, Change::Published)));
        self.store.settle(&published).await.unwrap();
    }

    async fn a_relay_drains_it_in_order(&self) {
        (self.enqueue)((0..2500).map(|n| keyed(&format!("k{}", n % 7), &format!("{n:04}"))).collect()).await;
        let mut events = drain(Arc::clone(&self.store)).await;
        events.sort_by(|a, b| a.key().cmp(&b.key()));
        let mut expected: Vec<_> = (0..2500).collect();
        expected.sort_by_key(|n| n % 7);
        assert!(
            events
                .iter()
                .map(|event| event.payload().unwrap().clone())
                .eq(expected.iter().map(|n| format!("{n:04}")))
        );
    }
}
