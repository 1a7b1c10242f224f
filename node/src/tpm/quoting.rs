//! The TPM commands for the attestation key. They block.

use hearth_attest::Quote;
use hearth_pki::sha256;
use tss_esapi::attributes::ObjectAttributesBuilder;
use tss_esapi::handles::KeyHandle;
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::key_bits::RsaKeyBits;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{
    EccScheme, HashScheme, KeyDerivationFunctionScheme, Public, PublicBuilder,
    PublicEccParametersBuilder, PublicRsaParametersBuilder, RsaScheme, SignatureScheme,
};
use tss_esapi::traits::Marshall;
use tss_esapi::{Context, Error};

use super::TpmError;
use super::device::{Device, failed, if_able};
use super::sealing::{read_pcrs, selection};

/// A PCR may be extended between the reading of the values and the quote.
const QUOTE_TRIES: usize = 5;

/// The key, and its `TPMT_PUBLIC`. It is a primary key, so it needs no file, and is there while the node is locked.
///
/// In the endorsement hierarchy it outlasts a clearing. With passwords on that and on the owner's, it is another key
/// at each boot, which the node then proves anew.
pub(super) fn attestation_key(tpm: &mut Device) -> Result<(KeyHandle, Vec<u8>), TpmError> {
    let mut derive = || {
        for hierarchy in [Hierarchy::Endorsement, Hierarchy::Owner, Hierarchy::Null] {
            for template in templates()? {
                if let Some(key) = if_able(tpm.primary(hierarchy, template))? {
                    return Ok(Some((key.handle, key.public.marshall()?)));
                }
            }
        }
        Ok(None)
    };
    let key = derive().map_err(failed("make its attestation key"))?;
    key.ok_or(TpmError::Unfit("can sign with neither P-256 nor RSA-2048; update its firmware"))
}

/// Another template would give another key.
pub(super) fn templates() -> Result<[Public; 2], Error> {
    let attributes = (ObjectAttributesBuilder::new()
        .with_fixed_tpm(true)
        .with_fixed_parent(true)
        .with_no_da(true))
    .with_sensitive_data_origin(true)
    .with_user_with_auth(true)
    .with_restricted(true)
    .with_sign_encrypt(true);
    let (attributes, hash) = (attributes.build()?, HashScheme::new(HashingAlgorithm::Sha256));
    let template = |algorithm| {
        (PublicBuilder::new().with_public_algorithm(algorithm))
            .with_name_hashing_algorithm(HashingAlgorithm::Sha256)
            .with_object_attributes(attributes)
    };
    let ecc = PublicEccParametersBuilder::new()
        .with_ecc_scheme(EccScheme::EcDsa(hash))
        .with_curve(EccCurve::NistP256)
        .with_key_derivation_function_scheme(KeyDerivationFunctionScheme::Null)
        .with_is_signing_key(true)
        .with_restricted(true);
    let rsa = PublicRsaParametersBuilder::new()
        .with_scheme(RsaScheme::RsaSsa(hash))
        .with_key_bits(RsaKeyBits::Rsa2048)
        .with_is_signing_key(true)
        .with_restricted(true);
    let ecc = template(PublicAlgorithm::Ecc).with_ecc_parameters(ecc.build()?);
    let rsa = template(PublicAlgorithm::Rsa).with_rsa_parameters(rsa.build()?);
    Ok([
        ecc.with_ecc_unique_identifier(Default::default()).build()?,
        rsa.with_rsa_unique_identifier(Default::default()).build()?,
    ])
}

pub(super) fn quote(
    tpm: &mut Context,
    key: KeyHandle,
    data: &[u8],
    indices: &[u8],
) -> Result<Quote, TpmError> {
    let mut tries = 1..QUOTE_TRIES;
    loop {
        let pcrs = read_pcrs(tpm, indices.iter().copied())?;
        let sign = |tpm: &mut Context| -> Result<_, Error> {
            let (message, signature) = tpm.quote(
                key,
                data.try_into()?,
                SignatureScheme::Null,
                selection(pcrs.indices())?,
            )?;
            Ok((message.marshall()?, signature.marshall()?))
        };
        let (message, signature) = tpm
            .execute_with_session(Some(AuthSession::Password), sign)
            .map_err(failed("quote its PCRs"))?;
        // A quote ends with the digest of the values.
        if message.ends_with(&sha256(&pcrs.concatenated())) || tries.next().is_none() {
            return Ok(Quote { message, signature, pcrs });
        }
    }
}
