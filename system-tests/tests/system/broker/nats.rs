//! NATS JetStream: conformance, restarts, logins, and its traps.

use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use txoutbox::Publisher;
use txoutbox::nats::{NatsPublisher, async_nats};
use txoutbox::publisher::FailureClass;

use crate::broker::common::{
    classes, event, rejects_wildcards_and_adds_nothing, sends_with_config, survives,
};
use crate::support::brokers::{NatsTopic, Topic};
use crate::support::{Db, Kind, PrivateServer, eventually, unique, variable};

async fn ask(url: &str, api: String, request: Value) -> Value {
    let context = async_nats::jetstream::new(async_nats::connect(url).await.unwrap());
    let answer: Value = context.request(api, &request).await.unwrap();
    assert!(answer["error"].is_null(), "{answer}");
    answer
}

pub(crate) async fn create_stream(url: &str, config: Value) {
    ask(url, format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), config).await;
}

/// It has the subjects below its name, which is returned.
async fn interest_stream(url: &str) -> String {
    let name = unique("interest");
    create_stream(url, json!({"name": name, "subjects": [format!("{name}.>")], "retention": "interest"}))
        .await;
    name
}

async fn create_durable(url: &str, stream: &str, mut config: Value) {
    config["durable_name"] = "c".into();
    config["ack_policy"] = "explicit".into();
    ask(url, format!("CONSUMER.CREATE.{stream}.c"), json!({"stream_name": stream, "config": config})).await;
}

async fn messages_in(url: &str, stream: &str) -> Value {
    ask(url, format!("STREAM.INFO.{stream}"), json!({})).await["state"]["messages"].take()
}

/// A publisher whose messages on `subject` get this in place of a stream's acknowledgement.
async fn answered_with(
    client: &async_nats::Client,
    subject: &str,
    reply: serde_json::Value,
) -> NatsPublisher {
    let mut requests = client.subscribe(subject.to_owned()).await.unwrap();
    let replier = client.clone();
    tokio::spawn(async move {
        while let Some(request) = requests.next().await {
            replier.publish(request.reply.unwrap(), reply.to_string().into()).await.unwrap();
        }
    });
    NatsPublisher::new(client.clone())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_carries_an_event_unchanged() {
    let url = variable("TEST_NATS_URL");
    rejects_wildcards_and_adds_nothing(
        NatsTopic::new(&url).await,
        NatsPublisher::connect(&url).await.unwrap(),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_survives_a_restart() {
    let db = Db::new(Kind::Sqlite).await;
    let server = PrivateServer::new("nats");
    let mut topic = NatsTopic::new(&server.variable("TEST_NATS_URL")).await;
    let _relay = db.spawn(&format!("relay --publish {} --max-attempts 1", server.variable("TEST_NATS_URL")));
    survives(&db, &mut topic, async |down| if down { server.stop() } else { server.start() }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_drops_a_retry_and_keeps_a_replay() {
    let url = variable("TEST_NATS_URL");
    let mut topic = NatsTopic::new(&url).await;
    let publisher = NatsPublisher::connect(&url).await.unwrap();
    let once = event(topic.name(), "x");
    for event in [once.clone(), once.clone(), once.clone().with_replays(1)] {
        publisher.publish(&event).await.unwrap();
    }
    assert_eq!(topic.receive().await, [once.clone(), once]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_fails_without_permission_room_or_durability() {
    let url = variable("TEST_NATS_URL");
    let context = async_nats::jetstream::new(async_nats::connect(&url).await.unwrap());
    let [full, unsafe_, memory] = ["full", "async", "memory"].map(unique);
    for mut config in [
        serde_json::json!({"name": full, "max_bytes": 1, "discard": "new"}),
        serde_json::json!({"name": unsafe_, "persist_mode": "async"}),
        serde_json::json!({"name": memory, "storage": "memory"}),
    ] {
        config["subjects"] = serde_json::json!([config["name"]]);
        let reply: serde_json::Value = context
            .request(format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), &config)
            .await
            .unwrap();
        assert!(reply["error"].is_null(), "{reply}");
    }
    let publisher = NatsPublisher::connect(&url.replace("://", "://relay:secret@")).await.unwrap();
    let events = ["forbidden.topic", &full, &unsafe_, &memory].map(|topic| event(topic, "x"));
    assert_eq!(classes(&publisher, events.into()).await, [Some(FailureClass::Failed); 4]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_asks_again_about_a_stream_that_it_could_not_look_at() {
    let url = variable("TEST_NATS_URL");
    let [subject, stream] = ["subject", "late"].map(unique);
    let client = async_nats::connect(&url).await.unwrap();
    // It acknowledges in the name of a stream that JetStream does not know yet.
    let publisher = answered_with(&client, &subject, serde_json::json!({"stream": stream, "seq": 1})).await;
    publisher.publish(&event(&subject, "x")).await.unwrap();
    let config = serde_json::json!({"name": stream, "persist_mode": "async"});
    let _: serde_json::Value =
        async_nats::jetstream::new(client).request(format!("STREAM.CREATE.{stream}"), &config).await.unwrap();
    eventually("it is refused", async || {
        classes(&publisher, vec![event(&subject, "x")]).await == [Some(FailureClass::Failed)]
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_trusts_a_stream_that_it_may_not_look_at_under_a_short_timeout() {
    let db = Db::new(Kind::Sqlite).await;
    let url = variable("TEST_NATS_URL");
    async_nats::jetstream::new(async_nats::connect(&url).await.unwrap())
        .create_stream("hidden")
        .await
        .unwrap();
    db.fill("hidden", 0..3, 1).await;
    let _relay =
        db.spawn(&format!("relay --publish {} --publish-timeout 1s", url.replace("://", "://relay:secret@")));
    db.drained().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_takes_no_acknowledgement_without_a_place_in_the_stream() {
    let client = async_nats::connect(variable("TEST_NATS_URL")).await.unwrap();
    let subject = unique("subject");
    let publisher =
        answered_with(&client, &subject, serde_json::json!({"stream": "s", "seq": 0, "duplicate": true}))
            .await;
    assert_eq!(classes(&publisher, vec![event(&subject, "x")]).await, [Some(FailureClass::Unavailable)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_with_tls_and_a_password() {
    let url = variable("TEST_NATS_URL");
    let config = format!(
        "publish = '{}'\n[nats.tls]\nca = {{ file = 'CA' }}",
        url.replace("nats://", "tls://relay:secret@")
    );
    sends_with_config(&mut NatsTopic::new(&url).await, &config).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_tries_a_denied_subject_rarely_and_charges_no_later_timeout_to_it() {
    let server = PrivateServer::new("nats");
    let publisher =
        NatsPublisher::connect(&server.variable("TEST_NATS_URL").replace("://", "://relay:secret@"))
            .await
            .unwrap();
    let denied = ["forbidden.a", "forbidden.b"].map(|topic| event(topic, "x"));
    assert_eq!(classes(&publisher, denied.to_vec()).await, [Some(FailureClass::Failed); 2]);
    let fails_unsent =
        || publisher.publish(&denied[0]).now_or_never().is_some_and(|outcome| outcome.is_err());
    eventually("the first denial is old", async || !fails_unsent()).await;
    eventually("it fails without being sent", async || fails_unsent()).await;
    server.signal("STOP");
    eventually("it is sent again", async || !fails_unsent()).await;
    let outcomes = classes(&publisher, denied[..1].to_vec()).await;
    server.signal("CONT");
    assert_eq!(outcomes, [Some(FailureClass::Unavailable)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_with_an_nkey() {
    let db = Db::new(Kind::Sqlite).await;
    db.fill("forbidden.topic", 0..1, 1).await;
    let config = format!(
        "publish = '{}'\nnats.nkey = 'SUAIXJZGA643NK5FNUPTKXMRSXNBUKSGYKCB5HSI5A7X7N47Y23E5OGVIU'",
        variable("TEST_NATS_URL")
    );
    db.run(&format!("relay --config {} --until-empty --max-attempts 1", db.file("outbox.toml", &config)))
        .await
        .ok();
    // An anonymous client would be told that there is no stream.
    assert_eq!(db.count("outbox WHERE last_error LIKE '%may not publish%'").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_waits_for_a_consumer_of_an_interest_stream() {
    let db = Db::new(Kind::Sqlite).await;
    let url = variable("TEST_NATS_URL");
    let stream = interest_stream(&url).await;
    let messages = ["a", "b"].map(|subject| txoutbox::Message::new(format!("{stream}.{subject}"), "x"));
    db.enqueue(messages).await;
    let _relay = db.spawn(&format!("relay --publish {url}"));
    let refused = "outbox WHERE published_at IS NULL AND last_error LIKE '%no durable consumer%'";
    eventually("both fail", async || db.count(refused).await == 2).await;

    create_durable(&url, &stream, json!({"filter_subject": format!("{stream}.a")})).await;
    eventually("the one that is wanted goes", async || db.count(refused).await == 1).await;
    assert_eq!(messages_in(&url, &stream).await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_sends_again_what_an_interest_stream_has_dropped_and_calls_a_duplicate() {
    let url = variable("TEST_NATS_URL");
    let stream = interest_stream(&url).await;
    let dropped = event(&format!("{stream}.a"), "x");
    let context = async_nats::jetstream::new(async_nats::connect(&url).await.unwrap());
    let id = async_nats::HeaderMap::from_iter([(
        async_nats::header::NATS_MESSAGE_ID,
        dropped.id().parse().unwrap(),
    )]);
    context.publish_with_headers(dropped.topic().to_owned(), id, "x".into()).await.unwrap().await.unwrap();
    create_durable(&url, &stream, json!({})).await;
    NatsPublisher::connect(&url).await.unwrap().publish(&dropped).await.unwrap();
    assert_eq!(messages_in(&url, &stream).await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_notices_a_stream_that_is_replaced_by_one_in_memory() {
    let url = variable("TEST_NATS_URL");
    let subject = unique("subject");
    let publisher = NatsPublisher::connect(&url).await.unwrap();
    let streams = [("a", "file", None), ("a", "memory", Some(FailureClass::Failed)), ("b", "file", None)];
    for (suffix, storage, class) in streams {
        let name = format!("{subject}_{suffix}");
        create_stream(&url, json!({"name": name, "subjects": [subject], "storage": storage})).await;
        eventually(storage, async || classes(&publisher, vec![event(&subject, "x")]).await == [class]).await;
        let context = async_nats::jetstream::new(async_nats::connect(&url).await.unwrap());
        context.delete_stream(name).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_changes_no_durable_that_it_did_not_make() {
    let db = Db::new(Kind::Sqlite).await;
    let url = variable("TEST_NATS_URL");
    let publisher = NatsPublisher::connect(&url).await.unwrap();
    for (pending, deliveries, wanted, refusal) in [
        (1, -1, "a", Some("has the subjects")),
        (1000, -1, "*", Some("max_ack_pending")),
        (1, 5, "*", Some("max_deliver")),
        (1, -1, "*", None),
    ] {
        let stream = interest_stream(&url).await;
        let config = json!({"filter_subject": format!("{stream}.*"), "max_ack_pending": pending, "max_deliver": deliveries});
        create_durable(&url, &stream, config).await;
        let config =
            async || ask(&url, format!("CONSUMER.INFO.{stream}.c"), json!({})).await["config"].take();
        let before = config().await;
        eventually("it is published", async || {
            publisher.publish(&event(&format!("{stream}.b"), "x")).await.is_ok()
        })
        .await;
        let output = db
            .run(&format!(
                "consume --consumer c --from {url} --topic {stream}.{wanted} --publish stdout: --until-empty"
            ))
            .await;
        assert_eq!(config().await, before);
        match refusal {
            Some(words) => {
                output.fails(1, words);
                assert_eq!(messages_in(&url, &stream).await, 1);
            }
            None => assert_eq!(output.ok().lines().count(), 1),
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_adds_subjects_to_its_own_durable_and_removes_none() {
    let db = Db::new(Kind::Sqlite).await;
    let url = variable("TEST_NATS_URL");
    let stream = interest_stream(&url).await;
    let consume =
        format!("consume --consumer c --from {url} --publish stdout: --until-empty --topic {stream}.a");
    let both = format!("{consume} --topic {stream}.b");
    db.run(&consume).await.ok();
    db.run(&both).await.ok();
    NatsPublisher::connect(&url).await.unwrap().publish(&event(&format!("{stream}.b"), "x")).await.unwrap();
    db.run(&consume).await.fails(1, "has the subjects");
    assert_eq!(db.run(&both).await.ok().lines().count(), 1);
}
