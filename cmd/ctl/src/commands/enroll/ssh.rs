//! Running a step of `remote.sh` on a machine, through the system's `ssh`.

use std::path::PathBuf;
use std::process::Stdio;
use std::str::FromStr;
use std::time::Duration;

use hearth_model::{Invalid, Reason, format_duration, one_line};
use hearth_terminal::{Failure, shell_word};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::time::timeout;

const SCRIPT: &str = include_str!("remote.sh");
/// All that the login shell sees, whichever shell it is. The script comes on standard input, after its
/// length, and leaves the rest there for itself.
const LOADER: &str = r#"sh -c 'read -r n && s=$(dd bs=1 count="$n" 2>/dev/null) && if [ "$(id -u)" = 0 ]; then exec sh -c "$s"; else LC_ALL=C exec sudo -n sh -c "$s"; fi'"#;
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const PIECE: usize = 256 << 10;

/// `[USER@]HOST`. ssh puts these into commands, such as a `ProxyCommand`, so they are plain.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination(String);

impl FromStr for Destination {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = |part: &str| {
            !part.is_empty()
                && !part.starts_with('-')
                && part.chars().all(|c| c.is_alphanumeric() || "._-:%+".contains(c))
        };
        let text = text.replace(['[', ']'], "");
        if !text.split('@').all(is_plain) {
            return Err(Invalid::new(
                "write [USER@]HOST, with only letters, digits and . _ - : % +",
            ));
        }
        if text.matches(':').count() == 1 {
            return Err(Invalid::new("write [USER@]HOST, and give the port with --port"));
        }
        Ok(Self(text))
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.0)
    }
}

#[derive(clap::Args)]
#[group(id = "ssh")]
pub struct Flags {
    /// The SSH port [default: as your SSH configuration says]
    #[arg(long, short, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// An option for ssh, as its -o takes it, such as IdentityFile=key or ProxyJump=gate
    #[arg(long, value_name = "OPT")]
    ssh_option: Vec<String>,
    /// An SSH configuration file, in place of ~/.ssh/config
    #[arg(long, value_name = "FILE")]
    ssh_config: Option<PathBuf>,
}

pub struct Ssh<'a> {
    flags: &'a Flags,
    pub destination: &'a Destination,
    /// What the destination stands for, by the user's configuration.
    pub host_name: String,
    host_key_checking: &'static str,
    time_limit: Duration,
}

/// The lines that a step has printed for us.
pub struct Results(Vec<(String, String)>);

impl Results {
    pub fn parse(output: &str) -> Self {
        let results =
            output.lines().filter_map(|line| line.split_once("hearth: ")?.1.split_once(' '));
        Self(results.map(|(key, value)| (key.into(), value.into())).collect())
    }

    pub fn all(&self, key: &'static str) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(move |(own, value)| own == key && !value.is_empty())
            .map(|(_, value)| value.as_str())
    }

    pub fn get(&self, key: &'static str) -> Option<&str> {
        self.all(key).next()
    }
}

impl<'a> Ssh<'a> {
    /// Reads the user's configuration for a destination. This connects to nothing.
    pub async fn new(
        flags: &'a Flags,
        destination: &'a Destination,
        time_limit: Duration,
    ) -> Result<Self, Failure> {
        let mut ssh = Self {
            flags,
            destination,
            host_name: String::new(),
            host_key_checking: "yes",
            time_limit,
        };
        let mut ask = ssh.command();
        ask.args(["-G", "--", &destination.0]);
        let settings = ssh.exchange(ask, &[], |_| {}, time_limit).await?;
        let setting = |key| settings.lines().find_map(|line| line.strip_prefix(key));
        ssh.host_name = setting("hostname ").unwrap_or_default().into();
        // This is the one looser setting that still refuses a key that has changed.
        if setting("stricthostkeychecking ") == Some("accept-new") {
            ssh.host_key_checking = "accept-new";
        }
        Ok(ssh)
    }

    /// `words` are the step's name and arguments. `sent` is told of each piece of `input`.
    pub async fn run(
        &self,
        words: &[&str],
        input: &[u8],
        sent: impl Fn(usize),
    ) -> Result<Results, Failure> {
        let script =
            format!("{SCRIPT}\n{}", words.iter().map(shell_word).collect::<Vec<_>>().join(" "));
        let script = format!("{}\n{script}", script.len());
        let mut ssh = self.command();
        // ssh keeps the first value that it gets, so --ssh-option wins over these, and they over any file.
        for option in [
            &format!("StrictHostKeyChecking={}", self.host_key_checking),
            &format!("ConnectTimeout={}", self.time_limit.as_secs().max(1)),
            "BatchMode=yes",
            "ServerAliveInterval=10",
            "RemoteCommand=none",
            "ClearAllForwardings=yes",
        ] {
            ssh.args(["-o", option]);
        }
        ssh.args(["-T", "-a", "-x", "--", &self.destination.0, LOADER]);
        // A step may itself wait for as long as we do, after stopping and starting the daemon.
        let deadline = self.time_limit * 2 + Duration::from_mins(2);
        let output = self.exchange(ssh, &[script.as_bytes(), input], sent, deadline).await?;
        Ok(Results::parse(&output))
    }

    fn command(&self) -> Command {
        let mut ssh = Command::new("ssh");
        if let Some(file) = &self.flags.ssh_config {
            ssh.arg("-F").arg(file);
        }
        if let Some(port) = self.flags.port {
            ssh.args(["-p", &port.to_string()]);
        }
        for option in &self.flags.ssh_option {
            ssh.args(["-o", option]);
        }
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        ssh
    }

    /// The deadline is for each piece of the input and for the end, so a slow transfer is never interrupted.
    async fn exchange(
        &self,
        mut ssh: Command,
        input: &[&[u8]],
        sent: impl Fn(usize),
        deadline: Duration,
    ) -> Result<String, Failure> {
        let mut child = ssh.spawn().map_err(|error| {
            Failure::failed(format_args!(
                "cannot run ssh: {error}; install it (in Debian, openssh-client)"
            ))
        })?;
        let (stdin, stdout, stderr) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (mut output, mut errors) = (Vec::new(), Vec::new());
        let status = {
            let feed = async {
                if let Some(mut stdin) = stdin {
                    for piece in input.iter().flat_map(|part| part.chunks(PIECE)) {
                        // If ssh has ended, its own words say why.
                        if timeout(deadline, stdin.write_all(piece)).await?.is_err() {
                            break;
                        }
                        sent(piece.len());
                    }
                }
                timeout(deadline, child.wait()).await
            };
            let mut read = std::pin::pin!(async {
                tokio::join!(drain(stdout, &mut output), drain(stderr, &mut errors))
            });
            let mut feed = std::pin::pin!(feed);
            tokio::select! {
                _ = &mut read => feed.await,
                // A `ControlPersist` master can hold the pipes open long after ssh itself has ended.
                status = &mut feed => {
                    let _ = timeout(Duration::from_secs(1), read).await;
                    status
                }
            }
        };
        let late = |_| {
            let message =
                format!("the machine has made no progress in {}", format_duration(deadline));
            Failure::new(Reason::TimedOut, message)
        };
        match status.map_err(late)?.map_err(Failure::failed)? {
            status if status.success() => Ok(String::from_utf8_lossy(&output).into()),
            status => Err(self.explain(status.code(), &String::from_utf8_lossy(&errors))),
        }
    }

    fn explain(&self, code: Option<i32>, errors: &str) -> Failure {
        let lines: Vec<_> = errors
            .lines()
            .map(|line| line.trim().trim_start_matches("error: "))
            .filter(|line| !line.is_empty())
            .collect();
        let words = one_line(&lines[lines.len().saturating_sub(3)..].join("; "));
        let (from_ssh, has) = (code == Some(255), |part| errors.contains(part));
        let (reason, message) = if from_ssh && has("HOST IDENTIFICATION HAS CHANGED") {
            let remedy = lines
                .iter()
                .find(|line| line.starts_with("ssh-keygen"))
                .map_or("ssh-keygen -R HOST".into(), |line| one_line(line));
            (
                Reason::Untrusted,
                format!(
                    "the machine's host key has changed, so someone may be intercepting the connection; nothing was sent. If you know why the key changed, remove the old key with `{remedy}`"
                ),
            )
        } else if from_ssh && has("Host key verification failed") {
            (
                Reason::Untrusted,
                format!(
                    "the machine's host key is not known; check the key by running `ssh {}` once, or accept the key without a check, with --ssh-option StrictHostKeyChecking=accept-new",
                    self.destination
                ),
            )
        } else if from_ssh && has("Permission denied") {
            (
                Reason::NotAllowed,
                format!(
                    "the machine refused the login ({words}); check the user, and give a key by ssh-agent or with --ssh-option IdentityFile=FILE"
                ),
            )
        } else if from_ssh {
            (Reason::Unavailable, format!("ssh failed: {words}"))
        } else if has("sudo: a password is required") {
            (Reason::NotAllowed, "sudo wants a password on the machine; log in as root, or give this user NOPASSWD in sudoers".into())
        } else if has("sudo: not found") {
            (Reason::NotAllowed, "the machine has no sudo; log in as root, or install sudo".into())
        } else if words.is_empty() {
            (Reason::Failed, "a command on the machine failed, and did not say why".into())
        } else {
            (Reason::Failed, words)
        };
        Failure::new(reason, message)
    }
}

/// Keeps the start of what comes, and drops the rest.
async fn drain(pipe: Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>) {
    if let Some(mut pipe) = pipe
        && (&mut pipe).take(MAX_OUTPUT_BYTES).read_to_end(kept).await.is_ok()
    {
        let _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_destinations() {
        hearth_fuzz::fuzz(&["root@node-1.example", "[fe80::1%eth0]"], |bytes| {
            let Ok(destination) = String::from_utf8_lossy(bytes).parse::<Destination>() else {
                return false;
            };
            let text = destination.to_string();
            assert!(
                !text.starts_with('-')
                    && !text.contains([' ', '\n', '\'', '"', '`', '$', ';', '|'])
            );
            assert_eq!(text.parse::<Destination>(), Ok(destination));
            true
        });
    }
}
