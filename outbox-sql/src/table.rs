use std::fmt;
use std::str::FromStr;

use txoutbox_core::{Error, ErrorKind, Result};

/// Leaves room for the longest companion's suffix within PostgreSQL's 63 bytes.
const LONGEST_NAME: usize = 40;

/// The name of an outbox table, as `name` or `schema.name`. Only the schema may need quoting, and it is
/// written without quotes here: `Acme.outbox`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    schema: Option<String>,
    name: String,
}

impl Table {
    /// The schema, if one was given.
    pub fn schema(&self) -> Option<&str> {
        self.schema.as_deref()
    }

    /// The name within the schema.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl Default for Table {
    fn default() -> Self {
        Self { schema: None, name: "outbox".to_owned() }
    }
}

impl FromStr for Table {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (schema, name) = text.split_once('.').map_or((None, text), |(schema, name)| (Some(schema), name));
        let name_is_plain = (1..=LONGEST_NAME).contains(&name.len())
            && name.starts_with(|first: char| !first.is_ascii_digit())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        // The migrations put it inside literals and function bodies, so it has nothing that could end one.
        let is_safe = |schema: &str| {
            (1..=63).contains(&schema.len())
                && schema.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-'))
        };
        if !name_is_plain || !schema.is_none_or(is_safe) {
            let message = format!(
                "the table name {text:?} cannot be used; write `name` or `schema.name` without quotes. A name has \
                 up to {LONGEST_NAME} lower-case letters, digits and underscores, and no digit first. A schema has \
                 up to 63 bytes of any letters, digits, `_` and `-`"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { schema: schema.map(str::to_owned), name: name.to_owned() })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_names_are_accepted() {
        for name in
            ["outbox", "billing.events_2", "_x", "order", "Acme.outbox", "tenant-1.outbox", "7é.outbox"]
        {
            assert_eq!(name.parse::<Table>().unwrap().to_string(), name);
        }
        for name in [
            "",
            "a.",
            ".a",
            "a.b.c",
            "Outbox",
            "my-outbox",
            "a b",
            "1st",
            "a'b.outbox",
            "$$.outbox",
            "\"a\".outbox",
            "a%.outbox",
            "a\";--",
            "é",
            &"a".repeat(41),
        ] {
            assert!(name.parse::<Table>().unwrap_err().to_string().contains("lower-case"), "{name}");
        }
    }
}
