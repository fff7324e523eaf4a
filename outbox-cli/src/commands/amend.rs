//! `amend`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::IgnoredAny;
use txoutbox::admin::Actor;
use txoutbox::{Admin, limits};

use crate::args;
use crate::config::Settings;
use crate::error::usage;
use crate::output::line;

pub(super) async fn run(
    admin: &dyn Admin,
    settings: &Settings,
    by: &Actor,
    typed: &str,
    file: &Path,
) -> Result<()> {
    let path = file.to_owned();
    let read = tokio::task::spawn_blocking(move || read(&path)).await?;
    let contents = read.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(!contents.is_empty(), usage("the file is empty, and the old payload would be lost"));
    let event_id = args::event_id(typed, admin, settings).await?;
    let is_amended = admin.amend(by, &event_id, payload(&contents)?).await?;
    ensure!(is_amended, "no such event is dead, failing or skipped; see `outbox show`");
    line("1 amended, and retried")
}

/// It stops just past the limit, which `amend` then names.
fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let file: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(std::fs::File::open(path)?) };
    let mut contents = Vec::new();
    file.take(limits::PAYLOAD_BYTES as u64 + 4).read_to_end(&mut contents).map(|_| contents)
}

/// A payload is any bytes. But no reader of JSON takes what some editors put before it.
fn payload(contents: &[u8]) -> Result<&[u8]> {
    let is_utf16_json =
        matches!(contents, [0xff, 0xfe, b'{' | b'[', 0, ..] | [0xfe, 0xff, 0, b'{' | b'[', ..]);
    ensure!(!is_utf16_json, usage("the file is JSON in UTF-16; save it as UTF-8"));
    let is_json = |text: &&[u8]| serde_json::from_slice::<IgnoredAny>(text).is_ok();
    Ok(contents.strip_prefix("\u{feff}".as_bytes()).filter(is_json).unwrap_or(contents))
}
