//! `hearthd`: the node daemon, and the commands that work on its state directory.

mod check;
mod init;
mod launch;
mod machine;
mod recover;
mod run;
mod status;
mod stderr_log;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use hearth_model::{NodeId, Reason};
use hearth_terminal::{Failure, Terminal, warn};
use serde_json::json;

/// With the C library's, a curator of many nodes spends a sixth of its time there.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Makes this machine a node of a Hearth cluster
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Where the node keeps its keys and data
    #[arg(long, global = true, env = "HEARTH_STATE_DIR", value_name = "DIR")]
    #[arg(default_value = "/var/lib/hearth")]
    state_dir: PathBuf,

    #[command(flatten)]
    terminal: Terminal,
}

#[derive(Subcommand)]
enum Command {
    /// Run the node until SIGTERM
    Run(Box<run::Run>),
    /// Validate a node file, and print it without its secret; or try this machine
    Check(Box<check::Check>),
    /// Ask the local daemon what it is doing, and why
    Status(status::Status),
    /// Print the public half of this machine's join key, for a Host; a blank machine first makes the key
    JoinKey {
        /// As for `run`
        #[arg(long, env = "HEARTH_TPM", value_name = "auto|none|TCTI", default_value = "auto")]
        tpm: hearth_node::TpmSource,
    },
    /// Recover a stopped node, or a lost cluster, with the recovery key
    Recover(Box<recover::Recover>),
    /// Wipe a stopped node's keys and data
    Reset {
        /// Also make this device blank, if it holds the node's volume
        #[arg(long, env = "HEARTH_DATA_DEVICE", value_name = "PATH")]
        data_device: Option<PathBuf>,

        /// The node that owns the volume, if the state directory does not name the node
        #[arg(long, value_name = "NODE_ID", requires = "data_device")]
        volume_of: Option<NodeId>,
    },
    #[command(flatten)]
    Manual(hearth_terminal::Manual),
    /// Run the node as the operating system; an image's init starts this
    #[command(hide = true)]
    Machine(Box<run::Run>),
}

fn main() {
    hearth_node::enable_services();
    silence_tpm_library();
    if init::is_init() {
        init::run();
    }
    let Arguments { command, state_dir, terminal } = hearth_terminal::parse();
    exit_at_once(
        terminal.finish(match command {
            Command::Run(run) => run.execute(state_dir),
            Command::Check(check) => check.execute(&terminal, state_dir),
            Command::Status(status) => status.execute(&terminal, &state_dir),
            Command::Recover(recover) => recover.execute(&terminal, state_dir),
            Command::JoinKey { tpm } => join_key(&terminal, &state_dir, &tpm),
            Command::Reset { data_device, volume_of } => {
                reset(&terminal, &state_dir, data_device.as_deref(), volume_of)
            }
            Command::Manual(manual) => manual.execute::<Arguments>(&terminal),
            Command::Machine(run) => run
                .execute_as_machine(state_dir)
                .map(|power| exit_at_once(init::exit_code(power).into())),
        }),
    )
}

/// Skips the C libraries' exit handlers. A thread may still be inside libtss2, and crashes if OpenSSL is
/// torn down under it.
#[allow(unsafe_code)]
fn exit_at_once(code: ExitCode) -> ! {
    let _ = std::io::Write::flush(&mut std::io::stdout());
    let number = (0..=u8::MAX).find(|number| ExitCode::from(*number) == code).unwrap_or(1);
    // SAFETY: `_exit` has no preconditions, and does not return.
    unsafe { libc::_exit(number.into()) }
}

/// libtss2 writes to standard error by itself, and at its higher levels it writes keys.
#[allow(unsafe_code)]
fn silence_tpm_library() {
    // SAFETY: `main` has started no other thread, so none reads the environment.
    unsafe { std::env::set_var("TSS2_LOG", "all+none") };
}

fn join_key(
    terminal: &Terminal,
    state_dir: &Path,
    tpm: &hearth_node::TpmSource,
) -> Result<(), Failure> {
    let machine = block_on(hearth_node::introduce(state_dir, tpm))?;
    let machine = machine.map_err(|error| Failure::failed(format_args!("{error:#}")))?;
    let json = json!({
        "changed": machine.is_new,
        "join_key": machine.join_key.to_string(),
        "node_id": machine.join_key.node_id(),
        "state": match (machine.is_bound, machine.is_enrolled) {
            (false, _) => "blank",
            (true, false) => "enrolling",
            (true, true) => "enrolled",
        },
        "ca_pins": machine.ca_pins,
    });
    terminal.result(json, machine.join_key);
    Ok(())
}

fn reset(
    terminal: &Terminal,
    state_dir: &Path,
    device: Option<&Path>,
    owner: Option<NodeId>,
) -> Result<(), Failure> {
    let on = device.map(|device| format!(" and on {}", device.display())).unwrap_or_default();
    let dir = format!("{}{on}", state_dir.display());
    terminal.confirm(format_args!(
        "This wipes the node in {dir}: its identity, its keys, its services' data and, on a consensus member, its \
         copy of the cluster's records."
    ))?;
    let wiped = match device {
        Some(device) => block_on(hearth_node::wipe_with_device(state_dir, device, owner))?,
        None => hearth_node::wipe(state_dir),
    };
    let hearth_node::Wiped { changed, mounts_left, .. } = wiped.map_err(failure)?;
    let left: Vec<_> = mounts_left.iter().map(|path| path.display().to_string()).collect();
    let text = if changed { "Wiped the node in" } else { "There is no node to wipe in" };
    terminal.result(json!({"changed": changed, "left": left}), format_args!("{text} {dir}."));
    for path in left {
        let path = hearth_model::printable(&path);
        warn(format_args!("{path} is a mount that is not Hearth's, and is left as it is"));
    }
    Ok(())
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    Ok(runtime.map_err(Failure::failed)?.block_on(work))
}

fn failure(error: hearth_node::Error) -> Failure {
    match error {
        hearth_node::Error::FirstBoot(cause) => cause.into(),
        hearth_node::Error::InUse(_) => Failure::new(Reason::Conflict, error.to_string()),
        hearth_node::Error::Volume(_) => Failure::failed(error),
        _ => {
            Failure::failed(format_args!("{error}; fix that error, or choose another --state-dir"))
        }
    }
}
