/// Its order is the same in every run, so that the simulation can replay a seed.
pub(super) type HashMap<K, V> = std::collections::HashMap<K, V, foldhash::fast::FixedState>;
