//! Replacing a payload from a message's page.

use txoutbox::Message;
use txoutbox::dashboard::Dashboard;

use super::{get, post, record};
use crate::support::{Db, Kind, eventually, serve, texts};

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_dead_message_is_amended_by_a_user_and_by_nobody_else() {
    let db = Db::new(Kind::Sqlite).await;
    let id = db.enqueue([Message::new("t", "wrong")]).await[0];
    db.sql("UPDATE outbox SET state = 2, attempts = 1, last_error = 'no'").await;
    let dashboard = serve(Dashboard::new(db.admin()).token("sesame").into_router()).await;
    let page = format!("{dashboard}?id={id}");
    eventually("the page has the form", async || get(&page, "sesame").await.contains("name=\"payload\""))
        .await;

    let form = format!("action=amend&event_id={id}&payload=%7B%0D%0A%7D&reason=typo");
    assert_eq!(post(&page, &form).send().await.unwrap().status(), 403);
    assert_eq!(post(&page, &form).bearer_auth("sesame").send().await.unwrap().status(), 303);
    eventually("it is retried", async || record(&db, "").await.len() == 2).await;
    assert!(record(&db, "").await[0].ends_with("by dashboard: amend 1 (typo)"));
    assert_eq!(texts(&db.drain().await), ["{\n}"]);
}
