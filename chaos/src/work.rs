//! What users and nodes do meanwhile. Under faults, a call that fails proves nothing, and is let go.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::Scope;

use anyhow::Context as _;
use futures_util::future::join_all;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::history::{self, Event, Fact, lock};
use crate::pause;
use crate::probe::Probe;
use crate::world::{MACHINES, World};

/// A token's uses, which a probe at each machine races for.
const USES: usize = 2;

pub struct Work<'a> {
    world: &'a World,
    runtime: Runtime,
    /// The probes that have committed their keys.
    probes: Mutex<Vec<Probe>>,
    /// The latest survey. It is locked for as long as the next takes.
    shown: Mutex<BTreeSet<Fact>>,
}

impl<'a> Work<'a> {
    pub fn new(world: &'a World) -> anyhow::Result<Self> {
        let work = Self {
            world,
            runtime: Runtime::new()?,
            probes: Mutex::default(),
            shown: Mutex::default(),
        };
        work.race()?;
        Ok(work)
    }

    pub fn start<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        is_over: &'scope AtomicBool,
    ) {
        type Job<'a> = fn(&Work<'a>) -> anyhow::Result<()>;
        let jobs: [(Job, u64); 6] = [
            (Self::label, 400),
            (Self::label, 400),
            (|work| work.make_token(fastrand::bool()), 1500),
            (Self::race, 2000),
            (|work| work.join(fastrand::u8(..3) == 0), 800),
            (|work| work.survey(anywhere()), 1500),
        ];
        for (job, rest) in jobs {
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    drop(job(self));
                    pause(fastrand::u64(..2 * rest));
                }
            });
        }
    }

    /// With no faults, every kind of work must succeed.
    pub fn do_one_of_each(&self) -> anyhow::Result<()> {
        self.race()?;
        self.label()?;
        [true, false].into_iter().try_for_each(|way| self.make_token(way).and(self.join(way)))
    }

    /// Reads every fact, through one machine if that has a curator, and asks it what its cluster is.
    pub fn survey(&self, through: usize) -> anyhow::Result<()> {
        let (mut shown, history) = (lock(&self.shown), &self.world.history);
        let began = history.now();
        let (nodes, tokens) =
            (self.world.ctl(through, "node list")?, self.world.ctl(through, "token list")?);
        let mut facts: BTreeSet<_> = items(&tokens).map(token_fact).collect();
        for node in items(&nodes) {
            let id = text(&node["id"]);
            facts.insert(history::node(id));
            facts.extend((node["state"] == "decommissioned").then(|| history::decommissioned(id)));
            facts.extend(
                node["labels"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(key, _)| format!("label {id} {key}")),
            );
        }
        let (gained, lost, host) = (&facts - &shown, &*shown - &facts, &self.world.hosts[through]);
        history.record(Event::Survey { began, through: host.name().into(), gained, lost });
        *shown = facts;
        let identity = self.runtime.block_on(Probe::generate().identify(host.address));
        identity.into_iter().for_each(|identity| history.record(identity));
        Ok(())
    }

    /// Each label has a key of its own, so that a call which arrives late undoes nothing.
    fn label(&self) -> anyhow::Result<()> {
        let id = lock(&self.probes).last().context("there is no probe")?.id.clone();
        let key = format!("k{}", fastrand::u32(..));
        self.world.ctl(anywhere(), &format!("node label {id} {key}=x"))?;
        self.acknowledge(format!("label {id} {key}"));
        Ok(())
    }

    fn make_token(&self, is_kept: bool) -> anyhow::Result<()> {
        let token = self.world.ctl(anywhere(), "token create --ttl 0")?;
        if is_kept {
            self.acknowledge(token_fact(&token));
        } else {
            self.world.ctl(anywhere(), &format!("token revoke {}", text(&token["id"])))?;
            self.world.history.record(Event::Removed { fact: token_fact(&token) });
        }
        Ok(())
    }

    fn race(&self) -> anyhow::Result<()> {
        let token =
            self.world.ctl(anywhere(), &format!("token create --auto-approve --uses {USES}"))?;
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
        let outcomes = self.runtime.block_on(join_all(probes.into_iter().map(enrol)));
        outcomes.into_iter().flatten().next().context("no probe has enrolled")
    }

    /// Right after a decommissioning is when a curator that has fallen behind would give the key.
    fn join(&self, is_doomed: bool) -> anyhow::Result<()> {
        let probe =
            fastrand::choice(lock(&self.probes).iter()).context("there is no probe")?.clone();
        if is_doomed {
            self.world.history.record(Event::Doomed { node: probe.id.clone() });
            self.world.ctl(anywhere(), &format!("node decommission {}", probe.id))?;
            self.acknowledge(history::decommissioned(&probe.id));
        }
        let (history, began) = (&self.world.history, self.world.history.now());
        let join = async |address| {
            let answer = probe.join(address).await?;
            history.record(Event::Join { began, node: probe.id.clone(), answer });
            Some(())
        };
        let outcomes = self.runtime.block_on(join_all(self.addresses().map(join)));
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

fn token_fact(token: &Value) -> Fact {
    format!("token {}", text(&token["id"]))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
