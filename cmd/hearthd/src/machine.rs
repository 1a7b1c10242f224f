//! The flags that say how a node runs on this machine, which `run` and `recover` share.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use hearth_model::{Address, DEFAULT_PORT, Invalid, NodeName, parse_duration, printable};
use hearth_node::{Console, Options, TpmSource};
use hearth_supervisor::{LogLayer, LogLine};
use jiff::Timestamp;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::stderr_log;

#[derive(clap::Args)]
pub struct Machine {
    /// The node's one port
    #[arg(long, env = "HEARTH_LISTEN", value_name = "ADDR", default_value = "[::]:7835")]
    #[arg(value_parser = |text: &str| listen_address(text, DEFAULT_PORT))]
    listen: SocketAddr,

    /// The address at which other machines reach this node [default: the listening address if it is a specific one, else
    /// the default route's source]
    #[arg(long, env = "HEARTH_ADVERTISE", value_name = "ADDR")]
    advertise: Option<String>,

    /// The node's name [default: the host name]
    #[arg(long, env = "HEARTH_NAME")]
    name: Option<NodeName>,

    /// auto (/dev/tpmrm0 if it exists), none, or a TCTI such as swtpm:host=127.0.0.1,port=2321
    #[arg(long, env = "HEARTH_TPM", value_name = "auto|none|TCTI", default_value = "auto")]
    tpm: TpmSource,

    /// The firmware's event log, by which a locked node says what has changed [default: the one in securityfs]
    #[arg(long, env = "HEARTH_TPM_EVENT_LOG", value_name = "FILE")]
    tpm_event_log: Option<PathBuf>,

    /// A block device for data/, as an encrypted volume; a new node formats it if it is blank
    #[arg(long, env = "HEARTH_DATA_DEVICE", value_name = "PATH")]
    data_device: Option<PathBuf>,

    /// A curator's address, added to the addresses that the node knows
    #[arg(long, env = "HEARTH_ENDPOINT", value_name = "ADDR", value_delimiter = ',')]
    endpoint: Vec<Address>,

    /// The etcd program, for a consensus member [default: etcd on PATH]
    #[arg(long, env = "HEARTH_ETCD", value_name = "PROGRAM")]
    etcd: Option<PathBuf>,

    /// The size limit of etcd's database, in MiB; give every member the same limit
    #[arg(long, env = "HEARTH_ETCD_QUOTA", value_name = "MIB", default_value_t = 2048)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    etcd_quota: u32,

    /// How far outside its dates a curator's certificate is still accepted
    #[arg(long, env = "HEARTH_CLOCK_LEEWAY", value_name = "DURATION", default_value = "10m")]
    #[arg(value_parser = parse_duration)]
    clock_leeway: Duration,

    /// error, warn, info, debug or trace; `ctl node logs` always has the info lines
    #[arg(long, env = "HEARTH_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: Level,
}

impl Machine {
    pub fn start_logging(&self) {
        self.log_to(|line| {
            if line.path.starts_with("root.roles.services.") || line.is_quiet {
                stderr_log::push_output(&format_line(line));
            } else {
                stderr_log::push(&format_line(line));
            }
        });
    }

    pub fn log_to_console(&self, console: Console) {
        self.log_to(move |line| console.log(&format_line(line)));
    }

    fn log_to(&self, write: impl Fn(&LogLine) + Send + Sync + 'static) {
        let least = self.log_level;
        let layer = LogLayer::with_echo(move |line| {
            if least >= if line.is_quiet { Level::DEBUG } else { line.level } {
                write(line);
            }
        });
        // Other crates' lines are left out: nothing checks that they hold no secret.
        let ours = Targets::new().with_target("hearth", least.max(Level::INFO));
        tracing_subscriber::registry().with(ours).with(layer).init();
    }

    pub fn into_options(self, state_dir: PathBuf) -> Result<Options, Invalid> {
        let mut options = Options::new(state_dir);
        options.advertise = (self.advertise.as_deref())
            .map(|text| advertised_address(text, self.listen.port()))
            .transpose()
            .map_err(|cause| Invalid::new(format!("--advertise: {cause}")))?;
        options.etcd_quota = u64::from(self.etcd_quota) << 20;
        options.listen = self.listen;
        options.name = self.name;
        (options.tpm, options.tpm_event_log) = (self.tpm, self.tpm_event_log);
        options.data_device = self.data_device;
        options.endpoints = self.endpoint;
        options.etcd = self.etcd;
        options.clock_leeway = self.clock_leeway;
        Ok(options)
    }
}

pub fn listen_address(text: &str, usual_port: u16) -> Result<SocketAddr, Invalid> {
    if let Ok(address) = text.parse() {
        return Ok(address);
    }
    let address = Address::parse_with_port(text, usual_port)?;
    let found = (address.host(), address.port()).to_socket_addrs();
    let mut found: Vec<_> = found.map_err(|error| Invalid::new(error.to_string()))?.collect();
    found.sort_by_key(SocketAddr::is_ipv6);
    found.first().copied().ok_or_else(|| Invalid::new("the name has no address"))
}

/// With no port of its own, it has the one that the node listens on.
fn advertised_address(text: &str, listening_port: u16) -> Result<Address, Invalid> {
    let address = Address::parse_with_port(text, listening_port)?;
    address.check_dialable()?;
    Ok(address)
}

fn format_line(line: &LogLine) -> String {
    let time = Timestamp::try_from(line.time).unwrap_or_default();
    let path = if line.path.is_empty() { "hearthd" } else { &line.path };
    format!("{time:.3} {:5} {path}: {}", line.level, printable(&line.message))
}
