//! One module for each command. Each checks all of its arguments before it changes anything.

pub mod attestation;
pub mod audit;
pub mod backup;
pub mod cluster;
pub mod contexts;
pub mod dev;
pub mod doctor;
pub mod enroll;
pub mod host;
pub mod image;
pub mod init;
pub mod login;
pub mod node;
mod node_inspect;
mod node_power;
mod node_reseal;
mod node_unlock;
mod node_view;
mod node_watch;
pub mod ownership;
mod policy;
pub mod registration;
pub mod rotate;
pub mod service;
pub mod token;
pub mod top;
pub mod user;
