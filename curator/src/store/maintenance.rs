//! The calls that change etcd itself: its members, its history and its file.

use std::time::Duration;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType, CompactionOptions, MemberAddOptions};
use hearth_model::{NodeId, Reason, Refusal};

use super::Etcd;
use super::etcd::{call, describe, is_compacted};

/// etcd can drop a change of members without a word, so the wait is short, and the outcome looked up.
const CHANGE_DEADLINE: Duration = Duration::from_secs(2);
/// These rewrite the database.
const SLOW_DEADLINE: Duration = Duration::from_mins(5);

/// bbolt grows a file by up to this much at once.
const SPARE: u64 = 16 << 20;

/// One member, as etcd itself has it.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct EtcdMember {
    pub id: u64,
    pub node: Option<NodeId>,
    pub voter: bool,
    pub leader: bool,
}

/// A socket in etcd's working directory. It names a member, not an address, so it never changes.
pub fn peer_url(node: NodeId) -> String {
    format!("unix://{node}:0")
}

impl Etcd {
    #[doc(hidden)]
    pub async fn members(&self) -> Result<Vec<EtcdMember>, Refusal> {
        let mut cluster = self.client.cluster_client();
        let (list, status) = tokio::try_join!(call(cluster.member_list()), self.status())?;
        let node_of = |url: &String| url.strip_prefix("unix://")?.strip_suffix(":0")?.parse().ok();
        let members = list.members().iter().map(|member| EtcdMember {
            id: member.id(),
            node: member.peer_urls().first().and_then(node_of),
            voter: !member.is_learner(),
            leader: member.id() == status.leader,
        });
        Ok(members.collect())
    }

    #[doc(hidden)]
    pub async fn add_learner(&self, node: NodeId) -> Result<(), Refusal> {
        let learner = Some(MemberAddOptions::new().with_is_learner());
        within(CHANGE_DEADLINE, self.client.cluster_client().member_add([peer_url(node)], learner))
            .await
    }

    /// etcd refuses until the learner has caught up.
    #[doc(hidden)]
    pub async fn promote(&self, member: u64) -> Result<(), Refusal> {
        within(CHANGE_DEADLINE, self.client.cluster_client().member_promote(member)).await
    }

    #[doc(hidden)]
    pub async fn remove(&self, member: u64) -> Result<(), Refusal> {
        within(CHANGE_DEADLINE, self.client.cluster_client().member_remove(member)).await
    }

    #[doc(hidden)]
    pub async fn hand_over(&self, member: u64) -> Result<(), Refusal> {
        within(CHANGE_DEADLINE, self.client.maintenance_client().move_leader(member)).await
    }

    /// Drops every version of every value that was replaced up to `revision`.
    pub(crate) async fn compact(&self, revision: i64) -> Result<(), Refusal> {
        let physical = Some(CompactionOptions::new().with_physical());
        match within(SLOW_DEADLINE, self.client.kv_client().compact(revision, physical)).await {
            Err(refusal) if is_compacted(&refusal) => Ok(()),
            outcome => outcome,
        }
    }

    /// Gives the local database's free pages back. This etcd serves nothing meanwhile.
    pub(crate) async fn defragment(&self) -> Result<(), Refusal> {
        within(SLOW_DEADLINE, self.client.maintenance_client().defragment()).await
    }

    /// A defragmentation writes a copy of what is in use, and etcd panics if the disk fills meanwhile.
    pub(crate) fn check_room_to_defragment(&self, used: u64) -> Result<(), Refusal> {
        let Some(dir) = &self.data_dir else { return Ok(()) };
        let disk = rustix::fs::statvfs(&**dir).map_err(|errno| {
            Refusal::new(Reason::Failed, format!("cannot check {}: {errno}", dir.display()))
        })?;
        let (free, needed) = (disk.f_bavail.saturating_mul(disk.f_frsize), used + used / 4 + SPARE);
        if free < needed {
            let message = format!(
                "etcd's database is not defragmented: defragmenting needs {} MiB free in {}, and only {} MiB are \
                 free; make room on that disk",
                needed.div_ceil(1 << 20),
                dir.display(),
                free >> 20
            );
            return Err(Refusal::new(Reason::Conflict, message));
        }
        Ok(())
    }

    /// Lets the cluster take writes again. A member that is still full raises its alarm anew.
    pub(crate) async fn clear_space_alarms(&self) -> Result<(), Refusal> {
        let mut maintenance = self.client.maintenance_client();
        for alarm in
            call(maintenance.alarm(AlarmAction::Get, AlarmType::Nospace, None)).await?.alarms()
        {
            let mut options = AlarmOptions::new();
            options.with_member(alarm.member_id());
            call(maintenance.alarm(AlarmAction::Deactivate, AlarmType::Nospace, Some(options)))
                .await?;
        }
        Ok(())
    }
}

async fn within<T>(
    deadline: Duration,
    call: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<(), Refusal> {
    let late = |_| Refusal::new(Reason::Unavailable, "etcd did not answer in time");
    tokio::time::timeout(deadline, call).await.map_err(late)?.map(drop).map_err(describe)
}

/// Before 3.4.21 and 3.5.5, a sole member could confirm a write that a crash then lost.
pub fn check_etcd_version(version: &str) -> anyhow::Result<()> {
    Ok(hearth_backup::check_etcd_version(version)?)
}
