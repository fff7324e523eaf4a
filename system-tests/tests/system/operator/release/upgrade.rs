//! A rolling upgrade from the released command.

use tokio::process::Command;

use crate::support::{Db, Endpoint, Kind, Process, assert_complete_and_ordered, eventually, variable};

pub(super) fn released(db: &Db, arguments: &str) -> Command {
    let mut command = Command::new(variable("TEST_RELEASED_BINARY"));
    command.args(arguments.split_whitespace()).env_clear().env("DATABASE_URL", &db.url).kill_on_drop(true);
    command
}

async fn side_by_side(kind: Kind) {
    let db = Db::empty(kind).await;
    let endpoint = Endpoint::start().await;
    let refunds = Endpoint::start().await;
    let run_old = async |arguments: &str| Process::spawn(&mut released(&db, arguments)).wait().await;
    let config = format!(
        "database = {{ env = 'DATABASE_URL' }}\npublish = {:?}\nlisten = '127.0.0.1:0'\ndashboard_token = 'sesame'\n\
         max-attempts = 20\nretention = '3d'\ninbox_retention = '30d'\nlease = '2s'\n\
         [http]\nheaders = {{ x-source = 'shop' }}\n\
         [[routes]]\ntopics = ['refunds.*']\npublish = {:?}\nhttp.bearer_token = {{ file = {:?} }}",
        endpoint.url,
        refunds.url,
        db.file("token", "sesame\n")
    );
    let relay = format!("relay --config {}", db.file("outbox.toml", &config));
    run_old("migrate").await.ok();
    let old = Process::spawn(&mut released(&db, &relay));
    let mut written = 0;
    let mut write = async || {
        db.fill("t", written..written + 100, 50).await;
        written += 100;
    };
    write().await;
    db.sql("INSERT INTO outbox (topic, message_key, headers) VALUES ('refunds.eu', 'r', '[]'), ('refunds.eu', 'r', NULL)").await;
    // Today's library cannot read the status before the migration.
    eventually("the old relay has left a key held", async || {
        let status = run_old("status --json").await.json();
        status["dead"] == 1 && status["held"] == 1
    })
    .await;

    tokio::join!(write(), async { db.run("migrate").await.ok() });
    let new = db.spawn(&relay);
    eventually("they share the keys", async || {
        old.metric("outbox_shards_owned").await == 32.0 && new.metric("outbox_shards_owned").await == 32.0
    })
    .await;
    let published = async |relay: &Process| relay.metric("outbox_published_total").await;
    let before = published(&old).await;
    write().await;
    eventually("both publish", async || published(&old).await > before && published(&new).await > 0.0).await;

    assert_eq!(run_old("status --json").await.json()["dead"], 1);
    assert_eq!(db.run("discard --all").await.ok(), "1 discarded\n");
    refunds.receives(1).await;
    tokio::join!(write(), async { old.stop().await.ok() });
    write().await;
    assert_complete_and_ordered(&endpoint.receives(500).await, 500, 50);
    db.drained().await;
    new.stop().await.ok();

    // The way back.
    db.fill("t", 0..1, 1).await;
    assert_eq!(run_old("relay --publish stdout: --until-empty").await.ok().lines().count(), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the release; run dev/package"]
async fn old_and_new_relays_share_a_database_and_a_config_file() {
    for kind in [Kind::Postgres, Kind::MySql, Kind::Sqlite] {
        side_by_side(kind).await;
    }
}
