//! From flags, `OUTBOX_*` variables and the config file, in that order, to the settings of each outbox and consumer.

mod credentials;
mod file;
pub(crate) mod groups;
mod layer;
mod resolve;
mod sections;
mod settings;

pub(crate) use self::layer::Layer;
pub(crate) use self::resolve::{Entries, Sources};
#[cfg(feature = "nats")]
pub(crate) use self::sections::Nats;
#[cfg(feature = "rabbitmq")]
pub(crate) use self::sections::RabbitMq;
pub(crate) use self::sections::{Http, Route, Tls};
pub(crate) use self::settings::Settings;
