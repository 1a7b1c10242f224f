//! `ctl kubernetes upgrade`. A restore is the only way back from a later minor version, so it takes a backup first.

use std::path::PathBuf;

use hearth_model::artifact::ArtifactName;
use hearth_model::one_line;
use hearth_terminal::{Failure, note};
use jiff::Timestamp;
use serde_json::json;

use crate::client::kubernetes::{self, Goal};
use crate::client::{Globals, Session};
use crate::commands::backup;
use crate::output::OutFile;

#[derive(clap::Args)]
pub struct Upgrade {
    /// A bundle that has been pushed
    artifact: ArtifactName,

    /// How many workers upgrade at once [default: a tenth of them]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    batch: Option<u32>,

    /// Where to write the backup [default: before-upgrade-TIME.age]
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,

    /// Take no backup first
    #[arg(long, conflicts_with = "backup")]
    no_backup: bool,

    /// Return only when the upgrade is complete
    #[arg(long)]
    wait: bool,
}

impl Upgrade {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (session, artifact) = (Session::open(globals).await?, &self.artifact);
        let start = async |dry_run| {
            let (artifact, batch) = (artifact.to_string(), self.batch.unwrap_or(0));
            call!(
                session,
                kubernetes.upgrade_kubernetes,
                UpgradeKubernetesRequest { artifact, batch, dry_run }
            )
        };
        let (changed, mut saved) = (start(true).await?.changed, None);
        if changed {
            globals.terminal.confirm(format_args!(
                "This takes Kubernetes to {artifact}. Once an etcd or an API server of a later minor version has started, only a restore can undo that."
            ))?;
            saved = self.back_up(&session).await?;
            start(false).await?;
        }
        let state = if self.wait {
            kubernetes::wait(&session, Goal::Upgraded, globals).await?
        } else {
            kubernetes::get(&session).await?
        };
        let is_over = state.enabled()?.upgrade.is_empty();
        let text = match is_over {
            true => format!("Kubernetes runs from {artifact}."),
            false => format!("Kubernetes is upgrading to {artifact}; see `ctl kubernetes status`."),
        };
        globals.terminal.result(
            json!({"changed": changed, "artifact": artifact, "complete": is_over, "backup": saved}),
            text,
        );
        Ok(())
    }

    /// Returns the file's name.
    async fn back_up(&self, session: &Session) -> Result<Option<String>, Failure> {
        if self.no_backup {
            return Ok(None);
        }
        let dated =
            || format!("before-upgrade-{}.age", Timestamp::now().strftime("%Y%m%dT%H%M%SZ")).into();
        let path = self.backup.clone().unwrap_or_else(dated);
        let problem =
            backup::save(session, &OutFile::check(&path, false)?).await?.kubernetes_problem;
        if !problem.is_empty() {
            return Err(Failure::failed(format!(
                "nothing is upgraded, because the backup lacks Kubernetes' data: {}; fix that, or add --no-backup",
                one_line(&problem)
            )));
        }
        note(format_args!("Wrote the backup {}.", path.display()));
        Ok(Some(path.display().to_string()))
    }
}
