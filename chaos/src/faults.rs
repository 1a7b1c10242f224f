//! The faults. Each has a thread of its own, which causes it, waits, and heals it.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use fastrand::Rng;
use hearth_launcher::{Stop, shell};
use hearth_model::DEFAULT_PORT;
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::process::{Signal, kill_process};

use crate::history::{self, Answer, Event, lock};
use crate::pause;
use crate::world::{Host, MACHINES, MEMBERS, World};

const AT_ONCE: usize = 3;

/// Says whether it took effect.
type Cause = fn(&Fault, &mut Rng) -> anyhow::Result<bool>;

/// Each with its weight.
const KINDS: [(&str, usize, Cause); 13] = [
    ("daemon killed", 12, |fault, _| fault.stop(Stop::AtOnce)),
    ("daemon stopped", 5, |fault, _| fault.stop(Stop::Gently)),
    ("etcd killed", 8, |fault, _| fault.kill_etcd()),
    ("pause", 14, |fault, random| fault.freeze(random)),
    ("two-way cut", 12, |fault, random| fault.cut(random, [true, true], "")),
    ("one-way cut of packets", 7, |fault, random| fault.cut(random, [true, false], "")),
    ("one-way cut of connections", 7, |fault, random| {
        fault.cut(random, [true, false], &format!("tcp dport {DEFAULT_PORT}"))
    }),
    ("full disk", 8, |fault, random| fault.fill_disk(random.bool())),
    ("TPM reset", 8, |fault, random| fault.reset_tpm(random.bool())),
    ("member added", 6, |fault, random| fault.change_role(random, "add")),
    ("member removed", 6, |fault, random| fault.change_role(random, "remove")),
    ("machine decommissioned", 3, |fault, _| fault.decommission()),
    ("total power cut", 4, |fault, random| fault.cut_power(random)),
];

struct Fault<'a> {
    world: &'a World,
    kind: &'static str,
    host: &'a Host,
    length: Duration,
    /// Whether a machine has been decommissioned in this round.
    is_one_gone: &'a AtomicBool,
}

/// Tries so many faults, a few at a time. Returns, once all are healed, how many took effect.
pub fn round(world: &World, random: &mut Rng, count: usize) -> anyhow::Result<usize> {
    let weighted: Vec<_> =
        KINDS.iter().flat_map(|kind| std::iter::repeat_n(kind, kind.1)).collect();
    let is_one_gone = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        let mut threads = Vec::<std::thread::ScopedJoinHandle<_>>::new();
        for _ in 0..count {
            pause(random.u64(..600));
            while threads.iter().filter(|thread| !thread.is_finished()).count() >= AT_ONCE {
                pause(10);
            }
            // A few outlast a lease, a node's pings, and a new member's time to come in.
            let millis = match random.u8(..100) {
                0..78 => random.u64(50..3000),
                78..96 => random.u64(3000..8000),
                _ => random.u64(12_000..35_000),
            };
            let (&(kind, _, cause), host) =
                (weighted[random.usize(..weighted.len())], &world.hosts[random.usize(..MACHINES)]);
            let (fault, mut own) = (
                Fault { world, kind, host, length: Duration::from_millis(millis), is_one_gone },
                random.fork(),
            );
            threads.push(scope.spawn(move || cause(&fault, &mut own)));
        }
        let outcomes = threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a fault has panicked"))?);
        outcomes.map(|took_effect| took_effect.map(usize::from)).sum()
    })
}

impl Fault<'_> {
    fn note(&self, detail: &str) {
        self.world.history.record(Event::Fault { kind: self.kind, detail: detail.into() });
    }

    /// Records the fault, lets it last, and heals it.
    fn last(
        &self,
        detail: &str,
        heal: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        self.note(detail);
        std::thread::sleep(self.length);
        heal()?;
        self.world.history.record(Event::Healed { kind: self.kind, detail: detail.into() });
        Ok(true)
    }

    fn stop(&self, how: Stop) -> anyhow::Result<bool> {
        let _turn = lock(&self.host.processes);
        self.world.stop(self.host, how)?;
        self.last(self.host.name(), || self.host.start())
    }

    fn kill_etcd(&self) -> anyhow::Result<bool> {
        let etcd = self.host.machine.daemon().child();
        let is_killed = etcd.is_some_and(|etcd| kill_process(etcd, Signal::KILL).is_ok());
        Ok(is_killed.then(|| self.note(self.host.name())).is_some())
    }

    fn freeze(&self, random: &mut Rng) -> anyhow::Result<bool> {
        let (_turn, daemon) = (lock(&self.host.processes), self.host.machine.daemon());
        let (what, pids) = match (random.u8(..3), daemon.child()) {
            (0, Some(etcd)) => ("etcd", [Some(etcd), None]),
            (1, Some(etcd)) => ("hearthd and etcd", [Some(etcd), daemon.pid()]),
            _ => ("hearthd", [daemon.pid(), None]),
        };
        // An etcd may have been killed meanwhile.
        let signal = |signal| pids.iter().flatten().for_each(|pid| _ = kill_process(*pid, signal));
        signal(Signal::STOP);
        self.last(&format!("{what} of {}", self.host.name()), || {
            signal(Signal::CONT);
            Ok(())
        })
    }

    /// Between a few machines and some or all of the others. The owner reaches both sides.
    fn cut(&self, random: &mut Rng, ways: [bool; 2], only: &str) -> anyhow::Result<bool> {
        let mut hosts: Vec<_> = self.world.hosts.iter().collect();
        random.shuffle(&mut hosts);
        let (few, rest) = hosts.split_at(random.usize(1..=MACHINES / 2));
        let others = if random.bool() { rest } else { &rest[..random.usize(1..=rest.len())] };
        let (senders, deaf) = if random.bool() { (few, others) } else { (others, few) };
        let table = format!("inet cut{}", random.u64(..));
        let sides = [(deaf, senders), (senders, deaf)];
        let sides: Vec<_> = sides
            .into_iter()
            .zip(ways)
            .filter_map(|(side, is_cut)| is_cut.then_some(side))
            .collect();
        let nft = |hosts: &[&Host], rules: &str| {
            hosts.iter().try_for_each(|host| host.inside(|| shell("nft \"$1\"", &[rules.as_ref()])))
        };
        for (deaf, senders) in &sides {
            let addresses: Vec<_> =
                senders.iter().map(|host| host.address.ip().to_string()).collect();
            let rule = format!("ip saddr {{ {} }} {only} drop", addresses.join(", "));
            nft(
                deaf,
                &format!(
                    "table {table} {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}"
                ),
            )?;
        }
        let names =
            |hosts: &[&Host]| hosts.iter().map(|host| host.name()).collect::<Vec<_>>().join(" ");
        let heal =
            || sides.iter().try_for_each(|(deaf, _)| nft(deaf, &format!("delete table {table}")));
        self.last(&format!("from {} to {}", names(senders), names(deaf)), heal)
    }

    /// With a reboot, since a node at rest writes little and etcd's log has room set aside.
    fn fill_disk(&self, reboots: bool) -> anyhow::Result<bool> {
        let (_turn, state) = (lock(&self.host.disk), self.host.machine.state_dir());
        let (path, mut size) = (state.join("ballast"), 0);
        let ballast = File::create(&path)?;
        let mut fill = || {
            // What is free may change meanwhile.
            while let free @ 1.. = statvfs(&state).map(|disk| disk.f_bavail * disk.f_frsize)? {
                size +=
                    fallocate(&ballast, FallocateFlags::empty(), size, free).map_or(0, |()| free);
            }
            anyhow::Ok(())
        };
        fill()?;
        if reboots {
            let _turn = lock(&self.host.processes);
            self.world.stop(self.host, Stop::AtOnce)?;
            fill()?;
            self.host.start()?;
        }
        drop(ballast);
        let detail =
            format!("{}{}", self.host.name(), if reboots { ", which reboots" } else { "" });
        self.last(&detail, || Ok(std::fs::remove_file(path)?))
    }

    /// The TPM loses power under a running daemon, or under one that is just starting and so needs it.
    fn reset_tpm(&self, reboots: bool) -> anyhow::Result<bool> {
        let _turn = lock(&self.host.processes);
        if reboots {
            self.world.stop(self.host, Stop::AtOnce)?;
            self.host.start()?;
            pause(self.length.as_millis() as u64 % 150);
        }
        self.host.machine.tpm().stop(Stop::AtOnce)?;
        self.last(self.host.name(), || self.host.start_tpm())
    }

    /// The cluster may refuse, or be out of reach.
    fn change_role(&self, random: &mut Rng, verb: &str) -> anyhow::Result<bool> {
        let candidates = self.world.with_role(verb == "remove").unwrap_or_default();
        let is_enough =
            candidates.len() >= if verb == "remove" { MEMBERS - 1 } else { MACHINES - MEMBERS - 1 };
        let Some(&index) = random.choice(&candidates).filter(|_| is_enough) else {
            return Ok(false);
        };
        let name = self.world.hosts[index].name();
        let changed = self.world.ctl(index, &format!("node role {verb} consensus {name}"));
        Ok(changed.map(|_| self.note(name)).is_ok())
    }

    /// It is off meanwhile, as if stolen, and then boots. It is reset once the round is over.
    fn decommission(&self) -> anyhow::Result<bool> {
        if self.is_one_gone.swap(true, Ordering::Relaxed) {
            return Ok(false);
        }
        let (_turn, history) = (lock(&self.host.processes), &self.world.history);
        let Ok(status) = self.host.hearthd("status") else { return Ok(false) };
        let Some(id) = status["node_id"].as_str() else { return Ok(false) };
        self.world.stop(self.host, Stop::AtOnce)?;
        let is_done = self.world.ctl(0, &format!("node decommission {id}")).is_ok();
        if is_done {
            history.record(Event::Acknowledged { fact: history::decommissioned(id) });
        }
        let (began, start) = (history.now(), Instant::now());
        self.host.start()?;
        while is_done && start.elapsed() < self.length {
            if self.host.hearthd("status").is_ok_and(|status| status["phase"] == "running") {
                history.record(Event::Join { began, node: id.into(), answer: Answer::ItsKey });
                break;
            }
            pause(200);
        }
        Ok(is_done.then(|| self.note(self.host.name())).is_some())
    }

    /// The machines come back in any order.
    fn cut_power(&self, random: &mut Rng) -> anyhow::Result<bool> {
        let _turns: Vec<_> = self.world.hosts.iter().map(|host| lock(&host.processes)).collect();
        self.world.cut_power()?;
        let mut hosts: Vec<_> = self.world.hosts.iter().collect();
        random.shuffle(&mut hosts);
        self.last("all", || {
            hosts.iter().try_for_each(|host| {
                pause(random.u64(..400));
                host.start()
            })
        })
    }
}
