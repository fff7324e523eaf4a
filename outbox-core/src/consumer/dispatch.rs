//! Gives each event to its handler.

use std::collections::HashSet;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::calls::{call, outage};
use super::effect::{Effect, Manner, Waiters};
use super::handler_error::HandlerError;
use super::input::States;
use super::route::{self, Body, Calling, Route, Setting, Step};
use super::subscription::Subscription;
use super::transactor::{Routed, Transactor, stopped};
use super::unhandled::Unhandled;
use crate::engine::Delivery;
use crate::{Event, Inbox, PublishError};

pub(super) struct Dispatch<I: Inbox> {
    pub transactor: Transactor<I>,
    /// It knows the consumer's identity.
    pub subscription: Subscription,
    pub routes: Vec<Route<I::Transaction>>,
    pub states: States,
    pub unhandled: Unhandled,
    pub call_timeout: Duration,
    /// Many calls can end at once, and their transactions must not take the whole pool.
    pub second_steps: Semaphore,
}

type Sorted<'a, Tx> = (Vec<Routed<'a, Tx>>, Vec<&'a Event>);

impl<I: Inbox> Dispatch<I> {
    fn route_of(&self, event: &Event) -> Option<(usize, &Route<I::Transaction>)> {
        route::find(&self.routes, event).map(|place| (place, &self.routes[place]))
    }

    /// The events that have a handler, and those that have none. It fails if one of several must go alone, which shows only now
    /// if a layer has changed its type.
    fn route<'a>(&'a self, deliveries: &'a [Delivery]) -> Result<Sorted<'a, I::Transaction>, PublishError> {
        let mut routed = Vec::with_capacity(deliveries.len());
        let mut unhandled = Vec::new();
        for Delivery { event, .. } in deliveries {
            match self.route_of(event) {
                Some((route, Route { body: Body::Step(step), limit: None, .. })) => {
                    routed.push(Routed { route, step, event })
                }
                Some(_) => return Err(PublishError::deferred("it goes alone", Duration::ZERO)),
                None => unhandled.push(event),
            }
        }
        // If no key is there twice, a handler of batches can get all of its events in one call.
        let mut keys = HashSet::new();
        if self.routes.len() > 1
            && deliveries.iter().filter_map(|delivery| delivery.key.as_ref()).all(|key| keys.insert(key))
        {
            routed.sort_by_key(|routed| routed.route);
        }
        Ok((routed, unhandled))
    }

    /// Runs an event whose handler has a rate limit or makes a call. No connection is held while it waits for either.
    async fn apply_alone(
        &self,
        event: &Event,
        (place, route): (usize, &Route<I::Transaction>),
        setting: Setting<'_>,
        waiters: &Waiters<'_>,
    ) -> Result<Option<I::Transaction>, PublishError> {
        if let Some(limit) = route.limit.as_ref().filter(|_| event.check_expiry().is_ok()) {
            limit.admit().await?;
        }
        let routed = |step| vec![Routed { route: place, step, event }];
        let mut kept = None;
        match &route.body {
            Body::Step(step) => self.transactor.commit_all(routed(step), &mut kept, setting, waiters).await?,
            Body::Call(_)
                if !call(self.transactor.received.applied(&[event.id()]))
                    .await
                    .map_err(outage)?
                    .is_empty() =>
            {
                self.transactor.duplicates.increment(1);
            }
            Body::Call(calling) => {
                let step = self.make_call(calling, event, setting, waiters).await?;
                let _turn = self.second_steps.acquire().await;
                let routed = vec![Routed { route: place, step: &step, event }];
                self.transactor.commit_all(routed, &mut kept, setting, waiters).await?;
                self.transactor.let_go(kept.take()).await;
            }
        }
        Ok(kept)
    }

    async fn make_call(
        &self,
        calling: &Calling<I::Transaction>,
        event: &Event,
        setting: Setting<'_>,
        waiters: &Waiters<'_>,
    ) -> Result<Step<I::Transaction>, PublishError> {
        let calling = timeout(self.call_timeout, AssertUnwindSafe(calling(event, setting)).catch_unwind());
        let answered = tokio::select! {
            biased;
            answered = calling => answered,
            () = waiters.all_cancelled() => return Err(stopped()),
        };
        let too_slow =
            |_| PublishError::interrupted(format!("the call did not finish within {:?}", self.call_timeout));
        let answer = answered.map_err(too_slow)?.unwrap_or_else(|_| Err("the handler panicked".into()));
        answer.map_err(|cause| HandlerError::verdict(cause).unwrap_or_else(PublishError::failed))
    }
}

#[async_trait]
impl<I: Inbox + 'static> Effect for Dispatch<I> {
    type Kept = I::Transaction;

    fn manner(&self, event: &Event) -> Manner {
        match self.route_of(event) {
            Some((_, Route { body: Body::Call(_), .. })) => Manner::Call,
            Some((_, Route { limit: Some(_), .. })) => Manner::Alone,
            _ => Manner::InABatch,
        }
    }

    async fn release(&self, kept: Option<I::Transaction>) {
        self.transactor.let_go(kept).await;
    }

    /// A worker must never need two connections at once, so it lets go of the one that it kept before any other call.
    async fn apply(
        &self,
        deliveries: &[Delivery],
        kept: &mut Option<I::Transaction>,
        waiters: &Waiters<'_>,
    ) -> Result<(), PublishError> {
        let identity = self.subscription.known_identity().await.map_err(outage)?;
        let setting = Setting { states: &self.states, identity };
        if let [Delivery { event, .. }] = deliveries
            && self.manner(event) != Manner::InABatch
            && let Some(route) = self.route_of(event)
        {
            self.transactor.let_go(kept.take()).await;
            *kept = self.apply_alone(event, route, setting, waiters).await?;
            return Ok(());
        }
        let (routed, unhandled) = self.route(deliveries)?;
        if !unhandled.is_empty() {
            self.transactor.let_go(kept.take()).await;
            self.unhandled.pass_over(&unhandled).await?;
        }
        self.transactor.commit_all(routed, kept, setting, waiters).await?;
        self.unhandled.count(unhandled.len());
        Ok(())
    }
}
