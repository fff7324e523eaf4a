//! What an adoption would do, said before it is done.

use std::fmt;

use txoutbox_core::Result;

use super::adoption::{Adoption, Field, invalid};
use super::names;
use super::rows::Rows;
use super::shape::Shape;
use crate::database::Database;
use crate::dialect::Dialect;
use crate::holes;
use crate::operations::Column;
use crate::record::Record;

/// How a table is understood, and what becomes of the rows that it has. `Display` says it in words.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdoptionPlan {
    /// How its columns are read.
    pub shape: Shape,
    /// How many of its rows will be sent.
    pub to_send: u64,
    /// How many are taken as sent, or as fed already.
    pub taken_as_sent: u64,
}

impl AdoptionPlan {
    /// It refuses to guess about a column that may say whether or when a row is sent. If the table is
    /// `fed` already, that was decided before, and nothing is copied.
    #[doc(hidden)]
    pub async fn make<D: Dialect>(
        database: &Database<D>,
        shape: Shape,
        adoption: &Adoption,
        fed: bool,
    ) -> Result<Self> {
        database.refusals(shape.schema.as_deref(), Some(&shape.name)).await?;
        let holes =
            holes![source = shape.quoted::<D>(), waiting = Rows { database, shape: &shape }.waiting("a")?];
        let decode = |record: &mut Record| Ok((record.get("total")?, record.get("waiting")?));
        let counted: Vec<(u64, u64)> = database.select("count_adopted", &holes, decode).await?;
        let (total, waiting) = counted.into_iter().fold((0, 0), |sum, more| (sum.0 + more.0, sum.1 + more.1));
        let to_send = if fed || adoption.skips_existing() { 0 } else { waiting };

        let doubt = |field, suggests: fn(&Column) -> bool| {
            let open = !fed && !shape.fields.contains_key(&field) && !shape.absent.contains(&field);
            shape.unused.iter().find(|column| open && suggests(column)).map(|column| &column.name)
        };
        if let Some(name) = doubt(Field::Waiting, names::may_mark_sent).filter(|_| to_send > 0) {
            return Err(invalid(format!(
                "the column {name} may mark rows as sent, and without it all {total} would be sent. Give --map \
                 published_at={name} if it is NULL or false in waiting rows, --map waiting={name}=VALUE for another \
                 value, --map waiting= if all rows are waiting, or --skip-existing if none is"
            )));
        } else if let Some(name) = doubt(Field::DeliverAt, names::may_delay) {
            return Err(invalid(format!(
                "the column {name} may say when a row is to be sent. Give --map deliver_at={name} to heed it, or \
                 --map deliver_at= to send every row at once"
            )));
        }
        Ok(Self { shape, to_send, taken_as_sent: total - to_send })
    }
}

impl fmt::Display for AdoptionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, to_send, taken_as_sent } = self;
        write!(
            f,
            "{} is read as {shape}. Rows to send: {to_send}. Taken as sent: {taken_as_sent}. ",
            shape.name
        )?;
        match shape.fields.get(&Field::Waiting) {
            Some(source) => {
                write!(f, "A new row is sent only if {source} says that it is waiting when it is inserted.")
            }
            None => f.write_str("Every new row is sent."),
        }
    }
}
