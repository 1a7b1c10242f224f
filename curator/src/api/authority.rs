//! The calls that replace the CA and the unlock keys, and that give the successions to anyone.

use std::ops::Bound;

use futures_util::future::try_join_all;
use hearth_model::{Invalid, NodeId, Reason, Refusal};
use hearth_pki::ClusterUnlockKey;
use hearth_pki::succession::Succession;
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, PAGE, Reply, StreamReply, rotation_view, serve};
use crate::audit::Target;
use crate::records::{ClusterRecord, NodeRecord, Only, RotationRecord, UnlockKeyVersion};
use crate::rules::rotation::{Proposal, Request};
use crate::rules::{successions, unlock_keys};
use crate::sessions::key_holders;
use crate::store::{Txn, lock};

/// With room for some twenty signatures.
const MAX_SUCCESSION_BYTES: usize = 8 << 10;

const NODE_KEYS_AT_ONCE: usize = 256;

serve! { authority_service_server::AuthorityService:
    get_successions(GetSuccessionsRequest) -> GetSuccessionsResponse;
    draft_succession(DraftSuccessionRequest) -> DraftSuccessionResponse;
    add_succession(AddSuccessionRequest) -> AddSuccessionResponse;
    get_rotation(GetRotationRequest) -> GetRotationResponse as GetRotationStream;
    replace_unlock_key(ReplaceUnlockKeyRequest) -> ReplaceUnlockKeyResponse;
    list_node_keys(ListNodeKeysRequest) -> ListNodeKeysResponse;
    add_restore_keys(AddRestoreKeysRequest) -> AddRestoreKeysResponse;
}

async fn get_successions(
    call: Call,
    asked: GetSuccessionsRequest,
) -> Reply<GetSuccessionsResponse> {
    let state = call.store.cached();
    let chain = successions::from(&state, asked.from.unwrap_or_default().into());
    Ok(GetSuccessionsResponse { successions: chain.map(Succession::to_json).collect() })
}

async fn draft_succession(
    call: Call,
    asked: DraftSuccessionRequest,
) -> Reply<DraftSuccessionResponse> {
    if asked.replaces_ca && asked.request_id == 0 {
        return Err(Invalid::new("request_id is 0; give a random number").into());
    }
    let request =
        Request { id: asked.request_id, is_compromised: asked.compromised, force: asked.force };
    let draft = |txn: &mut Txn| {
        call.who.confirm(txn)?;
        let is_begun =
            txn.get::<RotationRecord>(&Only).is_some_and(|one| one.request_id == request.id);
        let proposal = if asked.replaces_ca {
            Proposal::for_rotation(txn, request)
        } else {
            Proposal::for_owner(txn, asked.force)
        };
        Ok((proposal?, is_begun))
    };
    let (proposal, is_begun) = call.store.transact(draft).await?;
    let succession =
        proposal.as_ref().map(|one| one.draft.succession.to_json()).unwrap_or_default();
    *lock(&call.who.peer().proposal) = proposal.map(Box::new);
    Ok(DraftSuccessionResponse { succession, is_begun })
}

async fn add_succession(call: Call, asked: AddSuccessionRequest) -> Reply<AddSuccessionResponse> {
    if asked.succession.len() > MAX_SUCCESSION_BYTES {
        return Err(
            Invalid::new(format!("a succession has at most {MAX_SUCCESSION_BYTES} bytes")).into()
        );
    }
    let signed = Succession::parse(&asked.succession)?;
    let proposal = lock(&call.who.peer().proposal).take();
    let mut proposal = proposal.ok_or_else(|| {
        Refusal::new(Reason::Conflict, "this connection has no draft; call DraftSuccession first")
    })?;
    proposal.draft.succession.take_signatures(signed);
    let accept =
        |txn: &mut Txn| call.who.confirm(txn).and_then(|()| proposal.accept(txn, Timestamp::now()));
    if proposal.rotation.is_none() {
        // The change of the key has its own entry in the audit log.
        return call.store.transact(accept).await.map(|()| AddSuccessionResponse {});
    }
    // The store key goes first, so that the new CA's key is never under the old one.
    let check = |txn: &mut Txn| {
        accept(&mut Txn::new(txn.unguarded()))?;
        crate::rules::members::guard(txn).map(drop)
    };
    call.store.replace_key(check).await?;
    let id = call.store.cached().single::<ClusterRecord>()?.id;
    call.audited(Target::new(id), accept).await?;
    tracing::info!("a rotation of the CA has begun");
    Ok(AddSuccessionResponse {})
}

async fn get_rotation(call: Call, asked: GetRotationRequest) -> StreamReply<GetRotationResponse> {
    let (rotation, mut nodes) = rotation_view::view(&call.store.cached(), call.who.rights()?)?;
    nodes.retain(|_| !asked.brief);
    call.stream(async move |outbox| {
        outbox.send(GetRotationResponse { rotation: Some(rotation), nodes: Vec::new() }).await?;
        for page in nodes.chunks(PAGE * PAGE) {
            outbox.send(GetRotationResponse { rotation: None, nodes: page.into() }).await?;
        }
        Ok(())
    })
}

async fn replace_unlock_key(
    call: Call,
    asked: ReplaceUnlockKeyRequest,
) -> Reply<ReplaceUnlockKeyResponse> {
    let (id, key) =
        (call.who.node()?, ClusterUnlockKey(asked.cluster_unlock_key.as_slice().try_into()?));
    let version = UnlockKeyVersion { epoch: asked.epoch, rotation: asked.rotation };
    call.store.transact(|txn| unlock_keys::replace(txn, id, version, &key)).await?;
    Ok(ReplaceUnlockKeyResponse {
        is_everywhere: key_holders::behind(&call.store.cached(), id).is_empty(),
    })
}

async fn list_node_keys(call: Call, asked: ListNodeKeysRequest) -> Reply<ListNodeKeysResponse> {
    let start = match asked.after.as_str() {
        "" => Bound::Unbounded,
        after => Bound::Excluded(after.parse::<NodeId>()?),
    };
    call.store.sync().await?;
    let state = call.store.cached();
    let cluster = state.single::<ClusterRecord>()?;
    let nodes = state
        .table::<NodeRecord>()
        .range((start, Bound::Unbounded))
        .take_while(|_| cluster.restored.is_some());
    let shut = nodes.filter(|(_, (_, node))| {
        node.cluster_unlock_key.is_some() && node.unlock_key_version.epoch < cluster.epoch
    });
    Ok(ListNodeKeysResponse {
        node_keys: shut
            .take(NODE_KEYS_AT_ONCE)
            .map(|(id, (_, node))| (id.to_string(), node.node_key.as_bytes().into()))
            .collect(),
        epochs: unlock_keys::restore_epochs(cluster.restored_epoch.unwrap_or(1)..cluster.epoch),
    })
}

async fn add_restore_keys(
    call: Call,
    asked: AddRestoreKeysRequest,
) -> Reply<AddRestoreKeysResponse> {
    if !(1..=NODE_KEYS_AT_ONCE).contains(&asked.keys.len()) {
        return Err(Invalid::new(format!("give the keys of 1 to {NODE_KEYS_AT_ONCE} nodes")).into());
    }
    let add = async |(id, bytes): (&String, &Vec<u8>)| {
        let id: NodeId = id.parse()?;
        let keys = bytes.chunks(32).take(8).map(|key| key.try_into().map(ClusterUnlockKey));
        let keys = keys.collect::<Result<Vec<_>, Invalid>>()?;
        let add = |txn: &mut Txn| {
            call.who.confirm(txn)?;
            let mut node = txn.get::<NodeRecord>(&id).cloned();
            node.iter_mut().for_each(|node| unlock_keys::add_others(node, keys.clone()));
            Ok(node.map(|node| txn.put(&id, &node)))
        };
        call.store.transact(add).await
    };
    let mut additions = Vec::new();
    for entry in &asked.keys {
        additions.push(add(entry));
    }
    try_join_all(additions).await?;
    Ok(AddRestoreKeysResponse {})
}
