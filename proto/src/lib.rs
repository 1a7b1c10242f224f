//! The gRPC API, package `hearth.v1`: generated code, conversions, and who may call what.
//!
//! Messages gain fields, so build them with `..Default::default()`.

mod access;
mod artifact;
mod codec;
pub mod convert;
mod inventory;
mod kubernetes;
pub mod recovery;
mod service;
mod status;

pub use access::{Access, declared_access};
pub use status::{to_refusal, to_status};

pub mod v1 {
    tonic::include_proto!("hearth.v1");
}

/// The settings may have a proxy's password.
impl std::fmt::Debug for v1::NetworkStep {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NetworkStep").field("trial", &self.trial).finish_non_exhaustive()
    }
}

/// A setting may be a secret.
impl std::fmt::Debug for v1::ConfigureRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ConfigureRequest")
            .field("keys", &self.settings.keys())
            .finish_non_exhaustive()
    }
}

/// Of one call to plan or to apply.
pub const MAX_DOCUMENTS: usize = 200_000;
pub const MAX_DOCUMENT_BYTES: usize = 64 << 20;
pub const MAX_LOG_BATCH_BYTES: usize = 64 << 10;

pub fn too_many_documents() -> hearth_model::Invalid {
    hearth_model::Invalid::new("at most 200,000 documents and 64 MiB can be applied at once")
}

include!(concat!(env!("OUT_DIR"), "/services.rs"));

/// The package's encoded `FileDescriptorSet`.
pub const DESCRIPTOR: &[u8] = tonic::include_file_descriptor_set!("descriptor");
