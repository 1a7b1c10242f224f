//! Between the wire's plain values and the model's checked ones.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use hearth_attest::{Credential, Parcel, PcrValues, Quote};
use hearth_model::artifact::SystemHashes;
use hearth_model::{AdmissionPolicy, ClusterConfig, Invalid};
use hearth_pki::succession::{Position, Succession};
use hearth_pki::{CaBundle, Certificate};
use jiff::Timestamp;

use crate::v1;

pub fn time_to_wire(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

pub fn time_from_wire(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok())
}

pub fn duration_to_wire(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

pub fn duration_from_wire(duration: Option<prost_types::Duration>) -> Result<Duration, Invalid> {
    let duration = duration.and_then(|duration| duration.try_into().ok());
    duration.ok_or_else(|| Invalid::new("a duration is missing or negative"))
}

/// The usual one, unless an assignment has one that a link policy could have.
pub fn heartbeat_from_wire(heartbeat: Option<prost_types::Duration>) -> Duration {
    let given = duration_from_wire(heartbeat).ok();
    given
        .and_then(|given| hearth_model::LinkLimits::check_heartbeat(given).ok())
        .unwrap_or(hearth_model::DEFAULT_HEARTBEAT)
}

pub fn optional_duration_from_wire(
    duration: Option<prost_types::Duration>,
) -> Result<Option<Duration>, Invalid> {
    duration.map(|duration| duration_from_wire(Some(duration))).transpose()
}

/// One that this release cannot read is left out. A client then follows the chain only up to there.
pub fn successions_from_wire(chain: &[Vec<u8>]) -> Vec<Succession> {
    chain.iter().filter_map(|json| Succession::parse(json).ok()).collect()
}

impl From<Position> for v1::SuccessionPosition {
    fn from(Position { epoch, serial }: Position) -> Self {
        Self { epoch, serial }
    }
}

impl From<v1::SuccessionPosition> for Position {
    fn from(v1::SuccessionPosition { epoch, serial }: v1::SuccessionPosition) -> Self {
        Self { epoch, serial }
    }
}

pub fn bundle_to_wire(bundle: &CaBundle) -> Vec<Vec<u8>> {
    bundle.iter().map(|ca| ca.der().into()).collect()
}

pub fn bundle_from_wire(bundle: &[Vec<u8>]) -> Result<CaBundle, Invalid> {
    bundle.iter().map(|der| Certificate::try_from(der.as_slice())).collect()
}

pub fn list_to_wire(values: impl IntoIterator<Item = impl Display>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

pub fn list_from_wire<T: FromStr<Err = Invalid>>(values: &[String]) -> Result<Vec<T>, Invalid> {
    values.iter().map(|value| value.parse()).collect()
}

/// From the fields that every message with a policy has.
pub fn policy_from_wire(
    labels: BTreeMap<String, String>,
    roles: &[String],
    auto_approve: bool,
    uses: Option<u32>,
) -> Result<AdmissionPolicy, Invalid> {
    let mut policy = AdmissionPolicy::default();
    (policy.labels, policy.roles) =
        (labels.try_into()?, list_from_wire(roles)?.into_iter().collect());
    (policy.auto_approve, policy.uses) = (auto_approve, uses);
    Ok(policy)
}

impl From<&ClusterConfig> for v1::ClusterConfig {
    fn from(config: &ClusterConfig) -> Self {
        Self {
            domain: config.domain.to_string(),
            tpm: config.tpm.to_string(),
            pcrs: config.pcrs.iter().map(u32::from).collect(),
            storage: config.storage.to_string(),
            certificate_lifetime: Some(duration_to_wire(config.certificate_lifetime)),
            endpoints: list_to_wire(&config.endpoints),
            backup_interval: Some(duration_to_wire(config.backup_interval)),
            backup_count: config.backup_count,
            audit_retention: Some(duration_to_wire(config.audit_retention)),
            audit_count: config.audit_count,
            attestation: config.attestation.to_string(),
            site_label: config.site_label.clone(),
            oidc: config.oidc.settings().map(|(key, value)| (key.into(), value)).into(),
            remote: config.remote.shown_settings().map(|(key, value)| (key.into(), value)).into(),
        }
    }
}

/// Pages of about a mebibyte. That leaves room for one large item within gRPC's limit for a message.
pub fn pages_of<T: prost::Message>(items: impl IntoIterator<Item = T>) -> Vec<Vec<T>> {
    let (mut pages, mut bytes) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        let size = item.encoded_len();
        match pages.last_mut().filter(|_| bytes < 1 << 20) {
            Some(page) => page.push(item),
            None => {
                pages.push(vec![item]);
                bytes = 0;
            }
        }
        bytes += size;
    }
    pages
}

impl From<SystemHashes> for v1::SystemHashes {
    fn from(SystemHashes { image, kernel, pcr11 }: SystemHashes) -> Self {
        Self { image: image.to_string(), kernel: kernel.to_string(), pcr11: pcr11.to_string() }
    }
}

impl TryFrom<v1::SystemHashes> for SystemHashes {
    type Error = Invalid;

    fn try_from(
        v1::SystemHashes { image, kernel, pcr11 }: v1::SystemHashes,
    ) -> Result<Self, Invalid> {
        Ok(Self { image: image.parse()?, kernel: kernel.parse()?, pcr11: pcr11.parse()? })
    }
}

impl From<Credential> for v1::Credential {
    fn from(Credential { blob, seed }: Credential) -> Self {
        Self { blob, seed }
    }
}

impl From<v1::Credential> for Credential {
    fn from(v1::Credential { blob, seed }: v1::Credential) -> Self {
        Self { blob, seed }
    }
}

impl From<Parcel> for v1::Parcel {
    fn from(Parcel { credential, ciphertext }: Parcel) -> Self {
        Self { credential: Some(credential.into()), ciphertext }
    }
}

impl From<v1::Parcel> for Parcel {
    fn from(v1::Parcel { credential, ciphertext }: v1::Parcel) -> Self {
        Self { credential: credential.unwrap_or_default().into(), ciphertext }
    }
}

impl TryFrom<&v1::Evidence> for Quote {
    type Error = Invalid;

    fn try_from(evidence: &v1::Evidence) -> Result<Self, Invalid> {
        if !evidence.failure.is_empty() {
            return Err(Invalid::new(format!(
                "its TPM gave no quote, and it says: {}",
                hearth_model::one_line(&evidence.failure)
            )));
        }
        Ok(Self {
            message: evidence.quote.clone(),
            signature: evidence.signature.clone(),
            pcrs: PcrValues::from_wire(&evidence.pcrs)?,
        })
    }
}
