//! One module for each command. Each checks all of its arguments before it changes anything.

pub mod backup;
pub mod cluster;
pub mod contexts;
pub mod dev;
pub mod init;
pub mod node;
mod node_view;
mod node_watch;
pub mod ownership;
pub mod token;
