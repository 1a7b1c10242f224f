//! `./dev bench`. `docs/performance.md` has the method of each row, and the latest figures.

mod artifacts;
mod cluster;
mod documents;
mod failover;
mod fleet;
mod floors;
mod hosts;
mod links;
mod machines;
mod output;
mod peer;
mod pods;
mod report;
mod scale;
mod services;
mod start;
mod updates;
mod uplink;
mod usage;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use clap::Parser;
use futures_util::{StreamExt, TryStreamExt};
use hearth_terminal::note;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;

use crate::report::Report;

/// As in `hearthd`, for the simulated nodes and the floors alike.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Turns them on for this process, which has the memory of a whole fleet.
const HUGE_PAGES: &str = "MIMALLOC_ALLOW_THP";
/// For any one wait. It only keeps a broken run from hanging.
const PATIENCE: Duration = Duration::from_mins(10);
/// How many clients drive a floor or the peer. Each is tried, and the better rate counts.
const CLIENTS: [usize; 2] = [64, 512];

/// Measures Hearth beside bare etcd, bare TLS and Kubernetes, in a network namespace of its own
#[derive(Parser)]
#[command(name = "./dev bench")]
struct Bench {
    /// Print one object, with a number for each row's name
    #[arg(long)]
    json: bool,

    /// Measure only these
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,

    /// The size of the fleet; a fifth of it registers at once
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u16).range(10..=12_000))]
    nodes: u16,

    /// How often to repeat each long measurement; the short ones are repeated five times as often
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    repeats: u8,

    /// How long to watch what is idle
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = hearth_model::parse_duration)]
    idle: Duration,

    /// The workers' heartbeat in the part `scale`. With the usual 4s, the pings of 50,000 would take most of two cores
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    scale_heartbeat: String,

    /// How many tenths of the workers get the service in the part `scale`. It adds a fifth to a simulated worker's memory
    #[arg(long, value_name = "TENTHS", default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..=10))]
    scale_rollout: u8,

    /// The sizes of the artifacts; the rate is that of the first. Each needs four times its size on disk
    #[arg(long, value_name = "SIZES", value_delimiter = ',', default_value = "1024,10240", value_parser = clap::value_parser!(u32).range(1..=16_384))]
    artifact_mib: Vec<u32>,

    /// The kernel for images
    #[arg(long, value_name = "PATH", env = "HEARTH_KERNEL")]
    kernel: Option<PathBuf>,

    /// That kernel's modules
    #[arg(long, value_name = "DIR", env = "HEARTH_MODULES")]
    modules: Option<PathBuf>,

    /// The directory that has kubeadm, kube-apiserver and kube-controller-manager
    #[arg(long, value_name = "DIR", env = "HEARTH_KUBERNETES")]
    kubernetes: Option<PathBuf>,

    /// What `ctl kubernetes bundle` has made of the same release
    #[arg(long, value_name = "DIR", env = "HEARTH_BUNDLE")]
    bundle: Option<PathBuf>,

    /// Where etcd writes, which must be a real disk [default: beside this program]
    #[arg(long)]
    dir: Option<PathBuf>,

    /// Run simulated nodes with this node file, for the part `scale`
    #[arg(long, hide = true)]
    simulate: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Bootstrap, idle memory, and one worker's joins
    Start,
    /// Registration, the storm, growth, an idle fleet, and a rotation of the CA
    Fleet,
    /// Five times the fleet, on five members; it runs only when it is named
    Scale,
    /// The bytes of an idle worker
    Links,
    Failover,
    /// Writes, while services write output without end
    Output,
    /// Applying many Hosts
    Hosts,
    /// Applying many documents
    Documents,
    /// Pushing and fetching artifacts
    Artifacts,
    /// The bytes that an update of an image fetches
    Updates,
    /// A rollout, and the memory for each running service
    Services,
    /// Kubernetes
    Peer,
    /// Hearth's Kubernetes beside kubeadm's; it needs root or sudo
    Pods,
}

fn main() -> ExitCode {
    let bench = hearth_terminal::parse::<Bench>();
    match bench.run() {
        Ok(report) => {
            hearth_terminal::print(if bench.json { report.to_json() } else { report.to_table() });
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

impl Bench {
    fn run(&self) -> anyhow::Result<Report> {
        rustix::thread::disable_transparent_huge_pages(false)?;
        if let Some(node_file) = &self.simulate {
            tokio::runtime::Runtime::new()?.block_on(scale::simulate(node_file))?;
            return Ok(Report::default());
        }
        let has = |part| self.only.is_empty() && part != Part::Scale || self.only.contains(&part);
        let pods = has(Part::Pods).then(|| pods::measure(self)).transpose()?.unwrap_or_default();
        hearth_launcher::isolate(&[(HUGE_PAGES, "1"), (pods::SAMPLES, &pods)])?;
        // Every client has the one address here, so closed connections must not keep their ports.
        std::fs::write("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0")?;
        std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", "20000 65535")?;
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let peer = has(Part::Peer)
            .then(|| peer::Programs::find(self.kubernetes.as_deref()))
            .transpose()?;

        // This thread blocks while it runs programs; the simulated nodes are on the runtime's own.
        tokio::runtime::Runtime::new()?.block_on(async {
            let mut report = Report::default();
            for round in 1..=self.repeats {
                let announce =
                    |part| note(format_args!("Round {round} of {}: {part}", self.repeats));
                if has(Part::Start) {
                    announce("bootstrap and one worker");
                    start::measure(self, &mut report).await?;
                }
                if has(Part::Fleet) {
                    announce("the fleet");
                    fleet::measure(self, &mut report).await?;
                }
                if has(Part::Scale) {
                    announce("five members");
                    scale::measure(self, &mut report).await?;
                }
                if has(Part::Links) {
                    announce("an idle worker's bytes");
                    links::measure(self, &mut report).await?;
                }
                if has(Part::Failover) {
                    announce("failover");
                    failover::measure(self, &mut report).await?;
                }
                if has(Part::Output) {
                    announce("services' output");
                    output::measure(self, &mut report).await?;
                }
                if has(Part::Hosts) {
                    announce("Hosts");
                    hosts::measure(self, &mut report).await?;
                }
                if has(Part::Documents) {
                    announce("documents");
                    documents::measure(self, &mut report).await?;
                }
                if has(Part::Artifacts) {
                    announce("artifacts");
                    artifacts::measure(self, &mut report).await?;
                }
                if has(Part::Updates) {
                    announce("updates");
                    updates::measure(self, &mut report).await?;
                }
                if has(Part::Services) {
                    announce("services");
                    services::measure(self, &mut report).await?;
                }
                if let Some(programs) = &peer {
                    announce("Kubernetes");
                    peer::measure(self, programs, &mut report).await?;
                }
            }
            pods::add(&pods, &mut report)?;
            Ok(report)
        })
    }

    fn scratch(&self) -> anyhow::Result<TempDir> {
        let beside = std::env::current_exe()?.with_file_name("");
        let parent = std::path::absolute(self.dir.as_ref().unwrap_or(&beside))?;
        let made = tempfile::Builder::new().prefix("bench-").tempdir_in(&parent);
        made.with_context(|| format!("cannot make a directory in {}", parent.display()))
    }

    /// How many register at once.
    fn batch(&self) -> usize {
        usize::from(self.nodes) / 5
    }

    /// Lets what a start has set going come to rest.
    async fn settle(&self) {
        tokio::time::sleep((self.idle / 4).min(Duration::from_secs(5))).await;
    }
}

/// How often each short measurement is made in a round.
const SHORT_REPEATS: usize = 5;

/// Tries until it works.
async fn until<T>(
    what: &str,
    mut attempt: impl AsyncFnMut() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(_) if start.elapsed() < PATIENCE => {}
            outcome => return outcome.with_context(|| format!("gave up waiting for {what}")),
        }
        tokio::time::sleep((start.elapsed() / 200).max(Duration::from_millis(1))).await;
    }
}

/// Does a job `count` times for each of [`CLIENTS`], never twice with one number, and returns the most a second.
async fn rate<Job>(count: usize, job: impl Fn(usize) -> Job) -> anyhow::Result<f64>
where
    Job: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let mut best = 0.0;
    for (round, clients) in CLIENTS.into_iter().enumerate() {
        let (numbers, start) = (round * count..(round + 1) * count, Instant::now());
        let jobs = futures_util::stream::iter(numbers).map(|number| tokio::spawn(job(number)));
        let all = jobs.buffer_unordered(clients).map(|ended| ended?).try_collect::<()>();
        tokio::time::timeout(PATIENCE, all).await??;
        best = f64::max(best, count as f64 / start.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
