//! Reaching a cluster: the keys on this computer, the connection, and the calls that several commands make.
//!
//! Nothing here prints a result. Most commands open a [`Session`], and use `call!` and `list!` on it.

#[macro_use]
mod calls;
pub mod context;
pub mod dial;
mod globals;
pub mod kubernetes;
pub mod login;
pub mod nodes;
pub mod services;
mod session;
pub mod sso;
pub mod successions;
mod wait;

pub use calls::pages;
pub use globals::Globals;
pub use session::Session;
pub use wait::{Pace, Wait, retry};
