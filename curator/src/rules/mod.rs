//! The cluster's rules: plain functions of the records and the time. They do no I/O.
//!
//! A handler or a controller runs a rule in a transaction, perhaps several times. [`resource`] is the contract for
//! what users declare, and [`rollout`] takes a change through the nodes.

pub(crate) mod ages;
pub(crate) mod artifacts;
pub(crate) mod attestation;
mod causes;
pub(crate) mod certificates;
pub(crate) mod challenge;
pub(crate) mod credentials;
pub(crate) mod documents;
pub(crate) mod enrolment;
pub(crate) mod groups;
pub(crate) mod hosts;
pub(crate) mod kubernetes;
pub(crate) mod links;
pub(crate) mod members;
pub(crate) mod nodes;
pub(crate) mod offline;
pub(crate) mod pcr_policies;
pub(crate) mod plan;
pub(crate) mod policy;
pub(crate) mod references;
pub(crate) mod registrations;
pub(crate) mod repair;
pub(crate) mod resource;
pub(crate) mod rollout;
pub(crate) mod rotation;
pub(crate) mod scope;
pub(crate) mod seals;
pub(crate) mod services;
pub(crate) mod settings;
#[cfg(test)]
mod simulation;
pub(crate) mod sites;
pub(crate) mod sso;
pub(crate) mod successions;
#[cfg(test)]
mod tests;
pub(crate) mod tokens;
pub(crate) mod trust;
pub(crate) mod unlock_keys;
pub(crate) mod updates;
pub(crate) mod users;

use hearth_model::{Reason, Refusal};

pub(crate) fn not_allowed(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::NotAllowed, message)
}

fn conflict(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::Conflict, message)
}
