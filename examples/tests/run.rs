//! Runs each example as a user would.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run dev/test"))
}

fn run(program: &str, arguments: &[String]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn checkout() {
    let story = run(env!("CARGO_BIN_EXE_checkout"), &[]);
    let (before, after) = story.split_once("order 2 is dead, and holds 1 more").expect(&story);
    assert!(before.matches("is shipped").count() == 2 && after.contains("order 2 is shipped"), "{story}");
    assert!(!story.contains("has 4 messages") && story.ends_with("orders [1, 2, 3]\n"), "{story}");
}

#[test]
#[ignore = "needs a server; run dev/test"]
fn two_services_on_kafka() {
    let servers =
        [("DATABASE_URL", variable("TEST_POSTGRES_URL")), ("KAFKA", variable("TEST_KAFKA_BROKERS"))];
    let order = std::process::id().to_string();
    assert!(
        Command::new(env!("CARGO_BIN_EXE_shop"))
            .arg(&order)
            .envs(servers.clone())
            .status()
            .unwrap()
            .success()
    );
    let mut shipping =
        Command::new(env!("CARGO_BIN_EXE_shipping")).envs(servers).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(shipping.stdout.take().unwrap()).lines();
    let is_shipped = lines.any(|line| line.unwrap() == format!("order {order} is shipped"));
    Command::new("kill").args(["-s", "INT", &shipping.id().to_string()]).status().unwrap();
    assert!(shipping.wait().unwrap().success() && is_shipped);
}

#[test]
#[ignore = "needs a server; run dev/test"]
fn diesel_mysql() {
    assert_eq!(run(env!("CARGO_BIN_EXE_diesel-mysql"), &[variable("TEST_MYSQL_URL")]), "result: 1 job\n");
}

#[test]
fn custom_adapters() {
    assert_eq!(run(env!("CARGO_BIN_EXE_custom-adapters"), &[]).matches("conforms").count(), 3);
}

#[test]
fn saga() {
    let mut saga =
        Command::new(env!("CARGO_BIN_EXE_saga")).arg("127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(saga.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let place = |_: &_| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        let mut socket = TcpStream::connect(line.replace("listening on ", "")).unwrap();
        write!(socket, "POST /orders?item=tea&cents=500 HTTP/1.0\r\nIdempotency-Key: 1\r\n\r\n").unwrap();
        std::io::read_to_string(socket).unwrap().ends_with("paid")
    };
    let is_paid = (0..2000).find(place).is_some();
    Command::new("kill").arg(saga.id().to_string()).status().unwrap();
    assert!(saga.wait().unwrap().success() && is_paid);
}

#[test]
fn service() {
    let folder = tempfile::tempdir().unwrap();
    let webhook = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_service"));
    command
        .arg(folder.path().join("shop.db"))
        .arg("127.0.0.1:0")
        .arg(format!("http://{}", webhook.local_addr().unwrap()));
    let mut service = command.env_clear().stdout(Stdio::piped()).spawn().unwrap();
    let address = BufReader::new(service.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap()
        .replace("listening on ", "");
    let request = |line: &str| {
        let mut socket = TcpStream::connect(&address).unwrap();
        let mut response = String::new();
        write!(socket, "{line} HTTP/1.0\r\n\r\n")
            .and_then(|()| socket.read_to_string(&mut response))
            .unwrap();
        response
    };
    let paid = request("POST /orders/42/pay");
    let dashboard = request("GET /outbox");
    let delivered = paid
        .contains("200 OK")
        .then(|| BufReader::new(webhook.accept().unwrap().0).lines().map(Result::unwrap));
    let id = delivered.and_then(|mut lines| {
        lines.find_map(|line| Some(line.strip_prefix("idempotency-key: ")?.to_owned()))
    });
    Command::new("kill").arg(service.id().to_string()).status().unwrap();
    assert!(service.wait().unwrap().success(), "SIGTERM stops it cleanly");
    assert!(id.is_some_and(|id| paid.ends_with(&id)) && dashboard.contains("Relays"), "{paid}");
}
