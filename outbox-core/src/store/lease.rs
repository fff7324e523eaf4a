use std::ops::{BitAnd, BitOr, Sub};
use std::time::Duration;

/// A set of shards, numbered from 0 to 63. All rows of one key are in one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shards(u64);

impl Shards {
    /// The most shards that a store can have.
    pub const MAX: u8 = 64;
    /// No shard.
    pub const NONE: Self = Self(0);
    /// Every shard.
    pub const ALL: Self = Self(u64::MAX);

    /// The set in which bit `n` stands for shard `n`.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// Reverses [`from_bits`](Self::from_bits).
    pub fn bits(self) -> u64 {
        self.0
    }

    /// Whether `shard` is in the set.
    pub fn contains(self, shard: u8) -> bool {
        shard < Self::MAX && self.0 >> shard & 1 == 1
    }

    /// How many shards are in the set.
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether the set is empty.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The shards, lowest first.
    pub fn iter(self) -> impl Iterator<Item = u8> {
        (0..Self::MAX).filter(move |&shard| self.contains(shard))
    }
}

impl FromIterator<u8> for Shards {
    fn from_iter<I: IntoIterator<Item = u8>>(shards: I) -> Self {
        Self(shards.into_iter().fold(0, |bits, shard| bits | 1u64.unbounded_shl(shard.into())))
    }
}

impl BitAnd for Shards {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Shards {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for Shards {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// One relay's claim to shards. It replaces that relay's earlier claim.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lease {
    /// The relay's id, which is new each time that it starts.
    pub relay: String,
    /// The shards that it claims.
    pub shards: Shards,
    /// How long the claim lasts from now. Zero ends it.
    pub ttl: Duration,
    /// Which event types a consumer's process handles. Only a consumer's store needs to keep this text.
    pub role: String,
}

impl Lease {
    /// A claim that lasts for `ttl`.
    pub fn new(relay: impl Into<String>, shards: Shards, ttl: Duration) -> Self {
        Self { relay: relay.into(), shards, ttl, role: String::new() }
    }
}

/// What all relays of an outbox share.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Leases {
    /// The unexpired leases.
    pub live: Vec<Lease>,
    /// The topics that an operator has paused.
    pub paused_topics: Vec<String>,
    /// The shards of leases that expired without being released. Only a consumer's store needs to say.
    pub abandoned: Shards,
}

impl Leases {
    /// These leases, and no paused topic.
    pub fn new(live: Vec<Lease>) -> Self {
        Self { live, ..Self::default() }
    }
}
