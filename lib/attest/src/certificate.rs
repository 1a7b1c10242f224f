//! EK certificates, and those of the vendors' CAs.
//!
//! Dates are not checked: a TPM outlives its certificate, and cannot get another.

use aws_lc_rs::signature::{
    self as algorithms, EcdsaVerificationAlgorithm, RsaPublicKeyComponents, UnparsedPublicKey,
};
use hearth_model::{Invalid, one_line};

use crate::EndorsementKey;
use crate::der::{BIT_STRING, BOOLEAN, Element, Elements, INTEGER, OCTET_STRING, OID, SEQUENCE};
use crate::key::Material;

/// No vendor's chain is longer than half of this.
const MAX_INTERMEDIATES: usize = 10;
const MAX_BYTES: usize = 16 << 10;
/// These two are followed by one byte, for the algorithm.
const PKCS1: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01";
const ECDSA_WITH_SHA2: &[u8] = b"\x2a\x86\x48\xce\x3d\x04\x03";
const BASIC_CONSTRAINTS: &[u8] = b"\x55\x1d\x13";
const VERSION: u8 = 0xa0;
const EXTENSIONS: u8 = 0xa3;

/// Nothing about it has been verified.
#[derive(Clone, Debug)]
pub struct VendorCertificate {
    der: Vec<u8>,
    /// As the vendor encoded it, which is what the vendor signed.
    signed: Vec<u8>,
    algorithm: Vec<u8>,
    signature: Vec<u8>,
    issuer: Vec<String>,
    subject: Vec<String>,
    key: Key,
    /// `None` if it does not say, as old roots do not.
    is_ca: Option<bool>,
}

#[derive(Clone, Debug)]
enum Key {
    Rsa { modulus: Vec<u8>, exponent: Vec<u8> },
    Point(Vec<u8>),
}

impl VendorCertificate {
    /// Every certificate in a file or a TPM's memory: PEM, or DER with whatever wraps and pads it.
    pub fn find_all(bytes: &[u8]) -> Vec<Self> {
        match pem::parse_many(bytes) {
            Ok(blocks) if !blocks.is_empty() => {
                blocks.iter().flat_map(|block| Self::scan(block.contents())).collect()
            }
            _ => Self::scan(bytes),
        }
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// These two are for showing.
    pub fn subject(&self) -> String {
        one_line(&self.subject.join(", "))
    }

    pub fn issuer(&self) -> String {
        one_line(&self.issuer.join(", "))
    }

    /// Refuses one that says that it is no CA's.
    pub fn check_can_issue(&self) -> Result<(), Invalid> {
        if self.is_ca == Some(false) || self.subject.is_empty() {
            return Err(Invalid::new(format!(
                "the certificate issued by {} is not that of a CA",
                self.issuer()
            )));
        }
        Ok(())
    }

    /// The hash of the key that it certifies. `None` for a CA's certificate, or a key that no TPM has.
    pub fn ek_hash(&self) -> Option<crate::EkHash> {
        let material = match self.key.clone() {
            Key::Rsa { modulus, exponent } => Material::Rsa { modulus, exponent },
            Key::Point(point) if point.len() == 65 => Material::P256(point),
            Key::Point(point) => Material::P384(point),
        };
        material.hash().filter(|_| self.is_ca != Some(true))
    }

    pub fn certifies(&self, key: &EndorsementKey) -> bool {
        match (&self.key, &key.public.material) {
            (Key::Rsa { modulus, exponent }, Material::Rsa { modulus: n, exponent: e }) => {
                (modulus, exponent) == (n, e)
            }
            (Key::Point(point), Material::P256(own) | Material::P384(own)) => point == own,
            _ => false,
        }
    }

    /// The first of `anchors` that vouches for this certificate, through any of `intermediates`.
    pub fn anchor<'a>(&self, intermediates: &[Self], anchors: &'a [Self]) -> Option<&'a Self> {
        // Each intermediate is visited once, so a loop of them ends.
        let mut unvisited: Vec<_> = intermediates
            .iter()
            .filter(|one| one.is_ca == Some(true))
            .take(MAX_INTERMEDIATES)
            .collect();
        let mut reached = vec![self];
        while let Some(certificate) = reached.pop() {
            if let Some(anchor) = anchors.iter().find(|anchor| anchor.has_signed(certificate)) {
                return Some(anchor);
            }
            reached.extend(unvisited.extract_if(.., |issuer| issuer.has_signed(certificate)));
        }
        None
    }

    fn has_signed(&self, other: &Self) -> bool {
        let same = |one: &String, other: &String| one.trim().eq_ignore_ascii_case(other.trim());
        // Vendors have reordered a name's parts, and changed their string types, between two certificates.
        if self.subject.len() != other.issuer.len()
            || !self.subject.iter().all(|part| other.issuer.iter().any(|own| same(part, own)))
        {
            return false;
        }
        match (
            &self.key,
            other.algorithm.strip_prefix(PKCS1),
            other.algorithm.strip_prefix(ECDSA_WITH_SHA2),
        ) {
            (Key::Rsa { modulus, exponent }, Some([hash]), _) => {
                let algorithm = match hash {
                    5 => &algorithms::RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY,
                    11 => &algorithms::RSA_PKCS1_2048_8192_SHA256,
                    12 => &algorithms::RSA_PKCS1_2048_8192_SHA384,
                    13 => &algorithms::RSA_PKCS1_2048_8192_SHA512,
                    _ => return false,
                };
                RsaPublicKeyComponents { n: modulus, e: exponent }
                    .verify(algorithm, &other.signed, &other.signature)
                    .is_ok()
            }
            (Key::Point(point), _, Some([hash])) => ecdsa(point.len(), *hash)
                .zip(canonical(&other.signature))
                .is_some_and(|(algorithm, signature)| {
                    UnparsedPublicKey::new(algorithm, point)
                        .verify(&other.signed, &signature)
                        .is_ok()
                }),
            _ => false,
        }
    }

    /// Tries each place where one could start, and so needs to know no wrapper or padding.
    fn scan(mut bytes: &[u8]) -> Vec<Self> {
        let mut found = Vec::new();
        while !bytes.is_empty() {
            let certificate = Self::parse(&bytes[..bytes.len().min(MAX_BYTES)]);
            bytes = &bytes[certificate.as_ref().map_or(1, |certificate| certificate.der.len())..];
            found.extend(certificate);
        }
        found
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let whole = Elements(bytes).expect(SEQUENCE)?;
        let mut parts = whole.children();
        let (signed, algorithm, signature) =
            (parts.expect(SEQUENCE)?, parts.expect(SEQUENCE)?, parts.expect(BIT_STRING)?);
        let mut fields = signed.children();
        if fields.next()?.tag == VERSION {
            fields.expect(INTEGER)?;
        }
        let mut next = || fields.expect(SEQUENCE);
        let (_algorithm, issuer, _validity, subject, key) =
            (next()?, next()?, next()?, next()?, next()?);
        Some(Self {
            key: read_key(key)?,
            algorithm: algorithm.children().expect(OID)?.contents.into(),
            signature: signature.bits()?.into(),
            is_ca: fields.find(|field| field.tag == EXTENSIONS).and_then(read_is_ca),
            issuer: read_name(issuer),
            subject: read_name(subject),
            signed: signed.whole.into(),
            der: whole.whole.into(),
        })
    }
}

/// By its shape, since some vendors name an RSA key by the OID of OAEP.
fn read_key(info: Element) -> Option<Key> {
    let bits = info.children().find(|part| part.tag == BIT_STRING)?.bits()?;
    if bits.starts_with(&[4]) {
        return Some(Key::Point(bits.into()));
    }
    let mut numbers = Elements(bits).expect(SEQUENCE)?.children();
    Some(Key::Rsa {
        modulus: numbers.expect(INTEGER)?.digits(),
        exponent: numbers.expect(INTEGER)?.digits(),
    })
}

fn read_name(name: Element) -> Vec<String> {
    let values =
        name.children().flat_map(|set| set.children()).filter_map(|pair| pair.children().nth(1));
    values.take(32).map(|value| String::from_utf8_lossy(value.contents).replace('\0', "")).collect()
}

fn read_is_ca(extensions: Element) -> Option<bool> {
    let is_constraints = |one: &Element| {
        one.children().expect(OID).is_some_and(|id| id.contents == BASIC_CONSTRAINTS)
    };
    let extension = extensions.children().expect(SEQUENCE)?.children().find(is_constraints)?;
    let constraints =
        extension.children().find(|part| part.tag == OCTET_STRING)?.children().expect(SEQUENCE)?;
    Some(constraints.children().expect(BOOLEAN).is_some_and(|flag| !flag.digits().is_empty()))
}

fn ecdsa(point_size: usize, hash: u8) -> Option<&'static EcdsaVerificationAlgorithm> {
    Some(match (point_size, hash) {
        (65, 2) => &algorithms::ECDSA_P256_SHA256_ASN1,
        (65, 3) => &algorithms::ECDSA_P256_SHA384_ASN1,
        (65, 4) => &algorithms::ECDSA_P256_SHA512_ASN1,
        (97, 2) => &algorithms::ECDSA_P384_SHA256_ASN1,
        (97, 3) => &algorithms::ECDSA_P384_SHA384_ASN1,
        (97, 4) => &algorithms::ECDSA_P384_SHA512_ASN1,
        (133, 2) => &algorithms::ECDSA_P521_SHA256_ASN1,
        (133, 3) => &algorithms::ECDSA_P521_SHA384_ASN1,
        (133, 4) => &algorithms::ECDSA_P521_SHA512_ASN1,
        _ => return None,
    })
}

/// An ECDSA signature in strict DER. Some vendors pad its two numbers to a fixed size.
fn canonical(signature: &[u8]) -> Option<Vec<u8>> {
    let mut numbers = Elements(signature).expect(SEQUENCE)?.children();
    let mut number = || {
        let digits = Some(numbers.expect(INTEGER)?.digits()).filter(|digits| digits.len() <= 66)?;
        let sign: &[u8] = if *digits.first()? >= 0x80 { &[0] } else { &[] };
        Some([&[INTEGER, (sign.len() + digits.len()) as u8], sign, &digits].concat())
    };
    let pair = [number()?, number()?].concat();
    let long: &[u8] = if pair.len() >= 0x80 { &[0x81] } else { &[] };
    Some([&[SEQUENCE], long, &[pair.len() as u8], &pair].concat())
}
