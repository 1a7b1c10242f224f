//! A connection's challenge to a TPM, and what the answer proves.

use std::collections::BTreeSet;

use hearth_attest::{
    AttestationKey, Boot, BootChanges, Credential, EndorsementKey, Nonce, PcrValues, Quote,
    VendorCertificate, activation_answer,
};
use hearth_model::{AttestationMode, ClusterConfig, Invalid, NodeId};
use hearth_pki::{ChannelBinding, SecretKey};
use hearth_proto::v1;

use crate::records::{AttestationRecord, TrustId, TrustRecord, Trusted};
use crate::store::State;

const MAX_ENDORSEMENTS: usize = 8;
const MAX_CERTIFICATE_BYTES: usize = 32 << 10;

/// What is wrong with a key is kept for the call that relies on it, where it has consequences.
pub(crate) struct Challenge {
    /// Taken by the first answer.
    nonce: Option<Nonce>,
    pcrs: BTreeSet<u8>,
    key: Result<AttestationKey, Invalid>,
    activation: Result<Option<(Endorsement, SecretKey)>, Invalid>,
}

#[derive(Clone)]
pub(crate) struct Endorsement {
    pub key: EndorsementKey,
    pub issuer: Option<String>,
    pub trusted_by: Option<TrustId>,
}

/// A TPM has signed these values just now, on this connection. Only [`Challenge::examine`] makes one.
pub(crate) struct Proof {
    pub key: AttestationKey,
    pub pcrs: PcrValues,
    /// There if that key has also been shown to be in one TPM with this.
    pub endorsement: Option<Endorsement>,
    /// Of this boot, and of an earlier one. Nothing about them is verified.
    logs: [Vec<u8>; 2],
}

impl Proof {
    pub fn changes_since(&self, before: &PcrValues) -> BootChanges {
        let [now, earlier] = &self.logs;
        BootChanges::between(
            Boot { pcrs: before, log: earlier },
            Boot { pcrs: &self.pcrs, log: now },
        )
    }
}

/// Whether a locked node must first show its endorsement keys, because it has another attestation key at each boot.
pub(crate) fn has_new_key(state: &State, id: NodeId, asked: &v1::GetChallengeRequest) -> bool {
    let known = state.get::<AttestationRecord>(&id).and_then(|record| record.hardware.as_ref());
    asked.endorsements.is_empty()
        && known.is_some_and(|known| known.attestation_key.0 != asked.attestation_key)
}

/// The reply to a node that gets no challenge: it needs none, or must first show its endorsement keys.
pub(crate) fn not_yet(
    state: &State,
    config: &ClusterConfig,
    id: NodeId,
    asked: &v1::GetChallengeRequest,
) -> Option<v1::GetChallengeResponse> {
    let known = state.get::<AttestationRecord>(&id).and_then(|record| record.hardware.as_ref());
    let is_known = known
        .is_some_and(|known| known.is_accepted && known.attestation_key.0 == asked.attestation_key);
    let is_off = config.attestation == AttestationMode::Off && known.is_some();
    let is_key = |(_, entry): (_, &TrustRecord)| matches!(entry.subject, Trusted::Ek { .. });
    (is_off || !is_known && asked.endorsements.is_empty()).then(|| v1::GetChallengeResponse {
        challenge: None,
        needs_endorsements: !is_off,
        needs_all_endorsements: state.all::<TrustRecord>().any(is_key),
    })
}

impl Challenge {
    pub fn new(
        state: &State,
        asked: &v1::GetChallengeRequest,
        pcrs: BTreeSet<u8>,
    ) -> (Self, v1::Challenge) {
        let (nonce, key) = (Nonce::generate(), AttestationKey::parse(&asked.attestation_key));
        let mut wire = v1::Challenge {
            nonce: nonce.0.into(),
            pcrs: pcrs.iter().map(|index| u32::from(*index)).collect(),
            ..Default::default()
        };
        let activation = choose(state, asked).and_then(|chosen| {
            let (Some((endorsement, public)), Ok(key)) = (chosen, &key) else { return Ok(None) };
            let secret = SecretKey::generate();
            wire.credential = Some(Credential::make(&endorsement.key, key, &secret)?.into());
            wire.endorsement_key = public.into();
            Ok(Some((endorsement, secret)))
        });
        (Self { nonce: Some(nonce), pcrs, key, activation }, wire)
    }

    pub fn examine(
        challenge: Option<&mut Self>,
        evidence: Option<&v1::Evidence>,
        binding: &ChannelBinding,
    ) -> Result<Proof, Invalid> {
        let evidence = evidence.ok_or_else(|| Invalid::new("it has shown no quote"))?;
        let quote = Quote::try_from(evidence)?;
        let challenge = challenge.ok_or_else(|| {
            Invalid::new(
                "the quote is replayed from another connection: this connection has had no challenge",
            )
        })?;
        let (nonce, key) = (challenge.nonce.take(), challenge.key.clone()?);
        quote.verify(&key, binding, nonce)?;
        if !quote.pcrs.indices().eq(challenge.pcrs.iter().copied()) {
            return Err(Invalid::new("the quote is not of the PCRs that were asked for"));
        }
        let answer = SecretKey::try_from(evidence.activation.as_slice()).ok();
        let endorsement = match challenge.activation.clone()? {
            Some((_, secret)) if answer != Some(activation_answer(&secret, binding)) => {
                return Err(Invalid::new(
                    "it did not open the credential, so its attestation key is not in the TPM that has this endorsement key",
                ));
            }
            activation => activation.map(|(endorsement, _)| endorsement),
        };
        let logs = [evidence.event_log.clone(), evidence.earlier_event_log.clone()];
        Ok(Proof { key, pcrs: quote.pcrs, endorsement, logs })
    }
}

/// A TPM has several endorsement keys. This takes one that is listed, else one that a listed CA vouches
/// for, else the first.
fn choose<'a>(
    state: &State,
    asked: &'a v1::GetChallengeRequest,
) -> Result<Option<(Endorsement, &'a [u8])>, Invalid> {
    let read = |bytes: &[u8]| {
        VendorCertificate::find_all(&bytes[..bytes.len().min(MAX_CERTIFICATE_BYTES)])
    };
    let anchors = std::cell::LazyCell::new(|| {
        // CAs' ids sort before those of EKs, of which there may be one for each node.
        let cas = state.all::<TrustRecord>().map_while(|(_, entry)| match &entry.subject {
            Trusted::Ca { certificate, .. } => Some(read(&certificate.0)),
            Trusted::Ek { .. } => None,
        });
        cas.flatten().collect::<Vec<_>>()
    });
    let weigh = |offer: &'a v1::Endorsement| {
        let key = EndorsementKey::parse(&offer.key)?;
        let chain = [read(&offer.certificate), read(&asked.intermediates)].concat();
        let certificate = chain.iter().find(|certificate| certificate.certifies(&key));
        let (rank, trusted_by) = match state
            .get::<TrustRecord>(&TrustId::of_ek(key.hash()))
            .map(|entry| &entry.subject)
        {
            Some(Trusted::Ek { hash, .. }) if *hash == key.hash() => {
                (0, Some(TrustId::of_ek(*hash)))
            }
            _ => match certificate.and_then(|certificate| certificate.anchor(&chain, &anchors)) {
                Some(anchor) => (1, Some(TrustId::of_ca(anchor.der()))),
                None => (2, None),
            },
        };
        let issuer = certificate.map(VendorCertificate::issuer);
        Ok((rank, (Endorsement { issuer, key, trusted_by }, offer.key.as_slice())))
    };
    let offers = asked.endorsements.iter().take(MAX_ENDORSEMENTS).map(weigh);
    let best =
        offers.min_by_key(|offer: &Result<_, Invalid>| offer.as_ref().map_or(3, |(rank, _)| *rank));
    Ok(best.transpose()?.map(|(_, chosen)| chosen))
}
