//! Planning, applying and exporting documents.
//!
//! An application can take more transactions than one. So it holds a lock, and first checks that its plan is still the same.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::{DocumentKind, Invalid, NodeId, NodeState, Reason, Refusal};
use hearth_nodefile::{Document, NodeSpec, Sources, Spec};
use hearth_proto::convert::{list_from_wire, pages_of};
use hearth_proto::v1::*;
use hearth_proto::{MAX_DOCUMENT_BYTES, MAX_DOCUMENTS, to_refusal};
use prost::Message;
use tokio::sync::Semaphore;
use tonic::Streaming;

use super::node_change::NODES_PER_TRANSACTION;
use super::{Call, Reply, StreamReply, serve};
use crate::auth::access;
use crate::records::{ApplyLockRecord, LastApplyRecord, NodeRecord, Only};
use crate::rules::documents::{Caller, Difference, Fault, Plan, Step, stored};
use crate::store::{Txn, damage, in_background};

const RECEIVE_DEADLINE: Duration = Duration::from_mins(5);
/// Frees the lock of a curator that dies with it.
const LOCK_LIFE: Duration = Duration::from_secs(15);

/// A plan copies the records, so only a few are made at a time.
static PLANNING: Semaphore = Semaphore::const_new(2);

serve! { document_service_server::DocumentService:
    plan_documents(Streaming<PlanDocumentsRequest>) -> PlanDocumentsResponse as PlanDocumentsStream;
    apply_documents(Streaming<ApplyDocumentsRequest>) -> ApplyDocumentsResponse;
    export_documents(ExportDocumentsRequest) -> ExportDocumentsResponse as ExportDocumentsStream;
}

async fn plan_documents(
    call: Call,
    asked: Streaming<PlanDocumentsRequest>,
) -> StreamReply<PlanDocumentsResponse> {
    let (call, set) = (Arc::new(call), receive(asked, |message| message.set).await?);
    let pages = plan(&call, set, |plan| {
        let fingerprint = plan.fingerprint().into();
        let changes = pages_of(plan.differences.iter().map(view_change));
        let faults = pages_of(plan.faults.into_iter().map(view_fault));
        let (effects, warnings) = (plan.effects, plan.warnings);
        let mut pages =
            vec![PlanDocumentsResponse { effects, warnings, fingerprint, ..Default::default() }];
        pages.extend(
            changes
                .into_iter()
                .map(|changes| PlanDocumentsResponse { changes, ..Default::default() }),
        );
        pages.extend(
            faults.into_iter().map(|faults| PlanDocumentsResponse { faults, ..Default::default() }),
        );
        pages
    });
    call.send_all(pages.await?)
}

async fn apply_documents(
    call: Call,
    asked: Streaming<ApplyDocumentsRequest>,
) -> Reply<ApplyDocumentsResponse> {
    let set = DocumentSet { compare_only: false, ..receive(asked, |message| message.set).await? };
    if set.request_id == 0 {
        return Err(Invalid::new("the request needs a random id").into());
    }
    // In a task of its own, so that a caller who disconnects does not leave it half done.
    let work = tokio::spawn(async move {
        let (call, etcd) = (Arc::new(call), |call: &Call| call.store.etcd().clone());
        let (lease, etcd) = (etcd(&call).grant_lease(LOCK_LIFE).await?, etcd(&call));
        let outcome = tokio::select! {
            outcome = Box::pin(apply(&call, set, lease)) => outcome,
            lost = etcd.keep_lease(lease, LOCK_LIFE / 5) => Err(lost),
        };
        // If this fails, the lease runs out.
        let _ = etcd.revoke_lease(lease).await;
        outcome
    });
    work.await.map_err(|error| Refusal::new(Reason::Failed, error.to_string()))??;
    Ok(ApplyDocumentsResponse {})
}

async fn export_documents(
    call: Call,
    _: ExportDocumentsRequest,
) -> StreamReply<ExportDocumentsResponse> {
    let (store, rights) = (call.store.clone(), call.who.rights()?.clone());
    let export = move || {
        let state = store.cached();
        // Pruning by an export that lacks a resource would delete the resource once it is repaired.
        if let Some(path) = state.damaged.keys().find(|path| !damage::is_dispensable(path)) {
            return Err(damage::refusal(path));
        }
        let is_new = |id: &NodeId| {
            state.get::<NodeRecord>(id).is_some_and(|node| node.state == NodeState::New)
        };
        let all = DocumentKind::ALL.iter().flat_map(|kind| stored::all(&state, *kind, &rights));
        let mut all: Vec<_> = all.map(|one| one.document).collect();
        all.retain(
            |one| !matches!(&one.spec, Spec::Node(NodeSpec { id: Some(id), .. }) if is_new(id)),
        );
        drop(state);
        let view = |one: &Document| ExportedDocument {
            kind: one.kind().to_string(),
            name: one.name(),
            id: one.id(),
            text: one.to_text(),
        };
        Ok(pages_of(all.iter().map(view)))
    };
    let pages = in_background(move || Ok(export())).await??;
    call.send_all(
        pages.into_iter().map(|documents| ExportDocumentsResponse { documents }).collect(),
    )
}

async fn receive<T>(
    mut stream: Streaming<T>,
    part: fn(T) -> Option<DocumentSet>,
) -> Reply<DocumentSet> {
    let read = async {
        let (mut whole, mut bytes) = (None::<DocumentSet>, 0);
        while let Some(message) = stream.message().await.map_err(to_refusal)? {
            let mut next = part(message).unwrap_or_default();
            bytes += next.documents.iter().map(Message::encoded_len).sum::<usize>();
            let documents = std::mem::take(&mut next.documents);
            let all = &mut whole.get_or_insert(next).documents;
            if bytes > MAX_DOCUMENT_BYTES || all.len() + documents.len() > MAX_DOCUMENTS {
                return Err(hearth_proto::too_many_documents().into());
            }
            all.extend(documents);
        }
        Ok(whole.unwrap_or_default())
    };
    let late = |_| Refusal::new(Reason::TimedOut, "the documents took too long to arrive");
    tokio::time::timeout(RECEIVE_DEADLINE, read).await.map_err(late)?
}

/// `finish` runs off the runtime too.
async fn plan<T: Send + 'static>(
    call: &Arc<Call>,
    set: DocumentSet,
    finish: fn(Plan) -> T,
) -> Reply<T> {
    let (turn, call) = (PLANNING.acquire().await, call.clone());
    call.store.sync().await?;
    let work = move || {
        let _turn = turn;
        let prune: BTreeSet<DocumentKind> = list_from_wire(&set.prune_kinds)?.into_iter().collect();
        let (mut documents, mut faults) = (Vec::new(), Vec::new());
        for (place, wire) in set.documents.into_iter().enumerate() {
            match parse(wire) {
                Ok(document) => documents.push((place, document)),
                Err(cause) => {
                    faults.push(Fault { place: Some(place), key: "", refusal: cause.into() })
                }
            }
        }
        if !faults.is_empty() {
            return Ok(finish(Plan::of_faults(faults)));
        }
        let caller = Caller {
            request: call.request(set.force)?,
            may: &|method| access::check_method(call.who.user()?.0, call.who.rights()?, method),
            confirm: &|txn| call.who.confirm_as_author(txn),
        };
        let state = call.store.cached();
        let mut plan = Plan::compare(&state, documents, &prune, &caller);
        let copy = (!set.compare_only && !plan.differences.is_empty())
            .then(|| (state.fork(), call.members.alive(&state)));
        drop(state);
        if let Some((copy, alive)) = copy {
            plan.rehearse(copy, &caller, &alive);
        }
        Ok(finish(plan))
    };
    in_background(move || Ok(work())).await?
}

fn parse(wire: hearth_proto::v1::Document) -> Result<Document, Invalid> {
    let unreadable = |errors: Vec<hearth_nodefile::Error>| {
        let cause = errors.first().map(hearth_nodefile::Error::cause).unwrap_or_default();
        Invalid::new(format!("this curator cannot read it: {cause}"))
    };
    let found = Document::parse(&wire.text, &mut Sources::default()).map_err(unreadable)?;
    let [located] = found.try_into().map_err(|_| Invalid::new("send each document by itself"))?;
    let mut document = located.document;
    document
        .fill_secrets(wire.secrets.into_iter().map(|(slot, bytes)| (slot, bytes.into())).collect());
    Ok(document)
}

async fn apply(call: &Arc<Call>, set: DocumentSet, lease: i64) -> Reply<()> {
    let (request_id, force, expected) = (set.request_id, set.force, set.fingerprint.clone());
    if !call.store.transact(|txn| lock(txn, call, request_id, lease)).await? {
        return Ok(());
    }
    let (fingerprint, plan) = plan(call, set, |plan| (plan.fingerprint(), plan)).await?;
    if fingerprint[..] != expected {
        return Err(conflict("the cluster has been changed since this was planned"));
    }
    if let Some(fault) = plan.faults.into_iter().next() {
        return Err(fault.refusal);
    }
    let begin = |txn: &mut Txn| match txn.get::<ApplyLockRecord>(&Only) {
        Some(lock) if lock.request_id == request_id => call.who.confirm_as_author(txn),
        _ => Err(cut_off()),
    };
    let note = |is_finished| {
        call.store.transact(move |txn| {
            txn.get::<ApplyLockRecord>(&Only)
                .filter(|lock| lock.request_id == request_id)
                .ok_or_else(cut_off)?;
            Ok(txn.put(&Only, &LastApplyRecord { request_id, is_finished }))
        })
    };
    note(false).await?;
    let change = async {
        for batch in batches(&plan.steps) {
            let run = |txn: &mut Txn| {
                begin(txn)?;
                for (action, step) in batch {
                    if step.run(txn, call.request(force)?)? {
                        call.who.event().with_action(action).record(txn, &step.target);
                    }
                }
                Ok(())
            };
            call.store.transact(run).await?;
            hearth_faults::point(format_args!("apply: step made"));
        }
        if !plan.hosts.is_empty() {
            let action = access::check_method(
                call.who.user()?.0,
                call.who.rights()?,
                "HostService/ApplyHosts",
            )?;
            call.apply_hosts(&plan.hosts, action, begin).await?;
        }
        Ok(())
    };
    change.await.map_err(|refusal: Refusal| {
        let words = format!(
            "some changes may have been made, and then: {refusal}; apply again to make the rest"
        );
        Refusal::new(refusal.reason, words)
    })?;
    note(true).await.map(drop)
}

/// Returns whether the work is still to do. A call is repeated when its answer is lost.
fn lock(txn: &mut Txn, call: &Call, request_id: u64, lease: i64) -> Reply<bool> {
    call.who.confirm(txn)?;
    let last = txn.get::<LastApplyRecord>(&Only).filter(|last| last.request_id == request_id);
    match (txn.get::<ApplyLockRecord>(&Only), last) {
        (_, Some(last)) if last.is_finished => Ok(false),
        (Some(lock), _) if lock.request_id == request_id => {
            Err(Refusal::new(Reason::Unavailable, "the documents are still being applied"))
        }
        (_, Some(_)) => Err(cut_off()),
        (Some(lock), None) => Err(conflict(&format!("{} is applying documents", lock.user))),
        (None, None) => {
            txn.put_leased(
                &Only,
                &ApplyLockRecord { request_id, user: call.who.user()?.0.clone() },
                lease,
            );
            Ok(true)
        }
    }
}

fn conflict(cause: &str) -> Refusal {
    Refusal::new(
        Reason::Conflict,
        format!("{cause}, so nothing was changed; see `ctl diff`, and apply again"),
    )
}

fn cut_off() -> Refusal {
    Refusal::new(
        Reason::Failed,
        "the curator was cut off after some of the changes; apply again to make the rest",
    )
}

/// A rule does not see the writes of its own transaction, so steps share one only if each has its own subject.
fn batches<'a>(steps: &'a [(&'static str, Step)]) -> Vec<&'a [(&'static str, Step)]> {
    let (mut batches, mut rest) = (Vec::new(), steps);
    while !rest.is_empty() {
        let mut subjects = BTreeSet::new();
        let is_apart = |(_, step): &&'a (_, Step)| {
            step.sole_subject.as_ref().is_some_and(|one| subjects.insert(one))
        };
        let batch;
        (batch, rest) = rest
            .split_at(rest.iter().take(NODES_PER_TRANSACTION).take_while(is_apart).count().max(1));
        batches.push(batch);
    }
    batches
}

fn view_change(difference: &Difference) -> DocumentChange {
    let ([old_text, new_text], document) = (difference.texts(), difference.document());
    let (kind, name) = (document.kind().to_string(), document.name());
    DocumentChange {
        document: difference.place.map(|place| place as u32),
        kind,
        name,
        old_text,
        new_text,
    }
}

fn view_fault(Fault { place, key, refusal }: Fault) -> DocumentFault {
    let (document, reason) = (place.map(|place| place as u32), refusal.reason.to_string());
    DocumentFault { document, key: key.into(), reason, message: refusal.message }
}
