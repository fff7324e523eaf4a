#[cfg(feature = "diesel-async")]
mod diesel_async;
#[cfg(feature = "sqlx")]
mod sqlx;
#[cfg(feature = "tokio-postgres")]
pub(crate) mod tokio_postgres;

#[cfg(feature = "sea-orm")]
impl txoutbox_sql::drivers::sea_orm::SeaOrmDialect for crate::Postgres {
    const BACKEND: sea_orm::DbBackend = sea_orm::DbBackend::Postgres;
}

/// The built-in types that our queries return, besides text.
#[cfg(any(feature = "sqlx", feature = "diesel-async"))]
mod oid {
    pub(super) const BYTEA: u32 = 17;
    pub(super) const INT8: u32 = 20;
    pub(super) const INT2: u32 = 21;
    pub(super) const INT4: u32 = 23;
}
