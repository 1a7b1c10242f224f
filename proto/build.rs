use std::path::PathBuf;

/// Messages that carry a secret get no `Debug`, so none can reach a log.
const SECRET: &[&str] = &[
    "RefreshTokenRequest",
    "InviteUserRequest",
    "LoginRequest",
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
    "ApplyServiceRequest",
    "FetchServiceResponse",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=hearth");
    let mut files = std::fs::read_dir("hearth/v1")?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    tonic_prost_build::configure()
        .codec_path("crate::codec::Codec")
        .btree_map(".")
        .skip_debug(SECRET.iter().map(|name| format!(".hearth.v1.{name}")))
        .file_descriptor_set_path(PathBuf::from(std::env::var("OUT_DIR")?).join("descriptor.bin"))
        .compile_protos(&files, &[PathBuf::from(".")])?;
    Ok(())
}
