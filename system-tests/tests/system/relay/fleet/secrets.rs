//! Secrets that change under a running process.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};

use super::{change_password, rewrite, with_password};
use crate::support::brokers::{KafkaTopic, NatsTopic, RabbitQueue, Topic};
use crate::support::{
    Db, Endpoint, Kind, Process, assert_complete_and_ordered, eventually, outbox, serve, variable,
};

fn start(db: &Db, command: &str, config: &str) -> Process {
    let config = db.file("outbox.toml", &format!("listen = '127.0.0.1:0'\nlease = '500ms'\n{config}"));
    Process::spawn(outbox(&format!("{command} --config {config}")).env("DATABASE_URL", &db.url))
}

async fn says_it_is_refused_by(who: &str, relay: &Process) {
    let refused = format!("the {who} is unavailable; it has refused the relay's credentials");
    eventually(&refused, async || relay.get("/readyz").await.1.contains(&refused)).await;
    eventually("the alert's gauge rises", async || relay.metric("outbox_refused_seconds").await > 0.0).await;
}

async fn a_password_is_read_again_and_a_refusal_shows_until_then(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let (role, url) = db.role().await;
    let awkward = "n3w +&=/@#%41";
    // It would not run again for a day, but for the refusal.
    let command =
        format!("{{ command = ['/bin/cat', {:?}], every = '1d' }}", rewrite(&db, "password", "secret\r\n"));
    let url = with_password(&url, "unused");
    let publish = &endpoint.url;
    let relay = start(
        &db,
        "relay",
        &format!("database = {url:?}\ndatabase_password = {command}\npublish = {publish:?}"),
    );
    db.fill("t", 0..50, 5).await;
    db.drained().await;

    change_password(&db, &role, awkward).await;
    db.fill("t", 50..100, 5).await;
    says_it_is_refused_by("database", &relay).await;
    eventually("it is not healthy", async || relay.get("/healthz").await.0 == 503).await;
    rewrite(&db, "password", awkward);
    assert_complete_and_ordered(&endpoint.receives(100).await, 100, 5);
    eventually("it is ready", async || relay.get("/readyz").await.0 == 200).await;
    assert_eq!(relay.get("/healthz").await.0, 200);
    assert!(!relay.stop().await.stderr.contains("n3w"));
}
on!([postgres, mysql, mariadb]: a_password_is_read_again_and_a_refusal_shows_until_then);

async fn a_url_that_leads_elsewhere_waits_for_a_reload(db: Db) {
    let other = Db::new(db.kind).await;
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let file = rewrite(&db, "url", &db.url);
    let relay =
        start(&db, "relay", &format!("database = {{ file = {file:?} }}\npublish = {:?}", endpoint.url));
    relay.logs("relay started").await;
    rewrite(&db, "url", "");
    relay.logs("is empty, and should have a secret").await;
    rewrite(&db, "url", &other.url);
    other.fill("other", 0..1, 1).await;
    relay.logs("leads elsewhere").await;
    db.fill("first", 0..1, 1).await;
    db.drained().await;
    assert_eq!(other.status().await.backlog.pending, 1);
    relay.signal("HUP");
    other.drained().await;
}
on!([postgres, mysql]: a_url_that_leads_elsewhere_waits_for_a_reload);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn postgres_cdc_logs_in_with_the_new_password() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let (role, url) = db.role().await;
    db.sql(&format!("ALTER ROLE {role} SUPERUSER")).await;
    let url = format!("{url}&target_session_attrs=read-write");
    let file = rewrite(&db, "url", &url);
    let relay = start(
        &db,
        "relay --source cdc",
        &format!("database = {{ file = {file:?} }}\npublish = {:?}", endpoint.url),
    );
    db.fill("t", 0..50, 5).await;
    endpoint.receives(50).await;
    change_password(&db, &role, "another").await;
    db.fill("t", 50..100, 5).await;
    says_it_is_refused_by("database", &relay).await;
    rewrite(&db, "url", &with_password(&url, "another"));
    assert_complete_and_ordered(&endpoint.receives(100).await, 100, 5);
    relay.stop().await.ok();
    db.run("remove-slot --force").await.ok();
}

/// The relay begins with the `wrong` contents of the file that `config` names as FILE.
async fn a_brokers_secret_is_mended(
    topic: &mut impl Topic,
    config: &str,
    [wrong, right]: [&str; 2],
    is_a_login: bool,
) {
    let db = Db::new(Kind::Sqlite).await;
    let relay = start(&db, "relay", &config.replace("FILE", &format!("{:?}", rewrite(&db, "secret", wrong))));
    db.fill(topic.name(), 0..30, 3).await;
    if is_a_login {
        says_it_is_refused_by("broker", &relay).await;
    } else {
        eventually("it fails", async || relay.get("/readyz").await.1.contains("the broker is unavailable"))
            .await;
    }
    rewrite(&db, "secret", right);
    assert_complete_and_ordered(&topic.receives(30).await, 30, 3);
    db.assert_nothing_charged("outbox").await;
    eventually("it is ready", async || relay.get("/readyz").await.0 == 200).await;
}

fn kafka_section(password: &str, authority: &str) -> String {
    let login = "security.protocol = 'sasl_ssl'\nsasl.mechanism = 'PLAIN'\nsasl.username = 'relay'";
    format!(
        "[kafka]\n{login}\nsasl.password = {password}\nssl.ca.location = {authority}\nmessage.timeout.ms = 2000"
    )
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn kafka_takes_a_new_password_and_a_new_authority() {
    let brokers = variable("TEST_KAFKA_BROKERS");
    let authority = variable("TEST_TLS_DIR") + "/ca.crt";
    let publish = format!("publish = 'kafka://{}'\n", variable("TEST_KAFKA_TLS_BROKERS"));
    let config = publish.clone() + &kafka_section("{ file = FILE }", &format!("{authority:?}"));
    a_brokers_secret_is_mended(&mut KafkaTopic::new(&brokers).await, &config, ["wrong", "secret"], true)
        .await;

    let pems = [&*(variable("TEST_TLS_DIR") + "/server.crt"), &authority]
        .map(|file| std::fs::read_to_string(file).unwrap());
    let config = publish + &kafka_section("'secret'", "FILE");
    a_brokers_secret_is_mended(&mut KafkaTopic::new(&brokers).await, &config, [&pems[0], &pems[1]], false)
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn nats_takes_a_new_password() {
    let url = variable("TEST_NATS_URL");
    let [wrong, right] =
        ["wrong", "secret"].map(|password| url.replace("://", &format!("://relay:{password}@")));
    a_brokers_secret_is_mended(
        &mut NatsTopic::new(&url).await,
        "publish = { file = FILE }",
        [&wrong, &right],
        true,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_takes_a_new_password() {
    let url = variable("TEST_AMQP_URL");
    let secrets = [&*with_password(&url, "wrong"), &url];
    a_brokers_secret_is_mended(&mut RabbitQueue::new(&url).await, "publish = { file = FILE }", secrets, true)
        .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_endpoint_gets_the_token_that_a_command_prints_now() {
    let db = Db::new(Kind::Sqlite).await;
    let wanted = Arc::new(Mutex::new("Bearer first"));
    let accepted = Arc::clone(&wanted);
    let check = async move |headers: HeaderMap| {
        if headers["authorization"] == *accepted.lock().unwrap() {
            StatusCode::OK
        } else {
            StatusCode::UNAUTHORIZED
        }
    };
    let url = serve(Router::new().fallback(check)).await;
    let file = rewrite(&db, "token", "first\n");
    let relay = start(
        &db,
        "relay",
        &format!("publish = {url:?}\nhttp.bearer_token = {{ command = ['/bin/cat', {file:?}] }}"),
    );
    db.fill("t", 0..1, 1).await;
    db.drained().await;
    *wanted.lock().unwrap() = "Bearer second";
    db.fill("t", 1..2, 1).await;
    says_it_is_refused_by("broker", &relay).await;
    rewrite(&db, "token", "second\n");
    db.drained().await;

    let failing = "publish = { command = ['/bin/sh', '-c', 'echo hunter2; echo hunter2 >&2; exit 3'] }";
    assert!(!start(&db, "relay", failing).wait().await.fails(1, "exit status: 3").stderr.contains("hunter2"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn rabbitmq_source_outlasts_a_wrong_password_and_takes_the_next() {
    let url = variable("TEST_AMQP_URL");
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    let queue = RabbitQueue::single(&url).await.name().to_owned();
    let file = rewrite(&db, "from", &url);
    let config = format!(
        "consumer = 'c'\nfrom = {{ file = {file:?} }}\ntopics = [{queue:?}]\npublish = {:?}",
        endpoint.url
    );
    let consumer = start(&db, "consume", &config);
    let send = async |numbers| {
        db.fill(&queue, numbers, 3).await;
        db.run(&format!("relay --publish {url} --until-empty")).await.ok();
    };
    send(0..10).await;
    endpoint.receives(10).await;
    rewrite(&db, "from", &with_password(&url, "wrong"));
    consumer.logs("ACCESS").await;
    send(10..20).await;
    rewrite(&db, "from", &url);
    assert_complete_and_ordered(&endpoint.receives(20).await, 20, 3);
    eventually("the refusal is over", async || consumer.get("/readyz").await.0 == 200).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_source_whose_login_is_refused_says_so() {
    let stranger = |name| format!("from = {:?}", variable(name).replace("://", "://relay:wrong@"));
    let authority = format!("{:?}", variable("TEST_TLS_DIR") + "/ca.crt");
    let kafka = format!(
        "from = 'kafka://{}'\n{}",
        variable("TEST_KAFKA_TLS_BROKERS"),
        kafka_section("'wrong'", &authority)
    );
    let rabbitmq = format!("from = {:?}", with_password(&variable("TEST_AMQP_URL"), "wrong"));
    let refused = async |from: String| {
        let db = Db::new(Kind::Sqlite).await;
        let consumer =
            start(&db, "consume", &format!("consumer = 'c'\ntopics = ['t']\npublish = 'stdout:'\n{from}"));
        eventually(&from, async || {
            consumer.get("/readyz").await.1.contains("the broker has refused its credentials")
        })
        .await;
    };
    futures::future::join_all(
        [kafka, rabbitmq, stranger("TEST_NATS_URL"), stranger("TEST_REDIS_URL")].map(refused),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_authority_that_a_mysql_url_names_is_read_again() {
    let db = Db::new(Kind::MySql).await;
    let endpoint = Endpoint::start().await;
    let folder: String = db.records("SELECT @@datadir").await[0].first().unwrap();
    let [right, wrong] = [format!("{folder}/ca.pem"), format!("{}/ca.crt", variable("TEST_TLS_DIR"))]
        .map(|path| std::fs::read_to_string(path).unwrap());
    let (role, url) = db.role().await;
    let url = format!("{url}?ssl-ca={}", rewrite(&db, "ca", &right));
    let relay = start(&db, "relay", &format!("database = {url:?}\npublish = {:?}", endpoint.url));
    relay.logs("relay started").await;
    rewrite(&db, "ca", &wrong);
    eventually("it distrusts the server", async || {
        change_password(&db, &role, "secret").await;
        relay.get("/readyz").await.1.contains("it has refused")
    })
    .await;
    db.fill("t", 0..50, 5).await;
    rewrite(&db, "ca", &right);
    assert_complete_and_ordered(&endpoint.receives(50).await, 50, 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_empty_secret_is_refused_wherever_it_comes_from() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    db.fill("t", 0..1, 1).await;
    let file = format!("{{ file = {:?} }}", db.file("empty", "\u{feff} \r\n"));
    let closed = crate::support::closed_address();
    let to_http = format!("publish = {:?}", endpoint.url);
    for config in [
        format!("{to_http}\nhttp.bearer_token = {file}"),
        format!("{to_http}\nhttp.bearer_token = {{ env = 'EMPTY' }}"),
        format!("{to_http}\nhttp.bearer_token = {{ command = ['/bin/echo'] }}"),
        format!("{to_http}\nhttp.bearer_token = ''"),
        format!("{to_http}\nhttp.signing_secret = {file}"),
        format!("{to_http}\nhttp.headers.x-api-key = {file}"),
        format!("{to_http}\ndatabase = 'postgres://u@{closed}/d'\ndatabase_password = {file}"),
        format!("publish = 'nats://{closed}'\nnats.token = {file}"),
        format!("publish = 'nats://{closed}'\nnats.token = ' '"),
        format!("publish = 'kafka://{closed}'\nkafka.sasl.password = {file}"),
    ] {
        let mut relay = outbox(&format!("relay --until-empty --config {}", db.file("outbox.toml", &config)));
        let output = Process::spawn(relay.env("DATABASE_URL", &db.url).env("EMPTY", "")).wait().await;
        assert!(output.code != Some(0) && output.stderr.contains("is empty"), "{config}: {output:?}");
    }
    assert_eq!(endpoint.events(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn sigterm_does_not_wait_for_a_secrets_command() {
    let db = Db::new(Kind::Sqlite).await;
    let began = db.folder.path().join("began");
    let script = format!("echo $$ > {0}.new; /bin/mv {0}.new {0}; exec /bin/sleep 600", began.display());
    let config = format!("publish = 'stdout:'\ndatabase = {{ command = ['/bin/sh', '-c', {script:?}] }}");
    for (command, code) in [("relay", 0), ("dashboard", 0), ("run --until-empty", 1)] {
        let process = start(&db, command, &config);
        eventually("the command runs", async || began.exists()).await;
        let output = process.stop().await;
        assert!(output.code == Some(code) && !output.stderr.contains("did not end"), "{command}: {output:?}");
        let status = format!("/proc/{}/status", std::fs::read_to_string(&began).unwrap().trim());
        eventually("the command is ended too", async || {
            !std::fs::read_to_string(&status).is_ok_and(|status| !status.contains("zombie"))
        })
        .await;
        std::fs::remove_file(&began).unwrap();
    }
}
