//! `ctl cluster repair`. The backup is opened on this computer, so the recovery key never reaches the cluster.

use std::path::PathBuf;

use hearth_model::format_time;
use hearth_terminal::{Failure, note};
use serde_json::json;

use crate::client::{Globals, Session};
use crate::commands::backup;

#[derive(clap::Args)]
pub struct Repair {
    /// Replace each damaged record by the one in this backup
    #[arg(long, value_name = "BACKUP")]
    from: Option<PathBuf>,

    /// The key that opens the backup [default: the context's recovery.key]
    #[arg(long, value_name = "FILE", requires = "from")]
    recovery_key: Option<PathBuf>,

    /// Drop the damaged records that are not replaced
    #[arg(long)]
    discard: bool,
}

impl Repair {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let backup = match self.from {
            Some(file) => Some(backup::open(&file, self.recovery_key, globals).await),
            None => None,
        };
        let (backup, session) = (backup.transpose()?, Session::open(globals).await?);
        let status = session.status().await?;
        if backup
            .as_ref()
            .is_some_and(|one| one.summary().cluster_id.to_string() != status.cluster_id)
        {
            return Err(Failure::invalid("the backup is from another cluster"));
        }
        let copy = |path: &String| backup.as_ref()?.record(path);
        let (replaced, rest): (Vec<_>, Vec<_>) =
            status.damaged_records.iter().partition(|path| copy(path).is_some());
        let (dropped, left) = if self.discard { (rest, Vec::new()) } else { (Vec::new(), rest) };

        if let Some(backup) = backup.as_ref().filter(|_| !replaced.is_empty()) {
            globals.terminal.confirm(format_args!(
                "These records go back to their state at {}. Repeat any revocation or suspension that you made after that time:{}",
                format_time(backup.summary().taken),
                indented(&replaced)
            ))?;
        }
        if !dropped.is_empty() {
            globals.terminal.confirm(format_args!(
                "These records are dropped permanently. A node whose record is dropped never opens again:{}",
                indented(&dropped)
            ))?;
        }
        let mut changed = false;
        for path in replaced.iter().chain(&dropped) {
            let (record, path) = (copy(path).unwrap_or_default().into(), path.to_string());
            changed |=
                call!(session, store.repair_record, RepairRecordRequest { path, record })?.changed;
        }

        let parts = [("Replaced", &replaced), ("Dropped", &dropped), ("Damaged", &left)];
        let parts = parts.iter().filter(|(_, paths)| !paths.is_empty());
        let text: Vec<_> =
            parts.map(|(word, paths)| format!("{word}:{}", indented(paths))).collect();
        globals.terminal.result(
            json!({"changed": changed, "replaced": replaced, "dropped": dropped, "damaged": left}),
            if text.is_empty() { "No record is damaged.".into() } else { text.join("\n") },
        );
        if !left.is_empty() {
            note(
                "To replace the damaged records, give --from and a backup that has them. To drop them, give --discard.",
            );
        }
        Ok(())
    }
}

fn indented(paths: &[&String]) -> String {
    paths.iter().map(|path| format!("\n  {}", hearth_model::printable(path))).collect()
}
