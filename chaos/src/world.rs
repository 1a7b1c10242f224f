//! Eight machines on a bridge, each with a network namespace, a small disk in memory and a TPM.

use std::fs::File;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context as _, anyhow, ensure};
use hearth_launcher::{Machine, Owner, Stop, shell, sibling};
use hearth_model::DEFAULT_PORT;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;

use crate::history::{Event, History};

pub const MACHINES: usize = 8;
pub const MEMBERS: usize = 5;

const BRIDGE: &str = "mount -t tmpfs tmpfs /run
    ip link add bridge0 type bridge
    ip address add 10.9.0.254/24 dev bridge0
    ip link set bridge0 up";
const MACHINE: &str = r#"ip netns add "$1"
    ip link add "$1" master bridge0 up type veth peer name eth0 netns "$1"
    ip -n "$1" address add "$2/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up
    mkdir -p "$3"
    mount -t tmpfs -o size=512m,mode=700 tmpfs "$3""#;

pub struct World {
    pub owner: Owner,
    pub hosts: Vec<Host>,
    pub history: History,
}

pub struct Host {
    pub machine: Machine,
    pub address: SocketAddr,
    /// Held by the one fault that is at its processes, and by the one that is at its disk.
    pub processes: Mutex<()>,
    pub disk: Mutex<()>,
}

impl World {
    pub fn build(dir: &Path) -> anyhow::Result<Self> {
        shell(BRIDGE, &[])?;
        let hosts = (1..=MACHINES as u8)
            .map(|number| Host::build(dir, number))
            .collect::<Result<_, _>>()?;
        let world =
            Self { owner: Owner::new(&dir.join("owner"))?, hosts, history: History::new(dir)? };
        let (owner, first) = (&world.owner, &world.hosts[0]);
        // Short, so that renewals meet the faults too.
        owner.text("init --out first.toml --certificate-lifetime 2m")?;
        first.install(&owner.file("first.toml"))?;
        owner.text(&format!("takeownership --endpoint {} --timeout 3m", first.address))?;
        let addresses: Vec<_> = world.hosts.iter().map(|host| host.address.to_string()).collect();
        owner.text(&format!("cluster configure --set endpoints={}", addresses.join(",")))?;
        owner.text("token create --auto-approve --ttl 0 --out join.toml")?;
        world.hosts[1..].iter().try_for_each(|host| host.install(&owner.file("join.toml")))?;
        owner.text(&format!("cluster wait --nodes {MACHINES} --timeout 3m"))?;
        let members: Vec<_> = world.hosts[..MEMBERS].iter().map(Host::name).collect();
        owner.text(&format!("node role add consensus {}", members.join(" ")))?;
        owner.text(&format!("cluster wait --voters {MEMBERS} --timeout 3m"))?;
        Ok(world)
    }

    /// `ctl`, which tries the machines from this one on, and soon gives up.
    pub fn ctl(&self, first: usize, words: &str) -> anyhow::Result<Value> {
        let hosts = self.hosts.iter().cycle().skip(first).take(MACHINES);
        let endpoints: String = hosts.map(|host| format!(" --endpoint {}", host.address)).collect();
        self.owner.json(&format!("{words} --timeout 6s{endpoints}"))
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

    /// Stops a daemon, which must not have ended by itself.
    pub fn stop(&self, host: &Host, how: Stop) -> anyhow::Result<()> {
        if !host.machine.daemon().stop(how)? {
            let why = format!(
                "{} has ended by itself: {}",
                host.name(),
                host.machine.daemon().last_line()
            );
            self.history.record(Event::Unwell { why });
        }
        Ok(())
    }

    pub fn cut_power(&self) -> anyhow::Result<()> {
        self.hosts.iter().try_for_each(|host| self.stop(host, Stop::AtOnce))?;
        self.hosts.iter().try_for_each(|host| host.machine.tpm().stop(Stop::AtOnce).map(drop))
    }

    /// Runs a script in each machine's directory, during a power cut.
    pub fn while_off(&self, script: &str) -> anyhow::Result<()> {
        self.cut_power()?;
        // etcd dies a moment after its daemon.
        crate::pause(500);
        for host in &self.hosts {
            shell(&format!("cd \"$1\"; {script}"), &[host.machine.dir().as_os_str()])?;
        }
        self.hosts.iter().try_for_each(Host::start)
    }
}

impl Host {
    fn build(dir: &Path, number: u8) -> anyhow::Result<Self> {
        let (machine, ip) =
            (Machine::new(dir, Ipv4Addr::LOCALHOST, number), Ipv4Addr::new(10, 9, 0, number));
        shell(
            MACHINE,
            &[machine.name().as_ref(), ip.to_string().as_ref(), machine.state_dir().as_os_str()],
        )?;
        Ok(Self {
            machine,
            address: (ip, DEFAULT_PORT).into(),
            processes: Mutex::default(),
            disk: Mutex::default(),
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

    /// Does some work in the machine's network namespace, as do the programs that it starts.
    pub fn inside(&self, work: impl FnOnce() -> anyhow::Result<()> + Send) -> anyhow::Result<()> {
        let namespace = File::open(Path::new("/run/netns").join(self.name()))?;
        let there = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(there).join())
            .map_err(|_| anyhow!("a thread has panicked"))?
    }
}
