use std::fmt::Write;

use super::parse::{Piece, Template};
use super::value::{Hole, Type, Value};
use crate::Table;

/// How a database writes names and values.
pub trait Syntax: Sized {
    /// What quotes an identifier.
    const QUOTE: char = '"';

    /// A literal that stays text whatever it contains and whatever the session's settings.
    fn text(value: &str) -> String;

    /// A literal to compare with a key or a topic.
    fn key(value: &[u8]) -> String {
        format!("X'{}'", const_hex::encode(value))
    }

    /// A literal for a list, which may be empty. `None` if an element has another type.
    fn list(values: &[Value<'_>], of: Type) -> Option<String> {
        let mut list = String::from("(");
        for (position, value) in values.iter().enumerate() {
            list += if position == 0 { "" } else { "," };
            literal::<Self>(&mut list, value, of)?;
        }
        Some(list + ")")
    }

    /// The `number`th parameter, from 1.
    fn placeholder(_number: usize) -> String {
        "?".to_owned()
    }
}

/// SQL for a writer's transaction.
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub struct Statement {
    /// The text.
    pub sql: String,
    /// The parameters, in order. Without them it is not prepared.
    pub params: Option<Vec<Param>>,
    /// Whether the same text will come again, so that it is worth keeping prepared.
    pub recurs: bool,
}

impl Statement {
    /// The bytes of its text and its parameters.
    pub(crate) fn size(&self) -> usize {
        let size = |param: &Param| match param {
            Param::Text(Some(text)) => text.len(),
            Param::Bytes(Some(bytes)) => bytes.len(),
            _ => size_of::<i64>(),
        };
        self.sql.len() + self.params.iter().flatten().map(size).sum::<usize>()
    }
}

/// A statement's parameter, which may be NULL.
#[expect(missing_debug_implementations, reason = "it holds payloads")]
#[expect(missing_docs, reason = "the names say it")]
pub enum Param {
    Int(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

/// Quotes any identifier.
pub fn identifier<S: Syntax>(name: &str) -> String {
    let quote = S::QUOTE;
    format!("{quote}{}{quote}", name.replace(quote, &format!("{quote}{quote}")))
}

/// Quotes a name that may be in a schema.
pub fn qualified<S: Syntax>(schema: Option<&str>, name: &str) -> String {
    schema.map_or_else(String::new, |schema| identifier::<S>(schema) + ".") + &identifier::<S>(name)
}

/// The quoted name of `table`, or of its companion with this suffix.
pub fn quoted<S: Syntax>(table: &Table, suffix: &str) -> String {
    qualified::<S>(table.schema(), &format!("{}{suffix}", table.name()))
}

impl Template {
    /// With `params`, values go there and not in the text.
    pub(crate) fn fill<S: Syntax>(
        &self,
        table: &Table,
        holes: &[&[Hole<'_>]],
        params: Option<Vec<Param>>,
    ) -> Result<Statement, String> {
        let mut statement = Statement { sql: String::new(), params, recurs: true };
        self.write::<S>(&mut statement, table, holes, None).map(|()| statement)
    }

    /// Inside an `{each}`, a list stands for its element at `row`.
    fn write<S: Syntax>(
        &self,
        out: &mut Statement,
        table: &Table,
        holes: &[&[Hole<'_>]],
        row: Option<usize>,
    ) -> Result<(), String> {
        let value = |name: &str| {
            let value = holes.iter().copied().flatten().find(|(have, _)| *have == name).and_then(
                |(_, value)| match (value, row) {
                    (Value::List(values), Some(row)) => values.get(row),
                    _ => Some(value),
                },
            );
            value.ok_or_else(|| format!("there is no value for {name}"))
        };
        let list = |name: &str| match value(name)? {
            Value::List(values) => Ok(values),
            _ => Err(format!("{name} is not a list")),
        };
        let mistyped = |name: &str, kind: Type| format!("{name} is not {kind:?}");
        for piece in &self.0 {
            match piece {
                Piece::Sql(sql) => out.sql += sql,
                Piece::Table(suffix) => out.sql += &quoted::<S>(table, suffix),
                Piece::Name => out.sql += table.name(),
                Piece::Schema => out.sql.extend(table.schema().map(|schema| identifier::<S>(schema) + ".")),
                Piece::One(name, kind) => match &mut out.params {
                    Some(params) => {
                        params.push(param(value(name)?, *kind).ok_or_else(|| mistyped(name, *kind))?);
                        out.sql += &S::placeholder(params.len());
                    }
                    None => literal::<S>(&mut out.sql, value(name)?, *kind)
                        .ok_or_else(|| mistyped(name, *kind))?,
                },
                Piece::List(name, kind) => {
                    out.sql += &S::list(list(name)?, *kind).ok_or_else(|| mistyped(name, *kind))?
                }
                Piece::If(name, then, otherwise) => {
                    let absent = matches!(value(name)?, Value::Null | Value::Flag(false));
                    if absent { otherwise } else { then }.write::<S>(out, table, holes, row)?;
                }
                Piece::Each(name, between, section) => {
                    for row in 0..list(name)?.len() {
                        out.sql += if row == 0 { "" } else { between };
                        section.write::<S>(out, table, holes, Some(row))?;
                    }
                }
                Piece::Malformed(fault) => return Err(fault.clone()),
            }
        }
        Ok(())
    }
}

fn literal<S: Syntax>(out: &mut String, value: &Value<'_>, kind: Type) -> Option<()> {
    match (kind, value) {
        (_, Value::Null) => *out += "NULL",
        (Type::Int, Value::Int(number)) => write!(out, "{number}").ok()?,
        (Type::Int, Value::Flag(flag)) => out.push(if *flag { '1' } else { '0' }),
        (Type::Text, Value::Text(text)) => *out += &S::text(text),
        (Type::Key, Value::Text(text)) => *out += &S::key(text.as_bytes()),
        (Type::Key, Value::Bytes(bytes)) => *out += &S::key(bytes),
        (Type::Hex, Value::Text(text)) => *out += &const_hex::encode(text.as_bytes()),
        (Type::Sql, Value::Text(sql)) => *out += sql,
        _ => return None,
    }
    Some(())
}

fn param(value: &Value<'_>, kind: Type) -> Option<Param> {
    Some(match (kind, value) {
        (Type::Int, Value::Null) => Param::Int(None),
        (Type::Int, Value::Int(number)) => Param::Int(Some(*number)),
        (Type::Text, Value::Null) => Param::Text(None),
        (Type::Text, Value::Text(text)) => Param::Text(Some(text.to_string())),
        (Type::Bytes, Value::Null) => Param::Bytes(None),
        (Type::Bytes, Value::Bytes(bytes)) => Param::Bytes(Some(bytes.to_vec())),
        _ => return None,
    })
}
