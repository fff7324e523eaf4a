//! Stands in front of a real one-node Kafka, and causes what it does only while starting or stopping.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

const PRODUCE: [u8; 2] = [0, 0];

#[derive(Default)]
pub(crate) struct KafkaProxy {
    /// Leaves the node out of its metadata.
    pub unlist: AtomicBool,
    pub unlisted_replies: AtomicUsize,
    /// The next write to this topic waits for another, and is then refused just ahead of it.
    pub refuse_once: Mutex<Option<String>>,
    pub holds_a_write: AtomicBool,
}

impl KafkaProxy {
    /// Returns it with its address.
    pub(crate) async fn start(broker: String) -> (Arc<Self>, String) {
        let proxy = Arc::new(Self::default());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let lists = [&broker, &address].map(|address| {
            let port: u32 = address.rsplit(':').next().unwrap().parse().unwrap();
            // A compact array of node 1, with no rack and no tags.
            [&b"\x02\0\0\0\x01\x0a127.0.0.1"[..], &port.to_be_bytes(), b"\0\0"].concat()
        });
        let shared = Arc::clone(&proxy);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (requests, client) = client.into_split();
                let (replies, server) = TcpStream::connect(&broker).await.unwrap().into_split();
                let proxy = Arc::clone(&shared);
                let lists = lists.clone();
                tokio::spawn(async move {
                    tokio::try_join!(proxy.requests(requests, server), proxy.replies(replies, client, lists))
                });
            }
        });
        (proxy, address)
    }

    async fn requests(&self, mut client: OwnedReadHalf, mut server: OwnedWriteHalf) -> io::Result<()> {
        loop {
            let mut request = read(&mut client).await?;
            let topic = self.refuse_once.lock().unwrap().take_if(|_| request.starts_with(&PRODUCE));
            let mut requests = Vec::new();
            if let Some(topic) = topic {
                // An unknown topic is an error that the client retries, like a leader that is not ready.
                let at = find(&request, topic.as_bytes()).unwrap();
                request[at] = b'_';
                self.holds_a_write.store(true, SeqCst);
                while requests.is_empty() || !request.starts_with(&PRODUCE) {
                    requests.push(std::mem::replace(&mut request, read(&mut client).await?));
                }
            }
            for request in requests.iter().chain([&request]) {
                write(&mut server, request).await?;
            }
        }
    }

    async fn replies(
        &self,
        mut server: OwnedReadHalf,
        mut client: OwnedWriteHalf,
        [real, ours]: [Vec<u8>; 2],
    ) -> io::Result<()> {
        loop {
            let mut reply = read(&mut server).await?;
            let list = find(&reply, &real);
            let unlist = self.unlist.load(SeqCst);
            if let Some(at) = list {
                reply.splice(at..at + real.len(), if unlist { vec![1] } else { ours.clone() });
            }
            write(&mut client, &reply).await?;
            self.unlisted_replies.fetch_add(usize::from(unlist && list.is_some()), SeqCst);
        }
    }
}

fn find(frame: &[u8], wanted: &[u8]) -> Option<usize> {
    frame.windows(wanted.len()).position(|bytes| bytes == wanted)
}

async fn read(from: &mut OwnedReadHalf) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; from.read_u32().await? as usize];
    from.read_exact(&mut frame).await.map(|_| frame)
}

async fn write(to: &mut OwnedWriteHalf, frame: &[u8]) -> io::Result<()> {
    to.write_all(&[&(frame.len() as u32).to_be_bytes()[..], frame].concat()).await
}
