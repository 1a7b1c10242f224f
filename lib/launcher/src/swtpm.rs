//! The software TPM that both kinds of machine have.

use std::path::Path;
use std::process::Command;

use anyhow::Context as _;
use hearth_files::find_program;

/// swtpm for the machine in a directory, with its channels yet to be given.
pub(crate) fn command(dir: &Path) -> anyhow::Result<Command> {
    let state = dir.join("tpm");
    hearth_files::create_dir(&state)?;
    let mut swtpm = Command::new(find_program("swtpm").context("there is no swtpm on PATH")?);
    // swtpm splits its options at commas, so no path goes into one.
    swtpm.current_dir(state).args(["socket", "--tpm2", "--tpmstate", "dir=."]);
    Ok(swtpm)
}
