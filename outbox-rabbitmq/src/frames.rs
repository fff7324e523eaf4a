//! Rewrites the frames that RabbitMQ relays and lapin cannot parse.
//!
//! AMQP lets a property, a header's name or a routing key be any bytes. lapin wants UTF-8, and ends the whole
//! connection at anything else. That returns every prefetched message, and the same one comes first next time.

use bytes::{Buf, BufMut};
use txoutbox_core::consumer::Arrival;

const METHOD: u8 = 1;
const CONTENT_HEADER: u8 = 2;
const END: u8 = 0xce;
/// The type, the channel and the payload's length.
const PREFIX_BYTES: usize = 7;
/// The class and the method of `basic.deliver`.
const DELIVER: [u8; 4] = [0, 60, 0, 60];
/// Well under the depth at which lapin gives up.
const MAX_DEPTH: usize = 32;

pub(crate) const HEARTBEAT: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, END];

enum Property {
    Text,
    Table,
    Bytes(usize),
}

/// The properties are in the order of their flags, from the highest bit.
const PROPERTIES: [Property; 14] = [
    Property::Text,     // content type
    Property::Text,     // content encoding
    Property::Table,    // headers
    Property::Bytes(1), // delivery mode
    Property::Bytes(1), // priority
    Property::Text,     // correlation id
    Property::Text,     // reply to
    Property::Text,     // expiration
    Property::Text,     // message id
    Property::Bytes(8), // timestamp
    Property::Text,     // type
    Property::Text,     // user id
    Property::Text,     // app id
    Property::Text,     // cluster id
];

/// The length of the frame that `input` begins with, once its prefix is there.
pub(crate) fn length(input: &[u8]) -> Option<usize> {
    let payload_bytes = input.get(3..)?.try_get_u32().ok()?;
    Some((payload_bytes as usize).saturating_add(PREFIX_BYTES + 1))
}

/// One whole frame.
pub(crate) struct Frame<'a>(pub &'a [u8]);

impl Frame<'_> {
    fn payload(&self) -> &[u8] {
        &self.0[PREFIX_BYTES..self.0.len() - 1]
    }

    pub(crate) fn begins_a_delivery(&self) -> bool {
        self.0[0] == METHOD && self.payload().starts_with(&DELIVER)
    }

    /// The size of the body that this frame announces.
    pub(crate) fn body_bytes(&self) -> Option<u64> {
        if self.0[0] != CONTENT_HEADER {
            return None;
        }
        self.payload().get(4..)?.try_get_u64().ok()
    }

    /// Appends the frame in a form that lapin can parse. A malformed one goes as it is, for lapin to refuse.
    pub(crate) fn write_readably(&self, output: &mut Vec<u8>) {
        let mut rewriter = Rewriter { input: self.payload(), output: Vec::new() };
        let rewritten = match self.0[0] {
            CONTENT_HEADER => rewriter.content_header(),
            _ if self.begins_a_delivery() => rewriter.deliver(),
            _ => None,
        };
        if rewritten.is_none() || !rewriter.input.is_empty() {
            output.put_slice(self.0);
            return;
        }
        output.put_slice(&self.0[..3]);
        output.put_u32(rewriter.output.len() as u32);
        output.put_slice(&rewriter.output);
        output.put_u8(END);
    }
}

/// Each method moves one item from the input to the output, and gives `None` if the item is malformed.
struct Rewriter<'a> {
    input: &'a [u8],
    output: Vec<u8>,
}

impl<'a> Rewriter<'a> {
    fn deliver(&mut self) -> Option<()> {
        self.copy(DELIVER.len())?;
        self.short_string()?; // consumer tag
        self.copy(9)?; // delivery tag, and whether it is redelivered
        self.short_string()?; // exchange
        self.short_string() // routing key
    }

    fn content_header(&mut self) -> Option<()> {
        self.copy(12)?; // class, weight and body size
        let flags = self.input.try_get_u16().ok()?;
        self.output.put_u16(flags);
        for (place, property) in PROPERTIES.iter().enumerate() {
            if flags & (0x8000 >> place) == 0 {
                continue;
            }
            match property {
                Property::Text => self.short_string()?,
                Property::Table => self.container(b'F', 0)?,
                Property::Bytes(count) => self.copy(*count)?,
            }
        }
        Some(())
    }

    /// A table (`F`) or an array (`A`).
    fn container(&mut self, kind: u8, depth: usize) -> Option<()> {
        let mut entries = Rewriter { input: self.sized()?, output: Vec::new() };
        while !entries.input.is_empty() {
            if kind == b'F' {
                entries.short_string()?;
            }
            entries.value(depth + 1)?;
        }
        self.put_sized(&entries.output);
        Some(())
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        let kind = match self.input.try_get_u8().ok()? {
            // A byte array has the same layout, and is not looked into.
            b'F' | b'A' if depth >= MAX_DEPTH => b'x',
            kind => kind,
        };
        self.output.put_u8(kind);
        match kind {
            b'V' => Some(()),
            b't' | b'b' | b'B' => self.copy(1),
            b's' | b'U' | b'u' => self.copy(2),
            b'I' | b'i' | b'f' => self.copy(4),
            b'D' => self.copy(5),
            b'L' | b'l' | b'd' | b'T' => self.copy(8),
            b'S' | b'x' => self.sized().map(|bytes| self.put_sized(bytes)),
            b'F' | b'A' => self.container(kind, depth),
            _ => None,
        }
    }

    /// Bytes that are not text are escaped, and not replaced, so that two binary ids stay different.
    fn short_string(&mut self) -> Option<()> {
        let length = self.input.try_get_u8().ok()?;
        let bytes = self.input.split_off(..usize::from(length))?;
        if str::from_utf8(bytes).is_ok() {
            self.output.put_u8(length);
            self.output.put_slice(bytes);
            return Some(());
        }
        let mut text = bytes.escape_ascii().to_string();
        if text.len() > usize::from(u8::MAX) {
            text = Arrival::derived_id("binary", &[bytes]);
        }
        self.output.put_u8(text.len() as u8);
        self.output.put_slice(text.as_bytes());
        Some(())
    }

    fn copy(&mut self, count: usize) -> Option<()> {
        self.output.put_slice(self.input.split_off(..count)?);
        Some(())
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = self.input.try_get_u32().ok()?;
        self.input.split_off(..length as usize)
    }

    fn put_sized(&mut self, bytes: &[u8]) {
        self.output.put_u32(bytes.len() as u32);
        self.output.put_slice(bytes);
    }
}
