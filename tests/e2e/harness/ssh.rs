//! Machines that run a real sshd, in namespaces that the test has made.

use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use super::{Lab, Ran, eventually, run, wrapped};

const INSIDE: &str = "HEARTH_TEST_IN_NAMESPACE";
/// The shell stays as the first process, so everything else ends with it.
const NETWORK: &str = "
    mount -t tmpfs tmpfs /run
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.9.0.1/24 dev switch
    ip link set switch up
    \"$@\"; exit";

/// Runs the calling test again, with a network, mounts and processes of its own. sshd and sudo change
/// users, so this takes real root, or sudo with no password.
pub fn in_own_namespaces(test: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return test();
    }
    let path = format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
    let mut own = Command::new(std::env::current_exe().unwrap());
    own.args(["--include-ignored", "--exact", std::thread::current().name().unwrap()]);
    let inside = format!("{INSIDE}=1");
    let wrapper = [
        "sudo",
        "-n",
        "--preserve-env=HEARTH_KERNEL,HEARTH_MODULES,HEARTH_FULL_KERNEL,HEARTH_FULL_MODULES,HEARTH_PROGRAMS,HEARTH_RELEASE,HEARTH_BUNDLE,HEARTH_OLD_BUNDLE",
        "env",
        &path,
        &inside,
        "unshare",
        "-nmpf",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-ec",
        NETWORK,
        "sh",
    ];
    let inner = run(&mut wrapped(
        &own,
        &wrapper[if rustix::process::geteuid().is_root() { 3 } else { 0 }..],
    ));
    assert!(
        inner.stdout.contains("1 passed"),
        "(this test needs root, or `sudo -v` first)\n{}{}",
        inner.stdout,
        inner.stderr
    );
}

pub struct Server {
    pub address: String,
    sshd: Child,
}

impl Lab {
    /// A machine with the users root, deploy, and guest, whose sudo wants a password. Its key is known.
    pub fn server(&self, number: u8, host_name: &str) -> Server {
        let (dir, address) = (self.path(&format!("server-{number}")), format!("10.9.0.{number}"));
        std::fs::create_dir(&dir).unwrap();
        for key in [self.path("user_key"), dir.join("host_key")].iter().filter(|key| !key.exists())
        {
            run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(key))
                .succeeds();
        }
        std::fs::copy(self.path("user_key.pub"), dir.join("user_key.pub")).unwrap();
        std::fs::write(dir.join("systemctl.sh"), include_str!("systemctl.sh")).unwrap();
        std::fs::write(dir.join("server.sh"), include_str!("server.sh")).unwrap();
        let known = std::fs::read_to_string(self.path("known_hosts")).unwrap_or_default();
        let host_key = std::fs::read_to_string(dir.join("host_key.pub")).unwrap();
        std::fs::write(self.path("known_hosts"), format!("{known}{address} {host_key}")).unwrap();

        let mut start = Command::new("sh");
        start.arg(dir.join("server.sh")).arg(number.to_string()).arg(&dir).arg(host_name);
        let log = std::fs::File::create(dir.join("log")).unwrap();
        let sshd = start.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn().unwrap();
        let mut server = Server { address, sshd };
        let look = || {
            assert!(
                server.sshd.try_wait().unwrap().is_none(),
                "{:?}",
                std::fs::read_to_string(dir.join("log"))
            );
            TcpStream::connect((server.address.as_str(), 22))
        };
        drop(eventually(look, Result::is_ok));
        server
    }

    /// `ctl enroll`, with an SSH configuration that would by itself accept any host key.
    pub fn enroll(&self, words: &str) -> Command {
        let config = "IdentityFile user_key\nUserKnownHostsFile known_hosts\nStrictHostKeyChecking no\n\
                      Host behind\nHostName 10.9.0.4\nUser deploy\nProxyJump root@10.9.0.2\n";
        std::fs::write(self.path("ssh_config"), config).unwrap();
        self.ctl_command(&format!("enroll --timeout 90s --ssh-config ssh_config {words}"))
    }
}

impl Server {
    /// A shell command there, as root.
    pub fn sh(&self, script: &str) -> Ran {
        run(Command::new("nsenter").args([
            "-m",
            "-n",
            "-u",
            "-t",
            &self.sshd.id().to_string(),
            "sh",
            "-ec",
            script,
        ]))
    }

    /// Every file in the places that an enrolment may write to, less the node's own data.
    pub fn files(&self) -> Vec<String> {
        let find = "find /run /tmp /usr/local/bin /var/lib /etc/default /etc/systemd/system -type f \\( -path '*hearth*' -o -path '/tmp/*' \\) \
                    ! -path '*/data/*' ! -path '*/backups/*' ! -name '*.pid' | LC_ALL=C sort";
        self.sh(find).succeeds().stdout.lines().map(Into::into).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.address, self.sh("tail -n 20 /var/log/hearthd").stdout);
        }
        self.sshd.kill().and_then(|()| self.sshd.wait()).unwrap();
    }
}
