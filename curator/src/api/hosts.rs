//! Hosts. A call may apply a whole file of them, so it takes as many transactions as it needs.

use hearth_model::{Invalid, NodeId};
use hearth_proto::convert::{list_from_wire, list_to_wire, policy_from_wire};
use hearth_proto::v1::*;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{HostRecord, NodeRecord};
use crate::rules::hosts::{HostSet, Progress};
use crate::rules::{resource, scope};
use crate::store::{State, Txn};

/// Each takes four of the 128 comparisons that etcd allows a transaction.
const HOSTS_PER_TRANSACTION: usize = 24;

serve! { host_service_server::HostService:
    apply_hosts(ApplyHostsRequest) -> ApplyHostsResponse;
    list_hosts(ListHostsRequest) -> ListHostsResponse as ListHostsStream;
    delete_host(DeleteHostRequest) -> DeleteHostResponse;
}

async fn apply_hosts(call: Call, asked: ApplyHostsRequest) -> Reply<ApplyHostsResponse> {
    let hosts: Vec<_> = asked.hosts.into_iter().map(parse).collect::<Result<_, _>>()?;
    if let [only] = hosts.as_slice() {
        call.who.set_target(&Target::new(&only.name));
    }
    let begin = |txn: &mut Txn| call.who.confirm_as_author(txn);
    Ok(ApplyHostsResponse {
        changed: call.apply_hosts(&hosts, call.who.event().action, begin).await?,
    })
}

impl Call {
    /// Returns whether each is a change. Every transaction starts with `begin`.
    pub(super) async fn apply_hosts(
        &self,
        hosts: &[HostRecord],
        action: &'static str,
        begin: impl Fn(&mut Txn) -> Reply<()>,
    ) -> Reply<Vec<bool>> {
        let (request, event) = (self.request(false)?, self.who.event().with_action(action));
        let set = HostSet::new(&self.store.cached(), hosts, request)?;
        let (mut changed, mut progress) = (Vec::new(), Progress::default());
        while progress.applied < hosts.len() {
            let apply = |txn: &mut Txn| {
                begin(txn)?;
                set.apply(txn, progress, HOSTS_PER_TRANSACTION, request, |txn, host| {
                    event.record(txn, &Target::new(&host.name))
                })
            };
            let (batch, next) = self.store.transact(apply).await?;
            changed.extend(batch);
            progress = next;
        }
        Ok(changed)
    }
}

async fn list_hosts(call: Call, _: ListHostsRequest) -> StreamReply<ListHostsResponse> {
    let (state, scope) = (call.store.cached(), call.who.scope()?);
    let hosts = resource::list::<HostRecord>(&state)
        .filter(|(id, host)| scope::has_host(&state, scope, id, host))
        .map(|(id, host)| view(&state, id, host))
        .collect();
    call.pages(hosts, |hosts| ListHostsResponse { hosts })
}

async fn delete_host(call: Call, asked: DeleteHostRequest) -> Reply<DeleteHostResponse> {
    call.delete::<HostRecord>(&asked.name.parse()?, false).await?;
    Ok(DeleteHostResponse {})
}

fn parse(host: Host) -> Result<HostRecord, Invalid> {
    Ok(HostRecord {
        name: host.name.parse()?,
        join_key: host.public_key.parse()?,
        policy: policy_from_wire(host.labels, &host.roles, true, Some(1))?,
        pod_cidrs: list_from_wire(&host.pod_cidrs)?.into_iter().collect(),
        made_by: None,
    })
}

fn view(state: &State, id: &NodeId, host: &HostRecord) -> Host {
    let node = state.get::<NodeRecord>(id);
    Host {
        name: host.name.to_string(),
        public_key: host.join_key.to_string(),
        roles: list_to_wire(&host.policy.roles),
        labels: host.policy.labels.clone().into(),
        pod_cidrs: list_to_wire(&host.pod_cidrs),
        node_id: id.to_string(),
        node_state: node.map(|node| node.state.to_string()).unwrap_or_default(),
    }
}
