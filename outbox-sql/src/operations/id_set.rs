//! A set of row ids that stays small for millions of rows.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// The statement `matching` groups ids in the same way.
const IDS_PER_WORD: i64 = 32;

/// For each group of ids, by its first, a word with a bit for each id.
#[derive(Default)]
pub(crate) struct IdSet(BTreeMap<i64, u32>);

fn first_of_word(id: i64) -> i64 {
    id - id.rem_euclid(IDS_PER_WORD)
}

fn bit(id: i64) -> u32 {
    1 << id.rem_euclid(IDS_PER_WORD)
}

impl IdSet {
    pub(super) fn from_words(words: Vec<(i64, u32)>) -> Self {
        Self(words.into_iter().collect())
    }

    pub(crate) fn contains(&self, id: i64) -> bool {
        self.0.get(&first_of_word(id)).is_some_and(|word| word & bit(id) != 0)
    }

    pub(crate) fn remove(&mut self, id: i64) {
        if let Some(word) = self.0.get_mut(&first_of_word(id)) {
            *word &= !bit(id);
        }
    }

    /// Narrows `ids` to about the first and the last of the set that are in it.
    pub(crate) fn span_within(&self, ids: &RangeInclusive<i64>) -> Option<RangeInclusive<i64>> {
        if ids.is_empty() {
            return None;
        }
        let mut firsts = self.0.range(first_of_word(*ids.start())..=*ids.end()).map(|(&first, _)| first);
        let lowest = firsts.next()?;
        let highest = firsts.next_back().unwrap_or(lowest) + (IDS_PER_WORD - 1);
        Some(lowest.max(*ids.start())..=highest.min(*ids.end()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set_on_negative_ids_too() {
        let mut random = fastrand::Rng::with_seed(1);
        let ids: std::collections::BTreeSet<_> = (0..60).map(|_| random.i64(-300..300)).collect();
        let mut set = IdSet::default();
        for &id in &ids {
            *set.0.entry(first_of_word(id)).or_default() |= bit(id);
        }
        for start in -350..350 {
            assert_eq!(set.contains(start), ids.contains(&start));
            let range = start..=start + random.i64(0..100);
            let span = set.span_within(&range);
            assert!(ids.range(range).all(|id| span.as_ref().is_some_and(|span| span.contains(id))));
        }
    }
}
