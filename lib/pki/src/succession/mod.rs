//! Successions: the signed chain by which a client gets from the CA that it has to the cluster's present one.
//!
//! A succession names a CA, and the owner's two keys. It counts if the recovery key of the one before has signed it,
//! or else both the owner key and the CA of the one before. No member has the owner's keys, so the key of an old CA
//! is not enough to add one. `docs/formats.md` has the format.

use std::fmt;
use std::str::FromStr;

use hearth_model::{CaPin, Invalid};
use serde::{Deserialize, Serialize};

use crate::bytes::{sha256_hex, short_id};
use crate::{
    Authority, Bytes, CaBundle, Certificate, PrivateKey, PublicKey, RecoveryKey, RecoveryPublicKey,
};

const VERSION: u32 = 1;

/// A succession's place in the chain. A restore may lose successions, and so the epoch comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub epoch: u64,
    pub serial: u64,
}

/// What a succession says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Statement {
    version: u32,
    /// The pin of the cluster's first CA. One owner key may serve several clusters.
    pub origin: CaPin,
    pub position: Position,
    pub ca: Certificate,
    /// It is trusted as well, until it is retired.
    pub former_ca: Option<Certificate>,
    pub owner_key: PublicKey,
    /// Only a hash: anyone can read a succession, and the key itself lets one make a file that the owner can open.
    recovery_key_sha256: String,
}

/// A statement, and the signatures that it has so far. Nothing about it has been verified.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Succession {
    statement: Text,
    /// The new CA alone decides this, so that a rotation can finish while the owner is away.
    is_former_retired: bool,
    by_ca: Bytes,
    by_predecessor: Option<Bytes>,
    /// A restore can leave clients that know different keys of the owner's, so there may be several of each.
    by_owner: Vec<Bytes>,
    by_recovery: Vec<(RecoveryPublicKey, Bytes)>,
}

/// A statement with the exact bytes that are signed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Text(String, Statement);

/// How far a client has followed the chain: the CAs that it trusts, and the keys that may name the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    statement: Statement,
    is_former_retired: bool,
    version: u64,
    /// Those of the cluster's earlier CAs. They show that a file is for this cluster, and are never trusted.
    earlier_pins: Vec<CaPin>,
}

impl Statement {
    /// The one after `last`, or with none the first. It trusts only `ca`.
    pub fn new(
        last: Option<&Self>,
        epoch: u64,
        ca: &Certificate,
        owner_key: PublicKey,
        recovery_key: &RecoveryPublicKey,
    ) -> Self {
        Self {
            version: VERSION,
            origin: last.map_or_else(|| ca.pin(), |last| last.origin),
            position: Position { epoch, serial: last.map_or(1, |last| last.position.serial + 1) },
            ca: ca.clone(),
            former_ca: None,
            owner_key,
            recovery_key_sha256: hash_of(recovery_key),
        }
    }

    pub fn names_recovery_key(&self, key: &RecoveryPublicKey) -> bool {
        self.recovery_key_sha256 == hash_of(key)
    }

    pub fn has_same_recovery_key(&self, other: &Self) -> bool {
        self.recovery_key_sha256 == other.recovery_key_sha256
    }

    fn cas(&self, is_former_retired: bool) -> CaBundle {
        let former = self.former_ca.iter().filter(|_| !is_former_retired);
        [&self.ca].into_iter().chain(former).cloned().collect()
    }
}

impl Succession {
    /// `ca` is the one that the statement names, and `predecessor` the one that the succession before it names.
    pub fn new(statement: Statement, ca: &Authority, predecessor: Option<&Authority>) -> Self {
        let json = serde_json::to_string(&statement).expect("a statement has only string keys");
        let statement = Text(json, statement);
        Self {
            by_ca: Bytes(ca.sign(&statement.message("ca"))),
            by_predecessor: predecessor.map(|ca| Bytes(ca.sign(&statement.message("predecessor")))),
            statement,
            is_former_retired: false,
            by_owner: Vec::new(),
            by_recovery: Vec::new(),
        }
    }

    pub fn parse(json: &[u8]) -> Result<Self, Invalid> {
        serde_json::from_slice(json)
            .map_err(|_| Invalid::new("not a succession, or one from a newer release"))
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a succession has only string keys")
    }

    pub fn statement(&self) -> &Statement {
        &self.statement.1
    }

    /// The CAs that are trusted after it, the newest first.
    pub fn cas(&self) -> CaBundle {
        self.statement().cas(self.is_former_retired)
    }

    /// A number other than 0 that tells it from every other, and from itself before a retirement.
    pub fn version(&self) -> u64 {
        short_id(&self.statement.message(ca_purpose(self.is_former_retired)))
    }

    pub fn sign_as_owner(&mut self, key: &PrivateKey) {
        self.by_owner.push(Bytes(key.signature(&self.statement.message("owner"))));
    }

    pub fn sign_for_recovery(&mut self, key: &RecoveryKey) {
        let signature = key.sign(&self.statement.message("recovery"));
        self.by_recovery.push((key.public(), Bytes(signature)));
    }

    /// Takes the owner's signatures from a copy of itself.
    pub fn take_signatures(&mut self, signed: Self) {
        (self.by_owner, self.by_recovery) = (signed.by_owner, signed.by_recovery);
    }

    pub fn retire_former(&mut self, ca: &Authority) {
        self.is_former_retired = true;
        self.by_ca = Bytes(ca.sign(&self.statement.message(ca_purpose(true))));
    }

    /// Whether a client that has followed `last` takes this one.
    pub fn follows(&self, last: &Statement) -> bool {
        let (own, message) = (self.statement(), |purpose| self.statement.message(purpose));
        let by_recovery = || {
            self.by_recovery.iter().any(|(key, signature)| {
                last.names_recovery_key(key) && key.verifies(&message("recovery"), &signature.0)
            })
        };
        // An owner key that has been replaced must not be enough either.
        let by_owner = || {
            (self.by_predecessor.iter())
                .any(|one| last.ca.has_signed(&message("predecessor"), &one.0))
                && self
                    .by_owner
                    .iter()
                    .any(|one| last.owner_key.verifies(&message("owner"), &one.0))
        };
        own.origin == last.origin
            && own.position > last.position
            && (by_owner() || by_recovery())
            && self.is_signed_by_its_ca()
    }

    fn is_signed_by_its_ca(&self) -> bool {
        let message = self.statement.message(ca_purpose(self.is_former_retired));
        self.statement().ca.has_signed(&message, &self.by_ca.0)
    }
}

impl Anchor {
    /// For a client that has only pins or certificates. It takes the word of the latest of those CAs for the owner's
    /// keys, and goes on from there. `None` if the chain has none of them.
    pub fn find(pins: &[CaPin], chain: &[Succession]) -> Option<Self> {
        let mut anchor = Self::start_at(pins, chain)?;
        // The links before its start have the cluster's earlier pins.
        let whole = Self::start_at(&[anchor.statement.origin], chain);
        if let Some(whole) = whole.filter(|whole| whole.statement == anchor.statement) {
            whole.earlier_pins.into_iter().for_each(|pin| anchor.note_pin(pin));
        }
        Some(anchor)
    }

    fn start_at(pins: &[CaPin], chain: &[Succession]) -> Option<Self> {
        let is_start = |one: &&Succession| {
            pins.contains(&one.statement().ca.pin()) && one.is_signed_by_its_ca()
        };
        let mut anchor = Self::at(chain.iter().rfind(is_start)?);
        anchor.follow(chain);
        Some(anchor)
    }

    /// Goes as far along a chain as its signatures allow. Anyone may have made the chain.
    pub fn follow(&mut self, chain: &[Succession]) {
        let mut known = self.known_pins();
        for next in chain {
            let is_retirement = next.is_former_retired
                && !self.is_former_retired
                && *next.statement() == self.statement
                && next.is_signed_by_its_ca();
            if is_retirement || next.follows(&self.statement) {
                *self = Self::at(next);
                known.extend(self.cas().pins());
            }
        }
        let trusted = self.cas().pins();
        self.earlier_pins.clear();
        known.into_iter().filter(|pin| !trusted.contains(pin)).for_each(|pin| self.note_pin(pin));
    }

    /// Notes a pin by which this cluster was once reached.
    pub fn note_pin(&mut self, pin: CaPin) {
        if !self.earlier_pins.contains(&pin) && !self.cas().pins().contains(&pin) {
            self.earlier_pins.push(pin);
        }
    }

    pub fn statement(&self) -> &Statement {
        &self.statement
    }

    /// The CAs that it trusts, the newest first.
    pub fn cas(&self) -> CaBundle {
        self.statement.cas(self.is_former_retired)
    }

    /// As [`Succession::version`].
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Those of the CAs that it trusts, and then those of the cluster's earlier CAs.
    pub fn known_pins(&self) -> Vec<CaPin> {
        [self.cas().pins(), self.earlier_pins.clone()].concat()
    }

    fn at(succession: &Succession) -> Self {
        Self {
            statement: succession.statement().clone(),
            is_former_retired: succession.is_former_retired,
            version: succession.version(),
            earlier_pins: Vec::new(),
        }
    }
}

impl Text {
    /// The purpose keeps one signer's signature from passing for another's.
    fn message(&self, purpose: &str) -> Vec<u8> {
        format!("hearth succession {purpose}\0{}", self.0).into()
    }
}

impl TryFrom<String> for Text {
    type Error = Invalid;

    fn try_from(json: String) -> Result<Self, Invalid> {
        let statement = serde_json::from_str(&json).ok();
        let statement = statement.filter(|statement: &Statement| statement.version == VERSION);
        Ok(Self(json, statement.ok_or_else(|| Invalid::new("not a succession's statement"))?))
    }
}

impl From<Text> for String {
    fn from(text: Text) -> Self {
        text.0
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.epoch, self.serial)
    }
}

impl FromStr for Position {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let position = text.split_once('-').and_then(|(epoch, serial)| {
            Some(Self { epoch: epoch.parse().ok()?, serial: serial.parse().ok()? })
        });
        position.ok_or_else(|| Invalid::new("it is not the position of a succession"))
    }
}

fn ca_purpose(is_former_retired: bool) -> &'static str {
    if is_former_retired { "retirement" } else { "ca" }
}

fn hash_of(key: &RecoveryPublicKey) -> String {
    sha256_hex(key.to_string().as_bytes())
}

#[cfg(test)]
mod tests;
