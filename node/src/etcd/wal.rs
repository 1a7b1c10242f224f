//! Marks every entry in a copy of etcd's write-ahead log as committed.
//!
//! `--force-new-cluster` drops the entries past the log's commit index. etcd syncs an entry before it
//! acknowledges it, but not the index that follows, so a member that was killed would lose its last
//! acknowledged writes. An entry that was never acknowledged may be kept or not, as after any crash.
//!
//! A log file is frames: a little-endian length, whose top byte has the padding, and then a record,
//! whose CRC-32C runs over the data of all records so far.

use std::path::Path;

use anyhow::Context as _;
use prost::Message;

const ENTRY: i64 = 2;
const STATE: i64 = 3;
const CRC: i64 = 4;

#[derive(Message)]
struct Record {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(uint32, tag = "2")]
    crc: u32,
    #[prost(bytes, tag = "3")]
    data: Vec<u8>,
}

#[derive(Message)]
struct Entry {
    #[prost(uint64, tag = "3")]
    index: u64,
}

#[derive(Message)]
struct HardState {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    vote: u64,
    #[prost(uint64, tag = "3")]
    commit: u64,
}

/// What the log says, as far as it has been read.
#[derive(Default)]
struct Log {
    last_index: u64,
    state: HardState,
    crc: u32,
}

pub(super) fn commit_all(dir: &Path) -> anyhow::Result<()> {
    let mut files = hearth_files::list(dir)?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "wal"));
    let (mut log, mut whole) = (Log::default(), Vec::new());
    for file in &files {
        whole = std::fs::read(file).map_err(hearth_files::Error::at("read", file))?;
        let length = log.read(&whole);
        whole.truncate(length);
    }
    if log.state.commit < log.last_index {
        let data = HardState { commit: log.last_index, ..log.state }.encode_to_vec();
        whole.extend(frame(&Record {
            kind: STATE,
            crc: crc32c::crc32c_append(log.crc, &data),
            data,
        }));
        let last = files.last().context("there is no log")?;
        std::fs::write(last, whole).map_err(hearth_files::Error::at("write", last))?;
    }
    Ok(())
}

impl Log {
    /// Takes in a file, and returns how much of it is whole records.
    fn read(&mut self, file: &[u8]) -> usize {
        let mut offset = 0;
        while let Some(length) = file.get(offset..).and_then(|rest| self.read_frame(rest)) {
            offset += length;
        }
        offset
    }

    fn read_frame(&mut self, bytes: &[u8]) -> Option<usize> {
        let (head, rest) = bytes.split_first_chunk::<8>()?;
        let length = usize::try_from(u64::from_le_bytes(*head) & (u64::MAX >> 8))
            .ok()
            .filter(|length| *length > 0)?;
        let padded = length + usize::from(if head[7] & 0x80 == 0 { 0 } else { head[7] & 7 });
        let record = Record::decode(&rest.get(..padded)?[..length]).ok()?;
        // Each file begins with the checksum that the one before ended with.
        if record.kind != CRC && crc32c::crc32c_append(self.crc, &record.data) != record.crc {
            return None;
        }
        match record.kind {
            ENTRY => self.last_index = Entry::decode(record.data.as_slice()).ok()?.index,
            STATE => self.state = HardState::decode(record.data.as_slice()).ok()?,
            _ => {}
        }
        self.crc = record.crc;
        Some(head.len() + padded)
    }
}

fn frame(record: &Record) -> Vec<u8> {
    let mut body = record.encode_to_vec();
    let (length, padding) = (body.len(), body.len().next_multiple_of(8) - body.len());
    let mut head = (length as u64).to_le_bytes();
    head[7] = if padding == 0 { 0 } else { 0x80 | padding as u8 };
    body.resize(length + padding, 0);
    [&head[..], &body].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_log() {
        let mut crc = 0;
        let records = [
            (ENTRY, Entry { index: 7 }.encode_to_vec()),
            (STATE, HardState { term: 2, vote: 1, commit: 6 }.encode_to_vec()),
        ];
        let frames = records.map(|(kind, data)| {
            crc = crc32c::crc32c_append(crc, &data);
            frame(&Record { kind, crc, data })
        });
        hearth_fuzz::fuzz(&[frames.concat()], |file| {
            let (whole, mut again) = (Log::default().read(file), Log::default());
            assert_eq!(again.read(&file[..whole]), whole);
            again.last_index == 7
        });
    }
}
