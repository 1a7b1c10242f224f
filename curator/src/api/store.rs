//! Repairing damaged records, and taking over the nodes that only a stale member has known.

use hearth_model::one_line;
use hearth_proto::v1::*;

use super::{Call, Reply, serve};
use crate::audit::Target;
use crate::records::NodeRecord;
use crate::rules::{not_allowed, repair};
use crate::store::{State, Txn};

serve! { store_service_server::StoreService:
    repair_record(RepairRecordRequest) -> RepairRecordResponse;
    hand_over_nodes(HandOverNodesRequest) -> HandOverNodesResponse;
}

async fn repair_record(call: Call, asked: RepairRecordRequest) -> Reply<RepairRecordResponse> {
    let RepairRecordRequest { path, record } = &asked;
    let target = Target::new(path);
    let changed = if record.is_empty() {
        drop_record(&call, path, &target).await?
    } else {
        call.audited(target, |txn| repair::restore(txn, path, record)).await?
    };
    Ok(RepairRecordResponse { changed })
}

/// No rule can delete a damaged record, so the audit entry has a transaction of its own.
async fn drop_record(call: &Call, path: &str, target: &Target) -> Reply<bool> {
    let note = |txn: &mut Txn| {
        let is_damaged = txn.unguarded().damaged.contains_key(path);
        if is_damaged {
            repair::check_drop(txn.unguarded(), path)?;
            txn.describe("it is dropped");
            call.who.event().record(txn, target);
        }
        Ok(is_damaged)
    };
    call.who.set_target(target);
    let changed = call.store.transact(note).await?;
    call.store.drop_damaged(path).await?;
    Ok(changed)
}

async fn hand_over_nodes(call: Call, asked: HandOverNodesRequest) -> Reply<HandOverNodesResponse> {
    let mut stale = State::default();
    for (path, value) in &asked.values {
        let json = call.store.keys().decrypt(path, value).map_err(|_| {
            not_allowed(format!("{} is not under this store's key", one_line(path)))
        })?;
        stale.apply(path, 1, Some(&json))?;
    }
    let (caller, mut names) = (call.who.node()?, Vec::new());
    for (id, node) in stale.all::<NodeRecord>() {
        let adopt = |txn: &mut Txn| Ok(repair::adopt(txn, &stale, *id));
        // Nearly all are known here, and a node that is up never stops being known.
        let adopt = call.with_audit(Target::named(*id, &node.name), adopt);
        if call.store.transact_if_needed(adopt).await? {
            names.push(node.name.to_string());
        }
        let keep = |txn: &mut Txn| Ok(repair::keep_unlock_key(txn, node, *id, caller));
        let keep = call.with_audit(Target::named(*id, &node.name), keep);
        call.store.transact_if_needed(keep).await?;
    }
    Ok(HandOverNodesResponse { names })
}
