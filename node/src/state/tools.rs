//! Runs the system's programs that a node needs, and waits for each program to exit.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use hearth_model::one_line;
use hearth_pki::SecretKey;
use hearth_supervisor::Process;

pub(crate) const CRYPTSETUP: Program = Program { name: "cryptsetup", package: "cryptsetup-bin" };
pub(crate) const MKE2FS: Program = Program { name: "mke2fs", package: "e2fsprogs" };
pub(crate) const MODPROBE: Program = Program { name: "modprobe", package: "kmod" };

const DEADLINE: Duration = Duration::from_mins(2);

#[derive(Clone, Copy)]
pub(crate) struct Program {
    name: &'static str,
    package: &'static str,
}

/// One call of a program.
pub(crate) struct Tool {
    program: Program,
    command: Command,
    key: Option<SecretKey>,
    deadline: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct ToolError {
    pub code: Option<i32>,
    message: String,
}

impl Program {
    pub fn with(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Tool {
        let mut command =
            Command::new(hearth_files::find_program(self.name).unwrap_or(self.name.into()));
        command.env("LC_ALL", "C");
        Tool { program: self, command, key: None, deadline: DEADLINE }.with(arguments)
    }
}

impl Tool {
    pub fn with(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// Gives cryptsetup a key, through a pipe.
    pub fn with_key(self, key: &SecretKey) -> Self {
        Self { key: Some(key.clone()), ..self }.with(["--key-file=-"])
    }

    /// Allows it this much longer.
    pub fn allow(self, more: Duration) -> Self {
        Self { deadline: self.deadline + more, ..self }
    }

    /// Returns its standard output.
    pub async fn run(self) -> Result<String, ToolError> {
        let (Program { name, package }, key) = (self.program, self.key);
        let input = key.as_ref().map_or(&[][..], |key| key.expose());
        let output = Process::new(self.command).output(input, self.deadline).await;
        let output = output.map_err(|error| ToolError {
            code: None,
            message: match error.kind() {
                std::io::ErrorKind::NotFound => {
                    format!("there is no {name} on PATH; install it (in Debian, {package})")
                }
                _ => format!("cannot run {name}: {error}"),
            },
        })?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        let words = one_line(String::from_utf8_lossy(&output.stderr).replace('\n', " ").trim());
        let message = format!("{name} failed ({}): {words}", output.status);
        Err(ToolError { code: output.status.code(), message })
    }
}

/// Makes a file system that begins `offset` bytes into a device. It does not discard, which would show
/// which sectors are in use.
pub(crate) fn make_ext4(device: &Path, offset: u64, label: &str) -> Tool {
    let extended = format!("nodiscard,offset={offset}");
    let flags = ["-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-E", &extended, "-L", label];
    MKE2FS.with(flags).with([device])
}
