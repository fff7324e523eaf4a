//! `outbox dashboard`: the pages alone, for relays and consumers that run elsewhere.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use axum::routing::get;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::pages::{self, Pages, Shown};
use super::search::{self, Search};
use super::{listen, signals};
use crate::config::Settings;
use crate::error::usage;

pub(crate) async fn serve(all: Vec<Settings>) -> Result<()> {
    let mut opened = Vec::new();
    // A signal ends the start too, which can wait for a secret's command.
    let result = tokio::select! {
        biased;
        () = signals::termination()? => Ok(()),
        served = open_and_serve(&all, &mut opened) => served,
    };
    for pages in opened {
        pages.database.close().await;
    }
    result
}

async fn open_and_serve(all: &[Settings], opened: &mut Vec<Arc<Pages>>) -> Result<()> {
    let no_address = || usage("give --listen host:port, like 127.0.0.1:9090");
    let process = all.first().ok_or_else(no_address)?;
    let address = process.serving.listen.as_ref().ok_or_else(no_address)?;
    let mut entries = Vec::new();
    let mut searches = JoinSet::new();
    for settings in all {
        let pages = Arc::new(Pages::new(settings).await?);
        pages.database.server.check_exists()?;
        let search = settings.pattern().map(|pattern| Arc::new(Search::new(pattern, &pages.database)));
        if let Some(search) = &search {
            searches.spawn(keep_searching(Arc::clone(search)));
        }
        opened.push(Arc::clone(&pages));
        entries.push((pages, search));
    }
    let shown = move || entries.iter().map(|(pages, search)| Shown::new(pages, search.as_deref())).collect();
    let routes = pages::routes(process, shown).route("/healthz", get(async || "ok\n"));
    Ok(axum::serve(listen::bind(address).await?, routes).await?)
}

async fn keep_searching(search: Arc<Search>) -> Infallible {
    loop {
        search.next().await;
        sleep(search::INTERVAL).await;
    }
}
