use std::fmt::Write;

use super::value::{Type, Value};
use crate::table::Table;

/// Writes a list, which may be empty, as one literal. It gives `None` if an element has another type.
pub type WriteArray = fn(&[Value<'_>], Type) -> Option<String>;

/// How a database writes names and values.
#[derive(Clone, Copy, Debug)]
pub struct Syntax {
    /// What quotes an identifier.
    pub quote: char,
    /// Writes a literal that stays text whatever it contains and whatever the session's settings.
    pub text: fn(&str) -> String,
    /// Writes a literal to compare with a key or a topic.
    pub key: fn(&[u8]) -> String,
    /// Without this, a list is written as `(1,2)`.
    pub array: Option<WriteArray>,
    /// Writes the parameter with this number, from 1.
    pub placeholder: fn(usize) -> String,
}

impl Syntax {
    /// Double quotes, literals in hex, and `?` for a parameter.
    pub const STANDARD: Self = Self {
        quote: '"',
        text: |value| format!("CAST(X'{}' AS TEXT)", const_hex::encode(value)),
        key: |value| format!("X'{}'", const_hex::encode(value)),
        array: None,
        placeholder: |_| "?".to_owned(),
    };

    /// Quotes any identifier.
    pub fn identifier(&self, name: &str) -> String {
        let quote = self.quote;
        format!("{quote}{}{quote}", name.replace(quote, &format!("{quote}{quote}")))
    }

    /// Quotes a name that may be in a schema.
    pub fn qualified(&self, schema: Option<&str>, name: &str) -> String {
        schema.map_or_else(String::new, |schema| self.identifier(schema) + ".") + &self.identifier(name)
    }

    /// The quoted name of `table`, or of its companion with this suffix.
    pub(crate) fn table(&self, table: &Table, suffix: &str) -> String {
        self.qualified(table.schema(), &format!("{}{suffix}", table.name()))
    }

    pub(super) fn list(&self, values: &[Value<'_>], of: Type) -> Option<String> {
        if let Some(array) = self.array {
            return array(values, of);
        }
        let mut list = String::from("(");
        for (position, value) in values.iter().enumerate() {
            list += if position == 0 { "" } else { "," };
            self.write_literal(&mut list, value, of)?;
        }
        Some(list + ")")
    }

    /// It gives `None` if the value has another type.
    pub(super) fn write_literal(&self, out: &mut String, value: &Value<'_>, kind: Type) -> Option<()> {
        match (kind, value) {
            (_, Value::Null) => *out += "NULL",
            (Type::Int, Value::Int(number)) => write!(out, "{number}").ok()?,
            (Type::Int, Value::Flag(flag)) => out.push(if *flag { '1' } else { '0' }),
            (Type::Text, Value::Text(text)) => *out += &(self.text)(text),
            (Type::Key, Value::Text(text)) => *out += &(self.key)(text.as_bytes()),
            (Type::Key, Value::Bytes(bytes)) => *out += &(self.key)(bytes),
            (Type::Hex, Value::Text(text)) => *out += &const_hex::encode(text.as_bytes()),
            (Type::Hex, Value::Bytes(bytes)) => *out += &const_hex::encode(bytes),
            (Type::Sql, Value::Text(sql)) => *out += sql,
            _ => return None,
        }
        Some(())
    }
}
