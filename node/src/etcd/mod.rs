//! The etcd process.
//!
//! It listens only on Unix sockets in a private directory, and its URLs name members, not addresses.

pub(crate) mod offline;
pub(crate) mod superseded;
pub(crate) mod version;
mod wal;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::anyhow;
pub(crate) use hearth_curator::check_etcd_version as check_version;
use hearth_curator::peer_url;
use hearth_model::NodeId;
use hearth_supervisor::Process;
use tracing::Level;

use crate::config::Options;
use crate::state::{Layout, SocketPath};

pub(crate) const CLIENT_SOCKET: &str = "client:0";

/// A sole member spends most of its start waiting out one election timeout, and has no peer to lose.
const SOLE_TIMING: [&str; 2] = ["--heartbeat-interval=10", "--election-timeout=100"];

const PEER_TIMING: [&str; 2] = ["--heartbeat-interval=100", "--election-timeout=1000"];

/// How the etcd of a removed member ends.
pub(crate) const CLEAN_EXIT: &str = "(exit status: 0)";

const INSTALL: &str = "install it (in Debian, etcd-server), or name it in HEARTH_ETCD";

/// What a member that has no other member to copy from says of its data.
pub(crate) fn lost_store(layout: &Layout, fault: &str) -> String {
    format!(
        "etcd's data in {} {fault}. A new cluster is never made in its place; replace the data with a good copy, or \
         restore a backup with `hearthd recover --from`",
        layout.etcd().display()
    )
}

/// Being killed, ending in good order as a removed member does, a disk that is full or read-only, and the
/// wrong version say nothing of etcd's data.
pub(crate) fn may_be_damage(failure: &str) -> bool {
    let failure = failure.to_lowercase();
    let other_causes = [
        "(signal:",
        CLEAN_EXIT,
        "no space left on device",
        "disk quota exceeded",
        "read-only file system",
        "permission denied",
        version::TOO_OLD,
    ];
    !other_causes.iter().any(|cause| failure.contains(cause))
}

pub(crate) fn socket_dir(layout: &Layout) -> PathBuf {
    layout.run().join("etcd")
}

pub(crate) fn find(named: Option<&Path>) -> anyhow::Result<PathBuf> {
    let name = named.unwrap_or(Path::new("etcd"));
    hearth_files::find_program(name).ok_or_else(|| {
        let absence = match name.components().count() {
            1 => format!("there is no {} on PATH", name.display()),
            _ => format!("there is no etcd at {}", name.display()),
        };
        anyhow!("{absence}, and a consensus member needs etcd; {INSTALL}")
    })
}

/// One way to run etcd.
#[derive(Clone)]
pub(crate) struct Launch {
    pub program: PathBuf,
    pub data: PathBuf,
    /// The private directory for its sockets.
    pub sockets: PathBuf,
    pub node_id: NodeId,
    pub quota: u64,
    /// Whether it may have peers, and so needs timing that is safe for real disks and networks.
    pub has_peers: bool,
    pub start: Start,
}

#[derive(Clone)]
pub(crate) enum Start {
    /// Makes a new etcd cluster. The name keeps it apart from every other.
    New(String),
    /// Joins these members, itself among them, which have made room for it.
    Join(Vec<NodeId>),
    /// Goes on from its data. Without any, it fails.
    Resume,
    /// Goes on from its data, and forgets all other members.
    Alone,
}

impl Launch {
    /// For Hearth's own store. Another etcd needs only other `data` and `sockets`.
    pub fn new(
        options: &Options,
        layout: &Layout,
        node_id: NodeId,
        start: Start,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            program: find(options.etcd.as_deref())?,
            data: layout.etcd(),
            sockets: socket_dir(layout),
            node_id,
            quota: options.etcd_quota,
            has_peers: false,
            start,
        })
    }

    /// Clears the way for the process, and returns the way to its client socket.
    pub fn prepare(&self) -> Result<SocketPath, hearth_files::Error> {
        let dir = &self.sockets;
        hearth_files::create_dir(dir)?;
        // A killed etcd leaves its sockets, and the next will not listen where one is.
        for socket in [CLIENT_SOCKET, &peer_socket(self.node_id)] {
            hearth_files::remove(&dir.join(socket))?;
        }
        SocketPath::new(dir, CLIENT_SOCKET).map_err(hearth_files::Error::at("open", dir))
    }

    pub fn process(&self) -> Process {
        let (id, peer) = (self.node_id, peer_url(self.node_id));
        let mut command = Command::new(&self.program);
        // An inherited HTTPS_PROXY breaks Unix URLs, and an ETCD_ variable clashes with its flag. The
        // URLs are relative to the working directory, since 3.4 takes no absolute path there.
        command.env_clear().current_dir(&self.sockets);
        if cfg!(target_arch = "aarch64") {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        let members =
            if let Start::Join(members) = &self.start { members.as_slice() } else { &[id] };
        let members: Vec<_> = members.iter().map(|id| format!("{id}={}", peer_url(*id))).collect();
        match &self.start {
            Start::New(name) => command.arg(format!("--initial-cluster-token={name}")),
            Start::Join(_) | Start::Resume => command.arg("--initial-cluster-state=existing"),
            Start::Alone => command.arg("--force-new-cluster"),
        };
        command.args(if self.has_peers { PEER_TIMING } else { SOLE_TIMING });
        command.arg("--data-dir").arg(&self.data).args([
            &format!("--name={id}"),
            &format!("--listen-client-urls=unix://{CLIENT_SOCKET}"),
            &format!("--advertise-client-urls=unix://{CLIENT_SOCKET}"),
            &format!("--listen-peer-urls={peer}"),
            &format!("--initial-advertise-peer-urls={peer}"),
            &format!("--initial-cluster={}", members.join(",")),
            &format!("--quota-backend-bytes={}", self.quota),
            "--auto-compaction-retention=1h",
            // etcd keeps so many entries in memory, and one can have sixty nodes' reports. Before 3.6 it is 100,000.
            "--snapshot-count=10000",
            "--enable-grpc-gateway=false",
            "--pre-vote",
            // The curator's plan guards the quorum. etcd's own check takes a peer for down from its last
            // failed message until its next new connection, which on a sound network never comes.
            "--strict-reconfig-check=false",
            "--logger=zap",
            "--log-level=info",
        ]);
        // Its warnings are routine for the way that it runs here.
        Process::new(command).parse_lines(parse_line).quiet()
    }
}

/// The name of the socket that is a member's peer URL.
pub(crate) fn peer_socket(id: NodeId) -> String {
    format!("{id}:0")
}

fn parse_line(line: &str) -> (Level, String) {
    let Ok(serde_json::Value::Object(fields)) = serde_json::from_str(line) else {
        let is_crash = line.starts_with("panic")
            || line.starts_with("fatal")
            || line.starts_with("flag provided");
        return (if is_crash { Level::ERROR } else { Level::DEBUG }, line.into());
    };
    let field = |name| fields.get(name).and_then(|value| value.as_str());
    let message = field("msg").unwrap_or_default();
    let level = match field("level") {
        Some("debug") => Level::DEBUG,
        Some("info") => Level::INFO,
        Some("warn") => Level::WARN,
        _ => Level::ERROR,
    };
    if let Some((own, cluster)) =
        field("current-server-version").zip(field("determined-cluster-version"))
    {
        return (level, version::too_old(own, cluster));
    }
    (level, field("error").map_or(message.into(), |error| format!("{message}: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_versions_that_keep_confirmed_writes_pass() {
        for good in ["3.4.21", "3.4.23", "3.5.5", "3.5.16", "3.6.0-rc.1"] {
            assert!(check_version(good).is_ok(), "{good}");
        }
        for bad in ["3.3.27", "3.4.20", "3.5.0", "3.5.4", "unknown"] {
            assert!(check_version(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn only_a_failure_with_no_other_cause_puts_the_data_under_suspicion() {
        for innocent in [
            "etcd ended (signal: 9 (SIGKILL))",
            "etcd ended (exit status: 0): the member has been permanently removed from the cluster",
            "etcd ended (exit status: 1): failed to save Raft hard state and entries: no space left on device",
            "cannot create run/etcd: No space left on device (os error 28)",
        ] {
            assert!(!may_be_damage(innocent), "{innocent}");
        }
        assert!(may_be_damage(
            "etcd ended (exit status: 1): failed to read WAL: walpb: crc mismatch"
        ));
        assert!(may_be_damage("etcd has stopped answering, and is started again"));
    }

    #[test]
    fn a_fatal_line_keeps_its_cause() {
        let line =
            r#"{"level":"fatal","msg":"failed to create WAL","error":"no space left on device"}"#;
        assert_eq!(
            parse_line(line),
            (Level::ERROR, "failed to create WAL: no space left on device".into())
        );
    }

    #[test]
    fn fuzz_what_etcd_prints() {
        let samples = [
            r#"{"level":"warn","msg":"slow","error":"no space"}"#,
            r#"{"current-server-version":"3.4.23","determined-cluster-version":"3.5"}"#,
            "3.6.0-rc.1",
        ];
        hearth_fuzz::fuzz(&samples, |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let ((level, message), is_version) = (parse_line(&text), check_version(&text).is_ok());
            assert!(message.len() <= text.len() + version::too_old("", "").len());
            assert!(!(version::is_earlier_series(&text, "3.4") && is_version));
            level != Level::DEBUG || is_version
        });
    }
}
