//! A shop's network, behind a link with 600 ms of round trip, 2% loss and 1 Mbit/s each way.
//!
//! The kernel may lack netem. So socat hands each packet of two TUN devices to this process, which delays or drops it.

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Host, Lab, eventually, wrapped};

const DELAY: Duration = Duration::from_millis(300);
const LOSS: f64 = 0.02;
const BYTE_TIME: Duration = Duration::from_micros(8);
/// A packet that would wait longer for its turn is dropped.
const LONGEST_QUEUE: Duration = Duration::from_secs(1);
const SHOP: &[&str] = &["ip", "netns", "exec", "shop"];

/// It must be made in [`in_own_namespaces`](super::in_own_namespaces), with which its programs end.
pub struct ThinLink {
    is_down: Arc<AtomicBool>,
    _ends: [Child; 2],
}

impl ThinLink {
    /// Starts a cluster's first member on this side of the link.
    pub fn with_cluster(lab: &Lab) -> (Self, Host) {
        lab.sh("ip netns add shop; ip -n shop link set lo up");
        let sockets = [1, 2].map(|end| UnixDatagram::bind(format!("/run/relay-{end}")).unwrap());
        let _ends = [(1, &["env"][..]), (2, SHOP)].map(|(end, wrapper)| {
            let mut socat = Command::new("socat");
            socat.arg(format!("TUN:10.8.0.{end}/24,iff-no-pi,up"));
            socat.arg(format!("UNIX-SENDTO:/run/relay-{end},bind=/run/end-{end}"));
            wrapped(&socat, wrapper).spawn().expect("socat is not installed")
        });
        eventually(
            || ["/run/end-1", "/run/end-2"].map(|path| Path::new(path).exists()),
            |both| *both == [true; 2],
        );
        let is_down = Arc::<AtomicBool>::default();
        for (from, to) in [(0, 1), (1, 0)] {
            let [input, output] = [from, to].map(|end| sockets[end].try_clone().unwrap());
            relay(input, output, to + 1, is_down.clone());
        }
        let (member, file) = (lab.host_off(), lab.init(""));
        member.start_with(|run| {
            run.args(["--tpm", "none", "--listen", "10.8.0.1:1", "--config"]).arg(&file)
        });
        lab.json("takeownership --endpoint 10.8.0.1:1");
        (Self { is_down, _ends }, member)
    }

    /// A new worker in the shop, once it runs.
    pub fn worker(&self, lab: &Lab) -> Host {
        let (host, file) = (lab.host_off(), lab.token_file("--auto-approve"));
        let mut daemon = host.run();
        daemon.args(["--tpm", "none", "--listen", "10.8.0.2:1", "--config"]).arg(file);
        drop(host.spawn(wrapped(&daemon, SHOP)));
        host.wait_phase("running");
        host
    }

    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Relaxed);
    }
}

fn relay(input: UnixDatagram, output: UnixDatagram, to: usize, is_down: Arc<AtomicBool>) {
    let (sender, in_flight) = std::sync::mpsc::sync_channel::<(Instant, Vec<u8>)>(10_000);
    std::thread::spawn(move || {
        let (mut random, mut free, mut packet) =
            (fastrand::Rng::with_seed(to as u64), Instant::now(), [0; 2048]);
        while let Ok(length) = input.recv(&mut packet) {
            let now = Instant::now();
            if !is_down.load(Relaxed) && random.f64() >= LOSS && free < now + LONGEST_QUEUE {
                free = free.max(now) + BYTE_TIME * length as u32;
                sender.send((free + DELAY, packet[..length].into())).unwrap();
            }
        }
    });
    std::thread::spawn(move || {
        for (due, packet) in in_flight {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            output.send_to(&packet, format!("/run/end-{to}")).unwrap();
        }
    });
}
