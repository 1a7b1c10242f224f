//! An order for a recovery: what is checked while the node still runs, and the work once it has stopped.

use std::time::Duration;

use hearth_curator::Backup;
use hearth_model::{Phase, Reason, Refusal, printable};
use hearth_nodefile::NodeFile;
use hearth_pki::RecoveryPublicKey;
use hearth_proto::convert::time_to_wire;
use hearth_proto::v1::{RecoveryKind, RecoveryOrder, RecoveryOutcome};
use zeroize::Zeroizing;

use super::RemoteRecovery;
use crate::config::Options;
use crate::recover::{NewEpoch, Recovered, Recovery, Secrets};
use crate::state::{Envelope, Layout, RecoveryAccess};

type Plain = Zeroizing<Vec<u8>>;

pub(super) struct Order {
    /// The key that the caller has proved.
    recovery_key: RecoveryPublicKey,
    work: Work,
}

enum Work {
    Reseal { envelope: Plain },
    SoleMember { envelope: Plain, epoch: NewEpoch },
    Restore { backup: Box<Backup>, epoch: NewEpoch },
    Reset { node_file: Option<Plain> },
}

impl Order {
    /// Refuses what is sure to fail, so that a mistake costs a running node no reboot.
    pub async fn check(
        remote: &RemoteRecovery,
        recovery_key: RecoveryPublicKey,
        wire: RecoveryOrder,
        backup: Plain,
    ) -> Result<Self, Refusal> {
        if crate::os::trial::is_uncommitted() {
            // The node would be sealed to a system that does not boot next.
            let message = "the machine is trying an update; wait until it has committed that, or has fallen back";
            return Err(Refusal::new(Reason::Conflict, message));
        }
        let kind = wire.kind();
        let epoch = NewEpoch { number: wire.epoch.map(u64::from), force: wire.force };
        let envelope = Zeroizing::new(wire.envelope);
        let node_file = Some(Zeroizing::new(wire.node_file)).filter(|file| !file.is_empty());
        let work = match kind {
            RecoveryKind::Reseal => {
                check_envelope(remote, &envelope).await?;
                Work::Reseal { envelope }
            }
            RecoveryKind::SoleMember => {
                if check_envelope(remote, &envelope).await?.configuration.roster.is_none() {
                    return Err(Refusal::new(
                        Reason::Conflict,
                        "this node is no consensus member; recover a member, or restore a backup with --from",
                    ));
                }
                Work::SoleMember { envelope, epoch }
            }
            RecoveryKind::Restore => {
                check_can_restore(remote).await?;
                let parsed = tokio::task::spawn_blocking(move || Backup::parse(&backup)).await;
                let backup = parsed
                    .map_err(|error| Refusal::new(Reason::Failed, error.to_string()))?
                    .map_err(|cause| invalid(format!("cannot use the backup: {cause}")))?;
                Work::Restore { backup: Box::new(backup), epoch }
            }
            RecoveryKind::Reset => {
                check_confirmation(remote, &wire.confirm).await?;
                if let Some(Err(error)) = node_file.as_ref().map(|file| NodeFile::parse(file)) {
                    return Err(invalid(format!("cannot use the node file: {error}")));
                }
                Work::Reset { node_file }
            }
            RecoveryKind::Unspecified => {
                return Err(invalid("this release does not know that kind of recovery"));
            }
        };
        Ok(Self { recovery_key, work })
    }

    pub fn describe(&self) -> &'static str {
        match self.work {
            Work::Reseal { .. } => "a new seal",
            Work::SoleMember { .. } => "a recovery as the sole member",
            Work::Restore { .. } => "a restore",
            Work::Reset { .. } => "a reset",
        }
    }

    /// A restore may have to write every sector of an `authenticated` volume.
    pub fn time_limit(&self) -> Duration {
        Duration::from_hours(if matches!(self.work, Work::Restore { .. }) { 48 } else { 1 })
    }

    /// The node must have stopped.
    pub async fn carry_out(self, remote: &RemoteRecovery) -> anyhow::Result<RecoveryOutcome> {
        // This fails here, and is not refused earlier, because with no quorum nothing else can reboot the machine.
        anyhow::ensure!(
            matches!(self.work, Work::Reset { .. }) || !crate::os::trial::is_this_boot(),
            "the machine has not rebooted since its update, so its next boot state is not known. Nothing was changed; \
             repeat this command in a few minutes"
        );
        let (disk, layout) = (&remote.disk, remote.disk.layout());
        let options =
            Options { advertise: remote.port.address_now(), ..Options::clone(&remote.options) };
        let recovery = |secrets| Recovery { options, disk: disk.clone(), secrets, ca_pin: None };
        let recovered = match self.work {
            Work::Reseal { envelope } => recovery(Secrets::Envelope(envelope)).reseal().await?,
            Work::SoleMember { envelope, epoch } => {
                recovery(Secrets::Envelope(envelope)).sole_member(epoch).await?
            }
            Work::Restore { backup, epoch } => {
                // The node may have enrolled since the order was checked.
                if check_can_restore(remote).await? == Leftovers::OfRestore {
                    disk.wipe_image().await?;
                }
                RecoveryAccess::save(layout, self.recovery_key.clone(), Some(true))?;
                let recovered = recovery(Secrets::None).restore(*backup, epoch).await?;
                hearth_files::remove(&layout.node_file())?;
                RecoveryAccess::save(layout, self.recovery_key, Some(false))?;
                recovered
            }
            Work::Reset { node_file } => {
                // These come first: whenever the power fails, the machine knows its owner and its next cluster.
                RecoveryAccess::save(layout, self.recovery_key, None)?;
                match node_file {
                    Some(file) => hearth_files::replace(&layout.node_file(), &file)?,
                    None => drop(hearth_files::remove(&layout.node_file())?),
                }
                disk.wipe_image().await?;
                return Ok(RecoveryOutcome::default());
            }
        };
        Ok(to_wire(recovered))
    }
}

/// What a machine has that a restore may be made on.
#[derive(PartialEq)]
enum Leftovers {
    None,
    OfRestore,
}

async fn check_can_restore(remote: &RemoteRecovery) -> Result<Leftovers, Refusal> {
    let look = |layout: &Layout| {
        let is_restoring = RecoveryAccess::read(layout)?.is_some_and(|file| file.is_restoring);
        anyhow::Ok((is_restoring, layout.sealed().exists() || layout.sign_of_life()?.is_some()))
    };
    let (is_restoring, has_files) = (remote.disk.with(look).await)
        .map_err(|error| Refusal::new(Reason::Failed, format!("{error:#}")))?;
    if is_restoring && remote.status.current().phase != Phase::Running {
        return Ok(Leftovers::OfRestore);
    }
    if has_files || remote.node_id().await.is_some() {
        return Err(Refusal::new(
            Reason::Conflict,
            "a backup is restored only on a blank machine, and this machine has a node; first wipe the node with \
             `ctl node reset`, with no --config",
        ));
    }
    Ok(Leftovers::None)
}

async fn check_envelope(remote: &RemoteRecovery, plain: &[u8]) -> Result<Envelope, Refusal> {
    let envelope =
        Envelope::parse(remote.disk.layout(), plain).map_err(|error| invalid(error.to_string()))?;
    let owner = envelope.configuration.join_key.public().node_id();
    match remote.node_id().await {
        Some(id) if id != owner => Err(invalid(format!(
            "the recovery envelope is that of node {owner}, and this is node {id}"
        ))),
        _ => Ok(envelope),
    }
}

async fn check_confirmation(remote: &RemoteRecovery, confirm: &str) -> Result<(), Refusal> {
    let (id, name) = (remote.node_id().await.map(|id| id.to_string()), remote.name());
    if confirm == name || Some(confirm) == id.as_deref() {
        return Ok(());
    }
    Err(invalid(format!(
        "this machine is {name} ({}), and --confirm names {}; nothing was wiped. Check --node-address",
        id.as_deref().unwrap_or("blank"),
        printable(confirm)
    )))
}

fn invalid(message: impl Into<String>) -> Refusal {
    Refusal::new(Reason::InvalidInput, message)
}

fn to_wire(Recovered { node_id, restored }: Recovered) -> RecoveryOutcome {
    let outcome = RecoveryOutcome { node_id: node_id.to_string(), ..Default::default() };
    let Some(restored) = restored else { return outcome };
    let former = restored.from.members.into_iter().filter(|(id, _)| *id != node_id);
    RecoveryOutcome {
        cluster_id: restored.from.cluster_id.to_string(),
        epoch: restored.epoch,
        data_time: Some(time_to_wire(restored.from.taken)),
        former_members: former.map(|(id, name)| (id.to_string(), name)).collect(),
        damaged_records: restored.from.damaged_records,
        ..outcome
    }
}
