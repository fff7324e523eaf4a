//! Sends a run of one key in a transaction, so that consumers see all of it or none.
//!
//! Nothing rests on fencing. A transaction that commits after its relay has been replaced holds only
//! repeats, in their order. So each producer has a transactional id of its own.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use rdkafka::ClientConfig;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::producer::{FutureProducer, Producer};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use txoutbox_core::{Event, Uuid};

use crate::client::{Callbacks, Client, may_be_a_batch_mates, produce};
use crate::config::MESSAGE_TIMEOUT;

/// Each request to the transaction's coordinator may take this long.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
/// How long the open transaction of a dead relay keeps consumers waiting.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10);
/// After a failure that was not a message's, keys go one message at a time for this long.
const REST: Duration = Duration::from_secs(5);

pub(crate) struct Transactions(Arc<Mutex<Producers>>);

struct Producers {
    config: ClientConfig,
    callbacks: Callbacks,
    /// Initialised, with no transaction open.
    idle: Option<Client>,
    resting_until: Instant,
}

impl Transactions {
    pub(crate) fn new(config: &ClientConfig, callbacks: Callbacks) -> Self {
        let mut config = config.clone();
        let millis = TRANSACTION_TIMEOUT.as_millis().to_string();
        // The client refuses a message timeout above the transaction's.
        for name in MESSAGE_TIMEOUT {
            config.set(*name, &millis);
        }
        config.set("transaction.timeout.ms", millis);
        // A transaction that follows another at once is asked to try again, and waits this long.
        config.set("retry.backoff.ms", "2");
        Self(Arc::new(Mutex::new(Producers { config, callbacks, idle: None, resting_until: Instant::now() })))
    }

    /// The transaction runs in a task, so that a caller who gives up leaves none open.
    pub(crate) async fn send(&self, run: Vec<Event>) -> Result<(), KafkaError> {
        let mut state = Arc::clone(&self.0).lock_owned().await;
        if Instant::now() < state.resting_until {
            return Err(KafkaError::Canceled);
        }
        let task = tokio::spawn(async move {
            let sent = state.transact(&run).await;
            if let Err(error) = &sent
                && !may_be_a_batch_mates(error)
            {
                tracing::warn!(%error, "a Kafka transaction failed; sending one message at a time for a while");
                state.resting_until = Instant::now() + REST;
            }
            sent
        });
        task.await.unwrap_or(Err(KafkaError::Canceled))
    }
}

impl Producers {
    async fn transact(&mut self, run: &[Event]) -> Result<(), KafkaError> {
        let client = match self.idle.take() {
            Some(client) => client,
            None => self.connect().await?,
        };
        let producer = client.producer(&self.callbacks)?;
        blocking(&producer, |producer| producer.begin_transaction()).await?;
        let sent = async {
            let deliveries: Result<Vec<_>, _> = run.iter().map(|event| produce(&producer, event)).collect();
            try_join_all(deliveries?).await.map(drop)
        };
        // The client times out no message of a partition that is left without a broker.
        let sent = timeout(TRANSACTION_TIMEOUT, sent).await;
        let sent = sent.unwrap_or(Err(KafkaError::MessageProduction(Code::MessageTimedOut)));
        if let Err(error) = sent {
            // The producer is not used again, because an abort rewinds sequence numbers that the broker may have seen.
            blocking(&producer, |producer| producer.abort_transaction(REQUEST_TIMEOUT)).await?;
            return Err(error);
        }
        blocking(&producer, commit).await?;
        self.idle = Some(client);
        Ok(())
    }

    async fn connect(&self) -> Result<Client, KafkaError> {
        let mut config = self.config.clone();
        let id = format!("{}-{}", config.get("client.id").unwrap_or_default(), Uuid::now_v7());
        config.set("transactional.id", id);
        let client = Client::new(config);
        let producer = client.producer(&self.callbacks)?;
        blocking(&producer, |producer| producer.init_transactions(REQUEST_TIMEOUT)).await.map(|()| client)
    }
}

/// rdkafka flushes before it commits, and pauses for 100 ms if its other thread still holds the last
/// delivery report. On a busy machine it often does, so wait for that in shorter steps.
fn commit(producer: &FutureProducer<Callbacks>) -> Result<(), KafkaError> {
    let _ = (0..100).any(|_| producer.flush(Duration::from_millis(1)).is_ok());
    producer.commit_transaction(REQUEST_TIMEOUT)
}

async fn blocking(
    producer: &Arc<FutureProducer<Callbacks>>,
    call: fn(&FutureProducer<Callbacks>) -> Result<(), KafkaError>,
) -> Result<(), KafkaError> {
    let producer = Arc::clone(producer);
    tokio::task::spawn_blocking(move || call(&producer)).await.unwrap_or(Err(KafkaError::Canceled))
}
