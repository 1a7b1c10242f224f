//! `ctl node unlock`. The recovery key stays on this computer, and the secrets leave it only in a parcel
//! that the node's own TPM must open.

mod direct;
mod fleet;
mod parcel;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use direct::{UnverifiedNode, VerifiedNode};
use futures_util::future::join_all;
use hearth_attest::PcrValues;
use hearth_model::{Address, Health, NodeId, NodeState, Reason, Selector, printable};
use hearth_nodefile::load_recovery_key;
use hearth_pki::RecoveryKey;
use hearth_proto::v1::Node;
use hearth_terminal::{Failure, note, warn};
use parcel::Secrets;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::client::context::{Contexts, Notes, RECOVERY_KEY};
use crate::client::{Globals, Session, Wait, nodes};

/// For finding out whether the members are locked, and whether there is a quorum.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1900);
/// Unless --timeout is given. A slow TPM takes up to a minute for each of its keys.
const TPM_TIMEOUT: Duration = Duration::from_mins(5);
/// After an outage, what the cluster says of a node may be this old.
const STALE: Duration = Duration::from_secs(12);

#[derive(clap::Args)]
pub struct Unlock {
    /// Ids, names, or unique prefixes of ids
    #[arg(
        value_name = "NODE",
        required_unless_present_any = ["node_address", "selector"],
        conflicts_with_all = ["node_address", "selector"]
    )]
    nodes: Vec<String>,
    /// Every locked node that matches, if one change has locked them all
    #[arg(short = 'l', long, conflicts_with = "node_address")]
    selector: Option<Selector>,
    /// With -l, only the nodes that this change has locked
    #[arg(long, value_name = "ID", requires = "selector")]
    change: Option<String>,
    /// The locked node's own address, for when it cannot reach a curator; may be repeated
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    node_address: Vec<Address>,
    /// [default: the context's recovery.key]
    #[arg(long, value_name = "FILE")]
    recovery_key: Option<PathBuf>,
}

struct Job<'a> {
    globals: &'a Globals,
    key: RecoveryKey,
    notes: Notes,
    /// For each step of a node's TPM.
    timeout: Duration,
}

/// What has come of one node. `moved` is there if it was locked.
struct Outcome {
    id: Option<String>,
    name: String,
    moved: Option<Vec<u8>>,
    causes: Vec<String>,
}

/// Where things stand with a node that is reached through the cluster.
#[derive(Default)]
struct Progress {
    /// Whether the cluster's word on it is known to be current.
    is_certain: bool,
    /// The report of its lock that has got a parcel, and the PCR values that the owner has agreed to.
    served: Option<u64>,
    agreed: Option<BTreeMap<u32, String>>,
    /// In a fleet, one node that cannot be unlocked does not stop the rest.
    failure: Option<Failure>,
}

impl Unlock {
    pub async fn execute(mut self, globals: &Globals) -> Result<(), Failure> {
        let context = Contexts::find()?.chosen(globals.context.as_ref())?;
        let key = load_recovery_key(&self.recovery_key.unwrap_or(context.path(RECOVERY_KEY)))?;
        let timeout = globals.given_timeout().unwrap_or(TPM_TIMEOUT);
        let job = Job { globals, key, notes: context.notes()?, timeout };
        if let Some(selector) = &self.selector {
            let session = Session::open(globals).await?;
            let (nodes, change) = fleet::choose(&session, selector, self.change, globals).await?;
            show(&job.unlock_through(&session, nodes, Some(&change)).await?, globals);
            return Ok(());
        }
        let mut outcomes = Vec::new();
        let locked_members =
            if self.nodes.is_empty() { Vec::new() } else { job.locked_members().await? };
        let brief = Globals { timeout: PROBE_TIMEOUT.min(globals.timeout), ..globals.clone() };
        let is_in_doubt = self.nodes.is_empty() || !locked_members.is_empty();
        let session = if is_in_doubt { Session::open(&brief).await.ok() } else { None };
        if session.is_none() {
            let members: Vec<_> = (locked_members.iter())
                .map(|(_, secrets)| (secrets.node_id, job.name_of(secrets)))
                .collect();
            let mut chosen = BTreeSet::new();
            for reference in std::mem::take(&mut self.nodes) {
                match choose(&members, &reference)? {
                    Some(id) => _ = chosen.insert(id),
                    None => self.nodes.push(reference),
                }
            }
            // A member may have answered at several addresses, and one is enough.
            let found = locked_members.into_iter().filter(|(_, one)| chosen.remove(&one.node_id));
            self.node_address.extend(found.map(|(address, _)| address));
        }
        for address in &self.node_address {
            let outcome = job.unlock_at(address, session.as_ref()).await;
            outcomes.push(outcome.map_err(|failure| failure.about(address))?);
        }
        if !self.nodes.is_empty() {
            let session = Session::open(globals).await.map_err(|failure| {
                let advice = "If the members are locked, unlock each with --node-address ADDR";
                Failure::new(failure.reason(), format!("{failure}. {advice}"))
            })?;
            outcomes.extend(job.unlock_through(&session, self.nodes, None).await?);
        } else if outcomes.iter().any(|outcome| outcome.moved.is_some()) {
            note(
                "A node seals itself again when its storage opens. A member's storage opens only with the help of another member. If a node restarts before its storage opens, repeat this command.",
            );
        }
        show(&outcomes, globals);
        Ok(())
    }
}

fn show(outcomes: &[Outcome], globals: &Globals) {
    let json = |one: &Outcome| json!({"id": one.id, "name": one.name, "changed": one.moved.is_some(), "moved_pcrs": one.moved, "changes": one.causes});
    let line = |one: &Outcome| match &one.moved {
        Some(moved) => {
            printable(&format!("{} is unlocked ({})", one.name, describe(moved, &one.causes)))
        }
        None => printable(&format!("{} is not locked", one.name)),
    };
    let changed = outcomes.iter().any(|one| one.moved.is_some());
    let text = match outcomes {
        [] => "No node that matches is locked.".into(),
        _ => outcomes.iter().map(line).collect::<Vec<_>>().join("\n"),
    };
    globals.terminal.result(
        json!({"changed": changed, "nodes": outcomes.iter().map(json).collect::<Value>()}),
        text,
    );
}

impl Job<'_> {
    /// The envelope of a member that has always been alone has no name.
    fn name_of<'a>(&'a self, secrets: &'a Secrets) -> Option<&'a str> {
        self.notes.member_names.get(&secrets.node_id).or(secrets.name.as_ref()).map(String::as_str)
    }

    /// With no quorum, this is the only way from a member's name to its address.
    async fn locked_members(&self) -> Result<Vec<(Address, Secrets)>, Failure> {
        let mut known =
            [self.globals.endpoint.as_slice(), &self.notes.curators, &self.notes.endpoints]
                .concat();
        known.sort();
        known.dedup();
        let look = async |address: Address| {
            let locked = UnverifiedNode::dial(&address, PROBE_TIMEOUT, self.timeout).await.ok()?;
            let secrets = Secrets::open(&locked.lock, &self.key, self.notes.cluster_id);
            let secrets = secrets.map_err(|failure| failure.about(&address));
            Some(secrets.map(|secrets| (address, secrets)))
        };
        let found: Vec<_> =
            join_all(known.into_iter().map(look)).await.into_iter().flatten().collect();
        // If no envelope opens, it is the key that is wrong.
        if found.iter().all(Result::is_err) {
            return found.into_iter().collect();
        }
        Ok(found
            .into_iter()
            .filter_map(|one| one.inspect_err(|failure| warn(failure)).ok())
            .collect())
    }

    async fn unlock_at(
        &self,
        address: &Address,
        session: Option<&Session>,
    ) -> Result<Outcome, Failure> {
        let timeout = self.globals.timeout;
        // A node that is not there is given up sooner than a TPM that is slow.
        let mut wait = Wait::new(timeout);
        let dialled = loop {
            match UnverifiedNode::dial(address, timeout, self.timeout).await {
                Err(refusal) if refusal.reason == Reason::Unavailable => {
                    wait.pause_or_time_out(&refusal.message).await?
                }
                dialled => break dialled,
            }
        };
        let locked = match dialled {
            Err(refusal) if refusal.reason == Reason::NotFound => {
                return Ok(Outcome {
                    id: None,
                    name: address.to_string(),
                    moved: None,
                    causes: Vec::new(),
                });
            }
            locked => locked?,
        };
        let secrets = Secrets::open(&locked.lock, &self.key, self.notes.cluster_id)?;
        let (id, mut name) =
            (secrets.node_id.to_string(), self.name_of(&secrets).map(String::from));
        if let Some(session) = session {
            name = nodes::get(session, vec![id.clone()])
                .await?
                .pop()
                .map(|node| check_is_up(&node).map(|()| node.name))
                .transpose()?;
        }
        let mut verified: VerifiedNode = locked.prove(secrets).await?;
        let name = name.unwrap_or(id.clone());
        let moved = verified.changes.pcrs();
        let causes = verified.changes.causes(&moved);
        self.ask(&name, &moved, &causes)?;
        verified.deliver().await?;
        note(format_args!("{name} has its secrets."));
        Ok(Outcome { id: Some(id), name, moved: Some(moved), causes })
    }

    /// Each locked node gets its parcel as soon as it has reported, and again if it restarts meanwhile. With a
    /// `change`, the owner has agreed to that one and to no other.
    async fn unlock_through(
        &self,
        session: &Session,
        references: Vec<String>,
        change: Option<&str>,
    ) -> Result<Vec<Outcome>, Failure> {
        let mut nodes = nodes::get(session, references).await?;
        nodes
            .iter()
            .try_for_each(|node| check_is_up(node).map_err(|failure| failure.about(&node.name)))?;
        let mut outcomes: Vec<_> = nodes
            .iter()
            .map(|node| Outcome {
                id: Some(node.id.clone()),
                name: node.name.clone(),
                moved: None,
                causes: Vec::new(),
            })
            .collect();
        let (mut wait, start) = (Wait::new(self.globals.timeout), Instant::now());
        let is_open = async |node: &Node| {
            let address =
                node.address.parse().ok().filter(|_| node.health != Health::Locked.as_str())?;
            let answer = UnverifiedNode::dial(&address, PROBE_TIMEOUT, PROBE_TIMEOUT).await;
            answer.err().filter(|refusal| refusal.reason == Reason::NotFound)
        };
        let progress =
            |answer: Option<_>| Progress { is_certain: answer.is_some(), ..Default::default() };
        let mut progress: Vec<_> =
            join_all(nodes.iter().map(is_open)).await.into_iter().map(progress).collect();
        loop {
            let mut awaited = None;
            for ((node, outcome), progress) in nodes.iter().zip(&mut outcomes).zip(&mut progress) {
                if progress.failure.is_some() {
                    continue;
                }
                let (tpm, is_locked) =
                    (node.tpm.clone().unwrap_or_default(), node.health == Health::Locked.as_str());
                progress.is_certain |= is_locked || start.elapsed() > STALE;
                if is_locked && progress.served != Some(tpm.lock_report) {
                    progress.served = Some(tpm.lock_report);
                    let moved: Vec<u8> = tpm
                        .moved_pcrs
                        .iter()
                        .filter_map(|index| u8::try_from(*index).ok())
                        .collect();
                    if change.is_some_and(|change| change != tpm.change_id) {
                        let message = format!(
                            "{} has booted again, with another change: {}",
                            node.name, node.reason
                        );
                        progress.failure =
                            Some(Failure::new(Reason::Conflict, printable(&message)));
                        continue;
                    }
                    // What the owner has agreed to is one boot state, and not whichever comes next.
                    if progress.agreed.replace(tpm.pcrs.clone()).as_ref() != Some(&tpm.pcrs)
                        && change.is_none()
                    {
                        self.ask(&node.name, &moved, &tpm.changes)?;
                    }
                    match self.pass_on(session, node).await {
                        // It has gone since it was listed, and will report anew.
                        Err(failure) if failure.reason() == Reason::Conflict => {}
                        Err(failure) if change.is_some() => {
                            progress.failure = Some(failure.about(&node.name));
                            continue;
                        }
                        passed => passed.map_err(|failure| failure.about(&node.name))?,
                    }
                    if outcome.moved.replace(moved).is_none() {
                        wait = Wait::new(self.timeout);
                    }
                    outcome.causes.clone_from(&tpm.changes);
                }
                let is_at_rest =
                    node.health == Health::Healthy.as_str() || !is_locked && tpm.locked_out;
                if !(is_at_rest && progress.is_certain) {
                    awaited = Some(format!("{} is {}: {}", node.name, node.health, node.reason));
                }
            }
            let Some(cause) = awaited else { break };
            wait.pause(&cause).await;
            let advice =
                "; if the node cannot reach a curator, give its address with --node-address";
            if wait.is_over() {
                return Err(wait.timed_out(&(cause + advice)).into());
            }
            nodes = nodes::get(session, nodes.into_iter().map(|node| node.id).collect()).await?;
        }
        let failures: Vec<_> = progress.into_iter().filter_map(|one| one.failure).collect();
        if !failures.is_empty() {
            failures.iter().for_each(warn);
            return Err(Failure::failed(format_args!(
                "{} of {} nodes are still locked; the rest are unlocked",
                failures.len(),
                nodes.len()
            )));
        }
        for node in nodes.iter().filter(|node| node.health != Health::Healthy.as_str()) {
            warn(format_args!("{} is not locked, but {}", node.name, node.reason));
        }
        Ok(outcomes)
    }

    async fn pass_on(&self, session: &Session, node: &Node) -> Result<(), Failure> {
        let lock = call!(session, seals.get_lock, GetLockRequest { node: node.id.clone() })?
            .lock
            .unwrap_or_default();
        let parcel = Secrets::open(&lock, &self.key, self.notes.cluster_id)?.parcel()?;
        let (node, parcel) = (node.id.clone(), Some(parcel.into()));
        call!(session, seals.unlock, UnlockRequest { node, parcel }).map(drop)
    }

    fn ask(&self, name: &str, moved: &[u8], causes: &[String]) -> Result<(), Failure> {
        if !self.globals.terminal.is_attended() {
            return Ok(());
        }
        self.globals.terminal.ask(format_args!(
            "{name} is locked: {}. This gives the node's secrets to whatever system the machine has booted.",
            describe(moved, causes)
        ))
    }
}

/// The locked member that a reference stands for, by the rules that a curator would follow.
fn choose(members: &[(NodeId, Option<&str>)], reference: &str) -> Result<Option<NodeId>, Failure> {
    if let Some((id, _)) = members.iter().find(|(id, _)| id.as_str() == reference) {
        return Ok(Some(*id));
    }
    let found: BTreeMap<_, _> = (members.iter().copied())
        .filter(|(id, name)| *name == Some(reference) || id.as_str().starts_with(reference))
        .collect();
    match Vec::from_iter(found).as_slice() {
        // A short prefix is too likely to be meant for a node that is not among these.
        [(id, name)] => Ok((reference.len() > 3 || *name == Some(reference)).then_some(*id)),
        [] => Ok(None),
        several => {
            let listed: Vec<_> = several
                .iter()
                .map(|(id, name)| format!("{id} ({})", name.unwrap_or("-")))
                .collect();
            let message = format!(
                "{reference} could be any of {} locked members; give the id of one: {}",
                listed.len(),
                listed.join(", ")
            );
            Err(Failure::new(Reason::Ambiguous, printable(&message)))
        }
    }
}

fn check_is_up(node: &Node) -> Result<(), Failure> {
    if node.suspended || node.state != NodeState::Up.as_str() {
        let state = if node.suspended { "suspended" } else { &node.state };
        let message = format!("the node is {state}, and cannot be unlocked");
        return Err(Failure::new(Reason::Conflict, message));
    }
    Ok(())
}

fn describe(moved: &[u8], causes: &[String]) -> String {
    match (moved, causes) {
        ([], _) => "its TPM was cleared".into(),
        (_, []) => format!("{} changed", PcrValues::name(moved)),
        _ => printable(&format!("{} changed: {}", PcrValues::name(moved), causes.join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_no_curator_a_name_still_wins_over_no_id() {
        let [one, two]: [NodeId; 2] = ["abcdefgh222222222222222222", "zzzzzzzzzzzzzzzzzzzzzzzzzz"]
            .map(|id| id.parse().unwrap());
        let members = [(one, Some("db")), (one, Some("db")), (two, Some("abcdefgh"))];
        let refusal = choose(&members, "abcdefgh").unwrap_err().to_string();
        assert!(refusal.contains(one.as_str()) && refusal.contains(two.as_str()), "{refusal}");
        let chosen =
            ["db", "abcd", "zzzz", "abc", "web"].map(|text| choose(&members, text).unwrap());
        assert_eq!(chosen, [Some(one), Some(one), Some(two), None, None]);
        let members = [(two, Some(one.as_str())), (one, None)];
        assert_eq!(choose(&members, one.as_str()).unwrap(), Some(one));
    }
}
