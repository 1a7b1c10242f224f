//! Machines by the thousand in one process, for measuring a cluster.

use std::net::SocketAddr;

use hearth_model::NodeName;
use hearth_supervisor::{Context, Supervisor, runnable};

use crate::config::Options;
use crate::daemon::{Core, Node};
use crate::enrolment;
use crate::net::Port;
use crate::state::Disk;
use crate::status::StatusBoard;
use crate::tpm::TpmSource;

/// A machine whose disk is memory, and that has no TPM and listens nowhere. It runs a real node's
/// enrolment and roles, so it can be a worker; it can be no member, and run no service.
#[derive(Clone)]
pub struct SimulatedMachine {
    disk: Disk,
    options: Options,
}

impl SimulatedMachine {
    /// A blank one with a node file. Curators call `address` while it is absent.
    pub async fn new(
        name: NodeName,
        address: SocketAddr,
        node_file: &[u8],
    ) -> Result<Self, hearth_files::Error> {
        let (disk, contents) = (Disk::simulated(), node_file.to_vec());
        disk.with(move |layout| hearth_files::replace(&layout.node_file(), &contents)).await?;
        let mut options = Options::new(disk.layout().root());
        (options.name, options.listen, options.tpm) = (Some(name), address, TpmSource::none());
        Ok(Self { disk, options })
    }

    /// The node of its next boot. The last must have stopped.
    pub fn boot(&self) -> Node {
        let (supervisor, Self { disk, options }) = (Supervisor::new(), self.clone());
        let status = StatusBoard::new(supervisor.tree());
        let core = Core::new(options, disk, status, supervisor.tree(), None);
        Node::with_root(supervisor, core, root)
    }
}

fn root(core: &Core, context: &Context) -> anyhow::Result<()> {
    let enrolment::Handles { port, options, .. } = &core.enrolment;
    context.spawn("listener", runnable(&(port.clone(), options.listen), listen))?;
    context.spawn("enrolment", runnable(&core.enrolment, enrolment::run))?;
    Ok(context.spawn("roles", core.workers(false))?)
}

/// It binds nothing: a process has too few files for a port each.
async fn listen((port, address): (Port, SocketAddr), context: Context) -> anyhow::Result<()> {
    let _bound = port.bound.publish(address);
    context.healthy();
    std::future::pending().await
}
