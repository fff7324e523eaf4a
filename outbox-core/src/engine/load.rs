/// An amount of rows and of their bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub rows: usize,
    pub bytes: usize,
}

impl Load {
    pub(super) fn add(&mut self, bytes: usize) {
        self.rows += 1;
        self.bytes += bytes;
    }

    pub(super) fn remove(&mut self, bytes: usize) {
        self.rows -= 1;
        self.bytes -= bytes;
    }

    pub(super) fn plus(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, bytes: self.bytes + other.bytes }
    }

    pub(super) fn minus(self, other: Self) -> Self {
        Self { rows: self.rows.saturating_sub(other.rows), bytes: self.bytes.saturating_sub(other.bytes) }
    }

    pub(super) fn fraction(self, divisor: usize) -> Self {
        Self { rows: self.rows.div_ceil(divisor), bytes: self.bytes.div_ceil(divisor) }
    }

    pub(super) fn min(self, other: Self) -> Self {
        Self { rows: self.rows.min(other.rows), bytes: self.bytes.min(other.bytes) }
    }

    pub(super) fn covers(self, other: Self) -> bool {
        self.rows >= other.rows && self.bytes >= other.bytes
    }
}
