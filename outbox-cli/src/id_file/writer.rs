use std::io::{self, BufWriter, Write};

use txoutbox::reconcile::WrittenEvent;

use super::lines;

/// Writes a file that a reader takes for cut short until it is finished.
pub(crate) struct IdWriter<W: Write> {
    file: BufWriter<W>,
    count: u64,
}

impl<W: Write> IdWriter<W> {
    pub(crate) fn new(file: W) -> io::Result<Self> {
        let mut file = BufWriter::new(file);
        writeln!(file, "{}", lines::HEADING)?;
        file.flush()?;
        Ok(Self { file, count: 0 })
    }

    pub(crate) fn add(&mut self, event: &WrittenEvent) -> io::Result<()> {
        self.count += 1;
        writeln!(self.file, "{}", lines::write_event(event))
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        writeln!(self.file, "{}", lines::write_count(self.count))?;
        self.file.flush()
    }
}
