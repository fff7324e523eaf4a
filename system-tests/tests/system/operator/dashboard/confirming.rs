//! An action takes only the messages that its page counted or showed.

use txoutbox::dashboard::Dashboard;

use super::{get, post};
use crate::support::{Db, Kind, assert_complete_and_ordered, serve};

/// More than the dashboard repairs at once.
const ROWS: i64 = 1100;
const DEAD: &str = "state = 2, attempts = 1, last_error = 'no'";

/// Opens the page that counts a state's messages, and returns its address and the form that confirms them.
async fn confirmation(dashboard: &str, action: &str, state: &str, count: &str) -> (String, String) {
    let url = format!("{dashboard}?view=messages&state={state}&confirm={action}");
    let page = get(&url, "sesame").await;
    let section = page.split("id=\"confirm\"").nth(1).unwrap().split("</section>").next().unwrap();
    assert!(section.contains(&format!(" {count} messages?")), "{section}");
    let mut form = format!("action={action}");
    for field in section.split("type=\"hidden\" name=\"").skip(1) {
        let (name, rest) = field.split_once("\" value=\"").unwrap();
        // With its `once`, the same form sent again would count as a repeat, and not as a second use.
        if name != "once" {
            form += &format!("&{name}={}", rest.split('"').next().unwrap());
        }
    }
    (url, form)
}

async fn send(url: &str, form: &str) -> u16 {
    post(url, form).bearer_auth("sesame").send().await.unwrap().status().as_u16()
}

async fn a_repair_of_a_filter_takes_only_the_messages_that_were_counted(db: Db) {
    let db = db.migrated().await;
    let dashboard = serve(Dashboard::new(db.admin()).token("sesame").into_router()).await;
    let published =
        db.pick(["published_at = now()", "published_at = UTC_TIMESTAMP()", "published_at = created_at"]);
    let pending = "state = 0, attempts = 0, last_error = NULL, published_at = NULL";
    for (action, state, matching, still_matching) in [
        ("discard", "dead", DEAD, "state = 2"),
        ("retry", "dead", DEAD, "state = 2"),
        ("replay", "published", published, "published_at IS NOT NULL"),
    ] {
        db.sql("DELETE FROM outbox").await;
        db.fill("t", 0..ROWS, ROWS).await;
        db.sql(&format!("UPDATE outbox SET {matching} WHERE message_key <> 'k0'")).await;
        let (url, form) = confirmation(&dashboard, action, state, "1,099").await;

        // Among the oldest, one stops matching and another begins to. The page refreshes meanwhile.
        db.sql(&format!("UPDATE outbox SET {pending} WHERE message_key = 'k1'")).await;
        db.sql(&format!("UPDATE outbox SET {matching} WHERE message_key = 'k0'")).await;
        get(&url, "sesame").await;
        assert_eq!(send(&url, &form).await, 303);
        assert_eq!(db.count(&format!("outbox WHERE {still_matching}")).await, 1, "{action}");
        assert_eq!(
            db.count(&format!("outbox WHERE {still_matching} AND message_key = 'k0'")).await,
            1,
            "{action}"
        );
        assert_eq!(db.count("outbox WHERE message_key = 'k1'").await, 1, "{action}");
        assert_eq!(send(&url, &form).await, 400, "a confirmation serves once");
    }
}
on!([postgres, mysql, sqlite]: a_repair_of_a_filter_takes_only_the_messages_that_were_counted);

#[tokio::test(flavor = "multi_thread")]
async fn a_replay_of_a_filter_keeps_a_keys_order_beside_a_running_relay() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = crate::support::Endpoint::start().await;
    db.fill("t", 0..ROWS, 20).await;
    db.drain().await;
    let relay =
        db.spawn(&format!("relay --publish {} --listen 127.0.0.1:0 --dashboard-token sesame", endpoint.url));
    let (url, form) = confirmation(&relay.url().await, "replay", "published", "1,100").await;
    assert_eq!(send(&url, &form).await, 303);
    assert_complete_and_ordered(&endpoint.receives(ROWS as usize).await, ROWS, 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_selected_message_is_not_replayed_if_it_was_published_only_later() {
    let db = Db::new(Kind::Sqlite).await;
    let ids =
        db.enqueue(["seen published", "seen pending"].map(|text| txoutbox::Message::new("t", text))).await;
    db.drain().await;
    let url = serve(Dashboard::new(db.admin()).token("sesame").into_router()).await;
    send(&url, &format!("action=replay&row=published+{}&row=pending+{}", ids[0], ids[1])).await;
    assert_eq!(crate::support::texts(&db.drain().await), ["seen published"]);
}
