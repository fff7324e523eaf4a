//! Whether outboxes have work, many in one statement.

use txoutbox_core::Result;
use txoutbox_core::store::Prospect;

use crate::database::Database;
use crate::holes;
use crate::record::Record;
use crate::table::Table;

pub(crate) struct TableState {
    pub prospect: Prospect,
    /// What gives its rows their ids, where that can be read.
    pub sequence: Option<i64>,
}

impl<D: 'static> Database<D> {
    /// The state of each table, in their order.
    pub(crate) async fn look(&self, tables: &[&Table]) -> Result<Vec<TableState>> {
        let of = |table: &Table, name, holes: &[_]| self.outbox_statements.fill(name, table, holes);
        let looks = tables.iter().enumerate().map(|(place, table)| of(table, "lowest_state", &holes![place]));
        let decode = |record: &mut Record| {
            Ok((record.get("place")?, record.get("state")?, record.get("id_sequence")?))
        };
        let mut states: Vec<(usize, Option<u8>, _)> = self.together(looks, decode).await?;
        states.sort_unstable();

        let parked = tables.iter().zip(&states).filter(|(_, (_, state, _))| *state == Some(1));
        let looks = parked.map(|(table, &(place, ..))| {
            self.outbox_statements.fill(
                "any_due",
                table,
                &holes![place, due_topics = of(table, "due_topics", &[])?],
            )
        });
        let due: Vec<usize> = self.together(looks, Record::first).await?;
        let prospect = |place, state| match state {
            None => Prospect::Empty,
            Some(1..) if !due.contains(&place) => Prospect::Later,
            Some(_) => Prospect::Work,
        };
        Ok(states
            .iter()
            .map(|&(place, state, sequence)| TableState { prospect: prospect(place, state), sequence })
            .collect())
    }

    async fn together<T>(
        &self,
        selects: impl Iterator<Item = Result<String>>,
        decode: impl FnMut(&mut Record) -> Result<T>,
    ) -> Result<Vec<T>> {
        let selects = selects.collect::<Result<Vec<_>>>()?;
        if selects.is_empty() {
            Ok(Vec::new())
        } else {
            self.select("together", &holes![selects], decode).await
        }
    }

    pub(crate) async fn sequence_values(&self, sequences: &[i64]) -> Result<Vec<(i64, i64)>> {
        let decode = |record: &mut Record| Ok((record.get("id_sequence")?, record.get("last_value")?));
        self.select("sequence_values", &holes![sequences = sequences.to_vec()], decode).await
    }

    pub(crate) async fn sequences_in_use(&self, sequences: &[i64]) -> Result<Vec<i64>> {
        if sequences.is_empty() {
            return Ok(Vec::new());
        }
        self.column("sequences_in_use", &holes![sequences = sequences.to_vec()]).await
    }
}
