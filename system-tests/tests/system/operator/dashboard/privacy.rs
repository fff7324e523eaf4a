//! What is shown to someone who has not signed in, and how a session ends.

use txoutbox::dashboard::Dashboard;
use txoutbox::{Event, Message};

use super::browser::Browser;
use super::{get, post};
use crate::support::{Db, Endpoint, Kind, Process, eventually, http_client, serve};

const ERROR: &str = "no account for private@example.com";

/// An outbox with a dead, a held and a published message, whose ids it returns in that order.
async fn outbox_with_personal_data() -> (Db, Vec<txoutbox::Uuid>) {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    endpoint.refuse("poison", 422);
    let message = |payload: &'static str, key: &str| {
        Message::new("orders", payload).key(key).header("private-name", "private value")
    };
    let messages =
        [message("poison", "private key"), message("held", "private key"), message("fine", "private too")];
    let ids = db.enqueue(messages).await;
    db.run(&format!("relay --publish {} --until-empty", endpoint.url)).await.ok();
    db.sql(&format!("UPDATE outbox SET last_error = '{ERROR}' WHERE state = 2")).await;
    (db, ids)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_visitor_sees_failing_rows_and_nothing_personal() {
    let (db, ids) = outbox_with_personal_data().await;
    let endpoint = Endpoint::start().await;
    endpoint.answer(|_| 422);
    db.receive("billing", [Event::new("private id", "payments").with_key("private key")]).await;
    let config = format!(
        "listen = '127.0.0.1:0'\ndashboard_token = 'sesame'\npublish = {0:?}\n\
         [[consumers]]\nname = 'billing'\npublish = {0:?}",
        endpoint.url
    );
    let process = db.spawn(&format!("run --config {}", db.file("outbox.toml", &config)));
    let url = process.url().await;
    eventually("the consumer's event is dead", async || {
        get(&format!("{url}/outboxes/billing"), "").await.contains("1 dead")
    })
    .await;

    let signed_in = get(&format!("{url}/outboxes/outbox"), "sesame").await;
    assert!(signed_in.contains("private key") && signed_in.contains(ERROR), "{signed_in}");
    // A guess of the error could be checked against this.
    let error_digest = signed_in.split("?error=").nth(1).unwrap().split('&').next().unwrap();

    let mut paths = Vec::from(["/", "/metrics", "/readyz", "/healthz"].map(str::to_owned));
    for outbox in ["outbox", "billing"] {
        for query in ["", "view=messages", "view=messages&state=dead", "view=messages&state=all"] {
            paths.push(format!("/outboxes/{outbox}?{query}"));
        }
    }
    for id in &ids {
        for query in ["id", "find", "view=key&key_of", "view=messages&key_of"] {
            paths.push(format!("/outboxes/outbox?{query}={id}"));
        }
    }
    for path in paths {
        let page = process.get(&path).await.1;
        for personal in ["private", "Unprocessable", error_digest] {
            assert!(!page.contains(personal), "{path} shows {personal:?}: {page}");
        }
    }
    assert!(!process.log().contains("private key"), "{}", process.log());
    let status = process.get("/outboxes/outbox").await.1;
    for public in ["1 dead, and 1 held", "orders", &ids[0].to_string()] {
        assert!(status.contains(public), "{public:?} is missing: {status}");
    }

    // A right guess must get the answer that a wrong one gets.
    for guess in [
        format!("outbox?view=messages&error={error_digest}"),
        "outbox?view=messages&error=0".to_owned(),
        "outbox?view=messages&key=private+key".to_owned(),
        "outbox?find=private+key".to_owned(),
        "billing?find=private+id".to_owned(),
        "billing?id=private+id".to_owned(),
        "billing?id=another".to_owned(),
    ] {
        let page = process.get(&format!("/outboxes/{guess}")).await.1;
        assert!(page.contains("Unlock first") && !page.contains("pill state"), "{guess}: {page}");
    }
}

async fn a_visitor_does_not_learn_the_login_that_the_database_refuses(db: Db) {
    let mut url = url::Url::parse(&db.url).unwrap();
    url.set_username("private_login").unwrap();
    for table in ["outbox", "out*"] {
        let dashboard = db.spawn(&format!("dashboard --listen 127.0.0.1:0 --table {table} --database {url}"));
        let mut page = String::new();
        eventually("it says that it fails", async || {
            page = dashboard.get("/").await.1;
            page.contains("The database cannot be read") || page.contains("cannot search")
        })
        .await;
        assert!(!page.contains("private"), "{page}");
    }
}
on!([postgres]: a_visitor_does_not_learn_the_login_that_the_database_refuses);

/// Serves one table as the outboxes `north` and `south`, whose tokens are their names.
fn two_outboxes(db: &Db) -> Process {
    let config = "outboxes = [{ name = 'north', dashboard_token = 'north' }, { name = 'south', dashboard_token = 'south' }]";
    db.spawn(&format!("dashboard --listen 127.0.0.1:0 --config {}", db.file("outbox.toml", config)))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_overview_shows_errors_only_of_the_outboxes_that_a_token_is_for() {
    let (db, _) = outbox_with_personal_data().await;
    let dashboard = two_outboxes(&db);
    let overview = get(&dashboard.url().await, "north").await;
    assert_eq!(overview.matches("1 dead").count(), 2, "{overview}");
    assert_eq!(overview.matches(ERROR).count(), 1, "{overview}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_masks_keys_or_errors_for_its_users_too() {
    let (db, _) = outbox_with_personal_data().await;
    let in_a_file = format!("--config {}", db.file("outbox.toml", "mask = ['Error']"));
    for (options, shows_key, shows_error) in [
        ("dashboard --mask key".to_owned(), false, true),
        (format!("dashboard {in_a_file}"), true, false),
        ("relay --publish stdout: --mask key,error".to_owned(), false, false),
    ] {
        let process = db.spawn(&format!("{options} --listen 127.0.0.1:0 --dashboard-token sesame"));
        let page = get(&process.url().await, "sesame").await;
        let has_the_key = page.contains("private key") || page.contains("private+key");
        assert_eq!(has_the_key, shows_key, "{options}: {page}");
        assert_eq!(page.contains(ERROR), shows_error, "{options}: {page}");
    }
}

/// Sends a form with a cookie, and returns the cookie that a browser would have afterwards.
async fn with_cookie(url: &str, form: &str, cookie: &str) -> String {
    let response = post(url, form).header("cookie", cookie).send().await.unwrap();
    response.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned()
}

async fn is_signed_in(url: &str, cookie: &str) -> bool {
    let response = http_client().get(url).header("cookie", cookie).send().await.unwrap();
    response.text().await.unwrap().contains("id=\"user\"")
}

#[tokio::test(flavor = "multi_thread")]
async fn lock_ends_a_copied_cookie_for_every_outbox_and_across_a_restart() {
    let db = Db::new(Kind::Sqlite).await;
    let dashboard = two_outboxes(&db);
    let url = dashboard.url().await;
    let north = format!("{url}/outboxes/north");
    let south = format!("{url}/outboxes/south");
    let first = with_cookie(&north, "action=unlock&token=north", "").await;
    let both = with_cookie(&south, "action=unlock&token=south", &first).await;
    assert!(is_signed_in(&north, &both).await && is_signed_in(&south, &both).await);

    with_cookie(&south, "action=lock", &both).await;
    for (page, copy) in [(&north, &first), (&north, &both), (&south, &both)] {
        assert!(!is_signed_in(page, copy).await, "{page}");
    }
    dashboard.stop().await.ok();
    let restarted = two_outboxes(&db);
    assert!(!is_signed_in(&restarted.url().await, &both).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Chromium; run dev/test"]
async fn a_browser_has_one_session_on_every_path() {
    let (db, _) = outbox_with_personal_data().await;
    let browser = Browser::start().await;
    let dashboard = db.spawn("dashboard --listen 127.0.0.1:0 --dashboard-token sesame");
    let url = dashboard.url().await;
    let named = format!("{url}/outboxes/outbox");
    browser.open(&named).await;
    browser.unlock("sesame").await;
    browser.open(&format!("{url}/?find=private+key")).await;
    browser.shows("#subject", "private key").await;
    browser.click("[value=lock]").await;
    browser.shows("#unlock", "Unlock").await;
    let left = browser.evaluate("location.href + document.body.innerHTML").await.to_string();
    assert!(!left.contains("private"), "{left}");
    browser.open(&named).await;
    browser.shows("#unlock", "Unlock").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Chromium; run dev/test"]
async fn a_list_that_stands_still_in_the_browser_is_masked_when_the_session_ends() {
    let (db, _) = outbox_with_personal_data().await;
    let browser = Browser::start().await;
    let dashboard = Dashboard::new(db.admin()).token("sesame").into_router();
    browser
        .open(&(serve(axum::Router::new().nest("/admin/outbox", dashboard)).await + "/admin/outbox"))
        .await;
    browser.unlock("sesame").await;
    browser.click("#rows tbody [type=checkbox]").await;
    browser.shows("#rows", "private key").await;
    // As another tab would.
    let lock =
        "fetch(location.href, { method: 'POST', body: new URLSearchParams('action=lock') }).then(() => null)";
    browser.evaluate(lock).await;
    browser.shows("#unlock", "Unlock").await;
    assert!(!browser.shows("#rows", "dead").await.contains("private"));
}
