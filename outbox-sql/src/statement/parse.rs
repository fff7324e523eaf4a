use std::collections::BTreeSet;

use super::value::Type;

/// SQL with holes. Braces that are no hole are just SQL.
#[derive(Debug, Default)]
pub(crate) struct Template(pub(super) Vec<Piece>);

#[derive(Debug)]
pub(super) enum Piece {
    Sql(String),
    /// The table, or its companion with this suffix.
    Table(String),
    Name,
    Schema,
    One(String, Type),
    List(String, Type),
    If(String, Template, Template),
    /// The list that says how often, and what goes between.
    Each(String, String, Template),
    Malformed(String),
}

impl Template {
    pub(crate) fn parse(mut text: &str) -> Self {
        let (mut template, closer) = Self::section(&mut text);
        template.0.extend(closer.map(|closer| Piece::Malformed(format!("{{{closer}}} ends nothing"))));
        template
    }

    pub(super) fn collect_holes<'a>(&'a self, holes: &mut BTreeSet<&'a str>) -> Result<(), String> {
        for piece in &self.0 {
            match piece {
                Piece::Sql(_) | Piece::Table(_) | Piece::Name | Piece::Schema => {}
                Piece::One(name, _) | Piece::List(name, _) => {
                    holes.insert(name);
                }
                Piece::If(name, then, otherwise) => {
                    holes.insert(name);
                    then.collect_holes(holes)?;
                    otherwise.collect_holes(holes)?;
                }
                Piece::Each(name, _, section) => {
                    holes.insert(name);
                    section.collect_holes(holes)?;
                }
                Piece::Malformed(fault) => return Err(fault.clone()),
            }
        }
        Ok(())
    }

    /// Reads up to the next `{else}` or `{end}` of this level, and returns that word too.
    fn section<'a>(text: &mut &'a str) -> (Self, Option<&'a str>) {
        let mut pieces = Vec::new();
        while let Some((sql, rest)) = text.split_once('{') {
            let hole =
                rest.split_once('}').filter(|_| rest.starts_with(|first: char| first.is_ascii_lowercase()));
            let Some((hole, after)) = hole else {
                pieces.push(Piece::Sql(format!("{sql}{{")));
                *text = rest;
                continue;
            };
            pieces.push(Piece::Sql(sql.to_owned()));
            *text = after;
            if matches!(hole, "else" | "end") {
                return (Self(pieces), Some(hole));
            }
            pieces.push(
                Self::hole(hole, text)
                    .unwrap_or_else(|fault| Piece::Malformed(format!("{{{hole}}} {fault}"))),
            );
        }
        pieces.push(Piece::Sql(std::mem::take(text).to_owned()));
        (Self(pieces), None)
    }

    fn hole(hole: &str, text: &mut &str) -> Result<Piece, &'static str> {
        let ended = |(section, closer)| if closer == Some("end") { Ok(section) } else { Err("has no {end}") };
        if let Some(name) = hole.strip_prefix("if ") {
            return Ok(match Self::section(text) {
                (then, Some("else")) => Piece::If(name.to_owned(), then, ended(Self::section(text))?),
                then => Piece::If(name.to_owned(), ended(then)?, Self::default()),
            });
        } else if let Some((name, between)) = hole.strip_prefix("each ").and_then(|rest| rest.split_once(' '))
        {
            return Ok(Piece::Each(name.to_owned(), format!(" {between}"), ended(Self::section(text))?));
        }
        let (name, kind) = hole.split_once(':').unwrap_or((hole, ""));
        let name = name.to_owned();
        Ok(match (name.as_str(), kind) {
            ("name", "") => Piece::Name,
            ("schema", "") => Piece::Schema,
            (_, "") => Piece::Table(name.strip_prefix("table").ok_or("has no type")?.to_owned()),
            (_, "int") => Piece::One(name, Type::Int),
            (_, "text") => Piece::One(name, Type::Text),
            (_, "key") => Piece::One(name, Type::Key),
            (_, "hex") => Piece::One(name, Type::Hex),
            (_, "bytes") => Piece::One(name, Type::Bytes),
            (_, "sql") => Piece::One(name, Type::Sql),
            (_, "ints") => Piece::List(name, Type::Int),
            (_, "texts") => Piece::List(name, Type::Text),
            (_, "keys") => Piece::List(name, Type::Key),
            _ => return Err("has an unknown type"),
        })
    }
}
