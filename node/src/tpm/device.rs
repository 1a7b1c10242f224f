//! An open TPM: its primary keys, and what its response codes mean. Everything blocks.

use std::ops::{Deref, DerefMut};

use tss_esapi::constants::response_code::Tss2ResponseCode;
use tss_esapi::constants::tss::{TPM2_LOADED_SESSION_FIRST, TPM2_TRANSIENT_FIRST};
use tss_esapi::constants::{CapabilityType, Tss2ResponseCodeKind as Code};
use tss_esapi::handles::{KeyHandle, PersistentTpmHandle, TpmHandle};
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{CapabilityData, Public};
use tss_esapi::utils::TpmsContext;
use tss_esapi::{Context, Error, WrapperErrorKind};

use super::TpmError;

/// Dropping it flushes what it has loaded.
pub(super) struct Device<'a> {
    pub context: Context,
    pub saved: &'a mut SavedKeys,
}

/// The primary keys that this process has derived, which only their TPM can load. A chip takes 2 s to derive an ECC
/// key and up to a minute for RSA, and loads one in a moment.
#[derive(Debug, Default)]
pub(super) struct SavedKeys(Vec<SavedKey>);

#[derive(Debug)]
struct SavedKey {
    recipe: (Hierarchy, Public),
    context: TpmsContext,
    public: Public,
}

pub(super) struct Key {
    pub handle: KeyHandle,
    pub public: Public,
    pub is_persistent: bool,
}

impl Device<'_> {
    pub fn primary(&mut self, hierarchy: Hierarchy, template: Public) -> Result<Key, Error> {
        let recipe = (hierarchy, template);
        if let Some(saved) = self.saved.0.iter().find(|saved| saved.recipe == recipe) {
            match self.context.context_load(saved.context.clone()) {
                Ok(handle) => {
                    let public = saved.public.clone();
                    return Ok(Key { handle: handle.into(), public, is_persistent: false });
                }
                Err(error) if is_passing(&error) || is_out_of_slots(&error) => return Err(error),
                // The TPM has been reset or cleared.
                Err(_) => self.saved.0.retain(|saved| saved.recipe != recipe),
            }
        }
        let made = self.execute_with_session(Some(AuthSession::Password), |tpm| {
            tpm.create_primary(hierarchy, recipe.1.clone(), None, None, None, None)
        })?;
        let (handle, public) = (made.key_handle, made.out_public);
        if let Ok(context) = self.context_save(handle.into()) {
            self.saved.0.push(SavedKey { recipe, context, public: public.clone() });
        }
        Ok(Key { handle, public, is_persistent: false })
    }

    /// `None` if there is no key at that handle.
    pub fn persistent(&mut self, handle: u32) -> Result<Option<Key>, Error> {
        if self.handles_from(handle)?.first() != Some(&handle) {
            return Ok(None);
        }
        let handle = TpmHandle::Persistent(PersistentTpmHandle::new(handle)?);
        let handle = self.tr_from_tpm_public(handle)?.into();
        Ok(Some(Key { handle, public: self.read_public(handle)?.0, is_persistent: true }))
    }

    /// Frees a key's slot, of which a TPM has about three.
    pub fn unload(&mut self, key: &Key) -> Result<(), Error> {
        if key.is_persistent { Ok(()) } else { self.flush_context(key.handle.into()) }
    }

    pub fn handles_from(&mut self, first: u32) -> Result<Vec<u32>, Error> {
        Ok(match self.get_capability(CapabilityType::Handles, first, 64)?.0 {
            CapabilityData::Handles(handles) => {
                handles.into_inner().into_iter().map(u32::from).collect()
            }
            _ => Vec::new(),
        })
    }

    /// It asks for one alone. tss-esapi's own function asks for all, and fails at any that is newer than it.
    pub fn property(&mut self, tag: u32) -> Result<u32, Error> {
        match self.get_capability(CapabilityType::TpmProperties, tag, 1)?.0 {
            CapabilityData::TpmProperties(list) => list.first().map(|one| one.value()),
            _ => None,
        }
        .ok_or(Error::WrapperError(WrapperErrorKind::WrongValueFromTpm))
    }

    /// With no resource manager, a killed process leaves its objects and sessions in the TPM.
    pub fn flush_leftovers(&mut self) -> Result<(), TpmError> {
        let mut flush = |first| {
            for handle in self.handles_from(first)? {
                let handle = self.tr_from_tpm_public(handle.try_into()?)?;
                match self.flush_context(handle) {
                    // The TPM has flushed it; tss-esapi only objects that the handle was not its own.
                    Err(Error::WrapperError(WrapperErrorKind::InvalidHandleState)) => {}
                    flushed => flushed?,
                }
            }
            Ok(())
        };
        flush(TPM2_TRANSIENT_FIRST)
            .and(flush(TPM2_LOADED_SESSION_FIRST))
            .map_err(failed("free its memory"))
    }
}

impl Deref for Device<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.context
    }
}

impl DerefMut for Device<'_> {
    fn deref_mut(&mut self) -> &mut Context {
        &mut self.context
    }
}

/// `None` only if the TPM has said for good that it cannot: for a password, or an algorithm that it lacks. A warning
/// or a lost reply stays an error, or a passing fault would pass for an absence.
pub(super) fn if_able<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::Tss2Error(Tss2ResponseCode::FormatOne(_))) => Ok(None),
        Err(error)
            if matches!(
                code(&error),
                Some(
                    Code::NvAuthorization
                        | Code::NvUninitialized
                        | Code::NvLocked
                        | Code::AuthUnavailable
                )
            ) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Whether the same command may work in a moment.
pub(super) fn is_passing(error: &Error) -> bool {
    use Code::{Canceled, NvRate, NvUnavailable, Retry, Testing, Yielded};
    matches!(code(error), Some(Canceled | NvRate | NvUnavailable | Retry | Testing | Yielded))
}

pub(super) fn is_out_of_slots(error: &Error) -> bool {
    matches!(code(error), Some(Code::ObjectMemory | Code::SessionMemory | Code::Memory))
}

pub(super) fn code(error: &Error) -> Option<Code> {
    match error {
        Error::Tss2Error(code) => code.kind(),
        Error::WrapperError(_) => None,
    }
}

pub(super) fn failed(operation: &'static str) -> impl Fn(Error) -> TpmError {
    move |cause| TpmError::Failed { operation, cause }
}
