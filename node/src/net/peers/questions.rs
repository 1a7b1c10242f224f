//! The requests that one member makes of another after the greeting, such as for a digest of the store.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context as _;
use futures_util::future::join_all;
use hearth_curator::AbsentNode;
use hearth_model::NodeId;
use hearth_pki::PublicKey;
use hearth_pki::tls::Credential;
use hearth_proto::v1::{DigestReply, DigestRequest, PeerHello, PeerReply};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{LocalPeer, Peers, wire};

/// A hash is of the whole store.
const DIGEST_DEADLINE: Duration = Duration::from_mins(2);

/// Another member's request, and the way back to it.
pub(crate) type DigestJob = (DigestRequest, oneshot::Sender<DigestReply>);

impl Peers {
    /// A member of an earlier release abstains.
    pub async fn ask_digest(
        &self,
        id: NodeId,
        request: DigestRequest,
    ) -> anyhow::Result<DigestReply> {
        let hello = PeerHello { wants_digest: true, ..Default::default() };
        let wire::Answer { reply, mut stream, .. } = self.call(id, hello).await?;
        if !reply.gives_digests {
            return Ok(DigestReply { abstains: true, ..Default::default() });
        }
        let exchange = async {
            wire::send(&mut stream, &request).await?;
            wire::receive(&mut stream).await
        };
        timeout(DIGEST_DEADLINE, exchange).await?
    }

    /// The etcd that has last run on a member's data.
    pub async fn ask_etcd_version(&self, id: NodeId) -> Option<String> {
        let answer = self.call(id, PeerHello::default()).await.ok()?;
        Some(hearth_model::one_line(&answer.reply.etcd_version))
            .filter(|version| !version.is_empty())
    }

    /// Whether so many members of the roster reject this member that one stale disk cannot explain it.
    pub async fn is_rejected_by_members(&self) -> bool {
        let (Some(roster), Some(seal)) = (self.cluster.roster(), self.cluster.seal.get()) else {
            return true;
        };
        let join_key = seal.configuration().join_key;
        let Ok(credential) = Credential::self_signed(&join_key) else { return false };
        let (id, hello) =
            (join_key.public().node_id(), PeerHello { epoch: roster.epoch, ..Default::default() });
        let mut addresses = BTreeSet::from_iter(self.cluster.directory.get().curators);
        addresses.extend(self.addresses());
        addresses.extend(roster.others(id).filter_map(|member| member.address.clone()));
        let is_listed = |key: &PublicKey| roster.others(id).any(|member| member.join_key == *key);
        let mut calls = Vec::new();
        for address in &addresses {
            calls.push(wire::call(address, &credential, is_listed, &hello));
        }
        let answers = join_all(calls).await.into_iter().flatten();
        let deniers: BTreeSet<_> = answers
            .filter(|answer| !answer.reply.fellow)
            .map(|answer| answer.key.node_id())
            .collect();
        deniers.len() >= (roster.members.len() / 2 + 1).min(roster.others(id).count())
    }

    async fn call(&self, id: NodeId, hello: PeerHello) -> anyhow::Result<wire::Answer> {
        let roster = self.cluster.roster().context("this node is not a member")?;
        let address =
            self.book.borrow().found.get(&id).cloned().context("the other member is not found")?;
        let join_key =
            self.cluster.seal.get().context("this node has no key")?.configuration().join_key;
        let is_it = |key: &_| roster.with_join_key(key).is_some_and(|member| member.node_id == id);
        let hello = PeerHello { epoch: roster.epoch, ..hello };
        let answer =
            wire::call(&address, &Credential::self_signed(&join_key)?, is_it, &hello).await?;
        anyhow::ensure!(
            answer.reply.fellow,
            "the other member does not count this node as a member"
        );
        Ok(answer)
    }
}

/// The epoch that a node has seen, and its curators if it is connected to one. It tells those to anyone.
pub(crate) async fn ask_for_curators(
    node: &AbsentNode,
    credential: &Credential,
) -> Option<PeerReply> {
    let hello = PeerHello { wants_curators: true, ..Default::default() };
    let answer = wire::call(&node.address, credential, |key| *key == node.join_key, &hello).await;
    Some(answer.ok()?.reply)
}

/// Passes a request on to whoever has the local etcd, so that this thread stays free for heartbeats.
pub(super) async fn give_digest(local: LocalPeer, mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    let exchange = async {
        let (request, (sender, reply)) = (wire::receive(&mut stream).await?, oneshot::channel());
        let jobs = local.peers.digest_jobs.get().context("etcd is not running")?;
        jobs.try_send((request, sender)).ok().context("too many members are asking")?;
        wire::send(&mut stream, &reply.await?).await
    };
    if let Ok(Err(error)) = timeout(DIGEST_DEADLINE, exchange).await {
        tracing::trace!("cannot give a digest: {error:#}");
    }
}
