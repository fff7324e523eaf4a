//! Cuts the server's bytes into messages, in bounded memory. It depends on nothing of ours, so that
//! the fuzz target can include it.

use bytes::{Buf, Bytes, BytesMut};

/// Of a message longer than `MAX`, only the first `KEPT` bytes are kept.
#[derive(Default)]
pub(super) struct Frames<const MAX: usize, const KEPT: usize> {
    pub incoming: BytesMut,
    /// What remains of an oversized message.
    to_discard: usize,
}

#[derive(PartialEq)]
pub(super) struct Frame {
    pub tag: u8,
    pub body: Bytes,
    pub cut: bool,
}

impl<const MAX: usize, const KEPT: usize> Frames<MAX, KEPT> {
    /// The next message, if it has arrived.
    pub(super) fn pop(&mut self) -> Option<Frame> {
        let discarded = self.to_discard.min(self.incoming.len());
        self.incoming.advance(discarded);
        self.to_discard -= discarded;
        let &[tag, a, b, c, d] = self.incoming.first_chunk()?;
        let length = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4);
        let kept = if length > MAX { KEPT } else { length };
        if self.incoming.len() < 5 + kept {
            return None;
        }
        self.incoming.advance(5);
        self.to_discard = length - kept;
        Some(Frame { tag, body: self.incoming.split_to(kept).freeze(), cut: kept < length })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_back_however_the_bytes_arrive_and_long_ones_are_cut() {
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..2000 {
            let (mut stream, mut expected) = (Vec::new(), Vec::new());
            for _ in 0..random.usize(..6) {
                let (tag, mut body) = (random.u8(..), vec![0; random.usize(..40)]);
                random.fill(&mut body);
                stream.extend([&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), &body].concat());
                let cut = body.len() > 16;
                body.truncate(if cut { 8 } else { 16 });
                expected.push(Frame { tag, body: body.into(), cut });
            }
            let (mut frames, mut read) = (Frames::<16, 8>::default(), Vec::new());
            for chunk in stream.chunks(random.usize(1..30)) {
                frames.incoming.extend(chunk);
                read.extend(std::iter::from_fn(|| frames.pop()));
                assert!(frames.incoming.len() < 5 + 16);
            }
            assert!(read == expected && frames.incoming.is_empty(), "{stream:?}");
        }
    }
}
