//! What a context keeps in order to get its next ID token.

use std::path::{Path, PathBuf};

use hearth_terminal::Failure;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::client::context::{Context, SSO, read_json, write_json};

/// It has no `Debug`, so the refresh token cannot reach a log.
#[derive(Serialize, Deserialize)]
pub struct SavedLogin {
    /// The refresh token is sent to no other provider, whatever the cluster later names.
    pub issuer: String,
    pub client_id: String,
    pub refresh_token: Option<Zeroizing<String>>,
    pub id_token_file: Option<PathBuf>,
}

impl SavedLogin {
    pub fn load(context: &Context) -> Result<Option<Self>, Failure> {
        read_json(&context.path(SSO))
    }

    pub fn save(&self, context: &Context) -> Result<(), Failure> {
        write_json(&context.path(SSO), self)
    }
}

/// A file's absolute path, unless it is a pipe or a descriptor, which cannot be read again. Links stay as they are, since a
/// job's token is often replaced by turning one.
pub fn lasting_path(file: &Path) -> Option<PathBuf> {
    let is_descriptor = |path: &Path| {
        ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|place| path.starts_with(place))
    };
    std::path::absolute(file).ok().filter(|path| path.is_file() && !is_descriptor(path))
}

pub fn read_id_token(file: &Path) -> Result<Zeroizing<String>, Failure> {
    // Every JWT starts so. The errors below would print it.
    if file.to_string_lossy().starts_with("eyJ") && !file.exists() {
        return Err(Failure::invalid("--id-token takes the name of a file, and not the token"));
    }
    let name = file.display();
    let bytes = hearth_files::read(file)?;
    let bytes = bytes.ok_or_else(|| Failure::invalid(format!("there is no file {name}")))?;
    let text =
        std::str::from_utf8(&bytes).unwrap_or_default().trim_start_matches('\u{feff}').trim();
    let is_jwt = text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c));
    if !is_jwt || !(1..=hearth_oidc::MAX_TOKEN_BYTES).contains(&text.len()) {
        return Err(Failure::invalid(format!("{name} must have one ID token, and nothing else")));
    }
    Ok(Zeroizing::new(text.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_one_login_is_saved_as_it_was() {
        let context = |dir: &Path| Context { name: Default::default(), dir: dir.into() };
        let golden = context(&Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/context-1-sso"));
        let dir = tempfile::tempdir().unwrap();
        let copy = context(dir.path());
        SavedLogin::load(&golden).unwrap().unwrap().save(&copy).unwrap();
        assert_eq!(
            std::fs::read(copy.path(SSO)).unwrap(),
            std::fs::read(golden.path(SSO)).unwrap()
        );
        copy.remove().unwrap();
        assert!(!dir.path().exists());
    }
}
