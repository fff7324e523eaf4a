//! A consumer's batch as an array for each column, with its contents as they are. JSON and base64 cost both
//! sides a tenth more.

use std::collections::HashSet;

use txoutbox_core::consumer::Batch;
use txoutbox_core::{Error, ErrorKind, Result};
use txoutbox_sql::database::Database;
use txoutbox_sql::holes;
use txoutbox_sql::operations::{new_stamp, stored_headers, stored_link};
use txoutbox_sql::statement::{Statement, Type, Value};

use crate::array;
use crate::postgres::Postgres;

pub(crate) fn stage(database: &Database<Postgres>, batch: &Batch) -> Result<Statement> {
    // One statement cannot meet the same row twice.
    let mut ids = HashSet::with_capacity(batch.arrivals().len());
    let firsts = Vec::from_iter(batch.arrivals().iter().filter(|arrival| ids.insert(arrival.event().id())));
    let arrivals = || firsts.iter().copied();
    let events = || arrivals().map(|arrival| arrival.event());
    let headers = Joined::new(events().map(stored_headers));
    let payloads = Joined::new(events().map(|event| event.payload()));
    database.stage_arrivals(&holes![
        stream = column(Type::Text, batch.streams().map(|(stream, _)| stream))?,
        position = column(Type::Text, batch.streams().map(|(_, position)| position))?,
        expected = column(Type::Text, batch.streams().map(|(stream, _)| batch.expected(stream)))?,
        event_id = column(Type::Text, events().map(|event| event.id()))?,
        stamp = column(Type::Int, events().map(|_| new_stamp()))?,
        shard = column(Type::Int, arrivals().map(|arrival| i64::from(arrival.shard())))?,
        bytes = column(Type::Int, events().map(|event| event.size()))?,
        topic = column(Type::Text, events().map(|event| event.topic()))?,
        message_key = column(Type::Text, events().map(|event| event.key()))?,
        order_key = column(Type::Text, arrivals().map(|arrival| arrival.order_key()))?,
        event_type = column(Type::Text, events().map(|event| event.event_type()))?,
        fault = column(Type::Text, arrivals().map(|arrival| arrival.fault()))?,
        early_rank = column(Type::Int, arrivals().map(|arrival| arrival.early_rank()))?,
        link = column(Type::Text, arrivals().map(stored_link))?,
        headers = &headers.bytes[..],
        headers_start = column(Type::Int, headers.starts)?,
        headers_bytes = column(Type::Int, headers.lengths)?,
        payloads = &payloads.bytes[..],
        payload_start = column(Type::Int, payloads.starts)?,
        payload_bytes = column(Type::Int, payloads.lengths)?,
    ])
}

/// The statement supplies the NULLs at the end, so a column that no row has costs nothing.
fn column<'a>(of: Type, values: impl IntoIterator<Item = impl Into<Value<'a>>>) -> Result<String> {
    let mut values = Vec::from_iter(values.into_iter().map(Into::into));
    while values.pop_if(|last| matches!(last, Value::Null)).is_some() {}
    let text = array::text_form(&values, of).and_then(|array| String::from_utf8(array).ok());
    text.ok_or_else(|| Error::new(ErrorKind::Other, format!("a column of the batch is not {of:?}")))
}

/// Values end to end, and where `substr` finds each.
#[derive(Default)]
struct Joined {
    bytes: Vec<u8>,
    starts: Vec<Option<usize>>,
    lengths: Vec<Option<usize>>,
}

impl Joined {
    fn new(values: impl Iterator<Item = Option<impl AsRef<[u8]>>>) -> Self {
        let mut joined = Self::default();
        for value in values {
            let value = value.as_ref().map(AsRef::as_ref);
            joined.starts.push(value.map(|_| joined.bytes.len() + 1));
            joined.lengths.push(value.map(<[u8]>::len));
            joined.bytes.extend_from_slice(value.unwrap_or_default());
        }
        joined
    }
}
