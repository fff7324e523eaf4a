//! Every option of a URL is heeded, or refused by name.

use crate::database::cdc::database;
use crate::support::{Db, Process, outbox, variable};

async fn mysql_options(db: Db) {
    let db = db.migrated().await;
    let status = async |options: &str| db.run(&format!("status --database {}?{options}", db.url)).await;
    let ca = format!("ssl-ca={}/ca.crt", variable("TEST_TLS_DIR"));
    for verifies in ["sslaccept=strict", "tls=true", "sslMode=VERIFY_IDENTITY", &ca] {
        status(verifies).await.fails(1, "certificate");
    }
    status("requiressl=1").await.fails(2, "option requiressl");
    let passed = status("parseTime=true&charset=utf8mb4").await;
    assert!(passed.code == Some(0) && passed.stderr.contains("parseTime"), "{passed:?}");
}

async fn a_plus_in_a_url_is_no_space(db: Db) {
    let db = db.migrated().await;
    let folder: String = db.records("SELECT @@datadir").await[0].first().unwrap();
    let authority = db.file("a+b.pem", &std::fs::read_to_string(format!("{folder}/ca.pem")).unwrap());
    db.run(&format!("status --database {}?timezone=+00:00&ssl-ca={authority}", db.url)).await.ok();
}
on!([mysql]: mysql_options, a_plus_in_a_url_is_no_space);

async fn a_list_of_whole_urls_is_refused_and_not_shown(db: Db) {
    let scheme = db.url.split_once(':').unwrap().0;
    let closed = crate::support::closed_address();
    let server = format!("{scheme}://u:hunter2@{closed}");
    for first in ["", "/db", "/db?sslmode=disable"] {
        let output = db.run(&format!("status --database {server}{first},{server}/db")).await;
        assert!(!output.stderr.contains("hunter2"), "{output:?}");
        output.fails(2, "one URL");
    }
}
on!([postgres, mysql]: a_list_of_whole_urls_is_refused_and_not_shown);

async fn libpq_variables(db: Db) {
    for variable in ["PGREQUIREAUTH", "PGGSSENCMODE", "PGSERVICE", "PGSSLCRL"] {
        let mut list = outbox(&format!("list --database {}", db.url));
        Process::spawn(list.env(variable, "require")).wait().await.fails(2, variable);
    }
}
on!([postgres]: libpq_variables);

async fn sqlite_and_broker_options(db: Db) {
    let db = db.migrated().await;
    db.run(&format!("status --database {}?journal=off", db.url)).await.fails(2, "journal");
    let closed = crate::support::closed_address();
    for broker in [
        format!("nats://{closed}?tls=true"),
        format!("amqps://{closed}?tls=true"),
        "stdout:?tls=true".to_owned(),
    ] {
        db.run(&format!("relay --until-empty --publish {broker}")).await.fails(2, "option tls");
    }
}
on!([sqlite]: sqlite_and_broker_options);

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn postgres_options_mean_what_they_do_to_libpq_for_polling_and_cdc() {
    let (db, _, _server) = database().await;
    let plain = db.url.replace("?sslmode=disable", "");
    let tls = variable("TEST_TLS_DIR");
    let unnamed = plain.replace("127.0.0.1", "elsewhere.invalid");
    let no_password = plain.replace(":secret", "");
    let passwords = db.file("pgpass", "*:*:*:postgres:secret\n");
    // A certificate that has signed no other.
    let stranger = format!("{tls}/server.crt");
    let cases = [
        (format!("{plain}?schema=billing"), Some("--table")),
        (format!("{plain}?sslcrl=revoked.pem"), Some("option sslcrl")),
        (format!("{plain}?pgbouncer=true&connection_limit=5"), None),
        (format!("{plain}?sslrootcert=system"), None),
        (format!("{plain}?sslrootcert=system&sslmode=require"), Some("verify-full")),
        (format!("{plain}?sslmode=require&sslrootcert={tls}/ca.crt"), None),
        (format!("{plain}?sslmode=require&sslrootcert={stranger}"), Some("certificate")),
        (format!("{plain}?channel_binding=require"), None),
        (format!("{plain}?channel_binding=require&sslmode=disable"), Some("channel binding")),
        (format!("{unnamed}?hostaddr=127.0.0.1&sslmode=verify-ca&sslrootcert={tls}/ca.crt"), None),
        (
            format!("{unnamed}?hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert={tls}/ca.crt"),
            Some("certificate"),
        ),
        (format!("{no_password}?passfile={passwords}"), None),
    ];
    for source in ["poll", "cdc"] {
        for (url, refusal) in &cases {
            db.fill("t", 0..1, 1).await;
            let mut relay =
                outbox(&format!("relay --source {source} --publish stdout: --until-empty --database {url}"));
            let output = Process::spawn(relay.env("SSL_CERT_FILE", format!("{tls}/ca.crt"))).wait().await;
            let as_expected = match refusal {
                Some(cause) => output.code != Some(0) && output.stderr.contains(cause),
                None => output.code == Some(0) && !output.stdout.is_empty(),
            };
            assert!(as_expected, "{source} {url}: {output:?}");
        }
    }
}
