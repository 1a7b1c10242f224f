//! A curator's background work. Each controller watches the store, runs a rule, and acts on the outcome.
//!
//! Only [`membership`] needs a leader. The others compare revisions, so every curator can run them at once.
//! [`bootstrap`] runs once, before there is a curator.

pub(crate) mod bootstrap;
pub(crate) mod clock;
pub(crate) mod expiry;
pub(crate) mod kubernetes;
pub(crate) mod log_forwarding;
pub(crate) mod membership;
pub(crate) mod retention;
pub(crate) mod rollouts;
pub(crate) mod rotation;
pub(crate) mod upkeep;
