//! Calling the nodes that are connected to no curator, at their last known addresses, to tell them
//! where the curators are. It is how they find a cluster that has moved, or has been restored.

use std::time::Duration;

use futures_util::StreamExt;
use hearth_curator::{Absentee, Curator};
use hearth_model::Refusal;
use hearth_pki::tls::Credential;
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1::{PeerHello, PeerReply};
use hearth_supervisor::Context;
use tokio::time::{Instant, sleep};

use super::wire;
use crate::Daemon;

/// The pause grows with the curator's age. The first leaves time for those that need no call.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 32;

/// Reads `curator`.
pub(crate) async fn summon(daemon: Daemon, context: Context) -> anyhow::Result<()> {
    context.healthy();
    let started = Instant::now();
    loop {
        daemon.curator.wait().await;
        sleep((started.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        if let Some(curator) = daemon.curator.get()
            && let Err(refusal) = round(&curator, daemon.directory.get().epoch).await
        {
            tracing::debug!("cannot call the absent nodes: {refusal}");
        }
    }
}

async fn round(curator: &Curator, epoch: u64) -> Result<(), Refusal> {
    let ((curators, absentees), credential) = (curator.absentees().await?, curator.credential()?);
    let hello = PeerHello { epoch, curators: list_to_wire(curators), ..Default::default() };
    let (credential, hello) = (&credential, &hello);
    let call = move |Absentee { join_key, address, .. }| async move {
        // After a power cut most are back before their turn.
        if curator.is_present(join_key.node_id()) {
            return;
        }
        // A worker's word moves no epoch, but the owner should hear it.
        if let Ok(answer) = wire::call(&address, credential, |key| *key == join_key, hello).await
            && answer.reply.epoch > epoch
        {
            tracing::warn!(
                "node {} refuses this cluster: it has seen epoch {}, and this is {epoch}; see the runbook \
                 \"A restore goes wrong\"",
                join_key.node_id(),
                answer.reply.epoch
            );
        }
    };
    futures_util::stream::iter(absentees).for_each_concurrent(AT_ONCE, call).await;
    Ok(())
}

/// The epoch that a node has seen, and its curators if it is connected to one. It tells those to anyone.
pub(crate) async fn ask_standing(node: &Absentee, credential: &Credential) -> Option<PeerReply> {
    let hello = PeerHello { wants_curators: true, ..Default::default() };
    let answer = wire::call(&node.address, credential, |key| *key == node.join_key, &hello).await;
    Some(answer.ok()?.reply)
}
