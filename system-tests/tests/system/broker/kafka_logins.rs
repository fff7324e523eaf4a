//! Kafka's SASL mechanisms, and zstd, from a relay to a consumer.

use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::json;
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::{KafkaPublisher, KafkaSource, Token};
use txoutbox::memory::{MemoryInbox, MemoryTransaction};
use txoutbox::{BoxError, Event, Publisher, Rotating};

use crate::support::brokers::{KafkaTopic, Topic};
use crate::support::{Db, Kind, Process, SECOND, closed_address, outbox, serve, variable};

/// The test broker checks a token's times, and no signature.
fn token() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let parts = [json!({"alg": "none"}), json!({"sub": "relay", "iat": now - 60, "exp": now + 3600})];
    parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()) + ".").concat()
}

fn config(db: &Db, properties: &str) -> String {
    let tls =
        format!("security.protocol = 'SASL_SSL'\nssl.ca.location = '{}/ca.crt'", variable("TEST_TLS_DIR"));
    format!("--config {}", db.file("outbox.toml", &format!("[kafka]\n{tls}\n{properties}")))
}

async fn goes_there_and_back(properties: &str) {
    let db = Db::new(Kind::Sqlite).await;
    let topic = KafkaTopic::new(&variable("TEST_KAFKA_BROKERS")).await;
    let config = config(&db, properties);
    let url = format!("kafka://{}", variable("TEST_KAFKA_TLS_BROKERS"));
    db.fill(topic.name(), 0..200, 5).await;
    db.run(&format!("relay {config} --publish {url} --until-empty")).await.ok();
    let consume = format!(
        "consume {config} --consumer {0} --from {url} --topic {0} --publish stdout: --until-empty",
        topic.name()
    );
    assert_eq!(db.run(&consume).await.ok().lines().count(), 200);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn with_scram_and_zstd() {
    goes_there_and_back("sasl = { mechanism = 'SCRAM-SHA-512', username = 'relay', password = 'secret' }\ncompression.type = 'zstd'").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn with_oidc() {
    let issue = async |headers: axum::http::HeaderMap, body: String| {
        assert_eq!(
            (&headers["authorization"], &*body),
            (&"Basic aWQ6a2V5".parse().unwrap(), "grant_type=client_credentials")
        );
        ([("content-type", "application/json")], json!({ "access_token": token() }).to_string())
    };
    let issuer = serve(axum::Router::new().fallback(issue)).await;
    goes_there_and_back(&format!(
        "sasl.mechanism = 'OAUTHBEARER'\n[kafka.sasl.oauthbearer]\nmethod = 'oidc'\nclient.id = 'id'\nclient.secret = 'key'\ntoken.endpoint.url = {issuer:?}"
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn with_tokens_of_ones_own() {
    let topic = KafkaTopic::new(&variable("TEST_KAFKA_BROKERS")).await;
    let mut config = ClientConfig::new();
    (config
        .set("bootstrap.servers", variable("TEST_KAFKA_TLS_BROKERS"))
        .set("security.protocol", "SASL_SSL"))
    .set("ssl.ca.location", variable("TEST_TLS_DIR") + "/ca.crt")
    .set("sasl.mechanism", "OAUTHBEARER");
    let provide = async |_| Ok::<_, BoxError>(Token::new(token(), SystemTime::now() + 3600 * SECOND));
    let tokens = Rotating::new(60 * SECOND, provide, async |token| Ok(token)).await.unwrap();
    let publisher = KafkaPublisher::with_tokens(&config, tokens.clone()).unwrap();
    let inbox = MemoryInbox::new();
    let count = async |total: &mut MemoryTransaction<u32>, _: Event| {
        **total += 1;
        Ok::<_, BoxError>(())
    };
    // The first start asks the broker before it polls.
    for (id, handled) in [("passed over", 0), ("received", 1)] {
        publisher.publish(&Event::new(id, topic.name())).await.unwrap();
        let source =
            KafkaSource::with_tokens(&config, tokens.clone()).unwrap().topic(topic.name()).start_at_latest();
        let consumer = inbox.consumer(topic.name()).from(source).on(count);
        assert!(consumer.run_until_empty(tokio::time::sleep(120 * SECOND)).await.unwrap());
        assert_eq!(inbox.state().await, handled);
    }
}

/// Only MSK can accept such a token, so this shows that the broker gets one.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_token_for_msk_is_offered_and_its_refusal_is_an_outage() {
    let db = Db::new(Kind::Sqlite).await;
    db.fill("t", 0..1, 1).await;
    let config = config(&db, "sasl.mechanism = 'aws_msk_iam'");
    let brokers = variable("TEST_KAFKA_TLS_BROKERS");
    let mut relay = outbox(&format!("relay {config} --publish kafka://{brokers} --max-attempts 1"));
    let relay = Process::spawn(relay.env("DATABASE_URL", &db.url).env("AWS_REGION", "eu-west-1"));
    relay.logs("invalid_token").await;
    db.assert_nothing_charged("outbox").await;
}

/// MSK refuses a new session name when a connection authenticates again. The SDK's own names have the time in them.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_role_for_msk_keeps_its_session_name() {
    let (heard, mut names) = tokio::sync::mpsc::unbounded_channel();
    let assume = async move |body: String| {
        let mut form = url::form_urlencoded::parse(body.as_bytes());
        heard.send(form.find(|(name, _)| name == "RoleSessionName").unwrap().1.into_owned()).unwrap();
        axum::http::StatusCode::FORBIDDEN
    };
    let db = Db::new(Kind::Sqlite).await;
    let sts = serve(axum::Router::new().fallback(assume)).await;
    let role = "arn:aws:iam::123456789012:role/relay";
    let token = db.file("token", "a web identity");
    let profile = format!("[default]\nrole_arn = {role}\nsource_profile = base\n");
    let base = "[profile base]\naws_access_key_id = test\naws_secret_access_key = test\n";
    let unnamed = db.file("unnamed", &format!("{profile}{base}"));
    let named = db.file("named", &format!("{profile}role_session_name = theirs\n{base}"));
    let web_identity = [("AWS_ROLE_ARN", role), ("AWS_WEB_IDENTITY_TOKEN_FILE", &token)];
    for (variables, expected) in [
        (web_identity.to_vec(), "txoutbox"),
        ([&web_identity[..], &[("AWS_ROLE_SESSION_NAME", "theirs")]].concat(), "theirs"),
        (vec![("AWS_CONFIG_FILE", &*unnamed)], "txoutbox"),
        (vec![("AWS_CONFIG_FILE", &*named)], "theirs"),
    ] {
        let mut relay =
            outbox(&format!("relay --publish kafka://{}?sasl.mechanism=AWS_MSK_IAM", closed_address()));
        relay.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY").envs(variables);
        relay.envs([("DATABASE_URL", &*db.url), ("AWS_REGION", "eu-west-1"), ("AWS_ENDPOINT_URL", &sts)]);
        // Nothing may reach the real service.
        relay.env("HTTPS_PROXY", format!("http://{}", closed_address()));
        Process::spawn(&mut relay).wait().await.fails(2, "token for MSK");
        assert_eq!(names.try_recv().unwrap(), expected);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_plus_in_kafkas_url_is_no_space() {
    let db = Db::new(Kind::Sqlite).await;
    let topic = KafkaTopic::new(&variable("TEST_KAFKA_BROKERS")).await;
    let ca = db.file("a+b.crt", &std::fs::read_to_string(variable("TEST_TLS_DIR") + "/ca.crt").unwrap());
    let login =
        "security.protocol=SASL_SSL&sasl.mechanism=SCRAM-SHA-512&sasl.username=relay&sasl.password=secret";
    let url = format!("kafka://{}?{login}&ssl.ca.location={ca}", variable("TEST_KAFKA_TLS_BROKERS"));
    db.fill(topic.name(), 0..1, 1).await;
    db.run(&format!("relay --publish {url} --until-empty")).await.ok();
}
