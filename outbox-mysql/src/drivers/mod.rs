#[cfg(feature = "diesel-async")]
mod diesel_async;
#[cfg(feature = "sqlx")]
mod sqlx;

#[cfg(feature = "sea-orm")]
impl txoutbox_sql::drivers::sea_orm::SeaOrmDialect for crate::dialect::MySql {
    const BACKEND: sea_orm::DbBackend = sea_orm::DbBackend::MySql;

    fn pool(connection: &sea_orm::DatabaseConnection) -> Option<&::sqlx::MySqlPool> {
        let is_ours = matches!(connection.inner, sea_orm::DatabaseConnectionType::SqlxMySqlPoolConnection(_));
        is_ours.then(|| connection.get_mysql_connection_pool())
    }
}
