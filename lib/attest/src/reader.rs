//! The wire format of TPM structures, for the parsers of keys and quotes.
//!
//! It is written here because `tss-esapi` parses through libtss2, a C library that `ctl` must not need and that
//! should not see what a stranger sends.

use hearth_model::Invalid;

/// Reads a TPM structure: big-endian numbers, and byte strings after their lengths.
pub(crate) struct Reader<'a> {
    rest: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Invalid> {
        self.rest.split_off(..count).ok_or_else(|| self.fault("is truncated"))
    }

    pub fn u8(&mut self) -> Result<u8, Invalid> {
        Ok(self.bytes(1)?[0])
    }

    pub fn u16(&mut self) -> Result<u16, Invalid> {
        Ok(u16::from_be_bytes([self.u8()?, self.u8()?]))
    }

    pub fn u32(&mut self) -> Result<u32, Invalid> {
        Ok(u32::from(self.u16()?) << 16 | u32::from(self.u16()?))
    }

    /// A `TPM2B`.
    pub fn sized(&mut self) -> Result<&'a [u8], Invalid> {
        let count = self.u16()?;
        self.bytes(count.into())
    }

    /// A `TPM2B` that holds a number, from which a TPM may drop the leading zeros.
    pub fn number(&mut self, size: usize) -> Result<Vec<u8>, Invalid> {
        let digits = self.sized()?;
        let zeros = size
            .checked_sub(digits.len())
            .ok_or_else(|| self.fault("has a number that is too long"))?;
        Ok([&vec![0; zeros], digits].concat())
    }

    pub fn finish(self) -> Result<(), Invalid> {
        if self.rest.is_empty() { Ok(()) } else { Err(self.fault("has bytes after its end")) }
    }

    pub fn fault(&self, what: &str) -> Invalid {
        Invalid::new(format!("{} {what}", self.what))
    }
}
