use hearth_model::{Refusal, one_line};
use hearth_proto::v1::store_service_server::StoreService;
use hearth_proto::v1::*;
use tonic::Request;

use super::{Handlers, Reply, reply};
use crate::audit::Target;
use crate::caller::not_allowed;
use crate::gate::Authorized;
use crate::records::NodeRecord;
use crate::rules::repair;
use crate::store::{State, Txn};

#[tonic::async_trait]
impl StoreService for Handlers {
    async fn repair_record(
        &self,
        request: Request<RepairRecordRequest>,
    ) -> Reply<RepairRecordResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let RepairRecordRequest { path, record } = request.get_ref();
            let target = Target::new(path);
            let repair = |txn: &mut Txn| {
                if !record.is_empty() {
                    return repair::restore(txn, path, record);
                }
                let is_damaged = txn.unguarded().damaged.contains_key(path);
                if is_damaged {
                    repair::check_drop(txn.unguarded(), path)?;
                    txn.describe("it is dropped");
                    who.deed().record(txn, &target);
                }
                Ok(is_damaged)
            };
            let changed = if record.is_empty() {
                who.aim_at(&target);
                let changed = self.store().transact(repair).await?;
                self.store().drop_damaged(path).await?;
                changed
            } else {
                self.audited(&who, target.clone(), repair).await?
            };
            Ok(RepairRecordResponse { changed })
        })
        .await
    }

    async fn hand_over_nodes(
        &self,
        request: Request<HandOverNodesRequest>,
    ) -> Reply<HandOverNodesResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let mut stale = State::default();
            for (path, value) in &request.get_ref().values {
                let json = self.store().keys().decrypt(path, value).map_err(|_| {
                    not_allowed(format!("{} is not under this store's key", one_line(path)))
                })?;
                stale.apply(path, 1, Some(&json))?;
            }
            let mut names = Vec::new();
            for (id, node) in stale.all::<NodeRecord>() {
                let adopt = |txn: &mut Txn| Ok::<_, Refusal>(repair::adopt(txn, &stale, *id));
                // Nearly all are known here, and a node that is up never stops being known.
                let is_news = adopt(&mut Txn::new(&self.store().cached()))?;
                if is_news && self.audited(&who, Target::named(*id, &node.name), adopt).await? {
                    names.push(node.name.to_string());
                }
            }
            Ok(HandOverNodesResponse { names })
        })
        .await
    }
}
