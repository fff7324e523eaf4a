//! The printed migration in Liquibase, Flyway and Alembic, as the manual says to use it.

use tokio::process::Command;

use crate::support::{Db, Kind, Process, code_blocks, variable};

fn jdbc(db: &Db) -> String {
    if db.kind == Kind::Sqlite {
        return db.url.replace("sqlite://", "jdbc:sqlite:");
    }
    let url = url::Url::parse(&db.url).unwrap();
    let scheme = db.pick(["postgresql", "mysql", ""]);
    let port = url.port().unwrap();
    let login = format!("user={}&password={}", url.username(), url.password().unwrap_or_default());
    format!("jdbc:{scheme}://127.0.0.1:{port}{}?{login}", url.path())
}

async fn java(db: &Db, jars: &str, arguments: &[&str]) {
    let mut java = Command::new("java");
    java.args(["-XX:TieredStopAtLevel=1", "-cp", &format!("{}/*", variable(jars))]).args(arguments);
    Process::spawn(java.current_dir(&db.folder).env("LIQUIBASE_ANALYTICS_ENABLED", "false"))
        .wait()
        .await
        .ok();
}

async fn liquibase(db: &Db, from: usize) {
    db.file("outbox.json", &db.run(&format!("migrate --print --from {from} --format liquibase")).await.ok());
    let main = "liquibase.integration.commandline.LiquibaseCommandLine";
    java(
        db,
        "TEST_LIQUIBASE",
        &[main, "update", "--changelog-file=outbox.json", &format!("--url={}", jdbc(db))],
    )
    .await;
}

async fn flyway(db: &Db, from: usize) {
    db.file("V2__outbox.sql", &db.run(&format!("migrate --print --from {from}")).await.ok());
    let program = "class Migrate { public static void main(String[] url) {
        org.flywaydb.core.Flyway.configure().dataSource(url[0], null, null).locations(\"filesystem:.\").baselineOnMigrate(true).load().migrate();
    } }";
    java(db, "TEST_FLYWAY", &[&db.file("Migrate.java", program), &jdbc(db)]).await;
}

async fn alembic(db: &Db, from: usize) {
    let run = async |arguments: &[&str]| {
        Process::spawn(Command::new(variable("TEST_ALEMBIC")).args(arguments).current_dir(&db.folder))
            .wait()
            .await
            .ok();
    };
    run(&["init", "alembic"]).await;
    let url = db.url.replace("postgres://", "postgresql+psycopg://").replace("mysql://", "mysql+pymysql://");
    let settings = std::fs::read_to_string(db.folder.path().join("alembic.ini")).unwrap();
    db.file(
        "alembic.ini",
        &settings.replace("driver://user:pass@localhost/dbname", &url.replace("sqlite://", "sqlite:///")),
    );
    let mut blocks = code_blocks(include_str!("../../../../../docs/databases/table.md"));
    let (_, revision) = blocks.find(|(language, _)| *language == "python").unwrap();
    db.file("alembic/versions/outbox.py", &format!("{revision}\nrevision = '1'\ndown_revision = None\n"));
    db.file(
        "alembic/versions/outbox.json",
        &db.run(&format!("migrate --print --from {from} --format json")).await.ok(),
    );
    run(&["upgrade", "head"]).await;
}

/// On an empty database, and on one of the release.
async fn works(tool: impl AsyncFn(&Db, usize)) {
    for kind in [Kind::Postgres, Kind::MySql, Kind::Sqlite] {
        for from in [0, 2] {
            let db = Db::empty(kind).await;
            if from == 2 {
                Process::spawn(&mut super::upgrade::released(&db, "migrate")).wait().await.ok();
            }
            tool(&db, from).await;
            assert_eq!(db.count("outbox_schema WHERE version = 3").await, 1, "{kind:?} from {from}");
            db.fill("t", 0..3, 1).await;
            db.run("relay --publish inbox:c --until-empty").await.ok();
            assert_eq!(
                db.run("consume --consumer c --publish stdout: --until-empty").await.ok().lines().count(),
                3
            );
            db.sql("SELECT raised_at FROM outbox_inbox_versions").await;
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the tool; run dev/package"]
async fn in_liquibase() {
    works(liquibase).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the tool; run dev/package"]
async fn in_flyway() {
    works(flyway).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the tool; run dev/package"]
async fn in_alembic() {
    works(alembic).await
}
