//! Runs thousands of simulated machines in one process, for measuring a cluster.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hearth_files::Error;
use hearth_model::NodeName;
use hearth_supervisor::{Context, Supervisor, runnable};
use zeroize::Zeroizing;

use crate::config::Options;
use crate::daemon::{Core, Node};
use crate::enrolment;
use crate::net::Port;
use crate::state::{Disk, Files, locked};
use crate::status::StatusBoard;
use crate::tpm::TpmSource;
use crate::workers::Launcher;

/// A machine whose disk is memory, and that has no TPM and listens nowhere. It runs a real node's
/// enrolment and roles, so it can be a worker; it can be no member. It reports its services as running, and starts no program.
#[derive(Clone)]
pub struct SimulatedMachine {
    disk: Disk,
    options: Options,
}

impl SimulatedMachine {
    /// A blank one with a node file. Curators call `address` while it is absent.
    pub async fn new(name: NodeName, address: SocketAddr, node_file: &[u8]) -> Result<Self, Error> {
        // Nothing can be made at this path, so work that goes round the memory fails.
        let disk = Disk::private("/sys/hearth-simulated".into(), Arc::new(Memory::default()));
        disk.layout().files.replace(&disk.layout().node_file(), node_file)?;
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
    Ok(context.spawn("roles", core.workers(None, Launcher::SIMULATED))?)
}

/// It binds nothing: a process has too few files for a port each.
async fn listen((port, address): (Port, SocketAddr), context: Context) -> anyhow::Result<()> {
    let _bound = port.bound.publish(address);
    context.healthy();
    std::future::pending().await
}

#[derive(Default)]
struct Memory(Mutex<BTreeMap<PathBuf, Zeroizing<Vec<u8>>>>);

impl Files for Memory {
    fn read(&self, path: &Path) -> Result<Option<Zeroizing<Vec<u8>>>, Error> {
        Ok(locked(&self.0).get(path).cloned())
    }

    fn replace(&self, path: &Path, contents: &[u8]) -> Result<(), Error> {
        locked(&self.0).insert(path.into(), contents.to_vec().into());
        Ok(())
    }

    fn remove(&self, path: &Path) -> Result<bool, Error> {
        Ok(locked(&self.0).remove(path).is_some())
    }

    /// It leaves directories out.
    fn list(&self, dir: &Path) -> Result<Vec<PathBuf>, Error> {
        Ok(locked(&self.0).keys().filter(|file| file.parent() == Some(dir)).cloned().collect())
    }

    fn create_dir(&self, _: &Path) -> Result<(), Error> {
        Ok(())
    }

    fn spawn(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }
}
