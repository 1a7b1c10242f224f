//! The check that shows whether a service works.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::MAX_WAIT;
use crate::Invalid;
use crate::config::duration_as_text;

const SHORTEST: Duration = Duration::from_millis(100);
const MAX_FAILURES: u32 = 1000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Probe {
    pub check: Check,
    #[serde(with = "duration_as_text")]
    pub interval: Duration,
    /// For one answer.
    #[serde(with = "duration_as_text")]
    pub timeout: Duration,
    /// After so many in a row, the service is restarted.
    pub failures: u32,
    /// More time for the first pass.
    #[serde(with = "duration_as_text")]
    pub grace: Duration,
}

/// Each text may have `$(HEARTH_…)` in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Check {
    /// A URL, which must answer with a status from 200 to 399.
    Http(String),
    /// `HOST:PORT`, or a port of the loopback address.
    Tcp(String),
    /// It must exit with 0.
    Command(Vec<String>),
}

impl Probe {
    pub fn new(check: Check) -> Self {
        let interval = Duration::from_secs(5);
        Self { check, interval, timeout: interval, failures: 3, grace: Duration::ZERO }
    }

    /// How long a service has for its first pass.
    pub fn start_limit(&self) -> Duration {
        self.grace + self.interval * self.failures
    }

    pub(super) fn check(&self) -> Result<(), Invalid> {
        let is_port = |text: &str| text.parse().is_ok_and(|port: u16| port > 0);
        let fault = match &self.check {
            Check::Http(url) if url.starts_with("https://") => {
                "a probe does not speak TLS; use tcp, or a command such as curl"
            }
            Check::Http(url)
                if !url.starts_with("http://") || url.contains(char::is_whitespace) =>
            {
                "a probe's http is a URL, such as http://127.0.0.1:8080/ready"
            }
            Check::Tcp(address) if !address.rsplit(':').take(1).all(is_port) => {
                "a probe's tcp is HOST:PORT, or a port"
            }
            Check::Command(words) if words.first().is_none_or(String::is_empty) => {
                "the probe's command names no program"
            }
            _ if [self.interval, self.timeout]
                .iter()
                .any(|time| !(SHORTEST..=MAX_WAIT).contains(time)) =>
            {
                "a probe's interval and timeout are from 100ms to 1h"
            }
            _ if self.grace > MAX_WAIT => "a probe's grace is at most 1h",
            _ if !(1..=MAX_FAILURES).contains(&self.failures) => {
                "a probe's failures is from 1 to 1000"
            }
            _ => return Ok(()),
        };
        Err(Invalid::new(fault))
    }
}

impl Check {
    pub fn texts(&self) -> &[String] {
        match self {
            Self::Http(text) | Self::Tcp(text) => std::slice::from_ref(text),
            Self::Command(words) => words,
        }
    }
}
