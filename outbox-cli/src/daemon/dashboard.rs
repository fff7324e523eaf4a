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
    let mut opened = Vec::new();
    // Also while it starts, which can wait for a secret's command.
    let result = tokio::select! {
        biased;
        () = signals::termination()? => Ok(()),
        served = open_and_serve(&all, &mut opened) => served,
    };
    for pages in opened {
        pages.database.pools.close().await;
    }
    result
}

async fn open_and_serve(all: &[Settings], opened: &mut Vec<Arc<Pages>>) -> Result<()> {
    let Some(process @ Settings { listen: Some(address), .. }) = all.first() else {
        return Err(usage("give --listen host:port, like 127.0.0.1:9090"));
    };
    let mut shown = Vec::new();
    let mut searches = JoinSet::new();
    for settings in all {
        let pages = Arc::new(Pages::new(settings).await?);
        pages.database.check_file_exists()?;
        let (found, matches) = watch::channel(Matches::default());
        if let Some(pattern) = settings.pattern() {
            searches.spawn(keep_searching(Arc::clone(&pages), pattern.to_owned(), found));
        }
        opened.push(Arc::clone(&pages));
        shown.push((pages, matches));
    }
    let routes = pages::routes(process, move || {
        shown.iter().map(|(pages, matches)| (Arc::clone(pages), matches.borrow().clone())).collect()
    });
    Ok(axum::serve(listen::bind(address).await?, routes.route("/healthz", get(async || "ok\n"))).await?)
}

async fn keep_searching(pages: Arc<Pages>, pattern: String, found: watch::Sender<Matches>) -> Infallible {
    loop {
        match search(&pages.database, &pattern).await {
            Ok(tables) => drop(found.send_replace(Matches { tables, fault: None })),
            // Visitors see the fault, so the server's own words go only to the log.
            Err(error) => found.send_modify(|matches| {
                if matches.fault.replace("cannot search for outboxes; see the log".to_owned()).is_none() {
                    tracing::warn!(
                        pattern,
                        error = format!("{error:#}"),
                        "cannot search for outboxes; retrying"
                    );
                }
            }),
        }
        sleep(SEARCH_INTERVAL).await;
    }
}
