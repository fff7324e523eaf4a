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
/// The outbox and the inbox on MySQL and MariaDB.
#[cfg(any(feature = "mysql", feature = "mysql-diesel-async", feature = "mysql-sea-orm"))]
pub mod mysql {
    pub use txoutbox_adopt::{Adoption, AdoptionPlan, Field, Shape};
    pub use txoutbox_mysql::*;
}
#[cfg(feature = "nats")]
#[doc(inline)]
pub use txoutbox_nats as nats;
/// The outbox and the inbox on PostgreSQL.
#[cfg(any(
    feature = "postgres",
    feature = "postgres-cdc",
    feature = "postgres-diesel-async",
    feature = "postgres-sea-orm",
    feature = "postgres-tokio-postgres"
))]
pub mod postgres {
    pub use txoutbox_adopt::{Adoption, AdoptionPlan, Field, Shape};
    pub use txoutbox_postgres::*;
    #[cfg(feature = "postgres-cdc")]
    pub use txoutbox_postgres_cdc::*;
}
#[cfg(feature = "rabbitmq")]
#[doc(inline)]
pub use txoutbox_rabbitmq as rabbitmq;
#[cfg(feature = "redis")]
#[doc(inline)]
pub use txoutbox_redis as redis;
#[cfg(feature = "sns")]
#[doc(inline)]
pub use txoutbox_sns as sns;
/// The outbox and the inbox on SQLite.
#[cfg(any(feature = "sqlite", feature = "sqlite-sea-orm"))]
pub mod sqlite {
    pub use txoutbox_adopt::{Adoption, AdoptionPlan, Field, Shape};
    pub use txoutbox_sqlite::*;
}
#[cfg(feature = "sqs")]
#[doc(inline)]
pub use txoutbox_sqs as sqs;
