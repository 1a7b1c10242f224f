//! The cluster's rules: plain functions of the records and the time.

pub(crate) mod attestation;
mod causes;
pub(crate) mod certificates;
pub(crate) mod credentials;
pub(crate) mod enrolment;
pub(crate) mod hosts;
pub(crate) mod members;
pub(crate) mod nodes;
pub(crate) mod plan;
pub(crate) mod policy;
pub(crate) mod references;
pub(crate) mod registrations;
pub(crate) mod repair;
pub(crate) mod rollout;
pub(crate) mod seals;
pub(crate) mod services;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
pub(crate) mod tokens;
pub(crate) mod trust;
pub(crate) mod users;
