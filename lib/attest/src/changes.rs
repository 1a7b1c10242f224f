//! What has changed between two boots, by their event logs.

use std::collections::{BTreeMap, BTreeSet};

use hearth_model::{printable, short_list};
use hearth_pki::{sha256, sha256_hex};
use serde::{Deserialize, Serialize};

use crate::PcrValues;
use crate::event_log::{self, APPLICATION, AUTHORITY, CALLING, Event, EventLog, RETURNING};

const MOST_CAUSES: usize = 6;
const NAME_LENGTH: usize = 32;

/// The PCRs that differ between two boots, and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct BootChanges(BTreeMap<u8, Change>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Change {
    /// Empty unless both logs have given the PCR's values.
    causes: Vec<String>,
    /// Of the measurements that have come and gone, or else of the two values.
    hash: String,
}

/// One boot. The values are trusted, and the log counts only where it gives them.
#[derive(Clone, Copy)]
pub struct Boot<'a> {
    pub pcrs: &'a PcrValues,
    pub log: &'a [u8],
}

impl BootChanges {
    pub fn between(before: Boot, now: Boot) -> Self {
        let parse = |log| {
            Some(log)
                .filter(|log: &&[u8]| log.len() <= event_log::MAX_BYTES)
                .and_then(|log| EventLog::parse(log).ok())
        };
        let logs = parse(before.log).zip(parse(now.log));
        let change = |pcr: u8| {
            let values = (*before.pcrs.0.get(&pcr)?, *now.pcrs.0.get(&pcr)?);
            let logs =
                logs.as_ref().filter(|(old, new)| (old.replay(pcr), new.replay(pcr)) == values);
            let unexplained = || Change {
                causes: Vec::new(),
                hash: sha256_hex(format!("{values:?}").as_bytes()),
            };
            Some((
                pcr,
                logs.and_then(|(old, new)| compare(pcr, old, new)).unwrap_or_else(unexplained),
            ))
        };
        Self(before.pcrs.unmet_by(now.pcrs).into_iter().filter_map(change).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn pcrs(&self) -> Vec<u8> {
        self.0.keys().copied().collect()
    }

    /// Such as "the `dbx` list", each once.
    pub fn causes(&self, pcrs: &[u8]) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let all = pcrs.iter().filter_map(|pcr| self.0.get(pcr)).flat_map(|change| &change.causes);
        all.filter(|cause| seen.insert(*cause)).cloned().collect()
    }

    /// The causes in brackets, after a space. Empty if none is known.
    pub fn in_brackets(&self, pcrs: &[u8]) -> String {
        match self.causes(pcrs).as_slice() {
            [] => String::new(),
            causes => format!(" ({})", short_list(causes.iter(), MOST_CAUSES)),
        }
    }

    /// It is the same for two machines that have had the same change, even if their PCRs have other values.
    pub fn id(&self) -> String {
        let all: String =
            self.0.iter().map(|(pcr, change)| format!("{pcr}={} ", change.hash)).collect();
        format!("{:.32}", sha256_hex(all.as_bytes()))
    }
}

/// `None` if only the order differs.
fn compare(pcr: u8, old: &EventLog, new: &EventLog) -> Option<Change> {
    let mut surplus = BTreeMap::<_, i64>::new();
    for (log, step) in [(old, -1), (new, 1)] {
        log.events_in(pcr).for_each(|event| *surplus.entry(event.digest).or_default() += step);
    }
    surplus.retain(|_, count| *count != 0);
    let (attempts, mut causes) = ([CALLING, RETURNING].map(sha256), Vec::new());
    for log in [new, old] {
        let programs = || log.events_in(pcr).filter(|event| event.kind == APPLICATION);
        let kernel = programs().skip(1).last().map(|event| event.digest);
        for event in log.events_in(pcr) {
            let cause = match surplus.get(&event.digest) {
                None => continue,
                Some(1..) if attempts.contains(&event.digest) => "an extra boot attempt".into(),
                Some(_) if attempts.contains(&event.digest) => "one boot attempt fewer".into(),
                Some(_) if Some(event.digest) == kernel => "the kernel".into(),
                Some(_) => describe(event),
            };
            // One more than is shown, so that the list says that it goes on.
            if !causes.contains(&cause) && causes.len() <= MOST_CAUSES {
                causes.push(cause);
            }
        }
    }
    let counts =
        surplus.iter().flat_map(|(digest, count)| [&digest[..], &count.to_be_bytes()].concat());
    (!surplus.is_empty()).then(|| Change { causes, hash: sha256_hex(&counts.collect::<Vec<_>>()) })
}

fn describe(event: &Event) -> String {
    if let Some(variable) = event.variable().filter(|_| event.pcr == 7) {
        return match (variable.name.as_str(), event.kind) {
            ("SbatLevel", _) => "shim's list of revoked programs".into(),
            (_, AUTHORITY) => "the certificate that has signed a boot program".into(),
            ("SecureBoot", _) => "the Secure Boot setting".into(),
            (list @ ("PK" | "KEK" | "db" | "dbx"), _) => format!("the `{list}` list"),
            (name, _) => printable(&format!("the variable `{name:.NAME_LENGTH$}`")),
        };
    }
    // systemd's boot stub names each part of a system.
    let section = || event_log::utf16(&event.data[..event.data.len().min(NAME_LENGTH)]);
    match event.pcr {
        0 => "the firmware",
        1 => "the firmware's settings",
        2 | 3 => "a card's firmware",
        4 => "the boot loader",
        5 => "the partition table",
        7 => "an unnamed part of Secure Boot",
        8 => "the boot loader's commands",
        9 => "a file that the boot loader has read",
        11 if section() == ".linux" => "the kernel",
        11 if section() == ".initrd" => "the system's files",
        11 if section() == ".cmdline" => "the kernel's command line",
        11 => "the system",
        12 => "the kernel's command line",
        14 => "shim's keys",
        _ => "an unnamed measurement",
    }
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event_log::{SEPARATOR, sample};

    fn variable(name: &str, value: &[u8]) -> Vec<u8> {
        let [name_length, length] =
            [name.len(), value.len()].map(|length| (length as u64).to_le_bytes());
        let name: Vec<_> = name.encode_utf16().flat_map(u16::to_le_bytes).collect();
        [&[0; 16][..], &name_length, &length, &name, value].concat()
    }

    /// A boot with these `db` and `dbx` lists, this many failed attempts, and this kernel.
    fn boot(db: u8, dbx: u8, failures: usize, kernel: u8) -> (Vec<u8>, PcrValues) {
        let lists = [variable("db", &[db]), variable("dbx", &[dbx])];
        let actions =
            [CALLING, &SEPARATOR].into_iter().chain([RETURNING, CALLING].repeat(failures));
        let events = (lists.iter().map(|list| (7, 0x8000_0001, sha256(list), list.as_slice())))
            .chain(actions.map(|text| (4, 0x8000_0007, sha256(text), text)))
            .chain([1, kernel].map(|byte| (4, APPLICATION, [byte; 32], &[][..])));
        let log = sample(events);
        let values = [4, 7].map(|pcr| (pcr, EventLog::parse(&log).unwrap().replay(pcr)));
        (log, PcrValues(values.into()))
    }

    fn changes(before: &(Vec<u8>, PcrValues), now: &(Vec<u8>, PcrValues)) -> BootChanges {
        let [before, now] = [before, now].map(|(log, pcrs)| Boot { log, pcrs });
        BootChanges::between(before, now)
    }

    #[test]
    fn a_change_is_named_only_by_logs_that_give_the_values() {
        let before = boot(1, 1, 0, 2);
        for (now, words) in [
            (boot(1, 2, 0, 2), " (the `dbx` list)"),
            (boot(1, 1, 1, 2), " (an extra boot attempt)"),
            (boot(1, 2, 0, 3), " (the kernel, the `dbx` list)"),
            ((boot(1, 2, 0, 2).0, boot(2, 1, 0, 2).1), ""),
            ((Vec::new(), boot(1, 2, 0, 2).1), ""),
        ] {
            let found = changes(&before, &now);
            assert!(!found.is_empty());
            assert_eq!(found.in_brackets(&[4, 7]), words);
        }

        // The log says "dbx" of a measurement of `db`.
        let (data, lie) = (variable("db", &[2]), variable("dbx", &[]));
        let (mut log, pcrs) = boot(2, 1, 0, 2);
        let at = log.windows(data.len()).position(|window| window == data).unwrap();
        log[at..at + data.len()].copy_from_slice(&lie[..data.len()]);
        assert!(!changes(&before, &(log, pcrs)).in_brackets(&[7]).contains("dbx"));
    }

    #[test]
    fn two_models_share_the_id_of_one_update() {
        let id = |db, dbx| changes(&boot(db, 1, 0, 2), &boot(db, dbx, 0, 2)).id();
        assert_eq!(id(1, 2), id(9, 2));
        assert_ne!(id(1, 2), id(1, 3));
    }

    #[test]
    fn fuzz_changes() {
        let (before, now) = (boot(1, 1, 0, 2), boot(1, 2, 1, 3));
        hearth_fuzz::fuzz(&[&now.0], |bytes| {
            let Ok(log) = EventLog::parse(bytes) else { return false };
            drop((log.first_program(), log.secure_boot_variables().count()));
            let pcrs = PcrValues([4, 7].map(|pcr| (pcr, log.replay(pcr))).into());
            changes(&before, &(bytes.into(), pcrs)).in_brackets(&[4, 7]).len() < 1000
        });
    }
}
