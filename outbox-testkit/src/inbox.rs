//! The conformance suite for an [`Inbox`].

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::Notify;
use txoutbox_core::inbox::Outcome;
use txoutbox_core::{BoxError, ErrorKind, Inbox};

/// Checks that `inbox`, which is empty, applies each event once.
///
/// `work` records a name in the handler's transaction, and `count` says how often a name has been
/// recorded and committed. The inbox must allow four transactions at once, or make them wait.
///
/// # Panics
/// At the first breach.
pub async fn check_inbox<I: Inbox>(
    inbox: I,
    work: impl AsyncFn(&mut I::Transaction, &str),
    count: impl AsyncFn(&str) -> usize,
) {
    let apply = async |consumer: &str, id: &str, name: &str| {
        let handler = async |transaction: &mut I::Transaction| {
            work(transaction, name).await;
            Ok::<_, BoxError>(7)
        };
        inbox.once(consumer, id, handler).await.unwrap()
    };

    assert_eq!(apply("c", "1", "once").await, Outcome::Applied(7));
    assert_eq!(apply("c", "1", "once").await, Outcome::Skipped);
    assert_eq!(count("once").await, 1);

    let long = "é".repeat(127);
    let pairs = [
        ("other", "1"),
        ("C", "1"),
        ("c", "e"),
        ("c", "E"),
        ("c", "e "),
        ("c", "é"),
        ("c", "'\\"),
        ("c", &long),
    ];
    for (consumer, id) in pairs {
        assert!(
            apply(consumer, id, "distinct").await.is_applied(),
            "{consumer:?} and {id:?} are compared as bytes"
        );
    }
    let refused = inbox.once("c", &"x".repeat(256), async |_| Ok::<_, BoxError>(())).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);

    // A handler that fails, panics or is cancelled leaves neither its work nor the marker.
    let failed = inbox.once("c", "undone", async |transaction| {
        work(transaction, "undone").await;
        Err::<(), _>("no")
    });
    let error = failed.await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Handler);
    assert_eq!(error.into_source().unwrap().to_string(), "no");
    let panicked = inbox.once("c", "undone", async |transaction| -> Result<(), BoxError> {
        work(transaction, "undone").await;
        std::panic::resume_unwind(Box::new("the handler panics"))
    });
    assert!(AssertUnwindSafe(panicked).catch_unwind().await.is_err());
    let worked = Notify::new();
    let stuck = inbox.once("c", "undone", async |transaction| -> Result<(), BoxError> {
        work(transaction, "undone").await;
        worked.notify_one();
        std::future::pending().await
    });
    tokio::select! {
        outcome = stuck => panic!("the handler did not run: {outcome:?}"),
        () = worked.notified() => {}
    }
    assert!(apply("c", "undone", "undone").await.is_applied());
    assert_eq!(count("undone").await, 1);

    // Racing consumers: the first handler fails, one commits, and none reports success before that.
    for round in 0..5 {
        let name = format!("race {round}");
        let first = std::sync::Mutex::new(true);
        let racer = async || {
            let outcome = inbox.once("c", &name, async |transaction| {
                work(transaction, &name).await;
                if std::mem::take(&mut *first.lock().unwrap()) { Err("no") } else { Ok(()) }
            });
            let outcome = outcome
                .await
                .map_err(|error| assert_eq!(error.kind(), ErrorKind::Handler, "{error:?}"))
                .ok()?;
            assert_eq!(count(&name).await, 1, "success was reported before the work was committed");
            Some(outcome)
        };
        let outcomes: Vec<_> = join_all((0..4).map(|_| racer())).await.into_iter().flatten().collect();
        assert_eq!((outcomes.len(), outcomes.iter().filter(|outcome| outcome.is_applied()).count()), (3, 1));
    }

    let gated = [
        ("a", -5, true),
        ("a", 2, true),
        ("a", 2, false),
        ("a", 1, false),
        ("A", 1, true),
        ("a", i64::MAX, true),
    ];
    for (n, (key, version, applied)) in gated.into_iter().enumerate() {
        let id = format!("gated {n}");
        let failed = inbox.once_if_newer("c", &id, key, version, async |_| Err::<(), _>("no")).await;
        assert_eq!(failed.is_err(), applied, "a failed handler does not raise the version");
        let outcome = inbox.once_if_newer("c", &id, key, version, async |_| Ok::<_, BoxError>(())).await;
        assert_eq!(outcome.unwrap().is_applied(), applied, "version {version} of {key:?}");
    }
}
