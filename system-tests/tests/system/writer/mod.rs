//! Enqueueing, by our drivers and by plain SQL, and adopting another outbox.

mod adopt;
mod adopt_plans;
mod checkout;
mod enqueue;
mod scheduling;
mod text;
