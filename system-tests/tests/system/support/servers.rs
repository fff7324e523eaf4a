use std::collections::HashMap;
use std::process::Command;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

use super::{SECOND, evidence, unique};

const SERVICES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../dev/services");

pub(crate) fn variable(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set; run: dev/services up && eval \"$(dev/services env)\""))
}

/// `host:port` of a URL.
pub(crate) fn address_of(url: &str) -> String {
    let url = url::Url::parse(url).unwrap();
    format!("{}:{}", url.host_str().unwrap(), url.port().unwrap())
}

pub(crate) fn with_address(url: &str, address: impl ToString) -> String {
    url.replace(&address_of(url), &address.to_string())
}

/// A port that is ours and refuses connections: it is bound, and never listens.
pub(crate) fn closed_address() -> String {
    let socket = Box::leak(Box::new(tokio::net::TcpSocket::new_v4().unwrap()));
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    socket.local_addr().unwrap().to_string()
}

/// A proxy through which the server's answers come at this rate, on all connections together.
pub(crate) async fn slow_link(target: String, bytes_per_second: u32) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let wire = Arc::new(Mutex::new(()));
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) = TcpStream::connect(&target).await.unwrap().into_split();
            let wire = Arc::clone(&wire);
            let mut buffer = vec![0; 32 << 10];
            tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
            tokio::spawn(async move {
                while let length @ 1.. = from_server.read(&mut buffer).await? {
                    let turn = wire.lock().await;
                    tokio::time::sleep(SECOND * length as u32 / bytes_per_second).await;
                    drop(turn);
                    to_client.write_all(&buffer[..length]).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    address
}

/// A server that one test may stop, so it is not the shared one.
pub(crate) struct PrivateServer {
    instance: String,
    name: &'static str,
    variables: HashMap<String, String>,
}

impl PrivateServer {
    pub(crate) fn new(name: &'static str) -> Self {
        Self::with(name, [], |_| {})
    }

    /// `settings` are variables for `dev/services`. `launched` runs once the ports are known, before they answer.
    pub(crate) fn with(
        name: &'static str,
        settings: impl IntoIterator<Item = (String, String)>,
        launched: impl FnOnce(&Self),
    ) -> Self {
        let mut server = Self { instance: unique(name), name, variables: settings.into_iter().collect() };
        server.services(&["launch", name]);
        let exports = server.services(&["env"]);
        let pairs = exports.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        server
            .variables
            .extend(pairs.map(|(name, value)| (name.to_owned(), value.trim_matches('\'').to_owned())));
        launched(&server);
        server.services(&["up", name]);
        server
    }

    pub(crate) fn variable(&self, name: &str) -> String {
        self.variables[name].clone()
    }

    pub(crate) fn stop(&self) {
        self.services(&["stop", self.name]);
    }

    pub(crate) fn start(&self) {
        self.services(&["start", self.name]);
    }

    pub(crate) fn signal(&self, signal: &str) {
        self.services(&["signal", self.name, signal]);
    }

    pub(crate) fn control(&self, arguments: &[&str]) {
        self.services(&[&["control", self.name], arguments].concat());
    }

    /// Runs a command of `dev/services` on one node of a cluster.
    pub(crate) fn on_node(&self, node: usize, command: &str, arguments: &[&str]) -> String {
        self.services(&[&[command, &self.name.replace("cluster", &node.to_string())], arguments].concat())
    }

    fn services(&self, arguments: &[&str]) -> String {
        let mut command = Command::new(SERVICES);
        command.args(arguments).env("TXOUTBOX_INSTANCE", &self.instance);
        command.envs(self.variables.iter().filter(|(name, _)| name.starts_with("TXOUTBOX_")));
        let output = tokio::task::block_in_place(|| command.output()).unwrap();
        assert!(
            output.status.success() || std::thread::panicking(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for PrivateServer {
    fn drop(&mut self) {
        if let Some(folder) = evidence() {
            self.services(&["logs", &folder.join(&self.instance).display().to_string()]);
        }
        self.services(&["down"]);
    }
}
