use hearth_model::Invalid;
use hearth_proto::convert::{list_from_wire, list_to_wire, policy_from_wire};
use hearth_proto::v1::host_service_server::HostService;
use hearth_proto::v1::*;
use tonic::Request;

use super::{Handlers, Replies, Reply, confirm, reply};
use crate::audit::Target;
use crate::gate::Authorized;
use crate::records::{HostRecord, NodeRecord};
use crate::rules::hosts::{self, HostSet, Progress};
use crate::store::Txn;

/// Each takes four of the 128 comparisons that etcd allows a transaction.
const HOSTS_PER_TRANSACTION: usize = 24;

#[tonic::async_trait]
impl HostService for Handlers {
    async fn apply_hosts(&self, request: Request<ApplyHostsRequest>) -> Reply<ApplyHostsResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let asked: Vec<_> =
                request.into_inner().hosts.into_iter().map(parse).collect::<Result<_, _>>()?;
            if let [only] = asked.as_slice() {
                who.aim_at(&Target::new(&only.name));
            }
            let by = who.role()?;
            let set = HostSet::new(&self.store().cached(), &asked, by)?;
            let (mut changed, mut progress) = (Vec::new(), Progress::default());
            while progress.applied < asked.len() {
                let apply = |txn: &mut Txn| {
                    confirm(&who, txn)?;
                    set.apply(txn, progress, HOSTS_PER_TRANSACTION, by, |txn, host| {
                        who.deed().record(txn, &Target::new(&host.name))
                    })
                };
                let (batch, next) = self.store().transact(apply).await?;
                changed.extend(batch);
                progress = next;
            }
            Ok(ApplyHostsResponse { changed })
        })
        .await
    }

    type ListHostsStream = Replies<ListHostsResponse>;

    async fn list_hosts(&self, request: Request<ListHostsRequest>) -> Reply<Self::ListHostsStream> {
        reply(async {
            let state = self.store().cached();
            let hosts = state.all::<HostRecord>().map(|(id, host)| Host {
                name: host.name.to_string(),
                public_key: host.join_key.to_string(),
                roles: list_to_wire(&host.policy.roles),
                labels: host.policy.labels.clone().into(),
                pod_cidrs: list_to_wire(&host.pod_cidrs),
                node_id: id.to_string(),
                node_state: state
                    .get::<NodeRecord>(id)
                    .map(|node| node.state.to_string())
                    .unwrap_or_default(),
            });
            Ok(self.pages(Authorized::of(&request)?, hosts.collect(), |hosts| ListHostsResponse {
                hosts,
            }))
        })
        .await
    }

    async fn delete_host(&self, request: Request<DeleteHostRequest>) -> Reply<DeleteHostResponse> {
        reply(async {
            let (who, name) = (Authorized::of(&request)?, request.get_ref().name.parse()?);
            self.audited(&who, Target::new(&name), |txn| hosts::delete(txn, &name, who.role()?))
                .await?;
            Ok(DeleteHostResponse {})
        })
        .await
    }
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
