//! Calling the nodes that are connected to no curator, at their last known addresses, to tell them
//! where the curators are. It is how they find a cluster that has moved, or has been restored.

use std::time::Duration;

use futures_util::StreamExt;
use hearth_curator::{AbsentNode, Curator};
use hearth_model::Refusal;
use hearth_pki::succession::Position;
use hearth_proto::convert::list_to_wire;
use hearth_proto::v1::PeerHello;
use hearth_supervisor::{Context, Latest};
use tokio::time::{Instant, sleep};

use crate::net::peers::wire;
use crate::state::SharedDirectory;

/// The pause grows with the curator's age. The first leaves time for those that need no call.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Within the limit on a message. A node that has missed more finds the cluster only at an address that it knows.
const MAX_SUCCESSION_BYTES: usize = 48 << 10;

const AT_ONCE: usize = 32;

pub(super) async fn run(
    (curators, directory): (Latest<Curator>, SharedDirectory),
    context: Context,
) -> anyhow::Result<()> {
    context.healthy();
    let started = Instant::now();
    loop {
        curators.wait().await;
        sleep((started.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        if let Some(curator) = curators.get()
            && let Err(refusal) = round(&curator, directory.get().epoch).await
        {
            tracing::debug!("cannot call the absent nodes: {refusal}");
        }
    }
}

async fn round(curator: &Curator, epoch: u64) -> Result<(), Refusal> {
    let ((curators, absent), credential) = (curator.absent_nodes().await?, curator.credential()?);
    let hello = PeerHello { epoch, curators: list_to_wire(curators), ..Default::default() };
    let (credential, hello) = (&credential, &hello);
    let call = move |AbsentNode { join_key, address, position, .. }| async move {
        // After a power cut most are back before their turn.
        if curator.is_present(join_key.node_id()) {
            return;
        }
        let address = &address;
        let call_from = move |position| async move {
            let hello =
                PeerHello { successions: successions_after(curator, position), ..hello.clone() };
            let answer = wire::call(address, credential, |key| *key == join_key, &hello).await;
            answer.map(|answer| answer.reply)
        };
        let Ok(reply) = call_from(position).await else { return };
        // A disk that is put back has fewer successions than the node has reported, and so could not check the caller.
        let followed = reply.succession.parse().unwrap_or_default();
        if followed < position {
            let _ = call_from(followed).await;
        }
        // A worker's word moves no epoch, but the owner should hear it.
        if reply.epoch > epoch {
            tracing::warn!(
                "node {} refuses this cluster: it has seen epoch {}, and this is {epoch}; see the runbook \
                 \"A restore goes wrong\"",
                join_key.node_id(),
                reply.epoch
            );
        }
    };
    futures_util::stream::iter(absent).for_each_concurrent(AT_ONCE, call).await;
    Ok(())
}

fn successions_after(curator: &Curator, position: Position) -> Vec<Vec<u8>> {
    let (mut successions, mut bytes) = (curator.successions_after(position), 0);
    successions.retain(|one| {
        bytes += one.len();
        bytes <= MAX_SUCCESSION_BYTES
    });
    successions
}
