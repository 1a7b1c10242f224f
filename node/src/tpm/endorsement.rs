//! The TPM commands for endorsement keys and their certificates. They block.
//!
//! The templates and the indices are those of the TCG's EK Credential Profile.

use hearth_attest::Credential;
use hearth_pki::SecretKey;
use hearth_proto::v1::Endorsement;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, DefaultKey, ek};
use tss_esapi::attributes::ObjectAttributes;
use tss_esapi::constants::SessionType;
use tss_esapi::handles::{AuthHandle, KeyHandle, NvIndexTpmHandle, SessionHandle, TpmHandle};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::{Hierarchy, NvAuth};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::Public;
use tss_esapi::traits::{Marshall, UnMarshall};
use tss_esapi::{Error, WrapperErrorKind};

use super::device::{Device, Key, failed, if_able};
use super::sealing::session;
use super::{TpmError, storage_key};

/// Where a vendor may leave the RSA key, which can take half a minute to derive.
const PERSISTENT_RSA: u32 = 0x8101_0001;
const INTERMEDIATES: std::ops::RangeInclusive<u32> = 0x01c0_0100..=0x01c0_01ff;
/// Every TPM reads this much at once.
const NV_CHUNK: usize = 512;
/// The profile's "PolicyB" for SHA-256.
const HIGH_RANGE_POLICY: [u8; 32] = [
    0xca, 0x3d, 0x0a, 0x99, 0xa2, 0xb9, 0x39, 0x06, 0xf7, 0xa3, 0x34, 0x24, 0x14, 0xef, 0xcf, 0xb3,
    0xa3, 0x85, 0xd4, 0x4c, 0xd1, 0xfd, 0x45, 0x90, 0x89, 0xd1, 0x9b, 0x50, 0x71, 0xc0, 0xb7, 0xa0,
];
const USER_WITH_AUTH: u32 = 1 << 6;

/// A template. The profile's later ones are its "high range".
#[derive(Clone, Copy, PartialEq)]
struct Kind {
    algorithm: Algorithm,
    is_high: bool,
    certificate_index: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Algorithm {
    Ecc(EccCurve),
    Rsa(RsaKeyBits),
}

const P256: Kind = Kind::new(Algorithm::Ecc(EccCurve::NistP256), false, 0x0a);
const P384: Kind = Kind::new(Algorithm::Ecc(EccCurve::NistP384), true, 0x16);
const RSA_2048: Kind = Kind::new(Algorithm::Rsa(RsaKeyBits::Rsa2048), false, 0x02);

/// The quickest first.
const KINDS: [Kind; 7] = [
    P256,
    Kind::new(P256.algorithm, true, 0x14),
    P384,
    RSA_2048,
    Kind::new(RSA_2048.algorithm, true, 0x12),
    Kind::new(Algorithm::Rsa(RsaKeyBits::Rsa3072), true, 0x1c),
    Kind::new(Algorithm::Rsa(RsaKeyBits::Rsa4096), true, 0x1e),
];

/// What a TPM can show of its origin.
#[derive(Clone, Debug)]
pub(crate) struct Endorsements {
    pub keys: Vec<Endorsement>,
    pub intermediates: Vec<u8>,
    /// The endorsement hierarchy has a password or is off, so the storage key is shown in the place of an EK.
    pub is_substitute: bool,
}

impl Kind {
    const fn new(algorithm: Algorithm, is_high: bool, index: u32) -> Self {
        Self { algorithm, is_high, certificate_index: 0x01c0_0000 + index }
    }

    /// `None` for a storage key, which has no policy.
    fn of(public: &Public) -> Option<Self> {
        let algorithm = match public {
            Public::Rsa { parameters, .. } => Algorithm::Rsa(parameters.key_bits()),
            Public::Ecc { parameters, .. } => Algorithm::Ecc(parameters.ecc_curve()),
            _ => return None,
        };
        let is_high = public.object_attributes().user_with_auth();
        let kind =
            KINDS.into_iter().find(|kind| (kind.algorithm, kind.is_high) == (algorithm, is_high));
        kind.filter(|_| !public.auth_policy().is_empty())
    }

    fn template(self) -> Result<Public, Error> {
        let algorithm = match self.algorithm {
            Algorithm::Ecc(curve) => AsymmetricAlgorithmSelection::Ecc(curve),
            Algorithm::Rsa(bits) => AsymmetricAlgorithmSelection::Rsa(bits),
        };
        let mut template = ek::create_ek_public_from_default_template_2(algorithm, DefaultKey)?;
        // For two algorithms, tss-esapi has only the earlier template.
        if self.is_high && !template.object_attributes().user_with_auth() {
            match &mut template {
                Public::Rsa { unique, .. } => *unique = Default::default(),
                Public::Ecc { unique, .. } => *unique = Default::default(),
                _ => {}
            }
            if let Public::Rsa { object_attributes, auth_policy, .. }
            | Public::Ecc { object_attributes, auth_policy, .. } = &mut template
            {
                *object_attributes = ObjectAttributes(object_attributes.0 | USER_WITH_AUTH);
                *auth_policy = HIGH_RANGE_POLICY.as_slice().try_into()?;
            }
        }
        Ok(template)
    }

    /// `None` if this TPM lacks the algorithm, or its endorsement hierarchy has a password.
    fn load(self, tpm: &mut Device) -> Result<Option<Key>, TpmError> {
        let mut load = || {
            if self == RSA_2048
                && let Some(key) = tpm.persistent(PERSISTENT_RSA)?
                && Self::of(&key.public) == Some(self)
            {
                // Anyone can read it. Using it takes the hierarchy's password.
                let trial = session(tpm, None, SessionType::Trial)?;
                let allowed = meet_policy(tpm, trial);
                tpm.flush_context(SessionHandle::from(trial).into())?;
                return allowed.map(|()| key);
            }
            tpm.primary(Hierarchy::Endorsement, self.template()?)
        };
        if_able(load()).map_err(failed("make its endorsement key"))
    }
}

/// The `TPMT_PUBLIC` of the key that the owner sends a locked node's secrets to.
pub(super) fn key_for_unlocking(tpm: &mut Device) -> Result<Vec<u8>, TpmError> {
    let key = load_for_unlocking(tpm)?;
    public_of(tpm, &key)
}

fn load_for_unlocking(tpm: &mut Device) -> Result<Key, TpmError> {
    for kind in [P256, RSA_2048] {
        if let Some(key) = kind.load(tpm)? {
            return Ok(key);
        }
    }
    Ok(storage_key::preferred(tpm)?.0)
}

/// It also unloads the key.
fn public_of(tpm: &mut Device, key: &Key) -> Result<Vec<u8>, TpmError> {
    tpm.unload(key).and_then(|()| key.public.marshall()).map_err(failed("read its endorsement key"))
}

/// The keys that have a certificate, or else the quickest. With `all`, also the usual ones that have none.
pub(super) fn endorsements(tpm: &mut Device, all: bool) -> Result<Endorsements, TpmError> {
    let unlisted = failed("list its certificates");
    let indices = tpm.handles_from(RSA_2048.certificate_index).map_err(&unlisted)?;
    let (certified, others): (Vec<_>, Vec<_>) =
        KINDS.into_iter().partition(|kind| indices.contains(&kind.certificate_index));
    let mut keys = Vec::new();
    for kind in certified {
        if let Some(key) = kind.load(tpm)? {
            let certificate = read_index(tpm, kind.certificate_index)?;
            keys.push(Endorsement { key: public_of(tpm, &key)?, certificate });
        }
    }
    for kind in others.into_iter().filter(|kind| [P256, P384, RSA_2048].contains(kind)) {
        if (all || keys.is_empty())
            && let Some(key) = kind.load(tpm)?
        {
            keys.push(Endorsement { key: public_of(tpm, &key)?, certificate: Vec::new() });
        }
    }
    let is_substitute = keys.is_empty();
    if is_substitute {
        keys.push(Endorsement { key: key_for_unlocking(tpm)?, certificate: Vec::new() });
    }
    // A certificate may run on from one index into the next.
    let mut intermediates = Vec::new();
    for index in tpm.handles_from(*INTERMEDIATES.start()).map_err(unlisted)? {
        if INTERMEDIATES.contains(&index) {
            intermediates.extend(read_index(tpm, index)?);
        }
    }
    Ok(Endorsements { keys, intermediates, is_substitute })
}

/// The credential's secret, if it is for `subject` and for this TPM's key: that one, or else the one for unlocking.
pub(super) fn activate(
    tpm: &mut Device,
    public: Option<&[u8]>,
    subject: KeyHandle,
    credential: &Credential,
) -> Result<SecretKey, TpmError> {
    let key = match public.and_then(|public| Kind::of(&Public::unmarshall(public).ok()?)) {
        Some(kind) => kind.load(tpm)?.ok_or(TpmError::Unfit("has no such endorsement key"))?,
        None => load_for_unlocking(tpm)?,
    };
    let mut activate = || {
        // Salted, so that the secret does not cross the bus in the clear. The two earlier templates allow
        // only a policy.
        let needs_policy = !key.public.object_attributes().user_with_auth();
        let kind = if needs_policy { SessionType::Policy } else { SessionType::Hmac };
        let authorization = session(tpm, Some(key.handle), kind)?;
        if needs_policy {
            meet_policy(tpm, authorization)?;
        }
        let (blob, seed) =
            (credential.blob.as_slice().try_into()?, credential.seed.as_slice().try_into()?);
        let sessions = (Some(AuthSession::Password), Some(authorization), None);
        let secret = tpm.execute_with_sessions(sessions, |tpm| {
            tpm.activate_credential(subject, key.handle, blob, seed)
        })?;
        secret
            .value()
            .try_into()
            .map_err(|_| Error::WrapperError(WrapperErrorKind::WrongValueFromTpm))
    };
    activate().map_err(failed("open the credential (is it for another TPM?)"))
}

/// Shows the endorsement hierarchy's empty password.
fn meet_policy(tpm: &mut Device, session: AuthSession) -> Result<(), Error> {
    let policy = session.try_into()?;
    let met = tpm.execute_with_session(Some(AuthSession::Password), |tpm| {
        let (nonce, hash, reference) = Default::default();
        tpm.policy_secret(policy, AuthHandle::Endorsement, nonce, hash, reference, None)
    });
    met.map(drop)
}

/// Empty if this TPM lets no one read it. The owner's right is tried first, since using it counts towards no lockout.
fn read_index(tpm: &mut Device, index: u32) -> Result<Vec<u8>, TpmError> {
    let mut read = || {
        let handle =
            tpm.tr_from_tpm_public(TpmHandle::NvIndex(NvIndexTpmHandle::new(index)?))?.into();
        let size = tpm.nv_read_public(handle)?.0.data_size();
        for right in [NvAuth::Owner, NvAuth::NvIndex(handle)] {
            let chunks = tpm.execute_with_session(Some(AuthSession::Password), |tpm| {
                let chunk = |at: usize| {
                    let length = NV_CHUNK.min(size - at);
                    Ok(tpm.nv_read(right, handle, length as u16, at as u16)?.to_vec())
                };
                (0..size).step_by(NV_CHUNK).map(chunk).collect::<Result<Vec<_>, Error>>()
            });
            if let Some(chunks) = if_able(chunks)? {
                return Ok(chunks.concat());
            }
        }
        Ok(Vec::new())
    };
    read().map_err(failed("read a certificate"))
}
