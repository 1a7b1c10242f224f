//! `./dev chaos`: a cluster at work under random faults. `docs/performance.md` says what is done and checked.

mod caller;
mod checker;
mod clock;
mod database;
mod disk;
mod faults;
mod flip;
mod harm;
mod history;
mod minority;
mod probe;
mod processes;
mod programs;
mod report;
mod rollout;
mod settle;
mod snapshots;
mod update;
mod uplink;
mod users;
mod work;
mod world;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::ValueEnum;
use hearth_terminal::{note, warn};

use crate::clock::Clock;
use crate::disk::Disk;
use crate::faults::Kind;
use crate::work::Work;
use crate::world::{Equipment, World};

/// Runs five members and three workers through random faults, in network namespaces of their own, and
/// checks the history. It exits 1 if a promise is broken
#[derive(clap::Parser)]
#[command(name = "./dev chaos")]
struct Campaign {
    /// Chooses the faults and their lengths [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// How many faults to cause
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    faults: u32,

    /// The kinds of fault to cause, and of work for them to hit; work alone lasts one round [default: all]
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    kinds: Vec<Kind>,

    /// After the first round, break a promise on purpose. The checker must catch that
    #[arg(long, value_name = "FAULT", num_args = 0..=1, default_missing_value = "lost-writes")]
    plant: Option<Plant>,

    /// Where to make a directory for the history and the logs [default: beside this program]
    #[arg(long)]
    dir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Plant {
    /// Every disk loses what it has confirmed: changes, revocations and audit entries. This is the default
    LostWrites,
    /// The audit log drops all but its last entries
    ShortAuditLog,
}

fn main() -> ExitCode {
    match hearth_terminal::parse::<Campaign>().run() {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}

impl Campaign {
    /// Returns whether every promise was kept.
    fn run(&self) -> anyhow::Result<bool> {
        let (kinds, equipment) = self.isolate()?;
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
        let beside = std::env::current_exe()?.with_file_name("");
        let parent = std::path::absolute(self.dir.as_ref().unwrap_or(&beside))?;
        std::fs::create_dir_all(&parent)?;
        let dir =
            tempfile::Builder::new().prefix(&format!("chaos-{seed}-")).tempdir_in(parent)?.keep();
        note(format_args!("Seed {seed}; the history and the logs are in {}", dir.display()));

        let world = World::build(&dir, equipment)?;
        let (work, is_over) = (Work::new(&world)?, AtomicBool::new(false));
        if self.plant == Some(Plant::LostWrites) {
            world.while_off("cp -a state state.old")?;
        }
        let outcome = std::thread::scope(|scope| {
            work.start(scope, &is_over);
            let outcome = self.cause_faults(&world, &work, &kinds, seed);
            is_over.store(true, Ordering::Relaxed);
            outcome
        });
        // What was found before the campaign itself failed is still worth having.
        let is_kept = report::print_all(&world, &dir, outcome.is_ok());
        if equipment.rollouts {
            world.switch_off();
        }
        outcome.map(|()| is_kept)
    }

    /// Moves into namespaces of its own, and returns the kinds of fault that can be caused there.
    fn isolate(&self) -> anyhow::Result<(Vec<Kind>, Equipment)> {
        let mut kinds =
            if self.kinds.is_empty() { Kind::value_variants() } else { &self.kinds }.to_vec();
        let needs_root = kinds.contains(&Kind::Power) || kinds.contains(&Kind::Rollout);
        let loop_devices = needs_root.then(Disk::try_loop_device);
        match loop_devices {
            Some(Ok(())) => hearth_launcher::isolate_as_root(&[])?,
            _ => hearth_launcher::isolate(&[])?,
        }
        // In the campaign's user namespace, a service could not change to its user.
        if let Some(Err(error)) = &loop_devices
            && kinds.contains(&Kind::Rollout)
        {
            let lack = format!("rollouts need root, loop devices and e2fsprogs ({error})");
            ensure!(self.kinds.is_empty(), lack);
            warn(format_args!("{lack}; this run has none"));
            kinds.retain(|kind| *kind != Kind::Rollout);
        }
        if let Some(Err(error)) = &loop_devices {
            warn(format_args!(
                "true power cuts need root, loop devices and e2fsprogs ({error}); in this run a power cut \
                 only kills processes, and disks keep what was not synced"
            ));
        }
        if kinds.contains(&Kind::Clock)
            && let Err(error) = Clock::find_library()
        {
            ensure!(self.kinds.is_empty(), error);
            warn(format_args!("{error}; this run has none"));
            kinds.retain(|kind| *kind != Kind::Clock);
        }
        let equipment = Equipment {
            loop_devices: matches!(loop_devices, Some(Ok(()))),
            clocks: kinds.contains(&Kind::Clock),
            snapshots: kinds.contains(&Kind::PutBack),
            updates: kinds.contains(&Kind::Update),
            rollouts: kinds.contains(&Kind::Rollout),
        };
        Ok((kinds, equipment))
    }

    fn cause_faults(
        &self,
        world: &World,
        work: &Work,
        kinds: &[Kind],
        seed: u64,
    ) -> anyhow::Result<()> {
        let (mut random, mut caused, goal) =
            (fastrand::Rng::with_seed(seed), 0, self.faults as usize);
        while caused < goal {
            caused += faults::round(world, kinds, &mut random, goal - caused)?;
            let healed = Instant::now();
            settle::converge(world, work);
            let time = healed.elapsed();
            if let Some(plant) = self.plant {
                return plant.cause(world, work);
            }
            if is_broken(world) {
                break;
            }
            note(format_args!(
                "{caused} faults; all is well {:.1} s after the last",
                time.as_secs_f64()
            ));
            if kinds.iter().all(|kind| kind.is_work()) {
                break;
            }
        }
        Ok(())
    }
}

impl Plant {
    fn cause(self, world: &World, work: &Work) -> anyhow::Result<()> {
        match self {
            Self::LostWrites => world.while_off("rm -rf state/*; cp -a state.old/. state")?,
            Self::ShortAuditLog => {
                world.owner.text("cluster configure --set audit_count=10 --timeout 3m")?;
            }
        }
        // The audit log is trimmed in the background.
        let start = Instant::now();
        settle::converge(world, work);
        while !is_broken(world) && start.elapsed() < settle::PATIENCE {
            settle::converge(world, work);
        }
        Ok(())
    }
}

fn is_broken(world: &World) -> bool {
    !checker::check(&world.history.entries()).is_empty()
}

fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}
