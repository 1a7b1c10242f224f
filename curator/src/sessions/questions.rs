//! Asks a node a question, over the stream that the node holds to a curator.
//!
//! Each question has one answer of bounded size, which is read at once. So a slow reader blocks nothing on the node's
//! connection.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_client::{Client, Target};
use hearth_model::{NodeId, Reason, Refusal, one_line};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{Subject, Validity};
use hearth_proto::v1::{Answer, Question, RelayRequest, answer, question};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use super::NodeSessions;
use crate::records::{AuthorityRecord, ClusterRecord, StatusRecord};
use crate::rules::certificates;
use crate::store::{State, lock};

/// A node waits for up to ten seconds for a new line of its log.
const ANSWER_DEADLINE: Duration = Duration::from_secs(20);
const MAX_OPEN_QUESTIONS: usize = 64;
const RELAY_CERTIFICATE_LIFETIME: Duration = Duration::from_hours(1);

/// The way to one node: the questions to send, and who waits for each answer.
pub(super) struct Channel {
    questions: mpsc::Sender<Box<Question>>,
    askers: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
}

impl Channel {
    /// `None` if too many questions are open.
    fn send(&self, question: Question) -> Option<oneshot::Receiver<Answer>> {
        let (id, (asker, answer)) = (fastrand::u64(..), oneshot::channel());
        let mut askers = lock(&self.askers);
        askers.retain(|_, asker| !asker.is_closed());
        let is_sent = askers.len() < MAX_OPEN_QUESTIONS
            && self.questions.try_send(Box::new(Question { id, ..question })).is_ok()
            && askers.insert(id, asker).is_none();
        is_sent.then_some(answer)
    }
}

/// A session's end of its channel. Dropping it fails the open questions.
pub(crate) struct ChannelGuard {
    sessions: Arc<NodeSessions>,
    node: NodeId,
    channel: Arc<Channel>,
}

impl ChannelGuard {
    pub fn new(
        sessions: &Arc<NodeSessions>,
        node: NodeId,
    ) -> (Self, mpsc::Receiver<Box<Question>>) {
        let (questions, to_send) = mpsc::channel(MAX_OPEN_QUESTIONS);
        let channel = Arc::new(Channel { questions, askers: Mutex::default() });
        (Self { sessions: sessions.clone(), node, channel }, to_send)
    }

    /// From now on, the node's questions come here.
    pub fn connect(&self) {
        lock(&self.sessions.channels).insert(self.node, self.channel.clone());
    }

    /// Whether the node answers on this stream. It is asked for its tree, which every release gives.
    pub async fn is_answering(&self, within: Duration) -> bool {
        let topic = Some(question::Topic::Tree(Default::default()));
        let Some(answer) = self.channel.send(Question { topic, ..Default::default() }) else {
            return false;
        };
        tokio::time::timeout(within, answer).await.is_ok()
    }

    pub fn deliver(&self, answer: Answer) {
        if let Some(asker) = lock(&self.channel.askers).remove(&answer.id) {
            // The asker may have gone.
            let _ = asker.send(answer);
        }
    }
}

impl Drop for ChannelGuard {
    fn drop(&mut self) {
        let mut channels = lock(&self.sessions.channels);
        if channels.get(&self.node).is_some_and(|channel| Arc::ptr_eq(channel, &self.channel)) {
            channels.remove(&self.node);
        }
        lock(&self.channel.askers).clear();
    }
}

impl NodeSessions {
    /// Asks a node, through whichever curator it is connected to.
    pub(crate) async fn ask(&self, node: NodeId, question: Question) -> Result<Answer, Refusal> {
        let (name, curators) = {
            let state = self.store.cached();
            (state.name(&node), state.curators_of(node))
        };
        let answer = match curators.first() {
            Some(own) if *own == self.node_id => self.ask_here(node, question).await?,
            Some(other) => self.ask_through(*other, node, question).await?,
            None => {
                let message = format!(
                    "{name} is not connected to any curator; on that machine, `hearthd status` says why"
                );
                return Err(Refusal::new(Reason::Conflict, message));
            }
        };
        match &answer.content {
            Some(answer::Content::Failure(why)) => {
                Err(Refusal::new(Reason::NotFound, format!("{name} {}", one_line(why))))
            }
            _ => Ok(answer),
        }
    }

    pub(crate) async fn ask_here(
        &self,
        node: NodeId,
        question: Question,
    ) -> Result<Answer, Refusal> {
        let unavailable = |why: &str| {
            let name = self.store.cached().name(&node);
            Refusal::new(Reason::Unavailable, format!("{name} {why}"))
        };
        let channel = lock(&self.channels).get(&node).cloned();
        let channel = channel.ok_or_else(|| unavailable("has just lost its curator"))?;
        let answer = channel.send(question).ok_or_else(|| unavailable("has too many readers"))?;
        match tokio::time::timeout(ANSWER_DEADLINE, answer).await {
            Ok(answer) => answer.map_err(|_| unavailable("has just lost its curator")),
            Err(_) => Err(unavailable("does not answer")),
        }
    }

    async fn ask_through(
        &self,
        other: NodeId,
        node: NodeId,
        question: Question,
    ) -> Result<Answer, Refusal> {
        let request = RelayRequest { node_id: node.to_string(), question: Some(question) };
        let held = lock(&self.relays).get(&other).cloned();
        let client = held.map_or_else(|| self.client_of(other), Ok)?;
        let relay =
            client.call("Relay", async |curator| curator.inspection().relay(request.clone()).await);
        let answer = relay.await.map(|reply| reply.answer.unwrap_or_default());
        // The next client has a new certificate, and the other curator's present address.
        answer.map_err(|refusal| {
            lock(&self.relays).remove(&other);
            let name = self.store.cached().name(&other);
            Refusal::new(Reason::Unavailable, format!("through {name}: {refusal}"))
        })
    }

    /// It calls as this member's node.
    fn client_of(&self, other: NodeId) -> Result<Client, Refusal> {
        let state = self.store.cached();
        let (subject, key) = (Subject::Node(self.node_id), &self.node_key);
        let validity = Validity::starting(Timestamp::now(), RELAY_CERTIFICATE_LIFETIME);
        let certificate = certificates::sign(&state, &subject, &key.public(), validity)?;
        let mut target = curator_target(&state, other)?;
        target.credential = Some(Credential::new(key, [&certificate])?);
        target.timeout = ANSWER_DEADLINE + Duration::from_secs(1);
        drop(state);
        Ok(lock(&self.relays).entry(other).or_insert(Client::new(target)).clone())
    }
}

/// How this curator dials another. The target has no endpoint if that member's address is unknown.
pub(crate) fn curator_target(state: &State, member: NodeId) -> Result<Target, Refusal> {
    let address = state.get::<StatusRecord>(&member).map(|status| status.address.clone());
    let trust = Trust::Bundle(state.single::<AuthorityRecord>()?.bundle.clone());
    let mut target = Target::new(Vec::from_iter(address), trust);
    target.direct.clone_from(&target.endpoints);
    target.epoch = state.single::<ClusterRecord>()?.epoch;
    Ok(target)
}
