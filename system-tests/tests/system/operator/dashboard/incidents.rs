//! Incidents, worked in Chromium.

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::Response;
use serde_json::json;
use txoutbox::dashboard::{Dashboard, Sensitive};
use txoutbox::{Event, Inbox, Message};

use super::browser::{Browser, ENTER};
use super::record;
use crate::database::cdc;
use crate::support::{
    Db, Endpoint, Kind, Proxy, address_of, eventually, http_client, serve, texts, with_address,
};

const LISTEN: &str = "--listen 127.0.0.1:0 --dashboard-token sesame";

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_incident_is_found_and_repaired_in_the_browser() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let browser = Browser::start().await;
    endpoint.refuse("poison", 422);
    let relay = db.spawn(&format!("relay --publish {} {LISTEN}", endpoint.url));
    db.enqueue(
        ["first", "poison", "third", "fourth"].map(|payload| Message::new("orders", payload).key("order-42")),
    )
    .await;
    eventually("the alert's metric rises", async || {
        relay.metric("outbox_oldest_pending_seconds").await > 1.0
    })
    .await;
    eventually("the key is held", async || {
        relay.metric("outbox_held").await == 2.0 && relay.metric("outbox_dead").await == 1.0
    })
    .await;

    browser.open(&relay.url().await).await;
    browser.shows("#verdict", "1 dead, and 2 held behind a failure.").await;
    browser.shows("#rows", "only to users who are signed in").await;
    assert_eq!(browser.shows("#rows .waiting", "").await, "2");
    browser.type_into("[name=token]", &format!("guess{ENTER}")).await;
    browser.shows("#notice", "not the token").await;
    browser.unlock("sesame").await;
    browser.shows("#rows", "422").await;
    browser.click("a.id").await;
    browser.shows("#detail pre", "6 bytes, masked.").await;
    browser.click("[value=reveal]").await;
    browser.shows("#detail pre", "poison").await;

    endpoint.answer(|_| 200);
    browser.click("[value=retry]").await;
    browser.shows("#notice", "sent again").await;
    assert_eq!(texts(&endpoint.receives(4).await), ["first", "poison", "third", "fourth"]);
    eventually("the metric falls", async || relay.metric("outbox_oldest_pending_seconds").await == 0.0).await;
    browser.shows("#verdict", "Messages are flowing.").await;
    assert_eq!(record(&db, "").await, ["token by dashboard: reveal 1", "token by dashboard: retry 1"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_keys_story_is_told_in_the_browser_with_cdc_and_the_archive() {
    let (db, endpoint, _server) = cdc::database().await;
    let browser = Browser::start().await;
    endpoint.refuse("poison", 422);
    let _relay = cdc::reading(&db, &format!("--after-publish archive --publish {}", endpoint.url)).await;
    let message = |payload: &'static str| {
        Message::new("orders", payload).key("shop").order_key("ab\u{202e}cd").event_type(payload)
    };
    let ids = db.enqueue(["placed", "poison"].into_iter().chain(["later"; 60]).map(message)).await;
    db.backlog_becomes("the key is held", |backlog| backlog.held == 60).await;
    with_pool!(db, |outbox, pool| drop(
        outbox
            .inbox(pool.clone())
            .once("billing", &ids[0].to_string(), async |_| Ok::<_, &str>(()))
            .await
            .unwrap()
    ));

    let dashboard = db.spawn(&format!("dashboard {LISTEN}"));
    browser.open(&dashboard.url().await).await;
    browser.shows("#slot", "is being read").await;
    browser.type_into("[name=find]", &format!("shop{ENTER}")).await;
    browser.shows("#lacking", "Unlock first").await;
    browser.unlock("sesame").await;
    let blocker = browser.shows("#blocker", &ids[1].to_string()).await;
    assert!(blocker.contains("key shop") && blocker.contains(r"order key ab\u{202e}cd"), "{blocker}");
    browser.click("[rel=next]").await;
    let first = browser.shows("#rows tbody tr", "billing: applied").await;
    assert!(first.contains("placed") && first.contains("Published 2"), "{first}");

    browser
        .evaluate("document.querySelector('#rows [value=replay]').scrollIntoView({block: 'center'})")
        .await;
    browser.double_click("#rows tbody [value=replay]").await;
    browser.shows("#notice", "1 message replayed").await;
    browser.click("nav [href*=audit]").await;
    browser.shows("#audit", &ids[0].to_string()).await;
    assert_eq!(record(&db, "").await, ["token by dashboard: replay 1"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn many_failures_are_repaired_in_the_browser_on_mysql() {
    let db = Db::new(Kind::MySql).await;
    let endpoint = Endpoint::start().await;
    let browser = Browser::start().await;
    db.fill("t", 0..120, 120).await;
    db.sql("INSERT INTO outbox (id, topic, event_id) VALUES (121, 'odd', 'order 7'), (122, 'odd', '0123456789abcdef0123456789abcdef')").await;
    endpoint.answer(|_| 422);
    db.run(&format!("relay --publish {} --until-empty", endpoint.url)).await.ok();
    let dashboard = db.spawn(&format!("dashboard {LISTEN}"));
    browser.open(&dashboard.url().await).await;
    browser.unlock("sesame").await;

    browser.click("#rows-121 a.id").await;
    browser.shows("#message", "order 7").await;
    browser.click("#repair summary").await;
    browser.click("[value=discard]").await;
    browser.shows("#notice", "1 message discarded").await;

    // The list stands still while a discard is open, and meanwhile someone else retries that message.
    browser.click("nav [href*=messages]").await;
    browser.click("#rows-122 summary").await;
    db.run("retry 0123456789abcdef0123456789abcdef --user other").await.ok();
    browser.click("#rows-122 [value=discard]").await;
    browser.shows("#notice", "Nothing was done: the message is no longer dead; it is pending.").await;
    assert_eq!(db.count("outbox WHERE id = 122").await, 1);

    browser.shows("#rows-80", "").await;
    browser.evaluate("document.querySelector('#rows-80').scrollIntoView({block: 'center'})").await;
    let top = async || {
        browser
            .evaluate("document.querySelector('#rows-81').getBoundingClientRect().top")
            .await
            .as_f64()
            .unwrap()
    };
    let before = top().await;
    browser.type_into("#rows-80 [value=retry]", &ENTER.to_string()).await;
    browser.shows("#notice", "1 message retried").await;
    assert!((top().await - before).abs() < 50.0, "the reader keeps their place");

    for selector in ["#rows-79 [type=checkbox]", "#rows-78 [type=checkbox]", "#selection summary"] {
        browser.click(selector).await;
    }
    browser.type_into("#rows-78 [type=checkbox]", &ENTER.to_string()).await;
    assert_eq!(
        browser.evaluate("document.activeElement.name").await,
        "reason",
        "Enter on a box presses no button"
    );
    browser.type_into("#selection [name=reason]", "duplicates").await;
    browser.shows("#selection [value=discard]", "Delete 2 for good").await;
    browser.click("#selection [value=discard]").await;
    browser.shows("#notice", "2 messages discarded").await;

    // One that was counted is retried, and another dies: only the rest are discarded.
    browser.click("#discard-all").await;
    browser.shows("#confirm", "Discard 117 messages?").await;
    let swap = "UPDATE outbox SET state = 1, last_error = NULL WHERE id = 120;
                UPDATE outbox SET state = 2, last_error = 'the endpoint answered 422 Unprocessable Entity' WHERE id IN (80, 122)";
    db.sql(swap).await;
    browser.shows("#rows-122", "dead").await;
    assert_eq!(
        browser.shows("#confirm [value=discard]", "").await,
        "Discard 117",
        "a refresh leaves the count alone"
    );
    db.sql("UPDATE outbox SET state = 1, last_error = NULL WHERE id = 122").await;
    browser.click("#confirm [value=discard]").await;
    browser.shows("#notice", "116 messages discarded: deleted for good. 1 had moved on").await;
    assert_eq!(db.count("outbox WHERE id IN (80, 120, 122)").await, 3);

    browser.click("nav a").await;
    browser.shows("#groups", "1 message").await;
    browser.click("#groups a").await;
    browser.click("#retry-all").await;
    browser.shows("#confirm", "Retry 1 message?").await;
    browser.click("#confirm [value=retry]").await;
    browser.shows("#notice", "1 message retried").await;
    browser.click("nav a").await;
    browser.type_into("#pause [name=topic]", &format!("t{ENTER}")).await;
    browser.shows("#troubles", "The topic t is paused.").await;
    let ours = ["discard 0", "retry 1", "discard 2 (duplicates)", "discard 116", "retry 1", "pause 1"]
        .map(|line| format!("token by dashboard: {line}"));
    assert_eq!(record(&db, "").await[2..], ours);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn a_consumer_is_repaired_in_the_browser_through_an_outage() {
    let db = Db::new(Kind::Postgres).await;
    let endpoint = Endpoint::start().await;
    let browser = Browser::start().await;
    endpoint.refuse("poison", 422);
    db.receive("shipping", [Event::new("any id/1", "orders").with_payload("poison")]).await;
    let _running = [
        format!("consume --consumer shipping --publish {}", endpoint.url),
        "relay --publish stdout:".to_owned(),
    ]
    .map(|line| db.spawn(&line));
    let link = Proxy::start(&address_of(&db.url)).await.unwrap();
    let dashboard =
        db.spawn(&format!("dashboard {LISTEN} --database {}", with_address(&db.url, link.address())));
    let front = Proxy::start(&address_of(&dashboard.url().await)).await.unwrap();
    browser.open(&format!("http://{}", front.address())).await;
    browser.shows("#verdict", "Trouble in 1 of 2.").await;
    let worst = browser.shows("tbody tr", "1 dead").await;
    assert!(worst.contains("outbox/shipping") && worst.contains("On orders"), "{worst}");
    browser.click("a.name").await;
    browser.shows("#rows", "(hidden)").await;
    browser.type_into("[name=token]", "ses").await;

    link.cut();
    browser.shows("#verdict", "The database cannot be read.").await;
    link.restore();
    browser.shows("#verdict", "1 dead").await;
    front.cut();
    browser.shows("#alarm", "does not answer").await;
    front.restore();
    browser.shows("html:not(.offline) #verdict", "1 dead").await;

    assert_eq!(
        browser.evaluate("document.activeElement.value").await,
        "ses",
        "refreshes keep the focus and the typing"
    );
    browser.unlock("ame").await;
    browser.shows("#rows", "any id/1").await;
    endpoint.answer(|_| 200);
    browser.click("#rows tbody [value=retry]").await;
    assert_eq!(texts(&endpoint.receives(1).await), ["poison"]);
    assert_eq!(record(&db, "--consumer shipping").await, ["token by dashboard: retry 1"]);
}

/// Serves `target` under `/ops/`, and changes the `Host`, as nginx does by default.
async fn reverse_proxy(target: String) -> String {
    let forward = async move |request: Request| {
        let (mut head, body) = request.into_parts();
        let path =
            head.uri.to_string().strip_prefix("/ops").expect("every link stays under the prefix").to_owned();
        head.headers.remove("host");
        let request = http_client().request(head.method, target + &path).headers(head.headers);
        let answer = request.body(to_bytes(body, usize::MAX).await.unwrap()).send().await.unwrap();
        let mut response = Response::builder().status(answer.status());
        *response.headers_mut().unwrap() = answer.headers().clone();
        response.body(Body::from(answer.bytes().await.unwrap())).unwrap()
    };
    serve(axum::Router::new().fallback(forward)).await + "/ops"
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs Chromium; run dev/test"]
async fn the_mask_holds_in_a_phones_browser_behind_a_reverse_proxy() {
    let db = Db::new(Kind::Sqlite).await;
    let endpoint = Endpoint::start().await;
    let browser = Browser::start().await;
    endpoint.answer(|_| 422);
    db.enqueue([
        Message::new("t".repeat(200), "secret payload").key("secret key"),
        Message::new("t", "").key("secret key"),
    ])
    .await;
    db.run(&format!("relay --publish {} --until-empty", endpoint.url)).await.ok();
    let mask = |kind, _: &str| if kind == Sensitive::Key { "a key" } else { "an error" }.to_owned();
    let dashboard = Dashboard::new(db.admin()).token("sesame").mask(mask).into_router();
    let url = reverse_proxy(serve(axum::Router::new().nest("/admin/outbox", dashboard)).await).await
        + "/admin/outbox";
    let phone = json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false});
    browser
        .call(
            "/goog/cdp/execute",
            Some(json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": phone})),
        )
        .await;
    browser.open(&url).await;
    browser.unlock("sesame").await;

    for (link, section, text) in [
        ("nav a", "#rows", "an error"),
        ("#groups a", "#filter", "Error: an error"),
        ("a.key", "#blocker", "a key"),
        ("#rows header a", "#filter", "Key: a key"),
        ("nav [href*=audit]", "#audit", "Nothing yet"),
        ("nav [href*=messages]", "#rows", "an error"),
        ("a.id", "#detail", "masked"),
    ] {
        browser.click(link).await;
        browser.shows(section, text).await;
        let source = browser.evaluate("location.href + document.body.innerHTML").await.to_string();
        assert!(!source.contains("secret") && !source.contains("Unprocessable"), "{source}");
        let overflow = browser
            .evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")
            .await;
        assert_eq!(overflow, 0, "after {link}");
    }
    browser.click("[value=reveal]").await;
    browser.shows("#detail", "secret payload").await;
    browser.click("nav [href*=audit]").await;
    browser.shows("#audit", "reveal").await;
    browser.call("/back", Some(json!({}))).await;
    browser.shows("#message", "secret key").await;
    assert_eq!(record(&db, "").await, ["token by dashboard: reveal 1"]);
}
