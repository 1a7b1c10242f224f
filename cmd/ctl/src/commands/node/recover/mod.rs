//! `ctl node recover` and `ctl node reset`, which call an image at its own address.
//!
//! The recovery key stays on this computer. `machine` has the calls, and `trust` decides whether the machine may get
//! a secret.

mod machine;
mod trust;

use std::path::{Path, PathBuf};
use std::time::Duration;

use hearth_model::{Address, NodeState, Reason, format_duration, format_time, printable};
use hearth_nodefile::{NodeFile, load_recovery_key};
use hearth_pki::RecoveryKey;
use hearth_proto::convert::time_from_wire;
use hearth_proto::recovery::{MAX_BACKUP_BYTES, MAX_NODE_FILE_BYTES};
use hearth_proto::v1::{Node, RecoveryKind, RecoveryOrder, RecoveryOutcome};
use hearth_terminal::{Failure, note, warn};
use jiff::Timestamp;
use machine::Machine;
use serde_json::json;
use trust::{Envelope, Fingerprint};
use zeroize::Zeroizing;

use crate::client::context::{Contexts, RECOVERY_KEY};
use crate::client::{Globals, Session, nodes};

/// For asking a cluster that may well have no quorum.
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(4);

/// With neither --from nor --sole-member, it seals the node again, to its TPM as that is now.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("restore").args(["from", "sole_member"]))]
pub struct Recover {
    #[command(flatten)]
    target: Target,

    /// The node that you mean; needed with --fingerprint, and when no curator answers
    #[arg(long, value_name = "NAME_OR_ID", conflicts_with = "from")]
    node: Option<String>,

    /// Restore this backup on a machine that was reset, as the cluster's sole member; a file, or s3://BUCKET/PATH
    #[arg(long, value_name = "BACKUP")]
    from: Option<PathBuf>,

    /// The key that opens the backup [default: the recovery key]
    #[arg(long, value_name = "FILE", requires = "from")]
    backup_key: Option<PathBuf>,

    /// Make this member the sole member, when the other members are permanently lost
    #[arg(long)]
    sole_member: bool,

    /// The restored cluster's epoch [default: the one after the highest that any node reports]
    #[arg(long, value_name = "N", requires = "restore")]
    epoch: Option<u32>,

    /// Restore even if the cluster still answers, and take over its nodes; or restore from data that was found to be wrong
    #[arg(long, requires = "restore")]
    force: bool,
}

#[derive(clap::Args)]
pub struct Reset {
    #[command(flatten)]
    target: Target,

    /// The name or the whole id of the node to wipe
    #[arg(long, value_name = "NAME_OR_ID")]
    confirm: String,

    /// The node file to enrol with afterwards; with none, the machine stays blank
    #[arg(long, value_name = "NODE_FILE")]
    config: Option<PathBuf>,
}

#[derive(clap::Args)]
struct Target {
    /// The machine's own address
    #[arg(long, value_name = "ADDR")]
    node_address: Address,

    /// [default: the context's recovery.key]
    #[arg(long, value_name = "FILE")]
    recovery_key: Option<PathBuf>,

    /// The machine's fingerprint, from its console or from `ctl node reset`; needed for a new TPM and for a restore
    #[arg(long, value_name = "HEX")]
    fingerprint: Option<Fingerprint>,
}

impl Target {
    fn key(&self, globals: &Globals) -> Result<RecoveryKey, Failure> {
        let file = match &self.recovery_key {
            Some(file) => file.clone(),
            None => Contexts::find()?.chosen(globals.context.as_ref())?.path(RECOVERY_KEY),
        };
        Ok(load_recovery_key(&file)?)
    }
}

impl Recover {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let key = self.target.key(globals)?;
        let outcome = match &self.from {
            Some(file) => {
                let own_key = self.backup_key.as_deref().map(load_recovery_key).transpose()?;
                let backup = open_backup(file, own_key.as_ref().unwrap_or(&key), globals).await?;
                self.restore(&key, backup, globals).await
            }
            None => self.recover(&key, globals).await,
        };
        let address = &self.target.node_address;
        report(&outcome.map_err(|failure| failure.about(address))?, address, globals);
        Ok(())
    }

    async fn recover(
        &self,
        key: &RecoveryKey,
        globals: &Globals,
    ) -> Result<RecoveryOutcome, Failure> {
        let machine = Machine::dial(&self.target.node_address, key, globals).await?;
        let envelope = Envelope::open(&machine.envelope, key)?;
        let id = envelope.node_id.to_string();
        let refuse =
            |why| Failure::new(Reason::Conflict, format!("node {id} {why}, so nothing was sent"));
        let record = look_up(&id, globals).await.map_err(|_| refuse("is not in the cluster"))?;
        if record
            .as_ref()
            .is_some_and(|node| node.suspended || node.state != NodeState::Up.as_str())
        {
            return Err(refuse("is suspended or decommissioned"));
        }
        let is_listed = record.is_some();
        let noted = || {
            let notes =
                Contexts::find().ok()?.chosen(globals.context.as_ref()).ok()?.notes().ok()?;
            notes.member_names.get(&id.parse().ok()?).cloned()
        };
        let name = record.map(|node| node.name).or_else(noted).or(envelope.name.clone());
        let node = printable(&name.as_ref().map_or(id.clone(), |name| format!("{name} ({id})")));
        if self.node.as_ref().is_some_and(|meant| *meant != id && Some(meant) != name.as_ref()) {
            let why = match name {
                Some(_) => "--node names another",
                None => "its name is not known while no curator answers",
            };
            return Err(Failure::invalid(format_args!(
                "this is node {node}, and {why}; check --node-address, or give the node's id"
            )));
        }
        let is_proved = machine.proofs.node(Some(&envelope)) == Some(envelope.node_id);
        machine.proofs.allow(
            is_proved,
            self.target.fingerprint.as_ref(),
            &format!("the machine cannot prove that it is node {node}, as happens with a new TPM"),
        )?;
        // The machine chooses the envelope. It could show another node's, or be a node that was stolen.
        if self.node.is_none() && !(is_proved && is_listed) {
            let why = if is_proved {
                "no curator says that it is still in the cluster"
            } else {
                "cannot prove that"
            };
            return Err(Failure::invalid(format_args!(
                "the machine says that it is node {node}, and {why}; name the node that you mean with --node"
            )));
        }
        if globals.terminal.is_attended() {
            let loss = if self.sole_member { " Every other member becomes a worker." } else { "" };
            globals.terminal.ask(format_args!(
                "This gives the secrets of {node} to whatever system the machine has booted, and restarts it.{loss}"
            ))?;
        }
        let kind = if self.sole_member { RecoveryKind::SoleMember } else { RecoveryKind::Reseal };
        let order = RecoveryOrder { envelope: envelope.plain.to_vec(), ..self.order(kind) };
        machine.carry_out(order, Zeroizing::default()).await
    }

    async fn restore(
        &self,
        key: &RecoveryKey,
        backup: Zeroizing<Vec<u8>>,
        globals: &Globals,
    ) -> Result<RecoveryOutcome, Failure> {
        let machine = Machine::dial(&self.target.node_address, key, globals).await?;
        let why = "a backup has all of the cluster's secrets, and a blank machine has no identity to prove";
        machine.proofs.allow(false, self.target.fingerprint.as_ref(), why)?;
        machine.carry_out(self.order(RecoveryKind::Restore), backup).await
    }

    fn order(&self, kind: RecoveryKind) -> RecoveryOrder {
        RecoveryOrder {
            kind: kind.into(),
            epoch: self.epoch,
            force: self.force,
            ..Default::default()
        }
    }
}

impl Reset {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let key = self.target.key(globals)?;
        let node_file = self.config.as_deref().map(read_node_file).transpose()?;
        let outcome = self.reset(&key, node_file, globals).await;
        outcome.map_err(|failure| failure.about(&self.target.node_address))
    }

    async fn reset(
        &self,
        key: &RecoveryKey,
        node_file: Option<Vec<u8>>,
        globals: &Globals,
    ) -> Result<(), Failure> {
        let machine = Machine::dial(&self.target.node_address, key, globals).await?;
        let (id, name) = (machine.node_id.clone(), machine.name.clone());
        // A name is only the machine's own word, unless the cluster says which id has that name.
        let listed = match id.is_empty() || self.confirm == id {
            true => None,
            false => {
                look_up(&self.confirm, globals).await.or_else(|failure| match failure.reason() {
                    Reason::NotFound => Ok(None),
                    _ => Err(failure),
                })?
            }
        };
        let is_other = listed.as_ref().is_some_and(|node| node.id != id);
        let is_named = !id.is_empty() && self.confirm == id
            || listed.is_some_and(|node| node.name == self.confirm && node.id == id);
        let node = format!("{name} ({})", if id.is_empty() { "blank" } else { &id });
        if is_other || !is_named && self.confirm != name {
            return Err(Failure::invalid(printable(&format!(
                "this machine is {node}, and --confirm {} names another; nothing was wiped. Check --node-address",
                self.confirm
            ))));
        }
        let envelope = Envelope::open(&machine.envelope, key).ok();
        let proved = machine.proofs.node(envelope.as_ref());
        let is_proved = is_named && proved.is_some_and(|proved| proved.as_str() == id);
        let given = self.target.fingerprint.as_ref();
        if node_file.is_some() || given.is_some() {
            let why = "a node file is secret, and the machine cannot prove that it is the node that --confirm names \
                       (with no quorum, name the node by its id)";
            machine.proofs.allow(is_proved, given, why)?;
        }
        let is_verified = is_proved || given.is_some();
        let fingerprint = machine.proofs.fingerprint.as_ref().map(ToString::to_string);
        // This comes before the order: after a power cut, the machine may have no other proof left.
        match &fingerprint {
            Some(shown) if is_verified => {
                note(format_args!("The machine's fingerprint is {shown}."));
            }
            _ => warn(
                "the machine has not proved which node it is; take its fingerprint only from its console",
            ),
        }
        let has_file = node_file.is_some();
        let order = RecoveryOrder {
            kind: RecoveryKind::Reset.into(),
            confirm: if is_named { id.clone() } else { self.confirm.clone() },
            node_file: node_file.unwrap_or_default(),
            ..Default::default()
        };
        machine.carry_out(order, Zeroizing::default()).await?;
        let next = if has_file { "enrols with the node file" } else { "stays blank" };
        globals.terminal.result(
            json!({
                "changed": true,
                "node_id": crate::output::or_null(&id),
                "name": name,
                "fingerprint": fingerprint.filter(|_| is_verified),
            }),
            printable(&format!("Wiped {node}. The machine restarts, and {next}.")),
        );
        if !id.is_empty() {
            note(printable(&format!(
                "The cluster still lists the old node: ctl node decommission {id}"
            )));
        }
        Ok(())
    }
}

/// The cluster's record of a node, if a curator answers. It is an error if that knows no such node, or several.
async fn look_up(reference: &str, globals: &Globals) -> Result<Option<Node>, Failure> {
    let brief = Globals { timeout: CLUSTER_TIMEOUT.min(globals.timeout), ..globals.clone() };
    let Ok(session) = Session::open(&brief).await else { return Ok(None) };
    match nodes::get_one(&session, reference.into()).await {
        Err(failure) if !matches!(failure.reason(), Reason::NotFound | Reason::Ambiguous) => {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// What is inside a backup, once it is known to be whole. Kubernetes' data is restored apart, and is left out.
async fn open_backup(
    path: &Path,
    key: &RecoveryKey,
    globals: &Globals,
) -> Result<Zeroizing<Vec<u8>>, Failure> {
    if !path.starts_with("s3:") {
        path.metadata()
            .map_err(|error| Failure::invalid(hearth_files::Error::at("read", path)(error)))?;
    }
    let backup = crate::commands::backup::read(path, key).await?;
    crate::commands::backup::check_signer(backup.summary(), None, globals)?;
    note(format_args!("The backup's CA has the pin {}.", backup.summary().signer.pin));
    let mut contents = backup.into_contents();
    contents.kubernetes = None;
    let plain = contents.to_plain();
    if plain.len() as u64 > MAX_BACKUP_BYTES {
        return Err(Failure::invalid(format_args!(
            "the records in {} are over {} MiB; restore from a rescue system",
            path.display(),
            MAX_BACKUP_BYTES >> 20
        )));
    }
    Ok(plain)
}

fn read_node_file(path: &Path) -> Result<Vec<u8>, Failure> {
    let unusable = |why: &dyn std::fmt::Display| {
        Failure::invalid(format_args!("cannot use the node file {}: {why}", path.display()))
    };
    let file = hearth_files::read(path).map_err(Failure::invalid)?;
    let file = file.ok_or_else(|| unusable(&"there is no such file"))?;
    if file.len() > MAX_NODE_FILE_BYTES {
        return Err(unusable(&format_args!("it is over {} KiB", MAX_NODE_FILE_BYTES >> 10)));
    }
    NodeFile::parse(&file).map_err(|why| unusable(&why))?;
    Ok(file.to_vec())
}

fn report(outcome: &RecoveryOutcome, address: &Address, globals: &Globals) {
    let RecoveryOutcome { node_id, cluster_id, epoch, former_members, .. } = outcome;
    let Some(taken) = time_from_wire(outcome.data_time) else {
        let text = format!("Node {node_id} is sealed again, and restarts.");
        return globals
            .terminal
            .result(json!({"changed": true, "node_id": node_id}), printable(&text));
    };
    let seconds = Timestamp::now().duration_since(taken).as_secs().try_into().unwrap_or(0);
    let (time, age) = (format_time(taken), format_duration(Duration::from_secs(seconds)));
    let former = former_members.iter().map(|(id, name)| json!({"id": id, "name": name}));
    globals.terminal.result(
        json!({
            "changed": true,
            "node_id": node_id,
            "cluster_id": cluster_id,
            "epoch": epoch,
            "data_time": time,
            "data_age": age,
            "former_members": former.collect::<Vec<_>>(),
        }),
        printable(&format!(
            "Node {node_id} is the sole member of cluster {cluster_id}, in epoch {epoch}, and restarts."
        )),
    );
    warn(format_args!(
        "the restored data is from {time}, {age} old. Repeat every later suspension, decommissioning, revocation \
         and rotation. A node that came up after that time keeps its data, but cannot join."
    ));
    for path in &outcome.damaged_records {
        warn(format_args!("{} was damaged, and is not restored", printable(path)));
    }
    for (id, name) in former_members {
        note(printable(&format!(
            "{name} is no longer a member. If that node is lost: ctl node decommission {id}"
        )));
    }
    note(format_args!("To wait for the node: ctl cluster wait --endpoint {address} --timeout 5m"));
    note(
        "If the CA was rotated after the backup was taken, then run: ctl ca rotate --recovery-key FILE --ca-pin PIN",
    );
}
