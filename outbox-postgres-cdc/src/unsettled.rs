//! The messages that are taken from the log and not yet settled.
//!
//! They come in order and nearly leave in order, so a queue with holes serves them at far less cost than a tree.

use std::collections::VecDeque;

/// Values by ids that only rise.
pub(crate) struct Unsettled<T> {
    ids: VecDeque<u128>,
    /// In the same places. The first is never a hole.
    values: VecDeque<Option<T>>,
    len: usize,
}

impl<T> Default for Unsettled<T> {
    fn default() -> Self {
        Self { ids: VecDeque::new(), values: VecDeque::new(), len: 0 }
    }
}

impl<T> Unsettled<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn first(&self) -> Option<&T> {
        self.values.front()?.as_ref()
    }

    /// `id` is above all before it.
    pub(crate) fn push(&mut self, id: u128, value: T) {
        self.ids.push_back(id);
        self.values.push_back(Some(value));
        self.len += 1;
    }

    pub(crate) fn get(&self, id: u128) -> Option<&T> {
        self.values[self.ids.binary_search(&id).ok()?].as_ref()
    }

    pub(crate) fn get_mut(&mut self, id: u128) -> Option<&mut T> {
        self.values[self.ids.binary_search(&id).ok()?].as_mut()
    }

    pub(crate) fn remove(&mut self, id: u128) -> Option<T> {
        let value = self.values[self.ids.binary_search(&id).ok()?].take()?;
        self.len -= 1;
        while self.values.pop_front_if(|first| first.is_none()).is_some() {
            self.ids.pop_front();
        }
        // A message that hangs at the front would keep every hole behind it.
        if self.values.len() > 4 * self.len {
            let mut values = self.values.iter();
            self.ids.retain(|_| values.next().is_some_and(Option::is_some));
            self.values.retain(Option::is_some);
        }
        Some(value)
    }

    /// Those from the id `from` on that are `wanted`.
    pub(crate) fn from(&self, from: u128, wanted: impl Fn(u128) -> bool) -> impl Iterator<Item = (u128, &T)> {
        let first = self.ids.partition_point(|&id| id < from);
        let all = self.ids.range(first..).zip(self.values.range(first..));
        all.filter(move |&(&id, _)| wanted(id)).filter_map(|(&id, value)| Some((id, value.as_ref()?)))
    }

    /// Those with these ids, which are sorted, and all of which it has. One walk costs less than a search for each.
    pub(crate) fn among<'a>(&'a mut self, ids: &'a [u128]) -> impl Iterator<Item = (u128, &'a mut T)> {
        let first = self.ids.partition_point(|id| ids.first().is_none_or(|first| id < first));
        let mut wanted = ids.iter().peekable();
        let all = self.ids.range(first..).zip(self.values.range_mut(first..));
        all.filter_map(move |(id, value)| Some((*wanted.next_if_eq(&id)?, value.as_mut()?))).take(ids.len())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_holds_what_a_map_would_and_few_holes() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut unsettled = Unsettled::default();
        let mut map = BTreeMap::new();
        for id in 1..5000_u128 {
            unsettled.push(id, id);
            map.insert(id, id);
            // The first stays for long, as one that hangs does.
            for _ in 0..3 {
                let settled =
                    if id % 1000 == 0 { id - 999 } else { random.u128(id.saturating_sub(5).max(2)..=id + 1) };
                assert_eq!(unsettled.remove(settled), map.remove(&settled));
            }
            assert_eq!((unsettled.len(), unsettled.first()), (map.len(), map.values().next()));
            assert!(unsettled.values.len() <= 4 * map.len() + 1);
            let from = random.u128(..=id);
            assert_eq!(unsettled.get(from), map.get(&from));
            let odd = Vec::from_iter(map.range(from..).map(|(&id, _)| id).filter(|id| id % 2 == 1));
            assert!(unsettled.from(from, |id| id % 2 == 1).map(|(_, value)| value).eq(&odd));
            assert!(unsettled.among(&odd).map(|(_, value)| &*value).eq(&odd));
        }
    }
}
