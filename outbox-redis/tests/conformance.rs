//! The conformance suites.

use txoutbox_core::memory::{MemoryInbox, MemoryTransaction};
use txoutbox_core::{Event, Publisher, Source, Uuid};
use txoutbox_redis::redis::{self, Value, cmd};
use txoutbox_redis::{RedisPublisher, RedisSource, event_from};
use txoutbox_testkit::{
    Case, HostileBroker, RawMessage, check_hostile_source, check_publisher, check_publisher_failures,
    check_source,
};

fn url_and_stream() -> (String, String) {
    (std::env::var("TEST_REDIS_URL").unwrap(), format!("test_{}", Uuid::now_v7().simple()))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn redis_conforms() {
    let (url, stream) = url_and_stream();
    let mut connection = redis::Client::open(&*url).unwrap().get_connection().unwrap();
    let mut after = "-".to_owned();
    // A missing stream is created, so what fails is a key of another type.
    let not_a_stream = format!("{stream}_text");
    cmd("SET").arg(&not_a_stream).arg("x").exec(&mut connection).unwrap();
    let receive = async || {
        let entries: Vec<Value> =
            cmd("XRANGE").arg(&stream).arg(&after).arg("+").query(&mut connection).unwrap();
        let events = entries.into_iter().map(|entry| {
            let (id, fields): (String, Vec<_>) = redis::from_redis_value(entry).unwrap();
            after = format!("({id}");
            event_from(&stream, &fields, None).unwrap()
        });
        events.collect()
    };
    check_publisher(RedisPublisher::connect(&url).unwrap(), &stream, receive).await;

    // Bound, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let unreachable = RedisPublisher::connect(&format!("redis://{}", closed.local_addr().unwrap())).unwrap();
    check_publisher_failures(RedisPublisher::connect(&url).unwrap(), &stream, &not_a_stream, unreachable)
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_redis_source_conforms() {
    let (url, stream) = url_and_stream();
    check_source(
        async || RedisSource::connect(&url, &stream).unwrap(),
        RedisPublisher::connect(&url).unwrap(),
        &stream,
    )
    .await;
}

struct Redis {
    url: String,
    connection: redis::aio::MultiplexedConnection,
    keys: parking_lot::Mutex<Vec<String>>,
}

impl Redis {
    async fn ask<T: redis::FromRedisValue>(&self, command: &redis::Cmd) -> T {
        command.query_async(&mut self.connection.clone()).await.unwrap()
    }
}

impl HostileBroker for Redis {
    fn excuse(&self, _: Case) -> Option<&'static str> {
        None
    }

    async fn sources(&self, topics: &[&str], at_latest: bool) -> Vec<Box<dyn Source>> {
        let mut sources = Vec::<Box<dyn Source>>::new();
        for &topic in topics {
            // To Redis an absent key is an empty stream, so a stream is missing where its key has another type.
            self.ask::<()>(cmd("SET").arg(topic).arg("no stream").arg("NX")).await;
            let source = RedisSource::connect(&self.url, topic).unwrap();
            sources.push(Box::new(if at_latest { source.start_at_latest() } else { source }));
        }
        sources
    }

    async fn create(&self, topic: &str) {
        self.keys.lock().push(topic.to_owned());
        self.delete(topic).await;
        self.ask::<()>(cmd("XGROUP").arg("CREATE").arg(topic).arg(&["theirs", "0", "MKSTREAM"])).await;
    }

    async fn send(&self, topic: &str, messages: &[RawMessage]) {
        let mut all = redis::pipe();
        for RawMessage { id, key, payload, .. } in messages {
            all.cmd("XADD").arg(topic).arg(&["*", "event-key", key, "payload", payload]);
            all.arg(id.as_ref().map(|id| ("event-id", id)));
        }
        all.exec_async(&mut self.connection.clone()).await.unwrap();
    }

    async fn send_unreadable(&self, topic: &str) {
        self.ask::<()>(cmd("XADD").arg(topic).arg(&["*", "event-key", "odd", "outbox-extra", "{"])).await;
    }

    async fn trim(&self, topic: &str) {
        self.ask::<()>(cmd("XTRIM").arg(topic).arg("MAXLEN").arg(0)).await;
    }

    async fn delete(&self, topic: &str) {
        self.ask::<()>(cmd("DEL").arg(topic)).await;
    }

    async fn restore_after(&self, topic: &str, meanwhile: impl Future<Output = ()>) {
        let backup: Vec<u8> = self.ask(cmd("DUMP").arg(topic)).await;
        meanwhile.await;
        self.ask::<()>(cmd("RESTORE").arg(topic).arg(0).arg(backup).arg("REPLACE")).await;
    }
}

/// The shared server would keep the large messages in memory.
impl Drop for Redis {
    fn drop(&mut self) {
        let _ = redis::Client::open(&*self.url)
            .and_then(|mut client| cmd("DEL").arg(&*self.keys.lock()).exec(&mut client));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_redis_source_survives_the_hostile_suite() {
    let url = std::env::var("TEST_REDIS_URL").unwrap();
    let patient = redis::AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
    let client = redis::Client::open(&*url).unwrap();
    let connection = client.get_multiplexed_async_connection_with_config(&patient).await.unwrap();
    check_hostile_source(Redis { url, connection, keys: Default::default() }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn streams_of_one_name_on_two_servers_keep_their_own_positions() {
    async fn count(total: &mut MemoryTransaction<u32>, _: Event) -> txoutbox_core::Result<()> {
        **total += 1;
        Ok(())
    }
    let (url, stream) = url_and_stream();
    let inbox = MemoryInbox::new();
    let servers = [format!("{url}/1"), format!("{url}/2")];
    for server in &servers {
        RedisPublisher::connect(server).unwrap().publish(&Event::new(server, &stream)).await.unwrap();
    }
    // The later entry first, whose position is past the other.
    for server in servers.iter().rev() {
        let source = RedisSource::connect(server, &stream).unwrap().server_label(server);
        inbox.consumer("c").from(source).on(count).run_until_empty(std::future::pending()).await.unwrap();
    }
    assert_eq!(inbox.state().await, 2);
}

/// With a second provider linked, the client would panic where it now finds ours. No other test here uses TLS.
#[tokio::test]
async fn tls_has_a_provider_before_the_client_looks_for_one() {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let publisher =
        RedisPublisher::connect(&format!("rediss://localhost:{}", server.local_addr().unwrap().port()))
            .unwrap();
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
    // One poll begins to connect, and ends before the client has resolved the address.
    let _ = futures::poll!(publisher.ping());
    assert!(rustls::crypto::CryptoProvider::get_default().is_some());
}
