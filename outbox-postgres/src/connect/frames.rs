//! Cuts the server's bytes into messages, in bounded memory. It depends on nothing of ours, so that
//! the fuzz target can include it.

use bytes::{Buf, Bytes, BytesMut};

/// Stands for a value of an insert that was left out. The server never sends it.
pub const OMITTED: u8 = b'!';
/// What comes before an insert's values. It ends in their number.
const INSERT_HEAD: usize = 33;

/// An insert loses each value that is longer than `MAX`, or that comes after twice as much and is not
/// small. Any other message that is longer than `MAX` keeps only its start.
#[derive(Default)]
pub(crate) struct Frames<const MAX: usize> {
    pub incoming: BytesMut,
    long: Option<Long>,
}

/// A long message, while it arrives.
struct Long {
    tag: u8,
    kept: BytesMut,
    values: u16,
    to_discard: usize,
    /// What follows that.
    remaining: usize,
}

/// One message of the server's.
#[derive(PartialEq)]
#[expect(missing_debug_implementations, reason = "it holds payloads")]
pub struct Frame {
    /// Its type.
    pub tag: u8,
    /// What follows its length.
    pub body: Bytes,
}

impl<const MAX: usize> Frames<MAX> {
    /// The next message, if it has arrived.
    pub(crate) fn pop(&mut self) -> Option<Frame> {
        let incoming = &mut self.incoming;
        if self.long.is_none() {
            let &[tag, a, b, c, d] = incoming.first_chunk()?;
            let length = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4);
            let taken = if length > MAX.max(INSERT_HEAD) { INSERT_HEAD } else { length };
            incoming.get(5..5 + taken)?;
            incoming.advance(5);
            let kept = incoming.split_to(taken);
            if taken == length {
                return Some(Frame { tag, body: kept.freeze() });
            }
            let values =
                if (tag, kept[25]) == (b'd', b'I') { u16::from_be_bytes([kept[31], kept[32]]) } else { 0 };
            self.long = Some(Long { tag, kept, values, to_discard: 0, remaining: length - taken });
        }
        let long = self.long.as_mut()?;
        loop {
            let discarded = long.to_discard.min(incoming.len());
            incoming.advance(discarded);
            long.to_discard -= discarded;
            if long.to_discard > 0 {
                return None;
            } else if long.remaining == 0 {
                return self.long.take().map(|Long { tag, kept, .. }| Frame { tag, body: kept.freeze() });
            } else if long.values == 0 {
                long.to_discard = std::mem::take(&mut long.remaining);
                continue;
            }
            let has_length = matches!(incoming.first()?, b't' | b'b') && long.remaining >= 5;
            let length =
                if has_length { 5 + incoming.get(1..5)?.get_u32() as usize } else { 1 }.min(long.remaining);
            if length <= MAX && (long.kept.len() + length <= 2 * MAX || length <= MAX >> 12) {
                long.kept.extend_from_slice(incoming.get(..length)?);
            } else {
                long.kept.extend([OMITTED]);
            }
            long.to_discard = length;
            long.remaining -= length;
            long.values -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_back_however_the_bytes_arrive_and_only_long_values_are_left_out() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let mut stream = Vec::new();
            let mut expected = Vec::new();
            for _ in 0..random.usize(..6) {
                let tag = [b'd', b'N'][random.usize(..2)];
                let count = random.u8(..5);
                let mut body = [&[0; 25][..], b"I\0\0\0\0N\0", &[count]].concat();
                let mut kept = body.clone();
                for _ in 0..count {
                    let length = [0, 3, 20, 96, 200][random.usize(..5)];
                    let value = if length == 0 {
                        vec![b'n']
                    } else {
                        [&[b'b', 0, 0, 0, length][..], &vec![7; length.into()]].concat()
                    };
                    kept.extend(if value.len() > 100 { &[OMITTED] } else { &value[..] });
                    body.extend(value);
                }
                stream.extend([&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat());
                kept.truncate(if tag == b'N' && body.len() > 100 { INSERT_HEAD } else { usize::MAX });
                expected.push(Frame { tag, body: kept.into() });
            }
            let mut frames = Frames::<100>::default();
            let mut read = Vec::new();
            for chunk in stream.chunks(random.usize(1..30)) {
                frames.incoming.extend(chunk);
                read.extend(std::iter::from_fn(|| frames.pop()));
                assert!(frames.incoming.len() < 5 + 100);
            }
            assert!(read == expected && frames.incoming.is_empty(), "{stream:?}");
        }
    }
}
