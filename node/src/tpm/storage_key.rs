//! The storage key, under which a TPM seals. The commands block.
//!
//! The templates are part of the sealed format: another template gives another key.

use data_encoding::HEXLOWER;
use tss_esapi::Error;
use tss_esapi::attributes::ObjectAttributesBuilder;
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::structures::{
    Public, PublicBuilder, PublicEccParametersBuilder, PublicRsaParametersBuilder, RsaExponent,
    SymmetricDefinitionObject,
};

use super::TpmError;
use super::device::{Device, Key, failed, if_able};

/// Where Windows and systemd leave one. It needs no owner password.
const SHARED: u32 = 0x8100_0001;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    P256,
    Shared,
    Rsa,
}

/// The one to seal under, and its name in hex.
pub(super) fn preferred(tpm: &mut Device) -> Result<(Key, String), TpmError> {
    find(tpm, None)?.ok_or(TpmError::Unfit(
        "has an owner password, and no storage key with `noda` at 0x81000001; make one as docs/tpm.md says, or clear the \
         TPM in the firmware",
    ))
}

/// The one that has this name, which differs for each TPM and after each clearing.
pub(super) fn named(tpm: &mut Device, name: &str) -> Result<Key, TpmError> {
    Ok(find(tpm, Some(name))?.ok_or(TpmError::Different)?.0)
}

fn find(tpm: &mut Device, wanted: Option<&str>) -> Result<Option<(Key, String)>, TpmError> {
    let mut find = || {
        let mut has_ecc = false;
        for source in [Source::P256, Source::Shared, Source::Rsa] {
            // RSA is slow, and a TPM that has ECC has never sealed under it.
            if source == Source::Rsa && has_ecc {
                break;
            }
            let Some(key) = if_able(load(tpm, source))?.flatten() else { continue };
            has_ecc |= source == Source::P256;
            let name = HEXLOWER.encode(tpm.tr_get_name(key.handle.into())?.value());
            if wanted.is_none_or(|wanted| wanted == name) {
                return Ok(Some((key, name)));
            }
            tpm.unload(&key)?;
        }
        Ok(None)
    };
    let found = find().map_err(failed("make its storage key"))?;
    hearth_faults::point(format_args!("TPM: storage key loaded"));
    Ok(found)
}

fn load(tpm: &mut Device, source: Source) -> Result<Option<Key>, Error> {
    if source != Source::Shared {
        return tpm.primary(Hierarchy::Owner, template(source == Source::Rsa)?).map(Some);
    }
    Ok(tpm.persistent(SHARED)?.filter(|key| {
        let its = key.public.object_attributes();
        // Without `noDA`, a few power cuts would lock it out.
        its.no_da() && its.fixed_tpm() && its.restricted() && its.decrypt() && its.user_with_auth()
    }))
}

pub(super) fn template(is_rsa: bool) -> Result<Public, Error> {
    let attributes = (ObjectAttributesBuilder::new()
        .with_fixed_tpm(true)
        .with_fixed_parent(true)
        .with_no_da(true))
    .with_sensitive_data_origin(true)
    .with_user_with_auth(true)
    .with_restricted(true)
    .with_decrypt(true);
    let template = PublicBuilder::new()
        .with_name_hashing_algorithm(HashingAlgorithm::Sha256)
        .with_object_attributes(attributes.build()?);
    let cipher = SymmetricDefinitionObject::AES_128_CFB;
    if is_rsa {
        let parameters = PublicRsaParametersBuilder::new_restricted_decryption_key(
            cipher,
            RsaKeyBits::Rsa2048,
            RsaExponent::default(),
        );
        (template.with_public_algorithm(PublicAlgorithm::Rsa))
            .with_rsa_parameters(parameters.build()?)
            .with_rsa_unique_identifier(Default::default())
            .build()
    } else {
        let parameters =
            PublicEccParametersBuilder::new_restricted_decryption_key(cipher, EccCurve::NistP256);
        (template.with_public_algorithm(PublicAlgorithm::Ecc))
            .with_ecc_parameters(parameters.build()?)
            .with_ecc_unique_identifier(Default::default())
            .build()
    }
}
