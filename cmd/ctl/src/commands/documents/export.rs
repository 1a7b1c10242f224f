//! `ctl export`: a file for each resource, and the schema beside them.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use hearth_files::Error;
use hearth_model::{DocumentKind, Reason, short_list};
use hearth_nodefile::SCHEMA;
use hearth_proto::v1::ExportedDocument;
use hearth_terminal::{Failure, warn};
use serde_json::json;

use super::counted;
use crate::client::{Globals, Session};
use crate::output::file_stem;

const SCHEMA_FILE: &str = "hearth.schema.json";
const NAMED: usize = 5;

#[derive(clap::Args)]
pub struct Export {
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Replace files that differ
    #[arg(long)]
    force: bool,
}

impl Export {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let session = Session::open(globals).await?;
        let documents =
            list!(session, documents.export_documents, ExportDocumentsRequest {}, documents)?;
        let mut files = lay_out(&documents)?;
        files.iter_mut().for_each(|(path, _)| *path = self.out.join(&path));
        let own: HashSet<_> = files.iter().map(|(path, _)| path.clone()).collect();
        let count = files.len();
        // The schema is not the user's to edit, so it is replaced unasked.
        files.push((self.out.join(SCHEMA_FILE), SCHEMA.into()));
        // Git may have checked a file out with other line endings.
        files.retain(|(path, text)| {
            let Ok(Some(old)) = hearth_files::read(path) else { return true };
            !str::from_utf8(&old).is_ok_and(|old| old.lines().eq(text.lines()))
        });
        let replaced =
            files.iter().map(|(path, _)| path).filter(|path| own.contains(*path) && path.exists());
        let replaced: Vec<_> = replaced.map(|path| path.display()).collect();
        if !self.force && !replaced.is_empty() {
            let words = format!(
                "the export would replace {}; add --force",
                short_list(replaced.iter(), NAMED)
            );
            return Err(Failure::new(Reason::Conflict, words));
        }
        files.iter().try_for_each(|(path, text)| write(path, text))?;

        let dirs = DocumentKind::ALL.iter().filter_map(|kind| directory(*kind));
        let others =
            dirs.flat_map(|dir| hearth_files::list(&self.out.join(dir)).unwrap_or_default());
        let others: Vec<_> = others
            .filter(|path| path.extension() == Some("toml".as_ref()) && !own.contains(path))
            .collect();
        if !others.is_empty() {
            let others = short_list(others.iter().map(|path| path.display()), NAMED);
            warn(format_args!(
                "these files are not of this export, and are left as they are: {others}"
            ));
        }
        let out = self.out.display().to_string();
        let text = format!("{} in {out}.", counted(count, "document is", "documents are"));
        globals
            .terminal
            .result(json!({"changed": !files.is_empty(), "out": out, "documents": count}), text);
        Ok(())
    }
}

fn directory(kind: DocumentKind) -> Option<String> {
    match kind {
        DocumentKind::Settings => None,
        DocumentKind::Trust => Some(kind.to_string()),
        _ => Some(format!("{kind}s").replace("policys", "policies")),
    }
}

/// Each file's path within the directory, and its text.
fn lay_out(documents: &[ExportedDocument]) -> Result<Vec<(PathBuf, String)>, Failure> {
    // Nodes can share a name, and some file systems ignore case.
    let key = |one: &ExportedDocument| (one.kind.clone(), file_stem(&one.name).to_lowercase());
    let mut counts = HashMap::<_, usize>::new();
    documents.iter().for_each(|one| *counts.entry(key(one)).or_default() += 1);
    let file = |one: &ExportedDocument| {
        let Some(dir) = directory(one.kind.parse()?) else {
            return Ok(("settings.toml".into(), format!("#:schema {SCHEMA_FILE}\n{}", one.text)));
        };
        let mut stem = file_stem(&one.name);
        if counts[&key(one)] > 1 {
            stem += &format!("+{:.12}", hearth_pki::sha256_hex(one.id.as_bytes()));
        }
        Ok((
            Path::new(&dir).join(stem + ".toml"),
            format!("#:schema ../{SCHEMA_FILE}\n{}", one.text),
        ))
    };
    documents.iter().map(file).collect()
}

/// Only for its owner, since people do put passwords in a service's variables. A link is not followed out of the directory.
fn write(path: &Path, text: &str) -> Result<(), Error> {
    let write = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        if path.is_symlink() {
            std::fs::remove_file(path)?;
        }
        std::fs::File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(path)?
            .write_all(text.as_bytes())
    };
    write().map_err(Error::at("write", path))
}
