//! Answers another member, or a curator that calls to give its address.

use std::sync::Arc;

use hearth_model::RosterVersion;
use hearth_pki::tls::{proven_curator, proven_key, server_config};
use hearth_proto::convert::{list_from_wire, list_to_wire};
use hearth_proto::v1::{PeerHello, PeerReply};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::StartHandshake;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::server::Accepted;
use tokio_rustls::server::TlsStream;

use super::tunnel::{Peer, Store};
use super::{Arrival, LocalPeer, member_statement, questions, tunnel, wire};

/// What a connection is for after the two messages.
enum FollowUp {
    Tunnel(Peer),
    Digest,
}

pub(super) async fn run(
    local: &LocalPeer,
    mut arrivals: mpsc::Receiver<Arrival>,
) -> anyhow::Result<()> {
    let credential = local.credential.clone();
    let config = server_config(move || Some(credential.clone()));
    let (mut strangers, mut tunnels) = (JoinSet::new(), JoinSet::new());
    loop {
        tokio::select! {
            Some((accepted, tcp, slot)) = arrivals.recv() => {
                let answered = tokio::time::timeout(wire::DEADLINE, answer(local.clone(), config.clone(), accepted, tcp));
                strangers.spawn(local.context.attribute(async move {
                    let answered = slot.eviction.cuts_short(answered).await;
                    drop(slot);
                    answered
                }));
            }
            Some(answered) = strangers.join_next() => match answered? {
                Some(Ok(Ok(Some((FollowUp::Tunnel(id), stream))))) => drop(tunnels.spawn(tunnel::inbound(local.clone(), id, stream))),
                Some(Ok(Ok(Some((FollowUp::Digest, stream))))) => drop(tunnels.spawn(questions::give_digest(local.clone(), stream))),
                Some(Ok(Err(error))) => tracing::debug!("cannot answer a peer: {error:#}"),
                _ => {}
            },
            Some(ended) = tunnels.join_next() => ended?,
            else => return Ok(()),
        }
    }
}

/// Returns the connection if more is to come on it.
async fn answer(
    local: LocalPeer,
    config: Arc<ServerConfig>,
    accepted: Accepted,
    tcp: std::net::TcpStream,
) -> anyhow::Result<Option<(FollowUp, TlsStream<TcpStream>)>> {
    let mut stream =
        StartHandshake::from_parts(accepted, TcpStream::from_std(tcp)?).into_stream(config).await?;
    let hello: PeerHello = wire::receive(&mut stream).await?;
    let (roster, key) = (local.roster(), proven_key(stream.get_ref().1));
    let epoch = local.epoch();
    let mut reply =
        PeerReply { epoch, generation: local.generation_in(epoch), ..Default::default() };
    let theirs = RosterVersion { epoch: hello.epoch, generation: hello.generation };
    let mut follow_up = None;
    if hello.wants_curators && local.server.connected.get().is_some() {
        reply.curators = list_to_wire(local.directory.get().curators);
    }

    if !hello.curators.is_empty() {
        let anchor =
            local.peers.cluster.seal.get().and_then(|seal| seal.configuration().identity.anchor);
        reply.succession = anchor.map(|it| it.statement().position.to_string()).unwrap_or_default();
    }

    if hello.kubernetes_cluster != 0 {
        let peers = local
            .peers
            .kubernetes
            .get()
            .filter(|peers| peers.cluster_id == hello.kubernetes_cluster);
        let caller = peers.and_then(|peers| {
            Some(*peers.members.iter().find(|(_, (own, _))| Some(*own) == key)?.0)
        });
        follow_up =
            caller.filter(|id| *id != local.id).map(|id| FollowUp::Tunnel((Store::Kubernetes, id)));
        reply.fellow = follow_up.is_some();
    } else if let Some((roster, member)) =
        roster.as_ref().and_then(|roster| Some((roster, roster.with_join_key(&key?)?)))
    {
        local.note_addresses(member, roster, &hello.addresses);
        if hello.epoch > roster.epoch || local.is_news(theirs) {
            let own = hello
                .addresses
                .get(member.node_id.as_str())
                .and_then(|address| address.parse().ok());
            local.hear_of(theirs, own.as_slice()).await;
        }
        reply.fellow = hello.epoch == roster.epoch && member.node_id != local.id;
        if reply.fellow && hello.wants_tunnel {
            follow_up = Some(FollowUp::Tunnel((Store::Hearth, member.node_id)));
        } else if reply.fellow && hello.wants_digest {
            (follow_up, reply.gives_digests) = (Some(FollowUp::Digest), true);
        } else if reply.fellow {
            reply.etcd_version = local.peers.etcd_version.borrow().clone().unwrap_or_default();
            reply.addresses = local.addresses_to_tell();
            // It has just come up, so this is the moment to greet it in turn.
            local.peers.book.send_if_modified(|book| {
                !book.found.contains_key(&member.node_id) || hello.wants_key
            });
        }
        // With a quorum there is a curator to ask, which goes by the records as they are now.
        if reply.fellow
            && hello.wants_key
            && local.server.curator.get().is_none()
            && *local.peers.is_alone.borrow()
            && let Some(key) = &member.cluster_unlock_key
        {
            tracing::info!("there is no quorum, so {member} gets its unlock key from this member");
            reply.cluster_unlock_key = key.0.expose().into();
        }
    } else if let Some(curator) = proven_curator(stream.get_ref().1, &local.cas(&hello.successions))
    {
        let roster =
            curator.roster.unwrap_or(RosterVersion { epoch: curator.epoch, generation: 0 });
        local.hear_of(roster, &list_from_wire(&hello.curators)?).await;
    } else if let Some((key, keys)) = key.filter(|_| local.is_news(theirs)).zip(local.store_keys())
        && keys.is_vouched(&member_statement(key.node_id(), theirs), &hello.member_proof)
    {
        // A member that came in after this one's disk was copied.
        let members: Vec<_> = hello.addresses.values().filter_map(|one| one.parse().ok()).collect();
        local.hear_of(theirs, &members).await;
    }
    wire::send(&mut stream, &reply).await?;
    Ok(follow_up.map(|follow_up| (follow_up, stream)))
}
