//! `./dev chaos`: a cluster at work under random faults. `docs/performance.md` says what is done and checked.

mod checker;
mod faults;
mod history;
mod probe;
mod settle;
mod work;
mod world;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hearth_terminal::{note, print};

use crate::history::Event;
use crate::work::Work;
use crate::world::World;

/// After so many faults all are healed, and the cluster must converge.
const ROUND: usize = 25;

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

    /// After the first round, have every disk lose what it has confirmed. The checker must catch that
    #[arg(long)]
    plant: bool,

    /// Where to make a directory for the history and the logs [default: beside this program]
    #[arg(long)]
    dir: Option<PathBuf>,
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
        hearth_launcher::isolate(&[])?;
        let seed = self.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
        let beside = std::env::current_exe()?.with_file_name("");
        let parent = std::path::absolute(self.dir.as_ref().unwrap_or(&beside))?;
        std::fs::create_dir_all(&parent)?;
        let dir =
            tempfile::Builder::new().prefix(&format!("chaos-{seed}-")).tempdir_in(parent)?.keep();
        note(format_args!("Seed {seed}; the history and the logs are in {}", dir.display()));

        let world = World::build(&dir)?;
        let (work, is_over) = (Work::new(&world)?, AtomicBool::new(false));
        std::thread::scope(|scope| {
            work.start(scope, &is_over);
            let outcome = self.cause_faults(&world, &work, seed);
            is_over.store(true, Ordering::Relaxed);
            outcome
        })?;
        Ok(report(&world, &dir))
    }

    fn cause_faults(&self, world: &World, work: &Work, seed: u64) -> anyhow::Result<()> {
        let (mut random, mut caused, goal) =
            (fastrand::Rng::with_seed(seed), 0, self.faults as usize);
        if self.plant {
            world.while_off("cp -a state state.old")?;
        }
        while caused < goal {
            caused += faults::round(world, &mut random, ROUND.min(goal - caused))?;
            let healed = Instant::now();
            settle::converge(world, work);
            if self.plant {
                world.while_off("rm -rf state/*; cp -a state.old/. state")?;
                settle::converge(world, work);
            }
            let time = healed.elapsed();
            if self.plant || !checker::check(&world.history.entries()).is_empty() {
                break;
            }
            note(format_args!(
                "{caused} faults; all is well {:.1} s after the last",
                time.as_secs_f64()
            ));
        }
        Ok(())
    }
}

/// Prints what was done and what is broken, and returns whether nothing is.
fn report(world: &World, dir: &Path) -> bool {
    let (entries, mut counts) = (world.history.entries(), BTreeMap::<String, usize>::new());
    for entry in &entries {
        let names = match &entry.event {
            Event::Fault { kind, .. } => vec!["faults".into(), format!("faults: {kind}")],
            Event::Acknowledged { .. } | Event::Removed { .. } => {
                vec!["changes acknowledged".into()]
            }
            Event::Survey { .. } => vec!["reads of the whole cluster".into()],
            Event::Token { .. } => vec!["tokens raced for".into()],
            Event::Join { .. } => vec!["joins answered".into()],
            _ => Vec::new(),
        };
        names.into_iter().for_each(|name| *counts.entry(name).or_default() += 1);
    }
    counts.iter().for_each(|(name, count)| print(format_args!("{count:>7} {name}")));
    let broken = checker::check(&entries);
    for (promise, cases) in &broken {
        print(format_args!(
            "BROKEN: {promise}; {} in all, of which the first: {}",
            cases.len(),
            cases[0]
        ));
    }
    match broken.is_empty() {
        true => print("Every promise is kept."),
        false => print(format_args!("See {}", dir.join(history::FILE).display())),
    }
    broken.is_empty()
}

fn pause(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}
