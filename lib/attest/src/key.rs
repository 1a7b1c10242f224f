//! A TPM's public keys, from their `TPMT_PUBLIC`.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{self, ParsedPublicKey, RsaPublicKeyComponents, UnparsedPublicKey};
use data_encoding::HEXLOWER;
use hearth_model::{Invalid, serde_as_text};

use crate::pcrs::parse_digest;
use crate::reader::Reader;

const RSA: u16 = 0x01;
const AES: u16 = 0x06;
pub(crate) const SHA256: u16 = 0x0b;
const SHA384: u16 = 0x0c;
const NULL: u16 = 0x10;
const RSASSA: u16 = 0x14;
const RSAPSS: u16 = 0x16;
const ECDSA: u16 = 0x18;
const ECC: u16 = 0x23;
const CFB: u16 = 0x43;

const FIXED_TPM: (u32, &str) = (1 << 1, "fixed to its TPM");
const FIXED_PARENT: (u32, &str) = (1 << 4, "fixed to its parent");
const MADE_INSIDE: (u32, &str) = (1 << 5, "made inside the TPM");
const RESTRICTED: (u32, &str) = (1 << 16, "restricted");
const DECRYPT: (u32, &str) = (1 << 17, "for decrypting");
const SIGN: (u32, &str) = (1 << 18, "for signing");

/// The key that a TPM is born with. It only decrypts.
#[derive(Clone, Debug)]
pub struct EndorsementKey {
    pub(crate) public: Public,
    pub(crate) aes_bytes: usize,
    hash: EkHash,
}

/// A key that signs only what its TPM has itself put together, such as a quote.
#[derive(Clone, Debug)]
pub struct AttestationKey(Public);

/// The SHA-256 of an endorsement key's DER SubjectPublicKeyInfo.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct EkHash([u8; 32]);

#[derive(Clone, Debug)]
pub(crate) struct Public {
    bytes: Vec<u8>,
    pub hash: Hash,
    attributes: u32,
    /// The bits of its AES-CFB key, if it can be a parent.
    aes_bits: Option<u16>,
    pub material: Material,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Material {
    Rsa {
        modulus: Vec<u8>,
        exponent: Vec<u8>,
    },
    /// These two have an uncompressed point.
    P256(Vec<u8>),
    P384(Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Hash {
    Sha256,
    Sha384,
}

impl EndorsementKey {
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        const WHAT: &str = "the endorsement key";
        let public = Public::parse(bytes, WHAT)?;
        public.require(&[FIXED_TPM, FIXED_PARENT, MADE_INSIDE, RESTRICTED, DECRYPT], SIGN, WHAT)?;
        let aes_bytes = match public.aes_bits {
            Some(bits @ (128 | 256)) => usize::from(bits / 8),
            _ => return Err(Invalid::new(format!("{WHAT} has neither AES-128 nor AES-256"))),
        };
        let hash = public
            .material
            .hash()
            .ok_or_else(|| Invalid::new(format!("{WHAT} is not a valid key")))?;
        Ok(Self { public, aes_bytes, hash })
    }

    pub fn hash(&self) -> EkHash {
        self.hash
    }

    /// Such as `rsa-2048`, `p-256` or `p-384`.
    pub fn kind(&self) -> String {
        match &self.public.material {
            Material::Rsa { modulus, .. } => format!("rsa-{}", modulus.len() * 8),
            Material::P256(_) => "p-256".into(),
            Material::P384(_) => "p-384".into(),
        }
    }
}

impl AttestationKey {
    /// The attributes are only a claim until a [`Credential`](crate::Credential) for it has been opened.
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        const WHAT: &str = "the attestation key";
        let public = Public::parse(bytes, WHAT)?;
        public.require(&[RESTRICTED, SIGN, FIXED_TPM, FIXED_PARENT, MADE_INSIDE], DECRYPT, WHAT)?;
        Ok(Self(public))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// What a TPM calls the key. It covers the attributes.
    pub(crate) fn name(&self) -> Vec<u8> {
        let id = if self.0.hash == Hash::Sha256 { SHA256 } else { SHA384 };
        [&id.to_be_bytes(), self.0.hash.of(&self.0.bytes).as_slice()].concat()
    }

    /// Checks a `TPMT_SIGNATURE`, and returns the hash that it was made with.
    pub(crate) fn verify(&self, message: &[u8], signature: &[u8]) -> Result<Hash, Invalid> {
        let mut reader = Reader::new(signature, "the quote's signature");
        let (scheme, hash) = (reader.u16()?, Hash::read(&mut reader)?);
        let mut ecdsa = |algorithm, point: &[u8], size| {
            let pair = [reader.number(size)?, reader.number(size)?].concat();
            Ok::<_, Invalid>(
                UnparsedPublicKey::new(algorithm, point).verify(message, &pair).is_ok(),
            )
        };
        let is_good = match (&self.0.material, scheme, hash) {
            (Material::P256(point), ECDSA, Hash::Sha256) => {
                ecdsa(&signature::ECDSA_P256_SHA256_FIXED, point, 32)?
            }
            (Material::P384(point), ECDSA, Hash::Sha384) => {
                ecdsa(&signature::ECDSA_P384_SHA384_FIXED, point, 48)?
            }
            (Material::Rsa { modulus, exponent }, RSASSA | RSAPSS, _) => {
                let algorithm = match (scheme, hash) {
                    (RSASSA, Hash::Sha256) => &signature::RSA_PKCS1_2048_8192_SHA256,
                    (RSASSA, Hash::Sha384) => &signature::RSA_PKCS1_2048_8192_SHA384,
                    (_, Hash::Sha256) => &signature::RSA_PSS_2048_8192_SHA256,
                    (_, Hash::Sha384) => &signature::RSA_PSS_2048_8192_SHA384,
                };
                RsaPublicKeyComponents { n: modulus, e: exponent }
                    .verify(algorithm, message, reader.sized()?)
                    .is_ok()
            }
            _ => false,
        };
        if !is_good {
            return Err(Invalid::new(
                "the quote is not signed by the attestation key: it is from another TPM, or altered",
            ));
        }
        reader.finish().map(|()| hash)
    }
}

impl Public {
    fn parse(bytes: &[u8], what: &'static str) -> Result<Self, Invalid> {
        let mut reader = Reader::new(bytes, what);
        let (kind, hash, attributes) = (reader.u16()?, Hash::read(&mut reader)?, reader.u32()?);
        let _policy = reader.sized()?;
        let aes_bits = match reader.u16()? {
            NULL => None,
            cipher => {
                let (bits, mode) = (reader.u16()?, reader.u16()?);
                (cipher == AES && mode == CFB).then_some(bits)
            }
        };
        skip_scheme(&mut reader)?;
        let material = match (kind, reader.u16()?) {
            (RSA, bits @ (2048 | 3072 | 4096)) => {
                let exponent =
                    Some(reader.u32()?).filter(|exponent| *exponent != 0).unwrap_or(65_537);
                let exponent =
                    exponent.to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
                Material::Rsa { exponent, modulus: reader.number(usize::from(bits / 8))? }
            }
            (ECC, curve @ (3 | 4)) => {
                skip_scheme(&mut reader)?;
                let size = if curve == 3 { 32 } else { 48 };
                let point = [vec![4], reader.number(size)?, reader.number(size)?].concat();
                if curve == 3 { Material::P256(point) } else { Material::P384(point) }
            }
            _ => return Err(reader.fault("is not RSA of 2048 bits or more, P-256 or P-384")),
        };
        reader.finish()?;
        Ok(Self { bytes: bytes.into(), hash, attributes, aes_bits, material })
    }

    fn require(
        &self,
        needed: &[(u32, &str)],
        forbidden: (u32, &str),
        what: &str,
    ) -> Result<(), Invalid> {
        match needed.iter().find(|(bit, _)| self.attributes & bit == 0) {
            Some((_, words)) => Err(Invalid::new(format!("{what} is not {words}"))),
            None if self.attributes & forbidden.0 != 0 => {
                Err(Invalid::new(format!("{what} is also {}", forbidden.1)))
            }
            None => Ok(()),
        }
    }
}

/// Each scheme that a restricted key can have is followed by its hash.
fn skip_scheme(reader: &mut Reader) -> Result<(), Invalid> {
    if reader.u16()? != NULL {
        reader.u16()?;
    }
    Ok(())
}

impl Material {
    pub(crate) fn hash(&self) -> Option<EkHash> {
        let der = match self {
            Self::Rsa { modulus, exponent } => {
                RsaPublicKeyComponents { n: modulus, e: exponent }.as_der()
            }
            Self::P256(point) => {
                ParsedPublicKey::new(&signature::ECDSA_P256_SHA256_FIXED, point).ok()?.as_der()
            }
            Self::P384(point) => {
                ParsedPublicKey::new(&signature::ECDSA_P384_SHA384_FIXED, point).ok()?.as_der()
            }
        };
        Some(EkHash(hearth_pki::sha256(der.ok()?.as_ref())))
    }
}

impl Hash {
    fn read(reader: &mut Reader) -> Result<Self, Invalid> {
        match reader.u16()? {
            SHA256 => Ok(Self::Sha256),
            SHA384 => Ok(Self::Sha384),
            _ => Err(reader.fault("uses neither SHA-256 nor SHA-384")),
        }
    }

    pub fn of(self, data: &[u8]) -> Vec<u8> {
        digest::digest(if self == Self::Sha256 { &digest::SHA256 } else { &digest::SHA384 }, data)
            .as_ref()
            .into()
    }

    pub fn size(self) -> usize {
        if self == Self::Sha256 { 32 } else { 48 }
    }
}

impl EkHash {
    /// What the trust list calls it.
    pub fn trust_id(&self) -> String {
        format!("ek-{}", HEXLOWER.encode(&self.0[..8]))
    }

    /// Reads a hash that is to be trusted. A pipeline whose first command has failed gives the hash of no bytes.
    pub fn parse_new(text: &str) -> Result<Self, Invalid> {
        Some(text.parse::<Self>()?).filter(|hash| hash.0 != hearth_pki::sha256(&[])).ok_or_else(|| {
            Invalid::new(
                "this is the hash of no bytes, so the command that made it has failed; give the EK's certificate with --ek-cert FILE",
            )
        })
    }
}

impl FromStr for EkHash {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let invalid = || {
            Invalid::new(
                "an EK's hash is \"sha256:\" and 64 hex digits, as `ctl node describe` shows it",
            )
        };
        parse_digest(text).map(Self).ok_or_else(invalid)
    }
}

impl fmt::Display for EkHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", HEXLOWER.encode(&self.0))
    }
}

serde_as_text!(EkHash);
