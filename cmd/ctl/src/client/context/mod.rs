//! Contexts: a folder for each cluster, with the keys to it. `docs/formats.md` describes the files.
//!
//! A key is only ever written where there is none. A key that is rotated is moved, and kept. A CA is replaced only
//! by following the cluster's successions.

pub mod job;
mod rotation;

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use hearth_model::{Address, CaPin, ClusterId, Invalid, Reason, RosterVersion};
use hearth_pki::succession::Anchor;
use hearth_pki::{CaBundle, Certificate, ClaimSecret, PrivateKey, RecoveryKey, RecoveryPublicKey};
use hearth_terminal::Failure;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub const OWNER_KEY: &str = "owner.key";
pub const RECOVERY_KEY: &str = "recovery.key";
pub const CLAIM_SECRET: &str = "claim.secret";
pub const CA: &str = "ca.pem";
pub const CLIENT_KEY: &str = "client.key";
const CLIENT_CERTIFICATE: &str = "client.pem";
const NOTES: &str = "context.json";
pub const SSO: &str = "sso.json";
const FILES: [&str; 8] =
    [OWNER_KEY, RECOVERY_KEY, CLAIM_SECRET, CA, CLIENT_KEY, CLIENT_CERTIFICATE, NOTES, SSO];

/// A key that is to replace another has that one's name and this, until the cluster has taken it.
const NEXT: &str = ".next";
const RETIRED: &str = "retired";

/// Holds the current context's name. No context's name starts with a dot.
const CURRENT: &str = ".current";
/// Of every JSON file that `ctl` keeps.
const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContextName(String);

impl FromStr for ContextName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = text.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
        if !is_plain || text.len() > 128 || !text.starts_with(char::is_alphanumeric) {
            return Err(Invalid::new(
                "a context's name starts with a letter or a digit, and has only those and . _ - @",
            ));
        }
        Ok(Self(text.into()))
    }
}

impl Default for ContextName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl fmt::Display for ContextName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The folder that holds all contexts.
pub struct Contexts(PathBuf);

impl Contexts {
    pub fn find() -> Result<Self, Failure> {
        let dir = path_variable("HEARTH_CONFIG_DIR")
            .or_else(|| Some(base_dir("XDG_CONFIG_HOME", ".config")?.join("hearth")))
            .ok_or_else(|| Failure::failed("there is no home directory; set HEARTH_CONFIG_DIR"))?;
        Ok(Self(std::path::absolute(&dir).map_err(hearth_files::Error::at("find", &dir))?))
    }

    pub fn get(&self, name: ContextName) -> Context {
        Context { dir: self.0.join(&name.0), name }
    }

    /// The context that was asked for, or else the current one.
    pub fn chosen(&self, asked: Option<&ContextName>) -> Result<Context, Failure> {
        Ok(self.get(asked.cloned().map_or_else(|| self.current(), Ok)?))
    }

    pub fn all(&self) -> Result<Vec<Context>, Failure> {
        let entries = hearth_files::list(&self.0)?;
        let names = entries.iter().filter_map(|path| path.file_name()?.to_str()?.parse().ok());
        Ok(names.map(|name| self.get(name)).filter(Context::exists).collect())
    }

    pub fn current(&self) -> Result<ContextName, Failure> {
        let name = read(&self.0.join(CURRENT), |text| String::from_utf8_lossy(text).trim().parse());
        Ok(name?.unwrap_or_default())
    }

    /// Makes a context that has just been set up the current one, unless it was named and there is another.
    pub fn adopt(&self, context: &Context, was_named: bool) -> Result<(), Failure> {
        if !was_named || !self.chosen(None).is_ok_and(|current| current.exists()) {
            self.make_current(&context.name)?;
        }
        Ok(())
    }

    /// Returns whether this is a change.
    pub fn make_current(&self, name: &ContextName) -> Result<bool, Failure> {
        let changed = self.current().ok().as_ref() != Some(name);
        if changed {
            hearth_files::replace(&self.0.join(CURRENT), format!("{name}\n").as_bytes())?;
        }
        Ok(changed)
    }

    /// Whether this is the place of one of a context's own files.
    pub fn owns(&self, file: &Path) -> Result<bool, Failure> {
        let place = |path: &Path| {
            let absent = || {
                Some(
                    std::path::absolute(path)
                        .ok()?
                        .parent()?
                        .canonicalize()
                        .ok()?
                        .join(path.file_name()?),
                )
            };
            path.canonicalize().ok().or_else(absent)
        };
        let is_it = |own: PathBuf| place(&own).is_some_and(|own| Some(own) == place(file));
        let has_it = |context: &Context| {
            let mut own = FILES
                .iter()
                .flat_map(|name| [context.path(name), context.path(&format!("{name}{NEXT}"))]);
            own.any(is_it)
                || place(file)
                    .zip(place(&context.path(RETIRED)))
                    .is_some_and(|(file, dir)| file.starts_with(dir))
        };
        Ok(self.all()?.iter().any(has_it))
    }
}

#[derive(Clone)]
pub struct Context {
    pub name: ContextName,
    pub dir: PathBuf,
}

/// What `ctl` has learned. None of it is secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    pub cluster_id: Option<ClusterId>,
    /// The highest seen.
    pub epoch: u64,
    /// The latest seen.
    #[serde(default, skip_serializing_if = "RosterVersion::is_unknown")]
    pub roster: RosterVersion,
    /// As the cluster last listed them.
    pub curators: Vec<Address>,
    /// The members' names, for when no curator can look one up.
    #[serde(default, skip_serializing_if = "std::collections::BTreeMap::is_empty")]
    pub member_names: std::collections::BTreeMap<hearth_model::NodeId, String>,
    /// Given to `takeownership`, the latest first.
    pub endpoints: Vec<Address>,
    /// Kept so that `init` makes no second recovery key once the first has been moved offline.
    pub recovery_recipient: Option<RecoveryPublicKey>,
    /// The one before it, so that repeating a rotation that has worked is no error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced_recipient: Option<RecoveryPublicKey>,
    /// How far it has followed the cluster's successions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub anchor: Option<Arc<Anchor>>,
}

impl Notes {
    /// The anchor, unless someone has put other CAs in `ca.pem` since it was saved.
    pub fn anchor_for(&self, cas: &CaBundle) -> Option<Arc<Anchor>> {
        self.anchor
            .clone()
            .filter(|anchor| cas.pins().iter().all(|pin| anchor.known_pins().contains(pin)))
    }
}

impl Context {
    pub fn exists(&self) -> bool {
        FILES.iter().any(|name| self.path(name).symlink_metadata().is_ok())
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.dir.join(file)
    }

    pub fn owner_key(&self) -> Result<Option<PrivateKey>, Failure> {
        read(&self.path(OWNER_KEY), PrivateKey::from_pem)
    }

    pub fn owner_key_or_new(&self) -> Result<PrivateKey, Failure> {
        self.keep(OWNER_KEY, PrivateKey::generate().to_pem().as_bytes(), PrivateKey::from_pem)
    }

    pub fn client_key_or_new(&self) -> Result<PrivateKey, Failure> {
        if let Some(key) = job::key_of(self) {
            return Ok(key);
        }
        self.keep(CLIENT_KEY, PrivateKey::generate().to_pem().as_bytes(), PrivateKey::from_pem)
    }

    pub fn recovery_key(&self) -> Result<Option<RecoveryKey>, Failure> {
        read(&self.path(RECOVERY_KEY), RecoveryKey::from_file)
    }

    pub fn recovery_key_or_new(&self) -> Result<RecoveryKey, Failure> {
        let new = RecoveryKey::generate().to_file();
        self.keep(RECOVERY_KEY, new.as_bytes(), RecoveryKey::from_file)
    }

    pub fn claim_secret(&self) -> Result<Option<ClaimSecret>, Failure> {
        read(&self.path(CLAIM_SECRET), parse_claim_secret)
    }

    pub fn claim_secret_or_new(&self) -> Result<ClaimSecret, Failure> {
        let new = zeroize::Zeroizing::new(format!("{}\n", ClaimSecret::generate().expose()));
        self.keep(CLAIM_SECRET, new.as_bytes(), parse_claim_secret)
    }

    pub fn cas(&self) -> Result<Option<CaBundle>, Failure> {
        read(&self.path(CA), parse_cas)
    }

    /// The context's CAs, which are these only if it had none.
    pub fn cas_or(&self, cas: &CaBundle) -> Result<CaBundle, Failure> {
        self.keep(CA, cas.to_pem().as_bytes(), parse_cas)
    }

    /// Those of its CAs, and of the CAs that those have replaced.
    pub fn known_pins(&self) -> Result<Vec<CaPin>, Failure> {
        let cas = self.cas()?.unwrap_or_default();
        let anchor = self.notes()?.anchor_for(&cas).filter(|_| cas != CaBundle::default());
        Ok(anchor.map_or_else(|| cas.pins(), |anchor| anchor.known_pins()))
    }

    /// The notes go first, since they can outdate `ca.pem`, and `ca.pem` cannot outdate them.
    pub fn save_anchor(&self, anchor: &Arc<Anchor>) -> Result<(), Failure> {
        self.change_notes(|notes| notes.anchor = Some(anchor.clone()))?;
        if self.cas()? != Some(anchor.cas()) {
            hearth_files::replace(&self.path(CA), anchor.cas().to_pem().as_bytes())?;
        }
        Ok(())
    }

    /// A damaged certificate counts as none, since another can be issued.
    pub fn client_certificate(&self) -> Result<Option<Certificate>, Failure> {
        let pem = hearth_files::read(&self.path(CLIENT_CERTIFICATE))?;
        Ok(pem.and_then(|pem| Certificate::all_from_pem(&pem).ok()?.into_iter().next()))
    }

    pub fn save_client_certificate(&self, certificate: &Certificate) -> Result<(), Failure> {
        Ok(hearth_files::replace(&self.path(CLIENT_CERTIFICATE), certificate.to_pem().as_bytes())?)
    }

    pub fn notes(&self) -> Result<Notes, Failure> {
        Ok(read_json(&self.path(NOTES))?.unwrap_or_default())
    }

    pub fn change_notes(&self, change: impl FnOnce(&mut Notes)) -> Result<(), Failure> {
        let before = self.notes()?;
        let mut notes = before.clone();
        change(&mut notes);
        if notes == before { Ok(()) } else { write_json(&self.path(NOTES), &notes) }
    }

    /// Puts addresses that the user has given before those that the context has.
    pub fn note_endpoints(&self, given: &[Address]) -> Result<(), Failure> {
        self.change_notes(|notes| {
            notes.endpoints.retain(|known| !given.contains(known));
            notes.endpoints.splice(..0, given.iter().cloned());
            notes.endpoints.truncate(Address::MAX_LISTED);
        })
    }

    /// Removes the context's own files, and its folder if nothing else is in it.
    pub fn remove(&self) -> Result<(), Failure> {
        FILES
            .iter()
            .chain([&RETIRED])
            .try_for_each(|name| hearth_files::remove(&self.path(name)).map(drop))?;
        let _ = std::fs::remove_dir(&self.dir);
        Ok(())
    }

    /// The error for a context that cannot reach a cluster yet.
    pub fn not_ready(&self) -> Failure {
        let name = &self.name;
        let message = if self.exists() {
            format!(
                "context {name} has no cluster yet; run `ctl takeownership --endpoint ADDR`, or finish `ctl login`"
            )
        } else {
            format!(
                "there is no context {name} in {}; see `ctl context list`, or start with `ctl \
                 init --out FILE` or `ctl dev up`",
                self.dir.parent().unwrap_or(&self.dir).display()
            )
        };
        Failure::new(Reason::NotFound, message)
    }

    /// The error for a cluster that is not the context's own.
    pub fn has_other_ca(&self) -> Failure {
        let message = format!(
            "context {} already has a cluster, with another CA, and trusts only that CA; use another --context",
            self.name
        );
        Failure::new(Reason::Conflict, message)
    }

    /// What is in a file, after `new` has been written there if there was none.
    fn keep<T>(&self, file: &str, new: &[u8], parse: Parse<T>) -> Result<T, Failure> {
        let path = self.path(file);
        if let Some(value) = read(&path, parse)? {
            return Ok(value);
        }
        hearth_files::create_dir(&self.dir)?;
        hearth_files::create(&path, new)?;
        read(&path, parse)?.ok_or_else(|| Failure::failed(format!("{} has gone", path.display())))
    }
}

type Parse<T> = fn(&[u8]) -> Result<T, Invalid>;

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Failure> {
    read(path, |json| {
        let damaged = |error| Invalid::new(format!("it is damaged ({error})"));
        let value: serde_json::Value = serde_json::from_slice(json).map_err(damaged)?;
        match value["version"].as_u64() {
            Some(VERSION) => serde_json::from_value(value).map_err(damaged),
            Some(other) if other > VERSION => Err(Invalid::new(format!(
                "it has format version {other}, which is newer than this release; upgrade ctl"
            ))),
            _ => Err(Invalid::new("it is damaged (it has no format version)")),
        }
    })
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Failure> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u64,
        #[serde(flatten)]
        value: T,
    }
    let json = serde_json::to_string_pretty(&Versioned { version: VERSION, value });
    Ok(hearth_files::replace(path, (json.map_err(Failure::failed)? + "\n").as_bytes())?)
}

/// An XDG base directory.
pub fn base_dir(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = path_variable(variable).filter(|dir| dir.is_absolute());
    named.or_else(|| Some(std::env::home_dir()?.join(in_home)))
}

pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn read<T>(path: &Path, parse: Parse<T>) -> Result<Option<T>, Failure> {
    let parsed = hearth_files::read(path)?.map(|contents| parse(&contents)).transpose();
    parsed.map_err(|cause| Failure::failed(format!("cannot use {}: {cause}", path.display())))
}

fn parse_claim_secret(text: &[u8]) -> Result<ClaimSecret, Invalid> {
    String::from_utf8_lossy(text).trim_start_matches('\u{feff}').parse()
}

fn parse_cas(pem: &[u8]) -> Result<CaBundle, Invalid> {
    Ok(Certificate::all_from_pem(pem)?.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `golden/context-1` never changes: a later format gets a folder of its own.
    #[test]
    fn a_version_one_context_opens_whole() {
        let contexts = Contexts(Path::new(env!("CARGO_MANIFEST_DIR")).join("golden"));
        let context = contexts.get("context-1".parse().unwrap());
        let (cas, notes) = (context.cas().unwrap().unwrap(), context.notes().unwrap());
        let claims = cas.verify_client(&context.client_certificate().unwrap().unwrap()).unwrap();
        assert_eq!(claims.key, context.client_key_or_new().unwrap().public());
        assert!(
            context.owner_key().unwrap().is_some() && context.claim_secret().unwrap().is_some()
        );
        assert_eq!(
            notes.recovery_recipient,
            Some(context.recovery_key().unwrap().unwrap().public())
        );

        let copy = tempfile::NamedTempFile::new().unwrap();
        write_json(copy.path(), &notes).unwrap();
        assert_eq!(
            std::fs::read(copy.path()).unwrap(),
            std::fs::read(context.path(NOTES)).unwrap()
        );
    }

    #[test]
    fn a_context_keeps_the_latest_roster() {
        let contexts = Contexts(Path::new(env!("CARGO_MANIFEST_DIR")).join("golden"));
        let notes = contexts.get("context-1-roster".parse().unwrap()).notes().unwrap();
        assert_eq!(notes.roster, RosterVersion { epoch: 1, generation: 9 });
    }

    #[test]
    fn a_newer_file_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        let context = Context { name: ContextName::default(), dir: dir.path().into() };
        std::fs::write(context.path(NOTES), r#"{"version": 2}"#).unwrap();
        let failure = context.change_notes(|notes| notes.epoch = 5).unwrap_err();
        assert!(format!("{failure:?}").contains("upgrade ctl"));
        assert_eq!(std::fs::read_to_string(context.path(NOTES)).unwrap(), r#"{"version": 2}"#);
    }

    #[test]
    fn a_name_cannot_leave_the_folder() {
        for bad in ["", ".", "..", "../x", "a/b", ".current", "-a", "a b", "a\n"] {
            assert!(bad.parse::<ContextName>().is_err(), "{bad:?}");
        }
    }
}
