use super::parse::{Piece, Template};
use super::syntax::Syntax;
use super::value::{Hole, Type, Value};
use crate::table::Table;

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

impl Template {
    /// With `params`, values go there and not in the text.
    pub(crate) fn fill(
        &self,
        syntax: &Syntax,
        table: &Table,
        holes: &[&[Hole<'_>]],
        params: Option<Vec<Param>>,
    ) -> Result<Statement, String> {
        let mut statement = Statement { sql: String::new(), params, recurs: true };
        self.write(syntax, &mut statement, table, holes, None).map(|()| statement)
    }

    /// Inside an `{each}`, a list stands for its element at `row`.
    fn write(
        &self,
        syntax: &Syntax,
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
                Piece::Table(suffix) => out.sql += &syntax.table(table, suffix),
                Piece::Name => out.sql += table.name(),
                Piece::Schema => out.sql.extend(table.schema().map(|schema| syntax.identifier(schema) + ".")),
                Piece::One(name, kind) => match &mut out.params {
                    Some(params) => {
                        params.push(param(value(name)?, *kind).ok_or_else(|| mistyped(name, *kind))?);
                        out.sql += &(syntax.placeholder)(params.len());
                    }
                    None => syntax
                        .write_literal(&mut out.sql, value(name)?, *kind)
                        .ok_or_else(|| mistyped(name, *kind))?,
                },
                Piece::List(name, kind) => {
                    out.sql += &syntax.list(list(name)?, *kind).ok_or_else(|| mistyped(name, *kind))?
                }
                Piece::If(name, then, otherwise) => {
                    let absent = matches!(value(name)?, Value::Null | Value::Flag(false));
                    if absent { otherwise } else { then }.write(syntax, out, table, holes, row)?;
                }
                Piece::Each(name, between, section) => {
                    for row in 0..list(name)?.len() {
                        out.sql += if row == 0 { "" } else { between };
                        section.write(syntax, out, table, holes, Some(row))?;
                    }
                }
                Piece::Malformed(fault) => return Err(fault.clone()),
            }
        }
        Ok(())
    }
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
