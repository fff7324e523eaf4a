//! Gets a stream's messages through JetStream's API, which wraps them in JSON.
//!
//! The server stores subjects and headers that the client cannot parse, such as a name with a space. When one is
//! delivered, the client drops its connection and tells nobody why. This way reads anything, at a round trip each.

use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::RawMessage;
use async_nats::jetstream::{Context, ErrorCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use txoutbox_core::BoxError;

use crate::wire::{Headers, Parts, StoredMessage};

/// The first message of `filter` whose sequence number is `from` or later.
pub(crate) async fn next(
    context: &Context,
    stream: &str,
    filter: &str,
    from: u64,
) -> Result<Option<StoredMessage>, BoxError> {
    get(context, stream, json!({ "seq": from, "next_by_subj": filter })).await
}

pub(crate) async fn at(
    context: &Context,
    stream: &str,
    sequence: u64,
) -> Result<Option<StoredMessage>, BoxError> {
    get(context, stream, json!({ "seq": sequence })).await
}

async fn get(context: &Context, stream: &str, request: Value) -> Result<Option<StoredMessage>, BoxError> {
    // A user who lacks the right sees only a timeout.
    let answer = context.request(format!("STREAM.MSG.GET.{stream}"), &request).await;
    let answer =
        answer.map_err(|error| format!("it needs $JS.API.STREAM.MSG.GET.{stream}, which failed: {error}"))?;
    let mut answer: Value = match answer {
        Response::Ok(answer) => answer,
        Response::Err { error } if error.error_code() == ErrorCode::NO_MESSAGE_FOUND => return Ok(None),
        Response::Err { error } => return Err(error.into()),
    };
    let raw: RawMessage = serde_json::from_value(answer["message"].take())?;
    let parts = Parts {
        subject: raw.subject,
        headers: headers(&BASE64_STANDARD.decode(raw.headers.unwrap_or_default())?),
        payload: BASE64_STANDARD.decode(raw.payload)?.into(),
    };
    Ok(Some(StoredMessage { sequence: raw.sequence, time: raw.time.unix_timestamp_nanos(), parts }))
}

/// Reads whatever the client can read just as it does, so that a message has the same id either way.
fn headers(block: &[u8]) -> Headers {
    let mut headers = Headers::new();
    // The first line has the version.
    for line in block.split(|&byte| byte == b'\n').skip(1) {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        match headers.last_mut() {
            _ if line.is_empty() => {}
            Some((_, value)) if trim_start(line) != line => value.extend(line),
            _ => {
                let mut halves = line.splitn(2, |&byte| byte == b':');
                let name = halves.next().unwrap_or_default();
                headers.push((name.to_vec(), trim_start(halves.next().unwrap_or_default()).to_vec()));
            }
        }
    }
    for (_, value) in &mut headers {
        value.truncate(str::from_utf8(value).map_or(value.len(), |text| text.trim_end().len()));
    }
    headers
}

fn trim_start(bytes: &[u8]) -> &[u8] {
    str::from_utf8(bytes).map_or(bytes.trim_ascii_start(), |text| text.trim_start().as_bytes())
}
