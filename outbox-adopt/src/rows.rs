//! The expressions that turn an adopted table's rows into ours. No value may make one fail.

use txoutbox_core::Result;

use crate::adoption::Field;
use crate::shape::{Shape, Source};
use txoutbox_sql::database::Database;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::holes;
use txoutbox_sql::operations::{Column, UNREADABLE};
use txoutbox_sql::statement::{Hole, Value};

/// An adopted table, and the outbox that it feeds, which must have adoption's [`statements`](crate::statements()).
#[derive(Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Rows<'a, D> {
    pub database: &'a Database<D>,
    pub shape: &'a Shape,
}

struct Expression<'a> {
    sql: String,
    /// Its [`Column::kind`].
    kind: &'a str,
}

impl Expression<'_> {
    fn text(sql: String) -> Self {
        Self { sql, kind: "text" }
    }
}

fn path_holes(path: &[String]) -> [Hole<'static>; 2] {
    let json_path = path.iter().fold("$".to_owned(), |text, member| format!("{text}.\"{member}\""));
    holes![path = path.to_vec(), json_path]
}

impl<D: Dialect> Rows<'_, D> {
    /// An expression of `adopt.sql` around `value`. Each kind of column is a flag there.
    fn convert(
        &self,
        name: &str,
        Expression { sql: value, kind }: &Expression<'_>,
        more: &[Hole<'_>],
    ) -> Result<String> {
        let kinds = Column::KINDS.map(|flag| (flag, Value::Flag(flag == *kind)));
        self.database.sql(name, &[&holes![value = &**value], &kinds[..], more].concat())
    }

    fn read<'s>(&self, row: &str, source: &'s Source) -> Result<Expression<'s>> {
        let (column, path) = match source {
            Source::Constant(text) => return Ok(Expression::text((D::SYNTAX.text)(text))),
            Source::Column(column, path) => (column, path),
        };
        let whole =
            Expression { sql: format!("{row}.{}", D::SYNTAX.identifier(&column.name)), kind: &column.kind };
        if path.is_empty() { Ok(whole) } else { self.member(&whole, path) }
    }

    fn member(&self, json: &Expression<'_>, path: &[String]) -> Result<Expression<'static>> {
        Ok(Expression::text(self.convert("json_member", json, &path_holes(path))?))
    }

    fn field(&self, row: &str, field: Field, conversion: &str) -> Result<Option<String>> {
        self.shape
            .fields
            .get(&field)
            .map(|source| self.convert(conversion, &self.read(row, source)?, &[]))
            .transpose()
    }

    pub(crate) fn text(&self, row: &str, source: &Source) -> Result<String> {
        self.convert("as_text", &self.read(row, source)?, &[])
    }

    /// Creates what the other expressions call.
    pub fn helpers(&self) -> Result<String> {
        self.database.sql("prepare_adoption", &[])
    }

    /// Whether `row` is still to be sent.
    pub(crate) fn waiting(&self, row: &str) -> Result<String> {
        let Some(source) = self.shape.fields.get(&Field::Waiting) else { return Ok("1 = 1".to_owned()) };
        let value = self.read(row, source)?;
        let waiting = &self.shape.waiting;
        let values = Some(waiting.values.clone()).filter(|values| !values.is_empty());
        self.convert(
            "is_waiting",
            &value,
            &holes![text = self.convert("as_text", &value, &[])?, values, null = waiting.null],
        )
    }

    /// The holes for each of the outbox's columns and for `source_id` and `waiting`. The event id may be NULL.
    pub fn values(&self, row: &str) -> Result<Vec<Hole<'static>>> {
        let shape = self.shape;
        let text = |field| self.field(row, field, "as_text");
        let payload = self.read(row, &shape.fields[&Field::Payload])?;
        let given_id = match text(Field::EventId)? {
            None if !matches!(payload.kind, "binary" | "uuid_bytes" | "large_object") => {
                self.convert("as_text", &self.member(&payload, &["eventId".to_owned()])?, &[])?
            }
            id => id.unwrap_or_else(|| (D::SYNTAX.text)("")),
        };
        let header =
            |name, value| self.convert("one_header", &Expression::text(value), &holes![header = name]);
        let mut headers = match self.field(row, Field::Headers, "as_headers")? {
            None if shape.debezium => Some(header("id", given_id.clone())?),
            None if payload.kind.starts_with("json") => {
                Some(header("content-type", (D::SYNTAX.text)("application/json"))?)
            }
            headers => headers,
        };
        // Either would otherwise be a tombstone.
        let lacking = match &shape.fields[&Field::Payload] {
            Source::Column(column, path) if !path.is_empty() => {
                let whole = Source::Column(column.clone(), Vec::new());
                let condition = self.convert("lacks_member", &self.read(row, &whole)?, &path_holes(path))?;
                Some((condition, Shape::NO_PAYLOAD))
            }
            _ if payload.kind == "large_object" => Some((
                self.convert("lacks_large_object", &payload, &[])?,
                "its large object is missing, or the role that adopted the table may not read it",
            )),
            _ => None,
        };
        if let Some((condition, reason)) = lacking {
            let reason = serde_json::json!(format!("{UNREADABLE}{reason}")).to_string();
            headers = Some(self.database.sql("unless_unreadable", &holes![condition, headers, reason])?);
        }
        let prefix = shape.debezium.then_some(Shape::DEBEZIUM_TOPIC_PREFIX);
        Ok(Vec::from(holes![
            event_id = self.convert("as_uuid", &Expression::text(given_id), &[])?,
            topic = self.database.sql("as_topic", &holes![value = text(Field::Topic)?, prefix])?,
            message_key = text(Field::Key)?,
            order_key = text(Field::OrderKey)?,
            event_type = text(Field::EventType)?,
            headers,
            payload = self.convert("as_bytes", &payload, &[])?,
            deliver_at = self.field(row, Field::DeliverAt, "as_future_time")?,
            source_id = self.field(row, Field::Id, "as_key_bytes")?,
            waiting = self.waiting(row)?,
            source = shape.quoted::<D>(),
        ]))
    }

    /// Copies the waiting rows `a` that meet `condition`, except those that the outbox has already. `values`
    /// are theirs, and `cursor` is a column that rises with each insert. The rows get this `version`.
    pub fn copy(
        &self,
        values: &[Hole<'_>],
        condition: &str,
        cursor: Option<&str>,
        version: i64,
    ) -> Result<String> {
        let name = |field| self.shape.column(field).map(|column| D::SYNTAX.identifier(&column.name));
        let counter =
            cursor.map(str::to_owned).or(self.shape.whole(Field::Id, &["integer"]).and(name(Field::Id)));
        let order = holes![counter, created_at = name(Field::CreatedAt), id = name(Field::Id), condition];
        self.insert_in_order(self.database.sql("waiting_rows", &[values, &order].concat())?, true, version)
    }

    /// Inserts `rows`, which have a `seq`. With `unless_fed`, those that the outbox has are left out.
    pub(crate) fn insert_in_order(&self, rows: String, unless_fed: bool, version: i64) -> Result<String> {
        let new_uuid = self.database.sql("new_uuid", &[])?;
        self.database.sql("insert_in_order", &holes![rows, unless_fed, version, new_uuid])
    }
}
