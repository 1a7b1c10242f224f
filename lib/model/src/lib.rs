//! Hearth's vocabulary and rules. Nothing here does I/O, reads a clock or draws random numbers.
//!
//! Input is parsed into types that cannot be invalid, so the crates above never validate twice.

mod address;
pub mod artifact;
mod config;
mod contents;
mod duration;
mod id;
pub mod image;
mod inspection;
mod kind;
pub mod kubernetes;
mod labels;
mod lifecycle;
mod link;
mod name;
mod network;
pub mod oidc;
mod policy;
mod proxy;
mod refusal;
pub mod remote;
mod roster;
mod selector;
pub mod service;
mod text;
mod token;
pub mod update;
mod user;

pub use address::{Address, DEFAULT_PORT};
pub use config::{ClusterConfig, Pcrs, check_certificate_lifetime};
pub use contents::ArtifactContents;
pub use duration::{format_duration, format_time, parse_duration};
pub use id::{CaPin, ClusterId, NodeId};
pub use inspection::InspectionTopic;
pub use kind::DocumentKind;
pub use labels::{LabelChange, Labels, MAX_LABELS};
pub use lifecycle::{Health, NodeState, Phase, Power, Stage};
pub use link::{BitRate, DEFAULT_HEARTBEAT, LinkLimits, time_to_notice_loss};
pub use name::{
    Domain, FileName, NodeName, PolicyName, RegistrationName, Role, ServiceName, UserName,
};
pub use network::PodCidr;
pub use policy::{AttestationMode, OFFLINE_LIMITS, StorageMode, TpmMode, TpmUsage};
pub use proxy::ProxyUrl;
pub use refusal::{Reason, Refusal};
pub use roster::RosterVersion;
pub use selector::Selector;
pub use text::{Invalid, closest, one_line, printable, short_list};
pub use token::{AdmissionPolicy, Jwt, Ticket, Token, TokenId, TokenTerms};
pub use user::{MachineRole, Rights, UserRole};

#[doc(hidden)]
pub use serde as __serde;
