//! Calls to servers outside the cluster. [`Client`] has TLS and HTTP, and [`s3`] and [`logs`] build on it.
//!
//! Every call has a deadline, and every answer a size limit. No proxy is used, and no redirect is followed.

mod client;
pub mod logs;
pub mod s3;

pub use client::{Client, Error, Limits};
