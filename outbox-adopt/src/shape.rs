//! Which column of an adopted table means what.

use std::collections::BTreeMap;
use std::fmt;

use txoutbox_core::Result;

use crate::adoption::{Adoption, FIELDS, Field, invalid};
use crate::names;
use txoutbox_sql::database::Database;
use txoutbox_sql::dialect::Dialect;
use txoutbox_sql::operations::Column;

/// Where a field comes from.
#[derive(Clone, Debug)]
pub enum Source {
    /// The same text for every row.
    Constant(String),
    /// A column, or with a path a member of its JSON.
    Column(Column, Vec<String>),
}

/// Which rows are still to be sent: those whose `Field::Waiting` is NULL if `null`, or one of `values`.
#[derive(Clone, Debug, Default)]
pub struct Waiting {
    /// The values, as text in lower case.
    pub values: Vec<String>,
    /// Whether NULL means that a row waits.
    pub null: bool,
    /// Whether the user named no values, so that any other value means sent.
    pub implied: bool,
}

/// An adopted table, and how its columns are read. `Display` shows the mapping.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Shape {
    /// Its schema, if one was given.
    pub schema: Option<String>,
    /// Its name, unquoted.
    pub name: String,
    /// The source of each field that has one. That of `PublishedAt` is under `Waiting`.
    pub fields: BTreeMap<Field, Source>,
    /// Which rows are still to be sent.
    pub waiting: Waiting,
    /// Whether topics and the `id` header are as Debezium's outbox router makes them.
    pub debezium: bool,
    /// The fields that the user has said are absent.
    pub absent: Vec<Field>,
    pub(crate) unused: Vec<Column>,
}

impl Shape {
    /// What Debezium's outbox router puts before the aggregate type.
    pub const DEBEZIUM_TOPIC_PREFIX: &str = "outbox.event.";

    /// Why a row is dead whose payload is a member that its JSON lacks.
    pub const NO_PAYLOAD: &str = "the old row's JSON lacks the member that is mapped to the payload";

    /// The column that a field is read from, whole or in part.
    pub fn column(&self, field: Field) -> Option<&Column> {
        if let Source::Column(column, _) = self.fields.get(&field)? { Some(column) } else { None }
    }

    /// The column that is a field, if it is of one of these kinds.
    pub fn whole(&self, field: Field, kinds: &[&str]) -> Option<&Column> {
        match self.fields.get(&field)? {
            Source::Column(column, path) if path.is_empty() && column.is(kinds) => Some(column),
            _ => None,
        }
    }

    /// The table's quoted name.
    pub fn quoted<D: Dialect>(&self) -> String {
        D::SYNTAX.qualified(self.schema.as_deref(), &self.name)
    }

    /// The table with no mapping, if there is one. The name is tried as typed, then in lower case.
    pub(crate) async fn find<D: Dialect>(database: &Database<D>, typed: &str) -> Result<Option<Self>> {
        for text in [typed.to_owned(), typed.to_lowercase()] {
            let text = text.replace(D::SYNTAX.quote, "");
            let (schema, name) =
                text.split_once('.').map_or((None, &*text), |(schema, name)| (Some(schema), name));
            let unused = database.columns(schema, name).await?;
            if !unused.is_empty() {
                return Ok(Some(Self {
                    schema: schema.map(str::to_owned),
                    name: name.to_owned(),
                    unused,
                    ..Self::default()
                }));
            }
        }
        Ok(None)
    }

    /// Reads the table's columns, and decides what each means.
    pub async fn discover<D: Dialect>(database: &Database<D>, adoption: &Adoption) -> Result<Self> {
        let mut shape =
            Self::find(database, &adoption.table).await?.ok_or_else(|| no_table(&adoption.table))?;
        if shape.named("due_topic").is_some() {
            return Err(invalid(format!(
                "{} is already one of our outboxes; name the old table",
                shape.name
            )));
        }
        for (field, _, usual) in FIELDS {
            let column = usual.iter().find_map(|name| shape.named(name));
            shape.fields.extend(column.map(|column| (field, Source::Column(column, Vec::new()))));
        }
        let mut markers: Vec<_> =
            shape.unused.iter().filter(|column| names::marks_sent(column)).cloned().collect();
        if markers.len() > 1 {
            markers.retain(|column| column.name.eq_ignore_ascii_case("published_at"));
        }
        if let Some(marker) = markers.pop() {
            shape.mark_sent_by(Source::Column(marker, Vec::new()))?;
        }
        for (field, text) in &adoption.map {
            shape.map(*field, text.trim())?;
        }
        if let Some(field) =
            [Field::Topic, Field::Payload, Field::Id].iter().find(|field| !shape.fields.contains_key(field))
        {
            return Err(invalid(format!(
                "cannot tell which of {} is the {field}; add --map {field}=COLUMN, or call `Adoption::map`",
                shape.listed()
            )));
        }
        shape.debezium = adoption.debezium
            || shape
                .column(Field::Topic)
                .is_some_and(|column| column.name.eq_ignore_ascii_case("aggregatetype"));
        if (shape.whole(Field::Id, &["integer"]).is_none() || shape.debezium)
            && !shape.absent.contains(&Field::EventId)
        {
            let id = shape.fields[&Field::Id].clone();
            shape.fields.entry(Field::EventId).or_insert(id);
        }
        shape.fields.iter().try_for_each(|(field, source)| check_readable(*field, source))?;
        let used: Vec<_> =
            FIELDS.iter().filter_map(|(field, ..)| Some(shape.column(*field)?.name.clone())).collect();
        shape.unused.retain(|column| !used.contains(&column.name));
        Ok(shape)
    }

    fn named(&self, name: &str) -> Option<Column> {
        let exact = self.unused.iter().find(|column| column.name == name);
        exact.or_else(|| self.unused.iter().find(|column| column.name.eq_ignore_ascii_case(name))).cloned()
    }

    fn listed(&self) -> String {
        self.unused.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
    }

    fn map(&mut self, field: Field, text: &str) -> Result<()> {
        let stored_as = if field == Field::PublishedAt { Field::Waiting } else { field };
        if text.is_empty() {
            self.fields.remove(&stored_as);
            self.absent.push(stored_as);
        } else if field == Field::PublishedAt {
            self.mark_sent_by(self.source(text)?)?;
        } else if field == Field::Waiting {
            let (column, values) = text.split_once('=').unwrap_or((text, "true"));
            self.waiting = Waiting::default();
            for value in values.split('|').map(|value| value.trim().to_lowercase()) {
                match value.as_str() {
                    "null" => self.waiting.null = true,
                    // Each database writes a boolean in its own way.
                    "true" => self.waiting.values.extend(["true", "t", "1"].map(str::to_owned)),
                    "false" => self.waiting.values.extend(["false", "f", "0"].map(str::to_owned)),
                    _ => self.waiting.values.push(unquoted(&value).unwrap_or(&value).to_owned()),
                }
            }
            let source = self.source(column.trim())?;
            if !text.contains('=')
                && matches!(&source, Source::Column(column, _) if !column.is(&["boolean", "integer"]))
            {
                return Err(invalid(format!(
                    "{column} is no boolean; give its value in waiting rows, as --map waiting={column}=VALUE"
                )));
            }
            self.fields.insert(field, source);
        } else {
            self.fields.insert(field, self.source(text)?);
        }
        Ok(())
    }

    fn mark_sent_by(&mut self, source: Source) -> Result<()> {
        self.waiting =
            Waiting { values: ["false", "f", "0"].map(str::to_owned).into(), null: true, implied: true };
        match &source {
            Source::Column(column, _) if column.is(&["boolean", "integer"]) => {}
            Source::Column(Column { name, filled: true, .. }, _) => {
                return Err(invalid(format!(
                    "{name} always has a value, so no row would be sent; give its value in waiting rows, as --map waiting={name}=VALUE"
                )));
            }
            Source::Column(column, _) if column.is(&["time", "local_time"]) => self.waiting.values.clear(),
            _ => {}
        }
        self.fields.insert(Field::Waiting, source);
        Ok(())
    }

    fn source(&self, text: &str) -> Result<Source> {
        if let Some(constant) = unquoted(text) {
            return Ok(Source::Constant(constant.to_owned()));
        } else if let Some(column) = self.named(text) {
            return Ok(Source::Column(column, Vec::new()));
        }
        let mut parts = text.split('.');
        let column = parts.next().and_then(|name| self.named(name)).ok_or_else(|| {
            invalid(format!("there is no column {text:?}, only {}; a constant goes in single quotes, as \"topic='orders'\"", self.listed()))
        })?;
        let path: Vec<_> = parts.map(str::to_owned).collect();
        if path.iter().any(|member| {
            member.contains(['"', '\\', '[', '$']) || member.bytes().all(|byte| byte.is_ascii_digit())
        }) {
            return Err(invalid(format!(
                "{text:?} is no path; write the column and names of members, like payload.order.id"
            )));
        }
        Ok(Source::Column(column, path))
    }
}

pub(crate) fn no_table(typed: &str) -> txoutbox_core::Error {
    invalid(format!("there is no table {typed:?}; check its name and schema"))
}

fn unquoted(text: &str) -> Option<&str> {
    text.strip_prefix('\'')?.strip_suffix('\'')
}

fn check_readable(field: Field, source: &Source) -> Result<()> {
    let fault = match source {
        Source::Constant(_)
            if matches!(
                field,
                Field::Id | Field::EventId | Field::CreatedAt | Field::Waiting | Field::DeliverAt
            ) =>
        {
            "it differs from row to row, so it needs a column"
        }
        Source::Constant(_) => return Ok(()),
        Source::Column(_, path)
            if !path.is_empty()
                && matches!(field, Field::Id | Field::CreatedAt | Field::Waiting | Field::DeliverAt) =>
        {
            "it needs a whole column"
        }
        Source::Column(column, _) if field == Field::DeliverAt && !column.holds_time => {
            "its column holds no time"
        }
        Source::Column(column, path)
            if (field == Field::Headers || !path.is_empty())
                && column.is(&["binary", "uuid_bytes", "large_object"]) =>
        {
            "JSON is not read from a binary column"
        }
        Source::Column(..) => return Ok(()),
    };
    Err(invalid(format!("cannot take {field} from {source}: {fault}")))
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(text) => write!(f, "'{text}'"),
            Self::Column(column, path) => {
                f.write_str(&[std::slice::from_ref(&column.name), path].concat().join("."))
            }
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.fields.iter().map(|(field, source)| match (field, &self.waiting) {
            (Field::Waiting, Waiting { values, null, .. }) => {
                let values = null.then_some("NULL").into_iter().chain(values.iter().map(String::as_str));
                format!("waiting={source}={}", values.collect::<Vec<_>>().join("|"))
            }
            _ => format!("{field}={source}"),
        });
        let routing = if self.debezium { ", routed as by Debezium" } else { "" };
        write!(f, "{}{routing}", pairs.collect::<Vec<_>>().join(", "))
    }
}
