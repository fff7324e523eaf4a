//! Credentials in the config file go only to the server that they were written for.

use axum::http::HeaderMap;
use tokio::sync::mpsc;

use crate::support::{Db, Kind, closed_address, serve};

/// Returns its URL, and the `Authorization` of each request.
async fn endpoint() -> (String, mpsc::Receiver<Option<String>>) {
    let (sender, requests) = mpsc::channel(16);
    let handler = async move |headers: HeaderMap| {
        let authorization = headers.get("authorization").map(|value| value.to_str().unwrap().to_owned());
        sender.send(authorization).await.unwrap();
    };
    (serve(axum::Router::new().fallback(handler)).await, requests)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_goes_to_routes_on_its_own_server_and_to_no_other() {
    let db = Db::new(Kind::Sqlite).await;
    let (ours, mut our_requests) = endpoint().await;
    let (theirs, mut their_requests) = endpoint().await;
    let config = format!(
        "publish = '{ours}/a'\nhttp.bearer_token = 'hunter2'\n\
         [[routes]]\ntopics = ['near']\npublish = '{ours}/b'\n\
         [[routes]]\ntopics = ['far']\npublish = '{theirs}'\n"
    );
    let relay = |config: &str| format!("relay --until-empty --config {}", db.file("outbox.toml", config));
    db.sql("INSERT INTO outbox (topic) VALUES ('other'), ('near'), ('far')").await;

    db.run(&relay(&config)).await.fails(2, "`publish` at the top and route 2 at the top");
    assert!(our_requests.is_empty() && their_requests.is_empty());

    db.run(&relay(&(config + "http = {}"))).await.ok();
    for _ in 0..2 {
        assert_eq!(our_requests.recv().await.unwrap().as_deref(), Some("Bearer hunter2"));
    }
    assert_eq!(their_requests.recv().await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn credentials_that_two_servers_would_share_are_refused() {
    let db = Db::new(Kind::Sqlite).await;
    let one = closed_address();
    let other = closed_address();
    let identity = "tls = { ca = 'a', certificate = 'b', key = 'hunter2' }";
    for (section, scheme, credential) in [
        ("http", "http", "headers.x-api-key = 'hunter2'"),
        ("http", "http", "signing_secret = 'hunter2'"),
        ("http", "https", identity),
        ("kafka", "kafka", "sasl.password = 'hunter2'"),
        ("kafka", "kafka", "ssl.key.pem = 'hunter2'"),
        ("nats", "nats", "token = 'hunter2'"),
        ("rabbitmq", "amqps", identity),
    ] {
        let one = format!("{scheme}://{one}");
        let other = format!("{scheme}://{other}");
        let own = format!("{section}.{credential}");
        let consumer = format!("consumers = [{{ name = 'c', publish = '{other}' }}]");
        let outboxes =
            format!("[{{ name = 'a', publish = '{one}' }}, {{ name = 'b', publish = '{other}' }}]");
        let route = format!("routes = [{{ topics = ['t'], publish = '{other}' }}]");
        for (command, config) in [
            ("consume".to_owned(), format!("{own}\npublish = '{one}'\n{consumer}")),
            ("consume".to_owned(), format!("{own}\npublish = {{ env = 'UNSET' }}\n{consumer}")),
            (format!("consume --consumer c --publish {other}"), format!("{own}\npublish = '{one}'")),
            ("relay --outbox b".to_owned(), format!("{own}\noutboxes = {outboxes}")),
            ("relay".to_owned(), format!("{route}\n[[outboxes]]\nname = 'a'\npublish = '{one}'\n{own}")),
        ] {
            let file = db.file("outbox.toml", &config);
            let output = db.run(&format!("{command} --until-empty --config {file}")).await;
            let output = output.fails(2, &format!("`{section} = {{}}`"));
            assert!(!output.stderr.contains("hunter2"), "{output:?}");
        }
    }
    // A command that talks to no broker still works.
    db.run(&format!("status --config {}", db.folder.path().join("outbox.toml").display())).await.ok();
}
