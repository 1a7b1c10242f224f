//! `hearthd recover`: reads the flags, calls `hearth_node`'s [`Recovery`], and prints the result.

use std::path::PathBuf;
use std::time::Duration;

use hearth_model::{NodeId, format_duration, format_time};
use hearth_node::{NewEpoch, Recovery, Restored};
use hearth_terminal::{Failure, Terminal, note, warn};
use jiff::Timestamp;
use serde_json::json;

use crate::failure;
use crate::machine::Machine;

/// With neither --from nor --sole-member, it seals the node again, to its TPM as that is now.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("restore").args(["from", "sole_member"]))]
pub struct Recover {
    /// The owner's recovery.key
    #[arg(long, env = "HEARTH_RECOVERY_KEY", value_name = "FILE")]
    recovery_key: PathBuf,

    /// Restore this backup into an empty state directory, as the cluster's sole member; a file, or s3://BUCKET/PATH
    #[arg(long, value_name = "BACKUP")]
    from: Option<PathBuf>,

    /// Refuse the backup unless its CA has this pin, or has replaced the CA that had it
    #[arg(long, value_name = "PIN", requires = "from")]
    ca_pin: Option<hearth_model::CaPin>,
    /// Make this member the sole member, when the other members are permanently lost
    #[arg(long)]
    sole_member: bool,

    /// The restored cluster's epoch [default: the one after the highest that any node reports]
    #[arg(long, value_name = "N", requires = "restore")]
    epoch: Option<u32>,

    /// Restore even if the cluster still answers, and take over its nodes; or restore from data that was found to be wrong
    #[arg(long, requires = "restore")]
    force: bool,

    #[command(flatten)]
    machine: Machine,
}

impl Recover {
    pub fn execute(self, terminal: &Terminal, state_dir: PathBuf) -> Result<(), Failure> {
        self.machine.start_logging();
        let key =
            hearth_nodefile::load_recovery_key(&self.recovery_key).map_err(Failure::invalid)?;
        let recovery = Recovery::new(self.machine.into_options(state_dir)?, key)
            .map_err(failure)?
            .with_ca_pin(self.ca_pin);
        let mut epoch = NewEpoch::default();
        (epoch.number, epoch.force) = (self.epoch.map(u64::from), self.force);
        let runtime = tokio::runtime::Runtime::new().map_err(Failure::failed)?;
        let fetch = |from: &PathBuf| runtime.block_on(hearth_remote::s3::fetch_if_url(from));
        let fetched = self.from.as_ref().map_or(Ok(None), fetch).map_err(Failure::failed)?;
        let recovered = runtime.block_on(async {
            match (fetched, &self.from) {
                (Some((url, file)), _) => {
                    note(format_args!("The backup is {url}."));
                    recovery.from_backup_bytes(&url, &file, epoch).await
                }
                (None, Some(backup)) => recovery.from_backup(backup, epoch).await,
                (None, None) if self.sole_member => recovery.sole_member(epoch).await,
                (None, None) => recovery.reseal().await,
            }
        });
        let recovered = recovered.map_err(|error| Failure::failed(format_args!("{error:#}")))?;
        let id = recovered.node_id;
        let signer = recovered
            .restored
            .iter()
            .find(|_| self.from.is_some())
            .map(|restored| &restored.from.signer);
        signer.and_then(|signer| signer.warning()).into_iter().for_each(warn);
        if let Some(signer) = signer.filter(|_| self.ca_pin.is_none()) {
            note(format_args!(
                "Before you start the node, check that this pin is one of your cluster's: {}",
                signer.pin
            ));
        }
        match &recovered.restored {
            Some(restored) => report_restore(terminal, id, restored),
            None => terminal.result(
                json!({"changed": true, "node_id": id}),
                format_args!("Node {id} is sealed again."),
            ),
        }
        note(
            "Start the node with `hearthd run`, or boot its image. Remove the recovery key from this machine.",
        );
        Ok(())
    }
}

fn report_restore(terminal: &Terminal, id: NodeId, Restored { epoch, from, .. }: &Restored) {
    let age = Duration::from_secs(
        Timestamp::now().duration_since(from.taken).as_secs().try_into().unwrap_or(0),
    );
    let (time, former) =
        (format_time(from.taken), from.members.iter().filter(|(member, _)| *member != id));
    let json = json!({
        "changed": true,
        "node_id": id,
        "cluster_id": from.cluster_id,
        "epoch": epoch,
        "data_time": time,
        "data_age": format_duration(age),
        "former_members": former.clone().map(|(id, name)| json!({"id": id, "name": name})).collect::<Vec<_>>(),
    });
    terminal.result(
        json,
        format_args!(
            "Node {id} is the sole member of cluster {}, in epoch {epoch}.",
            from.cluster_id
        ),
    );
    warn(format_args!(
        "the restored data is from {time}, {} old. Later revocations must be repeated: any node that was suspended \
         or decommissioned after that time is valid again. So is any token, JWT, user, key or CA that was ended. A node \
         that came up after that time keeps its data, but cannot join.",
        format_duration(age)
    ));
    for path in &from.damaged_records {
        warn(format_args!("{} was damaged, and is not restored", hearth_model::printable(path)));
    }
    for (id, name) in former {
        note(format_args!(
            "{name} is now a worker. If that node is lost: ctl node decommission {id}"
        ));
    }
}
