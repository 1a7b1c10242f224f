//! Eight machines on a bridge, each with a network namespace, a small disk in memory, a clock and a TPM.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context as _, anyhow, ensure};
use hearth_launcher::{Machine, Owner, Stop, shell, sibling};
use hearth_model::DEFAULT_PORT;
use hearth_pki::PrivateKey;
use hearth_proto::v1::GetStatusResponse;
use hearth_terminal::warn;
use rustix::process::{Signal, kill_process};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::caller::Caller;
use crate::clock::Clock;
use crate::disk::Disk;
use crate::history::{Event, History, Moment, Subject, lock};
use crate::minority::Minority;
use crate::processes::Session;
use crate::programs;
use crate::rollout::Rollouts;
use crate::snapshots::Snapshots;
use crate::update::Updates;

pub const MACHINES: usize = 8;
pub const MEMBERS: usize = 5;
/// The address that `ctl`, the users and the probes call from.
pub const CLIENTS: &str = "10.9.0.254";
/// Every machine has this label, and no probe does. A rollout would wait for a probe to connect.
pub const MACHINE_LABEL: &str = "machine=yes";

const BRIDGE: &str = "mount -t tmpfs tmpfs /run
    ip link add bridge0 type bridge
    ip address add $1/24 dev bridge0
    ip link set bridge0 up";
const MACHINE: &str = r#"ip netns add "$1"
    ip link add "$1" master bridge0 up type veth peer name eth0 netns "$1"
    ip -n "$1" address add "$2/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up"#;

/// What the machines have for the kinds of fault that need it.
#[derive(Clone, Copy)]
pub struct Equipment {
    pub loop_devices: bool,
    pub clocks: bool,
    pub snapshots: bool,
    pub updates: bool,
    pub rollouts: bool,
}

pub struct World {
    pub owner: Owner,
    pub hosts: Vec<Host>,
    pub history: History,
    /// When nodes may have replaced an unlock key: at each rotation that was asked for, and each disk that was put back.
    pub new_keys: Mutex<Vec<Moment>>,
    pub equipment: Equipment,
    pub minority: Minority,
    pub updates: Updates,
    pub rollouts: Rollouts,
    pub runtime: Runtime,
    /// The owner's connection to each machine.
    pub callers: Vec<Caller>,
    /// The machines that voted when a curator was last asked.
    voters: Mutex<Vec<usize>>,
}

pub struct Host {
    pub machine: Machine,
    pub address: SocketAddr,
    /// Held by the one fault that is at its processes, and by the one that is at its files. A fault that
    /// needs both waits for `contents` first.
    pub processes: Mutex<()>,
    pub contents: Mutex<()>,
    pub disk: Disk,
    pub clock: Option<Clock>,
    pub snapshots: Snapshots,
}

impl World {
    pub fn build(dir: &Path, equipment: Equipment) -> anyhow::Result<Self> {
        shell(BRIDGE, &[CLIENTS.as_ref()])?;
        if equipment.clocks {
            Clock::prepare(dir)?;
        }
        let hosts: Vec<_> = (1..=MACHINES as u8)
            .map(|number| Host::build(dir, number, equipment))
            .collect::<Result<_, _>>()?;
        let owner = Owner::new(&dir.join("owner"))?;
        // Short, so that renewals meet the faults too.
        owner.text("init --out first.toml --certificate-lifetime 2m")?;
        let key = PrivateKey::from_pem(&std::fs::read(owner.file("default/owner.key"))?)?;
        let callers =
            hosts.iter().map(|host| Caller::new(host.address, &key)).collect::<Result<_, _>>()?;
        let world = Self {
            minority: Minority::new(&hosts, &key)?,
            owner,
            hosts,
            history: History::new(dir)?,
            new_keys: Mutex::default(),
            equipment,
            updates: Updates::default(),
            rollouts: Rollouts::default(),
            runtime: Runtime::new()?,
            callers,
            voters: Mutex::new((0..MEMBERS).collect()),
        };
        world.grow()?;
        Ok(world)
    }

    /// Makes the cluster, with snapshots of each stage.
    fn grow(&self) -> anyhow::Result<()> {
        let (owner, first) = (&self.owner, &self.hosts[0]);
        let ctl = |words: &str| owner.text(&format!("{words} --timeout 3m"));
        let snapshot = |hosts: &[Host], is_alone: bool| {
            let mut hosts = hosts.iter().filter(|_| self.equipment.snapshots);
            hosts.try_for_each(|host| host.snapshots.take(host, &self.history, is_alone))
        };
        first.install(&owner.file("first.toml"))?;
        ctl(&format!("takeownership --endpoint {}", first.address))?;
        snapshot(&self.hosts[..1], true)?;
        let addresses: Vec<_> = self.hosts.iter().map(|host| host.address.to_string()).collect();
        // With the most entries that the log can keep, none goes for want of room.
        ctl(&format!(
            "cluster configure --set endpoints={} audit_count=500000",
            addresses.join(",")
        ))?;
        ctl(&format!(
            "token create --auto-approve --ttl 0 --label {MACHINE_LABEL} --out join.toml"
        ))?;
        self.hosts[1..].iter().try_for_each(|host| host.install(&owner.file("join.toml")))?;
        ctl(&format!("cluster wait --nodes {MACHINES}"))?;
        ctl(&format!("node label {} {MACHINE_LABEL}", first.name()))?;
        snapshot(&self.hosts[..1], true)?;
        snapshot(&self.hosts[1..], false)?;
        let members: Vec<_> = self.hosts[..MEMBERS].iter().map(Host::name).collect();
        ctl(&format!("node role add consensus {}", members.join(" ")))?;
        ctl(&format!("cluster wait --voters {MEMBERS}"))?;
        if self.equipment.updates {
            programs::push(owner)?;
        }
        snapshot(&self.hosts, false)
    }

    /// The cluster's status, from a voter that is not harmed if one answers.
    pub fn status(&self) -> anyhow::Result<GetStatusResponse> {
        let mut order: Vec<_> = (0..MACHINES).filter(|index| !self.minority.has(*index)).collect();
        let known = lock(&self.voters).clone();
        fastrand::shuffle(&mut order);
        order.sort_by_key(|index| !known.contains(index));
        let ask = |index: usize| self.runtime.block_on(self.callers[index].status()).ok();
        let status = order.into_iter().take(3).find_map(ask).context("no curator answers")?;
        let voters = status.members.iter().filter(|member| member.voter);
        *lock(&self.voters) = voters.filter_map(|member| self.index_of(&member.name)).collect();
        Ok(status)
    }

    /// Mostly one of the last known voters. Now and then any machine, since a wrong one may run a curator.
    pub fn likely_curator(&self) -> usize {
        let voter = fastrand::choice(lock(&self.voters).iter().copied());
        voter.filter(|_| fastrand::u8(..8) > 0).unwrap_or_else(|| fastrand::usize(..MACHINES))
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.hosts.iter().position(|host| host.name() == name)
    }

    /// `ctl`, which tries the machines from this one on, and soon gives up.
    pub fn ctl(&self, first: usize, words: &str) -> anyhow::Result<Value> {
        let hosts = self.hosts.iter().cycle().skip(first).take(MACHINES);
        let endpoints: String = hosts.map(|host| format!(" --endpoint {}", host.address)).collect();
        self.owner.json(&format!("{words} --timeout 6s{endpoints}"))
    }

    /// Runs the command that asks for a version, and records whether the cluster has acknowledged it.
    pub fn ask_for(&self, subject: Subject, version: &str, words: &str) -> anyhow::Result<()> {
        self.history.record(Event::Asked { subject, version: version.into() });
        self.ctl(self.likely_curator(), words)?;
        self.history.record(Event::Started { subject, version: version.into() });
        Ok(())
    }

    /// The machines whose nodes have the role `consensus`, or lack it, as indices into `hosts`.
    pub fn with_role(&self, has: bool) -> anyhow::Result<Vec<usize>> {
        let nodes = self.ctl(0, "node list -l !probe")?;
        let is_it = |host: &Host, node: &Value| {
            let has_role =
                node["roles"].as_array().is_some_and(|roles| roles.contains(&"consensus".into()));
            node["name"] == host.name() && node["state"] == "up" && has_role == has
        };
        let nodes = nodes.as_array().context("the nodes are no list")?;
        Ok((0..MACHINES)
            .filter(|index| nodes.iter().any(|node| is_it(&self.hosts[*index], node)))
            .collect())
    }

    /// Stops a daemon, which must not have ended by itself. Returns once all that it has started has gone too.
    pub fn stop(&self, host: &Host, how: Stop) -> anyhow::Result<()> {
        let session = Session::of(&host.machine);
        if !host.machine.daemon().stop(how)? {
            let why = format!(
                "{} has ended by itself: {}",
                host.name(),
                host.machine.daemon().last_line()
            );
            self.history.record(Event::Unwell { why });
        }
        session.wait_for_end()
    }

    /// Every process ends at once, and with loop devices each disk loses what was not synced.
    pub fn cut_power(&self, hosts: &[Host]) -> anyhow::Result<()> {
        // No daemon is to see another go, and have time to write that down.
        let daemons = hosts.iter().filter_map(|host| Session::of(&host.machine).daemon());
        daemons.for_each(|pid| _ = kill_process(pid, Signal::STOP));
        hosts.iter().try_for_each(|host| self.stop(host, Stop::AtOnce))?;
        for host in hosts {
            // The TPM, and the service's control groups, which are named after the loop device.
            host.machine.stop(Stop::AtOnce)?;
            if host.disk.cut_power()? {
                self.history.record(Event::UnsyncedWriteLost { machine: host.name().into() });
            }
        }
        Ok(())
    }

    /// The service's control groups are the real machine's, so they would outlast the campaign's namespaces.
    pub fn switch_off(&self) {
        let outcomes = self.hosts.iter().map(|host| host.machine.stop(Stop::AtOnce));
        outcomes.filter_map(Result::err).for_each(warn);
    }

    /// Runs a script in each machine's directory, during a power cut.
    pub fn while_off(&self, script: &str) -> anyhow::Result<()> {
        let _turns: Vec<_> = self.hosts.iter().map(|host| lock(&host.processes)).collect();
        self.cut_power(&self.hosts)?;
        for host in &self.hosts {
            shell(
                &format!("cd \"$1\"; {script}; sync -f state"),
                &[host.machine.dir().as_os_str()],
            )?;
        }
        self.hosts.iter().try_for_each(Host::start)
    }
}

impl Host {
    fn build(dir: &Path, number: u8, equipment: Equipment) -> anyhow::Result<Self> {
        let (machine, ip) =
            (Machine::new(dir, Ipv4Addr::LOCALHOST, number), Ipv4Addr::new(10, 9, 0, number));
        shell(MACHINE, &[machine.name().as_ref(), ip.to_string().as_ref()])?;
        let extra_mib = if equipment.updates { programs::room()? } else { 0 };
        Ok(Self {
            address: (ip, DEFAULT_PORT).into(),
            processes: Mutex::default(),
            contents: Mutex::default(),
            disk: Disk::new(machine.state_dir(), equipment.loop_devices, extra_mib)?,
            clock: equipment.clocks.then(|| Clock::new(machine.name())).transpose()?,
            snapshots: Snapshots::default(),
            machine,
        })
    }

    pub fn name(&self) -> &str {
        self.machine.name()
    }

    /// Boots a blank machine.
    pub fn install(&self, node_file: &Path) -> anyhow::Result<()> {
        self.machine.give_node_file(&std::fs::read(node_file)?)?;
        self.start()
    }

    pub fn start(&self) -> anyhow::Result<()> {
        self.start_tpm()?;
        let mut run = self.machine.run_command(&sibling("hearthd")?);
        run.args(["--listen", &self.address.to_string()]);
        if let Some(clock) = &self.clock {
            clock.apply_to(&mut run);
        }
        self.inside(|| self.machine.daemon().start(run).map(drop))
    }

    pub fn start_tpm(&self) -> anyhow::Result<()> {
        self.inside(|| self.machine.start_tpm())
    }

    pub fn hearthd(&self, words: &str) -> anyhow::Result<Value> {
        let mut hearthd = self.machine.command(&sibling("hearthd")?);
        let output = hearthd.args(words.split(' ')).args(["--yes", "-o", "json"]).output()?;
        ensure!(
            output.status.success(),
            "{}: {}",
            self.name(),
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    pub fn nft(&self, rules: &str) -> anyhow::Result<()> {
        self.inside(|| shell("nft \"$1\"", &[rules.as_ref()]))
    }

    /// Does some work in the machine's network namespace, as do the programs that it starts.
    pub fn inside<T: Send>(
        &self,
        work: impl FnOnce() -> anyhow::Result<T> + Send,
    ) -> anyhow::Result<T> {
        let namespace = File::open(Path::new("/run/netns").join(self.name()))?;
        let there = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(there).join())
            .map_err(|_| anyhow!("a thread has panicked"))?
    }
}
