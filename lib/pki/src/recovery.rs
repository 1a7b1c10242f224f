//! The owner's offline age key, which opens recovery envelopes.
#![expect(
    deprecated,
    reason = "the `age` command in Debian, which must open an envelope, has only X25519"
)]

use std::fmt;
use std::str::FromStr;

use age::secrecy::ExposeSecret;
use age::x25519::{Identity, Recipient};
use hearth_model::{Invalid, serde_as_text};
use zeroize::Zeroizing;

pub struct RecoveryKey(Identity);

impl RecoveryKey {
    pub fn generate() -> Self {
        Self(Identity::generate())
    }

    pub fn public(&self) -> RecoveryPublicKey {
        RecoveryPublicKey(self.0.to_public())
    }

    /// An identity file, as `age --decrypt -i` reads it.
    pub fn to_file(&self) -> Zeroizing<String> {
        Zeroizing::new(format!(
            "# public key: {}\n{}\n",
            self.public(),
            self.0.to_string().expose_secret()
        ))
    }

    pub fn from_file(contents: &[u8]) -> Result<Self, Invalid> {
        let text = std::str::from_utf8(contents).unwrap_or_default();
        let identity =
            text.lines().find_map(|line| line.trim_start_matches('\u{feff}').trim().parse().ok());
        identity
            .map(Self)
            .ok_or_else(|| Invalid::new("no line of it is an age key (AGE-SECRET-KEY-1…)"))
    }

    pub fn decrypt(&self, file: &[u8]) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        age::decrypt(&self.0, file).map(Zeroizing::new).map_err(|error| {
            Invalid::new(match error {
                age::DecryptError::NoMatchingKeys => {
                    format!("it is for another recovery key than this one, {}", self.public())
                }
                _ => "it is damaged: truncated or altered".into(),
            })
        })
    }
}

/// `age1…`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryPublicKey(Recipient);

impl RecoveryPublicKey {
    pub fn encrypt(&self, plaintext: &[u8]) -> Result<Vec<u8>, Invalid> {
        age::encrypt(&self.0, plaintext)
            .map_err(|error| Invalid::new(format!("cannot encrypt to the recovery key: {error}")))
    }
}

impl FromStr for RecoveryPublicKey {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        text.parse().map(Self).map_err(|_| {
            Invalid::new(if text.starts_with("AGE-SECRET-KEY") {
                "this is the private recovery key, which must stay offline; give its public half, age1…"
            } else {
                "not an age X25519 public key; copy the whole of it, age1…"
            })
        })
    }
}

impl fmt::Display for RecoveryPublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(RecoveryPublicKey);
