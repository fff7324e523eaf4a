//! Shares the shards among the live relays.
//!
//! A relay writes its claim and then reads everyone's. It owns a shard once it has seen itself as
//! the only claimant. Leases only save duplicate work: order does not rest on them.

use std::time::Duration;

use tokio::time::Instant;

use super::hash_map::HashMap;
use super::role::Role;
use crate::store::{Lease, Shards};

/// How soon a relay notices that another has come or gone.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// A relay renews its lease at least this often, so that others can tell it from a dead one by their own clocks.
const LONGEST_RENEWAL: Duration = Duration::from_millis(3400);
/// An expiry that seems to move by less was only read late.
const JITTER: Duration = Duration::from_secs(1);

pub(super) struct Membership {
    me: String,
    ttl: Duration,
    all: Shards,
    role: String,
    /// The last claim known to be written, and when that write began.
    written: Option<(Shards, Instant)>,
    /// The call under way: when it began, and what it claims.
    calling: Option<(Instant, Option<Shards>)>,
    /// A failed write may have taken effect, so `written` must be written again.
    in_doubt: bool,
    owned: Shards,
    share: Shards,
    claimed_by_others: Shards,
    next_call: Instant,
    others: HashMap<String, SeenLease>,
}

/// Another relay's lease. If the store's clock is set back, that of a dead relay seems to last that much longer.
#[derive(Clone, Copy)]
struct SeenLease {
    shards: Shards,
    /// When the lease ends, by this process's clock.
    expires: Instant,
    unchanged_since: Instant,
    last_seen: Instant,
}

impl Membership {
    pub(super) fn new(me: String, ttl: Duration, shard_count: u8, now: Instant) -> Self {
        Self {
            me,
            ttl,
            all: (0..shard_count).collect(),
            role: String::new(),
            written: None,
            calling: None,
            in_doubt: false,
            owned: Shards::NONE,
            share: Shards::NONE,
            claimed_by_others: Shards::NONE,
            next_call: now,
            others: HashMap::default(),
        }
    }

    pub(super) fn is_live(&self, now: Instant) -> bool {
        self.written.is_some_and(|(_, at)| now < at + self.ttl)
    }

    /// The shards to take new rows from.
    pub(super) fn active(&self, now: Instant) -> Shards {
        if self.is_live(now) { self.owned & self.share } else { Shards::NONE }
    }

    pub(super) fn next_call(&self) -> Option<Instant> {
        self.calling.is_none().then_some(self.next_call)
    }

    /// Begins a call, and returns the claim to write in it. Shards that are `busy` with messages in
    /// flight stay claimed, so that their next owner does not send those again.
    pub(super) fn begin(&mut self, busy: Shards, role: String, now: Instant) -> Option<Lease> {
        self.in_doubt |= role != self.role;
        self.role = role;
        if !self.is_live(now) {
            // Others may have taken over, so look before claiming.
            self.owned = Shards::NONE;
            self.share = Shards::NONE;
        }
        let claim = self.wanted(busy);
        self.owned = self.owned & claim;
        let current = self
            .written
            .is_some_and(|(written, at)| written == claim && now < at + LONGEST_RENEWAL.min(self.ttl / 3));
        let write = (!current || self.in_doubt).then_some(claim);
        self.calling = Some((now, write));
        write
            .map(|shards| Lease { role: self.role.clone(), ..Lease::new(&self.me, shards, self.ttl) })
            .or_else(|| self.end_a_stale_lease())
    }

    /// The claim that ends a lease which nobody renews. It keeps its shards, so that they count as abandoned.
    fn end_a_stale_lease(&mut self) -> Option<Lease> {
        let patience = self.ttl.max(3 * LONGEST_RENEWAL) + JITTER;
        let is_stale = |_: &String, seen: &mut SeenLease| seen.last_seen > seen.unchanged_since + patience;
        let (relay, seen) = self.others.extract_if(is_stale).next()?;
        Some(Lease::new(relay, seen.shards, Duration::from_millis(1)))
    }

    fn note_renewals(&mut self, live: &[Lease], now: Instant) {
        let mut earlier = std::mem::take(&mut self.others);
        for lease in live.iter().filter(|lease| lease.relay != self.me) {
            let Some(expires) = now.checked_add(lease.ttl) else { continue };
            let is_unchanged =
                |seen: &SeenLease| seen.expires.max(expires) - seen.expires.min(expires) < JITTER;
            let seen = match earlier.remove(&lease.relay).filter(is_unchanged) {
                Some(seen) => SeenLease { shards: lease.shards, last_seen: now, ..seen },
                None => SeenLease { shards: lease.shards, expires, unchanged_since: now, last_seen: now },
            };
            self.others.insert(lease.relay.clone(), seen);
        }
    }

    pub(super) fn succeeded(&mut self, live: &[Lease], busy: Shards, now: Instant) {
        let Some((began, write)) = self.calling.take() else { return };
        if !self.is_live(now) {
            self.owned = Shards::NONE;
        }
        if let Some(claim) = write {
            self.written = Some((claim, began));
            self.in_doubt = false;
        }
        self.note_renewals(live, now);
        let others = live.iter().filter(|lease| lease.relay != self.me);
        self.claimed_by_others = others.fold(Shards::NONE, |claimed, lease| claimed | lease.shards);
        self.next_call = now + LOOK_INTERVAL.min(self.ttl / 4);
        match (self.written, share_of(&self.me, live, self.all)) {
            (Some((claim, _)), Some(share)) => {
                self.share = share;
                self.owned = self.owned | (claim - self.claimed_by_others);
                if self.is_live(now) && self.wanted(busy) != claim {
                    self.next_call = now;
                }
            }
            // By the store's clock our lease has expired.
            _ => self.written = None,
        }
    }

    pub(super) fn failed(&mut self, now: Instant) {
        self.calling = None;
        self.in_doubt = true;
        self.next_call = now + LOOK_INTERVAL.min(self.ttl / 4);
    }

    /// The claim that ends this relay's lease.
    pub(super) fn farewell(&self) -> Lease {
        Lease::new(&self.me, Shards::NONE, Duration::ZERO)
    }

    fn wanted(&self, busy: Shards) -> Shards {
        (self.share - self.claimed_by_others) | (self.owned & (self.share | busy))
    }
}

/// An even split that moves few shards. Relays that see the same leases agree on it.
fn share_of(me: &str, live: &[Lease], all: Shards) -> Option<Shards> {
    let (standing_by, working): (Vec<_>, Vec<_>) = live.iter().partition(|lease| Role::of(lease).stands_by);
    if !working.is_empty() && standing_by.iter().any(|lease| lease.relay == me) {
        return Some(Shards::NONE);
    }
    let mut relays = if working.is_empty() { standing_by } else { working };
    relays.sort_by_key(|lease| (std::cmp::Reverse(lease.shards.len()), &lease.relay));
    let my_rank = relays.iter().position(|lease| lease.relay == me)?;
    let quota = |rank| all.len() / relays.len() + usize::from(rank < all.len() % relays.len());

    let mut free = all;
    let mut take = |from: Shards, count| {
        let taken: Shards = (from & free).iter().take(count).collect();
        free = free - taken;
        taken
    };
    let kept: Vec<_> =
        relays.iter().enumerate().map(|(rank, lease)| take(lease.shards, quota(rank))).collect();
    let shares = kept.iter().enumerate().map(|(rank, &kept)| kept | take(all, quota(rank) - kept.len()));
    shares.take(my_rank + 1).last()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_claims_lead_to_an_even_split_of_every_shard() {
        let mut random = fastrand::Rng::with_seed(1);
        for relays in (1..70).cycle().take(300) {
            let lease =
                |n: usize| Lease::new(n.to_string(), Shards::from_bits(random.u64(..)), Duration::ZERO);
            let live: Vec<_> = (0..relays).map(lease).collect();
            let mut covered = Shards::NONE;
            for lease in &live {
                let share = share_of(&lease.relay, &live, Shards::ALL).unwrap();
                assert!((share & covered).is_empty());
                assert!((64 / relays..=64usize.div_ceil(relays)).contains(&share.len()));
                covered = covered | share;
            }
            assert_eq!(covered, Shards::ALL);
        }
    }
}
