//! From a locked node's envelope to a parcel for its TPM.

use hearth_attest::{AttestationKey, EndorsementKey, Parcel};
use hearth_model::{ClusterId, NodeId, Reason};
use hearth_pki::{Bytes, RecoveryKey};
use hearth_proto::v1::Lock;
use hearth_terminal::Failure;
use serde_json::Value;
use zeroize::Zeroizing;

/// An open envelope. All of it but the attestation key is from inside, where no impostor can alter it.
pub struct Secrets {
    pub node_id: NodeId,
    /// Only a member's envelope has it.
    pub name: Option<String>,
    pub endorsement_key: EndorsementKey,
    pub attestation_key: AttestationKey,
    json: Zeroizing<String>,
}

impl Secrets {
    pub fn open(
        lock: &Lock,
        key: &RecoveryKey,
        cluster: Option<ClusterId>,
    ) -> Result<Self, Failure> {
        let unusable = |why: &dyn std::fmt::Display| {
            Failure::failed(format_args!("cannot use the node's recovery envelope: {why}"))
        };
        if lock.envelope.is_empty() {
            return Err(unusable(&"the node has none; undo the change, or reset the node"));
        }
        let plain = key.decrypt(&lock.envelope).map_err(|why| unusable(&why))?;
        let body = crate::commands::node::envelope_json(&plain);
        let envelope = body
            .and_then(|json| serde_json::from_slice::<Value>(json).ok())
            .filter(Value::is_object);
        let mut envelope = envelope
            .ok_or_else(|| unusable(&"the file is not an envelope, or is from a newer release"))?;
        // A member's own unlock key is for the other members or a curator to give, by their own rules.
        envelope["cluster_unlock_key"] = Value::Null;
        let configuration = &envelope["configuration"];
        if configuration["node_id"] != lock.node_id
            || cluster.is_some_and(|id| configuration["cluster_id"] != id.as_str())
        {
            return Err(Failure::new(
                Reason::Untrusted,
                "the recovery envelope belongs to another node, or to another cluster",
            ));
        }
        let endorsement_key: Bytes =
            serde_json::from_value(configuration["endorsement_key"].clone()).map_err(|_| {
                unusable(&"the envelope names no TPM to send the secrets to; run `hearthd recover` on the node")
            })?;
        let mut members = configuration["roster"]["members"].as_array().into_iter().flatten();
        let own = members.find(|member| member["node_id"] == lock.node_id);
        Ok(Self {
            node_id: lock.node_id.parse().map_err(|why| unusable(&why))?,
            name: own.and_then(|member| member["name"].as_str()).map(Into::into),
            endorsement_key: EndorsementKey::parse(&endorsement_key.0)
                .map_err(|why| unusable(&why))?,
            attestation_key: AttestationKey::parse(&lock.attestation_key)
                .map_err(Failure::failed)?,
            json: Zeroizing::new(envelope.to_string()),
        })
    }

    pub fn parcel(&self) -> Result<Parcel, Failure> {
        Parcel::wrap(&self.endorsement_key, &self.attestation_key, self.json.as_bytes())
            .map_err(Failure::failed)
    }
}
