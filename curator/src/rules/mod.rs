//! The cluster's rules: plain functions of the records and the time.

pub(crate) mod certificates;
pub(crate) mod enrolment;
pub(crate) mod members;
pub(crate) mod nodes;
pub(crate) mod plan;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
pub(crate) mod tokens;
