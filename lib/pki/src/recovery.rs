//! The owner's offline age key, which opens recovery envelopes.
#![expect(
    deprecated,
    reason = "the `age` command in Debian, which must open an envelope, has only X25519"
)]

use std::fmt;
use std::io::{Read, Write};
use std::str::FromStr;

use age::secrecy::ExposeSecret;
use age::x25519::{Identity, Recipient};
use hearth_model::{Invalid, serde_as_text};
use xeddsa::{Sign, Verify, xed25519};
use zeroize::Zeroizing;

use crate::{ChannelBinding, PrivateKey, PublicKey, SecretKey, age_header};

pub struct RecoveryKey(Identity);

impl RecoveryKey {
    pub fn generate() -> Self {
        Self(Identity::generate())
    }

    /// The age key that has these 32 bytes. age reads a key only as text.
    pub fn from_secret(secret: &SecretKey) -> Self {
        let prefix = bech32::Hrp::parse_unchecked("AGE-SECRET-KEY-");
        let text = bech32::encode_upper::<bech32::Bech32>(prefix, secret.expose());
        let text = Zeroizing::new(text.expect("32 bytes are not too long"));
        Self(text.parse().expect("any 32 bytes are an X25519 key"))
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

    /// By XEdDSA, which signs with an X25519 key.
    pub(crate) fn sign(&self, message: &[u8]) -> Vec<u8> {
        let key = xed25519::PrivateKey(*self.secret().expose());
        Sign::<[u8; 64], _, _>::sign(&key, message, rand::rng()).into()
    }

    pub(crate) fn secret(&self) -> SecretKey {
        key_bytes(self.0.to_string().expose_secret())
    }

    pub fn decrypt(&self, file: &[u8]) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        let damaged = "it is damaged: truncated or altered";
        if !age_header::ends_soon(file) {
            return Err(Invalid::new(damaged));
        }
        age::decrypt(&self.0, file).map(Zeroizing::new).map_err(|error| {
            Invalid::new(match error {
                age::DecryptError::NoMatchingKeys => {
                    format!("it is for another recovery key than this one, {}", self.public())
                }
                _ => damaged.into(),
            })
        })
    }
}

/// The keys of an age identity file, which open the secrets that are kept in git.
#[derive(Default)]
pub struct AgeKeys(Vec<Identity>);

impl AgeKeys {
    pub fn add_file(&mut self, text: &str) -> Result<(), Invalid> {
        let count = self.0.len();
        self.0.extend(text.lines().filter_map(|line| line.trim().parse::<Identity>().ok()));
        (self.0.len() > count)
            .then_some(())
            .ok_or_else(|| Invalid::new("no line of it is an age key (AGE-SECRET-KEY-1…)"))
    }

    /// Opens what `age --armor` has written. With no key, it only checks the header, and gives `None`.
    pub fn open(&self, armored: &str) -> Result<Option<Zeroizing<Vec<u8>>>, Invalid> {
        let damaged = || Invalid::new("this is not the whole output of `age --armor`");
        // People indent the lines in their files.
        let text = armored.trim().lines().map(str::trim).collect::<Vec<_>>().join("\n") + "\n";
        let mut file = Vec::new();
        let read = age::armor::ArmoredReader::new(text.as_bytes()).read_to_end(&mut file);
        if read.is_err() || !age_header::ends_soon(&file) {
            return Err(damaged());
        }
        let decryptor = age::Decryptor::new_buffered(file.as_slice()).map_err(|_| damaged())?;
        if self.0.is_empty() {
            return Ok(None);
        }
        let mut reader =
            decryptor.decrypt(self.0.iter().map(|key| key as _)).map_err(|error| match error {
                age::DecryptError::NoMatchingKeys => {
                    Invalid::new("it is encrypted to another age key")
                }
                _ => damaged(),
            })?;
        let mut plain = Zeroizing::new(Vec::new());
        reader.read_to_end(&mut plain).map_err(|_| damaged())?;
        Ok(Some(plain))
    }
}

impl PublicKey {
    /// An age file that only [`PrivateKey::decrypt`] opens.
    pub fn encrypt(&self, plaintext: &[u8]) -> Result<Vec<u8>, Invalid> {
        let prefix = bech32::Hrp::parse_unchecked("age");
        let text = bech32::encode::<bech32::Bech32>(prefix, &self.x25519_point()?);
        text.expect("32 bytes are not too long").parse::<RecoveryPublicKey>()?.encrypt(plaintext)
    }
}

impl PrivateKey {
    pub fn decrypt(&self, file: &[u8]) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        RecoveryKey::from_secret(&self.x25519_secret()).decrypt(file)
    }
}

/// age gives a key only as text.
fn key_bytes(text: &str) -> SecretKey {
    let bytes = Zeroizing::new(bech32::decode(text).expect("age writes Bech32").1);
    bytes.as_slice().try_into().expect("an X25519 key has 32 bytes")
}

/// A question that only the holder of the recovery key can answer, on one connection. It is a secret that is
/// encrypted to the key.
pub struct RecoveryChallenge(SecretKey);

impl RecoveryChallenge {
    pub fn generate() -> Self {
        Self(SecretKey::generate())
    }

    /// For a server that keeps nothing for each connection. An answer counts only on this one.
    pub fn for_connection(secret: &SecretKey, binding: &ChannelBinding) -> Self {
        Self(binding.digest("hearth recovery challenge", secret.expose()).into())
    }

    pub fn ask(
        &self,
        key: &RecoveryPublicKey,
        binding: &ChannelBinding,
    ) -> Result<Vec<u8>, Invalid> {
        key.encrypt(&[&Self::preamble(binding), &self.secret_for(key).expose()[..]].concat())
    }

    /// `None` for anything but a challenge for this key and this connection, so that no one gets an
    /// envelope or a backup opened by sending it in place of one.
    pub fn answer(question: &[u8], key: &RecoveryKey, binding: &ChannelBinding) -> Option<Vec<u8>> {
        let plain = key.decrypt(question).ok()?;
        plain.strip_prefix(Self::preamble(binding).as_slice()).map(Vec::from)
    }

    pub fn accepts(&self, answer: &[u8], key: &RecoveryPublicKey) -> bool {
        SecretKey::try_from(answer).is_ok_and(|answer| answer == self.secret_for(key))
    }

    /// An answer stops counting once the key is replaced.
    fn secret_for(&self, key: &RecoveryPublicKey) -> SecretKey {
        self.0.derive(&key.to_string())
    }

    fn preamble(binding: &ChannelBinding) -> Vec<u8> {
        [b"hearth recovery challenge\0", &binding.0[..]].concat()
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

    pub(crate) fn point(&self) -> [u8; 32] {
        *key_bytes(&self.to_string()).expose()
    }

    pub(crate) fn verifies(&self, message: &[u8], signature: &[u8]) -> bool {
        <&[u8; 64]>::try_from(signature).is_ok_and(|signature| {
            xed25519::PublicKey(self.point()).verify(message, signature).is_ok()
        })
    }

    /// A file that either of two keys opens.
    pub fn encrypt_also_to(&self, other: &Self, plaintext: &[u8]) -> Result<Vec<u8>, Invalid> {
        let encrypt = || {
            let recipients: [&dyn age::Recipient; 2] = [&self.0, &other.0];
            let encryptor = age::Encryptor::with_recipients(recipients.into_iter());
            let mut writer = encryptor.map_err(std::io::Error::other)?.wrap_output(Vec::new())?;
            writer.write_all(plaintext)?;
            writer.finish()
        };
        encrypt()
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
                "not an age X25519 public key; copy the whole key, age1…"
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_armored_secrets() {
        let identity = Identity::generate();
        let sample = age::encrypt_and_armor(&identity.to_public(), b"secret").unwrap();
        let keys = AgeKeys(vec![identity]);
        hearth_fuzz::fuzz(&[sample], |bytes| {
            let Ok(plain) = keys.open(&String::from_utf8_lossy(bytes)) else { return false };
            assert_eq!(plain.unwrap().as_slice(), b"secret");
            true
        });
    }

    #[test]
    fn a_file_for_two_keys_opens_with_each_and_with_no_other() {
        let (owner, secret) = (RecoveryKey::generate(), SecretKey::generate());
        let second = RecoveryKey::from_secret(&secret).public();
        let file = owner.public().encrypt_also_to(&second, b"records").unwrap();
        for key in [owner, RecoveryKey::from_secret(&secret)] {
            assert_eq!(*key.decrypt(&file).unwrap(), b"records");
        }
        assert!(RecoveryKey::from_secret(&SecretKey::generate()).decrypt(&file).is_err());
    }

    #[test]
    fn a_challenge_is_answered_only_by_its_key_on_its_connection() {
        let (key, other) = (RecoveryKey::generate(), RecoveryKey::generate());
        let (here, elsewhere) = (ChannelBinding([1; 32]), ChannelBinding([2; 32]));
        let challenge = RecoveryChallenge::generate();
        let question = challenge.ask(&key.public(), &here).unwrap();
        let answer = RecoveryChallenge::answer(&question, &key, &here).unwrap();
        assert!(challenge.accepts(&answer, &key.public()));
        assert!(!challenge.accepts(&answer, &other.public()));
        assert!(!RecoveryChallenge::generate().accepts(&answer, &key.public()));
        assert_eq!(RecoveryChallenge::answer(&question, &other, &here), None);
        assert_eq!(RecoveryChallenge::answer(&question, &key, &elsewhere), None);
        let envelope = key.public().encrypt(b"hearth recovery 1").unwrap();
        assert_eq!(RecoveryChallenge::answer(&envelope, &key, &here), None);
    }
}
