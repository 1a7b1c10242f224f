//! Byte strings: their text form, their hash, and random ones.

use aws_lc_rs::{digest, rand};
use data_encoding::{BASE64, HEXLOWER};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use zeroize::Zeroizing;

/// Bytes that are no secret, stored as base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Bytes(#[serde(with = "self")] pub Vec<u8>);

pub fn sha256(data: &[u8]) -> [u8; 32] {
    digest::digest(&digest::SHA256, data).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

pub fn sha256_hex(data: &[u8]) -> String {
    HEXLOWER.encode(&sha256(data))
}

/// A number other than 0 that tells some public bytes from others. It resists no search for a collision.
pub(crate) fn short_id(data: &[u8]) -> u64 {
    let hash = sha256(data);
    u64::from_be_bytes(std::array::from_fn(|index| hash[index])) | 1
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    rand::fill(&mut bytes).expect("the system gives random numbers");
    bytes
}

pub(crate) fn serialize<S: Serializer>(bytes: &impl AsRef<[u8]>, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&Zeroizing::new(BASE64.encode(bytes.as_ref())))
}

pub(crate) fn deserialize<'de, D, T>(from: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: for<'a> TryFrom<&'a [u8]>,
{
    let text = Zeroizing::<String>::deserialize(from)?;
    let bytes = Zeroizing::new(BASE64.decode(text.as_bytes()).map_err(de::Error::custom)?);
    T::try_from(&bytes).map_err(|_| de::Error::custom("not a key or certificate of the right form"))
}
