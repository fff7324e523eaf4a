//! A file of event ids, which stands in for an outbox that cannot be reached.

mod lines;
mod reader;
mod writer;

pub(crate) use self::reader::IdFile;
pub(crate) use self::writer::IdWriter;
