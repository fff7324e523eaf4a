//! The HTTP publisher.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use txoutbox::http::HttpPublisher;
use txoutbox::publisher::FailureClass::{Failed, Rejected, Unavailable};
use txoutbox::{Bytes, Publisher};
use txoutbox_testkit::{check_publisher, check_publisher_failures};

use crate::brokers::{classes, event};
use crate::support::{Db, Endpoint, Kind, Pools, Process, closed_address, outbox, serve};

#[tokio::test(flavor = "multi_thread")]
async fn http_conforms() {
    let endpoint = Endpoint::start().await;
    endpoint.answer(|event| if event.topic() == "topic" { 204 } else { 404 });
    let publisher = || HttpPublisher::connect(&endpoint.url).unwrap();
    check_publisher(publisher(), "topic", async || endpoint.take()).await;
    check_publisher_failures(
        publisher(),
        "topic",
        "missing",
        HttpPublisher::connect(&format!("http://{}", closed_address())).unwrap(),
    )
    .await;
}

#[tokio::test]
async fn each_status_has_its_class_and_redirects_are_not_followed() {
    let handler = async |body: String| {
        let (status, wait) = body.split_once(' ').unwrap_or((&body, ""));
        (
            status.parse().unwrap_or(StatusCode::OK),
            [("location", "/".to_owned()), ("retry-after", wait.to_owned())],
        )
    };
    let publisher = HttpPublisher::connect(&serve(Router::new().fallback(handler)).await).unwrap();
    let table = [
        (None, &[200, 202, 299][..]),
        (Some(Rejected), &[400, 413, 415, 422]),
        (Some(Unavailable), &[408, 429, 502, 503, 504]),
        (Some(Failed), &[302, 307, 401, 404, 409, 500]),
    ];
    for (class, statuses) in table {
        let events = statuses.iter().map(|status| event("t", status.to_string())).collect();
        assert_eq!(classes(&publisher, events).await, vec![class; statuses.len()]);
    }
    let wait =
        async |answer: &'static str| publisher.publish(&event("t", answer)).await.unwrap_err().retry_after();
    assert_eq!((wait("429 7").await, wait("503 soon").await), (Some(Duration::from_secs(7)), None));
    assert!(wait("503 Fri, 01 Jan 2100 00:00:00 GMT").await > Some(Duration::from_secs(1_000_000)));
}

#[tokio::test]
async fn concurrency_is_bounded() {
    let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let shared = Arc::clone(&counts);
    let handler = async move || {
        shared[1].fetch_max(shared[0].fetch_add(1, SeqCst) + 1, SeqCst);
        while shared[1].load(SeqCst) < 3 {
            tokio::task::yield_now().await
        }
        shared[0].fetch_sub(1, SeqCst);
    };
    let publisher =
        HttpPublisher::connect(&serve(Router::new().fallback(handler)).await).unwrap().concurrency(3);
    assert_eq!(classes(&publisher, (0..50).map(|_| event("t", "")).collect()).await, [None; 50]);
    assert_eq!(counts[1].load(SeqCst), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_are_signed_and_carry_the_configured_headers() {
    const SECRET: &str = "whsec_dHhvdXRib3ggdGVzdCBzaWduaW5nIGtleSE=";
    let (db, (sender, mut requests)) = (Db::new(Kind::Sqlite).await, tokio::sync::mpsc::channel(1));
    let url =
        serve(Router::new().fallback(async move |headers: HeaderMap, body: Bytes| {
            sender.send((headers, body)).await.unwrap()
        }))
        .await;
    let message = txoutbox::Message::new("t", "{}")
        .key("a b/é")
        .event_type("T")
        .header("Authorization", "forged")
        .header("Host", "elsewhere");
    let id = db.enqueue([message]).await[0].to_string();
    let config = format!(
        "publish = '{url}'\n[http]\nbearer_token = {{ env = 'TOKEN' }}\nsigning_secret = {{ file = '{}' }}\nheaders.x-tenant = '7'",
        db.file("secret", &format!("{SECRET}\r\n"))
    );
    let mut command = outbox(&format!("relay --until-empty --config {}", db.file("outbox.toml", &config)));
    Process::spawn(command.env("DATABASE_URL", &db.url).env("TOKEN", "real")).wait().await.ok();

    let (headers, body) = requests.recv().await.unwrap();
    let verifier = standardwebhooks::Webhook::new(SECRET).unwrap();
    assert!(verifier.verify(&body, &headers).is_ok() && verifier.verify(b"{ }", &headers).is_err());
    let names = [
        "idempotency-key",
        "outbox-topic",
        "outbox-key",
        "outbox-event-type",
        "authorization",
        "x-tenant",
        "host",
    ];
    assert_eq!(
        names.map(|name| headers[name].to_str().unwrap()),
        [&id, "t", "a%20b%2F%C3%A9", "T", "Bearer real", "7", &url[7..]]
    );
    assert_eq!(txoutbox::http::event_from(&headers, body, None).unwrap().header("authorization"), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_http_consumer_example() {
    let db = Db::new(Kind::Sqlite).await;
    let Pools::Sqlite(outbox, pool) = &db.pools else { unreachable!() };
    let publisher = HttpPublisher::connect(
        &serve(txoutbox_examples::consumers::http::router(outbox.inbox(pool.clone()))).await,
    )
    .unwrap();
    let paid = event("t", r#"{"order_id": 42}"#);
    assert_eq!(classes(&publisher, vec![paid.clone()]).await, [Some(Failed)]);
    db.sql("CREATE TABLE jobs (order_id INTEGER)").await;
    assert_eq!(
        (classes(&publisher, vec![paid.clone(), paid]).await, db.count("jobs").await),
        (vec![None, None], 1)
    );
}
