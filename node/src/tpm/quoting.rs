//! The TPM commands for the attestation key. They block.

use hearth_attest::Quote;
use hearth_pki::sha256;
use tss_esapi::attributes::ObjectAttributesBuilder;
use tss_esapi::handles::KeyHandle;
use tss_esapi::interface_types::algorithm::{HashingAlgorithm, PublicAlgorithm};
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::resource_handles::Hierarchy;
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{
    EccPoint, EccScheme, HashScheme, KeyDerivationFunctionScheme, PublicBuilder,
    PublicEccParametersBuilder, SignatureScheme,
};
use tss_esapi::traits::Marshall;
use tss_esapi::{Context, Error};

use super::TpmError;
use super::sealing::{failed, primary, read_pcrs, selection};

/// A PCR may be extended between the reading of the values and the quote.
const QUOTE_TRIES: usize = 5;

/// The key, and its `TPMT_PUBLIC`. It is a primary key of the endorsement hierarchy, so it needs no file,
/// is there while the node is locked, and outlasts a clearing. Another template would give another key.
pub(super) fn attestation_key(tpm: &mut Context) -> Result<(KeyHandle, Vec<u8>), TpmError> {
    let mut derive = || {
        let attributes = (ObjectAttributesBuilder::new()
            .with_fixed_tpm(true)
            .with_fixed_parent(true)
            .with_no_da(true))
        .with_sensitive_data_origin(true)
        .with_user_with_auth(true)
        .with_restricted(true)
        .with_sign_encrypt(true);
        let parameters = PublicEccParametersBuilder::new()
            .with_ecc_scheme(EccScheme::EcDsa(HashScheme::new(HashingAlgorithm::Sha256)))
            .with_curve(EccCurve::NistP256)
            .with_key_derivation_function_scheme(KeyDerivationFunctionScheme::Null)
            .with_is_signing_key(true)
            .with_restricted(true);
        let template = PublicBuilder::new()
            .with_public_algorithm(PublicAlgorithm::Ecc)
            .with_name_hashing_algorithm(HashingAlgorithm::Sha256)
            .with_object_attributes(attributes.build()?)
            .with_ecc_parameters(parameters.build()?)
            .with_ecc_unique_identifier(EccPoint::default());
        let (handle, public) = primary(tpm, Hierarchy::Endorsement, template.build()?)?;
        Ok((handle, public.marshall()?))
    };
    derive().map_err(failed(
        "make its attestation key (which needs an endorsement hierarchy with no password)",
    ))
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
