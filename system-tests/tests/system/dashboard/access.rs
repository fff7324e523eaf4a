//! The dashboard, over HTTP and in Chromium.

use serde_json::{Value, json};
use txoutbox::Message;
use txoutbox::dashboard::{Dashboard, Sensitive};

use crate::support::{Db, Endpoint, Kind, Process, SECOND, eventually, http_client, serve, texts};

/// Headless Chromium, driven by the WebDriver protocol.
struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    async fn start() -> Self {
        let driver = Process::spawn(
            tokio::process::Command::new("sh")
                .args(["-c", "exec chromedriver --port=0 >&2"])
                .kill_on_drop(true),
        );
        driver.logs("successfully on port ").await;
        let port =
            driver.log().split("successfully on port ").nth(1).unwrap().split('.').next().unwrap().to_owned();
        // Over a pipe, Chromium ends with its driver.
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
                     --disable-sync --remote-debugging-pipe --window-size=1240,1080";
        let mut flags: Vec<_> = flags
            .split_whitespace()
            .chain(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
            .collect();
        if std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").unwrap()) == 0 {
            flags.push("--no-sandbox");
        }
        let mut browser = Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let capabilities = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}, "timeouts": {"implicit": 60_000}}}});
        browser.session +=
            &format!("/{}", browser.call("", Some(capabilities)).await["sessionId"].as_str().unwrap());
        browser
    }

    async fn call(&self, path: &str, body: Option<Value>) -> Value {
        let url = format!("{}{path}", self.session);
        let request = body
            .map_or_else(|| http_client().get(&url), |body| http_client().post(&url).body(body.to_string()));
        let reply: Value =
            serde_json::from_str(&request.send().await.unwrap().text().await.unwrap()).unwrap();
        assert!(reply["value"]["error"].is_null(), "{path}: {reply}");
        reply["value"].clone()
    }

    async fn open(&self, url: &str) {
        self.call("/url", Some(json!({"url": url}))).await;
    }

    /// Waits for the element, then asks something of it.
    async fn on(&self, selector: &str, action: &str, body: Option<Value>) -> Value {
        let found = self.call("/element", Some(json!({"using": "css selector", "value": selector}))).await;
        self.call(
            &format!(
                "/element/{}/{action}",
                found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
            ),
            body,
        )
        .await
    }

    async fn click(&self, selector: &str) {
        self.on(selector, "click", Some(json!({}))).await;
    }

    async fn text(&self, selector: &str) -> String {
        self.on(selector, "text", None).await.as_str().unwrap().to_owned()
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs a server; run dev/test"]
async fn an_incident_is_found_and_repaired_in_the_browser() {
    let (db, endpoint, browser) =
        (Db::new(Kind::Postgres).await, Endpoint::start().await, Browser::start().await);
    endpoint.refuse("poison", 422);
    let relay =
        db.spawn(&format!("relay --publish {} --listen 127.0.0.1:0 --dashboard-token sesame", endpoint.url));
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
    assert_eq!(browser.text("#verdict").await, "1 dead, and 2 held behind a failure.");
    assert!(browser.text("#rows").await.contains("422") && browser.text("#rows .waiting").await == "2");
    browser.on("[name=token]", "value", Some(json!({"text": "sesame"}))).await;
    browser.click("[value=unlock]").await;
    browser.text("[value=lock]").await;
    browser.click("a.id").await;
    assert_eq!(browser.text("#detail pre").await, "6 bytes, masked.");
    browser.click("[value=reveal]").await;
    assert_eq!(browser.text("#detail:not(:has(button)) pre").await, "poison");

    endpoint.answer(|_| 200);
    browser.click("[value=retry]").await;
    assert!(browser.text("[role=status]").await.contains("sent again"));
    assert_eq!(texts(&endpoint.receives(4).await), ["first", "poison", "third", "fourth"]);
    eventually("the metric falls", async || relay.metric("outbox_oldest_pending_seconds").await == 0.0).await;
    browser.open(&relay.url().await).await;
    assert_eq!(browser.text("#verdict").await, "Messages are flowing.");
    http_client().delete(&browser.session).send().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hook_masks_errors_and_the_charts_show_the_backlog() {
    let db = Db::new(Kind::Sqlite).await;
    db.sql("INSERT INTO outbox (topic, headers) VALUES ('t', '[]')").await;
    db.drain().await;
    db.fill("t", 0..7, 1).await;
    let dashboard = Dashboard::new(db.admin()).mask(|kind, _| format!("a masked {kind:?}"));
    let page =
        http_client().get(serve(dashboard.into_router()).await).send().await.unwrap().text().await.unwrap();
    assert!(page.contains("a masked Error") && !page.contains("object of strings"), "{page}");
    assert!(page.contains("Pending messages, peak 7"), "{page}");
}

#[tokio::test(flavor = "multi_thread")]
async fn under_a_prefix_it_masks_escapes_and_refuses_strangers() {
    let db = Db::new(Kind::Sqlite).await;
    let message =
        Message::new("<script>topic", "secret payload").key("secret key").header("<b>name", "secret value");
    let id = db.enqueue([message]).await[0];
    let refusing = Endpoint::start().await;
    db.run(&format!("relay --publish {} --until-empty", refusing.url)).await.ok();
    let dashboard = |token: &str| {
        let dashboard = with_pool!(db, |outbox, pool| Dashboard::new(outbox.store(pool.clone())));
        dashboard
            .token(token)
            .mask(|kind, text| if kind == Sensitive::Key { "masked".into() } else { text.into() })
            .into_router()
    };
    let base =
        serve(axum::Router::new().nest("/admin/outbox", dashboard("sesame")).nest("/open", dashboard("")))
            .await;
    let send = async |request: reqwest::RequestBuilder| {
        let response = request.timeout(60 * SECOND).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    let post = |path: &str, action: &str| {
        let request = http_client()
            .post(format!("{base}{path}"))
            .header("content-type", "application/x-www-form-urlencoded");
        request.body(format!("action={action}&event_id={id}"))
    };

    for query in [String::new(), format!("?find={id}"), "?find=%22%3E%3Cscript%3E".to_owned()] {
        let (status, page) =
            send(http_client().get(format!("{base}/admin/outbox{query}")).bearer_auth("sesame")).await;
        assert!(status == 200 && page.contains("script&#62;topic"), "{page}");
        assert!(
            ["secret", "<script", "<b>name", "://", "href=\"/"].iter().all(|text| !page.contains(text)),
            "{page}"
        );
    }
    let with_token = |action| post("/admin/outbox", action).bearer_auth("sesame");
    for action in ["reveal", "retry", "discard", "replay"] {
        let strangers = [
            post("/admin/outbox", action),
            post("/admin/outbox", action).bearer_auth("guess"),
            post("/open", action).header("cookie", "outbox_token_6f7574626f78="),
            with_token(action).header("sec-fetch-site", "same-site"),
            with_token(action).header("origin", "http://elsewhere.example"),
        ];
        for request in strangers {
            assert_eq!(send(request).await.0, 403);
        }
    }
    let revealed = send(with_token("reveal").header("origin", &base)).await.1;
    assert!(["secret payload", "secret key", "secret value"].iter().all(|text| revealed.contains(text)));
    assert_eq!((send(with_token("retry")).await.0, db.drain().await.len()), (303, 1));
    assert_eq!((send(with_token("replay")).await.0, db.drain().await.len()), (303, 1));
    assert_eq!((send(with_token("discard")).await.0, db.count("outbox").await), (303, 0));
}
