//! Writers, two relays, a broker and two consumers, while each of their three clusters fails over. It is checked
//! from outside: the consumer's table of effects must equal the writers' table of causes.
//!
//! With `FAILOVER_SECONDS`, each test repeats every fault on new clusters for that long, and flow must resume
//! within 5 s. Without, it takes half of the databases' faults, and the pace of the machine does not matter.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use txoutbox::Message;

use super::brokers::{Broker, BrokerCluster, DIRECT};
use super::databases::DatabaseCluster;
use super::{Fault, alone};
use crate::support::{
    Kind, Process, SECOND, Writers, assert_reconciled, by_key, eventually, outbox, seconds, steadily,
};

const RESUMES_WITHIN: Duration = Duration::from_secs(5);
/// Enough to meet every partition and relay.
const PROBE_KEYS: i64 = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Writer,
    Broker,
    Consumer,
}

#[derive(Clone, Copy)]
struct Stack {
    shop: Kind,
    cdc: bool,
    broker: Broker,
    shipping: Kind,
}

struct World {
    writers: Writers,
    processes: Vec<Process>,
    shop: DatabaseCluster,
    broker: BrokerCluster,
    shipping: DatabaseCluster,
    probes: i64,
}

impl World {
    async fn new(stack: Stack) -> Self {
        let shop = DatabaseCluster::new(stack.shop).await;
        let shipping = DatabaseCluster::new(stack.shipping).await;
        let broker = BrokerCluster::new(stack.broker).await;
        shop.db.sql("CREATE TABLE orders (n bigint PRIMARY KEY, k varchar(20))").await;
        shipping.db.sql("CREATE TABLE effects (place SERIAL PRIMARY KEY, n bigint, k varchar(20)); CREATE INDEX by_number ON effects (n)").await;
        let source = if stack.cdc { "cdc" } else { "poll" };
        let relay =
            (format!("relay --publish {} --source {source} --max-attempts 1", broker.url()), shop.url());
        let consumer = (format!("test-service {} {}", broker.url(), broker.topic), shipping.url());
        if stack.cdc {
            shop.db.run("create-slot").await.ok();
        }
        let start = |(arguments, url): &(String, String)| {
            Process::spawn(outbox(arguments).env("DATABASE_URL", url).env("DEFAULT_TIMES", "1"))
        };
        Self {
            processes: [&relay, &relay, &consumer, &consumer].map(start).into(),
            writers: Writers::start(&shop.db, &broker.topic, 2, stack.cdc),
            shop,
            broker,
            shipping,
            probes: 0,
        }
    }

    async fn assert_unharmed(&mut self) {
        assert!(!self.processes.iter_mut().any(Process::has_ended), "a process has ended by itself");
        for (cluster, table) in [(&self.shop, "outbox"), (&self.shipping, "outbox_received")] {
            cluster.node(cluster.roles[0]).assert_nothing_charged(table).await;
        }
    }

    /// How long orders of many new keys take from now to their effects.
    async fn flow(&mut self) -> Duration {
        let began = Instant::now();
        let numbers = self.probes - PROBE_KEYS..self.probes;
        self.probes = numbers.start;
        let shop = self.shop.node(self.shop.roles[0]);
        let shipping = self.shipping.node(self.shipping.roles[0]);
        let values: Vec<_> = numbers.clone().map(|n| format!("({n}, 'probe{n}')")).collect();
        with_pool!(shop, |outbox, pool| {
            let mut transaction = pool.begin().await.unwrap();
            let insert = format!("INSERT INTO orders VALUES {}", values.join(","));
            sqlx::raw_sql(sqlx::AssertSqlSafe(insert)).execute(&mut *transaction).await.unwrap();
            let messages = numbers
                .clone()
                .map(|n| Message::new(&self.broker.topic, n.to_string()).key(format!("probe{n}")));
            outbox.enqueue_all(&mut transaction, messages).await.unwrap();
            transaction.commit().await.unwrap();
        });
        let arrived = format!("effects WHERE n >= {} AND n < {}", numbers.start, numbers.end);
        let has_arrived = async || shipping.count(&arrived).await >= PROBE_KEYS;
        if timeout(RESUMES_WITHIN, eventually("new orders take effect", &has_arrived)).await.is_err() {
            // It is late already. On a slow machine, each fault would add to a backlog that never shrinks.
            self.writers.rest(true);
            steadily("new orders take effect", async || {
                self.assert_unharmed().await;
                let done = shipping.count("effects").await;
                (!has_arrived().await).then_some(done)
            })
            .await;
            self.writers.rest(false);
        }
        began.elapsed()
    }

    /// Returns how long after the cluster the flow resumed.
    async fn survive(&mut self, side: Side, fault: Fault) -> Duration {
        let began = Instant::now();
        match side {
            Side::Writer => self.shop.strike(fault).await,
            Side::Broker => self.broker.strike(fault).await,
            Side::Consumer => self.shipping.strike(fault).await,
        }
        let outage = began.elapsed();
        let shipping = self.shipping.node(self.shipping.roles[0]);
        // It tells a stall from a backlog that is being worked off.
        let mut totals = Vec::new();
        let counting = async {
            loop {
                totals.push(shipping.count("effects").await);
                sleep(SECOND).await;
            }
        };
        let delay = tokio::select! {
            delay = self.flow() => delay,
            never = counting => never,
        };
        let pace: Vec<_> = totals.windows(2).map(|pair| pair[1] - pair[0]).collect();
        println!(
            "{side:?} {fault:?}: the cluster took {outage:.1?}, and the flow {delay:.1?} more; effects in each second: {pace:?}"
        );
        match side {
            Side::Writer => self.shop.mend(fault).await,
            Side::Broker => self.broker.mend(fault).await,
            Side::Consumer => self.shipping.mend(fault).await,
        }
        self.flow().await;
        self.assert_unharmed().await;
        // So that the next fault meets a steady load, at any point of it.
        sleep(SECOND + SECOND.mul_f64(fastrand::f64())).await;
        delay
    }

    async fn check(&mut self, cdc: bool) {
        let shop = self.shop.node(self.shop.roles[0]);
        let shipping = self.shipping.node(self.shipping.roles[0]);
        let total = shop.count("orders").await;
        let ours = format!("effects WHERE k NOT LIKE '{DIRECT}%'");
        steadily(&format!("all {total} have taken effect"), async || {
            self.assert_unharmed().await;
            Some(shipping.count(&ours).await).filter(|&done| done < total)
        })
        .await;
        shop.drained().await;
        self.flow().await;
        eventually("the last copies are gone", async || shipping.count("outbox_received").await == 0).await;
        self.assert_unharmed().await;
        let causes = by_key(&shop, "SELECT k, n FROM orders ORDER BY n").await;
        let effects = by_key(&shipping, &format!("SELECT k, n FROM {ours} ORDER BY place")).await;
        for key in causes.keys().chain(effects.keys()) {
            assert_eq!(
                effects.get(key),
                causes.get(key),
                "{key} has an effect that is missing, repeated or out of order"
            );
        }
        println!("{total} orders took effect once, in order");
        assert!(total > 1000, "only {total} committed");
        shop.drained().await;
        // Under CDC, most of the writers' events are only in the log.
        let rows = shop.count(if cdc { "outbox" } else { "orders" }).await;
        assert_reconciled(&shop, &shipping, &self.broker.topic, rows).await;
    }
}

async fn round(stack: Stack, steps: &[(Side, Fault)], is_timed: bool) {
    let mut world = World::new(stack).await;
    world.flow().await;
    let mut late = Vec::new();
    for &(side, fault) in steps {
        late.extend(
            Some((side, fault, world.survive(side, fault).await))
                .filter(|(.., delay)| *delay > RESUMES_WITHIN),
        );
    }
    world.writers.stop().await;
    world.check(stack.cdc).await;
    assert!(!is_timed || late.is_empty(), "the flow resumed late: {late:?}");
}

/// `FAILOVER_ONLY` keeps the steps whose names have that in them, such as `Broker Freeze`.
async fn run(stack: Stack, short: [[Fault; 2]; 2]) {
    let _alone = alone().await;
    let faults = [Fault::Kill, Fault::Freeze, Fault::CutOff, Fault::Roll];
    let began = Instant::now();
    let duration = seconds("FAILOVER_SECONDS", 0);
    let mut steps: Vec<_> = faults
        .into_iter()
        .flat_map(|fault| [Side::Writer, Side::Broker, Side::Consumer].map(|side| (side, fault)))
        .collect();
    let only = std::env::var("FAILOVER_ONLY").unwrap_or_default();
    steps.retain(|(side, fault)| format!("{side:?} {fault:?}").contains(&only));
    assert!(!steps.is_empty(), "FAILOVER_ONLY matches no step");
    if duration.is_zero() {
        steps.retain(|(side, fault)| {
            *side == Side::Broker || short[usize::from(*side == Side::Consumer)].contains(fault)
        });
        return round(stack, &steps, false).await;
    }
    while began.elapsed() < duration {
        fastrand::shuffle(&mut steps);
        round(stack, &steps, true).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn from_postgres_through_kafka_into_mysql() {
    let stack = Stack { shop: Kind::Postgres, cdc: false, broker: Broker::Kafka, shipping: Kind::MySql };
    run(stack, [[Fault::CutOff, Fault::Freeze], [Fault::Kill, Fault::Roll]]).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn from_the_log_through_nats_into_postgres() {
    let stack = Stack { shop: Kind::Postgres, cdc: true, broker: Broker::Nats, shipping: Kind::Postgres };
    run(stack, [[Fault::Kill, Fault::Roll], [Fault::CutOff, Fault::Freeze]]).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn from_mysql_through_rabbitmq_into_postgres() {
    let stack = Stack { shop: Kind::MySql, cdc: false, broker: Broker::RabbitMq, shipping: Kind::Postgres };
    run(stack, [[Fault::CutOff, Fault::Freeze], [Fault::Kill, Fault::Roll]]).await
}
