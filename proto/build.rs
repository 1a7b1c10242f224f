//! Generates the messages, the gRPC clients and servers, and the list of a curator's services.

use std::path::PathBuf;

use heck::ToSnakeCase;
use tonic_prost_build::{Builder, Config};

/// Messages that carry a secret get no `Debug`, so none can reach a log.
const SECRET: &[&str] = &[
    "RefreshTokenRequest",
    "InviteUserRequest",
    "InviteWithRightsRequest",
    "LoginRequest",
    "LoginWithSsoRequest",
    "Registration",
    "CreateRegistrationResponse",
    "ListRegistrationsResponse",
    "GetRegistrationResponse",
    "RenewRegistrationResponse",
    "RotateRegistrationResponse",
    "RotateOwnerKeyRequest",
    "RotateRecoveryKeyRequest",
    "FetchRosterResponse",
    "Membership",
    "RosterEntry",
    "RepairRecordRequest",
    "PeerReply",
    "RegisterRequest",
    "CommitRequest",
    "JoinResponse",
    "CreateTokenRequest",
    "CreateTokenResponse",
    "ServiceSpec",
    "OverrideSpec",
    "ApplyServiceRequest",
    "DeclareServiceRequest",
    "ShowServiceResponse",
    "FetchOfflineGrantResponse",
    "OfflineNeighbour",
    "AskNeighbourResponse",
    "FetchServiceResponse",
    "DescribeMachineRequest",
    "ProveMachineTpmRequest",
    "StartRecoveryRequest",
    "RecoveryOrder",
    "CertifyKubernetesNodeResponse",
    "RestoreKubernetesRequest",
    "ReplaceUnlockKeyRequest",
    "AddRestoreKeysRequest",
    "NetworkStep",
    "ConfigureRequest",
    "Document",
    "DocumentSet",
    "PlanDocumentsRequest",
    "ApplyDocumentsRequest",
];

/// Released with `Eq` and `Hash`, which prost no longer derives once a message holds a map.
const HASHABLE: &[&str] = &["ClusterConfig", "GetConfigResponse", "ConfigureResponse"];

/// The services that a node serves itself, and no curator does.
const NODES_OWN: &[&str] = &["NeighbourService", "RecoveryService", "RescueService", "SiteService"];

/// The services whose names take no plural.
const UNCOUNTED: &[&str] = &[
    "attestation",
    "audit",
    "authority",
    "cluster",
    "enrolment",
    "inspection",
    "kubernetes",
    "membership",
    "offline",
    "ownership",
    "presence",
    "sso",
    "store",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=hearth");
    let mut files = std::fs::read_dir("hearth/v1")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    let hashable = |builder: Builder, name| {
        builder.message_attribute(format!(".hearth.v1.{name}"), "#[derive(Eq, Hash)]")
    };
    (HASHABLE.iter().fold(tonic_prost_build::configure(), hashable))
        .codec_path("crate::codec::Codec")
        .btree_map(".")
        .skip_debug(SECRET.iter().map(|name| format!(".hearth.v1.{name}")))
        .file_descriptor_set_path(out.join("descriptor.bin"))
        .compile_protos(&files, &[PathBuf::from(".")])?;
    let files = Config::new().load_fds(&files, &["."])?.file;
    let names = files.iter().flat_map(|file| &file.service).map(|service| service.name());
    let rows: String = names.filter(|name| !NODES_OWN.contains(name)).map(row).collect();
    let list = format!("($each:ident) => {{ $each! {{ {rows} }} }};");
    let doc =
        "Gives a macro `(method: module::Client, module::Server;)` for each service of a curator.";
    let code = format!(
        "#[doc = {doc:?}] #[doc(hidden)] #[macro_export] macro_rules! curator_services {{ {list} }}"
    );
    Ok(std::fs::write(out.join("services.rs"), code)?)
}

/// `TokenService` is `tokens` on a client's connection.
fn row(service: &str) -> String {
    let module = service.to_snake_case();
    let noun = module.strip_suffix("_service").unwrap_or(&module);
    let plural = if UNCOUNTED.contains(&noun) { "" } else { "s" };
    format!("{noun}{plural}: {module}_client::{service}Client, {module}_server::{service}Server;")
}
