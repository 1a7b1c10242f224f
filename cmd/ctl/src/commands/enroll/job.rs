//! The order of the steps, for each of the three ways to enrol.

use std::cell::Cell;

use hearth_model::{
    ClusterConfig, Health, Labels, NodeState, Reason, Rights, Role, Selector, StorageMode, TpmMode,
    UserRole,
};
use hearth_nodefile::{Host, NodeFile, Way};
use hearth_pki::RecoveryPublicKey;
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::{GetStatusResponse, Node};
use hearth_terminal::{Failure, note};
use indicatif::MultiProgress;
use jiff::Timestamp;
use tokio::sync::Mutex;

use super::flags::Enroll;
use super::machine::{self, ExpectedCluster, Facts, Identity, Machine, Requirements, State};
use super::program::Program;
use super::ssh::{Destination, Ssh};
use crate::client::context::Contexts;
use crate::client::{Globals, Session, Wait, nodes};
use crate::commands::{admission, host, init, ownership};

pub struct Job<'a> {
    flags: &'a Enroll,
    globals: &'a Globals,
    labels: Labels,
    settings: Vec<(&'static str, String)>,
    program: Program,
    bars: MultiProgress,
    /// A new `hearthd` restarts a node, and members must take turns at that.
    members_turn: Mutex<()>,
}

/// The cluster that machines are enrolled in, as it was before the first.
pub struct Cluster<'a> {
    session: &'a Session,
    status: GetStatusResponse,
    hosts: Vec<Host>,
    required: Requirements,
}

pub struct Enrolled {
    pub node: Node,
    pub changed: bool,
}

impl<'a> Job<'a> {
    pub fn new(
        flags: &'a Enroll,
        globals: &'a Globals,
        labels: Labels,
        settings: Vec<(&'static str, String)>,
        program: Program,
    ) -> Self {
        let (bars, members_turn) = (MultiProgress::new(), Mutex::default());
        Self { flags, globals, labels, settings, program, bars, members_turn }
    }

    pub async fn survey<'s>(&self, session: &'s Session) -> Result<Cluster<'s>, Failure> {
        let (status, info) =
            (session.status().await?, call!(session, cluster.get_info, GetInfoRequest {})?);
        // The cluster would refuse it too, but only after the machine had been changed.
        let least = if self.flags.role.contains(&Role::consensus()) {
            UserRole::Admin
        } else {
            UserRole::Operator
        };
        if Rights::new(&status.user_role, Selector::default())
            .is_ok_and(|rights| rights.role < least)
        {
            let message = format!(
                "this needs the role {least}, and {} has the role {}",
                status.user, status.user_role
            );
            return Err(Failure::new(Reason::NotAllowed, message));
        }
        status.user_selector.parse::<Selector>()?.check_grant(&self.labels, &self.flags.role)?;
        let now = Timestamp::now();
        let clock_offset = time_from_wire(info.time).unwrap_or(now).duration_since(now);
        let hosts = host::list(session)
            .await?
            .into_iter()
            .map(host::from_wire)
            .collect::<Result<_, _>>()?;
        Ok(Cluster {
            session,
            status,
            hosts,
            required: Requirements { clock_offset, ..self.requirements(info.tpm.parse()?) },
        })
    }

    pub async fn build_host(&self, destination: &Destination) -> Result<Host, Failure> {
        let machine = self.machine(destination).await?;
        let facts = machine.check(self.requirements(TpmMode::BestEffort)).await?;
        let identity = machine.install(&facts, &ExpectedCluster::Any).await?;
        self.record_for(&facts, &identity, &[])
    }

    pub async fn enrol(
        &self,
        destination: &Destination,
        cluster: &Cluster<'_>,
    ) -> Result<Enrolled, Failure> {
        let machine = self.machine(destination).await?;
        let facts = machine.check(cluster.required).await?;
        let identity = machine
            .install(&facts, &ExpectedCluster::Pinned(cluster.session.known_pins()?))
            .await?;
        let host = self.record(&machine, &facts, &identity, cluster).await?;
        let file = admission::node_file(admission::register_table(&cluster.status, None)?);
        let id = host.public_key.node_id().to_string();
        let is_member = cluster.status.members.iter().any(|member| member.node_id == id);
        let _turn = if is_member { Some(self.members_turn.lock().await) } else { None };
        let file = Some(file.as_str()).filter(|_| identity.state != State::Enrolled);
        machine.start(file, self.globals.timeout).await?;
        self.finish(&machine, &host, cluster.session).await
    }

    pub async fn bootstrap(
        &self,
        destination: &Destination,
        (config, recipient): (ClusterConfig, Option<RecoveryPublicKey>),
    ) -> Result<(Session, Enrolled), Failure> {
        let contexts = Contexts::find()?;
        let context = contexts.get(self.globals.context.clone().unwrap_or_default());
        config.storage.admits(StorageMode::Secrets)?;
        let machine = self.machine(destination).await?;
        let facts =
            machine.check(Requirements { etcd: true, ..self.requirements(config.tpm) }).await?;
        // With keys and no CA, an earlier run may have been interrupted. Taking ownership will tell.
        let expected = match context.cas()? {
            Some(_) => ExpectedCluster::Pinned(context.known_pins()?),
            None if context.owner_key()?.is_some() => ExpectedCluster::Any,
            None => ExpectedCluster::None,
        };
        let identity = machine.install(&facts, &expected).await?;
        let mut file = None;
        if identity.state == State::Blank {
            if let ExpectedCluster::Pinned(_) = expected {
                let message = format!(
                    "context {} already has a cluster; leave out --bootstrap to add this machine to that cluster, or make a second cluster with --context NAME",
                    context.name
                );
                return Err(Failure::new(Reason::Conflict, message));
            }
            let table = init::bootstrap_table(&context, config, recipient)?;
            file = Some(NodeFile::new(self.labels.clone(), Way::Bootstrap(table)).to_toml());
        }
        contexts.adopt(&context, self.globals.context.is_some())?;
        let mut globals = self.globals.clone();
        globals.endpoint.extend(machine.endpoints(&facts));
        machine.start(file.as_ref().map(|file| file.as_str()), self.globals.timeout).await?;

        machine.say("taking ownership");
        machine.note_change(context.cas()?.is_none());
        let session = ownership::take(context, None, &globals).await?;
        let host = self.record(&machine, &facts, &identity, &self.survey(&session).await?).await?;
        let enrolled = self.finish(&machine, &host, &session).await?;
        Ok((session, enrolled))
    }

    async fn machine<'m>(&'m self, destination: &'m Destination) -> Result<Machine<'m>, Failure> {
        let ssh = Ssh::new(&self.flags.ssh, destination, self.globals.timeout).await?;
        let say = format!("{destination}: checking the machine");
        self.bars.suspend(|| note(say));
        Ok(Machine {
            installation: machine::survey(&ssh, &self.settings).await?,
            ssh,
            program: &self.program,
            is_program_chosen: self.flags.hearthd.is_some(),
            bars: &self.bars,
            changed: Cell::new(false),
        })
    }

    fn requirements(&self, tpm: TpmMode) -> Requirements {
        let etcd = self.flags.role.contains(&Role::consensus());
        Requirements {
            etcd,
            tpm,
            clock_offset: jiff::SignedDuration::ZERO,
            clock_leeway: self.globals.clock_leeway,
        }
    }

    /// A machine that has a Host keeps what the flags do not change, so that a bare second run undoes nothing.
    fn record_for(
        &self,
        facts: &Facts,
        identity: &Identity,
        known: &[Host],
    ) -> Result<Host, Failure> {
        let mut host = match (
            known.iter().find(|host| host.public_key == identity.join_key),
            &self.flags.name,
        ) {
            (Some(host), name) => {
                let mut host = host.clone();
                host.name = name.clone().unwrap_or(host.name);
                host
            }
            (None, Some(name)) => Host::new(name.clone(), identity.join_key),
            (None, None) => Host::new(facts.host_name()?, identity.join_key),
        };
        host.roles.extend(self.flags.role.iter().cloned());
        host.labels = host.labels.overlaid(&self.labels)?;
        if !self.flags.pod_cidr.is_empty() {
            host.pod_cidrs = self.flags.pod_cidr.iter().copied().collect();
        }
        Ok(host)
    }

    /// Records the Host. A node that has already registered is past it, and so gets the flags itself.
    async fn record(
        &self,
        machine: &Machine<'_>,
        facts: &Facts,
        identity: &Identity,
        cluster: &Cluster<'_>,
    ) -> Result<Host, Failure> {
        let (host, session) = (self.record_for(facts, identity, &cluster.hosts)?, cluster.session);
        machine.say(format_args!("recording the Host {}", host.name));
        let is_free = cluster.hosts.iter().all(|other| other.name != host.name);
        if let Some(old) =
            cluster.hosts.iter().find(|old| is_free && old.public_key == host.public_key)
        {
            call!(session, hosts.delete_host, DeleteHostRequest { name: old.name.to_string() })?;
        }
        if !cluster.hosts.contains(&host) {
            machine.note_change(
                host::apply(session, std::slice::from_ref(&host)).await?.contains(&true),
            );
        }
        let id = host.public_key.node_id().to_string();
        let node = match nodes::get_one(session, id.clone()).await {
            Err(failure) if failure.reason() == Reason::NotFound => return Ok(host),
            node => node?,
        };
        if node.suspended {
            let message =
                format!("the machine's node is suspended; first run `ctl node resume {id}`");
            return Err(Failure::new(Reason::Suspended, message));
        }
        let (set, remove) = (self.labels.clone().into(), Vec::new());
        let labelled =
            call!(session, nodes.label_node, LabelNodeRequest { node: id.clone(), set, remove })?;
        machine.note_change(labelled.changed);
        for role in &self.flags.role {
            let changes = nodes::add_role(session, role, vec![id.clone()]).await?;
            machine.note_change(changes.iter().any(|change| change.changed));
        }
        if node.state == NodeState::New.as_str() {
            call!(session, nodes.approve_nodes, ApproveNodesRequest { nodes: vec![id] })?;
            machine.note_change(true);
        }
        Ok(host)
    }

    /// Waits until the cluster, too, has the node up and healthy.
    async fn finish(
        &self,
        machine: &Machine<'_>,
        host: &Host,
        session: &Session,
    ) -> Result<Enrolled, Failure> {
        let mut wait = Wait::new(self.globals.timeout);
        loop {
            let node = nodes::get_one(session, host.public_key.node_id().to_string()).await?;
            if node.health == Health::Healthy.as_str() {
                machine.say(format_args!("{} is up, as node {}", node.name, node.id));
                return Ok(Enrolled { node, changed: machine.changed.get() });
            }
            wait.pause_or_time_out(&node.reason).await?;
        }
    }
}
