//! The settings that send backups and logs out of the cluster. No error here quotes a value, which may have a password.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::oidc::{certificates, line};
use crate::{Address, Invalid};

/// What is shown in place of a secret setting.
pub const HIDDEN: &str = "(hidden)";
const SYSLOG_PORT: u16 = 6514;
const MAX_SECRET_BYTES: usize = 4096;

/// An empty text is a setting that is not made.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RemoteConfig {
    pub backup_url: String,
    /// How many backups stay there. Zero means as many as each member keeps.
    pub backup_url_count: u32,
    pub backup_access_key: String,
    pub backup_secret_key: String,
    /// PEM, as `log_ca` is. Empty means the public CAs.
    pub backup_ca: String,
    pub log_url: String,
    /// The value of the HTTP header, for OTLP.
    pub log_authorization: String,
    pub log_ca: String,
}

/// `s3://BUCKET/PATH?endpoint=URL&region=REGION`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct S3Url {
    pub bucket: String,
    /// With no slash at either end.
    pub path: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogUrl {
    /// RFC 5425.
    Syslog(Address),
    /// The whole URL, for OTLP over HTTPS.
    Otlp(String),
}

impl RemoteConfig {
    pub const SECRET_KEYS: [&str; 2] = ["backup_secret_key", "log_authorization"];

    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Each setting's key, and its value as text. The secrets are among them.
    pub fn settings(&self) -> [(&'static str, String); 8] {
        [
            ("backup_url", self.backup_url.clone()),
            ("backup_url_count", self.backup_url_count.to_string()),
            ("backup_access_key", self.backup_access_key.clone()),
            ("backup_secret_key", self.backup_secret_key.clone()),
            ("backup_ca", self.backup_ca.clone()),
            ("log_url", self.log_url.clone()),
            ("log_authorization", self.log_authorization.clone()),
            ("log_ca", self.log_ca.clone()),
        ]
    }

    /// Likewise, with [`HIDDEN`] for each secret that is set.
    pub fn shown_settings(&self) -> [(&'static str, String); 8] {
        self.settings().map(|(key, value)| {
            let is_hidden = Self::SECRET_KEYS.contains(&key) && !value.is_empty();
            (key, if is_hidden { HIDDEN.into() } else { value })
        })
    }

    /// Returns whether the key is one of these settings.
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Result<bool, Invalid> {
        match key {
            "backup_url" => self.backup_url = url::<S3Url>(key, value)?,
            "backup_url_count" => self.backup_url_count = crate::config::count(value)?,
            "backup_access_key" => self.backup_access_key = line(key, value)?,
            "backup_secret_key" => self.backup_secret_key = secret(key, value)?,
            "backup_ca" => self.backup_ca = certificates(key, value)?,
            "log_url" => self.log_url = url::<LogUrl>(key, value)?,
            "log_authorization" => self.log_authorization = secret(key, value)?,
            "log_ca" => self.log_ca = certificates(key, value)?,
            _ => return Ok(false),
        }
        Ok(true)
    }
}

impl fmt::Debug for RemoteConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.shown_settings()).finish()
    }
}

fn url<T: FromStr<Err = Invalid>>(key: &str, value: &str) -> Result<String, Invalid> {
    let text = line(key, value)?;
    if text.is_empty() { Ok(text) } else { text.parse::<T>().map(|_| text) }
}

fn secret(key: &str, value: &str) -> Result<String, Invalid> {
    if value == HIDDEN {
        return Err(Invalid::new(format!("{HIDDEN} only stands for the secret; leave {key} out")));
    }
    if value.len() > MAX_SECRET_BYTES || !value.chars().all(|c| c.is_ascii_graphic() || c == ' ') {
        return Err(Invalid::new(format!("{key} is one line of ASCII, of up to 4 KiB")));
    }
    Ok(value.into())
}

/// What follows `://` in an HTTP URL that has no login and no query.
fn is_plain_location(rest: &str) -> bool {
    let authority = rest.split('/').next().unwrap_or_default();
    Address::parse_with_port(authority, 443).is_ok()
        && rest.chars().all(|c| c.is_ascii_alphanumeric() || "-._~:/[]%".contains(c))
}

impl FromStr for S3Url {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let wrong = |what: &str| {
            Invalid::new(format!(
                "{what}; write s3://BUCKET/PATH?endpoint=https://HOST&region=REGION"
            ))
        };
        let is_word = |word: &str| {
            word.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
                && !word.trim_matches('.').is_empty()
        };
        let rest = text.strip_prefix("s3://").ok_or_else(|| wrong("this is no URL of S3"))?;
        if rest.contains('@') {
            return Err(wrong("the keys are settings of their own, and not part of the URL"));
        }
        let (location, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut parts = location.trim_end_matches('/').split('/');
        if !parts.clone().all(is_word) {
            return Err(wrong("a bucket and a path have letters, digits, '-', '.' and '_'"));
        }
        let bucket = parts.next().unwrap_or_default().into();
        let path = parts.collect::<Vec<_>>().join("/");
        let mut url = Self { bucket, path, endpoint: None, region: None };
        for pair in query.split_terminator('&') {
            match pair.split_once('=') {
                Some(("region", region)) if is_word(region) => url.region = Some(region.into()),
                Some(("endpoint", endpoint)) if matches!(endpoint.split_once("://"), Some(("http" | "https", rest)) if is_plain_location(rest)) =>
                {
                    url.endpoint = Some(endpoint.trim_end_matches('/').into());
                }
                _ => return Err(wrong("the URL takes only an endpoint and a region")),
            }
        }
        Ok(url)
    }
}

impl FromStr for LogUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let url = match text.trim_end_matches('/').split_once("://") {
            Some(("syslog" | "syslog+tls", rest)) if is_plain_location(rest) => {
                Address::parse_with_port(rest, SYSLOG_PORT).ok().map(Self::Syslog)
            }
            Some(("https", rest)) if is_plain_location(rest) => {
                let path = if rest.contains('/') { "" } else { "/v1/logs" };
                Some(Self::Otlp(format!("https://{rest}{path}")))
            }
            _ => None,
        };
        url.ok_or_else(|| {
            Invalid::new(
                "logs go only over TLS; write syslog+tls://HOST:6514, or https://HOST:4318 for OTLP, with no login and no query",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ClusterConfig;

    #[test]
    fn a_url_is_taken_apart() {
        let url: S3Url = "s3://b/x/y/?endpoint=http://[::1]:9000/&region=eu-1".parse().unwrap();
        assert_eq!((url.bucket.as_str(), url.path.as_str()), ("b", "x/y"));
        assert_eq!(url.endpoint.zip(url.region), Some(("http://[::1]:9000".into(), "eu-1".into())));
        assert_eq!("syslog://h".parse(), Ok(LogUrl::Syslog("h:6514".parse().unwrap())));
        assert_eq!("https://h:1/".parse(), Ok(LogUrl::Otlp("https://h:1/v1/logs".into())));
    }

    #[test]
    fn neither_a_refusal_nor_debug_shows_a_secret() {
        let mut config = ClusterConfig::default();
        for (key, value) in [
            ("backup_url", "s3://key:hunter2@bucket"),
            ("backup_url", "s3://bucket?secret=hunter2"),
            ("backup_url", "s3://bucket/../hunter2"),
            ("backup_secret_key", "hunter2\nx"),
            ("log_url", "https://user:hunter2@host"),
            ("log_url", "http://hunter2"),
        ] {
            assert!(!config.set(key, value).unwrap_err().to_string().contains("hunter2"));
        }
        config.set("log_authorization", "Bearer hunter2").unwrap();
        assert!(!format!("{config:?}").contains("hunter2"));
    }
}
