//! Which streams hold a source's subjects.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_nats::jetstream::Context;
use async_nats::jetstream::stream::Stream;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use txoutbox_core::BoxError;
use txoutbox_core::consumer::Subscription;

use crate::names::Names;
use crate::stored;

/// A request that the user has no right to gets no answer, and the other streams wait meanwhile.
const WAIT: Duration = Duration::from_secs(2);
/// To find copies, every stream of the account is listed.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);
/// Replicas answer their leader every second.
const REPLICA_SILENCE: Duration = Duration::from_secs(3);

/// Finds the streams of one subject.
pub(crate) struct Discovery {
    pub subject: String,
    /// The streams that take the subject from publishers.
    listeners: Vec<String>,
    /// Mirrors and sourced streams. They are read only where there is no listener, whose messages they would repeat.
    copies: Vec<String>,
    searched_at: Option<Instant>,
    /// Why there may be copies that were not found.
    pub search_error: Option<String>,
}

impl Discovery {
    pub(crate) fn new(subject: String) -> Self {
        Self { subject, listeners: Vec::new(), copies: Vec::new(), searched_at: None, search_error: None }
    }

    pub(crate) fn streams(&self) -> &[String] {
        if self.listeners.is_empty() { &self.copies } else { &self.listeners }
    }

    pub(crate) async fn refresh(
        &mut self,
        context: &Context,
        names: &Names,
        subscription: &Subscription,
    ) -> Result<(), BoxError> {
        match ask(context, "STREAM.NAMES", json!({ "subject": self.subject })).await {
            Ok(mut answer) => {
                self.listeners =
                    serde_json::from_value::<Option<_>>(answer["streams"].take())?.unwrap_or_default();
            }
            // A stream goes on while its cluster elects the leader that answers this.
            Err(_) if !self.streams().is_empty() => return Ok(()),
            Err(error) => return Err(error),
        }
        if self.listeners.is_empty() && self.searched_at.is_none_or(|at| at.elapsed() >= SEARCH_INTERVAL) {
            self.search_error =
                self.search(context, names, subscription).await.err().map(|it| it.to_string());
            self.searched_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn search(
        &mut self,
        context: &Context,
        names: &Names,
        subscription: &Subscription,
    ) -> Result<(), BoxError> {
        let all = list_copies(context).await?;
        let holds = async |copy: &CopyingStream| -> Result<bool, BoxError> {
            Ok(self.copies.contains(&copy.name)
                || timeout(WAIT, stored::next(context, &copy.name, &self.subject, 1)).await??.is_some())
        };
        let answers = join_all(all.iter().map(holds)).await;
        let holders = all.iter().zip(&answers).filter(|(_, holds)| matches!(holds, Ok(true)));
        let holders = BTreeMap::from_iter(holders.map(|(copy, _)| (&copy.name, copy)));

        let mut copies = Vec::new();
        let mut mirrored = BTreeSet::new();
        for copy in holders.values() {
            let mut repeats = copy
                .mirror_of
                .as_ref()
                .is_some_and(|origin| holders.contains_key(origin) || !mirrored.insert(origin));
            // A sourced stream numbers the messages anew, so it cannot stand in for one that is gone for a while.
            for origin in &copy.sources {
                repeats |= holders.contains_key(origin)
                    || names.was_read(origin, &self.subject, subscription).await?;
            }
            copies.extend((!repeats).then(|| copy.name.clone()));
        }
        self.copies = copies;
        answers.into_iter().try_for_each(|answer| answer.map(drop))
    }
}

struct CopyingStream {
    name: String,
    mirror_of: Option<String>,
    sources: Vec<String>,
}

async fn list_copies(context: &Context) -> Result<Vec<CopyingStream>, BoxError> {
    let origin =
        |source: &Value| Some(origin_name(source["name"].as_str()?, source["external"]["api"].as_str()));
    let mut copies = Vec::new();
    let mut offset = 0;
    loop {
        let page = ask(context, "STREAM.LIST", json!({ "offset": offset })).await?;
        let streams = page["streams"].as_array().map_or(&[][..], Vec::as_slice);
        for config in streams.iter().map(|stream| &stream["config"]) {
            let copy = CopyingStream {
                name: config["name"].as_str().unwrap_or_default().to_owned(),
                mirror_of: origin(&config["mirror"]),
                sources: config["sources"].as_array().into_iter().flatten().filter_map(origin).collect(),
            };
            copies.extend((copy.mirror_of.is_some() || !copy.sources.is_empty()).then_some(copy));
        }
        offset += streams.len() as u64;
        if streams.is_empty() || offset >= page["total"].as_u64().unwrap_or_default() {
            return Ok(copies);
        }
    }
}

/// The stream whose sequence numbers and times `stream` has: itself, unless it is a mirror.
pub(crate) fn origin(stream: &Stream) -> String {
    let config = &stream.cached_info().config;
    match &config.mirror {
        Some(mirror) => origin_name(&mirror.name, mirror.external.as_ref().map(|it| it.api_prefix.as_str())),
        None => config.name.clone(),
    }
}

/// Streams of other accounts and domains can share a name.
fn origin_name(name: &str, api: Option<&str>) -> String {
    api.map_or_else(|| name.to_owned(), |api| format!("{name}@{api}"))
}

/// A node that has lost its cluster answers with an error.
async fn ask(context: &Context, api: &'static str, request: Value) -> Result<Value, BoxError> {
    let answer = timeout(WAIT, context.request::<_, _, Value>(api, &request)).await;
    let answer = answer.map_err(|_| format!("no answer from $JS.API.{api}"))??;
    match answer["error"]["description"].as_str() {
        Some(error) => Err(error.into()),
        None => Ok(answer),
    }
}

/// Fails on a node that is cut off from the stream's majority. Such a node still sends heartbeats, and if it
/// led the stream, it answers as the leader for 10 to 20 s more.
pub(crate) async fn stream_with_majority(context: &Context, name: &str) -> Result<Stream, BoxError> {
    let stream = timeout(WAIT, context.get_stream(name)).await;
    let stream = stream.map_err(|_| format!("no answer from $JS.API.STREAM.INFO.{name}"))??;
    if let Some(cluster) = &stream.cached_info().cluster {
        let silent = cluster.replicas.iter().filter(|replica| replica.active > REPLICA_SILENCE).count();
        if cluster.leader.is_none() || 2 * silent > cluster.replicas.len() {
            return Err(format!("this node reaches no majority of the replicas of {name}").into());
        }
    }
    Ok(stream)
}
