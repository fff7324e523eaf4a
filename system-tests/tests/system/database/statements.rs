//! The statements and the code that runs them agree, on every database.
//!
//! Code names a statement and its holes in text, which the compiler cannot check. So these tests read the source.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use txoutbox::mysql::MySql;
use txoutbox::postgres::Postgres;
use txoutbox::sqlite::Sqlite;
use txoutbox_sql::Dialect;
use txoutbox_sql::statement::Statements;

/// The calls that take a statement's name first.
const RUNNERS: [&str; 12] = [
    "select",
    "column",
    "value",
    "exists",
    "execute",
    "change",
    "change_on_record",
    "sql",
    "fill",
    "bind",
    "convert",
    "trigger_sql",
];

/// Shared code runs these only where a database has the feature, or has given it a reason to.
const OPTIONAL: [&str; 7] = [
    "emit",
    "emit_checked",
    "sequence_values",
    "sequences_in_use",
    "lacks_large_object",
    "misconnection",
    "check_primary",
];

/// Files that make holes for statements which other files run, each with the file that runs those, or nothing if any may.
const SUPPLIERS: [(&str, &str); 8] = [
    ("outbox-sql/src/database.rs", ""),
    ("outbox-sql/src/operations/rows.rs", ""),
    ("outbox-postgres/src/floor.rs", "outbox-sql/src/operations/read.rs"),
    ("outbox-postgres/src/arrivals.rs", "outbox-sql/src/operations/arrivals.rs"),
    ("outbox-sqlite/src/dialect.rs", "outbox-sql/src/operations/arrivals.rs"),
    ("outbox-adopt/src/rows.rs", "outbox-adopt/src/steps.rs"),
    ("outbox-adopt/src/rows.rs", "outbox-postgres-cdc/src/source.rs"),
    ("outbox-adopt/src/steps.rs", "outbox-adopt/src/rows.rs"),
];

struct SourceFile {
    path: PathBuf,
    /// Without its tests and its comments.
    code: String,
}

impl SourceFile {
    fn all_in(crates: &[&str]) -> Vec<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let mut unread = Vec::from_iter(crates.iter().map(|name| root.join(name).join("src")));
        let mut files = Vec::new();
        while let Some(path) = unread.pop() {
            if path.is_dir() {
                unread.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
                continue;
            }
            let text = std::fs::read_to_string(&path).unwrap();
            let lines = text.lines().map(str::trim).take_while(|line| *line != "#[cfg(test)]");
            files.push(Self { path, code: lines.filter(|line| !line.starts_with("//")).collect() });
        }
        files
    }

    /// The names that it passes straight to a call that runs a statement.
    fn statements_run(&self) -> Vec<&str> {
        let calls = self.code.match_indices("(\"").filter(|&(at, _)| {
            let before = &self.code[..at];
            let callee = if before.ends_with('>') { before.rsplit_once("::<").unwrap().0 } else { before };
            callee
                .rsplit(|letter: char| !is_in_a_name(letter))
                .next()
                .is_some_and(|name| RUNNERS.contains(&name))
        });
        calls.map(|(at, _)| self.code[at + 2..].split('"').next().unwrap()).collect()
    }

    /// Whether it has the statement's name, or makes that name from a check, a right or an action.
    fn names(&self, statement: &str) -> bool {
        let has = |text: &str| self.code.contains(text);
        has(&format!("\"{statement}\""))
            || statement.starts_with("check_") && has("\"check_{}\"")
            || statement
                .strip_prefix("may_")
                .is_some_and(|right| has("\"may_{right}\"") && has(&format!("\"{right}\"")))
            || ["pause", "resume"].contains(&statement) && has("change_on_record(action.as_str()")
            || ["retry", "discard", "replay"].contains(&statement) && has("Action::from(repair).as_str()")
    }

    /// The names in its uses of `holes!`.
    fn holes(&self) -> BTreeSet<&str> {
        let mut holes = BTreeSet::new();
        for (at, opening) in self.code.match_indices("holes![") {
            let list = &self.code[at + opening.len()..];
            holes.insert(first_name(list));
            let mut depth = 0;
            for (at, letter) in list.char_indices() {
                match letter {
                    ']' if depth == 0 => break,
                    '(' | '[' | '{' => depth += 1,
                    ')' | ']' | '}' => depth -= 1,
                    ',' if depth == 0 => drop(holes.insert(first_name(&list[at + 1..]))),
                    _ => {}
                }
            }
        }
        holes
    }
}

fn is_in_a_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

fn first_name(code: &str) -> &str {
    code.trim_start().split(|letter| !is_in_a_name(letter)).next().unwrap()
}

/// The holes that the files which name `statement` can give it.
fn holes_given<'a>(files: &'a [SourceFile], statement: &str) -> BTreeSet<&'a str> {
    // Adoption gives each kind of column as a flag.
    let mut given = BTreeSet::from(txoutbox_sql::operations::Column::KINDS);
    for runner in files.iter().filter(|file| file.names(statement)) {
        given.extend(runner.holes());
        for (supplier, _) in
            SUPPLIERS.iter().filter(|(_, served)| served.is_empty() || runner.path.ends_with(served))
        {
            given.extend(
                files.iter().filter(|file| file.path.ends_with(supplier)).flat_map(SourceFile::holes),
            );
        }
    }
    given
}

/// `outbox` has the statements of `own_crates` and of adoption too.
fn faults<D: Dialect>(outbox: &Statements, own_crates: &[&str]) -> Vec<String> {
    let received = D::received_statements();
    let files = SourceFile::all_in(&[&["outbox-sql", "outbox-adopt"], own_crates].concat());
    let checks =
        Vec::from_iter(D::CHECKS.iter().map(|check| format!("check_{}", check.name.replace(' ', "_"))));
    let mut faults = Vec::new();

    let run = files.iter().flat_map(SourceFile::statements_run).chain(checks.iter().map(String::as_str));
    for name in run.filter(|name| !outbox.has(name) && !received.has(name) && !OPTIONAL.contains(name)) {
        faults.push(format!("{name} is run, and does not exist"));
    }
    for statements in [outbox, received] {
        for name in statements.names() {
            let is_an_unlisted_check = name.starts_with("check_")
                && name != "check_indexes"
                && !checks.iter().any(|check| check == name);
            if is_an_unlisted_check || !files.iter().any(|file| file.names(name)) {
                faults.push(format!("{name} is never run"));
            }
            for hole in statements.holes(name).unwrap().difference(&holes_given(&files, name)) {
                faults.push(format!("{name} has the hole {hole}, which nothing fills"));
            }
        }
    }
    faults
}

#[test]
fn every_statement_exists_is_run_and_has_its_holes_filled() {
    let cdc = include_str!("../../../../outbox-postgres-cdc/sql/cdc.sql");
    let postgres = txoutbox_adopt::statements::<Postgres>().with_more(&[cdc]);
    let faults = [
        faults::<Postgres>(&postgres, &["outbox-postgres", "outbox-postgres-cdc"]),
        faults::<MySql>(txoutbox_adopt::statements::<MySql>(), &["outbox-mysql"]),
        faults::<Sqlite>(txoutbox_adopt::statements::<Sqlite>(), &["outbox-sqlite"]),
    ];
    assert!(faults.iter().all(Vec::is_empty), "on PostgreSQL, MySQL and SQLite: {faults:#?}");
}

#[test]
fn every_database_gives_each_owner_the_same_shared_statements() {
    fn shared<D: Dialect>(files: &[SourceFile]) -> [BTreeSet<&'static str>; 2] {
        [txoutbox_adopt::statements::<D>(), D::received_statements()].map(|statements| {
            let mut names = statements.names();
            names.retain(|name| !OPTIONAL.contains(name) && !name.starts_with("check_"));
            // Shared code has this word only as the name of a finding.
            names.remove("engine");
            names.retain(|name| files.iter().any(|file| file.names(name)));
            names
        })
    }
    let files = SourceFile::all_in(&["outbox-sql", "outbox-adopt"]);
    let expected = shared::<Postgres>(&files);
    assert!(expected.iter().all(|names| names.contains("fresh")));
    assert_eq!(shared::<MySql>(&files), expected);
    assert_eq!(shared::<Sqlite>(&files), expected);
}
