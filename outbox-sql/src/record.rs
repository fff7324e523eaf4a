//! A query's rows, and decoding them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use txoutbox_core::store::Key;
use txoutbox_core::{Error, ErrorKind, Result};

/// One column of a [`Record`].
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub enum Cell {
    /// NULL.
    Null,
    /// Any integer, or a boolean.
    Int(i64),
    /// Bytes, or text that may not be valid.
    Bytes(Vec<u8>),
}

/// What a [`Cell`] can be read as.
pub trait FromCell: Sized {
    /// `None` if it has another type, or is out of range.
    fn from_cell(cell: Cell) -> Option<Self>;
}

impl<T: FromCell> FromCell for Option<T> {
    fn from_cell(cell: Cell) -> Option<Self> {
        if let Cell::Null = cell { Some(None) } else { T::from_cell(cell).map(Some) }
    }
}

macro_rules! from_cell {
    ($($target:ty: $variant:ident($value:ident) => $read:expr,)*) => {$(
        impl FromCell for $target {
            fn from_cell(cell: Cell) -> Option<Self> {
                if let Cell::$variant($value) = cell { $read } else { None }
            }
        }
    )*};
}
from_cell! {
    i64: Int(number) => Some(number),
    u8: Int(number) => number.try_into().ok(),
    u32: Int(number) => number.try_into().ok(),
    u64: Int(number) => number.try_into().ok(),
    usize: Int(number) => number.try_into().ok(),
    bool: Int(number) => Some(number != 0),
    // In microseconds. Two clocks can make a difference of times negative.
    Duration: Int(micros) => Some(Duration::from_micros(micros.max(0).unsigned_abs())),
    SystemTime: Int(micros) => SystemTime::UNIX_EPOCH.checked_add(Duration::from_micros(micros.max(0).unsigned_abs())),
    Vec<u8>: Bytes(bytes) => Some(bytes),
    Key: Bytes(bytes) => Some(Key::new(bytes)),
    // Text to show. What is sent is read as bytes, and checked.
    String: Bytes(bytes) => Some(String::from_utf8_lossy(&bytes).into_owned()),
}

/// A row of a query's result.
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub struct Record {
    names: Arc<[String]>,
    cells: Vec<Option<Cell>>,
    /// Columns are mostly read in their order.
    next: usize,
}

impl Record {
    /// Takes a column's value. The error names the column, and never quotes the value.
    pub fn get<T: FromCell>(&mut self, name: &str) -> Result<T> {
        let position = (self.next..self.names.len()).chain(0..self.next).find(|&at| self.names[at] == name);
        let cell = position.and_then(|at| self.cells.get_mut(at)?.take());
        self.next = position.map_or(0, |at| at + 1);
        let found = match &cell {
            None => "missing",
            Some(Cell::Null) => "NULL",
            Some(Cell::Int(_)) => "an integer",
            Some(Cell::Bytes(_)) => "text or bytes",
        };
        cell.and_then(T::from_cell).ok_or_else(|| {
            let wanted = std::any::type_name::<T>();
            Error::new(
                ErrorKind::Other,
                format!("the column {name} is {found}, and cannot be read as {wanted}"),
            )
        })
    }

    /// Takes the value of the first column.
    pub fn first<T: FromCell>(&mut self) -> Result<T> {
        self.get(Arc::clone(&self.names).first().map_or("", String::as_str))
    }
}

/// Collects a driver's rows, which share their names.
#[derive(Default)]
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub struct Records(pub Vec<Record>);

impl Records {
    /// Adds a row of `count` columns.
    pub fn push<E>(
        &mut self,
        count: usize,
        name: impl Fn(usize) -> String,
        cell: impl Fn(usize) -> Result<Cell, E>,
    ) -> Result<(), E> {
        let names =
            self.0.last().map_or_else(|| (0..count).map(name).collect(), |last| Arc::clone(&last.names));
        let mut cells = Vec::with_capacity(count);
        for index in 0..count {
            cells.push(Some(cell(index)?));
        }
        self.0.push(Record { names, cells, next: 0 });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_column_of_another_type_is_an_error_that_names_it() {
        let mut records = Records::default();
        let cell = |index| {
            Ok::<_, ()>(
                [Cell::Int(-1), Cell::Null, Cell::Bytes("secret".into())].into_iter().nth(index).unwrap(),
            )
        };
        records.push(3, |index| format!("c{index}"), cell).unwrap();
        for (name, found) in
            [("c2", "text or bytes"), ("c0", "an integer"), ("c1", "NULL"), ("c3", "missing")]
        {
            let error = records.0[0].get::<u32>(name).unwrap_err().to_string();
            assert_eq!(error, format!("the column {name} is {found}, and cannot be read as u32"));
        }
    }
}
