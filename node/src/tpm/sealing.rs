//! The TPM commands that seal a key to PCRs. They block.
//!
//! The key crosses the bus only in a session that is salted to the TPM's storage key and encrypts its
//! parameters. Every object has `noDA`: without it, three power cuts lock the TPM out.

use data_encoding::HEXLOWER;
use hearth_attest::{PcrValue, PcrValues};
use hearth_model::Pcrs;
use hearth_pki::{Bytes, SecretKey, sha256};
use serde::{Deserialize, Serialize};
use tss_esapi::attributes::{ObjectAttributesBuilder, SessionAttributesBuilder};
use tss_esapi::constants::tss::{TPM2_LOADED_SESSION_FIRST, TPM2_TRANSIENT_FIRST};
use tss_esapi::constants::{CapabilityType, SessionType, Tss2ResponseCodeKind};
use tss_esapi::handles::{KeyHandle, SessionHandle};
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::interface_types::session_handles::{AuthSession, PolicySession};
use tss_esapi::structures::{
    CapabilityData, Digest, EccPoint, KeyedHashScheme, PcrSelectionList, PcrSlot, Public,
    PublicBuilder, PublicEccParametersBuilder, PublicKeyedHashParameters, SymmetricDefinition,
    SymmetricDefinitionObject,
};
use tss_esapi::traits::{Marshall, UnMarshall};
use tss_esapi::{Context, Error, WrapperErrorKind};

use super::TpmError;

const HASH: HashingAlgorithm = HashingAlgorithm::Sha256;
/// Unsealing fails if any PCR at all is extended while it is under way.
const UNSEAL_TRIES: usize = 5;

/// Which TPM, in which boot state, can unseal. No secret: it serves to say why unsealing failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SealedTo {
    pcr_bank: Bank,
    pub pcrs: PcrValues,
    /// The name of the storage key, in hex. It differs for each TPM, and after each clearing.
    parent_name: String,
}

impl SealedTo {
    pub fn pcrs(&self) -> Option<Pcrs> {
        self.pcrs.indices().map(u32::from).collect::<Vec<_>>().try_into().ok()
    }

    /// The same TPM, in any boot state.
    pub fn in_any_state(&self) -> Self {
        Self { pcrs: PcrValues::default(), ..self.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Bank {
    Sha256,
}

/// A sealed data object: its `TPMT_PUBLIC`, and the contents of its `TPM2B_PRIVATE`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SealedKey {
    public: Bytes,
    private: Bytes,
}

/// With no values, the TPM unseals in any boot state.
pub(super) fn seal(
    tpm: &mut Context,
    key: &SecretKey,
    values: &PcrValues,
) -> Result<(SealedTo, SealedKey), TpmError> {
    let (parent, parent_name) = storage_key(tpm)?;
    let sealed = create(tpm, parent, key, values).map_err(failed("seal the key"))?;
    Ok((SealedTo { pcr_bank: Bank::Sha256, pcrs: values.clone(), parent_name }, sealed))
}

pub(super) fn unseal(
    tpm: &mut Context,
    to: &SealedTo,
    sealed: &SealedKey,
) -> Result<SecretKey, TpmError> {
    let (parent, parent_name) = storage_key(tpm)?;
    // Checked first, so that a session is never salted to a key that something on the bus made up.
    if parent_name != to.parent_name {
        return Err(TpmError::Different);
    }
    let error = match open(tpm, parent, to, sealed) {
        Ok(key) => return Ok(key),
        Err(error) => error,
    };
    let now = read_pcrs(tpm, to.pcrs.indices())?;
    let moved: Vec<_> = (now.0.iter().zip(to.pcrs.0.values()))
        .filter(|((_, now), then)| now != then)
        .map(|((index, now), then)| format!("PCR {index} is {now}, and was {then}"))
        .collect();
    Err(if moved.is_empty() {
        failed("unseal the key")(error)
    } else {
        TpmError::PcrsChanged(moved.join(", "))
    })
}

/// A TPM has room for about three objects, and with no resource manager a killed process leaves its own.
pub(super) fn flush_leftovers(tpm: &mut Context) -> Result<(), TpmError> {
    let mut flush = |first| {
        if let (CapabilityData::Handles(handles), _) =
            tpm.get_capability(CapabilityType::Handles, first, 64)?
        {
            for handle in handles.into_inner() {
                let handle = tpm.tr_from_tpm_public(handle)?;
                match tpm.flush_context(handle) {
                    // The TPM has flushed it; tss-esapi only objects that the handle was not its own.
                    Err(Error::WrapperError(WrapperErrorKind::InvalidHandleState)) => {}
                    flushed => flushed?,
                }
            }
        }
        Ok(())
    };
    flush(TPM2_TRANSIENT_FIRST)
        .and(flush(TPM2_LOADED_SESSION_FIRST))
        .map_err(failed("free its memory"))
}

pub(super) fn is_out_of_slots(error: &TpmError) -> bool {
    use Tss2ResponseCodeKind::{Memory, ObjectMemory, SessionMemory};
    matches!(error, TpmError::Failed { cause, .. } if matches!(kind(cause), Some(ObjectMemory | SessionMemory | Memory)))
}

pub(super) fn failed(operation: &'static str) -> impl Fn(Error) -> TpmError {
    move |cause| TpmError::Failed { operation, cause }
}

/// The owner hierarchy's P-256 storage key. The template is part of the sealed format: another
/// template gives another key.
fn storage_key(tpm: &mut Context) -> Result<(KeyHandle, String), TpmError> {
    let mut derive = || {
        let attributes = (ObjectAttributesBuilder::new()
            .with_fixed_tpm(true)
            .with_fixed_parent(true)
            .with_no_da(true))
        .with_sensitive_data_origin(true)
        .with_user_with_auth(true)
        .with_restricted(true)
        .with_decrypt(true);
        let parameters = PublicEccParametersBuilder::new_restricted_decryption_key(
            SymmetricDefinitionObject::AES_128_CFB,
            EccCurve::NistP256,
        );
        let template = PublicBuilder::new()
            .with_public_algorithm(PublicAlgorithm::Ecc)
            .with_name_hashing_algorithm(HASH)
            .with_object_attributes(attributes.build()?)
            .with_ecc_parameters(parameters.build()?)
            .with_ecc_unique_identifier(EccPoint::default());
        let (handle, _) = primary(tpm, Hierarchy::Owner, template.build()?)?;
        Ok((handle, HEXLOWER.encode(tpm.tr_get_name(handle.into())?.value())))
    };
    let key = derive().map_err(failed(
        "make its storage key (which needs an owner hierarchy with no password)",
    ))?;
    hearth_faults::point(format_args!("TPM: storage key loaded"));
    Ok(key)
}

pub(super) fn primary(
    tpm: &mut Context,
    hierarchy: Hierarchy,
    template: Public,
) -> Result<(KeyHandle, Public), Error> {
    let made = tpm.execute_with_session(Some(AuthSession::Password), |tpm| {
        tpm.create_primary(hierarchy, template, None, None, None, None)
    })?;
    Ok((made.key_handle, made.out_public))
}

fn create(
    tpm: &mut Context,
    parent: KeyHandle,
    key: &SecretKey,
    values: &PcrValues,
) -> Result<SealedKey, Error> {
    let trial = session(tpm, None, SessionType::Trial)?;
    if !values.0.is_empty() {
        let digest = sha256(&values.concatenated());
        tpm.policy_pcr(
            trial.try_into()?,
            digest.as_slice().try_into()?,
            selection(values.indices())?,
        )?;
    }
    let policy = tpm.policy_get_digest(trial.try_into()?)?;
    // No `userWithAuth`: the policy is the only way in.
    let attributes = (ObjectAttributesBuilder::new()
        .with_fixed_tpm(true)
        .with_fixed_parent(true)
        .with_no_da(true))
    .with_admin_with_policy(true);
    let template = PublicBuilder::new()
        .with_public_algorithm(PublicAlgorithm::KeyedHash)
        .with_name_hashing_algorithm(HASH)
        .with_object_attributes(attributes.build()?)
        .with_auth_policy(policy)
        .with_keyed_hash_parameters(PublicKeyedHashParameters::new(KeyedHashScheme::Null))
        .with_keyed_hash_unique_identifier(Digest::default())
        .build()?;
    let (salted, data) =
        (session(tpm, Some(parent), SessionType::Hmac)?, key.expose().as_slice().try_into()?);
    let made = tpm.execute_with_session(Some(salted), |tpm| {
        tpm.create(parent, template, None, Some(data), None, None)
    })?;
    hearth_faults::point(format_args!("TPM: key sealed"));
    Ok(SealedKey {
        public: Bytes(made.out_public.marshall()?),
        private: Bytes(made.out_private.to_vec()),
    })
}

fn open(
    tpm: &mut Context,
    parent: KeyHandle,
    to: &SealedTo,
    sealed: &SealedKey,
) -> Result<SecretKey, Error> {
    let (private, public) =
        (sealed.private.0.as_slice().try_into()?, Public::unmarshall(&sealed.public.0)?);
    let object = tpm.execute_with_session(Some(AuthSession::Password), |tpm| {
        tpm.load(parent, private, public)
    })?;
    let mut tries = 1..UNSEAL_TRIES;
    loop {
        let salted = session(tpm, Some(parent), SessionType::Policy)?;
        // With no digest given, the TPM takes the PCRs as they are, and judges them itself.
        if !to.pcrs.0.is_empty() {
            tpm.policy_pcr(
                PolicySession::try_from(salted)?,
                Digest::default(),
                selection(to.pcrs.indices())?,
            )?;
        }
        hearth_faults::point(format_args!("TPM: about to unseal"));
        match tpm.execute_with_session(Some(salted), |tpm| tpm.unseal(object.into())) {
            Err(error)
                if kind(&error) == Some(Tss2ResponseCodeKind::PcrChanged)
                    && tries.next().is_some() =>
            {
                tpm.flush_context(SessionHandle::from(salted).into())?;
            }
            data => {
                return data?
                    .value()
                    .try_into()
                    .map_err(|_| Error::WrapperError(WrapperErrorKind::WrongValueFromTpm));
            }
        }
    }
}

/// With `salt_key`, what the session carries is encrypted under a key that the bus never sees.
pub(super) fn session(
    tpm: &mut Context,
    salt_key: Option<KeyHandle>,
    kind: SessionType,
) -> Result<AuthSession, Error> {
    let session =
        tpm.start_auth_session(salt_key, None, None, kind, SymmetricDefinition::AES_128_CFB, HASH)?;
    let session = session.ok_or(Error::WrapperError(WrapperErrorKind::WrongValueFromTpm))?;
    let attributes = SessionAttributesBuilder::new().with_continue_session(true).with_encrypt(true);
    // `Unseal` has no parameter to decrypt.
    let (attributes, mask) = attributes.with_decrypt(kind == SessionType::Hmac).build();
    tpm.tr_sess_set_attributes(session, attributes, mask)?;
    Ok(session)
}

pub(super) fn read_pcrs(
    tpm: &mut Context,
    indices: impl Iterator<Item = u8>,
) -> Result<PcrValues, TpmError> {
    let read = |index| {
        let (_, _, values) = selection([index].into_iter())
            .and_then(|one| tpm.pcr_read(one))
            .map_err(failed("read a PCR"))?;
        let value = values.value().first().and_then(|digest| digest.value().try_into().ok());
        Ok((index, PcrValue(value.ok_or(TpmError::NoSuchPcr(index))?)))
    };
    indices.map(read).collect::<Result<_, _>>().map(PcrValues)
}

pub(super) fn selection(indices: impl Iterator<Item = u8>) -> Result<PcrSelectionList, Error> {
    let slots = indices.map(|index| PcrSlot::try_from(1u32.unbounded_shl(index.into())));
    PcrSelectionList::builder().with_selection(HASH, &slots.collect::<Result<Vec<_>, _>>()?).build()
}

fn kind(error: &Error) -> Option<Tss2ResponseCodeKind> {
    match error {
        Error::Tss2Error(code) => code.kind(),
        Error::WrapperError(_) => None,
    }
}
