//! What users and nodes do meanwhile. Under faults, a call that fails proves nothing, and is let go.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::Scope;
use std::time::Instant;

use anyhow::Context as _;
use futures_util::future::join_all;
use serde_json::Value;

use crate::history::{self, Event, Fact, lock};
use crate::probe::Probe;
use crate::users::Users;
use crate::world::{Host, MACHINES, World};
use crate::{pause, settle};

/// A token's uses, which a probe at each machine races for.
const USES: usize = 2;

pub struct Work<'a> {
    world: &'a World,
    users: Users<'a>,
    /// The probes that have committed their keys.
    probes: Mutex<Vec<Probe>>,
    /// The latest survey, and the latest read of the audit log. Each is locked for as long as the next takes.
    shown: Mutex<BTreeSet<Fact>>,
    logged: Mutex<BTreeSet<Fact>>,
}

impl<'a> Work<'a> {
    /// Starts with a probe and a user.
    pub fn new(world: &'a World) -> anyhow::Result<Self> {
        let work = Self {
            world,
            users: Users::new(world),
            probes: Mutex::default(),
            shown: Mutex::default(),
            logged: Mutex::default(),
        };
        // Calls are given little time, which a busy machine can miss.
        let start = Instant::now();
        while let Err(error) = work.race().and_then(|()| work.users.add()) {
            if start.elapsed() > settle::PATIENCE {
                return Err(error);
            }
            pause(200);
        }
        Ok(work)
    }

    pub fn start<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        is_over: &'scope AtomicBool,
    ) {
        type Job<'a> = fn(&Work<'a>) -> anyhow::Result<()>;
        // Each with its mean rest, in milliseconds.
        let jobs: [(Job, u64); 13] = [
            (Self::label, 500),
            (Self::label, 500),
            (|work| work.make_token(fastrand::bool()), 2500),
            (Self::race, 3500),
            (|work| work.join(fastrand::u8(..3) == 0), 1500),
            (|work| work.survey(work.world.likely_curator()), 2000),
            (|work| work.read_audit(work.world.likely_curator()), 8000),
            (|work| work.users.replace_one(), 2000),
            (|work| work.users.try_a_revoked_one(), 2500),
            (|work| work.world.minority.review(work.world), 500),
            (|work| work.world.updates.resume_if_halted(work.world), 1000),
            (|work| work.world.rollouts.resume_if_halted(work.world), 2000),
            (|work| work.snapshot(&work.world.hosts[anywhere()]), 2000),
        ];
        for (job, rest) in jobs {
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    drop(job(self));
                    let steps = 0..fastrand::u64(..2 * rest) / 100;
                    steps.take_while(|_| !is_over.load(Ordering::Relaxed)).for_each(|_| pause(100));
                }
            });
        }
    }

    /// With no faults, every kind of work must succeed.
    pub fn do_one_of_each(&self) -> anyhow::Result<()> {
        self.race()?;
        self.label()?;
        self.users.add()?;
        self.users.revoke_oldest()?;
        [true, false].into_iter().try_for_each(|way| self.make_token(way).and(self.join(way)))
    }

    /// Puts every question to one member, which must answer them all.
    pub fn examine(&self, member: usize) -> anyhow::Result<()> {
        self.survey(member)?;
        self.read_audit(member)?;
        self.users.try_first_and_last_revoked(member)
    }

    /// Reads every fact from one machine, if that has a curator, and asks it what its cluster is.
    fn survey(&self, through: usize) -> anyhow::Result<()> {
        let (mut shown, World { history, runtime, .. }) = (lock(&self.shown), self.world);
        let (began, caller) = (history.now(), &self.world.callers[through]);
        let tokens = runtime.block_on(caller.tokens())?;
        let mut facts: BTreeSet<_> = tokens.iter().map(|token| token_fact(&token.id)).collect();
        for node in runtime.block_on(caller.nodes())? {
            let id = &node.id;
            facts.insert(history::node(id));
            facts.extend((node.state == "decommissioned").then(|| history::decommissioned(id)));
            facts.extend(node.labels.keys().map(|key| format!("label {id} {key}")));
        }
        let (gained, lost, host) = (&facts - &shown, &*shown - &facts, &self.world.hosts[through]);
        history.record(Event::Survey { began, through: host.name().into(), gained, lost });
        *shown = facts;
        let identity = runtime.block_on(Probe::generate().identify(host.address));
        identity.into_iter().for_each(|identity| history.record(identity));
        Ok(())
    }

    /// Refusals are left out: they have a smaller share of the log, which a campaign can fill.
    fn read_audit(&self, through: usize) -> anyhow::Result<()> {
        let (mut logged, World { history, runtime, .. }) = (lock(&self.logged), self.world);
        let (began, mut facts) = (history.now(), BTreeSet::new());
        let entries = runtime.block_on(self.world.callers[through].audit())?;
        for entry in entries.iter().filter(|entry| entry.outcome != "refused") {
            facts.insert(format!("entry {} of {}", entry.id, entry.action));
            let label = entry.detail.strip_prefix("set: [").and_then(|rest| rest.split_once('='));
            facts.extend(label.map(|(key, _)| label_entry(key)));
        }
        let (gained, lost) = (&facts - &logged, &*logged - &facts);
        let through = self.world.hosts[through].name().into();
        history.record(Event::Audit { began, through, gained, lost });
        *logged = facts;
        Ok(())
    }

    fn snapshot(&self, host: &Host) -> anyhow::Result<()> {
        match self.world.equipment.snapshots {
            true => host.snapshots.take(host, &self.world.history, false),
            false => Ok(()),
        }
    }

    /// Each label has a key of its own, so that a call which arrives late undoes nothing.
    fn label(&self) -> anyhow::Result<()> {
        let id = lock(&self.probes).last().context("there is no probe")?.id.clone();
        let key = format!("k{}", fastrand::u32(..));
        let caller = &self.world.callers[self.world.likely_curator()];
        self.world.runtime.block_on(caller.label(&id, &key))?;
        self.acknowledge(format!("label {id} {key}"));
        self.world.history.record(Event::Logged { fact: label_entry(&key) });
        Ok(())
    }

    fn make_token(&self, is_kept: bool) -> anyhow::Result<()> {
        let token = self.world.ctl(self.world.likely_curator(), "token create --ttl 0")?;
        if is_kept {
            self.acknowledge(token_fact(text(&token["id"])));
        } else {
            self.world.ctl(
                self.world.likely_curator(),
                &format!("token revoke {}", text(&token["id"])),
            )?;
            self.world.history.record(Event::Removed { fact: token_fact(text(&token["id"])) });
        }
        Ok(())
    }

    fn race(&self) -> anyhow::Result<()> {
        let token = self.world.ctl(
            self.world.likely_curator(),
            &format!("token create --auto-approve --uses {USES}"),
        )?;
        let probes: Vec<_> = self.addresses().map(|address| (Probe::generate(), address)).collect();
        let contenders = probes.iter().map(|(probe, _)| probe.id.clone()).collect();
        self.world.history.record(Event::Token {
            id: text(&token["id"]).into(),
            uses: USES,
            contenders,
        });
        let enrol = async |(probe, address): (Probe, _)| {
            probe.register(address, text(&token["token"])).await.ok()?;
            self.acknowledge(history::node(&probe.id));
            probe.commit(address).await.ok()?;
            lock(&self.probes).push(probe);
            Some(())
        };
        let outcomes = self.world.runtime.block_on(join_all(probes.into_iter().map(enrol)));
        outcomes.into_iter().flatten().next().context("no probe has enrolled")
    }

    /// Right after a decommissioning is when a curator that has fallen behind would give the key.
    fn join(&self, is_doomed: bool) -> anyhow::Result<()> {
        let probe =
            fastrand::choice(lock(&self.probes).iter()).context("there is no probe")?.clone();
        if is_doomed {
            self.world.history.record(Event::Doomed { node: probe.id.clone() });
            self.world
                .ctl(self.world.likely_curator(), &format!("node decommission {}", probe.id))?;
            self.acknowledge(history::decommissioned(&probe.id));
        }
        let (history, began) = (&self.world.history, self.world.history.now());
        let join = async |address| {
            let answer = probe.join(address).await?;
            history.record(Event::Join { began, node: probe.id.clone(), answer });
            Some(())
        };
        let outcomes = self.world.runtime.block_on(join_all(self.addresses().map(join)));
        outcomes.into_iter().flatten().next().context("no curator has answered a join")
    }

    fn acknowledge(&self, fact: Fact) {
        self.world.history.record(Event::Acknowledged { fact });
    }

    fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.world.hosts.iter().map(|host| host.address)
    }
}

fn anywhere() -> usize {
    fastrand::usize(..MACHINES)
}

fn token_fact(id: &str) -> Fact {
    format!("token {id}")
}

fn label_entry(key: &str) -> Fact {
    format!("the entry for label {key}")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
