use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde::de::value::{MapAccessDeserializer, MapDeserializer};
use serde_json::value::RawValue;

use crate::decode::{self, Decode};
use crate::{Error, Event, Result};

/// A type of event: one definition, shared by its writer and its readers. Its payload is its JSON.
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use serde::{Deserialize, Serialize};
/// use txoutbox::{Kind, Message};
///
/// #[derive(Serialize, Deserialize, Kind)]
/// #[kind(topic = "orders", key = order_id)]
/// struct OrderPaid {
///     order_id: i64,
/// }
///
/// /// Each variant is an event type, whose payload is the variant's fields.
/// #[derive(Serialize, Deserialize, Kind)]
/// #[kind(topic = "payments", key = order_id)]
/// enum Payment {
///     Charged { order_id: i64, cents: u64 },
///     #[kind(type = "CardDeclined")]
///     Declined { order_id: i64 },
///     #[kind(unordered)]
///     DayClosed,
/// }
///
/// let message = Message::of(&OrderPaid { order_id: 42 })?;
/// assert_eq!(Payment::TYPES, ["Charged", "CardDeclined", "DayClosed"]);
/// # Ok::<(), txoutbox::Error>(())
/// ```
///
/// The derive needs `key` or `unordered`, so that order is never lost by an omission:
///
/// ```compile_fail
/// # use txoutbox_core as txoutbox;
/// #[derive(txoutbox::Kind)]
/// #[kind(topic = "orders")]
/// struct OrderPaid;
/// ```
pub trait Kind {
    /// The topic that it is written to.
    const TOPIC: &'static str;
    /// The event type, by which alone a consumer chooses its handler, since a queue may have another name than the
    /// topic. So make it unique among all that one consumer receives: `OrderCreated`, and not `Created`.
    const TYPE: &'static str;
    /// Its event types. An enum has one for each variant, in their order, in place of its `TYPE`.
    const TYPES: &'static [&'static str] = &[Self::TYPE];
    /// Whether serde wraps its JSON in the variant's name. The payload leaves that out, since the event type says it.
    #[doc(hidden)]
    const IS_WRAPPED: bool = false;

    /// The key. Events of one key take effect in order; `None` orders it with nothing.
    fn key(&self) -> Option<String>;

    /// Which of its [`TYPES`](Self::TYPES) this value is.
    fn event_type(&self) -> &'static str {
        Self::TYPE
    }
}

pub(crate) fn payload<K: Kind + Serialize>(event: &K) -> serde_json::Result<Box<RawValue>> {
    let json = serde_json::value::to_raw_value(event)?;
    if !K::IS_WRAPPED {
        return Ok(json);
    }
    // A variant with no fields is only its name.
    let variants: BTreeMap<String, Box<RawValue>> = serde_json::from_str(json.get()).unwrap_or_default();
    Ok(variants.into_values().next().unwrap_or_default())
}

pub(crate) fn read<K: Kind + DeserializeOwned>(event: &Event) -> Result<K> {
    let variant = K::TYPES.iter().position(|name| Some(*name) == event.event_type());
    let read: K = match variant.filter(|_| K::IS_WRAPPED) {
        Some(variant) => decode::read(event, &Variant(variant as u32))?,
        None => decode::read(event, &decode::Whole)?,
    };
    match variant.map(|variant| K::TYPES[variant]) {
        Some(expected) if expected != read.event_type() => Err(Error::invalid(format!(
            "the event type is {expected}, and the payload is a {}",
            read.event_type()
        ))),
        _ => Ok(read),
    }
}

/// Reads a payload as the fields of the variant at this place.
struct Variant(u32);

impl<K: DeserializeOwned> Decode<K> for Variant {
    fn decode(&self, json: &[u8], track: &mut serde_path_to_error::Track) -> serde_json::Result<K> {
        let fields: &RawValue = serde_json::from_slice(json)?;
        let wrapped = MapAccessDeserializer::new(MapDeserializer::new([(self.0, fields)].into_iter()));
        K::deserialize(serde_path_to_error::Deserializer::new(wrapped, track))
    }

    fn depth(&self) -> usize {
        1
    }
}
