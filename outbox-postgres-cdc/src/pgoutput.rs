//! Parses the replication stream and version 1 of pgoutput. It uses only `frames`, so
//! the fuzz target can include it.

use crate::frames::OMITTED;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Value<'a> {
    Null,
    Text(&'a [u8]),
    Binary(&'a [u8]),
    /// The value was too large to keep.
    Omitted,
}

/// One `CopyData` message.
#[derive(Debug, PartialEq)]
pub(crate) enum Message<'a> {
    /// The server has sent everything up to this position.
    KeepAlive {
        sent: u64,
        reply: bool,
    },
    /// `time` is in microseconds since 2000.
    Begin {
        commit: u64,
        time: i64,
        xid: u32,
    },
    Commit {
        end: u64,
    },
    /// Each column's name and type.
    Relation {
        oid: u32,
        columns: Vec<(&'a [u8], u32)>,
    },
    /// `position` is where its record starts.
    Insert {
        position: u64,
        relation: u32,
        values: Vec<Value<'a>>,
    },
    /// From a transactional `pg_logical_emit_message`, which any role may call. `position` is where its record ends.
    Emitted {
        position: u64,
        prefix: &'a [u8],
        content: &'a [u8],
    },
    Other,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(count)?;
        self.0 = rest;
        Some(taken)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn text(&mut self) -> Option<&'a [u8]> {
        let text = self.take(self.0.iter().position(|&byte| byte == 0)?)?;
        self.byte().map(|_| text)
    }

    fn emitted(&mut self) -> Option<Message<'a>> {
        let is_transactional = self.byte()? == 1;
        let position = self.u64()?;
        let prefix = self.text()?;
        let length = self.u32()?;
        is_transactional.then_some(Message::Emitted {
            position,
            prefix,
            content: self.take(length as usize)?,
        })
    }

    fn value(&mut self) -> Option<Value<'a>> {
        match self.byte()? {
            b'n' => Some(Value::Null),
            b't' => self.u32().and_then(|length| self.take(length as usize)).map(Value::Text),
            b'b' => self.u32().and_then(|length| self.take(length as usize)).map(Value::Binary),
            OMITTED => Some(Value::Omitted),
            _ => None,
        }
    }
}

/// `None` if the message is malformed.
pub(crate) fn parse(data: &[u8]) -> Option<Message<'_>> {
    let mut reader = Reader(data);
    let position = match reader.byte()? {
        b'k' => return Some(Message::KeepAlive { sent: reader.u64()?, reply: reader.array::<9>()?[8] == 1 }),
        // Two positions and a time.
        b'w' => reader.u64().filter(|_| reader.take(16).is_some())?,
        _ => return None,
    };
    Some(match reader.byte()? {
        b'B' => Message::Begin { commit: reader.u64()?, time: reader.u64()? as i64, xid: reader.u32()? },
        // Flags and the commit's own position come first.
        b'C' => Message::Commit { end: reader.take(9).and_then(|_| reader.u64())? },
        b'R' => {
            let oid = reader.u32()?;
            let _schema = reader.text()?;
            let _name = reader.text()?;
            let _identity = reader.byte()?;
            let columns = (0..reader.u16()?).map(|_| {
                let _flags = reader.byte()?;
                let name = reader.text()?;
                let kind = reader.u32()?;
                let _modifier = reader.u32()?;
                Some((name, kind))
            });
            Message::Relation { oid, columns: columns.collect::<Option<_>>()? }
        }
        b'I' => {
            let relation = reader.u32()?;
            let _new = reader.byte()?;
            let count = reader.u16()?;
            Message::Insert {
                position,
                relation,
                values: (0..count).map(|_| reader.value()).collect::<Option<_>>()?,
            }
        }
        // One that was too long to keep is cut short, and is not ours.
        b'M' => reader.emitted().unwrap_or(Message::Other),
        _ => Message::Other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insert(values: &[Option<Vec<u8>>]) -> Vec<u8> {
        let mut data = [&b"w"[..], &[0; 24], b"I\0\0\0\x07N", &(values.len() as u16).to_be_bytes()].concat();
        for value in values {
            data.extend(value.as_ref().map_or(vec![b'n'], |value| {
                [&b"t"[..], &(value.len() as u32).to_be_bytes(), value].concat()
            }));
        }
        data
    }

    #[test]
    fn inserts_come_back_whole_and_no_prefix_passes_for_one() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let count = random.usize(..8);
            let mut value =
                || random.bool().then(|| (0..random.usize(..12)).map(|_| random.u8(..)).collect());
            let values: Vec<Option<Vec<u8>>> = (0..count).map(|_| value()).collect();
            let data = insert(&values);
            let values =
                values.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text)).collect();
            assert_eq!(parse(&data), Some(Message::Insert { position: 0, relation: 7, values }));
            for length in 0..data.len() {
                assert_eq!(parse(&data[..length]), None);
            }
        }
    }

    #[test]
    fn noise_never_yields_more_than_it_holds() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..20_000 {
            let mut data = [&b"w"[..], &[0; 24], &[b"BCRIM"[random.usize(..5)]]].concat();
            data.extend(
                (0..random.usize(..40)).map(|_| [0, 0, 1, b't', b'n', random.u8(..)][random.usize(..6)]),
            );
            match parse(&data) {
                Some(Message::Insert { values, .. }) => assert!(values.len() < data.len()),
                Some(Message::Relation { columns, .. }) => assert!(columns.len() < data.len()),
                _ => {}
            }
        }
    }
}
