//! The sustained load on obix: its writers, and keyed subscribers in the same process, where its cache serves them.

use anyhow::{Result, anyhow};
use es_entity::AtomicOperation;
use obix::out::{InsertOrder, Outbox, PersistentOutboxEvent};
use obix::{EventDelivery, FlushOp, Handled, KeyedEventCtx, KeyedSubscriber, KeyedSubscriberConfig, MailboxConfig, SubscriptionDef, WakeKey};
use sqlx::PgPool;

#[path = "../../src/sustained/shop.rs"]
mod shop;

/// Each reads the whole stream, so one for every key would be far slower. A failure then stalls an eighth of the keys.
const SUBSCRIBERS: u64 = 8;

type Failure = Box<dyn std::error::Error + Send + Sync>;

fn share_of(payload: &str) -> Option<u64> {
    Some(payload.split(' ').next()?.parse::<u64>().ok()? % SUBSCRIBERS)
}

struct Shares;
struct Share(u64);

impl SubscriptionDef<String> for Shares {
    type Key = u64;
    type InstanceConfig = ();
    type Subscriber = Share;

    fn wake_keys(&self, event: &PersistentOutboxEvent<String>) -> impl IntoIterator<Item = WakeKey> {
        event.payload.as_deref().and_then(share_of).map(|share| share.to_string().into())
    }

    fn instantiate(&self, key: u64, (): ()) -> Share {
        Share(key)
    }
}

impl KeyedSubscriber<String> for Share {
    type Batch = Vec<String>;

    async fn handle<'a>(&self, context: KeyedEventCtx<'a, Vec<String>>, event: &EventDelivery<String>) -> Result<Handled<'a>, Failure> {
        Ok(match event.payload.as_ref().filter(|payload| share_of(payload) == Some(self.0)) {
            Some(payload) => context.collect(payload.clone()),
            None => context.skip(),
        })
    }

    async fn flush(&self, operation: &mut FlushOp<'_, InsertOrder>, payloads: Vec<String>) -> Result<(), Failure> {
        Ok(shop::apply(operation.connection(), payloads).await?)
    }
}

pub async fn sustain(pool: PgPool) -> Result<()> {
    let config = MailboxConfig::builder().event_buffer_size(10_000).event_cache_size(20_000).backfill_page_size(5000).build();
    let outbox = Outbox::<String>::init(&pool, config).await?;
    let mut jobs = job::Jobs::init(job::JobSvcConfig::builder().pool(pool.clone()).build().map_err(|error| anyhow!("{error}"))?).await?;
    let config = KeyedSubscriberConfig::new(job::JobType::new("shipping"));
    let subscriptions = outbox.register_keyed_subscriber(&mut jobs, config, Shares).await?;
    let mut operation = outbox.begin_op().await?;
    for share in 0..SUBSCRIBERS {
        subscriptions.subscribe_in_op(&mut operation, share, (), WakeKey::from(share.to_string())).await?;
    }
    operation.commit().await?;
    jobs.start_poll().await?;
    let commit = move |key| {
        let outbox = outbox.clone();
        async move {
            let mut operation = outbox.begin_op().await?;
            let payload = shop::sell(operation.connection(), key).await?;
            outbox.publish_persisted_in_op(&mut operation, payload).await?;
            Ok(operation.commit().await?)
        }
    };
    shop::write(&pool, commit).await
}
