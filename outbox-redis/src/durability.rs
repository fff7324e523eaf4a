//! Whether a server keeps what it acknowledges.

use std::collections::HashMap;

use redis::{Cmd, cmd};
use txoutbox_core::PublishError;
use txoutbox_core::publisher::FailureClass;

use crate::link::Link;

/// This is under the link's own timeout.
const DISK_WAIT_MILLISECONDS: u32 = 5000;
const OR_ACCEPT: &str = "or accept the loss with accept_loss() or ?accept_loss=true in the URL";

/// Waits until the connection's earlier writes are in the append-only file, on disk. Its reply is [`Synced`].
pub(crate) fn wait_for_disk() -> Cmd {
    let mut command = cmd("WAITAOF");
    command.arg(1).arg(0).arg(DISK_WAIT_MILLISECONDS);
    command
}

/// How many have synced: of the server itself, and of its replicas.
pub(crate) type Synced = (u32, u32);

/// Why the server would lose what it has acknowledged, and the fix.
pub(crate) async fn refusal(link: &Link) -> Result<Option<String>, PublishError> {
    let settings = settings(link).await?;
    let get = |name| settings.get(name).map_or("", String::as_str);
    if get("maxmemory-policy").starts_with("allkeys") && get("maxmemory") != "0" {
        return Ok(Some(format!(
            "Redis can evict a whole stream; set maxmemory-policy to noeviction, {OR_ACCEPT}"
        )));
    }
    if get("appendfsync") == "no" {
        return Ok(Some(format!("Redis never syncs to disk; set appendfsync to always, {OR_ACCEPT}")));
    }
    match link.ask::<Synced>(&wait_for_disk()).await {
        Ok((0, _)) => Err(not_synced()),
        Ok(_) => Ok(None),
        Err(error) if error.class() == FailureClass::Unavailable => Err(error),
        Err(error) => Ok(Some(format!(
            "Redis cannot confirm that a message is on disk ({error}); use a primary of version 7.2 or later with \
             appendonly yes and the right to WAITAOF, {OR_ACCEPT}"
        ))),
    }
}

pub(crate) fn not_synced() -> PublishError {
    PublishError::unavailable("Redis did not confirm that the message is on disk")
}

/// Empty if the server refuses `CONFIG`, as hosted ones often do.
async fn settings(link: &Link) -> Result<HashMap<String, String>, PublishError> {
    let names = ["appendfsync", "maxmemory", "maxmemory-policy"];
    match link.ask(cmd("CONFIG").arg("GET").arg(&names)).await {
        Err(error) if error.class() != FailureClass::Unavailable => Ok(HashMap::new()),
        settings => settings,
    }
}
