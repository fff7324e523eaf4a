use std::io;
use std::net::SocketAddr;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Open,
    Stalled,
    Cut,
}

/// A TCP proxy on 127.0.0.1 that can cut or stall its connections. Dropping it closes them.
#[derive(Debug)]
pub struct Proxy {
    address: SocketAddr,
    mode: watch::Sender<Mode>,
    target: watch::Sender<String>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Starts to forward to `host:port`.
    pub async fn start(target: &str) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let mode = watch::Sender::new(Mode::Open);
        let target = watch::Sender::new(target.to_owned());
        let modes = mode.subscribe();
        let targets = target.subscribe();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(forward(client, targets.borrow().clone(), modes.clone()));
            }
        });
        Ok(Self { address, mode, target, task })
    }

    /// Where clients connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Closes every connection, and each new one, until it is restored.
    pub fn cut(&self) {
        self.mode.send_replace(Mode::Cut);
    }

    /// Keeps connections open and passes nothing, until it is restored.
    pub fn stall(&self) {
        self.mode.send_replace(Mode::Stalled);
    }

    /// Forwards again.
    pub fn restore(&self) {
        self.mode.send_replace(Mode::Open);
    }

    /// Sends new connections elsewhere, as a failover does. Existing ones stay where they are.
    pub fn redirect(&self, target: &str) {
        self.target.send_replace(target.to_owned());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward(mut client: TcpStream, target: String, mut modes: watch::Receiver<Mode>) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let mut copying = std::pin::pin!(copy_bidirectional(&mut client, &mut server));
    loop {
        let mode = *modes.borrow_and_update();
        if mode == Mode::Cut {
            return Ok(());
        }
        tokio::select! {
            biased;
            changed = modes.changed() => changed.map_err(io::Error::other)?,
            copied = &mut copying, if mode == Mode::Open => return copied.map(drop),
        }
    }
}
