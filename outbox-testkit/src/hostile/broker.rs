use std::time::Duration;

use txoutbox_core::Source;

/// One case of [`check_hostile_source`](crate::check_hostile_source).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Case {
    /// Retention passes a stopped consumer, which records a gap. Dropping only what it has read is none.
    Trimmed,
    /// The log is restored from a backup and filled again. Messages with no id take effect once.
    Restored,
    /// The topic is made anew, under a running consumer and under a stopped one.
    MadeAnew,
    /// The topic is made anew after markers have expired. It stops until it is rewound.
    MadeAnewAfterExpiry,
    /// The consumer's database is restored under it, and it reads again what that lost, in order.
    DatabaseRestored,
    /// A running consumer is rewound to a time and to the start.
    Rewound,
    /// A second process adds a topic at `latest`, beside one that does not know of it.
    TopicAddedAtLatest,
    /// Two topics' producers each number from 1, and one uses a number twice.
    SameIds,
    /// An unreadable message is dead, and holds up no other key.
    Unreadable,
    /// A missing topic does not hold up a healthy one, and is read once it exists.
    MissingTopic,
    /// The process that receives loses its database. Another goes on, in order.
    NoDatabase,
    /// Large messages after many small ones come in bounded batches.
    LargeAfterSmall,
}

impl Case {
    pub(super) const ALL: [Self; 12] = [
        Self::Trimmed,
        Self::Restored,
        Self::MadeAnew,
        Self::MadeAnewAfterExpiry,
        Self::DatabaseRestored,
        Self::Rewound,
        Self::TopicAddedAtLatest,
        Self::SameIds,
        Self::Unreadable,
        Self::MissingTopic,
        Self::NoDatabase,
        Self::LargeAfterSmall,
    ];

    /// Whether it is about a broker that keeps its messages. A queue is excused from these.
    pub fn needs_a_log(self) -> bool {
        !matches!(
            self,
            Self::SameIds | Self::Unreadable | Self::MissingTopic | Self::NoDatabase | Self::LargeAfterSmall
        )
    }
}

/// A message as another team's producer sends it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RawMessage {
    /// The header `event-id`, if it is to have one.
    pub id: Option<String>,
    /// The broker's own key or group, or else the header `event-key`.
    pub key: String,
    /// ASCII text.
    pub payload: String,
}

/// A real broker, and what an administrator can do to it. Each method panics if it fails.
///
/// The suite names its own topics, with letters, digits and `_`. Use the broker's own client here, and not a publisher.
#[expect(async_fn_in_trait, reason = "the suite spawns none of them")]
pub trait HostileBroker {
    /// Why the source cannot meet a case. The suite prints that, and runs every other.
    fn excuse(&self, case: Case) -> Option<&'static str>;

    /// What one process needs to read these topics, which may not exist yet.
    async fn sources(&self, topics: &[&str], at_latest: bool) -> Vec<Box<dyn Source>>;

    /// Makes an empty topic that keeps one order for all of its messages.
    async fn create(&self, topic: &str);

    /// Returns once the broker has them all, in this order.
    async fn send(&self, topic: &str, messages: &[RawMessage]);

    /// Sends a message with the key `odd` that the consumer must store dead.
    async fn send_unreadable(&self, topic: &str);

    /// Drops every message, as retention does. The next one gets the next number.
    async fn trim(&self, topic: &str) {
        panic!("implement `trim` for {topic}, or excuse the case");
    }

    /// Deletes the topic, and returns once it has gone.
    async fn delete(&self, topic: &str) {
        panic!("implement `delete` for {topic}, or excuse the case");
    }

    /// Backs the topic up, awaits `meanwhile`, and then puts the backup in the topic's place.
    async fn restore_after(&self, topic: &str, meanwhile: impl Future<Output = ()>) {
        drop(meanwhile);
        panic!("implement `restore_after` for {topic}, or excuse the case");
    }

    /// The size of the large messages.
    fn large_payload(&self) -> usize {
        900 << 10
    }

    /// A time by which the broker can tell two messages apart.
    fn clock_tick(&self) -> Duration {
        Duration::from_millis(5)
    }

    /// The consumer's lease.
    fn lease(&self) -> Duration {
        Duration::from_secs(3)
    }
}
