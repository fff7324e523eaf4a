//! What a handler's signature can be. `C` is a tuple of its [`Context`] parameters, and `K` is its last.

use futures::future::BoxFuture;

use super::input::{Context, Supply};
use crate::{BoxError, Event, Result};

/// An `async fn(&mut Tx, K) -> Result<(), E>`, with up to three [`Context`] parameters before the `K`. An async closure
/// needs its parameters' types written.
///
/// Nothing needs to implement it by hand. A function with no transaction is none:
///
/// ```compile_fail,E0277
/// # use txoutbox_core as txoutbox;
/// async fn ship(_: txoutbox::Event) -> txoutbox::Result<()> { Ok(()) }
/// let _ = txoutbox::memory::MemoryInbox::<()>::new().consumer("shipping").on(ship);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    label = "its signature does not fit, or it holds something that is not `Send` across an `await`",
    note = "a handler is like `async fn(tx: &mut Tx, State(app): State<App>, event: Event, paid: OrderPaid) -> Result<(), E>`",
    note = "first comes `&mut {Tx}`; `State<_>` and `Event` are optional; last comes a `Kind`; for `on_batch`, a `Vec` of one; after a call, what that returns",
    note = "`E` is any error, such as anyhow's, and the future must be `Send`; for a handler with no transaction, use `on_call`"
)]
pub trait Handler<'a, Tx: 'a, C, K> {
    #[doc(hidden)]
    fn check(supply: Supply<'_>) -> Result<()>;

    #[doc(hidden)]
    fn run(
        self,
        transaction: &'a mut Tx,
        supply: Supply<'_>,
        input: K,
    ) -> Result<BoxFuture<'a, Result<(), BoxError>>>;
}

/// A [`Handler`] with no transaction, which returns a `T`: an `async fn(K) -> Result<T, E>`, with up to three [`Context`]
/// parameters before the `K`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler with no transaction",
    label = "its signature does not fit",
    note = "it is like `async fn(State(app): State<App>, event: Event, paid: OrderPaid) -> Result<T, E>`",
    note = "`State<_>` and `Event` are optional, and last comes a `Kind`; `T` is `()`, or for `on_call_then` what the second step takes",
    note = "`E` is any error, such as anyhow's, and the future must be `Send`"
)]
pub trait Call<C, K, T> {
    #[doc(hidden)]
    fn check(supply: Supply<'_>) -> Result<()>;

    #[doc(hidden)]
    fn run(self, supply: Supply<'_>, input: K) -> Result<BoxFuture<'static, Result<T, BoxError>>>;
}

macro_rules! signatures {
    ($(($($context:ident),*)),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<'a, Tx: 'a, K, F, Fut, E, $($context: Context),*> Handler<'a, Tx, ($($context,)*), K> for F
        where
            F: FnOnce(&'a mut Tx, $($context,)* K) -> Fut,
            Fut: Future<Output = Result<(), E>> + Send + 'a,
            E: Into<BoxError>,
        {
            fn check(_supply: Supply<'_>) -> Result<()> {
                $($context::take(_supply)?;)*
                Ok(())
            }

            fn run(self, transaction: &'a mut Tx, _supply: Supply<'_>, input: K) -> Result<BoxFuture<'a, Result<(), BoxError>>> {
                let handling = self(transaction, $($context::take(_supply)?,)* input);
                Ok(Box::pin(async { handling.await.map_err(Into::into) }))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<K, T, F, Fut, E, $($context: Context),*> Call<($($context,)*), K, T> for F
        where
            F: FnOnce($($context,)* K) -> Fut,
            Fut: Future<Output = Result<T, E>> + Send + 'static,
            E: Into<BoxError>,
        {
            fn check(_supply: Supply<'_>) -> Result<()> {
                $($context::take(_supply)?;)*
                Ok(())
            }

            fn run(self, _supply: Supply<'_>, input: K) -> Result<BoxFuture<'static, Result<T, BoxError>>> {
                let calling = self($($context::take(_supply)?,)* input);
                Ok(Box::pin(async { calling.await.map_err(Into::into) }))
            }
        }
    )*};
}

signatures!((), (A), (A, B), (A, B, C));

/// The second step of a call that has none.
pub(super) async fn nothing<Tx>(_: &mut Tx, _: Event, (): ()) -> Result<()> {
    Ok(())
}
