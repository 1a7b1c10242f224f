//! The calls for artifacts. Users push, list and delete them, and nodes fetch those that they are assigned.

use std::collections::BTreeSet;
use std::ops::Range;

use hearth_artifact::{Part, PushStep, blocking};
use hearth_model::artifact::{ArtifactName, Digest};
use hearth_model::{NodeId, Reason, Refusal, Selector};
use hearth_proto::convert::{list_from_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{ArtifactRecord, MemberRecord, NodeRecord, StatusRecord};
use crate::rules::artifacts::{self, failure, holds, is_majority};
use crate::rules::enrolment::record_to_serve;
use crate::rules::{links, resource, scope, sites};
use crate::store::{State, Txn};

serve! { artifact_service_server::ArtifactService:
    push_artifact(PushArtifactRequest) -> PushArtifactResponse;
    push_chunks(PushChunksRequest) -> PushChunksResponse;
    list_artifacts(ListArtifactsRequest) -> ListArtifactsResponse as ListArtifactsStream;
    delete_artifact(DeleteArtifactRequest) -> DeleteArtifactResponse;
    locate_artifact(LocateArtifactRequest) -> LocateArtifactResponse;
    read_artifact(ReadArtifactRequest) -> ReadArtifactResponse;
    check_reader(CheckReaderRequest) -> CheckReaderResponse;
    find_unused(FindUnusedRequest) -> FindUnusedResponse;
}

async fn push_artifact(call: Call, asked: PushArtifactRequest) -> Reply<PushArtifactResponse> {
    let name: ArtifactName = asked.name.parse()?;
    let contents = (&asked.contents.unwrap_or_default()).try_into()?;
    let versions = asked.kubernetes_version.parse().ok().zip(asked.etcd_version.parse().ok());
    let rights = call.who.rights()?;
    let record = ArtifactRecord {
        deployer_scope: scope::is_deployer(rights).then(|| rights.selector.clone()),
        bundle: versions
            .map(|(kubernetes, etcd)| crate::records::BundleVersions { kubernetes, etcd }),
        system: asked.system.map(TryInto::try_into).transpose()?,
        file_name: Some(asked.file_name).filter(|name| !name.is_empty()),
        ..ArtifactRecord::new(contents, Timestamp::now())
    };
    // What will be refused at the end is refused before any byte is sent.
    call.who.set_target(&Target::new(&name));
    let request = call.request(false)?;
    call.store.dry_run(|txn| {
        resource::apply::<ArtifactRecord>(txn, &name, &record, request)
            .and_then(|_| txn.check_whole())
    })?;
    let disk = disk(&call)?;
    let step = blocking(move || disk.push(&contents, asked.manifest_offset, &asked.manifest));
    let mut reply = PushArtifactResponse::default();
    match step.await.map_err(|refusal| on_this_member(&call, refusal))? {
        PushStep::Manifest(offset) => reply.manifest_offset = Some(offset),
        PushStep::Chunks(ranges) => reply.missing = ranges.into_iter().map(Into::into).collect(),
        PushStep::Busy => {}
        PushStep::Whole => {
            reply.changed = call.apply::<ArtifactRecord>(&name, &record, false).await?.changed;
            reply.done = true;
        }
    }
    Ok(reply)
}

async fn push_chunks(call: Call, asked: PushChunksRequest) -> Reply<PushChunksResponse> {
    let (digest, disk) = (asked.digest.parse()?, disk(&call)?);
    let write = blocking(move || match disk.partial(&digest) {
        Some(partial) => partial.write(asked.offset, &asked.data),
        None => Err(Refusal::new(Reason::NotFound, "no such push is in progress")),
    });
    write.await.map_err(|refusal| on_this_member(&call, refusal))?;
    Ok(PushChunksResponse {})
}

async fn list_artifacts(
    call: Call,
    asked: ListArtifactsRequest,
) -> StreamReply<ListArtifactsResponse> {
    let only: Option<ArtifactName> =
        Some(asked.name).filter(|name| !name.is_empty()).map(|name| name.parse()).transpose()?;
    let rights = call.who.rights()?;
    let is_seen = |record: &&ArtifactRecord| scope::has_artifact(rights, record);
    let list = |txn: &mut Txn| {
        let state = txn.unguarded();
        let view = |name, record| limited(view(state, name, record), &rights.selector);
        Ok(match &only {
            Some(name) => {
                let record = txn.get(name).filter(is_seen);
                txn.check_whole()?;
                vec![view(name, record.ok_or_else(|| resource::missing::<ArtifactRecord>(name))?)]
            }
            None => resource::list(state)
                .filter(|(_, record)| is_seen(record))
                .map(|(name, record)| view(name, record))
                .collect(),
        })
    };
    call.pages(call.store.transact(list).await?, |artifacts| ListArtifactsResponse { artifacts })
}

async fn delete_artifact(
    call: Call,
    asked: DeleteArtifactRequest,
) -> Reply<DeleteArtifactResponse> {
    call.delete::<ArtifactRecord>(&asked.name.parse()?, false).await?;
    Ok(DeleteArtifactResponse {})
}

async fn locate_artifact(
    call: Call,
    asked: LocateArtifactRequest,
) -> Reply<LocateArtifactResponse> {
    let (id, digest) = (call.who.node()?, asked.digest.parse()?);
    let avoid: BTreeSet<NodeId> = list_from_wire(&asked.avoid)?.into_iter().collect();
    require_assigned(&call, &digest).await?;
    let (state, random) = (call.store.cached(), fastrand::usize(..));
    let source = |id: NodeId, is_upstream| {
        let address = state.get::<StatusRecord>(&id)?.address.to_string();
        Some(ArtifactSource { node_id: id.to_string(), address, is_upstream })
    };
    let neighbour = sites::neighbour(&state, id, &digest, &avoid, random);
    let holders =
        artifacts::is_member(&state, id).then(|| sites::holders(&state, id, &digest, random));
    Ok(LocateArtifactResponse {
        neighbour: neighbour.and_then(|neighbour| source(neighbour.id, neighbour.is_upstream)),
        has_site: sites::site_of(&state, id).is_some(),
        holders: holders.into_iter().flatten().filter_map(|id| source(id, false)).collect(),
    })
}

async fn read_artifact(call: Call, asked: ReadArtifactRequest) -> Reply<ReadArtifactResponse> {
    let read = asked.read.unwrap_or_default();
    let (digest, disk) = (read.digest.parse()?, disk(&call)?);
    require_assigned(&call, &digest).await?;
    if read.suspect {
        disk.suspect(&digest);
    }
    let part = if read.manifest { Part::Manifest } else { Part::Bytes };
    let range = Range::from(read.range.unwrap_or_default());
    let data = blocking(move || Ok(disk.read(&digest, part, range))).await?;
    let cap = links::cap(&call.store.cached(), call.who.node()?, |limits| limits.download);
    if let Some((rate, uplink)) = cap {
        call.sessions.downloads.take_turn(uplink, rate.time_for(data.len())).await;
    }
    Ok(ReadArtifactResponse { data })
}

async fn check_reader(call: Call, asked: CheckReaderRequest) -> Reply<CheckReaderResponse> {
    let (id, key) = (asked.node_id.parse()?, asked.node_key.as_slice().try_into()?);
    let is_served = |state: &State| {
        let node: Option<&NodeRecord> = record_to_serve(state, id).ok().flatten();
        node.is_some_and(|node| node.node_key == key)
    };
    let mut allowed = confirm(&call, is_served).await?;
    if allowed {
        let digest = asked.digest.parse()?;
        allowed = confirm(&call, |state| artifacts::is_assigned(state, id, &digest)).await?;
    }
    Ok(CheckReaderResponse { allowed })
}

async fn find_unused(call: Call, asked: FindUnusedRequest) -> Reply<FindUnusedResponse> {
    let held = list_from_wire(&asked.digests)?.into_iter().collect();
    call.store.sync().await?;
    let unused = artifacts::unused(&call.store.cached(), call.who.node()?, held);
    Ok(FindUnusedResponse { digests: list_to_wire(unused) })
}

/// Whether something holds. The cache may be behind the curator that gave the assignment, so a "no" is confirmed.
async fn confirm(call: &Call, is_true: impl Fn(&State) -> bool) -> Reply<bool> {
    if is_true(&call.store.cached()) {
        return Ok(true);
    }
    call.store.sync().await?;
    Ok(is_true(&call.store.cached()))
}

async fn require_assigned(call: &Call, digest: &Digest) -> Reply<()> {
    let id = call.who.node()?;
    if confirm(call, |state| artifacts::is_assigned(state, id, digest)).await? {
        return Ok(());
    }
    Err(Refusal::new(Reason::NotFound, format!("this node is not assigned the artifact {digest}")))
}

fn disk(call: &Call) -> Reply<hearth_artifact::Store> {
    let refusal = || Refusal::new(Reason::Failed, "this curator has no disk for artifacts");
    call.artifacts.clone().ok_or_else(refusal)
}

fn on_this_member(call: &Call, refusal: Refusal) -> Refusal {
    let member = call.store.cached().name(&call.members.node_id);
    Refusal::new(refusal.reason, format!("on the member {member}, {refusal}"))
}

/// A limited user is not told the members' names.
fn limited(mut artifact: Artifact, scope: &Selector) -> Artifact {
    if !scope.is_empty() {
        artifact.members.fill("a member".into());
        if !artifact.problem.is_empty() {
            artifact.problem = "a member cannot fetch it; ask an admin".into();
        }
    }
    artifact
}

fn view(state: &State, name: &ArtifactName, record: &ArtifactRecord) -> Artifact {
    let digest = &record.digest;
    let members = state.all::<MemberRecord>().map(|(id, _)| *id);
    let (holders, lacking): (Vec<_>, Vec<_>) = members.partition(|id| holds(state, *id, digest));
    let is_fetching = |id| state.is_present(id) && failure(state, id, digest).is_none();
    let has_majority = is_majority(state, |id| holds(state, id, digest));
    let trouble = |id: &NodeId| match failure(state, *id, digest) {
        _ if !state.is_present(*id) => {
            (!has_majority).then(|| format!("{} is unreachable", state.name(id)))
        }
        error => Some(format!("{}: {}", state.name(id), error?)),
    };
    let mut problem = lacking.iter().filter_map(trouble).collect::<Vec<_>>().join("; ");
    if holders.is_empty() && !lacking.iter().any(|id| is_fetching(*id)) {
        problem = format!("no member has its bytes; push it again ({problem})");
    }
    let mut members: Vec<_> = holders.iter().map(|id| state.name(id)).collect();
    members.sort();
    Artifact {
        name: name.to_string(),
        contents: Some((&record.contents()).into()),
        pushed: Some(time_to_wire(record.pushed)),
        members,
        used_by: artifacts::used_by(state, name),
        has_majority,
        expects_majority: is_majority(state, |id| holds(state, id, digest) || is_fetching(id)),
        problem,
    }
}
