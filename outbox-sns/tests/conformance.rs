//! The conformance suites, read through a subscribed queue.

use std::sync::Arc;
use std::time::Duration;

use txoutbox_core::consumer::Subscription;
use txoutbox_core::memory::MemoryInbox;
use txoutbox_core::{Source, Uuid};
use txoutbox_sns::{SnsPublisher, aws_sdk_sns as sns, http_client};
use txoutbox_sqs::aws_sdk_sqs::types::QueueAttributeName;
use txoutbox_sqs::{SqsSource, aws_sdk_sqs as sqs};
use txoutbox_testkit::{check_publisher, check_publisher_failures};

/// The account that moto has.
const ACCOUNT: &str = "123456789012";

macro_rules! client {
    ($sdk:ident, $endpoint:expr) => {{
        use $sdk::config::{BehaviorVersion, Credentials, Region};
        let config =
            $sdk::Config::builder().behavior_version(BehaviorVersion::latest()).http_client(http_client());
        let config = config.credentials_provider(Credentials::new("test", "test", None, None, "test"));
        $sdk::Client::from_conf(config.region(Region::new("us-east-1")).endpoint_url($endpoint).build())
    }};
}

async fn conforms(suffix: &str, is_raw: bool) {
    let endpoint = std::env::var("TEST_SNS_ENDPOINT").unwrap();
    let sns = client!(sns, &endpoint);
    let sqs = client!(sqs, &endpoint);
    let name = format!("test_{}{suffix}", Uuid::now_v7().simple());
    let is_fifo = !suffix.is_empty();
    let topic = sns
        .create_topic()
        .name(&name)
        .set_attributes(is_fifo.then(|| [("FifoTopic".into(), "true".into())].into()));
    let arn = topic.send().await.unwrap().topic_arn.unwrap();
    // Raw delivery does not say from which topic a message is, so it has the queue's name.
    let queue = if is_raw { name.clone() } else { format!("queue_{name}") };
    let fifo = is_fifo.then(|| [(QueueAttributeName::FifoQueue, "true".to_owned())].into());
    sqs.create_queue().queue_name(&queue).set_attributes(fifo).send().await.unwrap();
    let subscribe =
        sns.subscribe().topic_arn(arn).protocol("sqs").attributes("RawMessageDelivery", is_raw.to_string());
    subscribe.endpoint(format!("arn:aws:sqs:us-east-1:{ACCOUNT}:{queue}")).send().await.unwrap();

    let subscription =
        Subscription::new(Arc::new(MemoryInbox::<()>::new().received("c")), Duration::from_secs(300));
    let mut source = SqsSource::new(&sqs, &queue);
    let receive = async || {
        let mut events = Vec::new();
        while let arrivals @ [_, ..] = source.receive(&subscription).await.unwrap().arrivals() {
            events.extend(arrivals.iter().map(|arrival| arrival.event().clone()));
            source.acknowledge().await.unwrap();
        }
        events
    };
    check_publisher(SnsPublisher::new(&sns, ACCOUNT).unwrap(), &name, receive).await;

    // Bound, and never listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let unreachable =
        SnsPublisher::new(&client!(sns, format!("http://{}", closed.local_addr().unwrap())), ACCOUNT);
    check_publisher_failures(
        SnsPublisher::new(&sns, ACCOUNT).unwrap(),
        &name,
        "missing",
        unreachable.unwrap(),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sns_conforms_with_a_fifo_topic_and_its_envelope() {
    conforms(".fifo", false).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sns_conforms_with_a_standard_topic_and_raw_delivery() {
    conforms("", true).await;
}
