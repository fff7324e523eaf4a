use crate::dialect::join;

/// The rows that one statement works on, and a few values for each.
#[derive(Debug)]
pub struct List<'a> {
    /// Where each row was before sorting.
    order: Vec<usize>,
    columns: Vec<(&'static str, Column<'a>)>,
}

/// A column of a [`List`].
#[derive(Debug)]
pub enum Column<'a> {
    /// Integers.
    Ints(Vec<i64>),
    /// Texts of up to 1,000 bytes.
    Texts(Vec<&'a str>),
}

impl<'a> List<'a> {
    /// At least one id, as the column `c_id`. In id order, writes are sequential and two relays take
    /// their locks in the same order.
    pub(crate) fn new(ids: impl IntoIterator<Item = i64>) -> Self {
        let ids: Vec<_> = ids.into_iter().collect();
        let mut order: Vec<_> = (0..ids.len()).collect();
        order.sort_unstable_by_key(|&row| ids[row]);
        Self { order, columns: Vec::new() }.ints("c_id", |row| ids[row])
    }

    /// Adds a column. `value` is given the position that a row's id had in [`new`](Self::new).
    pub(crate) fn ints(mut self, name: &'static str, value: impl Fn(usize) -> i64) -> Self {
        self.columns.push((name, Column::Ints(self.order.iter().copied().map(value).collect())));
        self
    }

    pub(crate) fn texts(mut self, name: &'static str, value: impl Fn(usize) -> &'a str) -> Self {
        self.columns.push((name, Column::Texts(self.order.iter().copied().map(value).collect())));
        self
    }

    /// The columns. The first is `c_id`, which rises.
    pub fn columns(&self) -> &[(&'static str, Column<'a>)] {
        &self.columns
    }

    /// The rows, as `(a, b, …)` or `[a, b, …]`, with commas between them.
    pub fn rows(&self, brackets: [char; 2], text: impl Fn(&str) -> String) -> String {
        join((0..self.order.len()).map(|row| {
            let cells = self.columns.iter().map(|(_, column)| match column {
                Column::Ints(values) => values[row].to_string(),
                Column::Texts(values) => text(values[row]),
            });
            format!("{}{}{}", brackets[0], join(cells), brackets[1])
        }))
    }
}
