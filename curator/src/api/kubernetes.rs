//! Kubernetes: what users ask of it, and the certificates and the list of nodes that its own nodes fetch.

use std::collections::{BTreeMap, BTreeSet};

use hearth_model::kubernetes::{LEAST_NODE_CERTIFICATE_LIFETIME, USER_CERTIFICATE_LIFETIME};
use hearth_model::{Invalid, NodeId, Reason, Refusal};
use hearth_pki::kubernetes::Keys;
use hearth_pki::{Bytes, Validity};
use hearth_proto::convert::{duration_from_wire, duration_to_wire, list_from_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;
use tokio::sync::broadcast::error::TryRecvError;

use super::{Call, Outbox, PAGE, Reply, StreamReply, kubernetes_view, serve};
use crate::audit::Target;
use crate::auth::Caller;
use crate::records::{
    ClusterRecord, KubernetesNodeRecord, KubernetesRecord, NodeRecord, Part, Record,
};
use crate::rules::kubernetes::{self, Spec, certificates, upgrade};
use crate::rules::not_allowed;
use crate::sessions::kubernetes::describe;
use crate::store::{State, Store, Txn, damage};

const TARGET: &str = "kubernetes";

serve! { kubernetes_service_server::KubernetesService:
    enable_kubernetes(EnableKubernetesRequest) -> EnableKubernetesResponse;
    upgrade_kubernetes(UpgradeKubernetesRequest) -> UpgradeKubernetesResponse;
    restore_kubernetes(RestoreKubernetesRequest) -> RestoreKubernetesResponse;
    disable_kubernetes(DisableKubernetesRequest) -> DisableKubernetesResponse;
    get_kubernetes(GetKubernetesRequest) -> GetKubernetesResponse as GetKubernetesStream;
    import_kubernetes_image(ImportKubernetesImageRequest) -> ImportKubernetesImageResponse;
    certify_kubernetes_user(CertifyKubernetesUserRequest) -> CertifyKubernetesUserResponse;
    certify_kubernetes_node(CertifyKubernetesNodeRequest) -> CertifyKubernetesNodeResponse;
    watch_kubernetes_nodes(WatchKubernetesNodesRequest) -> WatchKubernetesNodesResponse as WatchKubernetesNodesStream;
    record_kubernetes_members(RecordKubernetesMembersRequest) -> RecordKubernetesMembersResponse;
}

async fn enable_kubernetes(
    call: Call,
    asked: EnableKubernetesRequest,
) -> Reply<EnableKubernetesResponse> {
    let spec = Spec {
        artifact: asked.artifact.parse()?,
        networks: (&asked.networks.unwrap_or_default()).try_into()?,
        drain_timeout: duration_from_wire(asked.drain_timeout)?,
    };
    let keys = Keys::generate(&call.store.cached().single::<ClusterRecord>()?.config.domain)?;
    let enable = |txn: &mut Txn| kubernetes::enable(txn, &spec, &keys, call.request(false)?);
    Ok(EnableKubernetesResponse { changed: call.audited(Target::new(TARGET), enable).await? })
}

async fn upgrade_kubernetes(
    call: Call,
    asked: UpgradeKubernetesRequest,
) -> Reply<UpgradeKubernetesResponse> {
    let (artifact, batch) =
        (asked.artifact.parse()?, Some(asked.batch).filter(|batch| *batch != 0));
    let start = |txn: &mut Txn| upgrade::start(txn, &artifact, batch, call.who.role()?);
    let changed = if asked.dry_run {
        call.store.dry_run(start)
    } else {
        call.audited(Target::new(TARGET), start).await
    };
    Ok(UpgradeKubernetesResponse { changed: changed? })
}

async fn restore_kubernetes(
    call: Call,
    asked: RestoreKubernetesRequest,
) -> Reply<RestoreKubernetesResponse> {
    // Serde's message may quote the value, and the record holds keys.
    let saved: KubernetesRecord = serde_json::from_str(&asked.record)
        .map_err(|_| Invalid::new("the backup's record of Kubernetes is not valid"))?;
    let data = (!asked.data.is_empty()).then(|| asked.data.parse()).transpose()?;
    let restore =
        |txn: &mut Txn| kubernetes::restore(txn, &saved, data.as_ref(), call.request(false)?);
    match data {
        Some(_) => call.audited(Target::new(TARGET), restore).await?,
        None => call.store.dry_run(restore)?,
    }
    Ok(RestoreKubernetesResponse {})
}

async fn disable_kubernetes(
    call: Call,
    _: DisableKubernetesRequest,
) -> Reply<DisableKubernetesResponse> {
    Ok(DisableKubernetesResponse {
        changed: call.audited(Target::new(TARGET), kubernetes::disable).await?,
    })
}

async fn get_kubernetes(call: Call, _: GetKubernetesRequest) -> StreamReply<GetKubernetesResponse> {
    let (cluster, nodes) = kubernetes_view::view(&call.store.cached(), call.who.scope()?)?;
    call.stream(async move |outbox| {
        outbox.send(GetKubernetesResponse { cluster, nodes: Vec::new() }).await?;
        for page in nodes.chunks(PAGE) {
            outbox.send(GetKubernetesResponse { cluster: None, nodes: page.into() }).await?;
        }
        Ok(())
    })
}

async fn import_kubernetes_image(
    call: Call,
    asked: ImportKubernetesImageRequest,
) -> Reply<ImportKubernetesImageResponse> {
    let name = asked.artifact.parse()?;
    let set = |txn: &mut Txn| kubernetes::set_image(txn, &name, !asked.remove, call.who.role()?);
    Ok(ImportKubernetesImageResponse { changed: call.audited(Target::new(&name), set).await? })
}

async fn certify_kubernetes_user(
    call: Call,
    asked: CertifyKubernetesUserRequest,
) -> Reply<CertifyKubernetesUserResponse> {
    let (name, role) = call.who.user()?;
    let authority = call
        .store
        .dry_run(|txn| kubernetes::enabled(txn).map(|record| record.keys.authority.clone()))?;
    let mut validity = Validity::starting(Timestamp::now(), USER_CERTIFICATE_LIFETIME);
    // Someone whom the provider has removed is out of Kubernetes as soon as they are out of Hearth.
    if let Caller::User { until, .. } = call.who.caller()
        && name.is_sso()
    {
        validity.expires = validity.expires.min(*until);
    }
    let certificate =
        authority.issue(&certificates::of_user(name, role), &asked.public_key, validity)?;
    Ok(CertifyKubernetesUserResponse {
        certificate: certificate.der().into(),
        expires: Some(time_to_wire(validity.expires)),
    })
}

async fn certify_kubernetes_node(
    call: Call,
    asked: CertifyKubernetesNodeRequest,
) -> Reply<CertifyKubernetesNodeResponse> {
    let id = call.who.node()?;
    let address = asked.address.parse().ok().filter(|_| asked.wireguard_key.len() == 32);
    let address =
        address.ok_or_else(|| Invalid::new("a node gives an IP address, and a key of 32 bytes"))?;
    let note = |txn: &mut Txn| {
        let (record, place, parts) = place_of(txn, id)?;
        let address = record.networks.check_node_address(address)?;
        let wireguard_key = Some(Bytes(asked.wireguard_key.clone()));
        txn.put(
            &id,
            &KubernetesNodeRecord { address: Some(address), wireguard_key, ..place.clone() },
        );
        let lifetime = txn
            .single::<ClusterRecord>()?
            .config
            .certificate_lifetime
            .max(LEAST_NODE_CERTIFICATE_LIFETIME);
        let identities = parts
            .iter()
            .flat_map(|part| certificates::of_part(record, *part, (id, &place.name, address)));
        Ok((
            record.id,
            record.keys.clone(),
            identities.collect::<Vec<_>>(),
            parts.contains(&Part::Controller),
            lifetime,
        ))
    };
    let (cluster_id, keys, identities, is_controller, lifetime) = call.store.transact(note).await?;
    let mut reply = CertifyKubernetesNodeResponse {
        cluster_id,
        renew_after: Some(duration_to_wire(lifetime / 3)),
        ..Default::default()
    };
    let validity = Validity::starting(Timestamp::now(), lifetime);
    for (usage, identity) in identities {
        let authority =
            if usage == certificates::FRONT_PROXY { &keys.front_proxy } else { &keys.authority };
        reply.certificates.insert(
            usage.into(),
            authority.issue(&identity, &asked.public_key, validity)?.der().into(),
        );
    }
    reply.certificates.insert("ca".into(), keys.authority.certificate().der().into());
    let others = keys.others();
    reply.further_certificates.extend(others.map(|(ca, _, _)| ("ca".into(), ca.to_pem())));
    if is_controller {
        let chain = keys.cross_certificates.iter().map(|one| one.to_pem()).collect();
        reply.further_certificates.insert("api-server".into(), chain);
        if let Some((_, front_proxy, service_accounts)) = others {
            reply.further_certificates.insert("front-proxy-ca".into(), front_proxy.to_pem());
            reply.other_service_account_key = service_accounts.public_pem()?;
        }
        reply
            .certificates
            .insert("front-proxy-ca".into(), keys.front_proxy.certificate().der().into());
        reply.service_account_key = keys.service_accounts.to_pem().to_string();
        reply.encryption_key = keys.encryption.expose().into();
    }
    Ok(reply)
}

async fn watch_kubernetes_nodes(
    call: Call,
    _: WatchKubernetesNodesRequest,
) -> StreamReply<WatchKubernetesNodesResponse> {
    let (id, store) = (call.who.node()?, call.store.clone());
    // A controller deletes the nodes that are not in the list, so that must not be an old one.
    store.sync().await?;
    store.dry_run(|txn| place_of(txn, id).map(drop))?;
    call.stream(async move |outbox| send_nodes(&store, id, &outbox).await)
}

async fn record_kubernetes_members(
    call: Call,
    asked: RecordKubernetesMembersRequest,
) -> Reply<RecordKubernetesMembersResponse> {
    let (id, members) = (call.who.node()?, asked.members.unwrap_or_default());
    let [voters, learners] =
        [members.voters, members.learners].map(|ids| list_from_wire(&ids).map(BTreeSet::from_iter));
    let (voters, learners) = (voters?, learners?);
    let record = |txn: &mut Txn| {
        if kubernetes::record_members(txn, (asked.cluster_id, id), &voters, &learners)? {
            call.who.event().record(txn, &Target::new(TARGET));
        }
        Ok(RecordKubernetesMembersResponse {})
    };
    call.store.transact(record).await
}

/// Refuses a node that has no part in Kubernetes.
fn place_of<'a>(
    txn: &mut Txn<'a>,
    id: NodeId,
) -> Reply<(&'a KubernetesRecord, &'a KubernetesNodeRecord, Vec<Part>)> {
    let record = kubernetes::enabled(txn)?;
    let parts =
        txn.get::<NodeRecord>(&id).map(|node| kubernetes::parts(txn.unguarded(), record, id, node));
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    let place = txn.get::<KubernetesNodeRecord>(&id).filter(|_| !parts.is_empty());
    Ok((record, place.ok_or_else(|| not_allowed("this node has no role in Kubernetes"))?, parts))
}

async fn send_nodes(
    store: &Store,
    reader: NodeId,
    outbox: &Outbox<WatchKubernetesNodesResponse>,
) -> Reply<()> {
    let (mut feed, mut changes) = (store.changes().node_feed(), store.changes().subscribe(None));
    // Hashes, since a curator holds this for each of its readers.
    let (mut sent, mut changed) = (BTreeMap::<NodeId, [u8; 8]>::new(), None::<BTreeSet<NodeId>>);
    let (mut view, mut members) = (None, Default::default());
    loop {
        let is_first = view.is_none();
        let (mut nodes, mut removed) = (Vec::new(), Vec::new());
        {
            let state = store.cached();
            check_whole(&state)?;
            let (record, _, parts) = place_of(&mut Txn::new(&state), reader)?;
            let now = (record.id, parts.contains(&Part::Etcd));
            if *view.get_or_insert(now) != now {
                return Err(Refusal::new(
                    Reason::Conflict,
                    "this node's part in Kubernetes has changed",
                ));
            }
            // Of all that concerns everyone, only this changes how a node is described.
            let now_members = (record.voters.clone(), record.learners.clone());
            if std::mem::replace(&mut members, now_members) != members {
                changed = None;
            }
            let all = || {
                state.table::<KubernetesNodeRecord>().keys().chain(sent.keys()).copied().collect()
            };
            for id in changed.take().unwrap_or_else(all) {
                match describe(&state, record, id, now.1) {
                    Some(node) => {
                        let hash = hash(&node);
                        if sent.insert(id, hash) != Some(hash) {
                            nodes.push(node);
                        }
                    }
                    None => removed.extend(sent.remove(&id).map(|_| id.to_string())),
                }
            }
        }
        for page in nodes.chunks(PAGE) {
            outbox
                .send(WatchKubernetesNodesResponse {
                    nodes: page.into(),
                    removed: Vec::new(),
                    is_partial: true,
                })
                .await?;
        }
        if is_first || !nodes.is_empty() || !removed.is_empty() {
            outbox.send(WatchKubernetesNodesResponse { removed, ..Default::default() }).await?;
        }
        changed = tokio::select! {
            () = changes.changed() => Some(BTreeSet::new()),
            id = feed.recv() => id.ok().map(|id| [id].into()),
        };
        loop {
            match feed.try_recv() {
                Ok(id) => changed.iter_mut().for_each(|ids| _ = ids.insert(id)),
                Err(TryRecvError::Lagged(_)) => changed = None,
                Err(_) => break,
            }
        }
    }
}

fn hash(node: &KubernetesNode) -> [u8; 8] {
    let digest = hearth_pki::sha256(&prost::Message::encode_to_vec(node));
    std::array::from_fn(|index| digest[index])
}

/// A node whose record is damaged would look as if it had left.
fn check_whole(state: &State) -> Reply<()> {
    let is_placed = |id: &NodeId| state.get::<KubernetesNodeRecord>(id).is_some();
    let node = state.damaged_ids::<NodeRecord>().find(is_placed).map(|id| NodeRecord::path(&id));
    let place = state
        .damaged_ids::<KubernetesNodeRecord>()
        .next()
        .map(|id| KubernetesNodeRecord::path(&id));
    node.or(place).map_or(Ok(()), |path| Err(damage::refusal(&path)))
}
