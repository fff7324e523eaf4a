//! Positions, gaps, contents and bounds with Redis Streams.

use std::ops::Range;
use std::sync::Arc;

use txoutbox::consumer::{Arrival, Feed, Offset, Received, Streams, Subscription};
use txoutbox::memory::{MemoryInbox, MemoryReceived};
use txoutbox::redis::RedisSource;
use txoutbox::redis::redis::{self, Client, cmd};

use super::Scene;
use crate::support::{Kind, PrivateServer, SECOND, eventually, steadily, texts, unique, variable};

/// A stream whose entry `n` has the payload `n`, the id `n+1-0` and no `event-id`.
struct Stream {
    url: String,
    key: String,
}

impl Stream {
    fn new() -> Self {
        Self { url: variable("TEST_REDIS_URL"), key: unique("stream") }
    }

    fn run(&self, command: &str, arguments: impl redis::ToRedisArgs) {
        cmd(command).arg(&self.key).arg(arguments).exec(&mut Client::open(&*self.url).unwrap()).unwrap();
    }

    fn add(&self, numbers: Range<u64>) {
        let mut all = redis::pipe();
        for number in numbers {
            all.cmd("XADD").arg(&self.key).arg(number + 1).arg(&["event-key", "k0", "payload"]).arg(number);
        }
        all.exec(&mut Client::open(&*self.url).unwrap()).unwrap();
    }

    async fn scene(&self) -> Scene {
        Scene::new(Kind::Sqlite, self.url.clone(), &self.key).await
    }

    /// Its checks are as far apart as they can be, so the reading meets a change first.
    fn reader(&self) -> Reader {
        let received = MemoryInbox::<()>::new().received("c");
        let subscription = Subscription::new(Arc::new(received.clone()), 60 * SECOND);
        Reader {
            feed: Feed::new(RedisSource::connect(&self.url, &self.key).unwrap(), subscription),
            received,
        }
    }
}

/// The shared server would keep it in memory.
impl Drop for Stream {
    fn drop(&mut self) {
        let _ = Client::open(&*self.url).and_then(|mut client| cmd("DEL").arg(&self.key).exec(&mut client));
    }
}

struct Reader {
    feed: Feed,
    received: MemoryReceived,
}

impl Reader {
    /// The payloads that come, repeats too, until there are `count`.
    async fn take(&mut self, count: usize) -> Vec<String> {
        let mut events = Vec::new();
        eventually("the entries have come", async || {
            let batch = self.feed.receive().await.unwrap();
            self.received.insert(&batch).await.unwrap();
            self.feed.acknowledge().await.unwrap();
            events.extend(batch.arrivals().iter().map(|arrival| arrival.event().clone()));
            events.len() >= count
        })
        .await;
        texts(&events)
    }
}

fn numbers(numbers: impl IntoIterator<Item = u64>) -> Vec<String> {
    numbers.into_iter().map(|number| number.to_string()).collect()
}

async fn gaps(scene: &Scene) -> i64 {
    scene.db.count("outbox_gaps").await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_reads_all_of_another_database_whose_ids_are_around_the_position() {
    let first = Stream::new();
    let second = Stream { url: format!("{}/3", first.url), key: first.key.clone() };
    first.add(50..51);
    second.add(0..50);
    second.add(51..52);
    let mut scene = first.scene().await;
    scene.drain("").await;
    scene.from.clone_from(&second.url);
    scene.drain("").await;
    assert_eq!(texts(&scene.endpoint.events()), numbers([50].into_iter().chain(0..50).chain([51])));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_trimming_past_a_running_reader_is_a_gap_and_up_to_it_is_none() {
    let stream = Stream::new();
    let mut reader = stream.reader();
    stream.add(0..5);
    assert_eq!(reader.take(5).await, numbers(0..5));
    stream.add(5..10);
    stream.run("XTRIM", &["MAXLEN", "5"]);
    assert_eq!(reader.take(5).await, numbers(5..10));
    assert_eq!(reader.received.gaps().len(), 0);

    stream.add(10..20);
    stream.run("XTRIM", &["MAXLEN", "3"]);
    assert_eq!(reader.take(3).await, numbers(17..20));
    let gaps = reader.received.gaps();
    assert!(gaps.len() == 1 && gaps[0].detail.contains("about 7,"), "{gaps:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_yields_nothing_of_a_stream_that_is_made_anew_before_it_is_verified() {
    let stream = Stream::new();
    let mut reader = stream.reader();
    stream.add(10..15);
    reader.take(5).await;
    stream.run("DEL", None::<u8>);
    // Read on from the position, it would yield the later entries before the earlier ones.
    stream.add(0..5);
    stream.add(20..40);
    assert_eq!(reader.take(25).await, numbers((0..5).chain(20..40)));

    // Here even the position's id is there again.
    stream.run("DEL", None::<u8>);
    (1..=50).for_each(|id| stream.run("XADD", &[&*id.to_string(), "payload", &(100 + id).to_string()]));
    assert_eq!(reader.take(50).await, numbers(101..151));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_deleted_entries_neither_repeat_others_nor_keep_a_run_from_ending() {
    let stream = Stream::new();
    let scene = stream.scene().await;
    stream.add(0..3);
    scene.drain("--start latest").await;
    stream.add(3..8);
    // The entry of the position, and an unread one.
    stream.run("XDEL", &[3, 5]);
    scene.drain("--start latest").await;
    assert_eq!(texts(&scene.endpoint.take()), numbers([3, 5, 6, 7]));
    assert_eq!(gaps(&scene).await, 0);

    // More are gone now than were ever read, though the stream still has some from before `latest`.
    stream.add(8..20);
    stream.run("XDEL", Vec::from_iter(9..20));
    scene.drain("--start latest").await;
    assert_eq!(texts(&scene.endpoint.take()), ["19"]);
    assert_eq!(gaps(&scene).await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_finds_the_offset_of_an_entrys_id() {
    let stream = Stream::new();
    stream.add(0..200);
    stream.run("XTRIM", &["MAXLEN", "190"]);
    let mut source = RedisSource::connect(&stream.url, &stream.key).unwrap();
    for (id, offset) in [
        ("5-0", Offset::from(10)),
        ("11", Offset::from(10)),
        ("20-0", Offset::from(19).with_id("19-0")),
        ("20-1", Offset::from(20).with_id("20-0")),
        ("999-0", Offset::from(200).with_id("200-0")),
    ] {
        assert_eq!(source.offset_of("", id).await.unwrap(), offset, "{id}");
    }
    assert!(source.offset_of("", "yesterday").await.is_err());
}

/// A consumer whose database has only the position of an earlier release.
async fn upgraded(stream: &Stream, position: &str) -> Scene {
    let scene = stream.scene().await;
    let key = &stream.key;
    scene.db.sql(&format!("INSERT INTO outbox_streams VALUES ('{key}', 'redis/{key}', '{position}')")).await;
    scene
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_goes_on_from_the_position_of_an_earlier_release_under_its_ids() {
    let stream = Stream::new();
    stream.add(0..100);
    stream.run("XTRIM", &["MAXLEN", "90"]);
    for (position, options, first, gap_count) in
        [("40-0", "", 40, 0), ("40-0", "--start latest", 40, 0), ("5-0", "", 10, 1)]
    {
        let scene = upgraded(&stream, position).await;
        scene.drain(options).await;
        let events = scene.endpoint.events();
        assert_eq!(texts(&events), numbers(first..100));
        let fields: [&[u8]; 4] = [b"event-key", b"k0", b"payload", b"99"];
        assert_eq!(
            events.last().unwrap().id(),
            Arrival::derived_id(&format!("{}/100-0", stream.key), &fields)
        );
        assert_eq!(gaps(&scene).await, gap_count);
        assert_eq!(scene.db.count(&format!("outbox_streams WHERE position = '{position}'")).await, 1);
    }
    let of_another_stream = upgraded(&stream, "40-7").await;
    of_another_stream.consume("--until-empty").wait().await.fails(1, "outbox rewind");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_keeps_repeated_and_binary_fields() {
    let mut stream = Stream::new();
    let fields: [&[u8]; 11] =
        [b"*", b"payload", b"1", b"hop", b"a", b"hop", b"b", b"payload", b"2", b"raw", b"\xff\0"];
    stream.run("XADD", &fields);
    // A service's own client may speak this.
    stream.url += "?protocol=resp3";
    let mut reader = stream.reader();
    assert_eq!(reader.take(1).await, ["1"]);
    let event = &reader.received.waiting()[0];
    assert_eq!(event.header("payload"), Some("2"));
    assert_eq!(event.header("outbox-exact-headers"), Some(r#"[["hop","a"],["hop","b"],["raw","%FF%00"]]"#));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_needs_no_right_but_to_read_and_names_one_that_it_lacks() {
    let server = PrivateServer::new("redis");
    let stream = Stream { url: server.variable("TEST_REDIS_URL"), key: unique("stream") };
    let allow = |rules: &[&str]| {
        cmd("ACL")
            .arg(&["SETUSER", "reader"])
            .arg(rules)
            .exec(&mut Client::open(&*stream.url).unwrap())
            .unwrap();
    };
    allow(&["on", ">secret", "~*", "+xread", "+xrange"]);
    let mut scene = stream.scene().await;
    scene.from = stream.url.replace("://", "://reader:secret@");
    scene.consume("").wait().await.fails(1, "XINFO STREAM");
    allow(&["+xinfo|stream"]);
    for part in [0..3, 3..6] {
        stream.add(part);
        scene.drain("").await;
    }
    assert_eq!(texts(&scene.endpoint.events()), numbers(0..6));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_large_entries_after_many_small_ones_take_little_memory() {
    let server = PrivateServer::new("redis");
    let stream = Stream { url: server.variable("TEST_REDIS_URL"), key: unique("stream") };
    cmd("CONFIG").arg(&["SET", "appendonly", "no"]).exec(&mut Client::open(&*stream.url).unwrap()).unwrap();
    stream.add(0..3000);
    let large = "x".repeat(1 << 20);
    (0..400).for_each(|_| stream.run("XADD", &["*", "event-id", &unique("id"), "payload", &large]));
    let scene = Scene::new(Kind::Postgres, stream.url.clone(), &stream.key).await;
    // Payloads are cut, so that the memory is the source's own.
    scene.db.sql(
        "CREATE FUNCTION cut() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.payload = 'x'; RETURN NEW; END $$;
         CREATE TRIGGER cut BEFORE INSERT ON outbox_received FOR EACH ROW EXECUTE FUNCTION cut()",
    )
    .await;
    let consumer = scene.consume("");
    steadily("all have come", async || {
        Some(scene.endpoint.events().len() as i64).filter(|&count| count < 3400)
    })
    .await;
    let peak = consumer.memory("VmHWM");
    println!("{peak} MiB");
    assert!(peak < 200, "{peak} MiB");
}
