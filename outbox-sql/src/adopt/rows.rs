//! The SQL that turns an adopted table's rows into ours.

use super::{AdoptDialect, COLUMNS, Field, Shape, SourceColumn};
use crate::dialect::{Database, identifier, join};

/// A script that copies all waiting rows at once, for a reader of the log. `fallback_id` gets the bytes
/// of row `a`'s primary key and payload, and makes the event id of a row that has none.
pub fn copy_waiting_rows<D: AdoptDialect>(
    database: &Database<D>,
    shape: &Shape,
    fallback_id: impl Fn(&str, &str) -> String,
) -> String {
    let rows = Rows { database, shape, cursor: None, version: 1 };
    let mut values = rows.values("a");
    values[0] = format!("coalesce({}, {})", values[0], fallback_id(&rows.source_id("a"), &values[6]));
    D::helpers(&database.table) + &rows.copy_values(values, "1 = 1")
}

pub(super) struct Rows<'a, D> {
    pub database: &'a Database<D>,
    pub shape: &'a Shape,
    /// [`AdoptDialect::row_cursor`], if the table has it.
    pub cursor: Option<String>,
    /// Of the rows that it inserts. The log's reader passes over all but 0.
    pub version: u8,
}

impl<D: AdoptDialect> Rows<'_, D> {
    /// Copies the waiting rows `a` that meet `condition`, except those that the outbox has already.
    pub(super) fn copy(&self, condition: &str) -> String {
        self.copy_values(self.values("a"), condition)
    }

    /// Whether row `a` is still to be sent.
    pub(super) fn waiting(&self) -> String {
        self.column(Field::PublishedAt).map_or("1 = 1".to_owned(), |column| format!("{column} IS NULL"))
    }

    fn copy_values(&self, values: [String; 7], condition: &str) -> String {
        let waiting = self.waiting();
        let values =
            values.into_iter().zip(COLUMNS.split(", ")).map(|(value, name)| format!("{value} AS {name}"));
        let rows = format!(
            "SELECT row_number() OVER (ORDER BY {}) AS seq, {} FROM {} a WHERE {waiting} AND {condition}",
            self.insertion_order(),
            join(values),
            self.shape.quoted::<D>()
        );
        let fed = format!(
            "SELECT 1 FROM {} f WHERE f.event_id = r.event_id AND f.topic = r.topic
             AND (f.payload = r.payload OR f.payload IS NULL AND r.payload IS NULL)",
            self.database.name("")
        );
        self.insert_in_order(&rows, &format!("NOT EXISTS ({fed})"))
    }

    fn column(&self, field: Field) -> Option<String> {
        self.shape.columns.get(&field).map(|column| format!("a.{}", identifier::<D>(&column.name)))
    }

    /// The best that the table can tell.
    fn insertion_order(&self) -> String {
        let id = self.column(Field::Id);
        match &self.cursor {
            Some(cursor) => format!("a.{cursor}"),
            None if self.shape.integer_id().is_some() => join(id),
            None => {
                let physical = D::PHYSICAL_ORDER.map(str::to_owned);
                join([self.column(Field::CreatedAt), physical, id].into_iter().flatten())
            }
        }
    }

    /// Inserts those of `rows`, which have `seq` and [`COLUMNS`], that meet `condition` as `r`.
    pub(super) fn insert_in_order(&self, rows: &str, condition: &str) -> String {
        let outbox = self.database.name("");
        format!(
            "INSERT INTO {outbox} ({COLUMNS}, version)
SELECT CASE WHEN r.event_id IS NULL OR r.occurrence > 1 OR EXISTS (SELECT 1 FROM {outbox} e WHERE e.event_id = r.event_id)
       THEN {} ELSE r.event_id END, r.topic, r.message_key, r.order_key, r.event_type, r.headers, r.payload, {}
FROM (SELECT q.*, row_number() OVER (PARTITION BY q.event_id ORDER BY q.seq) AS occurrence FROM ({rows}) q) r
WHERE {condition} ORDER BY r.seq;\n",
            D::NEW_UUID,
            self.version
        )
    }

    /// The value of each of [`COLUMNS`] for `row`. The event id may be NULL.
    pub(super) fn values(&self, row: &str) -> [String; 7] {
        let table = &self.database.table;
        let read = |field, convert: &dyn Fn(&str, &SourceColumn) -> String| {
            let column = self.shape.columns.get(&field)?;
            Some(convert(&format!("{row}.{}", identifier::<D>(&column.name)), column))
        };
        let text = |field| read(field, &D::to_text);
        let null = || D::cast("NULL".to_owned(), "topic");
        let raw_id = text(Field::EventId)
            .or_else(|| read(Field::Payload, &|value, column| D::embedded_event_id(table, value, column)))
            .unwrap_or_else(null);
        let mut topic = text(Field::Topic).unwrap_or_else(null);
        let mut headers = read(Field::Headers, &|value, column| D::to_headers(table, value, column));
        if self.shape.debezium {
            topic = D::concat(&format!("'{}'", Shape::DEBEZIUM_TOPIC_PREFIX), &topic);
            headers.get_or_insert_with(|| D::json_object("id", &format!("coalesce({raw_id}, '')")));
        } else if self.shape.columns[&Field::Payload].kind.contains("json") {
            headers.get_or_insert_with(|| D::json_object("content-type", "'application/json'"));
        }
        [
            D::to_uuid(&raw_id),
            format!("coalesce({topic}, '')"),
            text(Field::Key).unwrap_or_else(null),
            text(Field::OrderKey).unwrap_or_else(null),
            text(Field::EventType).unwrap_or_else(null),
            headers.unwrap_or_else(|| D::cast("NULL".to_owned(), "headers")),
            read(Field::Payload, &D::to_bytes).unwrap_or_else(null),
        ]
    }

    pub(super) fn source_id(&self, row: &str) -> String {
        let column = &self.shape.columns[&Field::Id];
        D::to_bytes(&format!("{row}.{}", identifier::<D>(&column.name)), column)
    }
}
