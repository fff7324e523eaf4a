#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

pub use txoutbox_core::*;
#[cfg(feature = "dashboard")]
#[doc(inline)]
pub use txoutbox_dashboard as dashboard;
#[cfg(feature = "http")]
#[doc(inline)]
pub use txoutbox_http as http;
#[cfg(feature = "kafka")]
#[doc(inline)]
pub use txoutbox_kafka as kafka;
#[cfg(any(feature = "mysql", feature = "mysql-diesel-async", feature = "mysql-sea-orm"))]
#[doc(inline)]
pub use txoutbox_mysql as mysql;
#[cfg(feature = "nats")]
#[doc(inline)]
pub use txoutbox_nats as nats;
#[cfg(any(
    feature = "postgres",
    feature = "postgres-cdc",
    feature = "postgres-diesel-async",
    feature = "postgres-sea-orm",
    feature = "postgres-tokio-postgres"
))]
#[doc(inline)]
pub use txoutbox_postgres as postgres;
#[cfg(feature = "rabbitmq")]
#[doc(inline)]
pub use txoutbox_rabbitmq as rabbitmq;
#[cfg(feature = "redis")]
#[doc(inline)]
pub use txoutbox_redis as redis;
#[cfg(feature = "sns")]
#[doc(inline)]
pub use txoutbox_sns as sns;
#[cfg(any(feature = "sqlite", feature = "sqlite-sea-orm"))]
#[doc(inline)]
pub use txoutbox_sqlite as sqlite;
#[cfg(feature = "sqs")]
#[doc(inline)]
pub use txoutbox_sqs as sqs;
