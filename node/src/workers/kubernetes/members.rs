//! Changes the members of Kubernetes' etcd, one step at a time. The controller that leads etcd takes the steps.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_curator::{Etcd, EtcdMember};
use hearth_model::{NodeId, Refusal};
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1::{KubernetesMembers, RecordKubernetesMembersRequest};
use hearth_supervisor::Context;
use tokio::time::{Instant, sleep};

use super::order::Members;
use super::{Shared, etcd};

const INTERVAL: Duration = Duration::from_secs(1);
/// While a change is under way.
const BUSY_INTERVAL: Duration = Duration::from_millis(100);
/// A learner that has been silent for this long gives up its place, since etcd has room for one.
const LEARNER_PATIENCE: Duration = Duration::from_secs(30);

/// What the leader knows of a node that is a member, or is to be one.
#[derive(Clone, Copy, Debug, Default)]
struct Known {
    is_wanted: bool,
    wants_data: bool,
    is_linked: bool,
}

#[derive(Debug, PartialEq)]
enum Step {
    Add(NodeId),
    Promote(u64),
    Remove(u64),
    HandOver(u64),
}

pub(super) async fn run(shared: Shared, context: Context) -> anyhow::Result<()> {
    let (etcd, mut learner_heard, mut last_added) = (etcd::client().await?, Instant::now(), None);
    context.healthy();
    loop {
        shared.leads.wait().await;
        let is_busy = step(&shared, &etcd, &mut learner_heard, &mut last_added)
            .await
            .unwrap_or_else(|refusal| {
                tracing::debug!("etcd's members stay as they are: {refusal}");
                false
            });
        sleep(if is_busy { BUSY_INTERVAL } else { INTERVAL }).await;
    }
}

/// Returns whether a change is under way. It takes no step until the last one is on record.
async fn step(
    shared: &Shared,
    etcd: &Etcd,
    learner_heard: &mut Instant,
    last_added: &mut Option<NodeId>,
) -> Result<bool, Refusal> {
    let (members, own) = (etcd.members().await?, shared.worker.node_id);
    let connection = shared.worker.inbox.clone().current().map(|(connection, _)| connection);
    let nodes = shared.nodes.get().filter(|nodes| nodes.is_current);
    let leads = members.iter().any(|member| member.leader && member.node == Some(own));
    let Some((connection, nodes)) = connection.zip(nodes).filter(|_| leads) else {
        return Ok(false);
    };
    let ids = |voter| {
        members
            .iter()
            .filter(|member| member.voter == voter)
            .filter_map(|member| member.node)
            .collect()
    };
    let now = Members { voters: ids(true), learners: ids(false) };
    if now != shared.orders.borrow().members {
        let members = Some(KubernetesMembers {
            voters: list_to_wire(&now.voters),
            learners: list_to_wire(&now.learners),
        });
        let request = RecordKubernetesMembersRequest { cluster_id: shared.cluster_id, members };
        let record = async |curator: hearth_client::Connection| {
            curator.kubernetes().record_kubernetes_members(request.clone()).await
        };
        return connection.client.call("RecordKubernetesMembers", record).await.map(|_| true);
    }
    let is_linked = |id| id == own || shared.worker.peers.is_linked_for_kubernetes(id);
    let known = nodes.all.iter().filter(|(_, node)| node.peer.is_some()).map(|(id, node)| {
        (
            *id,
            Known {
                is_wanted: node.is_controller && !node.is_suspended,
                wants_data: node.wants_etcd_data && *id != own,
                is_linked: is_linked(*id),
            },
        )
    });
    if now.learners.iter().all(|id| is_linked(*id)) {
        *learner_heard = Instant::now();
    }
    let step =
        plan(&members, &known.collect(), learner_heard.elapsed() > LEARNER_PATIENCE, *last_added);
    match step {
        Some(Step::Add(id)) => etcd.add_learner(*last_added.insert(id)).await?,
        Some(Step::Promote(member)) => etcd.promote(member).await?,
        Some(Step::Remove(member)) => etcd.remove(member).await?,
        Some(Step::HandOver(member)) => etcd.hand_over(member).await?,
        None => return Ok(!now.learners.is_empty()),
    }
    Ok(true)
}

/// No step costs the quorum. New members take turns after `last_added`, so one that cannot join keeps no other out.
fn plan(
    members: &[EtcdMember],
    nodes: &BTreeMap<NodeId, Known>,
    is_learner_lost: bool,
    last_added: Option<NodeId>,
) -> Option<Step> {
    let known = |member: &EtcdMember| {
        member.node.and_then(|id| nodes.get(&id)).copied().unwrap_or_default()
    };
    if let Some(learner) = members.iter().find(|member| !member.voter) {
        return match known(learner) {
            Known { is_wanted: true, wants_data: false, is_linked: true } => {
                Some(Step::Promote(learner.id))
            }
            Known { is_wanted: true, .. } if !is_learner_lost => None,
            _ => Some(Step::Remove(learner.id)),
        };
    }
    let stays = |member: &EtcdMember| known(member).is_wanted && !known(member).wants_data;
    let can_go = |going: &&EtcdMember| {
        let linked =
            members.iter().filter(|other| other.id != going.id && known(other).is_linked).count();
        !stays(going) && linked * 2 > members.len() - 1
    };
    // The silent go first, and the leader last.
    let going =
        members.iter().filter(can_go).min_by_key(|member| (known(member).is_linked, member.leader));
    let heir = members.iter().find(|member| stays(member) && known(member).is_linked);
    match going.zip(heir) {
        Some((going, heir)) if going.leader => return Some(Step::HandOver(heir.id)),
        Some((going, _)) => return Some(Step::Remove(going.id)),
        None => {}
    }
    let is_new = |(id, node): &(&NodeId, &Known)| {
        node.is_wanted && node.wants_data && members.iter().all(|member| member.node != Some(**id))
    };
    nodes
        .iter()
        .filter(is_new)
        .map(|(id, _)| *id)
        .min_by_key(|id| (Some(*id) <= last_added, *id))
        .map(Step::Add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(number: u64) -> NodeId {
        NodeId::from_bytes([number as u8; 16])
    }

    /// A word for each node, of which the first leads: voter, learner, wanted, with no data, and heard from.
    fn step(words: &str, is_learner_lost: bool) -> Option<Step> {
        let all = || (0..).zip(words.split(' '));
        let member = |(number, word): (u64, &str)| {
            word.contains(['v', 'l']).then(|| EtcdMember {
                id: number,
                node: Some(id(number)),
                voter: word.contains('v'),
                leader: number == 0,
            })
        };
        let known = |(number, word): (u64, &str)| {
            (
                id(number),
                Known {
                    is_wanted: word.contains('w'),
                    wants_data: word.contains('n'),
                    is_linked: word.contains('h'),
                },
            )
        };
        plan(
            &Vec::from_iter(all().filter_map(member)),
            &all().map(known).collect(),
            is_learner_lost,
            None,
        )
    }

    #[test]
    fn a_member_comes_as_a_learner_and_votes_once_it_has_data() {
        assert_eq!(step("vwh w", false), None);
        assert_eq!(step("vwh wn", false), Some(Step::Add(id(1))));
        assert_eq!(step("vwh lwnh wn", false), None);
        assert_eq!(step("vwh lwh wn", false), Some(Step::Promote(1)));
        assert_eq!(step("vwh lwn wn", true), Some(Step::Remove(1)));
    }

    #[test]
    fn no_removal_costs_the_quorum_or_the_last_copy() {
        assert_eq!(step("vwh vh vwh", false), Some(Step::Remove(1)));
        assert_eq!(step("vwh vh vw", false), None);
        assert_eq!(step("vwh vh v", false), Some(Step::Remove(2)));
        assert_eq!(step("vh vwh", false), Some(Step::HandOver(1)));
        assert_eq!([step("vh", false), step("vh vh", false)], [None, None]);
        assert_eq!(step("vwh vwn vwh", false), Some(Step::Remove(1)));
    }
}
