//! The envelope that SNS puts around a message, unless its subscription has raw delivery.

use std::collections::HashMap;

use aws_sdk_sqs::types::{Message, MessageAttributeValue};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use txoutbox_core::Event;

const SUBJECT: &str = "sns-subject";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Notification {
    r#type: String,
    topic_arn: String,
    message_id: String,
    message: String,
    subject: Option<String>,
    #[serde(default)]
    message_attributes: HashMap<String, Attribute>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Attribute {
    r#type: String,
    value: serde_json::Value,
}

/// The name of the SNS topic, and the message as it was published there. One with attributes of its own is no envelope,
/// whatever its body.
pub(crate) fn unwrapped(envelope: &Message) -> Option<(String, Message)> {
    let body = envelope.body().filter(|_| envelope.message_attributes().is_none_or(HashMap::is_empty))?;
    let inner =
        serde_json::from_str::<Notification>(body).ok().filter(|inner| inner.r#type == "Notification")?;
    let subject =
        inner.subject.map(|subject| Attribute { r#type: "String".to_owned(), value: subject.into() });
    let all =
        subject.map(|subject| (SUBJECT.to_owned(), subject)).into_iter().chain(inner.message_attributes);
    let attributes = all.filter_map(|(name, Attribute { r#type, value })| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        // An id stays in base64, since every release must give a message the same one.
        let is_binary = r#type.starts_with("Binary") && !name.eq_ignore_ascii_case(Event::ID_HEADER);
        let attribute = MessageAttributeValue::builder().data_type(r#type);
        let attribute = match is_binary.then(|| BASE64_STANDARD.decode(&text)) {
            Some(Ok(bytes)) => attribute.binary_value(bytes.into()),
            _ => attribute.string_value(text),
        };
        Some((name, attribute.build().ok()?))
    });
    let message = Message::builder().message_id(inner.message_id).body(inner.message);
    let message = message
        .set_message_attributes(Some(attributes.collect()))
        .set_attributes(envelope.attributes.clone());
    Some((inner.topic_arn.rsplit(':').next()?.to_owned(), message.build()))
}
