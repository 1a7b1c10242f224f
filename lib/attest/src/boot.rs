//! What UEFI firmware measures into PCR 4 when it boots a system, so that the value can be known beforehand.

use hearth_model::Invalid;
use hearth_model::artifact::SystemHashes;
use hearth_pki::sha256;

use crate::PcrValue;
use crate::event_log::{CALLING, EventLog, RETURNING, SEPARATOR};

/// The PCRs that depend on which system boots.
pub const LOADER_PCR: u8 = 4;
pub const SYSTEM_PCR: u8 = 11;
/// It has the partition table, which the commit of an update changes. No trial shows that change.
pub const TABLE_PCR: u8 = 5;

/// Such as empty drives and network cards that come before the disk.
const MOST_FAILED_ATTEMPTS: usize = 16;

impl PcrValue {
    pub(crate) fn extended(self, digest: &[u8]) -> Self {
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
        for digest in EventLog::parse(log)?.events_in(LOADER_PCR).map(|event| event.digest) {
            if digest == running.image.0 {
                before_system = Some(pcr);
            }
            pcr = pcr.extended(&digest);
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

/// The values that PCR 4 would have if this boot had come after another number of failed attempts, such as at an empty
/// drive. An attempt that runs any program leaves another value. A TPM's policy can have eight.
pub fn with_other_attempts(log: &EventLog) -> Vec<PcrValue> {
    let (separator, retry) = (sha256(&SEPARATOR), [RETURNING, CALLING].map(sha256));
    let digests: Vec<_> = log.events_in(LOADER_PCR).map(|event| event.digest).collect();
    let Some(at) = digests.iter().position(|digest| *digest == separator) else {
        return Vec::new();
    };
    let (start, mut rest) = digests.split_at(at + 1);
    while let Some(after) = rest.strip_prefix(&retry) {
        rest = after;
    }
    let with = |failures| {
        let all = [start, &retry.repeat(failures), rest].concat();
        all.iter().fold(PcrValue([0; 32]), |pcr, digest| pcr.extended(digest))
    };
    (0..8).map(with).collect()
}

#[cfg(test)]
mod tests {
    use hearth_model::artifact::Digest;

    use super::*;

    const SYSTEM: SystemHashes =
        SystemHashes { image: Digest([1; 32]), kernel: Digest([2; 32]), pcr11: Digest([3; 32]) };

    /// A log with banks for SHA-1 and SHA-256, and the value that it leaves in PCR 4.
    fn log(events: &[[u8; 32]]) -> (Vec<u8>, PcrValue) {
        let in_both =
            events.iter().flat_map(|digest| [4, 7].map(|pcr| (pcr, 1, *digest, &[9][..])));
        let log = crate::event_log::sample(in_both);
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
        let others = with_other_attempts(&EventLog::parse(&bytes).unwrap());
        assert_eq!([clean, now, chained].map(|value| others.contains(&value)), [true, true, false]);
    }

    #[test]
    fn fuzz_event_logs() {
        let (bytes, now) = log(&[sha256(&SEPARATOR), SYSTEM.image.0]);
        hearth_fuzz::fuzz(&[bytes], |bytes| BootHistory::of(bytes, now, &SYSTEM).is_ok());
    }
}
