//! The gRPC API, package `hearth.v1`: generated code, conversions, and who may call what.
//!
//! Messages gain fields, so build them with `..Default::default()`.

mod access;
mod artifact;
mod codec;
pub mod convert;
mod kubernetes;
pub mod recovery;
mod service;
mod status;

pub use access::{Access, declared_access};
pub use status::{to_refusal, to_status};

pub mod v1 {
    tonic::include_proto!("hearth.v1");
}

include!(concat!(env!("OUT_DIR"), "/services.rs"));

/// The package's encoded `FileDescriptorSet`.
pub const DESCRIPTOR: &[u8] = tonic::include_file_descriptor_set!("descriptor");
