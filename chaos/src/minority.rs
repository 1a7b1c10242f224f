//! Which members are harmed. The promises hold while those are a minority, so the campaign keeps them one.
//!
//! A member counts as harmed from the start of its fault until it is seen to be a healthy voter again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{anyhow, ensure};
use hearth_pki::PrivateKey;
use hearth_proto::v1::GetStatusResponse;

use crate::caller::Caller;
use crate::flip::Damage;
use crate::history::{Event, lock};
use crate::update;
use crate::world::{CLIENTS, Host, World};

pub struct Minority {
    state: Mutex<State>,
    /// One for each machine, which calls it from its own network namespace, past any cut.
    callers: Vec<Caller>,
}

#[derive(Default)]
struct State {
    harmed: BTreeMap<usize, Harm>,
    /// Those that were asked to leave in this round. A call that has timed out may still take effect.
    departing: BTreeSet<usize>,
}

struct Harm {
    kind: &'static str,
    is_put_back: bool,
    /// `None` while the fault lasts.
    aftermath: Option<Arc<Aftermath>>,
    /// Why it had not recovered at the last look.
    lack: String,
}

/// What a fault leaves behind.
pub struct Aftermath {
    since: Instant,
    pub damage: Option<Damage>,
    is_hidden: bool,
}

/// The machines that vote, by index, each with whether it is healthy.
pub type Voters = BTreeMap<usize, bool>;

pub fn voters(world: &World, status: &GetStatusResponse) -> Voters {
    let voters = status.members.iter().filter(|member| member.voter);
    let entry = |member: &hearth_proto::v1::Member| {
        Some((world.index_of(&member.name)?, member.healthy && member.stage == "voter"))
    };
    voters.filter_map(entry).collect()
}

/// The voters, for judging whether the cluster can spare this one. Any other that is in the trial of an update counts
/// as unhealthy, since it restarts, and may restart again to fall back.
pub fn beside(world: &World, voters: &Voters, index: usize) -> Voters {
    let stays_up = |other: usize| other == index || !update::is_on_trial(&world.hosts[other]);
    voters.iter().map(|(other, is_healthy)| (*other, *is_healthy && stays_up(*other))).collect()
}

impl Aftermath {
    pub fn new(damage: Option<Damage>) -> Self {
        Self { since: Instant::now(), damage, is_hidden: false }
    }

    /// Keeps clients from a machine until it has recovered. Other nodes still reach it.
    pub fn hide(&mut self, host: &Host) -> anyhow::Result<()> {
        self.is_hidden = true;
        let chain = format!("type filter hook input priority 0; ip saddr {CLIENTS} drop;");
        host.nft(&format!("table inet hidden {{ chain in {{ {chain} }}; }}"))
    }
}

impl Minority {
    pub fn new(hosts: &[Host], owner_key: &PrivateKey) -> anyhow::Result<Self> {
        let callers = hosts.iter().map(|host| Caller::new(host.address, owner_key));
        Ok(Self { state: Mutex::default(), callers: callers.collect::<Result<_, _>>()? })
    }

    pub fn has(&self, index: usize) -> bool {
        lock(&self.state).harmed.contains_key(&index)
    }

    /// Counts a voter as harmed, if the cluster can bear that.
    pub fn admit(
        &self,
        voters: &Voters,
        index: usize,
        kind: &'static str,
        is_put_back: bool,
    ) -> bool {
        let mut state = lock(&self.state);
        let is_allowed = state.may_harm(voters, index, is_put_back);
        if is_allowed {
            let lack = "its fault is not over".into();
            state.harmed.insert(index, Harm { kind, is_put_back, aftermath: None, lack });
        }
        is_allowed
    }

    /// The fault is over, and the member has yet to recover.
    pub fn end(&self, index: usize, mut aftermath: Aftermath) {
        aftermath.since = Instant::now();
        if let Some(harm) = lock(&self.state).harmed.get_mut(&index) {
            harm.aftermath = Some(Arc::new(aftermath));
        }
    }

    /// Whether a machine may be asked to leave the members. If so, it no longer counts as sound.
    pub fn let_depart(&self, world: &World, index: usize) -> bool {
        let voters = world.status().map(|status| voters(world, &status)).unwrap_or_default();
        let voters = beside(world, &voters, index);
        let mut state = lock(&self.state);
        let is_allowed = state.harmed.is_empty() || state.can_spare(&voters, index);
        if is_allowed {
            state.departing.insert(index);
        }
        is_allowed
    }

    pub fn forget_departures(&self) {
        lock(&self.state).departing.clear();
    }

    /// Stops counting the members that have recovered. One thread alone calls this.
    pub fn review(&self, world: &World) -> anyhow::Result<()> {
        let is_over = |(index, harm): (&usize, &Harm)| Some((*index, harm.aftermath.clone()?));
        let waiting: Vec<_> = lock(&self.state).harmed.iter().filter_map(is_over).collect();
        let status = world.status()?;
        for (index, aftermath) in waiting {
            let (host, outcome) =
                (&world.hosts[index], self.examine(world, &status, index, &aftermath));
            if let Err(lack) = outcome {
                lock(&self.state)
                    .harmed
                    .entry(index)
                    .and_modify(|harm| harm.lack = lack.to_string());
                continue;
            }
            if aftermath.is_hidden {
                host.nft("delete table inet hidden")?;
            }
            if let Some(Harm { kind, .. }) = lock(&self.state).harmed.remove(&index) {
                let seconds = aftermath.since.elapsed().as_secs_f64();
                world.history.record(Event::Recovered {
                    kind,
                    machine: host.name().into(),
                    seconds,
                });
            }
        }
        Ok(())
    }

    pub fn check_all_have_recovered(&self, world: &World) -> anyhow::Result<()> {
        lock(&self.state).harmed.first_key_value().map_or(Ok(()), |(index, harm)| {
            let name = world.hosts[*index].name();
            Err(anyhow!("{name} has not recovered from `{}`: {}", harm.kind, harm.lack))
        })
    }

    fn examine(
        &self,
        world: &World,
        others: &GetStatusResponse,
        index: usize,
        aftermath: &Aftermath,
    ) -> anyhow::Result<()> {
        let (host, theirs) = (&world.hosts[index], voters(world, others));
        ensure!(theirs.get(&index) == Some(&true), "to the others it is no healthy voter");
        let own = host.inside(|| Ok(world.runtime.block_on(self.callers[index].status())?))?;
        ensure!(
            voters(world, &own).keys().eq(theirs.keys()),
            "it knows other voters than the rest do"
        );
        if let Some(damage) = &aftermath.damage {
            ensure!(!damage.remains(), "it still has the flipped {}", damage.place);
        }
        Ok(())
    }
}

impl State {
    fn may_harm(&self, voters: &Voters, index: usize, is_put_back: bool) -> bool {
        // Two disks from the same past could be a majority of the members that there were then.
        let is_second = is_put_back && self.harmed.values().any(|harm| harm.is_put_back);
        let is_staying = voters.get(&index) == Some(&true) && !self.departing.contains(&index);
        is_staying && !is_second && self.can_spare(voters, index)
    }

    /// Whether the voters that are healthy, unharmed and staying are a majority without this machine. One
    /// that is behind does not count: a write that it lacks would be left on a minority.
    fn can_spare(&self, voters: &Voters, index: usize) -> bool {
        let is_sound = |other: &usize| {
            *other != index && !self.harmed.contains_key(other) && !self.departing.contains(other)
        };
        let sound = voters.iter().filter(|(other, is_healthy)| **is_healthy && is_sound(other));
        let all: BTreeSet<_> = voters.keys().chain(self.harmed.keys()).collect();
        !self.harmed.contains_key(&index) && sound.count() > all.len() / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sound_voters_stay_a_majority() {
        let minority = Minority { state: Mutex::default(), callers: Vec::new() };
        let healthy =
            |indices: &[usize]| indices.iter().map(|index| (*index, true)).collect::<Voters>();
        let five = healthy(&[0, 1, 2, 3, 4]);
        assert!(!minority.admit(&five, 5, "", false), "a worker");
        assert!(minority.admit(&five, 0, "", true));
        assert!(!minority.admit(&five, 0, "", false), "twice");
        assert!(!minority.admit(&five, 1, "", true), "a second disk from the past");

        let mut one_down = five.clone();
        one_down.insert(4, false);
        assert!(!minority.admit(&one_down, 1, "", false));
        lock(&minority.state).departing.insert(4);
        assert!(!minority.admit(&five, 1, "", false));
        minority.forget_departures();

        assert!(minority.admit(&five, 1, "", false));
        assert!(!minority.admit(&five, 2, "", false), "a third of five");
        assert!(
            !minority.admit(&healthy(&[2, 3, 4]), 2, "", false),
            "while two are learners again"
        );
    }
}
