//! The envelope that SNS puts around a message, unless its subscription has raw delivery.

use std::collections::HashMap;

use aws_sdk_sqs::types::{Message, MessageAttributeValue};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Notification {
    r#type: String,
    topic_arn: String,
    message_id: String,
    message: String,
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
    let attributes =
        inner.message_attributes.into_iter().filter_map(|(name, Attribute { r#type, value })| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            Some((name, MessageAttributeValue::builder().data_type(r#type).string_value(text).build().ok()?))
        });
    let message = Message::builder().message_id(inner.message_id).body(inner.message);
    let message = message
        .set_message_attributes(Some(attributes.collect()))
        .set_attributes(envelope.attributes.clone());
    Some((inner.topic_arn.rsplit(':').next()?.to_owned(), message.build()))
}
