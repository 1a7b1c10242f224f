//! Driving a cluster as its owner does, with the programs that were built beside this one.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context as _, ensure};
use serde_json::Value;

/// A program in the directory of the one that is running.
pub fn sibling(name: &str) -> anyhow::Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    ensure!(path.is_file(), "{} is not built", path.display());
    Ok(path)
}

/// `ctl`, with contexts and files in a directory of its own.
#[derive(Clone)]
pub struct Owner {
    ctl: PathBuf,
    dir: PathBuf,
}

impl Owner {
    pub fn new(dir: &Path) -> anyhow::Result<Self> {
        hearth_files::create_dir(dir)?;
        Ok(Self { ctl: sibling("ctl")?, dir: dir.into() })
    }

    /// A file that a command has written, or with `default/` one of the context's.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// A command that has not started. Its words are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut ctl = Command::new(&self.ctl);
        ctl.env_clear().env("HEARTH_CONFIG_DIR", &self.dir).current_dir(&self.dir);
        ctl.arg("--yes").args(words.split_whitespace()).stdin(Stdio::null());
        ctl
    }

    /// What a command prints, if it succeeds.
    pub fn text(&self, words: &str) -> anyhow::Result<String> {
        let output = self.command(words).output().context("cannot run ctl")?;
        let [result, errors] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        ensure!(
            output.status.success(),
            "ctl {words}: {}",
            errors.lines().last().unwrap_or(&result)
        );
        Ok(result)
    }

    pub fn json(&self, words: &str) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(&self.text(&format!("{words} -o json"))?)?)
    }
}
