//! `ctl artifact`: pushing, listing and deleting artifacts.

mod input;
mod push;
mod registry;

use std::path::PathBuf;

use hearth_artifact::container::Choice;
use hearth_model::artifact::ArtifactName;
use hearth_model::printable;
use hearth_proto::v1::Artifact;
use hearth_terminal::Failure;
use indicatif::HumanBytes;
pub(super) use push::push;
use serde_json::{Value, json};

use crate::client::{Globals, Session};
use crate::output;

/// `sha256:` and twelve digits.
const SHORT_DIGEST: usize = 19;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a file, a directory, a tar archive, an OCI image or a Hearth image on the members; run it again to resume
    Push {
        /// Such as till:1.4; a name always has the same bytes
        name: ArtifactName,

        /// A path, or docker://REFERENCE for a registry's image; at most 16 GiB, also when unpacked
        path: PathBuf,

        /// Of an OCI image that has several, such as arm64 [default: amd64]
        #[arg(long, alias = "arch", value_name = "NAME")]
        architecture: Option<String>,

        /// Of an OCI layout or archive that has several images
        #[arg(long)]
        tag: Option<String>,
    },
    /// Show each artifact, how many members have it, and what uses it
    List,
    /// Delete an artifact that is not in use; members and nodes then free its space
    Delete { name: ArtifactName },
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Push { name, path, architecture, tag } => {
                push::run(&name, &path, &Choice { tag, architecture }, globals).await
            }
            Self::List => {
                let artifacts = list(&Session::open(globals).await?, None).await?;
                globals.terminal.result(artifacts.iter().map(json).collect(), text(&artifacts));
                Ok(())
            }
            Self::Delete { name } => {
                let session = Session::open(globals).await?;
                call!(
                    session,
                    artifacts.delete_artifact,
                    DeleteArtifactRequest { name: name.to_string() }
                )?;
                let json = json!({"changed": true, "name": name});
                globals.terminal.result(json, format!("Artifact {name} is deleted."));
                Ok(())
            }
        }
    }
}

pub(super) async fn list(
    session: &Session,
    only: Option<&ArtifactName>,
) -> Result<Vec<Artifact>, Failure> {
    let name = only.map(ToString::to_string).unwrap_or_default();
    list!(session, artifacts.list_artifacts, ListArtifactsRequest { name }, artifacts)
}

fn json(artifact: &Artifact) -> Value {
    let contents = artifact.contents.clone().unwrap_or_default();
    json!({
        "name": artifact.name,
        "digest": contents.digest,
        "kind": contents.kind,
        "size": contents.size,
        "members": artifact.members.len(),
        "used_by": artifact.used_by,
        "held_by": artifact.members,
        "pushed": output::time(artifact.pushed),
        "problem": output::or_null(&artifact.problem),
    })
}

fn text(artifacts: &[Artifact]) -> String {
    let rows = artifacts.iter().map(|artifact| {
        let contents = artifact.contents.clone().unwrap_or_default();
        [
            artifact.name.clone(),
            contents.kind,
            HumanBytes(contents.size).to_string(),
            contents.digest.chars().take(SHORT_DIGEST).collect(),
            artifact.members.len().to_string(),
            artifact.used_by.join(", "),
        ]
    });
    let mut text = output::table_sparing(
        ["NAME", "KIND", "SIZE", "DIGEST", "MEMBERS", "USED BY"],
        rows,
        &["DIGEST"],
    );
    for artifact in artifacts.iter().filter(|artifact| !artifact.problem.is_empty()) {
        text += &format!("\n\n{}", printable(&format!("{}: {}", artifact.name, artifact.problem)));
    }
    text
}
