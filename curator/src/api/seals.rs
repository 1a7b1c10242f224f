//! The calls for permits to reseal, and for unlocking a node whose TPM will not unseal.

use std::time::Duration;

use hearth_attest::PcrValues;
use hearth_model::{Invalid, NodeId, NodeState, Reason, Refusal};
use hearth_pki::Bytes;
use hearth_proto::convert::optional_duration_from_wire;
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Outbox, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::auth::Authorized;
use crate::records::{AttestationRecord, LockRecord, NodeRecord};
use crate::rules::nodes::Departure;
use crate::rules::{enrolment, policy, references, scope, seals};
use crate::store::{Store, Txn};

const DEFAULT_TTL: Duration = Duration::from_hours(24);
/// An envelope with the largest roster and list of endpoints is a third of this.
const MAX_ENVELOPE_BYTES: usize = 128 << 10;
/// After this many, the store has been away for so long that the curator's lease has gone too.
const WITHDRAW_TRIES: usize = 10;

serve! { seal_service_server::SealService:
    reseal(ResealRequest) -> ResealResponse;
    report_lock(ReportLockRequest) -> ReportLockResponse as ReportLockStream;
    get_lock(GetLockRequest) -> GetLockResponse;
    unlock(UnlockRequest) -> UnlockResponse;
}

async fn reseal(call: Call, asked: ResealRequest) -> Reply<ResealResponse> {
    let ttl = optional_duration_from_wire(asked.ttl)?.unwrap_or(DEFAULT_TTL);
    let done =
        if asked.permit == 0 { "loses its permit to reseal" } else { "gets a permit to reseal" };
    if asked.permit != 0 {
        let ids =
            references::resolve_all(&call.store.cached(), call.who.scope()?, &asked.nodes, |_| {
                None
            })?;
        call.sessions
            .await_arrival(&ids, |state, id| {
                state.get::<NodeRecord>(&id).is_some_and(|node| node.state == NodeState::Up)
            })
            .await;
    }
    let permit = |txn: &mut Txn, node, now| seals::permit(txn, node, asked.permit, ttl, now);
    Ok(ResealResponse { changes: call.change(&asked.nodes, done, Departure::No, permit).await? })
}

async fn report_lock(mut call: Call, asked: ReportLockRequest) -> StreamReply<ReportLockResponse> {
    let ReportLockRequest { lock, evidence } = asked;
    let (lock, shown) = (lock.unwrap_or_default(), call.who.peer().examine(evidence.as_ref()));
    let id: NodeId = lock.node_id.parse()?;
    let record = LockRecord {
        stream: fastrand::u64(..),
        lease: call.sessions.lease.id(),
        sealed_pcrs: PcrValues::from_wire(&lock.sealed_pcrs)?,
        envelope: bounded(lock.envelope)?,
        parcel: None,
    };
    call.who.act_as(format!("node:{id}"));
    let target = Target::node(&call.store.cached(), id);
    // Made first, so that a caller who hangs up during the write leaves no record.
    let mut guard = LockGuard {
        store: call.store.clone(),
        id,
        stream: record.stream,
        may_be_written: shown.is_ok(),
    };
    let written =
        call.audited(target, |txn| seals::lock(txn, id, &record, &shown, Timestamp::now())).await;
    guard.may_be_written =
        written.as_ref().err().is_none_or(|refusal| refusal.reason == Reason::Unavailable);
    written?;
    call.who.peer().locked_node.get_or_init(|| id);
    call.stream(|outbox| guard.relay(outbox))
}

async fn get_lock(call: Call, asked: GetLockRequest) -> Reply<GetLockResponse> {
    let state = call.store.cached();
    let id = references::resolve(&state, call.who.scope()?, &asked.node)?;
    let lock = find(&mut Txn::new(&state), id, &call.who)?;
    let hardware = state.get::<AttestationRecord>(&id).and_then(|record| record.hardware.as_ref());
    let lock = Lock {
        node_id: id.to_string(),
        envelope: lock.envelope.0.clone(),
        attestation_key: hardware
            .map(|hardware| hardware.attestation_key.0.clone())
            .unwrap_or_default(),
        sealed_pcrs: lock.sealed_pcrs.to_wire(),
    };
    Ok(GetLockResponse { lock: Some(lock) })
}

async fn unlock(call: Call, asked: UnlockRequest) -> Reply<UnlockResponse> {
    let id = references::resolve(&call.store.cached(), call.who.scope()?, &asked.node)?;
    let hearth_attest::Parcel { credential, ciphertext } = asked.parcel.unwrap_or_default().into();
    let parcel = [bounded(credential.blob)?, bounded(credential.seed)?, bounded(ciphertext)?];
    let pass_on = |txn: &mut Txn| {
        let lock = find(txn, id, &call.who)?;
        if lock.parcel.as_ref() != Some(&parcel) {
            let with_parcel = LockRecord { parcel: Some(parcel.clone()), ..lock.clone() };
            txn.put_leased(&id, &with_parcel, lock.lease);
        }
        Ok(UnlockResponse {})
    };
    let target = Target::node(&call.store.cached(), id);
    call.audited(target, pass_on).await
}

/// Keeps a node's lock on record until dropped.
struct LockGuard {
    store: Store,
    id: NodeId,
    stream: u64,
    may_be_written: bool,
}

impl LockGuard {
    async fn relay(self, outbox: Outbox<ReportLockResponse>) -> Result<(), Refusal> {
        let (mut subscription, mut sent) = (self.store.changes().subscribe(Some(self.id)), None);
        loop {
            let parcel = {
                let state = self.store.cached();
                enrolment::known(&mut Txn::new(&state), self.id)?;
                let own =
                    state.get::<LockRecord>(&self.id).filter(|lock| lock.stream == self.stream);
                let lapsed = || Refusal::new(Reason::Unavailable, "the report has expired");
                own.ok_or_else(lapsed)?.parcel.clone()
            };
            if sent.replace(parcel.clone()).as_ref() != Some(&parcel) {
                let wire = |[blob, seed, ciphertext]: [Bytes; 3]| Parcel {
                    credential: Some(Credential { blob: blob.0, seed: seed.0 }),
                    ciphertext: ciphertext.0,
                };
                outbox.send(ReportLockResponse { parcel: parcel.map(wire) }).await?;
            }
            subscription.changed().await;
        }
    }
}

impl Drop for LockGuard {
    fn drop(&mut self) {
        let (store, id, stream) = (self.store.clone(), self.id, self.stream);
        let withdraw = move |txn: &mut Txn| {
            if txn.get::<LockRecord>(&id).is_some_and(|lock| lock.stream == stream) {
                txn.delete::<LockRecord>(&id);
            }
            Ok(())
        };
        if let (true, Ok(runtime)) = (self.may_be_written, tokio::runtime::Handle::try_current()) {
            runtime.spawn(async move {
                for _ in 0..WITHDRAW_TRIES {
                    match store.transact(withdraw).await {
                        Ok(()) => return,
                        Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                    }
                }
            });
        }
    }
}

fn find<'a>(txn: &mut Txn<'a>, id: NodeId, who: &Authorized) -> Result<&'a LockRecord, Refusal> {
    scope::check_node(txn, who.scope()?, id)?;
    policy::check_node(txn, id, who.role()?)?;
    let name = &enrolment::known(txn, id)?.name;
    let message = || {
        format!(
            "{name} has not reported that it is locked; if the node cannot reach a curator, give its address with --node-address"
        )
    };
    txn.get::<LockRecord>(&id).ok_or_else(|| Refusal::new(Reason::Conflict, message()))
}

fn bounded(bytes: Vec<u8>) -> Result<Bytes, Invalid> {
    Some(Bytes(bytes))
        .filter(|bytes| bytes.0.len() <= MAX_ENVELOPE_BYTES)
        .ok_or_else(|| Invalid::new("the envelope or parcel is too large"))
}
