//! The settings for single sign-on, and the names of the provider's groups and people.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::duration_as_text;
use crate::text::{is_unprintable, quoted};
use crate::{
    Invalid, UserName, check_certificate_lifetime, format_duration, parse_duration, serde_as_text,
};

const MAX_CERTIFICATE_LIFETIME: Duration = Duration::from_hours(24);
const MAX_SETTING_BYTES: usize = 512;
const MAX_CA_BYTES: usize = 16 << 10;
const MAX_GROUP_BYTES: usize = 256;
const MAX_NAME_BYTES: usize = 128;
/// Of each side of a name's `@`. It leaves room for the suffix of a name that is taken.
const MAX_NAME_PART: usize = 54;

/// The cluster's settings whose keys begin with `oidc_`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OidcConfig {
    /// Empty while single sign-on is off.
    pub issuer: String,
    /// The audience that an ID token must have.
    pub client_id: String,
    pub groups_claim: String,
    /// Empty: `email`, or else `preferred_username`, or else `sub`.
    pub name_claim: String,
    /// Separated by spaces. Empty: the usual ones, as far as the provider offers them.
    pub scopes: String,
    /// PEM. Empty: the public CAs.
    pub ca: String,
    /// Counted from when the provider has issued the ID token.
    #[serde(with = "duration_as_text")]
    pub certificate_lifetime: Duration,
}

/// A group as the provider writes it in a token. Case counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupName(String);

impl Default for OidcConfig {
    fn default() -> Self {
        Self {
            issuer: String::new(),
            client_id: String::new(),
            groups_claim: "groups".into(),
            name_claim: String::new(),
            scopes: String::new(),
            ca: String::new(),
            certificate_lifetime: Duration::from_mins(15),
        }
    }
}

impl OidcConfig {
    pub fn is_on(&self) -> bool {
        !self.issuer.is_empty()
    }

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Each setting's key, and its value as text.
    pub fn settings(&self) -> [(&'static str, String); 7] {
        [
            ("oidc_issuer", self.issuer.clone()),
            ("oidc_client_id", self.client_id.clone()),
            ("oidc_groups_claim", self.groups_claim.clone()),
            ("oidc_name_claim", self.name_claim.clone()),
            ("oidc_scopes", self.scopes.clone()),
            ("oidc_ca", self.ca.clone()),
            ("oidc_certificate_lifetime", format_duration(self.certificate_lifetime)),
        ]
    }

    pub(crate) fn set(&mut self, key: &str, value: &str) -> Result<(), Invalid> {
        match key {
            "oidc_issuer" => self.issuer = issuer(line(key, value)?)?,
            "oidc_client_id" => self.client_id = line(key, value)?,
            "oidc_groups_claim" if value.is_empty() => {
                return Err(Invalid::new("oidc_groups_claim names a claim, such as groups"));
            }
            "oidc_groups_claim" => self.groups_claim = line(key, value)?,
            "oidc_name_claim" => self.name_claim = line(key, value)?,
            "oidc_scopes" => {
                let list = line(key, value)?.replace(',', " ");
                self.scopes = list.split_whitespace().collect::<Vec<_>>().join(" ");
            }
            "oidc_ca" => self.ca = certificates(key, value)?,
            "oidc_certificate_lifetime" => self.certificate_lifetime = lifetime(value)?,
            _ => return Err(Invalid::new(format!("{} is not a setting", quoted(key)))),
        }
        Ok(())
    }

    pub(crate) fn check_whole(&self) -> Result<(), Invalid> {
        if self.is_on() && self.client_id.is_empty() {
            return Err(Invalid::new("oidc_issuer needs oidc_client_id; set both at once"));
        }
        Ok(())
    }
}

/// Whether a URL's host is this machine, which alone may be called without TLS.
pub fn is_loopback_host(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

impl GroupName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for GroupName {
    type Err = Invalid;

    /// Nothing is trimmed: whoever can name a group ` admins` at the provider must not get the grant of `admins`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_plain = text.trim() == text && !text.chars().any(is_unprintable);
        if !is_plain || !(1..=MAX_GROUP_BYTES).contains(&text.len()) {
            return Err(Invalid::new(format!(
                "{} is not a group's name: use 1 to {MAX_GROUP_BYTES} bytes, with no control characters and no space at either end",
                quoted(text)
            )));
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Display for GroupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(GroupName);

impl UserName {
    /// The name for someone whom the provider calls `claim`. It has an `@`, which no invited user's name has, and no
    /// colon, which the audit log's other actors have. It is ASCII, so no letter can pass for another.
    pub fn from_claim(claim: &str) -> Result<Self, Invalid> {
        let plain = |part: &str| -> String {
            let letters = part.chars().map(|c| c.to_ascii_lowercase());
            letters.map(|c| if is_name_char(c) { c } else { '-' }).take(MAX_NAME_PART).collect()
        };
        let parts = claim.rsplit_once('@').filter(|(_, domain)| !domain.is_empty());
        let (local, domain) = parts.unwrap_or((claim, "sso"));
        let local = plain(local);
        // A command would take a leading dash for a flag.
        let local = Some(local.trim_start_matches('-')).filter(|local| !local.is_empty());
        format!("{}@{}", local.unwrap_or("user"), plain(domain)).parse()
    }

    /// Whether it is the name of someone who logs in through the provider.
    pub fn is_sso(&self) -> bool {
        self.as_str().contains('@')
    }
}

/// No claim gives a `~`, so it can set a second person of the same name apart.
pub(crate) fn is_sso_name(text: &str) -> bool {
    let is_part =
        |part: &str| !part.is_empty() && part.chars().all(|c| is_name_char(c) || c == '~');
    text.len() <= MAX_NAME_BYTES
        && text.split_once('@').is_some_and(|(local, domain)| is_part(local) && is_part(domain))
}

fn is_name_char(c: char) -> bool {
    matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '+' | '-')
}

pub(crate) fn line(key: &str, value: &str) -> Result<String, Invalid> {
    if value.len() > MAX_SETTING_BYTES || value.chars().any(is_unprintable) {
        return Err(Invalid::new(format!("{key} is one line of up to {MAX_SETTING_BYTES} bytes")));
    }
    Ok(value.into())
}

/// The message leaves the URL out, since that may have a password.
fn issuer(url: String) -> Result<String, Invalid> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let authority = rest.split('/').next().unwrap_or_default();
    let with_port = authority.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = with_port.map_or(authority, |(host, _)| host);
    let is_plain = url.chars().all(|c| c.is_ascii_graphic() && !"?#@\\\"<>".contains(c));
    let is_safe = scheme == "https" || scheme == "http" && is_loopback_host(host);
    if url.is_empty() || is_plain && is_safe && !host.is_empty() {
        return Ok(url);
    }
    Err(Invalid::new(
        "oidc_issuer is a URL such as https://id.example.com, with no user and no query; only a loopback address may have http",
    ))
}

/// Anyone may read this setting, so it keeps nothing but certificates.
pub(crate) fn certificates(key: &str, pem: &str) -> Result<String, Invalid> {
    let pem = pem.trim_start_matches('\u{feff}').replace('\r', "");
    let count = pem.matches("-----BEGIN CERTIFICATE-----").count();
    let is_only_certificates = count > 0 && count == pem.matches("-----BEGIN").count();
    if pem.is_empty() || is_only_certificates && pem.len() <= MAX_CA_BYTES {
        return Ok(pem);
    }
    Err(Invalid::new(format!(
        "{key} is up to 16 KiB of certificates in PEM, and no key; write {key}=\"$(cat ca.pem)\""
    )))
}

fn lifetime(text: &str) -> Result<Duration, Invalid> {
    let lifetime = parse_duration(text)?;
    if lifetime > MAX_CERTIFICATE_LIFETIME {
        return Err(Invalid::new("oidc_certificate_lifetime is at most 24h"));
    }
    check_certificate_lifetime(lifetime).map(|()| lifetime)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ClusterConfig;

    #[test]
    fn only_a_loopback_issuer_goes_without_tls() {
        let is_taken = |url: &str| ClusterConfig::default().set("oidc_issuer", url).is_ok();
        for good in ["", "https://id.example/realms/a/", "http://127.0.0.1:80", "http://[::1]"] {
            assert!(is_taken(good), "{good}");
        }
        for bad in [
            "id.example",
            "https://",
            "http://id.example",
            "http://127.0.0.1.example",
            "http://localhost:1@id.example",
            "https://id.example?a",
        ] {
            assert!(!is_taken(bad), "{bad}");
        }
    }

    #[test]
    fn the_settings_that_are_shown_can_be_set() {
        let mut config = ClusterConfig::default();
        for (key, value) in OidcConfig::default().settings() {
            config.set(key, &value).unwrap();
        }
        assert!(config.oidc.is_default());
        let with_key = "-----BEGIN CERTIFICATE-----\n-----BEGIN PRIVATE KEY-----";
        assert!(config.set("oidc_ca", with_key).is_err());
    }

    #[test]
    fn no_claim_gives_the_name_of_another_kind_of_actor() {
        for (claim, name) in [
            ("Ann@Example.com", "ann@example.com"),
            ("owner", "owner@sso"),
            ("owner@", "owner-@sso"),
            ("system:cluster", "system-cluster@sso"),
            ("a@b@c~1", "a-b@c-1"),
            ("--\u{43e}wner\n", "wner-@sso"),
            ("", "user@sso"),
        ] {
            assert_eq!(UserName::from_claim(claim).unwrap().as_str(), name);
        }
        let long = UserName::from_claim(&format!("{0}@{0}", "é".repeat(9) + &"a".repeat(999)));
        assert!(format!("{}~0123456789ab", long.unwrap()).parse::<UserName>().unwrap().is_sso());
    }
}
