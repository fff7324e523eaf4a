//! CloudEvents on each transport that has a binding.

use txoutbox::Message;
use txoutbox::layer::CloudEvents;

use crate::support::brokers::{KafkaTopic, NatsTopic, RabbitQueue, Topic};
use crate::support::{Db, Endpoint, Kind, variable};

async fn relay_one(topic: &str, url: &str) -> String {
    let db = Db::new(Kind::Sqlite).await;
    let id = db.enqueue([Message::json(topic, &1).unwrap().key("é 1%")]).await[0];
    db.sql("UPDATE outbox SET created_at = '2021-03-04 05:06:07'").await;
    db.run(&format!("relay --publish {url} --cloudevents /shop --until-empty")).await.ok();
    id.to_string()
}

fn check(event: &txoutbox::Event, id: &str, [header, key]: [&str; 2]) {
    let attributes = ["specversion", "id", "source", "type", "partitionkey", "time"]
        .map(|name| CloudEvents::attribute(event, name).unwrap());
    assert_eq!(attributes, ["1.0", id, "/shop", event.topic(), "é 1%", "2021-03-04T05:06:07.000000Z"]);
    assert_eq!((event.header(header), event.payload().unwrap()), (Some(key), &"1".into()));
}

async fn through(mut topic: impl Topic, url: &str, key: [&str; 2]) {
    let id = relay_one(topic.name(), url).await;
    check(&topic.receives(1).await[0], &id, key);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn each_binding_has_its_prefix_and_its_encoding() {
    let [kafka, nats, rabbitmq] = ["TEST_KAFKA_BROKERS", "TEST_NATS_URL", "TEST_AMQP_URL"].map(variable);
    let encoded = ["ce-partitionkey", "%C3%A9%201%25"];
    let endpoint = Endpoint::start().await;
    through(KafkaTopic::new(&kafka).await, &format!("kafka://{kafka}"), ["ce_partitionkey", "é 1%"]).await;
    through(NatsTopic::new(&nats).await, &nats, encoded).await;
    through(RabbitQueue::new(&rabbitmq).await, &rabbitmq, ["ce-partitionkey", "é 1%"]).await;
    let db = Db::new(Kind::Sqlite).await;
    let queue = RabbitQueue::new(&rabbitmq).await;
    let foreign = [("ce-specversion", "1.0"), ("ce-source", "/a"), ("ce-id", "5%20")];
    db.enqueue([foreign
        .iter()
        .fold(Message::new(queue.name(), ""), |message, &(name, value)| message.header(name, value))])
        .await;
    db.run(&format!("relay --publish {rabbitmq} --until-empty")).await.ok();
    let consume = format!(
        "consume --consumer c --from {rabbitmq} --topic {} --publish stdout: --until-empty",
        queue.name()
    );
    assert_eq!(db.run(&consume).await.json()["event_id"], "/a 5%20");

    let topic = KafkaTopic::new(&kafka).await;
    let forwarded = Endpoint::start().await;
    let name = topic.name();
    let kafka = format!("kafka://{kafka}");
    let id = relay_one(name, &kafka).await;
    let consume = format!(
        "consume --consumer {name} --from {kafka} --topic {name} --publish {} --until-empty",
        forwarded.url
    );
    db.run(&consume).await.ok();
    check(&forwarded.events()[0], &id, encoded);

    let id = relay_one("t", &endpoint.url).await;
    check(&endpoint.events()[0], &id, encoded);

    let db = Db::new(Kind::Sqlite).await;
    db.run(&format!("relay --publish {} --cloudevents /shop", variable("TEST_REDIS_URL")))
        .await
        .fails(2, "no binding");
}
