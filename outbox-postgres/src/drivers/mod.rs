#[cfg(feature = "diesel-async")]
mod diesel_async;
#[cfg(feature = "sqlx")]
mod sqlx;
#[cfg(feature = "tokio-postgres")]
pub(crate) mod tokio_postgres;

#[cfg(feature = "sea-orm")]
impl txoutbox_sql::drivers::sea_orm::SeaOrmDialect for crate::postgres::Postgres {
    const BACKEND: sea_orm::DbBackend = sea_orm::DbBackend::Postgres;

    fn pool(connection: &sea_orm::DatabaseConnection) -> Option<&::sqlx::PgPool> {
        let is_ours =
            matches!(connection.inner, sea_orm::DatabaseConnectionType::SqlxPostgresPoolConnection(_));
        is_ours.then(|| connection.get_postgres_connection_pool())
    }
}
