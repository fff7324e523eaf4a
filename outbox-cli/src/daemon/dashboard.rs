//! `outbox dashboard`: the pages alone, for relays and consumers that run elsewhere.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use axum::routing::get;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::pages::{self, Matches, Pages};
use super::pattern::{SEARCH_INTERVAL, search};
use super::{listen, signals};
use crate::config::Settings;
use crate::usage;

pub(crate) async fn serve(all: Vec<Settings>) -> Result<()> {
    let address = all.first().and_then(|settings| settings.listen.clone());
    let address = address.ok_or_else(|| usage("give --listen host:port, like 127.0.0.1:9090"))?;
    let (terminated, mut entries, mut searches) = (signals::termination()?, Vec::new(), JoinSet::new());
    for settings in &all {
        let (pages, (found, matches)) =
            (Arc::new(Pages::new(settings).await?), watch::channel(Matches::default()));
        pages.database.check_file_exists()?;
        if let Some(pattern) = settings.pattern() {
            searches.spawn(keep_searching(Arc::clone(&pages), pattern.to_owned(), found));
        }
        entries.push((pages, matches));
    }
    let shown = entries.clone();
    let routes = pages::routes(move || {
        shown.iter().map(|(pages, matches)| (Arc::clone(pages), matches.borrow().clone())).collect()
    });
    let serving = axum::serve(listen::bind(&address).await?, routes.route("/healthz", get(async || "ok\n")));
    tokio::select! { served = serving => served?, () = terminated => {} }
    for (pages, _) in entries {
        pages.database.close().await;
    }
    Ok(())
}

async fn keep_searching(pages: Arc<Pages>, pattern: String, found: watch::Sender<Matches>) -> Infallible {
    loop {
        match search(&pages.database, &pattern).await {
            Ok(tables) => drop(found.send_replace(Matches { tables, fault: None })),
            Err(error) => found.send_modify(|matches| {
                matches.fault = Some(format!("cannot search for outboxes: {error:#}"))
            }),
        }
        sleep(SEARCH_INTERVAL).await;
    }
}
