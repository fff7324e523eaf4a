//! The database's clock is set back. Times that were written before then lie that much further ahead.

use txoutbox::store::{Change, Lease, Read, Shards};
use txoutbox::{Event, Store};

use crate::support::{Db, Endpoint, SECOND};

async fn a_killed_process_leaves_nothing_waiting_for_the_clock(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let hour = 3600 * SECOND;
    db.fill("t", 0..100, 50).await;
    db.enqueue([txoutbox::Message::new("t", "scheduled").deliver_after(hour)]).await;
    db.receive("c", (0..100).map(|n| Event::new(n.to_string(), "t").with_key((n % 50).to_string()))).await;
    for store in [db.store(), Box::new(db.received("c").store())] {
        store.lease(Some(&Lease::new("killed", Shards::ALL, hour))).await.unwrap();
        let first = store.fresh(&Read::new(Shards::ALL, 1)).await.unwrap()[0].reference;
        store
            .settle(&[(first, Change::Retry { after: hour, counted: true, error: "no".into() })])
            .await
            .unwrap();
    }
    let commands = ["relay", "consume --consumer c"];
    for process in
        commands.map(|command| db.spawn(&format!("{command} --publish {} --until-empty", endpoint.url)))
    {
        process.wait().await.ok();
    }
    assert_eq!((endpoint.events().len(), db.status().await.backlog.scheduled), (200, 1));
}
on!([postgres, mysql, mariadb, sqlite]: a_killed_process_leaves_nothing_waiting_for_the_clock);
