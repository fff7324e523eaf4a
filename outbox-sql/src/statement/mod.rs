//! Whole statements, from `.sql` files. `docs/architecture.md` describes their holes.
//!
//! The relay's and the operator's statements carry their values as literals, which only a [`Syntax`]
//! writes. That makes each one a single round trip with no prepared statement, so it passes through any
//! pooler, and a process that freezes leaves no transaction open. A writer's statements bind theirs.

mod fill;
mod parse;
mod value;

use std::collections::HashMap;

use txoutbox_core::{Error, ErrorKind, Result};

pub use self::fill::{Param, Statement, Syntax, identifier, qualified, quoted};
pub(crate) use self::parse::Template;
pub use self::value::{Hole, Type, Value};
use crate::Table;

/// The statements that are the same in every database.
const COMMON: [&str; 2] = [include_str!("../../sql/common.sql"), include_str!("../../sql/adopt.sql")];

/// A database's statements, by name.
#[derive(Debug)]
pub struct Statements(HashMap<&'static str, Template>);

impl Statements {
    /// In these files, each statement follows a line `-- name: NAME`. A later one replaces an earlier one.
    pub fn new(files: &[&'static str]) -> Self {
        let named = COMMON.iter().chain(files).flat_map(|file| file.split("-- name: ").skip(1));
        let parsed = named.filter_map(|named| {
            let (name, text) = named.split_once('\n')?;
            let lines =
                text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("--"));
            Some((name.trim(), Template::parse(lines.collect::<Vec<_>>().join("\n").trim_end_matches(';'))))
        });
        Self(parsed.collect())
    }

    /// Whether there is a statement of this name.
    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The statement with literals in its holes.
    pub fn fill<S: Syntax>(&self, name: &str, table: &Table, holes: &[Hole<'_>]) -> Result<String> {
        self.fill_for::<S>(name, table, &[holes])
    }

    pub(crate) fn fill_for<S: Syntax>(
        &self,
        name: &str,
        table: &Table,
        holes: &[&[Hole<'_>]],
    ) -> Result<String> {
        self.render::<S>(name, table, holes, None).map(|statement| statement.sql)
    }

    /// The statement with parameters in its holes.
    pub fn bind<S: Syntax>(&self, name: &str, table: &Table, holes: &[Hole<'_>]) -> Result<Statement> {
        self.render::<S>(name, table, &[holes], Some(Vec::new()))
    }

    fn render<S: Syntax>(
        &self,
        name: &str,
        table: &Table,
        holes: &[&[Hole<'_>]],
        params: Option<Vec<Param>>,
    ) -> Result<Statement> {
        let template = self.0.get(name).ok_or_else(|| "it is missing".to_owned());
        template.and_then(|template| template.fill::<S>(table, holes, params)).map_err(|fault| {
            Error::new(ErrorKind::Other, format!("cannot write the statement {name}: {fault}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::holes;

    struct Plain;

    impl Syntax for Plain {
        fn text(value: &str) -> String {
            format!("<{value}>")
        }
    }

    const FILE: &str = "-- name: all\n-- a comment\n  {table_x} '{}' {n:int} {if none}no{else}{ns:ints}{end}\n\
                        {each words ,}({words:text}{if ns} {ns:int}{end}){end};\n-- name: open\n{if n}";

    #[test]
    fn holes_take_their_values_and_a_value_is_never_read_as_a_hole() {
        let (statements, table) = (Statements::new(&[FILE]), Table::default());
        let holes =
            holes![n = 7i64, none = None::<i64>, ns = vec![Some(1i64), None], words = vec!["{n:int}", "b"]];
        let filled = statements.fill::<Plain>("all", &table, &holes).unwrap();
        assert_eq!(filled, "\"outbox_x\" '{}' 7 (1,NULL)\n(<{n:int}> 1) ,(<b>)");
    }

    #[test]
    fn a_missing_or_mistyped_value_is_an_error_that_names_it() {
        let (statements, table) = (Statements::new(&[FILE]), Table::default());
        for (name, holes, fault) in [
            ("all", &holes![n = "text"][..], "n is not Int"),
            ("all", &holes![n = 1i64], "no value for none"),
            ("open", &holes![n = 1i64], "has no {end}"),
            ("other", &[], "missing"),
        ] {
            let error = statements.fill::<Plain>(name, &table, holes).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(fault), "{error}");
        }
    }
}
