//! What a stream's settings and consumers make of its acknowledgements.

use std::time::Duration;

use async_nats::jetstream::response::Response;
use async_nats::jetstream::{Context, ErrorCode};
use serde_json::{Value, json};
use txoutbox_core::publisher::Durability;

use crate::wire;

/// What the server says of a stream.
pub(crate) struct StreamInfo {
    name: String,
    subjects: Vec<String>,
    renames_subjects: bool,
    settings: Durability,
    /// Only an interest stream has this. It acknowledges and drops what no consumer wants.
    interest: Option<Interest>,
}

enum Interest {
    /// The filters of the stream's durable consumers. Any other consumer takes its messages with it when it goes.
    Filters(Vec<String>),
    Unknown,
}

pub(crate) enum NoFacts {
    NoSuchStream,
    /// Another error, or silence, which is the server's answer to a user without the right.
    NotTold,
}

impl StreamInfo {
    /// Each request has `wait`.
    pub(crate) async fn of(jetstream: &Context, name: &str, wait: Duration) -> Result<Self, NoFacts> {
        let info = ask(jetstream, format!("STREAM.INFO.{name}"), json!({}), wait).await?;
        let config = &info["config"];
        let mut interest = None;
        if config["retention"] == "interest" {
            let filters = durable_filters(jetstream, name, wait).await;
            interest = Some(filters.map_or(Interest::Unknown, Interest::Filters));
        }
        Ok(Self {
            name: name.to_owned(),
            subjects: texts(&config["subjects"]),
            renames_subjects: config["subject_transform"].is_object(),
            settings: of_settings(name, config).ok_or(NoFacts::NotTold)?,
            interest,
        })
    }

    pub(crate) fn has(&self, subject: &str) -> bool {
        self.subjects.iter().any(|pattern| wire::matches(pattern, subject))
    }

    pub(crate) fn needs_interest(&self) -> bool {
        self.interest.is_some()
    }

    /// Whether the server left a question about the stream unanswered.
    pub(crate) fn are_partial(&self) -> bool {
        matches!(self.interest, Some(Interest::Unknown))
    }

    /// Why the stream would not keep a message of this subject.
    pub(crate) fn refusal(&self, subject: &str) -> Option<String> {
        let name = &self.name;
        // Where the stream or an account's import renames the subject, any consumer has to do.
        let is_renamed = self.renames_subjects || !self.has(subject);
        let wants_it = |filter: &String| is_renamed || wire::matches(filter, subject);
        match (&self.settings, &self.interest) {
            (Durability::Refused(reason), _) => Some(reason.clone()),
            (_, Some(Interest::Unknown)) => Some(format!(
                "the stream {name} drops what no consumer wants, and its consumers cannot be listed; allow \
                 $JS.API.CONSUMER.LIST.{name}"
            )),
            (_, Some(Interest::Filters(filters))) if !filters.iter().any(wants_it) => Some(format!(
                "the stream {name} drops what no consumer wants, and no durable consumer has the subject \
                     {subject:?}; start one"
            )),
            _ => None,
        }
    }

    pub(crate) fn durability(self, subject: &str) -> Durability {
        self.refusal(subject).map_or(self.settings, Durability::Refused)
    }
}

fn of_settings(stream: &str, config: &Value) -> Option<Durability> {
    Some(if config["storage"] == "memory" {
        Durability::Refused(format!(
            "the stream {stream} has memory storage, which a restart empties; use file storage"
        ))
    } else if config["persist_mode"] == "async" {
        Durability::Refused(format!("the stream {stream} has persist_mode async; use the default"))
    } else if let replicas @ ..3 = config["num_replicas"].as_u64()? {
        Durability::AtRisk(format!(
            "the stream {stream} has num_replicas {replicas}; use 3, or on a single server sync_interval: always"
        ))
    } else {
        Durability::Safe
    })
}

async fn durable_filters(jetstream: &Context, stream: &str, wait: Duration) -> Option<Vec<String>> {
    let mut filters = Vec::new();
    let mut offset = 0;
    loop {
        let page = ask(jetstream, format!("CONSUMER.LIST.{stream}"), json!({ "offset": offset }), wait)
            .await
            .ok()?;
        let consumers = page["consumers"].as_array().map_or(&[][..], Vec::as_slice);
        for config in consumers.iter().map(|consumer| &consumer["config"]) {
            if !config["durable_name"].is_string() {
                continue;
            }
            match texts(&config["filter_subjects"]) {
                several if !several.is_empty() => filters.extend(several),
                _ => filters.push(config["filter_subject"].as_str().unwrap_or(">").to_owned()),
            }
        }
        offset += consumers.len() as u64;
        if consumers.is_empty() || offset >= page["total"].as_u64()? {
            return Some(filters);
        }
    }
}

pub(crate) async fn ask(
    jetstream: &Context,
    api: String,
    request: Value,
    wait: Duration,
) -> Result<Value, NoFacts> {
    match tokio::time::timeout(wait, jetstream.request(api, &request)).await {
        Ok(Ok(Response::Ok(answer))) => Ok(answer),
        Ok(Ok(Response::Err { error })) if error.error_code() == ErrorCode::STREAM_NOT_FOUND => {
            Err(NoFacts::NoSuchStream)
        }
        _ => Err(NoFacts::NotTold),
    }
}

pub(crate) fn texts(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
}
