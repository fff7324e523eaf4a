//! Whole statements, from `.sql` files. `docs/architecture.md` describes their holes.
//!
//! The relay's and the operator's statements carry their values as literals, which only a [`Syntax`]
//! writes. That makes each one a single round trip with no prepared statement, so it passes through any
//! pooler, and a process that freezes leaves no transaction open. A writer's statements bind theirs.

mod fill;
mod parse;
mod syntax;
mod value;

use std::collections::{BTreeSet, HashMap};

use txoutbox_core::{Error, ErrorKind, Result};

pub use self::fill::{Param, Statement};
pub(crate) use self::parse::Template;
pub use self::syntax::{Syntax, WriteArray};
pub use self::value::{Hole, Type, Value};
use crate::table::Table;

/// The statements that are the same in every database.
const COMMON: &str = include_str!("../../sql/common.sql");

/// A database's statements, by name.
#[derive(Debug)]
pub struct Statements {
    syntax: Syntax,
    templates: HashMap<&'static str, Template>,
    /// The statements that these were added to.
    base: Option<&'static Self>,
}

fn parse_files(files: &[&'static str]) -> HashMap<&'static str, Template> {
    let named = files.iter().flat_map(|file| file.split("-- name: ").skip(1));
    let parsed = named.filter_map(|named| {
        let (name, text) = named.split_once('\n')?;
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("--"));
        Some((name.trim(), Template::parse(lines.collect::<Vec<_>>().join("\n").trim_end_matches(';'))))
    });
    parsed.collect()
}

impl Statements {
    /// In these files, each statement follows a line `-- name: NAME`. A later one replaces an earlier one.
    pub fn new(syntax: Syntax, files: &[&'static str]) -> Self {
        Self { syntax, templates: parse_files(&[&[COMMON], files].concat()), base: None }
    }

    /// These statements and those in `files`, for a crate that builds on a database's.
    pub fn with_more(&'static self, files: &[&'static str]) -> Self {
        Self { syntax: self.syntax, templates: parse_files(files), base: Some(self) }
    }

    pub(crate) fn syntax(&self) -> &Syntax {
        &self.syntax
    }

    /// Whether there is a statement of this name.
    pub fn has(&self, name: &str) -> bool {
        self.template(name).is_ok()
    }

    /// The names of all of them.
    pub fn names(&self) -> BTreeSet<&'static str> {
        let mut names = self.base.map(Self::names).unwrap_or_default();
        names.extend(self.templates.keys());
        names
    }

    /// The holes that a statement has in any of its branches. It fails if one is malformed.
    pub fn holes(&self, name: &str) -> Result<BTreeSet<&str>> {
        let mut holes = BTreeSet::new();
        self.template(name)?.collect_holes(&mut holes).map_err(|fault| unwritable(name, &fault))?;
        Ok(holes)
    }

    /// The statement with literals in its holes.
    pub fn fill(&self, name: &str, table: &Table, holes: &[Hole<'_>]) -> Result<String> {
        self.render(name, table, &[holes], None).map(|statement| statement.sql)
    }

    /// The statement with parameters in its holes.
    pub fn bind(&self, name: &str, table: &Table, holes: &[Hole<'_>]) -> Result<Statement> {
        self.render(name, table, &[holes], Some(Vec::new()))
    }

    /// With `params`, values go there and not in the text.
    pub(crate) fn render(
        &self,
        name: &str,
        table: &Table,
        holes: &[&[Hole<'_>]],
        params: Option<Vec<Param>>,
    ) -> Result<Statement> {
        self.template(name)?
            .fill(&self.syntax, table, holes, params)
            .map_err(|fault| unwritable(name, &fault))
    }

    fn template(&self, name: &str) -> Result<&Template> {
        match (self.templates.get(name), self.base) {
            (Some(template), _) => Ok(template),
            (None, Some(base)) => base.template(name),
            (None, None) => Err(unwritable(name, "it is missing")),
        }
    }
}

fn unwritable(name: &str, fault: &str) -> Error {
    Error::new(ErrorKind::Other, format!("cannot write the statement {name}: {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::holes;

    const PLAIN: Syntax = Syntax { text: |value| format!("<{value}>"), ..Syntax::STANDARD };

    const FILE: &str = "-- name: all\n-- a comment\n  {table_x} '{}' {n:int} {if none}no{else}{ns:ints}{end}\n\
                        {each words ,}({words:text}{if ns} {ns:int}{end}){end};\n-- name: open\n{if n}";

    #[test]
    fn holes_take_their_values_and_a_value_is_never_read_as_a_hole() {
        let statements = Statements::new(PLAIN, &[FILE]);
        let table = Table::default();
        let holes =
            holes![n = 7i64, none = None::<i64>, ns = vec![Some(1i64), None], words = vec!["{n:int}", "b"]];
        let filled = statements.fill("all", &table, &holes).unwrap();
        assert_eq!(filled, "\"outbox_x\" '{}' 7 (1,NULL)\n(<{n:int}> 1) ,(<b>)");
    }

    #[test]
    fn a_missing_or_mistyped_value_is_an_error_that_names_it() {
        let statements = Statements::new(PLAIN, &[FILE]);
        let table = Table::default();
        for (name, holes, fault) in [
            ("all", &holes![n = "text"][..], "n is not Int"),
            ("all", &holes![n = 1i64], "no value for none"),
            ("open", &holes![n = 1i64], "has no {end}"),
            ("other", &[], "missing"),
        ] {
            let error = statements.fill(name, &table, holes).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains(fault), "{error}");
        }
    }
}
