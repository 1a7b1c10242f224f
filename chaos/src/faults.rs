//! The faults. Each has a thread of its own, which causes it, waits, and heals it.
//!
//! Those that make a member wrong, and not only absent, are in `harm`. Updates and rollouts are chosen as
//! faults are, but are work for the faults to hit, and do not count.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use fastrand::Rng;
use hearth_launcher::Stop;
use hearth_model::DEFAULT_PORT;
use rustix::process::{Signal, kill_process};

use crate::history::{self, Answer, Event, lock};
use crate::processes::Session;
use crate::world::{Host, MACHINES, MEMBERS, World};
use crate::{flip, pause};

/// After so many faults all are healed, and the cluster must converge.
const ROUND: usize = 25;
/// A round must wait for its long faults, so it causes more faults meanwhile, up to this many in all.
const LONGEST_ROUND: usize = 2 * ROUND;
/// A fault with more than this still to go is a long one.
const LONG: Duration = Duration::from_secs(3);
const AT_ONCE: usize = 3;
/// A round gives up after so many tries for each fault that it is to cause.
const TRIES: usize = 8;

/// The groups of faults that a user chooses among.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    /// hearthd or etcd is killed, stopped or paused
    Process,
    /// The network is cut
    Network,
    /// A disk is full
    FullDisk,
    /// A TPM is reset
    Tpm,
    /// A member is added or removed, or a machine is decommissioned
    Membership,
    /// One member loses power, or every machine does. Only as root do disks lose what was not synced
    Power,
    /// A member's disk, or its etcd's data, is put back to an earlier moment
    PutBack,
    /// A bit flips in a member's database, its log or its recovery envelope
    BitFlip,
    /// A member's clock jumps
    Clock,
    /// Two workers with an offline policy lose their uplink, and then their power
    Uplink,
    /// The CA is rotated, in stages or at once
    Rotation,
    /// The daemons are updated. This is work, and is not counted
    Update,
    /// A service gets a new revision. This is work, and is not counted. It needs root
    Rollout,
}

impl Kind {
    pub fn is_work(self) -> bool {
        matches!(self, Self::Update | Self::Rollout)
    }
}

/// Says whether a fault took effect.
type Cause = fn(&Fault, &mut Rng) -> anyhow::Result<bool>;

/// Each with its weight.
const FAULTS: [(Kind, &str, usize, Cause); 26] = [
    (Kind::Process, "daemon killed", 12, |fault, _| fault.stop(Stop::AtOnce)),
    (Kind::Process, "daemon stopped", 5, |fault, _| fault.stop(Stop::Gently)),
    (Kind::Process, "etcd killed", 8, |fault, _| fault.kill_etcd()),
    (Kind::Process, "pause", 14, |fault, random| fault.freeze(random)),
    (Kind::Network, "two-way cut", 12, |fault, random| fault.cut(random, [true, true], "")),
    (Kind::Network, "one-way cut of packets", 7, |fault, random| {
        fault.cut(random, [true, false], "")
    }),
    (Kind::Network, "one-way cut of connections", 7, |fault, random| {
        fault.cut(random, [true, false], &format!("tcp dport {DEFAULT_PORT}"))
    }),
    (Kind::FullDisk, "full disk", 8, |fault, random| fault.fill_disk(random.bool())),
    (Kind::Tpm, "TPM reset", 8, |fault, random| fault.reset_tpm(random.bool())),
    (Kind::Membership, "member added", 6, |fault, random| fault.change_role(random, "add")),
    (Kind::Membership, "member removed", 6, |fault, random| fault.change_role(random, "remove")),
    (Kind::Membership, "machine decommissioned", 3, |fault, _| fault.decommission()),
    (Kind::Power, "total power cut", 4, |fault, random| fault.cut_all_power(random)),
    (Kind::Power, "power cut of a member", 12, |fault, random| fault.cut_power(random)),
    (Kind::PutBack, "disk put back", 12, |fault, random| fault.put_back(random, "")),
    (Kind::PutBack, "etcd's data put back", 10, |fault, random| {
        fault.put_back(random, "data/etcd")
    }),
    (Kind::BitFlip, "bit flipped in etcd's database", 12, |fault, random| {
        fault.flip(random, flip::in_database)
    }),
    (Kind::BitFlip, "bit flipped in etcd's log", 6, |fault, random| {
        fault.flip(random, flip::in_log)
    }),
    (Kind::BitFlip, "bit flipped in the recovery envelope", 4, |fault, random| {
        fault.flip(random, flip::in_envelope)
    }),
    (Kind::Clock, "clock jump forwards", 8, |fault, random| fault.jump_clock(random, 1)),
    (Kind::Clock, "clock jump backwards", 8, |fault, random| fault.jump_clock(random, -1)),
    (Kind::Uplink, "power cut of a site with no uplink", 4, |fault, random| {
        fault.cut_uplink(random)
    }),
    (Kind::Rotation, "CA rotated", 8, |fault, _| fault.rotate("")),
    (Kind::Rotation, "CA rotated at once", 4, |fault, _| fault.rotate("--compromised")),
    // Each round begins with one of each. An update lasts for much of a round, so a second one is rare.
    (Kind::Update, "update", 1, |fault, _| uncounted(fault.world.updates.start(fault.world))),
    (Kind::Rollout, "rollout", 12, |fault, _| uncounted(fault.world.rollouts.start(fault.world))),
];

pub struct Fault<'a> {
    pub world: &'a World,
    pub kind: &'static str,
    /// An index into the world's hosts. A fault that needs a member may take another.
    index: usize,
    host: &'a Host,
    length: Duration,
    /// Whether a machine has been decommissioned in this round.
    is_one_gone: &'a AtomicBool,
}

/// A fault's thread, and when the fault is to be healed.
struct Running<'scope> {
    thread: ScopedJoinHandle<'scope, anyhow::Result<bool>>,
    end: Instant,
}

/// Causes a round of faults, a few at a time, and at most `left`. Returns, once all are healed, how many took effect.
pub fn round(
    world: &World,
    kinds: &[Kind],
    random: &mut Rng,
    left: usize,
) -> anyhow::Result<usize> {
    let chosen = FAULTS.iter().filter(|fault| kinds.contains(&fault.0));
    let weighted: Vec<_> = chosen.flat_map(|fault| std::iter::repeat_n(fault, fault.2)).collect();
    let is_one_gone = &AtomicBool::new(false);
    world.minority.forget_departures();
    if world.equipment.updates {
        insist(|| world.updates.start(world))?;
    }
    if world.equipment.rollouts {
        insist(|| world.rollouts.start(world))?;
    }
    let (count, most) = (ROUND.min(left), LONGEST_ROUND.min(left));
    std::thread::scope(|scope| {
        let mut threads = Vec::<Running>::new();
        let (mut caused, mut tries) = (0, 0);
        loop {
            for Running { thread, .. } in threads.extract_if(.., |one| one.thread.is_finished()) {
                caused += usize::from(thread.join().map_err(|_| anyhow!("a fault has panicked"))??);
            }
            let has_long = threads.iter().any(|one| one.end > Instant::now() + LONG);
            let goal = if has_long { most } else { count };
            let is_enough = caused + threads.len() >= goal || tries >= count * TRIES;
            if is_enough && threads.is_empty() {
                return Ok(caused);
            }
            if is_enough || threads.len() >= AT_ONCE {
                pause(20);
                continue;
            }
            pause(random.u64(..600));
            // A few outlast a lease, a node's pings, and a new member's time to come in.
            let millis = match random.u8(..100) {
                0..78 => random.u64(50..3000),
                78..96 => random.u64(3000..8000),
                _ => random.u64(12_000..35_000),
            };
            let &(_, kind, _, cause) = weighted[random.usize(..weighted.len())];
            let (drawn, length) = (random.usize(..MACHINES), Duration::from_millis(millis));
            // Behind a short fault, this one hits a daemon that is starting. Behind a long one, it would only wait.
            let is_open =
                |index: &usize| !has_long || world.hosts[*index].processes.try_lock().is_ok();
            let index = (drawn..MACHINES).chain(0..drawn).find(is_open).unwrap_or(drawn);
            let fault =
                Fault { world, kind, index, host: &world.hosts[index], length, is_one_gone };
            let mut own = random.fork();
            let thread = scope.spawn(move || cause(&fault, &mut own));
            threads.push(Running { thread, end: Instant::now() + length });
            tries += 1;
        }
    })
}

/// With no faults, work must begin. Calls are given little time, though, which a busy machine can miss.
fn insist(start: impl Fn() -> anyhow::Result<()>) -> anyhow::Result<()> {
    if (1..TRIES).any(|_| start().is_ok()) { Ok(()) } else { start() }
}

/// Under faults, work may fail to begin.
fn uncounted(_: anyhow::Result<()>) -> anyhow::Result<bool> {
    Ok(false)
}

impl Fault<'_> {
    pub fn note(&self, detail: &str) {
        self.world.history.record(Event::Fault { kind: self.kind, detail: detail.into() });
    }

    /// Records the fault, lets it last, and heals it.
    pub fn last(
        &self,
        detail: &str,
        heal: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        self.note(detail);
        self.heal_later(detail, heal)
    }

    pub fn heal_later(
        &self,
        detail: &str,
        heal: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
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
        let etcd = Session::of(&self.host.machine).etcd();
        let is_killed = etcd.is_some_and(|etcd| kill_process(etcd, Signal::KILL).is_ok());
        Ok(is_killed.then(|| self.note(self.host.name())).is_some())
    }

    fn freeze(&self, random: &mut Rng) -> anyhow::Result<bool> {
        let _turn = lock(&self.host.processes);
        let session = Session::of(&self.host.machine);
        let (what, pids) = match (random.u8(..3), session.etcd()) {
            (0, Some(etcd)) => ("etcd", [Some(etcd), None]),
            (1, Some(etcd)) => ("hearthd and etcd", [Some(etcd), session.daemon()]),
            _ => ("hearthd", [session.daemon(), None]),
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
        let nft = |hosts: &[&Host], rules: &str| hosts.iter().try_for_each(|host| host.nft(rules));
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
        let _turn = lock(&self.host.contents);
        self.host.disk.fill()?;
        if reboots {
            let _turn = lock(&self.host.processes);
            self.world.stop(self.host, Stop::AtOnce)?;
            self.host.disk.fill()?;
            self.host.start()?;
        }
        let detail =
            format!("{}{}", self.host.name(), if reboots { ", which reboots" } else { "" });
        self.last(&detail, || self.host.disk.make_room())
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
        if verb == "remove" && !self.world.minority.let_depart(self.world, index) {
            return Ok(false);
        }
        let name = self.world.hosts[index].name();
        let changed = self.world.ctl(index, &format!("node role {verb} consensus {name}"));
        Ok(changed.map(|_| self.note(name)).is_ok())
    }

    /// The other faults then hit its stages.
    fn rotate(&self, flags: &str) -> anyhow::Result<bool> {
        lock(&self.world.new_keys).push(self.world.history.now());
        let begun = self
            .world
            .ctl(self.index, &format!("ca rotate {flags}"))
            .ok()
            .filter(|result| result["changed"] == true);
        Ok(begun.map(|result| self.note(&format!("rotation {}", result["rotation"]))).is_some())
    }

    /// It is off meanwhile, as if stolen, and then boots. It is reset once the round is over.
    fn decommission(&self) -> anyhow::Result<bool> {
        if self.is_one_gone.swap(true, Ordering::Relaxed)
            || !self.world.minority.let_depart(self.world, self.index)
        {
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
    fn cut_all_power(&self, random: &mut Rng) -> anyhow::Result<bool> {
        let _turns: Vec<_> = self.world.hosts.iter().map(|host| lock(&host.processes)).collect();
        self.world.cut_power(&self.world.hosts)?;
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
