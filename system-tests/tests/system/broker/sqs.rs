//! SQS, against ElasticMQ. A scripted endpoint gives the faults that only AWS has.

use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use txoutbox::memory::MemoryStore;
use txoutbox::publisher::FailureClass;
use txoutbox::sqs::SqsPublisher;
use txoutbox::{Message, Publisher, Relay};

use crate::broker::common::{
    classes, event, passes_a_topic_that_hangs, rejects_wildcards_and_adds_nothing, survives,
};
use crate::support::brokers::{SqsQueue, Topic, sqs_client};
use crate::support::{Db, Kind, Process, Proxy, address_of, outbox, serve, variable, with_address};

fn publisher(endpoint: &str) -> SqsPublisher {
    SqsPublisher::new(&sqs_client(endpoint))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sqs_carries_an_event_unchanged() {
    let endpoint = variable("TEST_SQS_ENDPOINT");
    for fifo in [false, true] {
        rejects_wildcards_and_adds_nothing(SqsQueue::new(&endpoint, fifo).await, publisher(&endpoint)).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sqs_survives_a_cut_connection() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = variable("TEST_SQS_ENDPOINT");
    let mut queue = SqsQueue::new(&endpoint, true).await;
    let proxy = Proxy::start(&address_of(&endpoint)).await.unwrap();
    let variables = [
        ("DATABASE_URL", db.url.clone()),
        ("AWS_ENDPOINT_URL", with_address(&endpoint, proxy.address())),
        ("AWS_REGION", "us-east-1".into()),
    ];
    let _relay = Process::spawn(outbox("relay --publish sqs:// --max-attempts 1").envs(variables));
    survives(&db, &mut queue, async |down| if down { proxy.cut() } else { proxy.restore() }).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sqs_keeps_text_plain_and_deduplicates_all_but_a_replay() {
    let endpoint = variable("TEST_SQS_ENDPOINT");
    let queue = SqsQueue::new(&endpoint, true).await;
    let plain = event(queue.name(), "{\"é\": 1}\n").with_key("k");
    for event in [plain.clone(), plain.clone(), plain.clone().with_replays(1)] {
        publisher(&endpoint).publish(&event).await.unwrap();
    }
    let received =
        queue.client.receive_message().queue_url(&queue.url).max_number_of_messages(10).send().await.unwrap();
    assert_eq!(
        received.messages().iter().map(|message| message.body()).collect::<Vec<_>>(),
        [Some("{\"é\": 1}\n"); 2]
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn another_producers_message_on_sqs_needs_an_id() {
    let SqsQueue { url, client, .. } = SqsQueue::new(&variable("TEST_SQS_ENDPOINT"), false).await;
    client.send_message().queue_url(&url).message_body("x").send().await.unwrap();
    let received =
        client.receive_message().queue_url(&url).message_attribute_names("All").send().await.unwrap();
    let read = |fallback| txoutbox::sqs::event_from("q", &received.messages()[0], fallback).ok();
    assert_eq!(
        [read(None), read(Some("given"))],
        [None, Some(txoutbox::Event::new("given", "q").with_payload("x"))]
    );
}

/// Each body says how it is to be treated, the first time that it is seen.
async fn scripted() -> (SqsPublisher, Arc<Mutex<Vec<Vec<String>>>>) {
    let requests = Arc::<Mutex<Vec<Vec<String>>>>::default();
    let log = Arc::clone(&requests);
    let handler = async move |headers: HeaderMap, body: String| {
        if headers["x-amz-target"].to_str().unwrap().ends_with("GetQueueUrl") {
            return (StatusCode::OK, json!({"QueueUrl": "queue"}).to_string());
        }
        let entries = serde_json::from_str::<Value>(&body).unwrap()["Entries"].as_array().unwrap().clone();
        let bodies: Vec<_> =
            entries.iter().map(|entry| entry["MessageBody"].as_str().unwrap().to_owned()).collect();
        let seen = log.lock().unwrap().concat();
        log.lock().unwrap().push(bodies.clone());
        if bodies == ["hang"] {
            std::future::pending::<()>().await;
        }
        for (body, code) in [("throttle", "RequestThrottled"), ("too long", "BatchRequestTooLong")] {
            if bodies.iter().any(|have| have == body) {
                return (
                    StatusCode::BAD_REQUEST,
                    json!({"__type": format!("com.amazonaws.sqs#{code}"), "message": "no"}).to_string(),
                );
            }
        }
        let (failed, sent): (Vec<_>, Vec<_>) =
            entries.iter().zip(&bodies).partition(|(_, body)| *body == "fail" && !seen.contains(body));
        let failed: Vec<_> = failed
            .iter()
            .map(|(entry, _)| json!({"Id": entry["Id"], "SenderFault": false, "Code": "InternalError"}))
            .collect();
        let sent: Vec<_> = sent
            .iter()
            .map(|(entry, _)| json!({"Id": entry["Id"], "MessageId": "m", "MD5OfMessageBody": ""}))
            .collect();
        (StatusCode::OK, json!({"Successful": sent, "Failed": failed}).to_string())
    };
    (
        publisher(
            &serve(axum::Router::new().fallback(handler).layer(axum::middleware::map_response(as_json)))
                .await,
        ),
        requests,
    )
}

async fn as_json(mut response: axum::response::Response) -> axum::response::Response {
    response.headers_mut().insert("content-type", "application/x-amz-json-1.0".parse().unwrap());
    response
}

#[tokio::test]
async fn sqs_retries_only_the_entry_that_failed_in_a_200() {
    let (publisher, requests) = scripted().await;
    let store = MemoryStore::new();
    store.begin(["a", "fail", "b"].map(|body| Message::new("q", body))).unwrap().commit().unwrap();
    assert!(
        Relay::new(store, publisher).max_attempts(1).run_until_empty(std::future::pending()).await.unwrap()
    );
    assert_eq!(*requests.lock().unwrap(), [vec!["a", "fail", "b"], vec!["fail"]]);
}

#[tokio::test]
async fn an_sqs_queue_that_hangs_leaves_requests_for_the_others() {
    let (publisher, _) = scripted().await;
    // Its URL is then known, so the next sends ask for their turn at once.
    publisher.publish(&event("hangs", "x")).await.unwrap();
    passes_a_topic_that_hangs(publisher, "hangs", "healthy").await;
}

#[tokio::test]
async fn sqs_batches_by_count_and_bytes_and_blames_only_a_message_alone() {
    let (publisher, requests) = scripted().await;
    let large = (0..3).map(|_| event("large", "x".repeat(400_000)));
    assert_eq!(
        classes(&publisher, (0..25).map(|_| event("small", "x")).chain(large).collect()).await,
        [None; 28]
    );
    let mut sizes: Vec<_> = requests.lock().unwrap().iter().map(Vec::len).collect();
    sizes.sort();
    assert_eq!(sizes, [1, 2, 5, 10, 10]);
    let pair = |body| vec![event("q", "fine"), event("q", body)];
    assert_eq!(classes(&publisher, pair("throttle")).await, [Some(FailureClass::Unavailable); 2]);
    assert_eq!(classes(&publisher, pair("too long")).await, [None, Some(FailureClass::Rejected)]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sqs_is_reached_through_the_proxy_that_the_variables_name() {
    use crate::support::{Db, Kind, Process, closed_address, outbox, serve};

    let db = Db::new(Kind::Sqlite).await;
    let asked = tokio::sync::watch::Sender::new(String::new());
    let mut seen = asked.subscribe();
    let behind = format!("http://{}/", closed_address());
    let note = async move |uri: axum::http::Uri| drop(asked.send_replace(uri.to_string()));
    let proxy = serve(axum::Router::new().fallback(note)).await;
    db.fill("queue", 0..1, 1).await;
    let variables = [
        ("DATABASE_URL", &*db.url),
        ("AWS_REGION", "us-east-1"),
        ("AWS_ENDPOINT_URL", &behind),
        ("HTTP_PROXY", &proxy),
    ];
    let _relay = Process::spawn(outbox("relay --publish sqs://").envs(variables));
    crate::support::eventually("the proxy is asked", async || *seen.borrow_and_update() == behind).await;
}
