//! What a request may see and do.

use axum::Extension;
use txoutbox::Message;
use txoutbox::admin::Action;
use txoutbox::dashboard::{Dashboard, Sensitive, User};

use super::{get, post, record};
use crate::support::{Db, Endpoint, Kind, SECOND, http_client, serve};

#[tokio::test(flavor = "multi_thread")]
async fn the_hook_masks_errors_and_the_charts_show_the_backlog() {
    let db = Db::new(Kind::Sqlite).await;
    db.sql("INSERT INTO outbox (topic, headers) VALUES ('t', '[]')").await;
    db.drain().await;
    db.fill("t", 0..7, 1).await;
    let dashboard = Dashboard::new(db.admin()).token("sesame").mask(|kind, _| format!("a masked {kind:?}"));
    let page = get(&serve(dashboard.into_router()).await, "sesame").await;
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
    let post_as_seen = |path: &str, action: &str, state: &str| {
        let request = http_client()
            .post(format!("{base}{path}"))
            .header("content-type", "application/x-www-form-urlencoded");
        request.body(format!("action={action}&event_id={id}&row={state}+{id}"))
    };
    let post = |path: &str, action: &str| post_as_seen(path, action, "dead");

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
    let revealing =
        post(&format!("/admin/outbox?id={id}"), "reveal").bearer_auth("sesame").header("origin", &base);
    let redirect = revealing.send().await.unwrap();
    let location = redirect.headers()["location"].to_str().unwrap();
    let revealed = get(&format!("{base}/admin/outbox{location}"), "sesame").await;
    let of_published = |action| post_as_seen("/admin/outbox", action, "published").bearer_auth("sesame");
    assert!(["secret payload", "secret key", "secret value"].iter().all(|text| revealed.contains(text)));
    assert_eq!((send(with_token("retry")).await.0, db.drain().await.len()), (303, 1));
    assert_eq!((send(of_published("replay")).await.0, db.drain().await.len()), (303, 1));
    assert_eq!((send(of_published("discard")).await.0, db.count("outbox").await), (303, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cookie_is_not_the_token_and_a_link_makes_no_notice() {
    let db = Db::new(Kind::Sqlite).await;
    let url = serve(Dashboard::new(db.admin()).token("sesame").into_router()).await;
    let unlocked = post(&url, "action=unlock&token=sesame%0D%0A").send().await.unwrap();
    let cookie = unlocked.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().to_owned();
    assert!(!cookie.contains("sesame") && !cookie.contains("736573616d65"), "{cookie}");
    let pause = async |cookie: &str| {
        post(&url, "action=pause&topic=t").header("cookie", cookie).send().await.unwrap().status()
    };
    assert_eq!(pause(&cookie).await, 303);
    assert_eq!(pause(&cookie.replacen('=', "=9", 1)).await, 403, "a pass cannot be made up");
    post(&url, "action=lock").header("cookie", &cookie).send().await.unwrap();
    assert_eq!(pause(&cookie).await, 403, "a copy ends with the lock");
    assert!(!get(&format!("{url}?done=discarded"), "sesame").await.contains("id=\"notice\""));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_names_its_user_and_a_form_sent_twice_acts_once() {
    let db = Db::new(Kind::Sqlite).await;
    let id = db.enqueue([Message::new("t", "")]).await[0];
    db.drain().await;
    let user = User::reader("support").may([Action::Replay]);
    let url = serve(Dashboard::new(db.admin()).token("sesame").into_router().layer(Extension(user))).await;
    let send = async |action| {
        let form = format!("once=1&action={action}&row=published+{id}&reason=lost");
        post(&url, &form).bearer_auth("sesame").send().await.unwrap().status()
    };
    assert_eq!(send("discard").await, 403);
    for sent in [1, 0] {
        assert_eq!((send("replay").await.as_u16(), db.drain().await.len()), (303, sent));
    }
    assert_eq!(record(&db, "").await, ["support by dashboard: replay 1 (lost)"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_takes_named_tokens_and_refuses_a_shared_one() {
    let db = Db::new(Kind::Sqlite).await;
    let config = |second: &str| {
        let tokens = format!(
            "[{{ name = 'ops', token = 'one' }}, {{ name = 'audit', token = '{second}', read_only = true }}]"
        );
        format!(
            "dashboard --listen 127.0.0.1:0 --config {}",
            db.file("outbox.toml", &format!("dashboard_tokens = {tokens}"))
        )
    };
    db.run(&config("one")).await.fails(2, "give each its own");
    let dashboard = db.spawn(&config("two"));
    let url = dashboard.url().await;
    for (token, status) in [("two", 403), ("one", 303)] {
        assert_eq!(
            post(&url, "action=pause&topic=t").bearer_auth(token).send().await.unwrap().status(),
            status
        );
    }
    assert!(get(&format!("{url}?view=audit"), "two").await.contains(">ops<"));
    assert!(get(&format!("{url}?view=audit"), "none").await.contains("Unlock first"));
    dashboard.stop().await.ok();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_is_found_as_typed_or_else_trimmed_and_leads_to_its_consumer() {
    let db = Db::new(Kind::Sqlite).await;
    let ids = db.enqueue([" a", "a"].map(|key| Message::new("t", "").key(key))).await;
    db.run("relay --publish inbox:shipping --until-empty").await.ok();
    let url = serve(Dashboard::new(db.admin()).token("sesame").into_router()).await;
    for (typed, id) in [("+a", ids[0]), ("a+", ids[1])] {
        let page = get(&format!("{url}?find={typed}"), "sesame").await;
        assert!(
            page.contains(&format!("?id={id}&#38;outbox=outbox%2Fshipping\"><bdi>shipping: pending")),
            "{page}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_token_from_a_file_admits_its_user() {
    let db = Db::new(Kind::Sqlite).await;
    let token = txoutbox::dashboard::Token::new("sesame\r\n", User::reader("auditor"));
    let url = serve(Dashboard::new(db.admin()).named_token(token).into_router()).await;
    assert!(get(&url, "sesame").await.contains("auditor") && !get(&url, "barley").await.contains("auditor"));
}
