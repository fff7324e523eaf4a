//! How PostgreSQL writes values.

use std::fmt::Write;

use txoutbox_sql::statement::{Syntax, Type, Value};

use crate::array;

pub(crate) const SYNTAX: Syntax = Syntax {
    quote: '"',
    text: |value| literal(value.as_bytes()),
    key: literal,
    array: Some(array_literal),
    placeholder: |number| format!("${number}"),
};

/// The escape syntax means the same whatever `standard_conforming_strings` is.
fn literal(value: &[u8]) -> String {
    let mut literal = String::from("E'");
    for chunk in value.utf8_chunks() {
        literal += &chunk.valid().replace('\\', "\\\\").replace('\'', "''").replace('\0', "\u{fffd}");
        chunk.invalid().iter().for_each(|byte| _ = write!(literal, "\\x{byte:02x}"));
    }
    literal + "'"
}

/// The server reads one literal several times as fast as `ARRAY[…]`.
fn array_literal(values: &[Value<'_>], of: Type) -> Option<String> {
    let element = if of == Type::Int { "bigint" } else { "text" };
    Some(format!("{}::{element}[]", literal(&array::text_form(values, of)?)))
}
