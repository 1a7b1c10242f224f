//! What UEFI firmware measures into PCR 4 when it boots a system, so that the value can be known beforehand.
//!
//! The events are those of the TCG's PC Client Platform Firmware Profile. The event log is read here because no
//! crate does that without a TPM library or a second provider of cryptography.

use hearth_model::Invalid;
use hearth_model::artifact::SystemHashes;
use hearth_pki::sha256;

use crate::PcrValue;
use crate::reader::Reader;

/// The PCRs that depend on which system boots.
pub const LOADER_PCR: u8 = 4;
pub const SYSTEM_PCR: u8 = 11;
/// It has the partition table, which the commit of an update changes. No trial shows that change.
pub const TABLE_PCR: u8 = 5;

const CALLING: &[u8] = b"Calling EFI Application from Boot Option";
const RETURNING: &[u8] = b"Returning from EFI Application from Boot Option";
const SEPARATOR: [u8; 4] = [0; 4];
/// Such as empty drives and network cards that come before the disk.
const MOST_FAILED_ATTEMPTS: usize = 16;
const SHA256: u16 = 0x0b;
const NO_ACTION: u32 = 3;

impl PcrValue {
    fn extended(self, digest: &[u8]) -> Self {
        Self(sha256(&[&self.0, digest].concat()))
    }
}

/// PCR 4 once a system has booted, from its value `before` the firmware loaded the system. Most boot stubs have the
/// firmware measure the kernel too, so that value is first.
pub fn after_loading(before: PcrValue, system: &SystemHashes) -> [PcrValue; 2] {
    let loaded = before.extended(&system.image.0);
    [loaded.extended(&system.kernel.0), loaded]
}

/// Every value of PCR 4 for which standard firmware has run this system, and no other program. The usual one is first.
pub fn standard_boots(system: &SystemHashes) -> impl Iterator<Item = PcrValue> {
    let (zero, separator) = (PcrValue([0; 32]), sha256(&SEPARATOR));
    let retry = |pcr: &PcrValue| Some(pcr.extended(&sha256(RETURNING)).extended(&sha256(CALLING)));
    let attempts =
        std::iter::successors(Some(zero.extended(&sha256(CALLING)).extended(&separator)), retry);
    let befores = attempts.take(MOST_FAILED_ATTEMPTS + 1).chain([zero.extended(&separator)]);
    befores.flat_map(|before| after_loading(before, system))
}

/// The values that PCR 4 has had in one boot.
#[derive(Debug, PartialEq)]
pub struct BootHistory {
    /// Before the first attempt to boot anything. A boot by `BootNext` is always the first.
    pub before_first_attempt: PcrValue,
    pub before_system: PcrValue,
}

impl BootHistory {
    /// From the firmware's event log, which must give the value that PCR 4 has `now`.
    pub fn of(log: &[u8], now: PcrValue, running: &SystemHashes) -> Result<Self, Invalid> {
        let (mut pcr, mut before_first_attempt, mut before_system) =
            (PcrValue([0; 32]), None, None);
        for digest in loader_events(log)? {
            if digest == running.image.0 {
                before_system = Some(pcr);
            }
            pcr = pcr.extended(digest);
            if digest == sha256(&SEPARATOR) {
                before_first_attempt.get_or_insert(pcr);
            }
        }
        (before_first_attempt.zip(before_system).filter(|_| pcr == now))
            .map(|(before_first_attempt, before_system)| Self {
                before_first_attempt,
                before_system,
            })
            .ok_or_else(|| {
                Invalid::new("the firmware's event log does not show how this system was booted")
            })
    }
}

/// The SHA-256 digests of the events in PCR 4. The log's numbers have their low bytes first, unlike a TPM's.
fn loader_events(log: &[u8]) -> Result<Vec<&[u8]>, Invalid> {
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
    let mut digests = Vec::new();
    while let Ok(index) = log.u32().map(u32::swap_bytes) {
        let kind = log.u32()?.swap_bytes();
        for _ in 0..log.u32()?.swap_bytes() {
            let bank = log.u16()?.swap_bytes();
            let size = sizes.iter().find(|(known, _)| *known == bank);
            let digest =
                log.bytes(size.ok_or_else(|| log.fault("has an unknown bank"))?.1.into())?;
            if (index, bank) == (LOADER_PCR.into(), SHA256) && kind != NO_ACTION {
                digests.push(digest);
            }
        }
        let length = log.u32()?.swap_bytes();
        log.bytes(length as usize)?;
    }
    Ok(digests)
}

#[cfg(test)]
mod tests {
    use hearth_model::artifact::Digest;

    use super::*;

    const SYSTEM: SystemHashes =
        SystemHashes { image: Digest([1; 32]), kernel: Digest([2; 32]), pcr11: Digest([3; 32]) };

    /// A log with banks for SHA-1 and SHA-256, and the value that it leaves in PCR 4.
    fn log(events: &[[u8; 32]]) -> (Vec<u8>, PcrValue) {
        let mut log =
            [&[0; 28][..], &[36, 0, 0, 0], &[0; 24], &[2, 0, 0, 0, 4, 0, 20, 0, 11, 0, 32, 0]]
                .concat();
        for (digest, index) in events.iter().flat_map(|digest| [(digest, 4), (digest, 7)]) {
            let head = [index, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 4, 0];
            log.extend([&head[..], &[9; 20], &[11, 0], digest, &[1, 0, 0, 0, 9]].concat());
        }
        (log, events.iter().fold(PcrValue([0; 32]), |pcr, digest| pcr.extended(digest)))
    }

    #[test]
    fn failed_attempts_are_standard_and_another_program_is_not() {
        let (first, retry) = ([CALLING, &SEPARATOR].map(sha256), [RETURNING, CALLING].map(sha256));
        let system = [SYSTEM.image.0, SYSTEM.kernel.0];
        let clean = log(&[first, system].concat()).1;
        assert_eq!(standard_boots(&SYSTEM).next(), Some(clean));

        let (bytes, now) = log(&[first, retry, system].concat());
        let history = BootHistory::of(&bytes, now, &SYSTEM).unwrap();
        assert_eq!(after_loading(history.before_system, &SYSTEM)[0], now);
        assert_eq!(after_loading(history.before_first_attempt, &SYSTEM)[0], clean);
        assert!(standard_boots(&SYSTEM).any(|value| value == now));
        assert!(BootHistory::of(&bytes, clean, &SYSTEM).is_err());

        let chained = log(&[&first[..], &[[7; 32]], &system].concat()).1;
        assert!(!standard_boots(&SYSTEM).any(|value| value == chained));
    }

    #[test]
    fn fuzz_event_logs() {
        let (bytes, now) = log(&[sha256(&SEPARATOR), SYSTEM.image.0]);
        hearth_fuzz::fuzz(&[bytes], |bytes| BootHistory::of(bytes, now, &SYSTEM).is_ok());
    }
}
