//! The TPM commands for endorsement keys and their certificates. They block.
//!
//! The templates and the indices are those of the TCG's EK Credential Profile.

use hearth_attest::Credential;
use hearth_pki::SecretKey;
use hearth_proto::v1::Endorsement;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, DefaultKey, ek, nv};
use tss_esapi::constants::{CapabilityType, SessionType};
use tss_esapi::handles::{AuthHandle, KeyHandle, NvIndexTpmHandle, PersistentTpmHandle, TpmHandle};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{CapabilityData, Public};
use tss_esapi::traits::{Marshall, UnMarshall};
use tss_esapi::{Context, Error, WrapperErrorKind};

use super::TpmError;
use super::sealing::{failed, is_out_of_slots, primary, session};

/// Where a vendor may leave the RSA key, which can take half a minute to derive.
const PERSISTENT_RSA: u32 = 0x8101_0001;
const INTERMEDIATES: std::ops::RangeInclusive<u32> = 0x01c0_0100..=0x01c0_01ff;

/// The quickest first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    P256,
    P384,
    Rsa2048,
}

/// What a TPM can show of its origin.
#[derive(Clone, Debug)]
pub(crate) struct Endorsements {
    pub keys: Vec<Endorsement>,
    pub intermediates: Vec<u8>,
}

impl Kind {
    pub fn of(public: &[u8]) -> Option<Self> {
        match Public::unmarshall(public).ok()? {
            Public::Rsa { .. } => Some(Self::Rsa2048),
            Public::Ecc { parameters, .. } if parameters.ecc_curve() == EccCurve::NistP384 => {
                Some(Self::P384)
            }
            _ => Some(Self::P256),
        }
    }

    fn certificate_index(self) -> u32 {
        match self {
            Self::Rsa2048 => 0x01c0_0002,
            Self::P256 => 0x01c0_000a,
            Self::P384 => 0x01c0_0016,
        }
    }

    fn load(self, tpm: &mut Context) -> Result<(KeyHandle, Public), Error> {
        if self == Self::Rsa2048
            && handles_from(tpm, PERSISTENT_RSA)?.first() == Some(&PERSISTENT_RSA)
        {
            let handle = tpm
                .tr_from_tpm_public(TpmHandle::Persistent(PersistentTpmHandle::new(
                    PERSISTENT_RSA,
                )?))?
                .into();
            if let (public @ Public::Rsa { .. }, ..) = tpm.read_public(handle)? {
                return Ok((handle, public));
            }
        }
        let algorithm = match self {
            Self::P256 => AsymmetricAlgorithmSelection::Ecc(EccCurve::NistP256),
            Self::P384 => AsymmetricAlgorithmSelection::Ecc(EccCurve::NistP384),
            Self::Rsa2048 => AsymmetricAlgorithmSelection::Rsa(RsaKeyBits::Rsa2048),
        };
        primary(
            tpm,
            Hierarchy::Endorsement,
            ek::create_ek_public_from_default_template_2(algorithm, DefaultKey)?,
        )
    }

    /// Its `TPMT_PUBLIC`.
    pub fn public(self, tpm: &mut Context) -> Result<Vec<u8>, TpmError> {
        let mut read = || {
            let (handle, public) = self.load(tpm)?;
            // This frees a slot for the next. A persistent key takes none, and cannot be flushed.
            if self != Self::Rsa2048 {
                tpm.flush_context(handle.into())?;
            }
            public.marshall()
        };
        read().map_err(failed(
            "make its endorsement key (which needs an endorsement hierarchy with no password)",
        ))
    }
}

/// The keys that have a certificate, or else the quickest. With `all`, every key that the TPM can make.
pub(super) fn endorsements(tpm: &mut Context, all: bool) -> Result<Endorsements, TpmError> {
    let indices = handles_from(tpm, Kind::Rsa2048.certificate_index())
        .map_err(failed("list its certificates"))?;
    let kinds = [Kind::P256, Kind::P384, Kind::Rsa2048];
    let certificates = kinds.map(|kind| {
        indices
            .contains(&kind.certificate_index())
            .then(|| read_index(tpm, kind.certificate_index()))
    });
    let (has_any, mut keys, mut failure) =
        (certificates.iter().any(Option::is_some), Vec::new(), None);
    for (kind, certificate) in kinds.into_iter().zip(certificates) {
        if all || certificate.is_some() || !has_any && keys.is_empty() {
            match kind.public(tpm) {
                Ok(key) => {
                    keys.push(Endorsement { key, certificate: certificate.unwrap_or_default() })
                }
                Err(error) if is_out_of_slots(&error) => return Err(error),
                Err(error) => failure = failure.or(Some(error)),
            }
        }
    }
    if let Some(error) = failure.filter(|_| keys.is_empty()) {
        return Err(error);
    }
    // A certificate may run on from one index into the next.
    let intermediates = indices
        .iter()
        .filter(|index| INTERMEDIATES.contains(index))
        .flat_map(|index| read_index(tpm, *index));
    Ok(Endorsements { keys, intermediates: intermediates.collect() })
}

/// The credential's secret, if it is for this TPM's key of that kind, and for `subject`.
pub(super) fn activate(
    tpm: &mut Context,
    kind: Kind,
    subject: KeyHandle,
    credential: &Credential,
) -> Result<SecretKey, TpmError> {
    let mut activate = || {
        let (key, _) = kind.load(tpm)?;
        // Salted, so that the secret does not cross the bus in the clear. The two older templates allow
        // only a policy.
        let authorization = session(
            tpm,
            Some(key),
            if kind == Kind::P384 { SessionType::Hmac } else { SessionType::Policy },
        )?;
        if kind != Kind::P384 {
            let policy = authorization.try_into()?;
            tpm.execute_with_session(Some(AuthSession::Password), |tpm| {
                tpm.policy_secret(
                    policy,
                    AuthHandle::Endorsement,
                    Default::default(),
                    Default::default(),
                    Default::default(),
                    None,
                )
            })?;
        }
        let (blob, seed) =
            (credential.blob.as_slice().try_into()?, credential.seed.as_slice().try_into()?);
        let sessions = (Some(AuthSession::Password), Some(authorization), None);
        let secret = tpm.execute_with_sessions(sessions, |tpm| {
            tpm.activate_credential(subject, key, blob, seed)
        })?;
        secret
            .value()
            .try_into()
            .map_err(|_| Error::WrapperError(WrapperErrorKind::WrongValueFromTpm))
    };
    activate().map_err(failed("open the credential (is it for another TPM?)"))
}

fn handles_from(tpm: &mut Context, first: u32) -> Result<Vec<u32>, Error> {
    Ok(match tpm.get_capability(CapabilityType::Handles, first, 64)?.0 {
        CapabilityData::Handles(handles) => {
            handles.into_inner().into_iter().map(u32::from).collect()
        }
        _ => Vec::new(),
    })
}

/// Empty if it cannot be read. The owner's right is tried first, since using it counts towards no lockout.
fn read_index(tpm: &mut Context, index: u32) -> Vec<u8> {
    let mut read = || {
        let index = NvIndexTpmHandle::new(index)?;
        let own = NvAuth::NvIndex(tpm.tr_from_tpm_public(TpmHandle::NvIndex(index))?.into());
        let mut read = |right| {
            tpm.execute_with_session(Some(AuthSession::Password), |tpm| {
                nv::read_full(tpm, right, index)
            })
        };
        read(NvAuth::Owner).or_else(|_| read(own))
    };
    read()
        .inspect_err(|error| tracing::debug!("cannot read the TPM's index {index:#x}: {error}"))
        .unwrap_or_default()
}
