//! What a machine has proved, and whether that is enough to send it a secret. `docs/threat-model.md` has the rules.

use std::fmt;
use std::str::FromStr;

use hearth_model::{Invalid, NodeId, Reason};
use hearth_pki::{Bytes, PrivateKey, RecoveryKey, fingerprint};
use hearth_terminal::Failure;
use serde::Deserialize;
use zeroize::Zeroizing;

/// Names a machine by its TPM, or by a key on its disk if it has no TPM.
#[derive(Clone, Debug, PartialEq)]
pub struct Fingerprint(String);

/// What a machine has proved on one connection.
#[derive(Default)]
pub struct Proofs {
    /// The `TPMT_PUBLIC` of its TPM.
    pub endorsement_key: Option<Vec<u8>>,
    /// The node whose join key it holds.
    pub join_key_of: Option<NodeId>,
    pub fingerprint: Option<Fingerprint>,
}

/// An open recovery envelope. Anyone who has the recovery public key can make one, but only with a join key of their own.
pub struct Envelope {
    /// From the join key.
    pub node_id: NodeId,
    /// Only a member's envelope has it, and not that of one that has been alone since its cluster was made or restored.
    pub name: Option<String>,
    endorsement_key: Option<Vec<u8>>,
    pub plain: Zeroizing<Vec<u8>>,
}

impl Proofs {
    /// The node that the machine has shown itself to be. If the envelope names a TPM, the join key is not enough.
    pub fn node(&self, envelope: Option<&Envelope>) -> Option<NodeId> {
        match envelope.filter(|envelope| envelope.endorsement_key.is_some()) {
            Some(envelope) => {
                (envelope.endorsement_key == self.endorsement_key).then_some(envelope.node_id)
            }
            None => self.join_key_of,
        }
    }

    /// A fingerprint that the operator has `given` must match. With none, the node must be proved.
    pub fn allow(
        &self,
        is_proved: bool,
        given: Option<&Fingerprint>,
        why_not_proved: &str,
    ) -> Result<(), Failure> {
        let message = match (given, &self.fingerprint) {
            (None, _) if is_proved => return Ok(()),
            (Some(given), Some(own)) if given == own => return Ok(()),
            (Some(given), Some(own)) => format!(
                "the machine's fingerprint is {own}, and not {given}, so nothing was sent; check --node-address"
            ),
            (None, Some(own)) => format!(
                "{why_not_proved}, so nothing was sent. The machine at this address has the fingerprint {own}. If the \
                 real machine's console shows the same, repeat this command with --fingerprint"
            ),
            (_, None) => {
                "the machine proves no fingerprint, so nothing was sent; its TPM may be broken"
                    .into()
            }
        };
        Err(Failure::new(Reason::Untrusted, message))
    }
}

impl Envelope {
    pub fn open(file: &[u8], key: &RecoveryKey) -> Result<Self, Failure> {
        #[derive(Deserialize)]
        struct Contents {
            configuration: Configuration,
        }
        #[derive(Deserialize)]
        struct Configuration {
            join_key: PrivateKey,
            endorsement_key: Option<Bytes>,
            roster: Option<Roster>,
        }
        #[derive(Deserialize)]
        struct Roster {
            members: Vec<Member>,
        }
        #[derive(Deserialize)]
        struct Member {
            node_id: NodeId,
            name: Option<String>,
        }

        let unusable = |why: &dyn fmt::Display| {
            Failure::failed(format_args!("cannot use the node's recovery envelope: {why}"))
        };
        if file.is_empty() {
            return Err(unusable(
                &"the machine has none; use `ctl node reset`, or restore with --from",
            ));
        }
        let plain = key.decrypt(file).map_err(|why| unusable(&why))?;
        // A machine could send a backup in its place, to have it opened.
        let Contents { configuration } = crate::commands::node::envelope_json(&plain)
            .and_then(|json| serde_json::from_slice(json).ok())
            .ok_or_else(|| unusable(&"the file is not an envelope, or is from a newer release"))?;
        let node_id = configuration.join_key.public().node_id();
        let mut members = configuration.roster.into_iter().flat_map(|roster| roster.members);
        Ok(Self {
            node_id,
            name: members.find(|member| member.node_id == node_id).and_then(|own| own.name),
            endorsement_key: configuration.endorsement_key.map(|key| key.0),
            plain,
        })
    }
}

impl Fingerprint {
    pub fn of(public_key: &[u8]) -> Self {
        Self(fingerprint(public_key))
    }
}

impl FromStr for Fingerprint {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim().to_ascii_lowercase();
        if text.len() != 32 || !text.bytes().all(|c| c.is_ascii_hexdigit()) {
            return Err(Invalid::new(
                "a fingerprint is 32 hex digits, as on the machine's console",
            ));
        }
        Ok(Self(text))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Its `node_id` field is false.
    fn envelope(join_key: &PrivateKey, endorsement_key: Option<&[u8]>) -> Envelope {
        let configuration = json!({
            "node_id": PrivateKey::generate().public().node_id(),
            "join_key": join_key,
            "endorsement_key": endorsement_key.map(|key| Bytes(key.into())),
        });
        let plain = format!("hearth recovery 1 hash\n{}", json!({"configuration": configuration}));
        let key = RecoveryKey::generate();
        Envelope::open(&key.public().encrypt(plain.as_bytes()).unwrap(), &key).unwrap()
    }

    #[test]
    fn a_node_is_proved_by_its_tpm_or_with_none_by_its_join_key() {
        let join_key = PrivateKey::generate();
        let id = Some(join_key.public().node_id());
        let (with_tpm, without) = (envelope(&join_key, Some(b"own")), envelope(&join_key, None));
        let proofs = |tpm: Option<&[u8]>, join_key_of| Proofs {
            endorsement_key: tpm.map(Into::into),
            join_key_of,
            fingerprint: None,
        };
        assert_eq!(proofs(Some(b"own"), None).node(Some(&with_tpm)), id);
        assert_eq!(proofs(Some(b"other"), id).node(Some(&with_tpm)), None);
        assert_eq!(proofs(None, id).node(Some(&with_tpm)), None);
        assert_eq!(proofs(None, id).node(Some(&without)), id);
        assert_eq!(proofs(None, None).node(Some(&without)), None);
        assert_eq!(proofs(Some(b"own"), None).node(None), None);
    }

    #[test]
    fn with_no_proof_only_the_right_fingerprint_gets_a_secret() {
        let (own, other) = (Fingerprint::of(b"own"), Fingerprint::of(b"other"));
        let proofs = Proofs { fingerprint: Some(own.clone()), ..Default::default() };
        let is_allowed = |is_proved, given| proofs.allow(is_proved, given, "").is_ok();
        assert!(is_allowed(true, None) && is_allowed(false, Some(&own)));
        assert!(!is_allowed(false, None) && !is_allowed(false, Some(&other)));
        assert!(!is_allowed(true, Some(&other)));
        assert!(Proofs::default().allow(false, Some(&own), "").is_err());
        assert_eq!(own.to_string().to_uppercase().parse::<Fingerprint>().unwrap(), own);
        assert!(own.to_string()[..8].parse::<Fingerprint>().is_err());
    }

    #[test]
    fn nothing_but_an_envelope_for_this_key_is_opened() {
        let key = RecoveryKey::generate();
        let error = |file: &[u8]| Envelope::open(file, &key).err().unwrap().to_string();
        assert!(error(b"").contains("has none"));
        let backup = b"hearth backup 1\n{}";
        assert!(error(&key.public().encrypt(backup).unwrap()).contains("not an envelope"));
        let foreign = RecoveryKey::generate().public().encrypt(backup).unwrap();
        assert!(error(&foreign).contains("another recovery key"));
    }
}
