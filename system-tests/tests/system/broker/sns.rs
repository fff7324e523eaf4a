//! SNS's traps: a topic with no subscriber, and a reply in which only some entries have failed.

use axum::http::StatusCode;

use crate::support::brokers::{SqsQueue, Topic, sns_client};
use crate::support::{Db, Kind, Process, eventually, outbox, serve, unique, variable};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn only_the_entries_that_sns_lists_as_successful_are_acknowledged() {
    let answer = async |body: String| {
        let form = Vec::from_iter(url::form_urlencoded::parse(body.as_bytes()).into_owned());
        let field = |name: &str| form.iter().find(|(have, _)| have == name).map(|(_, value)| value.as_str());
        assert_eq!(field("TopicArn"), Some("arn:aws:sns:eu-west-1:123456789012:orders"));
        if field("Action") == Some("ListSubscriptionsByTopic") {
            let denial = "<ErrorResponse><Error><Code>AuthorizationError</Code></Error></ErrorResponse>";
            return (StatusCode::FORBIDDEN, denial.to_owned());
        }
        let mut successful = String::new();
        let mut failed = String::new();
        for place in 1..=10 {
            let member = |name| field(&format!("PublishBatchRequestEntries.member.{place}.{name}"));
            let (Some(id), Some(message)) = (member("Id"), member("Message")) else { break };
            match message.split('/').collect::<Vec<_>>()[..] {
                ["fine"] => successful += &format!("<member><Id>{id}</Id><MessageId>m</MessageId></member>"),
                [code, text, senders] => {
                    failed += &format!(
                        "<member><Id>{id}</Id><Code>{code}</Code><Message>{text}</Message><SenderFault>{senders}</SenderFault></member>"
                    );
                }
                _ => {}
            }
        }
        let reply = format!(
            "<PublishBatchResponse><PublishBatchResult><Successful>{successful}</Successful><Failed>{failed}</Failed>\
             </PublishBatchResult></PublishBatchResponse>"
        );
        (StatusCode::OK, reply)
    };
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = serve(axum::Router::new().fallback(answer)).await;
    let fates = [
        ("fine", "published_at IS NOT NULL"),
        ("left out", "attempts = 0 AND last_error LIKE '%does not mention%'"),
        ("InternalError/sorry/false", "attempts = 0 AND last_error LIKE '%InternalError%'"),
        ("Throttled/slow down/true", "attempts = 0 AND last_error LIKE '%Throttled%'"),
        ("KMSAccessDenied/no/true", "attempts > 1 AND state = 1"),
        ("InvalidParameter/Message too long/true", "state = 2"),
    ];
    db.enqueue(fates.map(|(payload, _)| txoutbox::Message::new("orders", payload))).await;
    let variables =
        [("DATABASE_URL", &*db.url), ("AWS_REGION", "eu-west-1"), ("AWS_ENDPOINT_URL", &endpoint)];
    Process::spawn(outbox("relay --publish sns://").envs(variables)).wait().await.fails(2, "12 digits");
    let _relay = Process::spawn(outbox("relay --publish sns://1234-5678-9012").envs(variables));
    for (id, (payload, fate)) in (1..).zip(fates) {
        eventually(payload, async || db.count(&format!("outbox WHERE id = {id} AND {fate}")).await == 1)
            .await;
    }
    assert_eq!(db.count("outbox WHERE published_at IS NOT NULL").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn sns_waits_for_a_subscriber_unless_the_loss_is_accepted() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = variable("TEST_SNS_ENDPOINT");
    let client = sns_client(&endpoint);
    let topic = unique("topic");
    let arn = client.create_topic().name(&topic).send().await.unwrap().topic_arn;
    let variables =
        [("DATABASE_URL", &*db.url), ("AWS_REGION", "us-east-1"), ("AWS_ENDPOINT_URL", &endpoint)];
    let relay = |options| {
        Process::spawn(outbox(&format!("relay --publish sns://123456789012{options}")).envs(variables))
    };
    db.fill(&topic, 0..1, 1).await;
    relay("?accept_loss=true --until-empty").wait().await.ok();

    db.fill(&topic, 1..2, 1).await;
    let _relay = relay("");
    eventually("it fails", async || {
        db.count("outbox WHERE last_error LIKE '%no confirmed subscription%'").await == 1
    })
    .await;
    let mut queue = SqsQueue::new(&endpoint, false).await;
    let subscribe =
        client.subscribe().set_topic_arn(arn).protocol("sqs").attributes("RawMessageDelivery", "true");
    subscribe.endpoint(format!("arn:aws:sqs:us-east-1:123456789012:{}", queue.name())).send().await.unwrap();
    assert_eq!(crate::support::texts(&queue.receives(1).await), ["1"]);
}
