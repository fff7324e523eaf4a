//! The HTTP publisher.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use txoutbox::http::HttpPublisher;
use txoutbox::publisher::FailureClass::{Failed, Rejected, Unavailable};
use txoutbox::{Bytes, Publisher};

use crate::broker::common::{classes, event};
use crate::support::{Db, Endpoint, Kind, Process, address_of, eventually, outbox, serve, variable};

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
        (Some(Rejected), &[400, 413, 415, 422, 431]),
        (Some(Unavailable), &[408, 429, 502, 503, 504, 520, 530]),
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

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_route_says_which_statuses_reject_and_requests_name_their_sender() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    endpoint.answer(|event| event.topic().parse().unwrap());
    for status in ["200", "400", "410"] {
        db.fill(status, 0..1, 1).await;
        db.sql("UPDATE outbox SET message_key = NULL").await;
    }
    let route = |statuses| {
        format!("[[routes]]\ntopics = ['*']\npublish = {:?}\nhttp.rejecting = {statuses}", endpoint.url)
    };
    db.run(&format!("relay --config {}", db.file("wrong.toml", &route("[200]"))))
        .await
        .fails(2, "300 to 599");
    let _relay = db.spawn(&format!("relay --config {}", db.file("outbox.toml", &route("[410]"))));
    eventually("400 is retried, and 410 is dead", async || {
        db.count("outbox WHERE topic = '400' AND attempts > 1 OR topic = '410' AND state = 2").await == 2
    })
    .await;
    assert!(endpoint.receives(1).await[0].header("user-agent").unwrap().starts_with("txoutbox/"));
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
    let db = Db::new(Kind::Sqlite).await;
    let (sender, mut requests) = tokio::sync::mpsc::channel(1);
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

#[tokio::test]
async fn a_writer_cannot_replace_the_credentials_in_the_url() {
    let handler = async |headers: HeaderMap| match headers["authorization"] == "Basic YTpi" {
        true => StatusCode::OK,
        false => StatusCode::UNAUTHORIZED,
    };
    let url = serve(Router::new().fallback(handler)).await.replace("://", "://a:b@");
    let forged = event("t", "").with_header("Authorization", "forged");
    HttpPublisher::connect(&url).unwrap().publish(&forged).await.unwrap();
}

#[test]
fn another_senders_webhook_has_its_own_id() {
    let headers = HeaderMap::from_iter([("webhook-id".parse().unwrap(), "theirs".parse().unwrap())]);
    assert_eq!(txoutbox::http::event_from(&headers, "x".into(), None).unwrap().id(), "theirs");
}

/// Puts TLS in front of `url`, for clients with a certificate from the tests' authority.
#[allow(deprecated, reason = "the provider that the product uses")]
async fn behind_tls(url: &str, folder: &str) -> String {
    let certificate = |name| CertificateDer::from_pem_file(format!("{folder}/{name}")).unwrap();
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate("ca.crt")).unwrap();
    let clients =
        WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider)).build().unwrap();
    let key = PrivateKeyDer::from_pem_file(format!("{folder}/server.key")).unwrap();
    let config =
        rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config =
        config.with_client_cert_verifier(clients).with_single_cert(vec![certificate("server.crt")], key);
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
    let plain = address_of(url);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let client = acceptor.accept(client);
            let server = tokio::net::TcpStream::connect(plain.clone());
            tokio::spawn(async {
                tokio::io::copy_bidirectional(&mut client.await?, &mut server.await?).await
            });
        }
    });
    url
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn https_verifies_the_server_and_presents_a_certificate() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    let folder = variable("TEST_TLS_DIR");
    let url = behind_tls(&endpoint.url, &folder).await;
    let error = HttpPublisher::connect(&url).unwrap().publish(&event("t", "")).await.unwrap_err();
    assert!(error.to_string().contains("invalid peer certificate"), "{error}");
    let files = [("ca", "ca.crt"), ("certificate", "server.crt"), ("key", "server.key")];
    let files = files.map(|(name, file)| format!("{name} = {{ file = '{folder}/{file}' }}\n")).concat();
    let config = db.file("outbox.toml", &format!("publish = '{url}'\n[http.tls]\n{files}"));
    db.fill("t", 0..3, 1).await;
    db.run(&format!("relay --config {config} --until-empty --max-runtime 60s")).await.ok();
    assert_eq!(endpoint.events().len(), 3);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn dead_letters_need_another_endpoint() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    let relay = format!("relay --publish {} --dead-letter-topic dead --until-empty", endpoint.url);
    db.run(&relay).await.fails(2, "a route of its own");
    let with_a_route = async |url: String| {
        let config = db.file("outbox.toml", &format!("[[routes]]\ntopics = ['dead']\npublish = '{url}'"));
        db.run(&format!("{relay} --config {config}")).await
    };
    with_a_route(endpoint.url.replace("://", "://user:password@")).await.fails(2, "a route of its own");
    with_a_route(format!("{}/dead", endpoint.url)).await.ok();
}
