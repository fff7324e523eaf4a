//! What an operator is told of one event that has been handled.

use std::time::SystemTime;

use super::{CONSUMER, consume, deliver, publish, skip_all};
use crate::support::{Db, SECOND, http_client};

async fn show_and_the_dashboard_say_what_became_of_it_and_when(db: Db) {
    let db = db.migrated().await;
    let began = SystemTime::now() - SECOND;
    let events = publish(&db, "orders", 5).await;
    deliver(&db, &events[..1]).await;
    skip_all(&db).await;
    let show =
        async |place: usize, options: &str| db.run(&format!("show {} {options}", events[place].id())).await;
    let own = format!("--consumer {CONSUMER} --json");
    assert_eq!(
        show(0, &own).await.json()["state"],
        "skipped",
        "a consumer with no marker at all is asked too"
    );
    deliver(&db, &events[1..2]).await;
    consume(&db).await;
    deliver(&db, &events[2..4]).await;
    // Its handler has committed, and the discard comes before its row is deleted.
    db.received(CONSUMER).mark(&[events[3].id()]).await.unwrap();
    db.run(&format!("discard --consumer {CONSUMER} --state all")).await.ok();
    db.received(CONSUMER).early().note_missing(&[events[4].id()]).await.unwrap();

    let dashboard =
        db.spawn(&format!("dashboard --consumer {CONSUMER} --listen 127.0.0.1:0 --dashboard-token t"));
    let url = dashboard.url().await;
    for (place, state) in ["skipped", "applied", "discarded", "applied"].into_iter().enumerate() {
        let shown = show(place, &own).await.json();
        assert_eq!(shown["state"], state, "{place}");
        let at = shown["handled_at"].as_str().unwrap();
        let time =
            SystemTime::UNIX_EPOCH + at.parse::<jiff::Timestamp>().unwrap().as_duration().unsigned_abs();
        assert!((began..SystemTime::now()).contains(&time), "{at}");
        let of_the_outbox = show(place, "").await.ok();
        assert!(of_the_outbox.contains(&format!("{CONSUMER}: {state} at {at}")), "{of_the_outbox}");
        for field in ["id", "find"] {
            let request =
                http_client().get(format!("{url}/?{field}={}", events[place].id())).bearer_auth("t");
            let page = request.send().await.unwrap().text().await.unwrap();
            assert!(page.contains(&format!("For {CONSUMER}, it was {state} at {}", &at[..10])), "{page}");
        }
    }
    show(4, &own).await.fails(1, "no event");

    deliver(&db, &events[..1]).await;
    assert_eq!(show(0, &own).await.json()["state"], "pending");
    consume(&db).await;
    assert_eq!(show(0, &own).await.json()["state"], "applied");
}

on!([postgres, mysql, mariadb, sqlite]: show_and_the_dashboard_say_what_became_of_it_and_when);
