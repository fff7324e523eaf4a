//! Rate limits. A message that is over one waits in its table, so it takes no room from the others.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use governor::clock::Clock;
use governor::middleware::NoOpMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::publisher::{Durability, Limits, Topics};
use crate::{Error, ErrorKind, Event, PublishError, Publisher, Result};

/// Parked rows are read this often, so a burst is this long's share.
const BURST: Duration = Duration::from_millis(100);
/// So many messages may wait in memory, for a turn that is near.
const MOST_WAITING: usize = 2;
const LONGEST_PERIOD: Duration = Duration::from_secs(86_400);

#[derive(Clone)]
struct TokioClock;

impl Clock for TokioClock {
    type Instant = Instant;

    fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }
}

/// How many messages may go in a period, in this process. They are evenly spaced, so 60 a minute is one each second. Clones
/// share the limit.
///
/// Give it to a [handler](crate::Consumer::rate_limit), or put it [in front of](Self::in_front_of) a route's publisher.
/// Waiting for it counts no attempt, and holds back only the message's key.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use std::time::Duration;
/// use txoutbox::{RateLimit, Router, memory::MemoryPublisher};
///
/// # let mailer = MemoryPublisher::new();
/// let limit = RateLimit::new(10, Duration::from_secs(1))?;
/// let router = Router::new().route(["emails"], limit.in_front_of(mailer));
/// # Ok::<(), txoutbox::Error>(())
/// ```
#[derive(Clone)]
pub struct RateLimit(Arc<Shared>);

struct Shared {
    limiter: RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Instant>>,
    interval: Duration,
    waiting: Semaphore,
    /// When the last message that was sent away comes back. Each is given a later time, so they do not come at once.
    last_return: Mutex<Instant>,
}

impl RateLimit {
    /// Spreads `messages` over each `period`. It fails for no messages, and for a period of zero or of over a day.
    pub fn new(messages: u32, period: Duration) -> Result<Self> {
        let interval = period.checked_div(messages).unwrap_or_default();
        let Some(quota) = Quota::with_period(interval).filter(|_| period <= LONGEST_PERIOD) else {
            let message = "a rate limit needs at least 1 message, and a period above zero and of up to a day";
            return Err(Error::new(ErrorKind::Config, message));
        };
        let burst = NonZeroU32::new(BURST.div_duration_f64(interval) as u32).unwrap_or(NonZeroU32::MIN);
        Ok(Self(Arc::new(Shared {
            limiter: RateLimiter::direct_with_clock(quota.allow_burst(burst), TokioClock),
            interval,
            waiting: Semaphore::new(MOST_WAITING),
            last_return: Mutex::new(TokioClock.now()),
        })))
    }

    /// A publisher that keeps to this limit. It sends each message by itself.
    pub fn in_front_of<P: Publisher>(&self, publisher: P) -> impl Publisher + use<P> {
        Limited { publisher, limit: self.clone() }
    }

    /// Takes a turn, or fails with the time to come back at.
    pub(crate) async fn admit(&self) -> Result<(), PublishError> {
        let Shared { limiter, interval, waiting, last_return } = &*self.0;
        let deadline = TokioClock.now() + 2 * BURST;
        while let Err(refusal) = limiter.check() {
            let now = TokioClock.now();
            let wait = refusal.wait_time_from(now);
            if now + wait <= deadline
                && let Ok(_place) = waiting.try_acquire()
            {
                sleep(wait).await;
                continue;
            }
            let mut last_return = last_return.lock();
            *last_return = (*last_return + *interval).clamp(now + wait, now + wait + LONGEST_PERIOD);
            return Err(PublishError::deferred("it waits for the rate limit", *last_return - now));
        }
        Ok(())
    }
}

impl fmt::Debug for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").field("interval", &self.0.interval).finish_non_exhaustive()
    }
}

struct Limited<P> {
    publisher: P,
    limit: RateLimit,
}

#[async_trait]
impl<P: Publisher> Publisher for Limited<P> {
    async fn publish(&self, event: &Event) -> Result<(), PublishError> {
        self.limit.admit().await?;
        self.publisher.publish(event).await
    }

    fn limits(&self, topic: &str) -> Limits {
        self.publisher.limits(topic).with_run(1)
    }

    fn endpoints(&self, topics: Topics<'_>) -> Vec<String> {
        self.publisher.endpoints(topics)
    }

    async fn ping(&self) -> Option<Result<(), PublishError>> {
        self.publisher.ping().await
    }

    async fn durability(&self, topic: &str) -> Option<Result<Durability, PublishError>> {
        self.publisher.durability(topic).await
    }
}
