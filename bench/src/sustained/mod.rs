//! Running writers, through a relay and Kafka, to a consumer's committed effect.

mod rig;
pub(crate) mod roles;
mod shop;

use std::time::Duration;

use anyhow::{Result, ensure};
use sqlx::postgres::PgListener;
use tokio::time::{Instant, sleep, timeout_at};

use self::rig::Rig;
use crate::report::Report;

/// Short, so that cleanup and vacuum work as hard as the writers.
const RETENTION: Duration = Duration::from_secs(20);
const MEASURED: Duration = Duration::from_secs(12);
const TIMED: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    NoOutbox,
    Rows,
    RowsWithoutLinks,
    LogOnly,
    Debezium,
    Obix,
    OnceLoop,
}

impl Way {
    fn name(self) -> &'static str {
        [
            "no outbox",
            "txoutbox, rows",
            "rows without links",
            "txoutbox, log-only",
            "Debezium",
            "obix",
            "rows and an inbox.once loop",
        ][self as usize]
    }

    /// Java compiles as it runs.
    fn warm_up(self) -> Duration {
        Duration::from_secs(if self == Self::Debezium { 12 } else { 2 })
    }
}

/// Into Kafka, with no consumer: the rate, and what a message costs the database until its row, if any, is deleted.
pub(crate) async fn into_kafka(report: &mut Report) -> Result<()> {
    let mut bare = (0.0, 0.0);
    for way in [Way::NoOutbox, Way::Rows, Way::LogOnly, Way::Debezium] {
        let mut rig = Rig::start(way, false).await?;
        let name = way.name();
        let mut ends = Vec::new();
        for time in [way.warm_up(), MEASURED] {
            rig.pace(None).await?;
            sleep(time).await;
            rig.stop_writing().await?;
            let sent = async |rig: &Rig, now: &rig::Meters| {
                Ok(way == Way::NoOutbox || rig.topic.length()? as f64 >= now.written)
            };
            let in_kafka = rig.until("Kafka has them all", sent).await?;
            let is_clean = async |rig: &Rig, _: &rig::Meters| {
                Ok(rig.number("SELECT count(*)::float8 FROM outbox").await? == 0.0)
            };
            rig.until("they are cleaned up", is_clean).await?;
            rig.pg.sql("VACUUM outbox").await?;
            ends.push((in_kafka, rig.meters().await?));
        }
        let (_, start) = &ends[0];
        let (in_kafka, end) = &ends[1];
        let messages = end.written - start.written;
        report.rate(&format!("into Kafka: {name}"), messages as u64, (in_kafka.at - start.at).as_secs_f64());
        let cost = (
            (end.seconds[0].1 - start.seconds[0].1) * 1e6 / messages,
            (end.log_bytes - start.log_bytes) / messages,
        );
        if way == Way::NoOutbox {
            bare = cost;
        } else {
            report.add(&format!("a message's processor time in PostgreSQL: {name}"), "µs", cost.0 - bare.0);
            report.add(&format!("a message's log: {name}"), "bytes", cost.1 - bare.1);
        }
    }
    Ok(())
}

async fn warmed_up(way: Way) -> Result<Rig> {
    let mut rig = Rig::start(way, true).await?;
    rig.pace(None).await?;
    rig.until("the first have had their effect", async |_, now| Ok(now.applied > 1000.0)).await?;
    sleep(way.warm_up()).await;
    Ok(rig)
}

/// Reports the rate and each process's cost, and returns the rate.
async fn to_the_effect(report: &mut Report, rig: &mut Rig, name: &str) -> Result<f64> {
    let start = rig.meters().await?;
    sleep(MEASURED).await;
    let end = rig.meters().await?;
    // Of the two ends, the slower counts, so a backlog that comes or goes adds nothing.
    let messages = (end.applied - start.applied).min(end.written - start.written);
    let rate = messages / (end.at - start.at).as_secs_f64();
    report.add(name, "per s", rate);
    for ((process, before), (_, after)) in start.seconds.iter().zip(&end.seconds) {
        report.add(&format!("{name}, {process}"), "µs", (after - before) * 1e6 / messages);
    }
    report.add(&format!("{name}, log"), "bytes", (end.log_bytes - start.log_bytes) / messages);
    rig.settle().await?;
    Ok(rate)
}

pub(crate) async fn with_and_without_links(report: &mut Report) -> Result<()> {
    for (way, name) in [(Way::Rows, "with links"), (Way::RowsWithoutLinks, "without links")] {
        to_the_effect(report, &mut warmed_up(way).await?, &format!("sustained, {name}")).await?;
    }
    Ok(())
}

pub(crate) async fn whole_way(report: &mut Report) -> Result<()> {
    for way in [Way::Rows, Way::LogOnly, Way::Debezium, Way::Obix, Way::OnceLoop] {
        let mut rig = warmed_up(way).await?;
        let name = way.name();
        let rate = to_the_effect(report, &mut rig, &format!("to the effect: {name}")).await?;

        // A notification comes when its transaction has committed.
        rig.pg.sql(
            "CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_notify('effects', NEW.sent::text); RETURN NULL; END $$;
             CREATE TRIGGER tell AFTER UPDATE ON totals FOR EACH ROW WHEN (NEW.k % 7 = 0) EXECUTE FUNCTION tell()",
        )
        .await?;
        for (load, rate) in [("half that rate", rate / 2.0), ("500 a second", 500.0)] {
            let waits = latencies(&mut rig, rate).await?;
            for percentile in [50, 99] {
                report.add(
                    &format!("to the effect: {name}, at {load}, p{percentile}"),
                    "ms",
                    waits[waits.len() * percentile / 100],
                );
            }
        }
    }
    Ok(())
}

/// In milliseconds, sorted. Each runs from before the message is enqueued.
async fn latencies(rig: &mut Rig, rate: f64) -> Result<Vec<f64>> {
    rig.pace(Some(rate)).await?;
    sleep(Duration::from_secs(1)).await;
    let mut listener = PgListener::connect(&rig.pg.url).await?;
    let mut waits = Vec::new();
    listener.listen("effects").await?;
    let end = Instant::now() + TIMED;
    while let Ok(effect) = timeout_at(end, listener.recv()).await {
        waits.push((shop::now_micros() - effect?.payload().parse::<i64>()?) as f64 / 1e3);
    }
    rig.settle().await?;
    ensure!(!waits.is_empty(), "no effect was seen");
    waits.sort_by(f64::total_cmp);
    Ok(waits)
}

/// Ten minutes with marked rows, which give vacuum and cleanup the most to do.
pub(crate) async fn soak(report: &mut Report) -> Result<()> {
    const SIZE: &str = "SELECT sum(pg_total_relation_size(oid))::float8 / 1048576 FROM pg_class WHERE relname LIKE 'outbox%' AND relkind = 'r'";
    let mut rig = warmed_up(Way::Rows).await?;
    let mut before = rig.meters().await?;
    for minute in 1..=10 {
        sleep(Duration::from_secs(60)).await;
        let now = rig.meters().await?;
        report.rate(
            &format!("minute {minute}"),
            (now.applied - before.applied) as u64,
            (now.at - before.at).as_secs_f64(),
        );
        report.add(&format!("minute {minute}, our tables and indexes"), "MiB", rig.number(SIZE).await?);
        before = now;
    }
    rig.settle().await
}
