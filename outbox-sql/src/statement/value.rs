use std::borrow::Cow;

/// A hole's name and value. [`holes!`](crate::holes) makes them.
pub type Hole<'a> = (&'static str, Value<'a>);

/// `holes![limit, after = key]` gives the holes of those names their values.
#[macro_export]
macro_rules! holes {
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
    ($($name:ident $(= $value:expr)?),* $(,)?) => {
        [$((stringify!($name), $crate::statement::Value::from($crate::holes!(@value $name $($value)?)))),*]
    };
}

/// What a hole takes, and how that is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// A 64-bit integer.
    Int,
    /// Text, which stays text whatever it contains.
    Text,
    /// Text or bytes, to compare as bytes with a key or a topic.
    Key,
    /// Text or bytes as bare hexadecimal digits, for use inside a literal.
    Hex,
    /// Bytes, only as a parameter.
    Bytes,
    /// SQL that another statement or an identifier's quoting has made.
    Sql,
}

/// What goes in a hole.
#[derive(Clone)]
#[expect(missing_debug_implementations, reason = "it holds payloads")]
#[expect(missing_docs, reason = "the names say it")]
pub enum Value<'a> {
    Null,
    Flag(bool),
    Int(i64),
    Text(Cow<'a, str>),
    Bytes(&'a [u8]),
    List(Vec<Self>),
}

impl<'a> Value<'a> {
    /// One value for each row.
    pub fn each<R, T: Into<Self>>(rows: impl IntoIterator<Item = R>, value: impl FnMut(R) -> T) -> Self {
        Self::List(rows.into_iter().map(value).map(Into::into).collect())
    }
}

impl From<bool> for Value<'_> {
    fn from(value: bool) -> Self {
        Self::Flag(value)
    }
}

impl From<i64> for Value<'_> {
    fn from(value: i64) -> Self {
        Self::Int(value)
    }
}

/// This is for limits, of which any huge one means the same.
impl From<usize> for Value<'_> {
    fn from(value: usize) -> Self {
        Self::Int(value.min(i64::MAX as usize) as i64)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(value: &'a str) -> Self {
        Self::Text(value.into())
    }
}

impl From<String> for Value<'_> {
    fn from(value: String) -> Self {
        Self::Text(value.into())
    }
}

impl<'a> From<&'a [u8]> for Value<'a> {
    fn from(value: &'a [u8]) -> Self {
        Self::Bytes(value)
    }
}

impl<T: Into<Self>> From<Option<T>> for Value<'_> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl<T: Into<Self>> From<Vec<T>> for Value<'_> {
    fn from(values: Vec<T>) -> Self {
        Self::each(values, |value| value)
    }
}
