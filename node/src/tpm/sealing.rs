//! The TPM commands that seal a key to PCRs. They block.
//!
//! The key crosses the bus only in a session that is salted to the TPM's storage key and encrypts its
//! parameters. Every object has `noDA`: without it, three power cuts lock the TPM out.

use hearth_attest::boot::LOADER_PCR;
use hearth_attest::{PcrValue, PcrValues};
use hearth_model::Pcrs;
use hearth_pki::{Bytes, SecretKey, sha256};
use serde::{Deserialize, Serialize};
use tss_esapi::attributes::{ObjectAttributesBuilder, SessionAttributesBuilder};
use tss_esapi::constants::tss::TPM2_CC_PolicyPCR;
use tss_esapi::constants::{SessionType, Tss2ResponseCodeKind};
use tss_esapi::handles::{KeyHandle, SessionHandle};
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::session_handles::{AuthSession, PolicySession};
use tss_esapi::structures::{
    Digest, DigestList, KeyedHashScheme, PcrSelectionList, PcrSlot, Public, PublicBuilder,
    PublicKeyedHashParameters, SymmetricDefinition,
};
use tss_esapi::traits::{Marshall, UnMarshall};
use tss_esapi::{Context, Error, WrapperErrorKind};

use super::device::{Device, code, failed};
use super::{TpmError, storage_key};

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
    /// If there are any, PCR 4 may have any of these values. The one in `pcrs` is among them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub loader_values: Vec<PcrValue>,
}

impl SealedTo {
    pub fn pcrs(&self) -> Option<Pcrs> {
        self.pcrs.indices().map(u32::from).collect::<Vec<_>>().try_into().ok()
    }

    /// The same TPM, in any boot state.
    pub fn in_any_state(&self) -> Self {
        self.in_state(PcrValues::default())
    }

    /// The same TPM, in another boot state.
    pub fn in_state(&self, pcrs: PcrValues) -> Self {
        Self { pcrs, loader_values: Vec::new(), ..self.clone() }
    }

    /// What `TPM2_PolicyPCR` makes of a new session, in each of the boot states. `None` if there is only one.
    fn branches(&self) -> Result<Option<DigestList>, Error> {
        let bits =
            self.pcrs.indices().fold(0, |bits, index| bits | 1u32.unbounded_shl(index.into()));
        // One selection, in the SHA-256 bank, of three bytes.
        let selection = [&[0, 0, 0, 1, 0, 0x0b, 3], &bits.to_le_bytes()[..3]].concat();
        let (mut branches, mut values) = (DigestList::new(), self.pcrs.clone());
        for value in &self.loader_values {
            values.0.insert(LOADER_PCR, *value);
            let (command, digest) =
                (TPM2_CC_PolicyPCR.to_be_bytes(), sha256(&values.concatenated()));
            branches.add(
                sha256(&[&[0; 32][..], &command, &selection, &digest].concat())
                    .as_slice()
                    .try_into()?,
            )?;
        }
        Ok(Some(branches).filter(|_| !self.loader_values.is_empty()))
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
    tpm: &mut Device,
    key: &SecretKey,
    values: &PcrValues,
) -> Result<(SealedTo, SealedKey), TpmError> {
    let (parent, parent_name) = storage_key::preferred(tpm)?;
    let to = SealedTo {
        pcr_bank: Bank::Sha256,
        pcrs: values.clone(),
        parent_name,
        loader_values: Vec::new(),
    };
    let sealed = create(tpm, parent.handle, key, &to).map_err(failed("seal the key"))?;
    Ok((to, sealed))
}

/// Under the storage key that `to` names, which need no longer be the preferred one.
pub(super) fn seal_again(
    tpm: &mut Device,
    key: &SecretKey,
    to: &SealedTo,
) -> Result<SealedKey, TpmError> {
    let parent = storage_key::named(tpm, &to.parent_name)?;
    create(tpm, parent.handle, key, to).map_err(failed("seal the key"))
}

pub(super) fn unseal(
    tpm: &mut Device,
    to: &SealedTo,
    sealed: &SealedKey,
) -> Result<SecretKey, TpmError> {
    // By its name, so that a session is never salted to a key that something on the bus made up.
    let parent = storage_key::named(tpm, &to.parent_name)?;
    let error = match open(tpm, parent.handle, to, sealed) {
        Ok(key) => return Ok(key),
        Err(error) => error,
    };
    let now = read_pcrs(tpm, to.pcrs.indices())?;
    let moved: Vec<_> = (now.0.iter().zip(to.pcrs.0.values()))
        .filter(|((index, now), then)| {
            now != then && !(**index == LOADER_PCR && to.loader_values.contains(now))
        })
        .map(|((index, now), then)| format!("PCR {index} is {now}, and was {then}"))
        .collect();
    Err(if moved.is_empty() {
        failed("unseal the key")(error)
    } else {
        TpmError::PcrsChanged(moved.join(", "))
    })
}

fn create(
    tpm: &mut Context,
    parent: KeyHandle,
    key: &SecretKey,
    to: &SealedTo,
) -> Result<SealedKey, Error> {
    let (trial, values) = (session(tpm, None, SessionType::Trial)?, &to.pcrs);
    if let Some(branches) = to.branches()? {
        tpm.policy_or(trial.try_into()?, branches)?;
    } else if !values.0.is_empty() {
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
        if let Some(branches) = to.branches()? {
            tpm.policy_or(salted.try_into()?, branches)?;
        }
        hearth_faults::point(format_args!("TPM: about to unseal"));
        match tpm.execute_with_session(Some(salted), |tpm| tpm.unseal(object.into())) {
            Err(error)
                if code(&error) == Some(Tss2ResponseCodeKind::PcrChanged)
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
