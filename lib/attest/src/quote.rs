//! Quotes: what a TPM has signed about its PCRs, and the checks of one.

use hearth_model::Invalid;
use hearth_pki::{ChannelBinding, SecretKey};

use crate::key::SHA256;
use crate::reader::Reader;
use crate::{AttestationKey, PcrValues};

/// A restricted key signs nothing that starts with this, unless the TPM itself has made it.
const TPM_GENERATED: u32 = 0xff54_4347;
const ATTEST_QUOTE: u16 = 0x8018;

/// Makes a quote fresh.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Nonce(pub [u8; 16]);

/// What `TPM2_Quote` gives, and the values that it is said to be of.
#[derive(Clone, Debug)]
pub struct Quote {
    /// A `TPMS_ATTEST`.
    pub message: Vec<u8>,
    /// A `TPMT_SIGNATURE`.
    pub signature: Vec<u8>,
    pub pcrs: PcrValues,
}

impl Nonce {
    pub fn generate() -> Self {
        let random = SecretKey::generate();
        Self(std::array::from_fn(|index| random.expose()[index]))
    }

    /// What to give `TPM2_Quote`: 16 bytes for the connection, and then the nonce. Every TPM takes 32.
    pub fn qualifying_data(&self, binding: &ChannelBinding) -> Vec<u8> {
        [&binding.digest("hearth quote", &[])[..16], &self.0].concat()
    }
}

impl TryFrom<&[u8]> for Nonce {
    type Error = Invalid;

    fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
        bytes.try_into().map(Self).map_err(|_| Invalid::new("a nonce has 16 bytes"))
    }
}

impl Quote {
    /// Checks that `key` has signed these values, on this connection, for the nonce that is open on it.
    pub fn verify(
        &self,
        key: &AttestationKey,
        binding: &ChannelBinding,
        nonce: Option<Nonce>,
    ) -> Result<(), Invalid> {
        let (data, connection) =
            (self.qualifying_data(key)?, &Nonce([0; 16]).qualifying_data(binding)[..16]);
        match data.strip_prefix(connection) {
            None => Err(Invalid::new("the quote was made for another connection")),
            Some(own) if nonce.is_none_or(|nonce| nonce.0 != own) => {
                Err(Invalid::new("the quote is replayed: it does not answer the latest challenge"))
            }
            Some(_) => Ok(()),
        }
    }

    /// Checks that `key` has signed these values, and returns what it was given to sign with them.
    pub fn qualifying_data(&self, key: &AttestationKey) -> Result<&[u8], Invalid> {
        let hash = key.verify(&self.message, &self.signature)?;
        let Quoted { data, indices, digest } = parse(&self.message)?;
        if !self.pcrs.indices().eq(indices) || hash.of(&self.pcrs.concatenated()) != digest {
            return Err(Invalid::new("the PCR values do not match the quoted digest"));
        }
        Ok(data)
    }
}

struct Quoted<'a> {
    data: &'a [u8],
    indices: Vec<u8>,
    digest: &'a [u8],
}

fn parse(message: &[u8]) -> Result<Quoted<'_>, Invalid> {
    let mut reader = Reader::new(message, "the quote");
    if (reader.u32()?, reader.u16()?) != (TPM_GENERATED, ATTEST_QUOTE) {
        return Err(reader.fault("was not made by a TPM"));
    }
    let (_signer, data, _clock_and_firmware) =
        (reader.sized()?, reader.sized()?, reader.bytes(25)?);
    // With two selections, a value could pass for that of another bank or index.
    if (reader.u32()?, reader.u16()?) != (1, SHA256) {
        return Err(reader.fault("does not use only the SHA-256 bank"));
    }
    let size = reader.u8()?;
    let bits = reader.bytes(size.into())?;
    if bits.iter().skip(3).any(|byte| *byte != 0) {
        return Err(reader.fault("has a PCR above 23"));
    }
    let is_selected = |index: &u8| {
        bits.get(usize::from(index / 8)).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
    };
    let quoted =
        Quoted { data, indices: (0..24).filter(is_selected).collect(), digest: reader.sized()? };
    reader.finish().map(|()| quoted)
}

#[cfg(test)]
mod tests {
    /// Whoever has a key of their own can sign anything, so the signature is no shield for the parser.
    #[test]
    fn fuzz_quotes() {
        hearth_fuzz::fuzz(&[include_bytes!("../samples/p256.quote")], |message| {
            super::parse(message).inspect(|quoted| assert!(quoted.indices.len() <= 24)).is_ok()
        });
    }

    #[test]
    fn fuzz_signatures() {
        let sample = |kind: &str, part: &str| {
            std::fs::read(format!("{}/samples/{kind}.{part}", env!("CARGO_MANIFEST_DIR"))).unwrap()
        };
        let kinds = ["p256", "rsa"];
        let signed = kinds.map(|kind| {
            (crate::AttestationKey::parse(&sample(kind, "ak")).unwrap(), sample(kind, "quote"))
        });
        hearth_fuzz::fuzz(&kinds.map(|kind| sample(kind, "signature")), |signature| {
            let good = signed.iter().find(|(key, message)| key.verify(message, signature).is_ok());
            good.inspect(|(key, _)| assert!(key.verify(b"other", signature).is_err())).is_some()
        });
    }
}
