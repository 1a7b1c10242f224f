//! The cluster's rules: plain functions of the records and the time.

pub(crate) mod certificates;
pub(crate) mod enrolment;
pub(crate) mod nodes;
#[cfg(test)]
mod tests;
pub(crate) mod tokens;
