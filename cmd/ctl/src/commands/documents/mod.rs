//! `ctl apply`, `diff`, `export` and `check`: the cluster as files.
//!
//! [`files`] reads them, and a curator compares them with its records and makes the changes.

mod export;
mod files;
mod plan;

use std::path::PathBuf;

pub use export::Export;
use files::Files;
use hearth_model::{DocumentKind, printable, short_list};
use hearth_nodefile::{SCHEMA, Spec, load_age_keys};
use hearth_proto::v1::{ApplyServiceResponse, DocumentSet};
use hearth_terminal::{Failure, note, print};
use serde_json::{Value, json};

use super::service;
use crate::client::{Globals, Session, services};

/// The most deletions that the question names. The plan above it has them all.
const NAMED: usize = 20;

#[derive(clap::Args)]
struct Input {
    /// Files, or directories whose .toml files are all read; - is standard input
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,

    /// An age identity file, for encrypted secrets; the variable HEARTH_AGE_KEY can hold a key too
    #[arg(short, long, value_name = "FILE")]
    identity: Vec<PathBuf>,

    /// Also delete what no file declares; no node and no data is ever deleted
    #[arg(long)]
    prune: bool,

    /// Prune only these kinds
    #[arg(long, value_name = "KIND", value_delimiter = ',', requires = "prune")]
    kind: Vec<DocumentKind>,
}

#[derive(clap::Args)]
pub struct Apply {
    #[command(flatten)]
    input: Input,

    /// Check everything and say what would change and restart, but change nothing
    #[arg(long)]
    dry_run: bool,

    /// Wait for the services' rollouts, and fail if one halts; --timeout, if given, is for each batch
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,

    /// Go on although nodes would be locked out; --yes does not
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    input: Input,

    /// Exit 1 if there is a difference
    #[arg(long)]
    exit_code: bool,
}

#[derive(clap::Args)]
pub struct Check {
    /// Files, or directories whose .toml files are all read; - is standard input
    #[arg(value_name = "PATH", required_unless_present = "schema")]
    paths: Vec<PathBuf>,

    /// Print the documents' JSON Schema
    #[arg(long, conflicts_with = "paths")]
    schema: bool,
}

impl Input {
    fn load(&self) -> Result<(Files, DocumentSet), Failure> {
        let keys = load_age_keys(&self.identity).map_err(Failure::invalid)?;
        let (files, documents) = Files::load(&self.paths, Some(&keys))?;
        let kinds = if self.kind.is_empty() { DocumentKind::ALL } else { &self.kind };
        let prune_kinds = kinds.iter().filter(|_| self.prune).map(ToString::to_string).collect();
        let set = DocumentSet { documents, prune_kinds, ..Default::default() };
        Ok((files, set))
    }
}

impl Apply {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (files, mut set) = self.input.load()?;
        set.force = self.force;
        let session = Session::open(globals).await?;
        let plan = plan::make(&session, &set, &files).await?;
        let deletions: Vec<_> = plan.changes.iter().filter(|one| one.new_text.is_empty()).collect();
        if !self.dry_run && !deletions.is_empty() {
            note(plan::summary(&plan, &files, false));
            let names =
                deletions.iter().map(|one| printable(&format!("the {} {}", one.kind, one.name)));
            globals.terminal.confirm(format_args!("This deletes {}.", short_list(names, NAMED)))?;
        }
        let is_change = !self.dry_run && !plan.changes.is_empty();
        if is_change {
            (set.fingerprint, set.request_id) = (plan.fingerprint.clone(), fastrand::u64(1..));
            plan::carry_out(&session, &set).await?;
        }
        if self.wait {
            wait(&session, &files, globals).await?;
        }
        let mut json = plan::json(&plan, &files);
        (json["changed"], json["dry_run"]) = (is_change.into(), self.dry_run.into());
        globals.terminal.result(json, plan::summary(&plan, &files, !self.dry_run));
        Ok(())
    }
}

/// Also for a service that has not changed: a job that is run again must not pass while the rollout is halted.
async fn wait(session: &Session, files: &Files, globals: &Globals) -> Result<(), Failure> {
    let listed = services::list(session, None, true).await?;
    for document in files.documents() {
        let Spec::Service(name, declared) = &document.spec else { continue };
        let Some(found) = listed.iter().find(|one| one.name == name.as_str()) else { continue };
        let applied = ApplyServiceResponse {
            revision: found.revision,
            revision_id: found.revision_id,
            ..Default::default()
        };
        let waited = service::for_rollout(session, name, declared, &applied, globals).await;
        waited
            .map_err(|failure| failure.about(format_args!("the files are applied, but {name}")))?;
    }
    Ok(())
}

impl Diff {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let (files, mut set) = self.input.load()?;
        set.compare_only = true;
        let plan = plan::make(&Session::open(globals).await?, &set, &files).await?;
        let diffs: Vec<_> = plan.changes.iter().map(|change| plan::diff(change, &files)).collect();
        let mut json = plan::json(&plan, &files);
        diffs
            .iter()
            .enumerate()
            .for_each(|(at, diff)| json["changes"][at]["diff"] = diff.as_str().into());
        // As with git, no difference prints nothing.
        if globals.terminal.is_json() || !diffs.is_empty() {
            globals.terminal.result(json, diffs.join("\n"));
        }
        if self.exit_code && !diffs.is_empty() {
            // The differences are the one result, so there is no error to print.
            crate::client::context::job::clean_up();
            std::process::exit(1);
        }
        Ok(())
    }
}

impl Check {
    pub fn execute(self, globals: &Globals) -> Result<(), Failure> {
        if self.schema {
            print(SCHEMA.trim_end());
            return Ok(());
        }
        let (files, _) = Files::load(&self.paths, None)?;
        let count = files.documents().len();
        let one = |(place, document): (usize, &hearth_nodefile::Document)| json!({"kind": document.kind(), "name": document.name(), "file": files.path(place)});
        let json = json!({"documents": files.documents().enumerate().map(one).collect::<Value>()});
        globals.terminal.result(
            json,
            format_args!("{} valid.", counted(count, "document is", "documents are")),
        );
        Ok(())
    }
}

fn counted(count: usize, one: &str, several: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { several })
}
