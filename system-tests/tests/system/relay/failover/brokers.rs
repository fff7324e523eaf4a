//! Three nodes of a broker, and one replicated topic.

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use txoutbox::kafka::rdkafka::ClientConfig;
use txoutbox::kafka::rdkafka::producer::{BaseProducer, Producer};
use txoutbox::nats::async_nats::{self, jetstream};
use txoutbox::{Message, Publisher, kafka, nats, rabbitmq};

use super::Fault;
use crate::support::brokers::{KafkaTopic, RabbitQueue, Topic};
use crate::support::{PrivateServer, Proxy, SECOND, closed_address, eventually, unique};

const NODES: [usize; 3] = [1, 2, 3];
/// What the keys start with of the messages that ask the cluster itself whether it works.
pub(super) const DIRECT: &str = "direct";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Broker {
    Kafka,
    Nats,
    RabbitMq,
}

pub(super) struct BrokerCluster {
    broker: Broker,
    pub topic: String,
    /// From one node to another.
    links: Vec<([usize; 2], Proxy)>,
    fallen: usize,
    pub servers: PrivateServer,
}

impl BrokerCluster {
    pub(super) async fn new(broker: Broker) -> Self {
        let (name, peer) = match broker {
            Broker::Kafka => ("kafka-cluster", Some("TEST_KAFKA_PEER")),
            Broker::Nats => ("nats-cluster", Some("TEST_NATS_PEER")),
            Broker::RabbitMq => ("rabbitmq-cluster", None),
        };
        let mut links = Vec::new();
        for ends in NODES.into_iter().flat_map(|from| NODES.map(|to| [from, to])) {
            if peer.is_some() && ends[0] != ends[1] {
                links.push((ends, Proxy::start(&closed_address()).await.unwrap()));
            }
        }
        let ports = links.iter().map(|([from, to], link)| {
            (format!("TXOUTBOX_LINK_{from}_{to}"), link.address().port().to_string())
        });
        let servers = PrivateServer::with(name, ports.collect::<Vec<_>>(), |servers| {
            for (([_, to], link), peer) in links.iter().zip(peer.into_iter().cycle()) {
                link.redirect(&servers.variable(&format!("{peer}_{to}")));
            }
        });
        let mut cluster = Self { broker, topic: unique("subject"), links, fallen: 0, servers };
        match broker {
            Broker::Kafka => {
                eventually("it has three brokers", async || {
                    cluster.kafka(&NODES, |all| all.brokers().len()) == Some(3)
                })
                .await;
                cluster.topic = KafkaTopic::new(&cluster.addresses(&NODES)).await.name().to_owned();
            }
            Broker::Nats => {
                let config = json!({"name": cluster.topic, "num_replicas": 3});
                eventually("the stream is made", async || {
                    cluster.nats("CREATE", &config).await["config"].is_object()
                })
                .await;
            }
            Broker::RabbitMq => {
                cluster.servers.on_node(1, "control", &["await_online_nodes", "3"]);
                cluster.topic = RabbitQueue::single(&cluster.addresses(&[1])).await.name().to_owned();
            }
        }
        cluster.whole().await;
        cluster
    }

    pub(super) fn addresses(&self, nodes: &[usize]) -> String {
        let variable = ["TEST_KAFKA_BROKERS", "TEST_NATS_URL", "TEST_AMQP_URL"][self.broker as usize];
        nodes
            .iter()
            .map(|node| self.servers.variable(&format!("{variable}_{node}")))
            .collect::<Vec<_>>()
            .join(",")
    }

    pub(super) fn url(&self) -> String {
        format!("{}{}", if self.broker == Broker::Kafka { "kafka://" } else { "" }, self.addresses(&NODES))
    }

    fn kafka<T>(
        &self,
        nodes: &[usize],
        read: impl Fn(&kafka::rdkafka::metadata::Metadata) -> T,
    ) -> Option<T> {
        tokio::task::block_in_place(|| {
            let client: BaseProducer =
                ClientConfig::new().set("bootstrap.servers", self.addresses(nodes)).create().unwrap();
            client.client().fetch_metadata(None, SECOND).ok().as_ref().map(read)
        })
    }

    async fn nats(&self, verb: &str, request: &Value) -> Value {
        let Ok(client) = async_nats::connect(self.addresses(&[1])).await else { return Value::Null };
        let context = jetstream::new(client);
        let asked = context.request(format!("STREAM.{verb}.{}", self.topic), request);
        timeout(2 * SECOND, asked).await.ok().and_then(Result::ok).unwrap_or_default()
    }

    /// Waits until every replica is current, and returns a leader: on Kafka that of the group, if there is one.
    pub(super) async fn whole(&self) -> usize {
        let mut leader = None;
        eventually("every replica is current", async || {
            leader = match self.broker {
                Broker::Kafka => self
                    .kafka(&NODES, |all| {
                        let mut topics: Vec<_> = all.topics().iter().collect();
                        topics.sort_by_key(|topic| topic.name());
                        let partitions: Vec<_> = topics.iter().flat_map(|topic| topic.partitions()).collect();
                        let is_whole = partitions.iter().all(|one| one.isr().len() == 3);
                        partitions
                            .first()
                            .filter(|_| is_whole)
                            .and_then(|first| first.leader().try_into().ok())
                    })
                    .flatten(),
                Broker::Nats => {
                    let cluster = &self.nats("INFO", &json!({})).await["cluster"];
                    let current = (0..2).all(|replica| cluster["replicas"][replica]["current"] == true);
                    cluster["leader"]
                        .as_str()
                        .filter(|_| current)
                        .and_then(|name| name["node".len()..].parse().ok())
                }
                Broker::RabbitMq => {
                    let listed =
                        self.servers.on_node(1, "control", &["-s", "list_queues", "leader", "online"]);
                    let nodes: Vec<usize> = listed
                        .split("txoutbox")
                        .filter_map(|rest| rest.split_once('@')?.0.parse().ok())
                        .collect();
                    (nodes.len() == 4).then(|| nodes[0])
                }
            };
            leader.is_some()
        })
        .await;
        leader.unwrap()
    }

    /// Whether a new client, which knows only these nodes, gets messages of many keys acknowledged.
    async fn serves(&self, nodes: &[usize]) -> bool {
        let addresses = self.addresses(nodes);
        let publisher: Box<dyn Publisher> = match self.broker {
            Broker::Kafka => Box::new(kafka::KafkaPublisher::connect(&addresses).unwrap()),
            Broker::Nats => Box::new(nats::NatsPublisher::connect(&addresses).await.unwrap()),
            Broker::RabbitMq => Box::new(rabbitmq::RabbitMqPublisher::connect(&addresses).unwrap()),
        };
        let event = |n| Message::new(&self.topic, "0").key(format!("{DIRECT}{n}")).into_row().unwrap().event;
        publisher.ping().await.unwrap().is_ok()
            && publisher.publish_batch((0..24).map(event).collect()).all(async |(_, sent)| sent.is_ok()).await
    }

    /// Tries overlap, so that each has time enough on a slow machine, and one that hangs hides no recovery.
    async fn until_serving(&self, nodes: &[usize]) {
        let starts = stream::iter(0..240).then(|tried| sleep(SECOND / 2 * tried.min(1))).enumerate();
        let patience = |tried| 4 * SECOND + SECOND * tried as u32 / 32;
        let tries =
            starts.map(|(tried, ())| timeout(patience(tried), self.serves(nodes))).buffer_unordered(8);
        assert!(tries.any(async |served| served == Ok(true)).await, "nodes {nodes:?} do not serve");
    }

    /// Returns once the other nodes serve.
    pub(super) async fn strike(&mut self, fault: Fault) {
        let leader = self.whole().await;
        let others = NODES.into_iter().filter(|&node| node != leader).collect::<Vec<_>>();
        match fault {
            Fault::Kill => drop(self.servers.on_node(leader, "signal", &["KILL"])),
            Fault::Freeze => drop(self.servers.on_node(leader, "signal", &["STOP"])),
            Fault::CutOff if self.broker == Broker::RabbitMq => {
                let cut = "[{erlang:set_cookie(N, wrong), erlang:disconnect_node(N)} || N <- nodes()].";
                self.servers.on_node(leader, "control", &["eval", cut]);
            }
            Fault::CutOff => self
                .links
                .iter()
                .filter(|(ends, _)| ends.contains(&leader))
                .for_each(|(_, link)| link.stall()),
            Fault::Roll => {
                for node in others.iter().copied().chain([leader]) {
                    self.whole().await;
                    self.servers.on_node(node, "stop", &[]);
                    self.servers.on_node(node, "start", &[]);
                }
            }
        }
        self.fallen = leader;
        // A Kafka broker that has lost only its controller still leads, until it is fenced.
        if self.broker == Broker::Kafka && fault == Fault::CutOff {
            eventually("it is fenced", async || self.kafka(&others, |all| all.brokers().len()) == Some(2))
                .await;
        }
        self.until_serving(&others).await;
    }

    pub(super) async fn mend(&mut self, fault: Fault) {
        match fault {
            Fault::Freeze => drop(self.servers.on_node(self.fallen, "signal", &["CONT"])),
            Fault::CutOff if self.broker != Broker::RabbitMq => {
                self.links.iter().for_each(|(_, link)| link.restore())
            }
            Fault::CutOff => {
                self.servers.on_node(self.fallen, "control", &["eval", "[erlang:set_cookie(list_to_atom(\"txoutbox\" ++ [N] ++ \"@localhost\"), erlang:get_cookie()) || N <- \"123\"]."]);
            }
            Fault::Kill => {
                self.servers.on_node(self.fallen, "stop", &[]);
                self.servers.on_node(self.fallen, "start", &[]);
            }
            Fault::Roll => {}
        }
        self.whole().await;
    }
}
