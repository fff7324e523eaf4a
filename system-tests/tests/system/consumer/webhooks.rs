//! The HTTP intake, with our own publisher and with the Standard Webhooks library as senders.

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use txoutbox::consumer::Received;
use txoutbox::http::{HttpIntake, HttpPublisher};
use txoutbox::store::{Read, Shards};
use txoutbox::{Event, Publisher};

use crate::support::{Db, SECOND, address_of, http_client, serve};

const SECRET: &str = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
const NEXT_SECRET: &str = "whsec_AAAA9r8GKYqrTwjUPD8ILPZIo2LaLaSw";

async fn only_signed_and_recent_requests_are_stored_under_their_signed_ids(db: Db) {
    let db = db.migrated().await;
    let intake = with_pool!(db, |outbox, pool| outbox
        .consumer(pool.clone(), "c")
        .hard_backlog(3)
        .hard_backlog_bytes(1 << 20)
        .intake());
    let intake = HttpIntake::new(intake, SECRET).unwrap().or_secret(NEXT_SECRET).unwrap();
    let url = serve(axum::Router::new().nest("/events", intake.into_router())).await + "/events";
    let body = r#"{"type": "invoice.paid"}"#;
    let post = async |id: &str, age: i64, secret: &str, unsigned_id: &str, sent_body: &'static str| {
        let time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 - age;
        let signature =
            standardwebhooks::Webhook::new(secret).unwrap().sign(id, time, body.as_bytes()).unwrap();
        let request = http_client().post(&url).header("webhook-id", id).header("webhook-timestamp", time);
        let request = request
            .header("webhook-signature", format!("v1,AAAA {signature}"))
            .header("idempotency-key", unsigned_id);
        request.header("outbox-tombstone", "true").body(sent_body).send().await.unwrap().status().as_u16()
    };
    assert_eq!(http_client().post(&url).body(body).send().await.unwrap().status(), 401);
    assert_eq!(
        [post("old", 400, SECRET, "x", body).await, post("early", -400, SECRET, "x", body).await],
        [401; 2]
    );
    assert_eq!(
        [post("forged", 0, "whsec_AAAA", "x", body).await, post("changed", 0, SECRET, "x", "{}").await],
        [401; 2]
    );
    assert_eq!(
        [post("first", 0, SECRET, "x", body).await, post("first", 10, NEXT_SECRET, "y", body).await],
        [204; 2]
    );

    let publisher = HttpPublisher::connect(&url).unwrap().signing_secret(SECRET).unwrap();
    let ours = |id| Event::new(id, "orders").with_key("é").with_event_type("Paid");
    for id in ["second", "third"] {
        publisher.publish(&ours(id)).await.unwrap();
    }
    assert!(
        publisher.publish(&ours("fourth")).await.unwrap_err().retry_after().is_some(),
        "the backlog is full"
    );
    let rows = db.received("c").store().fresh(&Read::new(Shards::ALL, 9)).await.unwrap();
    let stored = rows
        .iter()
        .flat_map(|row| &row.event)
        .map(|one| (one.id(), one.topic(), one.key(), one.event_type(), one.payload().is_some()));
    let expected = ["second", "third"].map(|id| (id, "orders", Some("é"), Some("Paid"), false));
    assert_eq!(
        Vec::from_iter(stored),
        [&[("first", "webhooks", None, Some("invoice.paid"), true)], &expected[..]].concat()
    );
}
on!([sqlite]: only_signed_and_recent_requests_are_stored_under_their_signed_ids);

#[test]
fn empty_credentials_are_refused() {
    let publisher = || HttpPublisher::connect("http://127.0.0.1/").unwrap();
    for empty in ["", " "] {
        assert!(publisher().bearer_token(empty).unwrap_err().to_string().contains("empty"));
        assert!(publisher().header("Authorization", &format!("Bearer{empty}")).is_err());
        assert!(publisher().signing_secret(&format!("whsec_{empty}")).is_err());
    }
}

/// The server says `100 Continue` when it begins to read a body.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn large_webhooks_take_turns_and_small_ones_pass_them() {
    let intake = txoutbox::memory::MemoryInbox::<()>::new().consumer("c").intake();
    let url = serve(HttpIntake::new(intake, SECRET).unwrap().into_router()).await;
    let announce = async || {
        let mut server = TcpStream::connect(address_of(&url)).await.unwrap();
        let head =
            "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 10000000\r\nExpect: 100-continue\r\n\r\n";
        server.write_all(head.as_bytes()).await.unwrap();
        BufReader::new(server).lines()
    };
    let mut being_read = Vec::new();
    for _ in 0..3 {
        let mut answer = announce().await;
        assert!(answer.next_line().await.unwrap().unwrap().contains("100"));
        being_read.push(answer);
    }
    let mut fourth = announce().await;
    let publisher = HttpPublisher::connect(&url).unwrap().signing_secret(SECRET).unwrap();
    publisher.publish(&Event::new("small", "t").with_payload("x")).await.unwrap();
    assert!(tokio::time::timeout(SECOND / 4, fourth.next_line()).await.is_err());
    being_read.pop();
    assert!(fourth.next_line().await.unwrap().unwrap().contains("100"));
}
