//! Values that a file has in itself, or takes from another file, a variable or an age-encrypted text.

use std::path::{Path, PathBuf};

use hearth_model::Invalid;
use hearth_model::service::Secret;
use hearth_pki::AgeKeys;

use crate::Error;
use crate::document::{self, Item};

const AGE_KEY: &str = "HEARTH_AGE_KEY";

/// Where one file's values may come from.
#[derive(Default)]
pub struct Sources<'a> {
    /// What paths are relative to. With none, no file is read.
    dir: Option<&'a Path>,
    /// With none, a secret from a variable or from age is only checked, and counts as kept.
    keys: Option<&'a AgeKeys>,
    /// The files that have been named.
    pub files: Vec<PathBuf>,
}

impl<'a> Sources<'a> {
    pub fn new(dir: &'a Path, keys: Option<&'a AgeKeys>) -> Self {
        Self { dir: Some(dir), keys, files: Vec::new() }
    }

    /// `NAME = "text"`, `{ text = "text" }` or `{ file = "path" }`.
    pub(crate) fn contents(&mut self, entry: &Item) -> Result<Secret, Error> {
        if !entry.is_table() {
            return Ok(entry.verbatim()?.as_bytes().to_vec().into());
        }
        match (entry.entries()?.as_slice(), self.dir) {
            ([only], _) if only.key == "text" => Ok(only.verbatim()?.as_bytes().to_vec().into()),
            ([only], Some(dir)) if only.key == "file" => {
                let path = dir.join(only.verbatim()?);
                self.files.push(path.clone());
                let contents = hearth_files::read(&path).map_err(|error| entry.error(error))?;
                let missing = || entry.error(format_args!("there is no file {}", path.display()));
                contents.map(Secret).ok_or_else(missing)
            }
            _ => Err(entry.error(format_args!(
                "write {0} = \"contents\" or {0} = {{ file = \"path\" }}; a name with a dot needs quotes, and only a \
                 secret also takes env, age or keep",
                entry.shown_key()
            ))),
        }
    }

    /// As [`Self::contents`], for a setting or a certificate, which may have been saved in any way that text is.
    pub(crate) fn text(&mut self, entry: &Item) -> Result<zeroize::Zeroizing<String>, Error> {
        as_text(entry, &self.contents(entry)?)
    }

    /// Also `{ env = "NAME" }` and `{ age = "…" }`. `None` is `{ keep = true }`: the value that the cluster has.
    pub(crate) fn secret(&mut self, entry: &Item) -> Result<Option<Secret>, Error> {
        let inner = if entry.is_table() { entry.entries()? } else { Vec::new() };
        let [only] = inner.as_slice() else { return self.contents(entry).map(Some) };
        let invalid = |words: String| entry.invalid(Invalid::new(words));
        match (only.key, self.keys) {
            ("keep", _) if only.scalar()? == "true" => Ok(None),
            ("env", keys) => {
                let name = only.scalar()?;
                if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                    return Err(invalid("env takes a variable's name, with no $".into()));
                }
                // A CI job gets an empty variable for a secret that it may not have.
                let value = || std::env::var_os(name).filter(|value| !value.is_empty());
                let unset = || invalid(format!("the variable {name} is not set, or is empty"));
                keys.map(|_| Ok(value().ok_or_else(unset)?.into_encoded_bytes().into())).transpose()
            }
            ("age", keys) => {
                let opened = keys.unwrap_or(&AgeKeys::default()).open(only.verbatim()?);
                match opened.map_err(|cause| entry.invalid(cause))? {
                    None if keys.is_some() => {
                        Err(invalid(format!("it is encrypted; put the age key in {AGE_KEY}")))
                    }
                    opened => Ok(opened.map(Secret)),
                }
            }
            _ => self.contents(entry).map(Some),
        }
    }
}

pub(crate) fn as_text(entry: &Item, bytes: &Secret) -> Result<zeroize::Zeroizing<String>, Error> {
    document::decode(&bytes.0).map_err(|error| entry.invalid(Invalid::new(error.message)))
}

/// A file of text, however it was saved.
pub fn load_text(path: &Path) -> Result<zeroize::Zeroizing<String>, Error> {
    document::load(path, "file", document::decode)
}

/// The keys in these identity files, and in the variable `HEARTH_AGE_KEY`.
pub fn load_age_keys(files: &[PathBuf]) -> Result<AgeKeys, Error> {
    let mut keys = AgeKeys::default();
    let error = |message| Error { path: None, line: None, message };
    if let Some(text) = std::env::var(AGE_KEY).ok().filter(|text| !text.is_empty()) {
        keys.add_file(&text).map_err(|cause| error(format!("cannot use {AGE_KEY}: {cause}")))?;
    }
    for path in files {
        keys.add_file(&load_text(path)?)
            .map_err(|cause| error(format!("cannot use {}: {cause}", path.display())))?;
    }
    Ok(keys)
}
