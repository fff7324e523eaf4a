//! The conformance suites.

use txoutbox_core::{Source, Uuid};
use txoutbox_sqs::aws_sdk_sqs::config::{BehaviorVersion, Credentials, Region};
use txoutbox_sqs::aws_sdk_sqs::types::{
    MessageAttributeValue, QueueAttributeName, SendMessageBatchRequestEntry,
};
use txoutbox_sqs::aws_sdk_sqs::{Client, Config};
use txoutbox_sqs::{SqsPublisher, SqsSource, event_from, http_client};
use txoutbox_testkit::{
    Case, HostileBroker, RawMessage, check_hostile_source, check_publisher, check_publisher_failures,
    check_source,
};

fn client(endpoint: &str) -> Client {
    let config = Config::builder().behavior_version(BehaviorVersion::latest()).http_client(http_client());
    let config = config.credentials_provider(Credentials::new("test", "test", None, None, "test"));
    Client::from_conf(config.region(Region::new("us-east-1")).endpoint_url(endpoint).build())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sqs_conforms_with_standard_and_fifo_queues() {
    let sqs = client(&std::env::var("TEST_SQS_ENDPOINT").unwrap());
    // Bound, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    for suffix in ["", ".fifo"] {
        let name = format!("test_{}{suffix}", Uuid::now_v7().simple());
        let fifo = (!suffix.is_empty()).then(|| [(QueueAttributeName::FifoQueue, "true".to_owned())].into());
        let url = sqs
            .create_queue()
            .queue_name(&name)
            .set_attributes(fifo)
            .send()
            .await
            .unwrap()
            .queue_url
            .unwrap();
        let receive = async || {
            let request = sqs.receive_message().queue_url(&url).message_attribute_names("All");
            let mut events = Vec::new();
            while let messages @ [_, ..] =
                request.clone().max_number_of_messages(10).send().await.unwrap().messages()
            {
                for message in messages {
                    events.push(event_from(&name, message, None).unwrap());
                    sqs.delete_message()
                        .queue_url(&url)
                        .receipt_handle(message.receipt_handle().unwrap())
                        .send()
                        .await
                        .unwrap();
                }
            }
            events
        };

        check_publisher(SqsPublisher::new(&sqs), &name, receive).await;
        let unreachable = SqsPublisher::new(&client(&format!("http://{}", closed.local_addr().unwrap())));
        check_publisher_failures(SqsPublisher::new(&sqs), &name, "missing", unreachable).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_sqs_source_conforms() {
    let sqs = client(&std::env::var("TEST_SQS_ENDPOINT").unwrap());
    let name = format!("test_{}.fifo", Uuid::now_v7().simple());
    sqs.create_queue()
        .queue_name(&name)
        .attributes(QueueAttributeName::FifoQueue, "true")
        .send()
        .await
        .unwrap();
    check_source(async || SqsSource::new(&sqs, &name), SqsPublisher::new(&sqs), &name).await;
}

struct FifoQueues(Client);

fn entry(group: &str, body: &str, attributes: &[(&str, &str)]) -> SendMessageBatchRequestEntry {
    let id = Uuid::now_v7().to_string();
    let entry = SendMessageBatchRequestEntry::builder().id(&id).message_deduplication_id(id);
    let mut entry = entry.message_group_id(group).message_body(body);
    for &(name, value) in attributes {
        let value = MessageAttributeValue::builder().data_type("String").string_value(value);
        entry = entry.message_attributes(name, value.build().unwrap());
    }
    entry.build().unwrap()
}

impl FifoQueues {
    async fn send_entries(&self, topic: &str, entries: &[SendMessageBatchRequestEntry]) {
        let url = self.0.get_queue_url().queue_name(format!("{topic}.fifo")).send().await.unwrap().queue_url;
        for entries in entries.chunks(10) {
            let request =
                self.0.send_message_batch().set_queue_url(url.clone()).set_entries(Some(entries.to_vec()));
            assert_eq!(request.send().await.unwrap().failed(), []);
        }
    }
}

impl HostileBroker for FifoQueues {
    fn excuse(&self, case: Case) -> Option<&'static str> {
        case.needs_a_log().then_some("a queue keeps no message that is acknowledged")
    }

    async fn sources(&self, topics: &[&str], _: bool) -> Vec<Box<dyn Source>> {
        topics.iter().map(|topic| Box::new(SqsSource::new(&self.0, format!("{topic}.fifo"))) as _).collect()
    }

    async fn create(&self, topic: &str) {
        let request = self.0.create_queue().queue_name(format!("{topic}.fifo"));
        request.attributes(QueueAttributeName::FifoQueue, "true").send().await.unwrap();
    }

    async fn send(&self, topic: &str, messages: &[RawMessage]) {
        let entries = messages.iter().map(|RawMessage { id, key, payload, .. }| {
            entry(key, payload, id.as_deref().map(|id| ("event-id", id)).as_slice())
        });
        self.send_entries(topic, &Vec::from_iter(entries)).await;
    }

    async fn send_unreadable(&self, topic: &str) {
        self.send_entries(topic, &[entry("odd", "not base64", &[("outbox-body", "base64")])]).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn the_sqs_source_withstands_a_hostile_fifo_queue() {
    check_hostile_source(FifoQueues(client(&std::env::var("TEST_SQS_ENDPOINT").unwrap()))).await;
}
