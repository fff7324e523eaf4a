//! Options and config files, as people really write them.

use crate::support::{Db, Kind, Process, closed_address, outbox};

#[tokio::test(flavor = "multi_thread")]
async fn bad_input_names_its_cause_shows_no_password_and_loses_nothing() {
    let db = Db::new(Kind::Sqlite).await;
    db.fill("t", 0..3, 1).await;
    let config = |name: &str, text: &str| format!("relay --config {}", db.file(name, text));
    let cases = [
        (
            "status --database oracle://u:hunter2@127.0.0.1/d".to_owned(),
            2,
            "postgres://, mysql:// or sqlite://",
        ),
        ("status --database postgres://u:hunter2#@127.0.0.1/d".to_owned(), 2, "percent-encode"),
        (
            format!("status --wait 0s --database postgres://u:P@{}#hunter2@127.0.0.1/d", closed_address()),
            2,
            "percent-encode",
        ),
        ("status postgres://u:hunter2@127.0.0.1/d".to_owned(), 2, "unexpected argument"),
        (
            format!("status --wait 0s --database PostgreSQL://u:hunter2@{}/d", closed_address()),
            1,
            "cannot be reached",
        ),
        (format!("status --database {}.typo", db.url), 1, "outbox migrate"),
        ("status --table my-outbox".to_owned(), 2, "lower-case letters"),
        ("relay".to_owned(), 2, "--publish URL"),
        ("relay --publish pulsar://u:hunter2@127.0.0.1".to_owned(), 2, "kafka://host:port"),
        ("relay --publish kafka://u:hunter2@127.0.0.1:1".to_owned(), 2, "[kafka]"),
        ("relay --publish amqp://u:hunter2@127.0.0.1:port".to_owned(), 2, "amqp://user"),
        ("relay --publish stdout: --lease 10".to_owned(), 2, "500ms"),
        ("relay --publish stdout: --lease 0s".to_owned(), 2, "the lease"),
        ("relay --publish stdout: --retention 5M".to_owned(), 2, "ambiguous"),
        ("relay --publish stdout: --after-publish archive".to_owned(), 2, "needs PostgreSQL"),
        ("relay --publish stdout: --source cdc".to_owned(), 2, "needs PostgreSQL"),
        ("relay --publish stdout: --hot-key-transactions".to_owned(), 2, "only to kafka://"),
        ("relay --publish stdout: --skip-existing".to_owned(), 2, "need --source-table"),
        ("relay --publish stdout: --listen nonsense".to_owned(), 2, "host:port"),
        ("cleanup --inbox-retention 0".to_owned(), 2, "`forever`"),
        (config("e", "rabbitmq = 'amqp://u:hunter2@127.0.0.1'"), 2, "line 1: expected a table"),
        (config("f", "http.headers = 'Authorization: hunter2'"), 2, "line 1: expected a map"),
        (
            config("g", "outboxes = [{ name = 'a', publish = 'stdout:' }, { name = 'b' }]")
                + " --publish stdout:",
            2,
            "--outbox NAME",
        ),
        ("retry 3".to_owned(), 2, "is a UUID"),
        ("discard".to_owned(), 2, "--all"),
        ("list --since 2030-01-01".to_owned(), 2, "offset"),
        (config("a", "publish = 'stdout:'\npassword = 'hunter2'"), 2, "line 2: unknown field `password`"),
        (config("b", "database = \"postgres://u:hunter2@127.0.0.1"), 2, "line 1"),
        (config("c", "lease = 10"), 2, "with a unit"),
        (config("h", "max_attempts = '20'"), 2, "line 1: expected a positive whole number"),
        (config("i", "outboxes = [{ name = 'a', mask = ['key'] }]"), 2, "at the top"),
        (config("j", "mask = ['keys']"), 2, "not one of key, error"),
        (
            config("k", "publish = 'stdout:'\nconsumer = 'billing '").replacen(
                "relay",
                "consume --until-empty",
                1,
            ),
            2,
            "white space",
        ),
        (
            config("l", "publish = 'stdout:'\nconsumers = [{ name = 'billing', publish = 'stdout:' }]")
                .replacen("relay", "consume --until-empty --consumer biling", 1),
            2,
            "no consumer named \"biling\"",
        ),
        (config("d", "publish = { env = 'UNSET' }"), 2, "UNSET is not set"),
    ];
    for (arguments, code, message) in cases {
        let output = db.run(&arguments).await.fails(code, message);
        assert!(output.stdout.is_empty() && !output.stderr.contains("hunter2"), "{output:?}");
    }
    assert_eq!(db.status().await.backlog.pending, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn flags_come_before_variables_and_those_before_the_file() {
    let db = Db::empty(Kind::Sqlite).await;
    // As Windows saves it.
    let text = format!(
        "\u{feff}database = '{}'\r\ntable = 'from_file'\r\npublish = 'STDOUT:'\r\non-dead = 'Skip'\r\nlease = '10 S'\r\nnotify = true\r\n",
        db.url
    );
    let config = db.file("outbox.toml", &text);
    for (flag, variable, expected) in [
        ("", None, "from_file"),
        ("", Some("from_env"), "from_env"),
        ("--table from_flag", Some("from_env"), "from_flag"),
    ] {
        for command in ["migrate", "relay --until-empty"] {
            let mut command = outbox(&format!("{command} {flag}"));
            command
                .env("OUTBOX_CONFIG", &config)
                .env("DATABASE_URL", "ignored")
                // SQLite would refuse the file's `notify`.
                .env("OUTBOX_NOTIFY", "No")
                .envs(variable.map(|table| ("OUTBOX_TABLE", table)));
            Process::spawn(&mut command).wait().await.ok();
        }
        assert_eq!(db.count(&format!("{expected}_relays")).await, 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_manual_has_every_command_and_option() {
    let manual = include_str!("../../../../docs/command.md");
    let help = async |command: &str| Process::spawn(&mut outbox(command)).wait().await.ok();
    let overview = help("--help").await;
    let commands = overview.split("Commands:").nth(1).unwrap().split("  help ").next().unwrap();
    for command in commands.lines().filter_map(|line| line.split_whitespace().next()) {
        assert!(manual.contains(&format!("`{command}")), "{command}");
        let text = help(&format!("{command} --help")).await;
        for option in text
            .split(|c: char| !c.is_ascii_lowercase() && c != '-')
            .filter(|word| word.starts_with("--") && *word != "--help")
        {
            assert!(manual.contains(option), "{command} {option}");
        }
    }
    assert!(help("completions bash").await.contains("remove-slot"));
}

async fn a_cached_sequence_is_refused_unless_its_order_is_trusted(db: Db) {
    let db = db.migrated().await;
    db.sql("ALTER SEQUENCE outbox_id_seq CACHE 20; ALTER SEQUENCE outbox_received_id_seq CACHE 20").await;
    let in_a_file = format!("--config {}", db.file("outbox.toml", "trust_id_order = true"));
    for command in ["relay", "relay --table out*", "consume --consumer c"] {
        let command = format!("{command} --publish stdout: --until-empty");
        db.fill("t", 0..1, 1).await;
        db.run(&command).await.fails(1, "CACHE 1");
        db.run(&format!("{command} --trust-id-order")).await.ok();
        db.run(&format!("{command} {in_a_file}")).await.ok();
    }
}
on!([postgres]: a_cached_sequence_is_refused_unless_its_order_is_trusted);
