//! The stream that each node holds to a curator. `sessions` handles the messages on the stream.

use hearth_model::{NodeId, Refusal};
use hearth_proto::convert::{heartbeat_from_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;
use prost::Message;
use tokio::sync::mpsc;
use tonic::Streaming;

use super::{Call, Outbox, StreamReply, serve};
use crate::auth::Peer;
use crate::rules::offline;
use crate::sessions::peers::SharedPeerLists;
use crate::sessions::questions::ChannelGuard;
use crate::sessions::{assignment, clones, reports};
use crate::store::Store;

const RECHECK_TURN: std::time::Duration = std::time::Duration::from_secs(2);

serve! { presence_service_server::PresenceService:
    attend(Streaming<AttendRequest>) -> AttendResponse as AttendStream;
}

async fn attend(call: Call, mut stream: Streaming<AttendRequest>) -> StreamReply<AttendResponse> {
    let (id, event) = (call.who.node()?, call.who.event().clone());
    let (store, sessions, who) = (call.store.clone(), call.sessions.clone(), call.who.clone());
    call.stream(async move |outbox| {
        let (channel, questions) = ChannelGuard::new(&sessions, id);
        tokio::select! {
            outcome = reports::receive(&sessions, id, &event, &mut stream, &channel) => outcome,
            outcome = send_assignments(&store, id, who.peer(), &sessions.peer_lists, &outbox) => outcome,
            outcome = send_questions(questions, &outbox) => outcome,
            refusal = clones::superseded(&store, id, &channel) => Err(refusal),
        }
    })
}

async fn send_assignments(
    store: &Store,
    id: NodeId,
    peer: &Peer,
    lists: &SharedPeerLists,
    outbox: &Outbox<AttendResponse>,
) -> Result<(), Refusal> {
    let (mut subscription, mut sent) = (store.changes().subscribe(Some(id)), Vec::new());
    let (mut lists, mut candidates) = (lists.subscribe(), Default::default());
    loop {
        // In a block, so that no session keeps room for an assignment while it waits.
        let (has_peers, is_updating_member, sending) = {
            let current =
                assignment::of(&store.cached(), id, &mut candidates, &lists.borrow_and_update())?;
            let has_peers = current
                .as_ref()
                .is_some_and(|it| !it.peer_versions.is_empty() || it.offline_version != 0)
                || offline::is_selected(&store.cached(), id);
            // A member's turn to restart depends on the other members, whose comings and goings do not wake this.
            let is_updating_member =
                current.as_ref().is_some_and(|it| it.update.is_some() && it.roster_generation != 0);
            let news = current.and_then(|current| if_new(current, &mut sent));
            let sending = news.map(|news| {
                peer.set_heartbeat(heartbeat_from_wire(news.heartbeat));
                let (assignment, time) = (Some(news), Some(time_to_wire(Timestamp::now())));
                outbox.send(AttendResponse { assignment, time, question: None })
            });
            (has_peers, is_updating_member, sending)
        };
        if let Some(sending) = sending {
            sending.await?;
        }
        tokio::select! {
            () = subscription.changed() => {}
            Ok(()) = lists.changed(), if has_peers => {}
            () = tokio::time::sleep(RECHECK_TURN), if is_updating_member => {}
        }
    }
}

/// `sent` is the last one, encoded, and with no revision.
fn if_new(mut assignment: Assignment, sent: &mut Vec<u8>) -> Option<Assignment> {
    let revision = std::mem::take(&mut assignment.revision);
    let is_new = std::mem::replace(sent, assignment.encode_to_vec()) != *sent;
    is_new.then_some(Assignment { revision, ..assignment })
}

async fn send_questions(
    mut questions: mpsc::Receiver<Box<Question>>,
    outbox: &Outbox<AttendResponse>,
) -> Result<(), Refusal> {
    while let Some(question) = questions.recv().await {
        outbox.send(AttendResponse { question: Some(*question), ..Default::default() }).await?;
    }
    Ok(())
}
