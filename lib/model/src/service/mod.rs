//! A program that the cluster runs on the nodes that match.

mod job;
mod limits;
mod overrides;
mod probe;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

pub use job::{Job, JobRun, Schedule, Zone};
pub use limits::Limits;
pub use overrides::{MAX_OVERRIDES, Override};
pub use probe::{Check, Probe};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::artifact::ArtifactName;
use crate::config::duration_as_text;
use crate::text::{named_enum, quoted};
use crate::{
    FileName, Invalid, Labels, Role, Selector, ServiceName, check_certificate_lifetime,
    format_duration, serde_as_text,
};

/// A service's command, environment, files and secrets together.
pub const MAX_BYTES: usize = 128 << 10;
/// Of each of arguments, variables, files and secrets.
pub const MAX_ENTRIES: usize = 256;
pub const MAX_BATCH: u32 = 1000;
/// What Hearth itself puts into a service's run directory.
pub const OWN_FILES: [&str; 5] = ["ca.pem", "cert.pem", "key.pem", "node.json", "secrets"];

/// The directory that Hearth adds there for a service that uses others.
pub const PEERS_DIR: &str = "peers";
pub const MAX_USES: usize = 16;
/// Rises when services gain keys that an earlier release would ignore. Release 0.1.0 has level 0.
pub const LEVEL: u32 = 1;

const MAX_WAIT: Duration = Duration::from_hours(1);

named_enum! {
    /// What a service is told of its place, as a variable and by `$(NAME)`.
    Fact, "one of Hearth's variables" {
        Service = "HEARTH_SERVICE",
        Domain = "HEARTH_DOMAIN",
        NodeId = "HEARTH_NODE_ID",
        NodeName = "HEARTH_NODE_NAME",
        NodeAddress = "HEARTH_NODE_ADDRESS",
        NodeLabels = "HEARTH_NODE_LABELS",
        PodCidrs = "HEARTH_POD_CIDRS",
        DataDir = "HEARTH_DATA_DIR",
        RunDir = "HEARTH_RUN_DIR",
        /// Only a service with an artifact has it.
        ArtifactDir = "HEARTH_ARTIFACT_DIR",
    }
}

named_enum! {
    /// What a rollout does when its revision fails on a node.
    OnFailure, "a choice for on_failure" {
        Halt = "halt",
        RollBack = "roll-back",
    }
}

named_enum! {
    KeyType, "a type of key" {
        Ed25519 = "ed25519",
        P256 = "p256",
    }
}

named_enum! {
    ReloadSignal, "a reload signal" {
        Hup = "SIGHUP",
        Usr1 = "SIGUSR1",
        Usr2 = "SIGUSR2",
    }
}

named_enum! {
    /// How a service is doing on one node, by that node's word.
    ServiceState, "a service's state" {
        Starting = "starting",
        /// It has stayed up for as long as its declaration asks.
        Running = "running",
        /// It has ended, and has not stayed up since.
        Failing = "failing",
        /// A job that waits for its time.
        Scheduled = "scheduled",
        /// A job whose one run has succeeded.
        Succeeded = "succeeded",
    }
}

impl ServiceState {
    /// Whether the service does all that it should.
    pub fn is_good(self) -> bool {
        !matches!(self, Self::Starting | Self::Failing)
    }
}

/// What is declared of a service. One from outside must pass [`Self::check`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Service {
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// `None` means `nobody`, or the daemon's own user if that is not root.
    pub user: Option<Account>,
    pub role: Option<Role>,
    pub selector: Option<Selector>,
    pub files: BTreeMap<FileName, String>,
    pub secrets: BTreeMap<FileName, Secret>,
    pub reload_signal: Option<ReloadSignal>,
    /// Zero means the cluster's.
    #[serde(with = "duration_as_text")]
    pub certificate_lifetime: Duration,
    /// How many nodes take a change at a time. `None` means a tenth of them.
    pub batch: Option<u32>,
    #[serde(with = "duration_as_text")]
    pub healthy_after: Duration,
    #[serde(with = "duration_as_text")]
    pub stop_timeout: Duration,
    /// Its files, which are unpacked at [`Fact::ArtifactDir`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact: Option<ArtifactName>,
    /// The container image that is its root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<ArtifactName>,
    /// These nodes take a change first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub canary: Option<Selector>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub on_failure: OnFailure,
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_type: KeyType,
    /// The services whose nodes it is told of.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub uses: BTreeSet<ServiceName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<Job>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub probe: Option<Probe>,
    #[serde(default, skip_serializing_if = "Limits::is_empty")]
    pub limits: Limits,
    /// Later ones win.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overrides: Vec<Override>,
    /// A deployer has applied it, so it runs neither as root nor as any of the machine's users.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unprivileged: bool,
}

#[expect(clippy::derivable_impls, reason = "the macro that makes the type derives no default")]
impl Default for OnFailure {
    fn default() -> Self {
        Self::Halt
    }
}

#[expect(clippy::derivable_impls, reason = "the macro that makes the type derives no default")]
impl Default for KeyType {
    fn default() -> Self {
        Self::Ed25519
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// `USER` or `USER:GROUP`, each a name or a number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account(String);

/// A secret's bytes, stored as base64.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub Zeroizing<Vec<u8>>);

impl Service {
    pub fn new(command: Vec<String>) -> Self {
        Self {
            command,
            environment: BTreeMap::new(),
            user: None,
            role: None,
            selector: None,
            files: BTreeMap::new(),
            secrets: BTreeMap::new(),
            reload_signal: None,
            certificate_lifetime: Duration::ZERO,
            batch: None,
            healthy_after: Duration::from_secs(5),
            stop_timeout: Duration::from_secs(10),
            artifact: None,
            image: None,
            canary: None,
            on_failure: OnFailure::default(),
            key_type: KeyType::default(),
            uses: BTreeSet::new(),
            job: None,
            probe: None,
            limits: Limits::default(),
            overrides: Vec::new(),
            unprivileged: false,
        }
    }

    /// The [`LEVEL`] that a curator needs to keep it whole.
    pub fn level(&self) -> u32 {
        let rolls_out_anew = self.canary.is_some() || self.on_failure != OnFailure::Halt;
        self.node_level().max((rolls_out_anew || !self.overrides.is_empty()).into())
    }

    /// The [`LEVEL`] that a node needs to run it.
    pub fn node_level(&self) -> u32 {
        let is_released = self.artifacts().next().is_none()
            && self.key_type == KeyType::Ed25519
            && self.uses.is_empty()
            && self.job.is_none()
            && self.probe.is_none()
            && self.limits.is_empty()
            && !self.unprivileged;
        (!is_released).into()
    }

    /// The service without where it runs and how it rolls out, which are no matter to its process.
    pub fn essence(&self) -> Self {
        let (mut service, plain) = (self.clone(), Self::new(Vec::new()));
        (service.role, service.selector, service.canary) = (None, None, None);
        (service.batch, service.healthy_after, service.on_failure) =
            (None, plain.healthy_after, plain.on_failure);
        service.certificate_lifetime = plain.certificate_lifetime;
        service
    }

    /// Its artifact and its image.
    pub fn artifacts(&self) -> impl Iterator<Item = &ArtifactName> {
        self.artifact.iter().chain(&self.image)
    }

    /// `labels` are those that were granted: a node gets no secret by its own word.
    pub fn selects(&self, roles: &BTreeSet<Role>, labels: &Labels) -> bool {
        self.role.as_ref().is_none_or(|role| roles.contains(role))
            && self.selector.as_ref().is_none_or(|selector| selector.matches(labels))
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let fault = |words: String| Err(Invalid::new(words));
        if self.command.first().map_or(self.image.is_none(), String::is_empty) {
            return fault("command names no program".into());
        }
        if self.role.is_none() && self.selector.is_none() {
            return fault(
                "there is neither a role nor a selector; selector = \"\" means every node".into(),
            );
        }
        if self.uses.len() > MAX_USES || self.overrides.len() > MAX_OVERRIDES {
            return fault(format!(
                "a service has at most {MAX_USES} uses, and {MAX_OVERRIDES} overrides"
            ));
        }
        if self.job.is_some() && (self.probe.is_some() || self.reload_signal.is_some()) {
            return fault("a service with a schedule has no probe and no reload_signal".into());
        }
        if self.canary.is_some() && self.job.as_ref().is_some_and(|job| !job.is_once()) {
            return fault("a rollout does not wait for a schedule's next time, so a canary would catch nothing; remove canary".into());
        }
        self.check_contents()?;
        self.job.iter().try_for_each(Job::check)?;
        self.probe.iter().try_for_each(Probe::check)?;
        self.limits.check()?;
        if self.batch.is_some_and(|batch| !(1..=MAX_BATCH).contains(&batch)) {
            return fault(format!("batch is from 1 to {MAX_BATCH}"));
        }
        if self.healthy_after.max(self.stop_timeout) > MAX_WAIT {
            let most = format_duration(MAX_WAIT);
            return fault(format!("healthy_after and stop_timeout are at most {most}"));
        }
        Some(self.certificate_lifetime)
            .filter(|lifetime| !lifetime.is_zero())
            .map_or(Ok(()), check_certificate_lifetime)
    }

    /// Checks the texts, files and secrets, with those of every override.
    fn check_contents(&self) -> Result<(), Invalid> {
        let fault = |words: String| Err(Invalid::new(words));
        let more = || self.overrides.iter();
        let variables = || self.environment.iter().chain(more().flat_map(|one| &one.environment));
        let files = || self.files.iter().chain(more().flat_map(|one| &one.files));
        let secrets = || self.secrets.iter().chain(more().flat_map(|one| &one.secrets));
        let probe = self.probe.as_ref().map_or(&[][..], |probe| probe.check.texts());
        let words = || self.command.iter().chain(probe).chain(variables().map(|(_, value)| value));
        let texts = || words().chain(files().map(|(_, text)| text));

        variables().try_for_each(|(name, _)| check_variable(name))?;
        if words().any(|text| text.contains('\0')) {
            return fault("a command or a variable cannot hold a zero byte".into());
        }
        texts().try_for_each(|text| check_references(text))?;
        let dir = Fact::ArtifactDir;
        if self.artifact.is_none() && texts().any(|text| text.contains(&format!("$({dir})"))) {
            return fault(format!("$({dir}) needs an artifact; write artifact = \"NAME\""));
        }
        if self.artifact.is_some() && variables().any(|(name, _)| name == dir.as_str()) {
            return fault(format!("Hearth itself sets {dir}"));
        }
        let is_own =
            |name: &str| OWN_FILES.contains(&name) || name == PEERS_DIR && !self.uses.is_empty();
        if let Some((name, _)) = files().find(|(name, _)| is_own(name.as_str())) {
            return fault(format!("Hearth itself writes {name}; give the file another name"));
        }
        let counts = [
            self.command.len(),
            probe.len(),
            variables().map(|(name, _)| name).collect::<BTreeSet<_>>().len(),
            files().map(|(name, _)| name).collect::<BTreeSet<_>>().len(),
            secrets().map(|(name, _)| name).collect::<BTreeSet<_>>().len(),
        ];
        counts.into_iter().try_for_each(check_count)?;

        // A control character takes six bytes in the store.
        let weigh = |text: &String| text.len() + 5 * text.matches(is_rare_control).count();
        let selectors =
            self.selector.iter().chain(&self.canary).chain(more().map(|one| &one.selector));
        let names = more().flat_map(|one| one.files.keys().chain(one.secrets.keys()));
        let sizes = (texts().chain(variables().map(|(name, _)| name)).map(weigh))
            .chain(selectors.map(|selector| selector.to_string().len()))
            .chain(names.map(|name| name.as_str().len()))
            .chain(secrets().map(|(_, secret)| secret.0.len()));
        check_size(sizes.sum())
    }
}

/// Replaces each `$(HEARTH_…)` by its value. Nothing else is touched, and no value is read again.
pub fn expand(text: &str, value: impl Fn(Fact) -> String) -> String {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, name, after)) = next_reference(rest) {
        expanded += before;
        expanded += &name.parse().map_or_else(|_| format!("$({name})"), &value);
        rest = after;
    }
    expanded + rest
}

/// How long [`expand`] would make a text, by the `length` of each value.
pub fn expanded_len(mut text: &str, length: impl Fn(Fact) -> usize) -> usize {
    let mut total = 0;
    while let Some((before, name, after)) = next_reference(text) {
        total += before.len() + name.parse().map_or(name.len() + "$()".len(), &length);
        text = after;
    }
    total + text.len()
}

/// Checks a count against [`MAX_ENTRIES`].
pub fn check_count(count: usize) -> Result<(), Invalid> {
    if count > MAX_ENTRIES {
        return Err(Invalid::new(format!(
            "a service has at most {MAX_ENTRIES} each of arguments, variables, files and secrets"
        )));
    }
    Ok(())
}

/// Checks a size against [`MAX_BYTES`].
pub fn check_size(bytes: usize) -> Result<(), Invalid> {
    if bytes > MAX_BYTES {
        return Err(Invalid::new(format!(
            "a service's command, variables, files and secrets have at most {} KiB together",
            MAX_BYTES >> 10
        )));
    }
    Ok(())
}

pub fn check_references(mut text: &str) -> Result<(), Invalid> {
    while let Some((_, name, after)) = next_reference(text) {
        name.parse::<Fact>()?;
        text = after;
    }
    Ok(())
}

pub fn check_variable(name: &str) -> Result<(), Invalid> {
    if name.is_empty() || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_.-".contains(&c)) {
        // What is wrongly there may be NAME=secret.
        let shown = quoted(name.split('=').next().unwrap_or_default());
        return Err(Invalid::new(format!(
            "{shown} cannot name a variable: use letters, digits, '_', '.' and '-'"
        )));
    }
    match name.parse::<Fact>() {
        // A service with no artifact has always been free to set that one.
        Ok(Fact::ArtifactDir) | Err(_) => Ok(()),
        Ok(fact) => Err(Invalid::new(format!("Hearth itself sets {fact}"))),
    }
}

fn is_rare_control(c: char) -> bool {
    c.is_ascii_control() && !matches!(c, '\n' | '\t' | '\r')
}

/// What stands before the first reference, its name, and what follows it.
fn next_reference(text: &str) -> Option<(&str, &str, &str)> {
    text.match_indices("$(HEARTH_").find_map(|(start, _)| {
        let inner = &text[start + 2..];
        let length = inner.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?;
        Some((&text[..start], &inner[..length], inner[length..].strip_prefix(')')?))
    })
}

impl Account {
    pub fn user(&self) -> &str {
        self.0.split(':').next().unwrap_or_default()
    }

    pub fn group(&self) -> Option<&str> {
        Some(self.0.split_once(':')?.1)
    }

    pub fn is_root(&self) -> bool {
        self.user() == "root" || self.user().parse() == Ok(0)
    }
}

impl FromStr for Account {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_name = |part: &str| {
            (1..=64).contains(&part.len())
                && part.bytes().all(|c| c.is_ascii_alphanumeric() || b"_.-@$".contains(&c))
        };
        if text.trim().splitn(2, ':').all(is_name) {
            return Ok(Self(text.trim().into()));
        }
        let rule = "write USER or USER:GROUP, each a name or a number";
        Err(Invalid::new(format!("{} is not a user: {rule}", quoted(text))))
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Account);

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Zeroizing::new(bytes))
    }
}

impl Serialize for Secret {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&Zeroizing::new(data_encoding::BASE64.encode(&self.0)))
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let text = Zeroizing::new(String::deserialize(from)?);
        let bytes = data_encoding::BASE64.decode(text.as_bytes());
        bytes.map(Self::from).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hearths_own_references_are_expanded_and_only_once() {
        let text = "$(date) ${HEARTH_DOMAIN} $(HEARTH_X y) é$(HEARTH_DOMAIN)/$(HEARTH_DOMAIN";
        check_references(text).unwrap();
        assert_eq!(
            expand(text, |_| "$(HEARTH_SERVICE)".into()),
            "$(date) ${HEARTH_DOMAIN} $(HEARTH_X y) é$(HEARTH_SERVICE)/$(HEARTH_DOMAIN"
        );
        assert_eq!(expanded_len(text, |_| 3), expand(text, |_| "abc".into()).len());
        assert!(check_references("$(HEARTH_DOMAIN) $(HEARTH_DOMIAN)").is_err());
    }

    #[test]
    fn a_role_and_a_selector_must_both_hold() {
        let mut service = Service::new(vec!["true".into()]);
        (service.role, service.selector) = ("web".parse().ok(), "zone=a".parse().ok());
        let (roles, labels) = (["web".parse().unwrap()].into(), "zone=a".parse().unwrap());
        assert!(service.selects(&roles, &labels));
        assert!(!service.selects(&BTreeSet::new(), &labels));
        assert!(!service.selects(&roles, &Labels::default()));
    }
}
