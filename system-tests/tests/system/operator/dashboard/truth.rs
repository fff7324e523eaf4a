//! The page says what is wrong, though the relay runs in another process.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use txoutbox::admin::{Actor, Entry, Filter, Progress, Repair, Status};
use txoutbox::dashboard::{Dashboard, Listing};
use txoutbox::{Admin, Event, Result, async_trait};

use super::get;
use crate::support::{Db, Endpoint, Kind, Proxy, address_of, eventually, http_client, serve};

async fn says(url: &str, verdict: &str) -> String {
    let mut page = String::new();
    eventually(&format!("the page says {verdict:?}"), async || {
        page = get(url, "").await;
        page.contains(&format!("id=\"verdict\">{verdict}"))
    })
    .await;
    page
}

async fn it_names_a_broker_that_is_down_or_hangs_and_a_pause(db: Db) {
    let db = db.migrated().await;
    let endpoint = Endpoint::start().await;
    let broker = Proxy::start(&address_of(&endpoint.url)).await.unwrap();
    let url = serve(Dashboard::new(db.admin()).into_router()).await;
    says(&url, "No relay is running.").await;
    let _relay = db.spawn(&format!("relay --publish http://{} --publish-timeout 10m", broker.address()));
    says(&url, "Nothing is waiting.").await;
    db.fill("t", 0..50, 5).await;
    assert!(!says(&url, "Messages are flowing.").await.contains("id=\"latency\">–"));

    broker.cut();
    db.fill("t", 50..51, 5).await;
    says(&url, "The broker is unavailable.").await;
    broker.restore();
    db.drained().await;
    db.run("pause t").await.ok();
    says(&url, "The topic t is paused.").await;
    db.run("resume t").await.ok();
    endpoint.answer(|_| Endpoint::HANG);
    db.fill("hung", 0..1, 1).await;
    assert!(
        says(&url, "The broker does not answer.").await.contains("On hung, nothing has been acknowledged")
    );
}

on!([postgres, mariadb]: it_names_a_broker_that_is_down_or_hangs_and_a_pause);

/// Has only the methods that every `Admin` must, counts its countings, and is slow to end a search by topic, or never does.
struct Plain(Box<dyn Admin>, Arc<AtomicU32>);

#[async_trait]
impl Admin for Plain {
    async fn status(&self) -> Result<Status> {
        self.1.fetch_add(1, Relaxed);
        self.0.status().await
    }
    async fn list(&self, filter: &Filter, before: Option<i64>, limit: usize) -> Result<Vec<Entry>> {
        match filter.topic.as_deref() {
            Some("slow") => tokio::time::sleep(Duration::from_millis(500)).await,
            Some(_) => std::future::pending().await,
            None => {}
        }
        self.0.list(filter, before, limit).await
    }
    async fn reveal(&self, by: &Actor, event_id: &str) -> Result<Option<Event>> {
        self.0.reveal(by, event_id).await
    }
    async fn preview(&self, repair: Repair, filter: &Filter) -> Result<u64> {
        self.0.preview(repair, filter).await
    }
    async fn repair_as(
        &self,
        by: &Actor,
        repair: Repair,
        filter: &Filter,
        progress: Progress<'_>,
    ) -> Result<u64> {
        self.0.repair_as(by, repair, filter, progress).await
    }
    async fn set_paused_as(&self, by: &Actor, topic: &str, paused: bool) -> Result<()> {
        self.0.set_paused_as(by, topic, paused).await
    }
    async fn cleanup(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        self.0.cleanup(retention, progress).await
    }
    async fn cleanup_inbox(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        self.0.cleanup_inbox(retention, progress).await
    }
    async fn cleanup_versions(&self, retention: Duration, progress: Progress<'_>) -> Result<u64> {
        self.0.cleanup_versions(retention, progress).await
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn visits_add_no_counting_and_a_slow_search_does_not_hold_its_page() {
    let db = Db::new(Kind::Sqlite).await;
    let countings = Arc::new(AtomicU32::new(0));
    let began = std::time::Instant::now();
    let url =
        serve(Dashboard::new(Plain(db.admin(), Arc::clone(&countings))).token("sesame").into_router()).await;
    for _ in 0..50 {
        says(&url, "No relay").await;
    }
    assert!(u64::from(countings.load(Relaxed)) <= 1 + began.elapsed().as_secs(), "at most one a second");
    let search = http_client().get(format!("{url}?view=messages&topic=t")).header("accept", "text/html");
    assert!(search.send().await.unwrap().text().await.unwrap().contains("Asking the database"));
    // The page asks again in this way, with or without its script.
    let again =
        http_client().get(format!("{url}?view=messages&topic=slow&wait=true")).header("accept", "text/html");
    assert!(again.send().await.unwrap().text().await.unwrap().contains("Nothing matches"));
    assert!(get(&format!("{url}?view=audit"), "sesame").await.contains("keeps no audit trail"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_overview_puts_the_worst_first_and_passes_over_none() {
    let calm = Db::new(Kind::Sqlite).await;
    let paused = Db::new(Kind::Sqlite).await;
    let broken = Db::empty(Kind::Sqlite).await;
    paused.run("pause t").await.ok();
    let listings = [("calm", &calm), ("paused", &paused), ("broken", &broken)]
        .map(|(name, db)| Listing::new(name, db.admin().into()).sleeps(true));
    let listings = [&listings[..], &[Listing::unreadable("lost", "its name is odd")]].concat();
    let url =
        serve(Dashboard::of(move || std::future::ready(listings.clone())).token("sesame").into_router())
            .await;
    let for_a_visitor = says(&url, "Trouble in 3 of 4.").await;
    assert!(for_a_visitor.contains("cannot be read") && !for_a_visitor.contains("does not exist"));
    let page = get(&url, "sesame").await;
    let places = ["does not exist", "Problem: its name is odd", "is paused", "Nothing is waiting"]
        .map(|text| page.find(text).expect(text));
    assert!(places.is_sorted(), "{page}");
}
