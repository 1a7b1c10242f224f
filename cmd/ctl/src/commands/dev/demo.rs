//! Where the demo cluster is kept, and what `ctl dev` remembers about the cluster between runs.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use hearth_launcher::{MAX_MACHINES, Machine, Network};
use hearth_model::Reason;
use hearth_terminal::Failure;
use serde::{Deserialize, Serialize};

use crate::client::context::{Context, Contexts, base_dir, path_variable, read_json, write_json};

/// In the context: where its machines are. It also marks the context as the demo's own.
const POINTER: &str = "dev.json";
/// In the machines' directory.
const PLAN: &str = "machines.json";

#[derive(Serialize, Deserialize)]
struct Pointer {
    dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    network: Ipv4Addr,
    pub machines: u8,
    /// How many of them have been up. The others still need a node file.
    pub enrolled: u8,
    /// Whether the first three have been made members. After that, it is up to their owner.
    #[serde(default)]
    pub has_members: bool,
    /// Whether they are virtual machines.
    #[serde(default)]
    pub vm: bool,
}

impl Plan {
    fn new(network: Ipv4Addr, machines: u8) -> Self {
        Self { network, machines, enrolled: 0, has_members: false, vm: false }
    }
}

/// The context `dev`, and the directory of its machines.
pub struct Demo {
    pub contexts: Contexts,
    pub context: Context,
    pub dir: PathBuf,
    /// Whether the context is the one that was made for this directory.
    is_paired: bool,
}

impl Demo {
    pub fn find(dir: Option<&Path>) -> Result<Self, Failure> {
        let contexts = Contexts::find()?;
        let context = contexts.get("dev".parse()?);
        let known = read_json::<Pointer>(&context.path(POINTER))?.map(|pointer| pointer.dir);
        let dir = match dir.map(Path::to_owned).or(known.clone()) {
            Some(dir) => {
                std::path::absolute(&dir).map_err(hearth_files::Error::at("find", &dir))?
            }
            // Whoever keeps their contexts apart wants their demo clusters apart too.
            None => match base_dir("XDG_STATE_HOME", ".local/state") {
                Some(state) if path_variable("HEARTH_CONFIG_DIR").is_none() => {
                    state.join("hearth/dev")
                }
                _ => context.path("machines"),
            },
        };
        let real = |dir: &Path| dir.canonicalize().unwrap_or(dir.into());
        let is_paired = known.is_some_and(|known| real(&known) == real(&dir));
        Ok(Self { contexts, context, dir, is_paired })
    }

    /// Keeps a second `ctl dev` out while the handle lives.
    pub fn lock(&self) -> Result<File, Failure> {
        hearth_files::try_lock(&self.dir)?.ok_or_else(|| {
            conflict(format!("another `ctl dev` is running in {}", self.dir.display()))
        })
    }

    pub fn plan(&self) -> Result<Option<Plan>, Failure> {
        read_json(&self.dir.join(PLAN))
    }

    /// Takes the context and the directory for the demo, unless either is in other use.
    pub fn claim(&mut self) -> Result<(Plan, File), Failure> {
        let (dir, pointer) = (self.dir.display(), self.context.path(POINTER));
        let has_plan = self.plan()?.is_some();
        if self.is_paired && !has_plan && self.context.cas()?.is_some() {
            return Err(conflict(format!(
                "the demo cluster in {dir} has gone; restore the directory, or remove the context with `ctl dev down --purge`"
            )));
        }
        if !self.is_paired {
            if let Some(Pointer { dir }) = read_json(&pointer)? {
                return Err(conflict(format!(
                    "there is already a demo cluster, in {}; remove it first with `ctl dev down --purge`",
                    dir.display()
                )));
            }
            if self.context.exists() {
                return Err(conflict(format!(
                    "{} is not the demo's own context, and its keys are never replaced; rename the folder",
                    self.context.dir.display()
                )));
            }
            if has_plan {
                return Err(conflict(format!(
                    "{dir} has a demo cluster whose keys are not in context dev; choose another --dir, \
                     or remove it with `ctl dev down --purge --dir DIR`"
                )));
            }
        }
        let everyone = Plan::new(Ipv4Addr::LOCALHOST, MAX_MACHINES);
        if !has_plan
            && let Some(taken) = self.machines(&everyone).iter().find(|one| one.dir().exists())
        {
            return Err(conflict(format!(
                "{} is in the way; choose another --dir",
                taken.dir().display()
            )));
        }
        hearth_files::create_dir(&self.dir)?;
        let lock = self.lock()?;
        if !self.is_paired {
            hearth_files::create_dir(&self.context.dir)?;
            write_json(&pointer, &Pointer { dir: self.dir.clone() })?;
            self.is_paired = true;
        }
        let plan = match self.plan()? {
            Some(plan) => plan,
            None => Plan::new(Network::claim().map_err(failed)?.base(), 0),
        };
        Ok((plan, lock))
    }

    pub fn save(&self, plan: &Plan) -> Result<(), Failure> {
        write_json(&self.dir.join(PLAN), plan)
    }

    pub fn machines(&self, plan: &Plan) -> Vec<Machine> {
        let machines =
            (1..=plan.machines).map(|number| Machine::new(&self.dir, plan.network, number));
        machines.map(|machine| if plan.vm { machine.into_virtual() } else { machine }).collect()
    }

    /// Removes what the demo made, and nothing else. Returns whether there was anything.
    pub fn purge(&self) -> Result<bool, Failure> {
        for machine in self.plan()?.map(|plan| self.machines(&plan)).unwrap_or_default() {
            hearth_files::remove(machine.dir())?;
        }
        let had_plan = hearth_files::remove(&self.dir.join(PLAN))?;
        // Directories stay if someone has put files of their own in them.
        if had_plan {
            let _ = std::fs::remove_dir(&self.dir);
        }
        if self.is_paired {
            if self.contexts.current()? == self.context.name {
                self.contexts.make_current(&Default::default())?;
            }
            self.context.remove()?;
            hearth_files::remove(&self.context.path(POINTER))?;
            let _ = std::fs::remove_dir(&self.context.dir);
        }
        Ok(had_plan || self.is_paired)
    }
}

fn conflict(message: String) -> Failure {
    Failure::new(Reason::Conflict, message)
}

/// An error of the launcher, with its causes.
pub fn failed(error: anyhow::Error) -> Failure {
    Failure::failed(format_args!("{error:#}"))
}
