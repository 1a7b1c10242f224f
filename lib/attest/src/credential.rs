//! `TPM2_MakeCredential`, as part 1 of the TPM 2.0 library specification has it under "Credential
//! Protection". Its KDFa and KDFe are NIST's SP 800-108 in counter mode and SP 800-56C in one step.

use aws_lc_rs::agreement::{self, EphemeralPrivateKey, UnparsedPublicKey};
use aws_lc_rs::cipher::{self, EncryptingKey, EncryptionContext, UnboundCipherKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::kdf::{self, KbkdfCtrHmacAlgorithmId, SskdfDigestAlgorithmId};
use aws_lc_rs::rsa::{self, OaepPublicEncryptingKey, PublicKeyComponents};
use aws_lc_rs::{hmac, rand};
use hearth_model::Invalid;
use hearth_pki::{ChannelBinding, SecretKey};
use zeroize::Zeroizing;

use crate::key::{Hash, Material};
use crate::{AttestationKey, EndorsementKey};

const LABEL: &[u8] = b"IDENTITY\0";
const PARCEL: &[u8] = b"hearth parcel";

/// A secret that only the TPM with one endorsement key gives up, and only if it has one attestation key.
#[derive(Clone, Debug)]
pub struct Credential {
    /// The contents of a `TPM2B_ID_OBJECT`.
    pub blob: Vec<u8>,
    /// The contents of a `TPM2B_ENCRYPTED_SECRET`.
    pub seed: Vec<u8>,
}

/// A message of any length, under the secret of a credential.
#[derive(Clone, Debug)]
pub struct Parcel {
    pub credential: Credential,
    pub ciphertext: Vec<u8>,
}

impl Credential {
    pub fn make(
        endorsement: &EndorsementKey,
        key: &AttestationKey,
        secret: &SecretKey,
    ) -> Result<Self, Invalid> {
        let make = || -> Result<_, Unspecified> {
            let (hash, name) = (endorsement.public.hash, key.name());
            let (seed, encrypted_seed) = share_seed(&endorsement.public.material, hash)?;
            let aes = if endorsement.aes_bytes == 16 { &cipher::AES_128 } else { &cipher::AES_256 };
            let aes_key = kdf_a(hash, &seed, b"STORAGE\0", &name, endorsement.aes_bytes)?;
            let mut identity = sized(secret.expose());
            EncryptingKey::cfb128(UnboundCipherKey::new(aes, &aes_key)?)?
                .less_safe_encrypt(&mut identity, EncryptionContext::Iv128([0; 16].into()))?;
            let mac = if hash == Hash::Sha256 { hmac::HMAC_SHA256 } else { hmac::HMAC_SHA384 };
            let mac_key =
                hmac::Key::new(mac, &kdf_a(hash, &seed, b"INTEGRITY\0", &[], hash.size())?);
            let tag = hmac::sign(&mac_key, &[identity.as_slice(), &name].concat());
            Ok(Self { blob: [sized(tag.as_ref()), identity].concat(), seed: encrypted_seed })
        };
        make().map_err(|_| Invalid::new("nothing can be encrypted to this endorsement key"))
    }
}

impl Parcel {
    pub fn wrap(
        endorsement: &EndorsementKey,
        key: &AttestationKey,
        message: &[u8],
    ) -> Result<Self, Invalid> {
        let secret = SecretKey::generate();
        Ok(Self {
            credential: Credential::make(endorsement, key, &secret)?,
            ciphertext: secret.encrypt(message, PARCEL),
        })
    }

    /// `secret` is what the TPM has made of the credential.
    pub fn unwrap_with(&self, secret: &SecretKey) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        secret.decrypt(&self.ciphertext, PARCEL).map_err(|_| Invalid::new("the parcel is damaged"))
    }
}

/// Shows that a credential was opened, for one connection. The secret itself is never sent back, or
/// anyone could have a node open a parcel's credential for them.
pub fn activation_answer(secret: &SecretKey, binding: &ChannelBinding) -> SecretKey {
    SecretKey::from(binding.digest("hearth activation", secret.expose()))
}

/// A random seed, and that seed as only the key's holder can read it.
fn share_seed(key: &Material, hash: Hash) -> Result<(Zeroizing<Vec<u8>>, Vec<u8>), Unspecified> {
    let mut seed = Zeroizing::new(vec![0; hash.size()]);
    let (curve, theirs) = match key {
        Material::Rsa { modulus, exponent } => {
            rand::fill(&mut seed)?;
            let key = OaepPublicEncryptingKey::new(
                PublicKeyComponents { n: modulus, e: exponent }.try_into()?,
            )?;
            let padding = if hash == Hash::Sha256 {
                &rsa::OAEP_SHA256_MGF1SHA256
            } else {
                &rsa::OAEP_SHA384_MGF1SHA384
            };
            let encrypted = key
                .encrypt(padding, &seed, &mut vec![0; key.ciphertext_size()], Some(LABEL))?
                .to_vec();
            return Ok((seed, encrypted));
        }
        Material::P256(point) => (&agreement::ECDH_P256, point),
        Material::P384(point) => (&agreement::ECDH_P384, point),
    };
    let private = EphemeralPrivateKey::generate(curve, &rand::SystemRandom::new())?;
    let ours = private.compute_public_key()?;
    let (x, y) = ours.as_ref()[1..].split_at(theirs.len() / 2);
    let id = if hash == Hash::Sha256 {
        SskdfDigestAlgorithmId::Sha256
    } else {
        SskdfDigestAlgorithmId::Sha384
    };
    let (algorithm, info) = (
        kdf::get_sskdf_digest_algorithm(id).ok_or(Unspecified)?,
        [LABEL, x, &theirs[1..=x.len()]].concat(),
    );
    agreement::agree_ephemeral(
        private,
        UnparsedPublicKey::new(curve, theirs),
        Unspecified,
        |shared| kdf::sskdf_digest(algorithm, shared, &info, &mut seed),
    )?;
    Ok((seed, [sized(x), sized(y)].concat()))
}

fn kdf_a(
    hash: Hash,
    seed: &[u8],
    label: &[u8],
    context: &[u8],
    size: usize,
) -> Result<Zeroizing<Vec<u8>>, Unspecified> {
    let id = if hash == Hash::Sha256 {
        KbkdfCtrHmacAlgorithmId::Sha256
    } else {
        KbkdfCtrHmacAlgorithmId::Sha384
    };
    let (info, mut key) = (
        [label, context, &(size as u32 * 8).to_be_bytes()].concat(),
        Zeroizing::new(vec![0; size]),
    );
    kdf::kbkdf_ctr_hmac(
        kdf::get_kbkdf_ctr_hmac_algorithm(id).ok_or(Unspecified)?,
        seed,
        &info,
        &mut key,
    )?;
    Ok(key)
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}
