//! The firmware's event log, which lists what has been measured into each PCR.
//!
//! The layout is that of the TCG's PC Client Platform Firmware Profile. It is read here because no crate does that
//! without a TPM library or a second provider of cryptography. Its numbers have their low bytes first, unlike a TPM's.

use hearth_model::Invalid;
use hearth_pki::sha256;

use crate::reader::Reader;
use crate::{PcrValue, PcrValues};

/// Real logs have up to about 100 KiB, most of it the Secure Boot lists.
pub const MAX_BYTES: usize = 256 << 10;

pub(crate) const CALLING: &[u8] = b"Calling EFI Application from Boot Option";
pub(crate) const RETURNING: &[u8] = b"Returning from EFI Application from Boot Option";
pub(crate) const SEPARATOR: [u8; 4] = [0; 4];

const SHA256: u16 = 0x0b;
const NO_ACTION: u32 = 3;
const VARIABLE_CONFIG: u32 = 0x8000_0001;
pub(crate) const APPLICATION: u32 = 0x8000_0003;
pub(crate) const AUTHORITY: u32 = 0x8000_00e0;

/// Nothing about it has been verified.
pub struct EventLog<'a> {
    events: Vec<Event<'a>>,
    /// The last byte of PCR 0 at power-on.
    locality: u8,
}

/// A PCR vouches only for the digest. The kind and the data are the log's own word.
pub(crate) struct Event<'a> {
    pub pcr: u32,
    pub kind: u32,
    pub digest: [u8; 32],
    pub data: &'a [u8],
}

/// A UEFI variable, as it was measured.
pub struct Variable<'a> {
    pub name: String,
    pub vendor: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> EventLog<'a> {
    pub fn parse(log: &'a [u8]) -> Result<Self, Invalid> {
        const WHAT: &str = "the firmware's event log";
        let mut log = Reader::new(log, WHAT);
        // The first event has the older layout, and lists the size of each bank's digests.
        log.bytes(28)?;
        let length = log.u32()?.swap_bytes();
        let mut header = Reader::new(log.bytes(length as usize)?, WHAT);
        header.bytes(24)?;
        let mut sizes = Vec::new();
        for _ in 0..header.u32()?.swap_bytes().min(16) {
            sizes.push((header.u16()?.swap_bytes(), header.u16()?.swap_bytes()));
        }
        let (mut events, mut locality) = (Vec::new(), 0);
        while let Ok(pcr) = log.u32().map(u32::swap_bytes) {
            let (kind, mut digest) = (log.u32()?.swap_bytes(), None);
            for _ in 0..log.u32()?.swap_bytes() {
                let bank = log.u16()?.swap_bytes();
                let size = sizes.iter().find(|(known, _)| *known == bank);
                let bytes =
                    log.bytes(size.ok_or_else(|| log.fault("has an unknown bank"))?.1.into())?;
                digest = digest.or(bytes.try_into().ok().filter(|_| bank == SHA256));
            }
            let length = log.u32()?.swap_bytes();
            let data = log.bytes(length as usize)?;
            if kind != NO_ACTION {
                events.extend(digest.map(|digest| Event { pcr, kind, digest, data }));
            } else if let Some([number]) = data.strip_prefix(b"StartupLocality\0") {
                locality = *number;
            }
        }
        Ok(Self { events, locality })
    }

    /// The value that its events leave in a PCR.
    pub fn replay(&self, pcr: u8) -> PcrValue {
        let mut start = PcrValue([0; 32]);
        start.0[31] = if pcr == 0 { self.locality } else { 0 };
        self.events_in(pcr).fold(start, |value, event| value.extended(&event.digest))
    }

    /// The indices at which it gives these values.
    pub fn explains(&self, values: &PcrValues) -> Vec<u8> {
        values.indices().filter(|pcr| values.0.get(pcr) == Some(&self.replay(*pcr))).collect()
    }

    /// Whether the other log has the same measurements.
    pub fn has_same_digests(&self, other: &EventLog) -> bool {
        let digest = |event: &Event| (event.pcr, event.digest);
        self.events.iter().map(digest).eq(other.events.iter().map(digest))
    }

    /// The Secure Boot settings and lists.
    pub fn secure_boot_variables(&self) -> impl Iterator<Item = Variable<'a>> {
        self.events_in(7).filter(|event| event.kind == VARIABLE_CONFIG).filter_map(Event::variable)
    }

    /// The first program that the firmware has run, such as shim: its path on the EFI partition, and its Authenticode hash.
    pub fn first_program(&self) -> Option<(String, [u8; 32])> {
        let event = self.events_in(4).find(|event| event.kind == APPLICATION)?;
        let (mut nodes, mut path) = (event.data.get(32..)?, String::new());
        while let [kind, subkind, low, high, ..] = *nodes {
            let length = usize::from(u16::from_le_bytes([low, high]));
            let body = nodes.get(4..length)?;
            if [kind, subkind] == [4, 4] {
                path = format!("{path}/{}", utf16(body).replace('\\', "/"));
            }
            nodes = &nodes[length..];
        }
        Some((path.trim_start_matches('/').to_owned(), event.digest)).filter(|_| !path.is_empty())
    }

    pub(crate) fn events_in(&self, pcr: u8) -> impl Iterator<Item = &Event<'a>> {
        self.events.iter().filter(move |event| event.pcr == u32::from(pcr))
    }
}

impl<'a> Event<'a> {
    /// `None` unless the digest is that of the data, which shows that the name is true.
    pub fn variable(&self) -> Option<Variable<'a>> {
        let (vendor, rest) = self.data.split_at_checked(16)?;
        let (name_length, rest) = rest.split_first_chunk()?;
        let name_bytes = usize::try_from(u64::from_le_bytes(*name_length)).ok()?.checked_mul(2)?;
        let (name, value) = rest.get(8..)?.split_at_checked(name_bytes)?;
        (sha256(self.data) == self.digest).then(|| Variable { name: utf16(name), vendor, value })
    }
}

pub(crate) fn utf16(bytes: &[u8]) -> String {
    let units: Vec<_> = bytes.as_chunks().0.iter().map(|unit| u16::from_le_bytes(*unit)).collect();
    String::from_utf16_lossy(&units).trim_end_matches('\0').into()
}

/// A log with banks for SHA-1 and SHA-256. Each event is a PCR, a kind, a digest and data.
#[cfg(test)]
pub(crate) fn sample<'a>(
    events: impl IntoIterator<Item = (u32, u32, [u8; 32], &'a [u8])>,
) -> Vec<u8> {
    let mut log =
        [&[0; 28][..], &[36, 0, 0, 0], &[0; 24], &[2, 0, 0, 0, 4, 0, 20, 0, 11, 0, 32, 0]].concat();
    for (pcr, kind, digest, data) in events {
        let [pcr, kind, banks, length] = [pcr, kind, 2, data.len() as u32].map(u32::to_le_bytes);
        log.extend(
            [&pcr[..], &kind, &banks, &[4, 0], &[9; 20], &[11, 0], &digest, &length, data].concat(),
        );
    }
    log
}
