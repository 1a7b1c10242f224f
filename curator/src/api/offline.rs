//! The calls for offline policies. Users declare them, and each node fetches its own grant.

use hearth_model::{Invalid, NodeId, NodeState, PolicyName, format_time, one_line};
use hearth_proto::convert::{
    duration_from_wire, duration_to_wire, list_from_wire, list_to_wire, time_from_wire,
};
use hearth_proto::v1::*;

use super::{Call, PAGE, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{ClusterRecord, NodeRecord, OfflineRecord, Record, StatusRecord};
use crate::rules::offline;
use crate::sessions::peers::{offline_site, offline_sites, offline_version};
use crate::store::{State, Txn, damage};

/// Of a node's events in one report, and of the neighbours that it asks about.
const MAX_ENTRIES: usize = 64;

serve! { offline_service_server::OfflineService:
    allow_offline(AllowOfflineRequest) -> AllowOfflineResponse;
    list_offline(ListOfflineRequest) -> ListOfflineResponse as ListOfflineStream;
    remove_offline(RemoveOfflineRequest) -> RemoveOfflineResponse;
    fetch_offline_grant(FetchOfflineGrantRequest) -> FetchOfflineGrantResponse;
    report_offline(ReportOfflineRequest) -> ReportOfflineResponse;
}

async fn allow_offline(call: Call, asked: AllowOfflineRequest) -> Reply<AllowOfflineResponse> {
    let OfflinePolicy { name, selector, limit, alone, .. } = asked.policy.unwrap_or_default();
    let policy =
        OfflineRecord { selector: selector.parse()?, limit: duration_from_wire(limit)?, alone };
    let applied = call.apply::<OfflineRecord>(&name.parse()?, &policy, false).await?;
    Ok(AllowOfflineResponse { changed: applied.changed })
}

async fn list_offline(call: Call, _: ListOfflineRequest) -> StreamReply<ListOfflineResponse> {
    call.store.sync().await?;
    let state = call.store.cached();
    let parts = state.all::<OfflineRecord>().flat_map(|(name, policy)| parts(&state, name, policy));
    call.pages(parts.collect(), |policies| ListOfflineResponse { policies })
}

async fn remove_offline(call: Call, asked: RemoveOfflineRequest) -> Reply<RemoveOfflineResponse> {
    call.delete::<OfflineRecord>(&asked.name.parse()?, false).await?;
    Ok(RemoveOfflineResponse {})
}

async fn fetch_offline_grant(
    call: Call,
    asked: FetchOfflineGrantRequest,
) -> Reply<FetchOfflineGrantResponse> {
    let id = call.who.node()?;
    let known: Vec<NodeId> = list_from_wire(&asked.known[..asked.known.len().min(MAX_ENTRIES)])?;
    call.store.sync().await?;
    let state = call.store.cached();
    // Damage is no reason to take a grant away.
    if let Some(name) = state.damaged_ids::<OfflineRecord>().next() {
        return Err(damage::refusal(&OfflineRecord::path(&name)));
    }
    let grant_of = |id: NodeId| {
        let node = state.get::<NodeRecord>(&id)?;
        Some((offline::grant(&state, id, node)?, node))
    };
    let is_whole =
        |id: &NodeId| !state.is_damaged::<NodeRecord>(id) && !state.is_damaged::<StatusRecord>(id);
    state.require_whole::<StatusRecord>(&id)?;
    let mut reply = FetchOfflineGrantResponse {
        withdrawn: list_to_wire(
            known.into_iter().filter(|other| is_whole(other) && grant_of(*other).is_none()),
        ),
        epoch: state.single::<ClusterRecord>()?.epoch,
        revision: state.revision,
        ..Default::default()
    };
    let Some((policy, node)) = grant_of(id) else { return Ok(reply) };
    let key_if = |node: &NodeRecord, is_given: bool| {
        node.cluster_unlock_key
            .as_ref()
            .filter(|_| is_given)
            .map_or(Vec::new(), |key| key.0.expose().to_vec())
    };
    let neighbour = |other: &NodeId| {
        let (policy, node) = grant_of(*other)?;
        Some(OfflineNeighbour {
            join_key: node.join_key.as_bytes().into(),
            name: node.name.to_string(),
            address: state.get::<StatusRecord>(other)?.address.to_string(),
            unlock_key: key_if(node, !policy.alone),
        })
    };
    let own = offline::site(&state, node);
    let site = offline_site(&state, own);
    let neighbours = offline::neighbours(&site, id);
    reply.version = offline_version(&state, id, &neighbours);
    (reply.limit, reply.own_key) =
        (Some(duration_to_wire(policy.limit)), key_if(node, policy.alone));
    reply.neighbours = neighbours.iter().filter_map(neighbour).collect();
    Ok(reply)
}

async fn report_offline(call: Call, asked: ReportOfflineRequest) -> Reply<ReportOfflineResponse> {
    let id = call.who.node()?;
    if asked.events.len() > MAX_ENTRIES {
        return Err(Invalid::new(format!("a report has at most {MAX_ENTRIES} events")).into());
    }
    let record = |txn: &mut Txn| {
        for event in &asked.events {
            let action = match event.kind.as_str() {
                "opened" => "offline.open",
                "gave-key" => "offline.give-key",
                _ => "offline.stay-shut",
            };
            let time = format_time(time_from_wire(event.time).unwrap_or_default());
            txn.describe(format_args!(
                "at {time} by the node's clock: {}",
                one_line(&event.detail)
            ));
            call.who.event().with_action(action).record(txn, &Target::node(txn.unguarded(), id));
        }
        Ok(ReportOfflineResponse {})
    };
    call.store.transact(record).await
}

/// A policy, once for each page of its nodes. There is always a first page.
fn parts(state: &State, name: &PolicyName, policy: &OfflineRecord) -> Vec<OfflinePolicy> {
    let sites = offline_sites(state, |site| site.is_some());
    let view = |(id, node): (&NodeId, &NodeRecord)| {
        offline::policy_for(state, &node.granted_labels())
            .filter(|(own, _)| *own == name && node.state == NodeState::Up)?;
        let site = offline::site(state, node);
        let problem = offline::obstacle(state, *id, node, policy).or_else(|| {
            let neighbours =
                sites.get(&site).map_or(Vec::new(), |site| offline::neighbours(site, *id));
            let saved = state.get::<StatusRecord>(id)?.offline_version;
            if neighbours.is_empty() && !policy.alone {
                Some("no other node of its site has a policy".into())
            } else {
                (saved != offline_version(state, *id, &neighbours))
                    .then(|| "it has not saved its latest grant yet".into())
            }
        });
        Some(OfflineNode {
            id: id.to_string(),
            name: node.name.to_string(),
            site: site.unwrap_or_default().into(),
            problem: problem.unwrap_or_default(),
        })
    };
    let nodes: Vec<_> = state.all::<NodeRecord>().filter_map(view).collect();
    let mut pages = nodes.chunks(PAGE);
    let part = |nodes: &[OfflineNode]| OfflinePolicy {
        name: name.to_string(),
        selector: policy.selector.to_string(),
        limit: Some(duration_to_wire(policy.limit)),
        alone: policy.alone,
        nodes: nodes.into(),
    };
    [pages.next().unwrap_or_default()].into_iter().chain(pages).map(part).collect()
}
