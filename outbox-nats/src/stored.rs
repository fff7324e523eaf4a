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

use crate::wire::Parts;

pub(crate) struct StoredMessage {
    pub sequence: u64,
    pub parts: Parts,
}

/// The first message of `filter` whose sequence number is `from` or later.
pub(crate) async fn next(
    context: &Context,
    stream: &str,
    filter: &str,
    from: u64,
) -> Result<Option<StoredMessage>, BoxError> {
    let request = json!({ "seq": from, "next_by_subj": filter });
    let mut answer: Value = match context.request(format!("STREAM.MSG.GET.{stream}"), &request).await? {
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
    Ok(Some(StoredMessage { sequence: raw.sequence, parts }))
}

/// Reads whatever the client can read just as it does, so that a message has the same id either way.
fn headers(block: &[u8]) -> Vec<(String, String)> {
    let mut headers = Vec::<(String, String)>::new();
    // The first line has the version.
    for line in block.split(|&byte| byte == b'\n').skip(1) {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        // Bytes that are not text are escaped, and not replaced, so that two binary ids stay different.
        let line = str::from_utf8(line).map_or_else(|_| line.escape_ascii().to_string(), str::to_owned);
        match headers.last_mut() {
            _ if line.is_empty() => {}
            Some((_, value)) if line.starts_with(char::is_whitespace) => value.push_str(&line),
            _ => {
                let (name, value) = line.split_once(':').unwrap_or((&line, ""));
                headers.push((name.to_owned(), value.trim_start().to_owned()));
            }
        }
    }
    for (_, value) in &mut headers {
        value.truncate(value.trim_end().len());
    }
    headers
}
