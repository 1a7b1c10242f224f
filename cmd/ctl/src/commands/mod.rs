//! One module for each command. Each checks all of its arguments before it changes anything.
//!
//! The private modules have what several commands share. A new command is a module here, and two lines in `main.rs`.

mod admission;
pub mod attestation;
pub mod audit;
pub mod backup;
pub mod cluster;
pub mod contexts;
mod credentials;
pub mod dev;
pub mod doctor;
pub mod enroll;
pub mod host;
pub mod image;
pub mod init;
pub mod login;
pub mod node;
pub mod ownership;
mod programs;
pub mod registration;
pub mod rotate;
pub mod service;
pub mod token;
pub mod top;
pub mod user;
