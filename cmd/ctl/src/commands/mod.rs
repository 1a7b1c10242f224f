//! One module for each command. Each checks all of its arguments before it changes anything.

pub mod cluster;
pub mod contexts;
pub mod dev;
pub mod init;
pub mod node;
mod node_view;
pub mod ownership;
pub mod token;
