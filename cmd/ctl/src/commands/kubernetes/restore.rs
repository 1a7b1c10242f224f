//! `ctl kubernetes restore`. The backup is opened here, and its data goes to a controller as an artifact.

use std::io::Write;
use std::path::PathBuf;

use hearth_model::artifact::ArtifactName;
use hearth_model::format_time;
use hearth_terminal::Failure;
use serde_json::json;

use crate::client::kubernetes::{self, Goal};
use crate::client::{Globals, Session};
use crate::commands::{artifact, backup};

#[derive(clap::Args)]
pub struct Restore {
    /// What `ctl backup create` or a member has written
    file: PathBuf,

    /// [default: the context's recovery.key]
    #[arg(long, value_name = "FILE")]
    recovery_key: Option<PathBuf>,
}

impl Restore {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let backup = backup::open(&self.file, self.recovery_key, globals).await?;
        let (record, data) = (backup.record(backup::KUBERNETES_RECORD).zip(backup.kubernetes()))
            .ok_or_else(|| {
                Failure::invalid(format!("{} has no data of Kubernetes'", self.file.display()))
            })?;
        let (session, summary) = (Session::open(globals).await?, backup.summary());
        let own = session.status().await?.cluster_id;
        if own != summary.cluster_id.to_string() {
            return Err(Failure::invalid(format!(
                "the backup is of the cluster {}, and this is {own}",
                summary.cluster_id
            )));
        }
        let restore = async |data: &str| {
            call!(
                session,
                kubernetes.restore_kubernetes,
                RestoreKubernetesRequest { record: record.into(), data: data.into() }
            )
        };
        restore("").await?;
        let taken = format_time(summary.taken);
        globals.terminal.confirm(format_args!(
            "This ends every pod, and puts Kubernetes back as it was at {taken}."
        ))?;

        let bytes = data.to_artifact();
        let name: ArtifactName =
            format!("kubernetes-restore:{}", &hearth_pki::sha256_hex(&bytes)[..12]).parse()?;
        let file = tempfile::NamedTempFile::new()
            .and_then(|mut file| file.write_all(&bytes).map(|()| file));
        let file = file
            .map_err(|error| Failure::failed(format!("cannot write a temporary file: {error}")))?;
        artifact::push(&name, file.path(), &Default::default(), globals).await?;
        restore(name.as_str()).await?;
        kubernetes::wait(&session, Goal::Serving, globals).await?;
        call!(
            session,
            artifacts.delete_artifact,
            DeleteArtifactRequest { name: name.to_string() }
        )?;
        let text = format!(
            "Kubernetes is as it was at {taken}. `ctl kubernetes wait` returns when every node is ready."
        );
        globals
            .terminal
            .result(json!({"changed": true, "taken": taken, "objects": data.entries.len()}), text);
        Ok(())
    }
}
