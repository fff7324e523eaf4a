//! Positions, gaps, order and the kinds of stream with JetStream.

use std::ops::Range;
use std::sync::Arc;

use serde_json::{Value, json};
use txoutbox::consumer::{Arrival, Feed, Received, Subscription};
use txoutbox::memory::{MemoryInbox, MemoryReceived};
use txoutbox::nats::NatsSource;
use txoutbox::nats::async_nats::{self, HeaderMap, jetstream};

use super::Scene;
use crate::support::{Kind, SECOND, eventually, texts, unique, variable};

/// Streams and subjects whose names begin with one test's own.
struct Space {
    url: String,
    name: String,
    context: jetstream::Context,
}

impl Space {
    async fn new() -> Self {
        let url = variable("TEST_NATS_URL");
        let mut context = jetstream::new(async_nats::connect(&url).await.unwrap());
        context.set_timeout(60 * SECOND);
        Self { url, name: unique("space"), context }
    }

    /// One whose stream `main` has all of its subjects.
    async fn with_stream(settings: Value) -> Self {
        let space = Self::new().await;
        space.create("main", ">", settings).await;
        space
    }

    fn stream(&self, stream: &str) -> String {
        format!("{}_{stream}", self.name)
    }

    fn subject(&self, subject: &str) -> String {
        format!("{}.{subject}", self.name)
    }

    async fn ask(&self, api: &str, stream: &str, request: Value) -> Value {
        let answer: Value =
            self.context.request(format!("{api}.{}", self.stream(stream)), &request).await.unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        answer
    }

    async fn create(&self, stream: &str, subject: &str, mut settings: Value) {
        settings["name"] = self.stream(stream).into();
        if !subject.is_empty() {
            settings["subjects"] = json!([self.subject(subject)]);
        }
        self.ask("STREAM.CREATE", stream, settings).await;
    }

    async fn holds(&self, stream: &str, count: usize) {
        let messages = async || self.ask("STREAM.INFO", stream, json!({})).await["state"]["messages"].take();
        eventually("the copy has caught up", async || messages().await == count).await;
    }

    async fn created(&self) -> i128 {
        self.context
            .get_stream(self.stream("main"))
            .await
            .unwrap()
            .cached_info()
            .created
            .unix_timestamp_nanos()
    }

    /// The messages have one key and no id, and go to the subjects in turn.
    async fn send(&self, subjects: &[&str], numbers: Range<usize>) {
        for number in numbers {
            let headers = HeaderMap::from_iter([("event-key".parse().unwrap(), "k0".parse().unwrap())]);
            let subject = self.subject(subjects[number % subjects.len()]);
            let sent = self.context.publish_with_headers(subject, headers, number.to_string().into());
            sent.await.unwrap().await.unwrap();
        }
    }

    /// Its consumer's name is the subject, which NATS does not allow for a durable.
    async fn scene(&self, subject: &str) -> Scene {
        Scene::new(Kind::Sqlite, self.url.clone(), &self.subject(subject)).await
    }

    async fn reader(&self, subjects: &[&str], received: &MemoryReceived) -> Reader {
        let mut source = NatsSource::connect(&self.url).await.unwrap();
        for subject in subjects {
            source = source.subject(self.subject(subject));
        }
        let subscription = Subscription::new(Arc::new(received.clone()), 3 * SECOND);
        Reader { feed: Feed::new(source, subscription), received: received.clone() }
    }
}

struct Reader {
    feed: Feed,
    received: MemoryReceived,
}

impl Reader {
    async fn step(&mut self) {
        self.received.insert(&self.feed.receive().await.unwrap()).await.unwrap();
        self.feed.acknowledge().await.unwrap();
    }

    async fn drain(&mut self) -> Vec<String> {
        eventually("it is drained", async || {
            self.step().await;
            self.feed.is_drained().await.unwrap()
        })
        .await;
        texts(&self.received.waiting())
    }
}

fn database() -> MemoryReceived {
    MemoryInbox::<()>::new().received("c")
}

fn numbers(numbers: impl IntoIterator<Item = usize>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_retention_of_other_subjects_is_no_gap_and_of_unread_messages_is_one() {
    let space = Space::with_stream(json!({"max_msgs": 20})).await;
    let received = database();
    let mut reader = space.reader(&["busy", "quiet"], &received).await;
    space.send(&["quiet"], 0..1).await;
    for subjects in
        [["busy", "theirs"], ["theirs"; 2], ["theirs"; 2], ["theirs"; 2], ["busy"; 2], ["busy"; 2]]
    {
        space.send(&subjects, 100..110).await;
        reader.drain().await;
    }
    space.send(&["quiet"], 1..2).await;
    assert_eq!(reader.drain().await.len(), 27);
    reader.feed.close().await;
    reader.drain().await;
    assert_eq!(received.gaps().len(), 0);

    // The server sends a consumer only so much ahead, and drops the rest meanwhile.
    space.send(&["busy"], 0..3000).await;
    assert!(reader.drain().await.len() < 3027);
    assert!(received.gaps().iter().any(|gap| gap.stream.ends_with(".busy")), "{:?}", received.gaps());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_a_subject_that_had_no_message_from_the_start_of_a_stream_that_is_made_anew() {
    let space = Space::with_stream(json!({})).await;
    let mut reader = space.reader(&["quiet"], &database()).await;
    space.send(&["theirs"], 0..10).await;
    reader.drain().await;
    reader.feed.close().await;
    space.context.delete_stream(space.stream("main")).await.unwrap();
    space.create("main", ">", json!({})).await;
    space.send(&["quiet"], 0..15).await;
    assert_eq!(reader.drain().await, numbers(0..15));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_subjects_of_one_stream_stay_with_one_process_and_in_order() {
    let space = Space::with_stream(json!({})).await;
    let scene = space.scene("b").await;
    let readers = async || scene.db.count("outbox_consumer_relays WHERE shards <> 0").await;
    let old = scene.consume("--lease 3s --start latest");
    let has_position = async |subject| {
        scene.db.count(&format!("outbox_streams WHERE stream LIKE 'jetstream/%.{subject}'")).await == 1
    };
    eventually("the first position is stored", async || has_position("b").await).await;
    space.send(&["b"], 0..5).await;
    scene.endpoint.receives(5).await;

    // A deploy adds a subject, which either new process could claim while the old one has the other.
    let both = format!("--lease 3s --start latest --topic {}", space.subject("a"));
    let mut new = Vec::from_iter([(); 2].map(|()| scene.consume(&both)));
    eventually("all three work", async || has_position("a").await && readers().await == 3).await;
    assert_eq!(scene.db.count(r#"outbox_streams WHERE position LIKE '%"reader":"%'"#).await, 1);
    old.stop().await.ok();
    space.send(&["a", "b"], 5..300).await;
    scene.endpoint.receives(300).await;
    new.push(scene.consume(&both));
    new.drain(..2);
    space.send(&["a", "b"], 300..600).await;
    assert_eq!(texts(&scene.endpoint.receives(600).await), numbers(0..600));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_all_of_a_stream_that_is_created_later_under_the_wildcard() {
    let space = Space::new().await;
    space.create("first", "a", json!({})).await;
    space.send(&["a"], 100..105).await;
    let scene = space.scene(">").await;
    let _consumer = scene.consume("--lease 3s --start latest");
    eventually("it has begun", async || {
        scene.db.count("outbox_streams WHERE stream LIKE 'latest/%'").await == 1
    })
    .await;
    space.send(&["a"], 0..5).await;
    scene.endpoint.receives(5).await;
    space.create("second", "b", json!({})).await;
    space.send(&["b"], 5..10).await;
    assert_eq!(texts(&scene.endpoint.receives(10).await), numbers(0..10));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_a_mirror_or_a_sourced_stream_and_never_beside_its_origin() {
    let space = Space::with_stream(json!({})).await;
    let main = json!({ "name": space.stream("main") });
    space.create("mirror", "", json!({ "mirror": main })).await;
    space.create("second_mirror", "", json!({ "mirror": main })).await;
    space.create("sourced", "", json!({ "sources": [main] })).await;
    space.send(&["a"], 0..5).await;
    let of_the_origin = space.scene("a").await;
    of_the_origin.drain("").await;
    // With no markers, only the position keeps those from coming again.
    of_the_origin.db.sql("DELETE FROM outbox_inbox").await;
    space.send(&["a"], 5..10).await;
    for copy in ["mirror", "second_mirror", "sourced"] {
        space.holds(copy, 10).await;
    }
    space.context.delete_stream(space.stream("main")).await.unwrap();
    of_the_origin.drain("").await;
    assert_eq!(texts(&of_the_origin.endpoint.events()), numbers(0..10));

    for is_a_mirror in [true, false] {
        let copies = Space::with_stream(json!({})).await;
        let main = json!({ "name": copies.stream("main") });
        let settings = if is_a_mirror { json!({ "mirror": main }) } else { json!({ "sources": [main] }) };
        copies.create("copy", "", settings).await;
        copies.send(&["a", "theirs"], 0..10).await;
        copies.holds("copy", 10).await;
        copies.context.delete_stream(copies.stream("main")).await.unwrap();
        assert_eq!(copies.reader(&["a"], &database()).await.drain().await, numbers((0..10).step_by(2)));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_streams_with_consumer_limits() {
    for retention in ["limits", "workqueue"] {
        let limits = json!({"inactive_threshold": 10_000_000_000_u64, "max_ack_pending": 5});
        let space = Space::with_stream(json!({"retention": retention, "consumer_limits": limits})).await;
        space.send(&["a"], 0..20).await;
        assert_eq!(space.reader(&["a"], &database()).await.drain().await, numbers(0..20));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_one_stream_while_another_takes_no_consumer() {
    let space = Space::new().await;
    space.create("healthy", "a", json!({})).await;
    space.create("full", "b", json!({"max_consumers": 1})).await;
    let theirs = json!({"stream_name": space.stream("full"), "config": {"durable_name": "theirs"}});
    space.ask("CONSUMER.CREATE", "full.theirs", theirs).await;
    space.send(&["a"], 0..5).await;
    space.send(&["b"], 5..10).await;
    let mut reader = space.reader(&["*"], &database()).await;
    eventually("it reads the one and names the other", async || {
        reader.step().await;
        let names_it =
            reader.feed.troubles().iter().any(|error| format!("{error:#}").contains("maximum consumers"));
        names_it && reader.received.waiting().len() == 5
    })
    .await;
    space.context.delete_consumer_from_stream("theirs", space.stream("full")).await.unwrap();
    assert_eq!(reader.drain().await, numbers(0..10));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_refuses_a_second_database_its_durable() {
    let space = Space::with_stream(json!({"retention": "workqueue"})).await;
    let first = space.scene("a").await;
    first.drain("").await;
    space.send(&["a"], 0..10).await;
    space.scene("a").await.consume("").wait().await.fails(1, "another database");
    first.drain("").await;
    assert_eq!(texts(&first.endpoint.events()), numbers(0..10));
}

async fn create_durable(space: &Space, ack_wait_seconds: u64) {
    let config = json!({"durable_name": "c", "filter_subject": space.subject("a"), "ack_policy": "explicit",
                        "max_ack_pending": 1, "ack_wait": ack_wait_seconds * 1_000_000_000});
    space
        .ask("CONSUMER.CREATE", "main.c", json!({"stream_name": space.stream("main"), "config": config}))
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_says_so_when_two_databases_read_a_durable_that_it_did_not_make() {
    let space = Space::with_stream(json!({"retention": "workqueue"})).await;
    create_durable(&space, 30).await;
    let mut first = space.reader(&["a"], &database()).await;
    first.drain().await;
    let error = space.reader(&["a"], &database()).await.feed.receive().await.unwrap_err();
    assert!(format!("{error:#}").contains("another client reads"), "{error:#}");
}

fn old_id(space: &Space, created: i128, sequence: u64) -> String {
    Arrival::derived_id(&format!("{}/{sequence}", space.stream("main")), &[&created.to_be_bytes()])
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_goes_on_from_the_position_of_an_earlier_release_under_its_ids() {
    let space = Space::with_stream(json!({})).await;
    space.send(&["a"], 0..10).await;
    let created = space.created().await;
    let upgraded = async |created: i128| {
        let scene = space.scene("a").await;
        let values = format!("'{0}', 'nats/{1}/{0}', '{created}/4'", scene.topic, space.stream("main"));
        scene.db.sql(&format!("INSERT INTO outbox_streams VALUES ({values})")).await;
        scene
    };
    for options in ["", "--start latest"] {
        let scene = upgraded(created).await;
        scene.drain(options).await;
        let events = scene.endpoint.events();
        assert_eq!(texts(&events), numbers(4..10));
        assert_eq!(events[0].id(), old_id(&space, created, 5));
        assert_eq!(scene.db.count(&format!("outbox_streams WHERE position = '{created}/4'")).await, 1);
    }
    upgraded(created - 1).await.consume("--until-empty").wait().await.fails(1, "outbox rewind");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_takes_over_the_durable_of_an_earlier_release_under_its_ids() {
    let space = Space::with_stream(json!({"retention": "workqueue"})).await;
    create_durable(&space, 3).await;
    space.send(&["a"], 0..3).await;
    let received = database();
    assert_eq!(space.reader(&["a"], &received).await.drain().await, numbers(0..3));
    assert_eq!(received.waiting()[0].id(), old_id(&space, space.created().await, 1));
    let faults = space.reader(&["a"], &database()).await.feed.diagnose().await.unwrap();
    assert!(faults.concat().contains("another database"), "{faults:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_keeps_repeated_headers_and_those_named_nats() {
    let space = Space::with_stream(json!({})).await;
    let mut headers = HeaderMap::new();
    for (name, value) in
        [("hop", "a"), ("hop", "b"), ("event-id", "1"), ("Nats-Msg-Id", "2"), ("Nats-Own", "x")]
    {
        headers.append(name, value);
    }
    space.context.publish_with_headers(space.subject("a"), headers, "0".into()).await.unwrap().await.unwrap();
    let received = database();
    space.reader(&["a"], &received).await.drain().await;
    let event = &received.waiting()[0];
    assert_eq!([event.header("Nats-Msg-Id"), event.header("Nats-Own")], [Some("2"), Some("x")]);
    assert_eq!(event.header("outbox-exact-headers"), Some(r#"[["hop","a"],["hop","b"]]"#));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_reads_all_of_a_new_stream_that_has_a_hole_at_the_position() {
    let space = Space::with_stream(json!({})).await;
    let mut reader = space.reader(&["a"], &database()).await;
    space.send(&["a"], 0..5).await;
    reader.drain().await;
    reader.feed.close().await;
    space.context.delete_stream(space.stream("main")).await.unwrap();
    space.create("main", ">", json!({})).await;
    space.send(&["a"], 5..15).await;
    space.ask("STREAM.MSG.DELETE", "main", json!({"seq": 5})).await;
    assert_eq!(reader.drain().await, numbers((0..9).chain(10..15)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_misses_nothing_when_a_subject_is_widened_at_latest_and_refuses_an_overlap() {
    let space = Space::with_stream(json!({})).await;
    let scene = space.scene("a").await;
    let consume = async |subjects: &str| {
        let command = scene.command("--start latest --until-empty");
        let command = command.replace(&format!("--topic {}", scene.topic), &format!("--topic {subjects}"));
        super::spawn(&scene.db.url, &command).wait().await
    };
    space.send(&["a"], 0..2).await;
    consume(&space.subject("a")).await.ok();
    space.send(&["a"], 2..5).await;
    consume(&space.subject("*")).await.ok();
    assert_eq!(texts(&scene.endpoint.events()), numbers(2..5));
    let overlapping = consume(&[space.subject(">"), space.subject("a")].join(",")).await;
    assert!(overlapping.code != Some(0) && overlapping.stderr.contains("overlap"), "{overlapping:?}");
}
