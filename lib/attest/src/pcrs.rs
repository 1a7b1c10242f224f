//! PCR values, as quotes show them and policies name them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use hearth_model::{Invalid, Pcrs, serde_as_text};
use serde::{Deserialize, Serialize};

/// The value of one PCR.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PcrValue(pub [u8; 32]);

impl PcrValue {
    /// Whether nothing has been measured into it.
    pub fn is_unused(&self) -> bool {
        self.0 == [0; 32] || self.0 == [0xff; 32]
    }
}

impl FromStr for PcrValue {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        parse_digest(text)
            .map(Self)
            .ok_or_else(|| Invalid::new("a PCR's value is 64 hex digits, from its SHA-256 bank"))
    }
}

impl fmt::Display for PcrValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&HEXLOWER.encode(&self.0))
    }
}

impl fmt::Debug for PcrValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

serde_as_text!(PcrValue);

/// Values by index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PcrValues(pub BTreeMap<u8, PcrValue>);

impl PcrValues {
    pub fn from_wire(wire: &BTreeMap<u32, String>) -> Result<Self, Invalid> {
        let one = |(index, value): (&u32, &String)| {
            let checked = Pcrs::try_from(vec![*index])?;
            Ok((checked.iter().next().unwrap_or_default(), value.parse()?))
        };
        wire.iter().map(one).collect::<Result<_, _>>().map(Self)
    }

    pub fn to_wire(&self) -> BTreeMap<u32, String> {
        self.0.iter().map(|(index, value)| (u32::from(*index), value.to_string())).collect()
    }

    pub fn indices(&self) -> impl Iterator<Item = u8> {
        self.0.keys().copied()
    }

    /// The indices at which `actual` has another value than these, or none.
    pub fn unmet_by(&self, actual: &Self) -> Vec<u8> {
        self.indices().filter(|index| self.0.get(index) != actual.0.get(index)).collect()
    }

    /// The values one after another, as a TPM hashes them.
    pub fn concatenated(&self) -> Vec<u8> {
        self.0.values().flat_map(|value| value.0).collect()
    }

    /// `PCR 7`, or `PCRs 4, 7`.
    pub fn name(indices: &[u8]) -> String {
        let numbers: Vec<_> = indices.iter().map(u8::to_string).collect();
        format!("PCR{} {}", if indices.len() == 1 { "" } else { "s" }, numbers.join(", "))
    }
}

/// As the usual tools print one: in either case, with or without `0x` or `sha256:`, and with colons.
pub(crate) fn parse_digest(text: &str) -> Option<[u8; 32]> {
    let text = text.trim().to_ascii_lowercase();
    let digits =
        text.strip_prefix("sha256:").or(text.strip_prefix("0x")).unwrap_or(&text).replace(':', "");
    HEXLOWER_PERMISSIVE.decode(digits.as_bytes()).ok()?.try_into().ok()
}
