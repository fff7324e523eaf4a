//! What a handler's parameters can be.

use std::any::{Any, type_name};
use std::ops::Deref;

use serde::de::DeserializeOwned;

use crate::{Error, ErrorKind, Event, Kind, kind};

/// A handler's last parameter: a [`Kind`], that and its [`Event`] in a pair, or just the
/// `Event`, for every type that has no handler of its own.
///
/// Implement it for a payload that is not JSON:
///
/// ```
/// # use txoutbox_core as txoutbox;
/// use txoutbox::Event;
/// use txoutbox::consumer::Input;
///
/// struct Cents(u64);
///
/// impl Input for Cents {
///     const TYPE: Option<&str> = Some("Charged");
///
///     fn read(event: &Event) -> txoutbox::Result<Self> {
///         let bytes = event.payload().map_or(&[][..], |payload| payload);
///         let wrong = |_| txoutbox::Error::new(txoutbox::ErrorKind::InvalidInput, "it is not 8 bytes");
///         Ok(Self(u64::from_be_bytes(bytes.try_into().map_err(wrong)?)))
///     }
/// }
///
/// let event = Event::new("1", "payments").with_payload(250u64.to_be_bytes().to_vec());
/// assert_eq!(Cents::read(&event)?.0, 250);
/// # Ok::<(), txoutbox::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a handler's last parameter",
    note = "that is a type with `#[derive(Kind, Deserialize)]`, that type and `Event` in a pair, or `Event`; `State<_>` comes before it"
)]
pub trait Input: Sized + Send + 'static {
    /// The event type that it is for, or `None` for all others.
    const TYPE: Option<&'static str>;
    /// The event types that it is for, if there are several.
    const TYPES: &'static [&'static str] = Self::TYPE.as_slice();

    /// Reads it. An error makes the event dead.
    fn read(event: &Event) -> crate::Result<Self>;
}

#[diagnostic::do_not_recommend]
impl<K: Kind + DeserializeOwned + Send + 'static> Input for K {
    const TYPE: Option<&'static str> = Some(K::TYPE);
    const TYPES: &'static [&'static str] = K::TYPES;

    fn read(event: &Event) -> crate::Result<Self> {
        kind::read(event)
    }
}

impl<K: Input> Input for (K, Event) {
    const TYPE: Option<&'static str> = K::TYPE;
    const TYPES: &'static [&'static str] = K::TYPES;

    fn read(event: &Event) -> crate::Result<Self> {
        Ok((K::read(event)?, event.clone()))
    }
}

impl Input for Event {
    const TYPE: Option<&'static str> = None;

    fn read(event: &Event) -> crate::Result<Self> {
        Ok(event.clone())
    }
}

/// A handler's parameter that is a clone of what [`Consumer::with_state`](crate::Consumer::with_state) was given.
#[derive(Clone, Copy, Debug)]
pub struct State<S>(pub S);

impl<S> Deref for State<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

/// The values of `with_state`.
pub(super) type States = Vec<Box<dyn Any + Send + Sync>>;

/// Where a handler's parameters come from.
#[derive(Clone, Copy, Debug)]
pub struct Supply<'a> {
    pub(super) states: &'a States,
    /// A batch has none.
    pub(super) event: Option<&'a Event>,
}

/// What a handler can take before its [`Input`]: a [`State`], or the [`Event`] with its id, headers and attempt.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot come before a handler's last parameter",
    note = "only `txoutbox::State<_>` and `txoutbox::Event` can; the decoded event comes last"
)]
pub trait Context: Sized + Send + 'static {
    #[doc(hidden)]
    fn take(supply: Supply<'_>) -> crate::Result<Self>;
}

impl<S: Clone + Send + 'static> Context for State<S> {
    fn take(supply: Supply<'_>) -> crate::Result<Self> {
        let state = supply.states.iter().rev().find_map(|state| state.downcast_ref::<S>());
        state.cloned().map(Self).ok_or_else(|| {
            let message =
                format!("a handler takes State<{}>; give one of that type to `with_state`", type_name::<S>());
            Error::new(ErrorKind::Config, message)
        })
    }
}

impl Context for Event {
    fn take(supply: Supply<'_>) -> crate::Result<Self> {
        let message = "a handler of batches has no one `Event`; have it take a `Vec<(K, Event)>`";
        supply.event.cloned().ok_or_else(|| Error::new(ErrorKind::Config, message))
    }
}
