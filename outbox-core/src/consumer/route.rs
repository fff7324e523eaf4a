//! A handler with its types erased, and the event types that it takes.

use std::sync::Arc;

use futures::future::BoxFuture;
use tracing::Instrument;

use super::handler::{Call, Handler};
use super::handler_error::HandlerError;
use super::input::{Input, States, Supply};
use crate::cause::Handling;
use crate::{BoxError, Event, RateLimit, Result};

/// What every handler of a consumer gets.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub states: &'a States,
    pub identity: &'a Arc<str>,
}

type Running<'a, T> = BoxFuture<'a, Result<T, BoxError>>;

/// Handles some events in a transaction, in their order.
pub(super) type Step<Tx> =
    Box<dyn for<'a> Fn(&'a mut Tx, &'a [&'a Event], Setting<'a>) -> Running<'a, ()> + Send + Sync>;

/// Makes a call, and returns what is left to do in a transaction.
pub(super) type Calling<Tx> =
    Box<dyn for<'a> Fn(&'a Event, Setting<'a>) -> Running<'a, Step<Tx>> + Send + Sync>;

pub(super) enum Body<Tx> {
    Step(Step<Tx>),
    Call(Calling<Tx>),
}

pub(super) struct Route<Tx> {
    /// With none, it takes every type that no other route does.
    pub types: &'static [&'static str],
    pub body: Body<Tx>,
    pub limit: Option<RateLimit>,
    check: fn(&States) -> Result<()>,
}

/// The place of the route that takes an event.
pub(super) fn find<Tx>(routes: &[Route<Tx>], event: &Event) -> Option<usize> {
    let named = |name| routes.iter().position(|route| route.types.contains(&name));
    event.event_type().and_then(named).or_else(|| routes.iter().position(|route| route.types.is_empty()))
}

fn read<K: Input>(event: &Event) -> Result<K, HandlerError> {
    event.check_expiry().map_err(HandlerError::of)?;
    K::read(event).map_err(HandlerError::rejected)
}

fn check_for_one(states: &States, check: fn(Supply<'_>) -> Result<()>) -> Result<()> {
    check(Supply { states, event: Some(&Event::new("", "")) })
}

/// `event` is the one that is handled, unless it is a batch.
fn run<'a, Tx: Send + 'a, C, K: Send + 'a>(
    handler: impl Handler<'a, Tx, C, K> + Send + 'a,
    transaction: &'a mut Tx,
    input: K,
    event: Option<&'a Event>,
    setting: Setting<'a>,
) -> Running<'a, ()> {
    let running = async move {
        let handling = handler.run(transaction, Supply { states: setting.states, event }, input)?;
        handling.await
    };
    Box::pin(Handling::new(setting.identity, "", event).around(running))
}

impl<Tx: Send + 'static> Route<Tx> {
    pub(super) fn each<C, K: Input, H>(handler: H) -> Self
    where
        H: for<'a> Handler<'a, Tx, C, K> + Clone + Send + Sync + 'static,
    {
        let step: Step<Tx> = Box::new(move |transaction, events, setting| {
            let handler = handler.clone();
            Box::pin(async move {
                for &event in events {
                    let input = read::<K>(event)?;
                    run(handler.clone(), transaction, input, Some(event), setting)
                        .instrument(event.span())
                        .await?;
                }
                Ok(())
            })
        });
        Self {
            types: K::TYPES,
            body: Body::Step(step),
            limit: None,
            check: |states| check_for_one(states, H::check),
        }
    }

    pub(super) fn together<C, K: Input, H>(handler: H) -> Self
    where
        H: for<'a> Handler<'a, Tx, C, Vec<K>> + Clone + Send + Sync + 'static,
    {
        let step: Step<Tx> = Box::new(move |transaction, events, setting| {
            let span = events.first().map_or_else(tracing::Span::none, |first| first.span());
            match events.iter().map(|event| read::<K>(event)).collect::<Result<Vec<_>, _>>() {
                Ok(inputs) => {
                    Box::pin(run(handler.clone(), transaction, inputs, None, setting).instrument(span))
                }
                Err(error) => Box::pin(std::future::ready(Err(error.into()))),
            }
        });
        let check = |states: &States| H::check(Supply { states, event: None });
        Self { types: K::TYPES, body: Body::Step(step), limit: None, check }
    }

    pub(super) fn call<C, K: Input, T: Clone + Send + Sync + 'static, F, D, H>(call: F, then: H) -> Self
    where
        F: Call<C, K, T> + Clone + Send + Sync + 'static,
        H: for<'a> Handler<'a, Tx, D, T> + Clone + Send + Sync + 'static,
    {
        let calling: Calling<Tx> = Box::new(move |event, setting| {
            let call = call.clone();
            let then = then.clone();
            let running = async move {
                let calling =
                    call.run(Supply { states: setting.states, event: Some(event) }, read::<K>(event)?)?;
                Ok(second_step(then, calling.await?))
            };
            Box::pin(
                Handling::new(setting.identity, "call", Some(event)).around(running).instrument(event.span()),
            )
        });
        let check = |states: &States| check_for_one(states, F::check).and(check_for_one(states, H::check));
        Self { types: K::TYPES, body: Body::Call(calling), limit: None, check }
    }

    /// Fails if a parameter cannot be supplied.
    pub(super) fn check(&self, states: &States) -> Result<()> {
        (self.check)(states)
    }
}

/// The call has been made, so this runs even if its event has expired since.
fn second_step<Tx: Send + 'static, C, T: Clone + Send + Sync + 'static>(
    handler: impl for<'a> Handler<'a, Tx, C, T> + Clone + Send + Sync + 'static,
    answer: T,
) -> Step<Tx> {
    Box::new(move |transaction, events, setting| {
        let event = events.first().copied();
        let span = event.map_or_else(tracing::Span::none, Event::span);
        Box::pin(run(handler.clone(), transaction, answer.clone(), event, setting).instrument(span))
    })
}
