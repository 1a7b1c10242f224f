//! Asking a node something, over the stream that it holds to a curator.
//!
//! Each question has one answer of bounded size, which is read at once. So whoever is slow to take it in
//! holds up nothing on the node's connection.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hearth_client::{Client, Target};
use hearth_model::{NodeId, Reason, Refusal, one_line};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{Subject, Validity};
use hearth_proto::v1::{Answer, Question, RelayRequest, answer};
use jiff::Timestamp;
use tokio::sync::{mpsc, oneshot};

use crate::records::{AuthorityRecord, ClusterRecord, StatusRecord};
use crate::rules::certificates;
use crate::{Curator, lock};

/// A node waits for up to ten seconds for a line to tell of.
const ANSWER_DEADLINE: Duration = Duration::from_secs(20);
const MAX_OPEN_QUESTIONS: usize = 64;
const RELAY_CERTIFICATE_LIFETIME: Duration = Duration::from_hours(1);

#[derive(Default)]
pub(crate) struct Switchboard {
    lines: Mutex<HashMap<NodeId, Arc<Line>>>,
    /// A client of each fellow curator that has been asked to relay.
    fellows: Mutex<HashMap<NodeId, Client>>,
}

struct Line {
    questions: mpsc::Sender<Box<Question>>,
    askers: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
}

/// Keeps a node's stream on the switchboard until dropped.
pub(crate) struct Plug {
    curator: Curator,
    node: NodeId,
    line: Arc<Line>,
}

impl Plug {
    pub fn new(curator: &Curator, node: NodeId) -> (Self, mpsc::Receiver<Box<Question>>) {
        let (questions, to_send) = mpsc::channel(MAX_OPEN_QUESTIONS);
        let line = Arc::new(Line { questions, askers: Mutex::default() });
        (Self { curator: curator.clone(), node, line }, to_send)
    }

    /// From now on, the node's questions come here.
    pub fn connect(&self) {
        lock(&self.curator.0.switchboard.lines).insert(self.node, self.line.clone());
    }

    pub fn deliver(&self, answer: Answer) {
        if let Some(asker) = lock(&self.line.askers).remove(&answer.id) {
            // The asker may have gone.
            let _ = asker.send(answer);
        }
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        let mut lines = lock(&self.curator.0.switchboard.lines);
        if lines.get(&self.node).is_some_and(|line| Arc::ptr_eq(line, &self.line)) {
            lines.remove(&self.node);
        }
        lock(&self.line.askers).clear();
    }
}

impl Curator {
    /// Asks a node, through whichever curator it is connected to.
    pub(crate) async fn ask(&self, node: NodeId, question: Question) -> Result<Answer, Refusal> {
        let (name, curators) = {
            let state = self.store().cached();
            (state.name(&node), state.curators_of(node))
        };
        let answer = match curators.first() {
            Some(own) if *own == self.0.settings.node_id => self.ask_here(node, question).await?,
            Some(fellow) => self.ask_through(*fellow, node, question).await?,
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
            let name = self.store().cached().name(&node);
            Refusal::new(Reason::Unavailable, format!("{name} {why}"))
        };
        let line = lock(&self.0.switchboard.lines).get(&node).cloned();
        let line = line.ok_or_else(|| unavailable("has just lost its curator"))?;
        let (id, (asker, answer)) = (fastrand::u64(..), oneshot::channel());
        let is_sent = {
            let mut askers = lock(&line.askers);
            askers.retain(|_, asker| !asker.is_closed());
            askers.len() < MAX_OPEN_QUESTIONS
                && line.questions.try_send(Box::new(Question { id, ..question })).is_ok()
                && askers.insert(id, asker).is_none()
        };
        if !is_sent {
            return Err(unavailable("has too many readers"));
        }
        match tokio::time::timeout(ANSWER_DEADLINE, answer).await {
            Ok(answer) => answer.map_err(|_| unavailable("has just lost its curator")),
            Err(_) => Err(unavailable("does not answer")),
        }
    }

    async fn ask_through(
        &self,
        fellow: NodeId,
        node: NodeId,
        question: Question,
    ) -> Result<Answer, Refusal> {
        let request = RelayRequest { node_id: node.to_string(), question: Some(question) };
        let held = lock(&self.0.switchboard.fellows).get(&fellow).cloned();
        let client = held.map_or_else(|| self.client_of(fellow), Ok)?;
        let relay =
            client.call("Relay", async |curator| curator.inspection().relay(request.clone()).await);
        let answer = relay.await.map(|reply| reply.answer.unwrap_or_default());
        // The next client has a new certificate, and the fellow's present address.
        answer.map_err(|refusal| {
            lock(&self.0.switchboard.fellows).remove(&fellow);
            let name = self.store().cached().name(&fellow);
            Refusal::new(Reason::Unavailable, format!("through {name}: {refusal}"))
        })
    }

    /// It calls as this member's node.
    fn client_of(&self, fellow: NodeId) -> Result<Client, Refusal> {
        let (state, settings) = (self.store().cached(), &self.0.settings);
        let (subject, key) = (Subject::Node(settings.node_id), &settings.node_key);
        let validity = Validity::starting(Timestamp::now(), RELAY_CERTIFICATE_LIFETIME);
        let certificate = certificates::sign(&state, &subject, &key.public(), validity)?;
        let address = state.get::<StatusRecord>(&fellow).map(|status| status.address.clone());
        let trust = Trust::Bundle(state.single::<AuthorityRecord>()?.bundle.clone());
        let mut target = Target::new(Vec::from_iter(address), trust);
        target.credential = Some(Credential::new(key, [&certificate])?);
        target.epoch = state.single::<ClusterRecord>()?.epoch;
        target.timeout = ANSWER_DEADLINE + Duration::from_secs(1);
        drop(state);
        Ok(lock(&self.0.switchboard.fellows).entry(fellow).or_insert(Client::new(target)).clone())
    }
}
