//! The cluster's settings.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::oidc::OidcConfig;
use crate::remote::RemoteConfig;
use crate::text::quoted;
use crate::{
    Address, AttestationMode, Domain, Invalid, StorageMode, TpmMode, closest, format_duration,
    parse_duration,
};

const MIN_CERTIFICATE_LIFETIME: Duration = Duration::from_secs(5);
const MAX_CERTIFICATE_LIFETIME: Duration = Duration::from_hours(24 * 36_500);

/// Every curator has the whole log in memory.
const AUDIT_COUNTS: std::ops::RangeInclusive<u32> = 10..=500_000;

/// The keys of `[bootstrap.cluster]`, `ctl cluster config` and `ctl cluster configure`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClusterConfig {
    pub domain: Domain,
    /// Binds new nodes only.
    pub tpm: TpmMode,
    pub pcrs: Pcrs,
    /// The minimum for new nodes.
    pub storage: StorageMode,
    #[serde(with = "duration_as_text")]
    pub certificate_lifetime: Duration,
    /// Addresses to put in node files; empty means the members' own.
    pub endpoints: Vec<Address>,
    /// How often each member takes a backup; zero is never.
    #[serde(with = "duration_as_text", default = "default_backup_interval")]
    pub backup_interval: Duration,
    /// How many of them each member keeps.
    #[serde(default = "default_backup_count")]
    pub backup_count: u32,
    /// How long the audit log keeps an entry.
    #[serde(with = "duration_as_text", default = "default_audit_retention")]
    pub audit_retention: Duration,
    /// The most changes that it keeps.
    #[serde(default = "default_audit_count")]
    pub audit_count: u32,
    #[serde(default = "default_attestation")]
    pub attestation: AttestationMode,
    /// Nodes with the same value of this label are one site, and fetch artifacts from each other.
    #[serde(default = "default_site_label", skip_serializing_if = "is_default_site_label")]
    pub site_label: String,
    /// Boxed, since most clusters do not use it.
    #[serde(default, skip_serializing_if = "OidcConfig::is_default")]
    pub oidc: Box<OidcConfig>,
    #[serde(default, skip_serializing_if = "RemoteConfig::is_default")]
    pub remote: Box<RemoteConfig>,
}

const DEFAULT_SITE_LABEL: &str = "topology.kubernetes.io/zone";

fn default_site_label() -> String {
    DEFAULT_SITE_LABEL.into()
}

fn is_default_site_label(label: &str) -> bool {
    label == DEFAULT_SITE_LABEL
}

fn default_attestation() -> AttestationMode {
    AttestationMode::Report
}

fn default_audit_retention() -> Duration {
    Duration::from_hours(90 * 24)
}

fn default_audit_count() -> u32 {
    50_000
}

fn default_backup_interval() -> Duration {
    Duration::from_hours(1)
}

fn default_backup_count() -> u32 {
    24
}

impl Default for ClusterConfig {
    fn default() -> Self {
        Self {
            domain: Domain::default(),
            tpm: TpmMode::BestEffort,
            pcrs: Pcrs([7].into()),
            storage: StorageMode::Secrets,
            certificate_lifetime: Duration::from_hours(24),
            endpoints: Vec::new(),
            backup_interval: default_backup_interval(),
            backup_count: default_backup_count(),
            audit_retention: default_audit_retention(),
            audit_count: default_audit_count(),
            attestation: default_attestation(),
            site_label: default_site_label(),
            oidc: Box::default(),
            remote: Box::default(),
        }
    }
}

impl ClusterConfig {
    pub const KEYS: &[&str] = &[
        "domain",
        "tpm",
        "pcrs",
        "storage",
        "certificate_lifetime",
        "endpoints",
        "backup_interval",
        "backup_count",
        "audit_retention",
        "audit_count",
        "attestation",
        "site_label",
        "oidc_issuer",
        "oidc_client_id",
        "oidc_groups_claim",
        "oidc_name_claim",
        "oidc_scopes",
        "oidc_ca",
        "oidc_certificate_lifetime",
        "backup_url",
        "backup_url_count",
        "backup_access_key",
        "backup_secret_key",
        "backup_ca",
        "log_url",
        "log_authorization",
        "log_ca",
    ];

    /// Each of [`Self::KEYS`], with its value as [`Self::set`] takes it. The secrets are among them.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let pcrs: Vec<_> = self.pcrs.iter().map(|index| index.to_string()).collect();
        let endpoints: Vec<_> = self.endpoints.iter().map(ToString::to_string).collect();
        let own = [
            ("domain", self.domain.to_string()),
            ("tpm", self.tpm.to_string()),
            ("pcrs", pcrs.join(",")),
            ("storage", self.storage.to_string()),
            ("certificate_lifetime", format_duration(self.certificate_lifetime)),
            ("endpoints", endpoints.join(",")),
            ("backup_interval", format_duration(self.backup_interval)),
            ("backup_count", self.backup_count.to_string()),
            ("audit_retention", format_duration(self.audit_retention)),
            ("audit_count", self.audit_count.to_string()),
            ("attestation", self.attestation.to_string()),
            ("site_label", self.site_label.clone()),
        ];
        own.into_iter().chain(self.oidc.settings()).chain(self.remote.settings())
    }

    /// Sets one key from text. A list is `a,b` or `["a", "b"]`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Invalid> {
        let mut next = self.clone();
        let scalar = value.trim().trim_matches('"');
        match key {
            "domain" => next.domain = scalar.parse()?,
            "tpm" => next.tpm = scalar.parse()?,
            "storage" => next.storage = scalar.parse()?,
            "certificate_lifetime" => next.certificate_lifetime = parse_duration(scalar)?,
            "backup_interval" => next.backup_interval = parse_duration(scalar)?,
            "backup_count" => next.backup_count = count(scalar)?,
            "audit_retention" => next.audit_retention = parse_duration(scalar)?,
            "attestation" => next.attestation = scalar.parse()?,
            "site_label" => next.site_label = scalar.into(),
            "audit_count" => next.audit_count = count(scalar)?,
            "endpoints" => {
                next.endpoints = items(value).map(str::parse).collect::<Result<_, _>>()?
            }
            "pcrs" => {
                let indices = items(value).map(|item| item.parse().map_err(|_| not_a_pcr(item)));
                next.pcrs = indices.collect::<Result<Vec<u32>, _>>()?.try_into()?;
            }
            _ if key.starts_with("oidc_") && Self::KEYS.contains(&key) => {
                next.oidc.set(key, scalar)?
            }
            _ if next.remote.set(key, scalar)? => {}
            _ => {
                let hint = match closest(key, Self::KEYS) {
                    Some(meant) => format!("did you mean {meant}?"),
                    None => format!("the settings are {}", Self::KEYS.join(", ")),
                };
                return Err(Invalid::new(format!("{} is not a setting; {hint}", quoted(key))));
            }
        }
        next.check()?;
        *self = next;
        Ok(())
    }

    /// Checks the limits that the fields' types do not.
    pub fn check(&self) -> Result<(), Invalid> {
        check_certificate_lifetime(self.certificate_lifetime)?;
        crate::labels::check_key(&self.site_label)?;
        if self.audit_retention < Duration::from_secs(1) {
            return Err(Invalid::new("the audit log keeps an entry for at least 1s"));
        }
        if !AUDIT_COUNTS.contains(&self.audit_count) {
            return Err(Invalid::new(format!(
                "the audit log keeps from {} to {} changes",
                AUDIT_COUNTS.start(),
                AUDIT_COUNTS.end()
            )));
        }
        if !self.backup_interval.is_zero() && self.backup_interval < Duration::from_secs(1) {
            return Err(Invalid::new("a backup interval is at least 1s, or 0 for no backups"));
        }
        if self.backup_count == 0 {
            return Err(Invalid::new("keep at least one backup; backup_interval = 0 takes none"));
        }
        self.endpoints.iter().try_for_each(Address::check_dialable)?;
        if self.endpoints.len() > Address::MAX_LISTED {
            return Err(Invalid::new(format!("list at most {} endpoints", Address::MAX_LISTED)));
        }
        Ok(())
    }

    /// Checks that a running cluster may go from these settings to `next`.
    pub fn check_change(&self, next: &Self) -> Result<(), Invalid> {
        if next.domain != self.domain {
            return Err(Invalid::new("the domain is in every certificate, and never changes"));
        }
        next.check_whole()
    }

    /// Checks what [`Self::set`] cannot, since it depends on two keys.
    pub fn check_whole(&self) -> Result<(), Invalid> {
        if (self.tpm, self.attestation) == (TpmMode::Disabled, AttestationMode::Enforce) {
            return Err(Invalid::new(
                "with tpm = \"disabled\" no new node could pass attestation = \"enforce\"",
            ));
        }
        self.oidc.check_whole()?;
        self.check()
    }
}

pub fn check_certificate_lifetime(lifetime: Duration) -> Result<(), Invalid> {
    if !(MIN_CERTIFICATE_LIFETIME..=MAX_CERTIFICATE_LIFETIME).contains(&lifetime)
        || lifetime.subsec_nanos() != 0
    {
        return Err(Invalid::new(format!(
            "a certificate lifetime is whole seconds, at least 5s and at most 100 years, not {}",
            format_duration(lifetime)
        )));
    }
    Ok(())
}

/// The PCRs of the SHA-256 bank that nodes seal to: at least one, each from 0 to 23.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<u32>")]
pub struct Pcrs(BTreeSet<u8>);

impl Pcrs {
    /// The indices, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u8> {
        self.0.iter().copied()
    }

    /// These and more. What is no PCR is left out.
    pub fn and(&self, more: &[u8]) -> Self {
        Self(self.iter().chain(more.iter().copied().filter(|index| *index < 24)).collect())
    }
}

impl TryFrom<Vec<u32>> for Pcrs {
    type Error = Invalid;

    fn try_from(indices: Vec<u32>) -> Result<Self, Invalid> {
        if indices.is_empty() {
            return Err(Invalid::new("list at least one PCR, such as [7]"));
        }
        let narrow = |index: u32| {
            u8::try_from(index)
                .ok()
                .filter(|index| *index < 24)
                .ok_or_else(|| not_a_pcr(&index.to_string()))
        };
        indices.into_iter().map(narrow).collect::<Result<_, _>>().map(Self)
    }
}

pub(crate) fn count(text: &str) -> Result<u32, Invalid> {
    text.parse().map_err(|_| Invalid::new(format!("{} is not a whole number", quoted(text))))
}

fn not_a_pcr(text: &str) -> Invalid {
    Invalid::new(format!("{} is not a PCR; use numbers from 0 to 23", quoted(text)))
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    let list = list.trim();
    // Brackets round a list, unless they are those of IPv6 addresses: `[::1],[::2]`.
    let is_addresses = list.split(',').all(|item| item.parse::<Address>().is_ok());
    let inner =
        list.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).filter(|_| !is_addresses);
    let items = inner.unwrap_or(list).split(',');
    items.map(|item| item.trim().trim_matches(['"', '\''])).filter(|item| !item.is_empty())
}

pub(crate) mod duration_as_text {
    use super::*;

    pub fn serialize<S: serde::Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&format_duration(*duration))
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        parse_duration(&String::deserialize(from)?).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(key: &str, value: &str) -> Result<ClusterConfig, Invalid> {
        let mut config = ClusterConfig::default();
        config.set(key, value).map(|()| config)
    }

    #[test]
    fn the_defaults() {
        assert_eq!(
            serde_json::to_string(&ClusterConfig::default()).unwrap(),
            r#"{"domain":"hearth.internal","tpm":"best-effort","pcrs":[7],"storage":"secrets","certificate_lifetime":"24h","endpoints":[],"backup_interval":"1h","backup_count":24,"audit_retention":"90d","audit_count":50000,"attestation":"report"}"#
        );
    }

    #[test]
    fn lists_are_read_with_or_without_brackets() {
        for (value, want) in [
            ("", ""),
            ("[]", ""),
            ("a,b:1", "a:7835 b:1"),
            (r#"["a", "[::1]:2"]"#, "a:7835 [::1]:2"),
            ("[::1],[::2]", "[::1]:7835 [::2]:7835"),
        ] {
            let endpoints = with("endpoints", value).unwrap().endpoints;
            assert_eq!(
                endpoints.iter().map(Address::to_string).collect::<Vec<_>>().join(" "),
                want
            );
        }
        assert_eq!(with("pcrs", "[11, 7]").unwrap().pcrs.iter().collect::<Vec<_>>(), [7, 11]);
    }

    #[test]
    fn limits_hold() {
        assert!(with("certificate_lifetime", "5s").is_ok());
        for (key, value) in [
            ("certificate_lifetime", "4s"),
            ("certificate_lifetime", "5500ms"),
            ("site_label", "no spaces"),
            ("pcrs", "24"),
            ("pcrs", "[]"),
        ] {
            assert!(with(key, value).is_err(), "{key}={value}");
        }
        assert!(with("tmp", "required").is_err());
    }

    #[test]
    fn the_domain_is_fixed_and_enforcing_needs_tpms() {
        let config = ClusterConfig::default();
        assert!(config.check_change(&with("domain", "other.example").unwrap()).is_err());
        let mut both = with("tpm", "disabled").unwrap();
        both.set("attestation", "enforce").unwrap();
        assert!(config.check_change(&both).is_err());
        assert!(config.check_change(&with("tpm", "required").unwrap()).is_ok());
    }
}
