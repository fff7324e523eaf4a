//! What an adoption would do, said before it is done.

use std::fmt;

use txoutbox_core::Result;

use crate::adoption::{Adoption, Field, invalid};
use crate::names;
use crate::rows::Rows;
use crate::shape::{Shape, Source};
use txoutbox_sql::database::Database;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::holes;
use txoutbox_sql::operations::Column;
use txoutbox_sql::record::Record;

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
    /// The JSON paths that no row has.
    unmatched: Vec<String>,
}

impl AdoptionPlan {
    /// It refuses to guess about a column that may say whether or when a row is sent. If the table is
    /// `fed` already, that was decided before, and nothing is copied.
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
        let total: u64 = counted.iter().map(|(total, _)| total).sum();
        let waiting: u64 = counted.iter().map(|(_, waiting)| waiting).sum();
        let to_send = if fed || adoption.skips_existing() { 0 } else { waiting };

        if !fed {
            ask_about_columns(&shape, adoption, total, to_send)?;
            ask_about_placeholders(database, &shape, adoption).await?;
        }
        let rows = Rows { database, shape: &shape };
        let mut unmatched = Vec::new();
        for source in shape.fields.values() {
            let Source::Column(column, path) = source else { continue };
            let Some(member) = path.last() else { continue };
            let whole = rows.text("a", &Source::Column(column.clone(), Vec::new()))?;
            let holes = holes![
                source = shape.quoted::<D>(),
                text = rows.text("a", source)?,
                whole,
                member = &**member
            ];
            if total > 0 && !database.exists("any_with_value", &holes).await? {
                unmatched.push(source.to_string());
            }
        }
        Ok(Self { shape, to_send, taken_as_sent: total - to_send, unmatched })
    }
}

fn ask_about_columns(shape: &Shape, adoption: &Adoption, total: u64, to_send: u64) -> Result<()> {
    let is_open = |field| !shape.fields.contains_key(&field) && !shape.absent.contains(&field);
    let those = |suggests: fn(&Column) -> bool| {
        shape.unused.iter().filter(move |column| suggests(column)).map(|column| &*column.name)
    };
    let mut markers: Vec<_> = those(names::may_be_a_status).collect();
    if is_open(Field::Waiting) {
        markers.extend(those(|column| names::may_mark_sent(column) && !names::may_be_a_status(column)));
    }
    let was_told = adoption.map.iter().any(|(field, _)| matches!(field, Field::Waiting | Field::PublishedAt));
    if let Some(name) = markers.first().filter(|_| to_send > 0 && !was_told) {
        let marker = shape.column(Field::Waiting).map_or(*name, |column| &column.name);
        return Err(invalid(format!(
            "{} may say which rows are to be sent, and otherwise {to_send} of {total} would be. Give --map \
             waiting={name}=VALUE with the value in waiting rows, --map published_at={marker} if that is NULL or false in \
             just those, --map waiting= if all rows are waiting, or --skip-existing if none is",
            markers.join(" or ")
        )));
    }
    for (field, suggests, role) in [
        (Field::DeliverAt, names::may_delay as fn(&Column) -> bool, "say when a row is to be sent"),
        (Field::Key, names::may_be_the_key, "be the key that orders a row"),
        (Field::Headers, names::may_be_headers, "hold a row's headers"),
    ] {
        if let Some(name) = those(suggests).find(|_| is_open(field)) {
            return Err(invalid(format!(
                "the column {name} may {role}. Give --map {field}={name} to heed it, or --map {field}= to do without"
            )));
        }
    }
    Ok(())
}

/// Go and .NET write the year 1 for a time that is not set, which would count as sent.
async fn ask_about_placeholders<D: Dialect>(
    database: &Database<D>,
    shape: &Shape,
    adoption: &Adoption,
) -> Result<()> {
    let Some(source) =
        shape.fields.get(&Field::Waiting).filter(|_| shape.waiting.implied && !adoption.skips_existing())
    else {
        return Ok(());
    };
    let holes = holes![source = shape.quoted::<D>(), text = Rows { database, shape }.text("a", source)?];
    match database.column::<String>("placeholder_time", &holes).await?.pop() {
        Some(time) => Err(invalid(format!(
            "{source} is {time} in some rows, which may mean that they are unsent. Give --map \
             \"waiting={source}=NULL|{time}\" if so, and otherwise --map waiting={source}=NULL"
        ))),
        None => Ok(()),
    }
}

impl fmt::Display for AdoptionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, to_send, taken_as_sent, unmatched } = self;
        write!(
            f,
            "{} is read as {shape}. Rows to send: {to_send}. Taken as sent: {taken_as_sent}. ",
            shape.name
        )?;
        if !shape.unused.is_empty() {
            let names: Vec<_> = shape.unused.iter().map(|column| &*column.name).collect();
            write!(f, "Columns that are left out: {}. ", names.join(", "))?;
        }
        unmatched.iter().try_for_each(|path| write!(f, "NO ROW HAS {path}; check its spelling. "))?;
        match shape.fields.get(&Field::Waiting) {
            Some(source) => {
                write!(f, "A new row is sent only if {source} says that it is waiting when it is inserted.")
            }
            None => f.write_str("Every new row is sent."),
        }
    }
}
