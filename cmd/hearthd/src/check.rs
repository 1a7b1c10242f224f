//! `hearthd check`: validates a node file, or tries the machine.

use std::path::PathBuf;

use hearth_model::printable;
use hearth_node::{MachineCheck, Verdict};
use hearth_nodefile::{NodeFile, Way};
use hearth_terminal::{Failure, Terminal, note, warn};
use serde_json::{Value, json};

use crate::machine::Machine;

#[derive(clap::Args)]
pub struct Check {
    /// The node file
    #[arg(required_unless_present = "machine")]
    file: Option<PathBuf>,

    /// Try the TPM, the clock, the disk, the port and the way to a curator; this changes nothing
    #[arg(long)]
    machine: bool,

    #[command(flatten)]
    flags: Machine,
}

impl Check {
    pub fn execute(self, terminal: &Terminal, state_dir: PathBuf) -> Result<(), Failure> {
        let file =
            self.file.as_deref().map(NodeFile::load).transpose().map_err(Failure::invalid)?;
        if let Some(file) = file.as_ref().filter(|_| !self.machine) {
            if matches!(&file.way, Way::Register(table) if table.token.is_none()) {
                warn("the file has no token, so it works only for a machine that has a Host");
            }
            terminal.result(file.to_redacted_json(), file.to_redacted_toml().trim_end());
            return Ok(());
        }
        let options = self.flags.into_options(state_dir)?;
        let checks = crate::block_on(hearth_node::check_machine(&options, file.as_ref()))?;
        let word = |check: &MachineCheck| match check.verdict {
            Verdict::Works => "ok",
            Verdict::Warning => "warning",
            _ => "fails",
        };
        let json = |check: &MachineCheck| json!({"check": check.name, "result": word(check), "detail": check.detail});
        let line = |check: &MachineCheck| {
            format!("{:12} {:8} {}", check.name, word(check), printable(&check.detail))
        };
        let works = checks.iter().all(|check| check.verdict != Verdict::Fails);
        terminal.result(
            json!({"ok": works, "checks": checks.iter().map(json).collect::<Value>()}),
            checks.iter().map(line).collect::<Vec<_>>().join("\n"),
        );
        if !works {
            note("A node would not work on this machine as it is.");
            // The checks are the one document, so there is no error to print.
            crate::exit_at_once(std::process::ExitCode::FAILURE);
        }
        Ok(())
    }
}
