//! A consumer for each broker. Each acknowledges only after the inbox has committed, and stops at an
//! error without acknowledging, so that the message comes again.

pub mod http;
pub mod kafka;
pub mod nats;
pub mod rabbitmq;
pub mod sqs;

use txoutbox::sqlite::SqliteInbox;
use txoutbox::sqlite::sqlx::{self, SqlitePool};
use txoutbox::{Event, Inbox};

use crate::OrderPaid;

/// Shipping's inbox.
pub type Shipping = SqliteInbox<SqlitePool>;

async fn ship(inbox: &Shipping, event: &Event) -> txoutbox::Result<()> {
    let create_job = sqlx::query("INSERT INTO jobs VALUES (?)").bind(event.json::<OrderPaid>()?.order_id);
    inbox.once("shipping", event.id(), async |tx| create_job.execute(&mut **tx).await).await.map(drop)
}
