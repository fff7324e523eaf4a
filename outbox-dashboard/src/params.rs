//! One path serves everything, and links are only queries, so a page never needs to know its prefix.

use std::collections::BTreeMap;
use std::fmt;

/// A page's query. It is displayed as a link to that page.
#[derive(Clone, Default)]
pub(crate) struct Params(BTreeMap<String, String>);

impl Params {
    pub(crate) fn parse(query: Option<&str>) -> Self {
        Self(form_urlencoded::parse(query.unwrap_or_default().as_bytes()).into_owned().collect())
    }

    /// Even if it is empty.
    pub(crate) fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// A form also sends the fields that are left empty.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.raw(name).filter(|value| !value.is_empty())
    }

    pub(crate) fn text(&self, name: &str) -> &str {
        self.raw(name).unwrap_or_default()
    }

    pub(crate) fn with(&self, name: &str, value: impl fmt::Display) -> Self {
        let mut params = self.clone();
        params.0.insert(name.to_owned(), value.to_string());
        params
    }

    pub(crate) fn without(&self, name: &str) -> Self {
        let mut params = self.clone();
        params.0.remove(name);
        params
    }
}

impl fmt::Display for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.0).finish())
    }
}
