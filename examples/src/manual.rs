//! Compiles every Rust snippet in the manual.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        struct $name;
    )*};
}

pages! {
    Readme: "README.md",
    Writing: "docs/writing.md",
    Consuming: "docs/consuming.md",
    Services: "docs/services.md",
    Inbox: "docs/inbox.md",
    Postgres: "docs/databases/postgres.md",
    MySql: "docs/databases/mysql.md",
    Vitess: "docs/databases/vitess.md",
    Sqlite: "docs/databases/sqlite.md",
    Drivers: "docs/databases/drivers.md",
    Kafka: "docs/brokers/kafka.md",
    Nats: "docs/brokers/nats.md",
    RabbitMq: "docs/brokers/rabbitmq.md",
    Sqs: "docs/brokers/sqs.md",
    Sns: "docs/brokers/sns.md",
    Redis: "docs/brokers/redis.md",
    Layers: "docs/layers.md",
    Http: "docs/brokers/http.md",
    Operations: "docs/operations.md",
    Dashboard: "docs/dashboard.md",
    Fleet: "docs/fleet.md",
    Secrets: "docs/secrets.md",
    Cdc: "docs/cdc.md",
    Adapters: "docs/adapters.md",
}
