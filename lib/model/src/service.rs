//! A program that the cluster runs on the nodes that match.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::config::duration_as_text;
use crate::text::{named_enum, quoted};
use crate::{
    FileName, Invalid, Labels, Role, Selector, check_certificate_lifetime, format_duration,
    serde_as_text,
};

/// A service's command, environment, files and secrets together.
pub const MAX_BYTES: usize = 128 << 10;
/// Of each of arguments, variables, files and secrets.
pub const MAX_ENTRIES: usize = 256;
pub const MAX_BATCH: u32 = 1000;
/// What Hearth itself puts into a service's run directory.
pub const OWN_FILES: [&str; 5] = ["ca.pem", "cert.pem", "key.pem", "node.json", "secrets"];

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
        }
    }

    /// `labels` are those that were granted: a node gets no secret by its own word.
    pub fn selects(&self, roles: &BTreeSet<Role>, labels: &Labels) -> bool {
        self.role.as_ref().is_none_or(|role| roles.contains(role))
            && self.selector.as_ref().is_none_or(|selector| selector.matches(labels))
    }

    pub fn check(&self) -> Result<(), Invalid> {
        let fault = |words: String| Err(Invalid::new(words));
        if self.command.first().is_none_or(String::is_empty) {
            return fault("command names no program".into());
        }
        if self.role.is_none() && self.selector.is_none() {
            return fault(
                "there is neither a role nor a selector; selector = \"\" means every node".into(),
            );
        }
        self.environment.keys().try_for_each(|name| check_variable(name))?;
        let texts = || self.command.iter().chain(self.environment.values());
        if texts().any(|text| text.contains('\0')) {
            return fault("a command or a variable cannot hold a zero byte".into());
        }
        texts().chain(self.files.values()).try_for_each(|text| check_references(text))?;
        if let Some(name) = self.files.keys().find(|name| OWN_FILES.contains(&name.as_str())) {
            return fault(format!("Hearth itself writes {name}; give the file another name"));
        }
        let counts =
            [self.command.len(), self.environment.len(), self.files.len(), self.secrets.len()];
        counts.into_iter().try_for_each(check_count)?;
        let selector = self.selector.as_ref().map(ToString::to_string);
        let texts = texts().chain(self.environment.keys()).chain(self.files.values());
        let secrets = self.secrets.values().map(|secret| secret.0.len());
        // A control character takes six bytes in the store.
        let weigh = |text: &String| text.len() + 5 * text.matches(is_rare_control).count();
        check_size(texts.chain(&selector).map(weigh).chain(secrets).sum())?;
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
        Ok(fact) => Err(Invalid::new(format!("Hearth itself sets {fact}"))),
        Err(_) => Ok(()),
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
