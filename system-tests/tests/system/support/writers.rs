//! Steady writes to the table `orders`, each with its event.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use txoutbox::Message;

use super::{Db, SECOND};

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Write,
    Rest,
    Stop,
}

pub(crate) struct Writers {
    orders: watch::Sender<Order>,
    tasks: JoinSet<()>,
}

impl Writers {
    /// With `cdc`, every second one deletes its events again, so that they are only in the log, and the others
    /// emit half of theirs.
    pub(crate) fn start(db: &Arc<Db>, topic: &str, count: i64, cdc: bool) -> Self {
        Self::across(db, &[topic], count, cdc)
    }

    /// Each event goes to any of the topics.
    pub(crate) fn across(db: &Arc<Db>, topics: &[&str], count: i64, cdc: bool) -> Self {
        let orders = watch::Sender::new(Order::Write);
        let writers = (0..count).map(|writer| {
            let db = Arc::clone(db);
            let topics = Vec::from_iter(topics.iter().map(ToString::to_string));
            let orders = orders.subscribe();
            async move { write(&db, &topics, writer, cdc, orders).await }
        });
        Self { tasks: writers.collect(), orders }
    }

    pub(crate) fn rest(&self, rests: bool) {
        self.orders.send_replace(if rests { Order::Rest } else { Order::Write });
    }

    pub(crate) async fn stop(&mut self) {
        self.orders.send_replace(Order::Stop);
        timeout(120 * SECOND, std::mem::take(&mut self.tasks).join_all()).await.expect("the writers stop");
    }
}

/// Each writer has keys of its own and numbers that rise, so a key's order is that of its numbers.
async fn write(db: &Db, topics: &[String], writer: i64, cdc: bool, mut orders: watch::Receiver<Order>) {
    let topic = || &topics[fastrand::usize(..topics.len())];
    for first in (writer << 32..).step_by(5) {
        if !orders.wait_for(|order| *order != Order::Rest).await.is_ok_and(|order| *order == Order::Write) {
            return;
        }
        let rows: Vec<_> =
            (first..first + 5).map(|n| (n, format!("w{writer}-{}", fastrand::u8(..40)))).collect();
        let values: Vec<_> = rows.iter().map(|(n, key)| format!("({n}, '{key}')")).collect();
        let attempt = async {
            with_pool!(db, |outbox, pool| {
                let mut transaction = pool.begin().await?;
                let mut sql = format!("INSERT INTO orders VALUES {}", values.join(","));
                if cdc && writer % 2 == 0 {
                    sql += "; DELETE FROM outbox WHERE event_id IN (IDS)";
                }
                let mut ids = Vec::new();
                if cdc && writer % 2 == 1 {
                    for (n, key) in &rows {
                        let function = if fastrand::bool() { "emit" } else { "enqueue" };
                        sql += &format!("; SELECT outbox_{function}('{}', '{n}', '{key}')", topic());
                    }
                } else {
                    let messages = rows.iter().map(|(n, key)| Message::new(topic(), n.to_string()).key(key));
                    ids = outbox.enqueue_all(&mut transaction, messages).await?;
                }
                let ids: Vec<_> = ids.iter().map(|id| format!("'{id}'")).collect();
                sqlx::raw_sql(sqlx::AssertSqlSafe(sql.replace("IDS", &ids.join(","))))
                    .execute(&mut *transaction)
                    .await?;
                sleep(SECOND / 1000 * fastrand::u32(..30)).await;
                if fastrand::u8(..10) == 0 {
                    transaction.rollback().await?
                } else {
                    transaction.commit().await?
                }
            });
            anyhow::Ok(())
        };
        // Whether it committed is for the database to say.
        if attempt.await.is_err() {
            sleep(SECOND / 4).await;
        }
        sleep(SECOND / 30).await;
    }
}

/// The column `n` of each `k`, in the order of the query.
pub(crate) async fn by_key(db: &Db, query: &str) -> BTreeMap<String, Vec<i64>> {
    let mut keys = BTreeMap::<_, Vec<_>>::new();
    for mut row in db.records(query).await {
        keys.entry(row.get("k").unwrap()).or_default().push(row.get("n").unwrap());
    }
    keys
}
