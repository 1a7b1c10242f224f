//! Reads `/dev/kmsg`, which gives one record at each read.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Context as _;
use rustix::fs::OFlags;
use tokio::io::unix::AsyncFd;

/// A shorter buffer makes the read fail.
const RECORD_BYTES: usize = 8192;

#[derive(Debug, PartialEq)]
pub(crate) struct Record {
    /// In seconds.
    pub uptime: f64,
    pub level: &'static str,
    pub message: String,
}

/// At the oldest record. At the end, a read fails with `WouldBlock`.
pub(crate) fn open() -> anyhow::Result<File> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    File::options()
        .read(true)
        .custom_flags(flags)
        .open("/dev/kmsg")
        .context("cannot read the kernel's log")
}

/// As [`open`], for a reader that waits for new records.
#[expect(unsafe_code, reason = "Tokio must be promised that the descriptor stays open")]
pub(crate) fn follow() -> anyhow::Result<AsyncFd<File>> {
    let device = open()?;
    // SAFETY: a `File` owns its descriptor, and keeps it open for as long as it lives.
    Ok(unsafe { AsyncFd::register(device) }.map_err(io::Error::from)?)
}

pub(crate) fn read(mut device: &File) -> io::Result<Record> {
    let mut buffer = [0; RECORD_BYTES];
    loop {
        match device.read(&mut buffer) {
            // Records have been overwritten, and the next read gives the oldest that is left.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            read => {
                let text = String::from_utf8_lossy(&buffer[..read?]);
                return parse(&text)
                    .ok_or_else(|| io::Error::other("/dev/kmsg is not the kernel's log"));
            }
        }
    }
}

/// `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;MESSAGE`, and then lines of details.
fn parse(text: &str) -> Option<Record> {
    let (head, message) = text.lines().next()?.split_once(';')?;
    let mut numbers = head.split(',').map(|field| field.parse::<u64>().ok());
    let level = match numbers.next()?? % 8 {
        0..=3 => "error",
        4 => "warn",
        _ => "info",
    };
    // The kernel logs its command line, which may have a proxy's password.
    let hide = |word: &str| match word
        .split_once("://")
        .and_then(|(start, rest)| Some((start, rest.rsplit_once('@')?.1)))
    {
        Some((start, end)) => format!("{start}://***@{end}"),
        None => word.into(),
    };
    let message = message.split(' ').map(hide).collect::<Vec<_>>().join(" ");
    Some(Record { uptime: numbers.nth(1)?? as f64 / 1e6, level, message })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_loses_its_details_and_a_password() {
        let record =
            parse("28,7,1500000,-;Command line: a;b P=http://ann:p@ss@proxy:1\n DEVICE=c1\n");
        let message = "Command line: a;b P=http://***@proxy:1".into();
        assert_eq!(record, Some(Record { uptime: 1.5, level: "warn", message }));
    }

    #[test]
    fn fuzz_records() {
        hearth_fuzz::fuzz(&["28,7,1500000,-;a P=http://ann:pass@proxy:1\n DEVICE=c1\n"], |bytes| {
            let Some(record) = parse(&String::from_utf8_lossy(bytes)) else { return false };
            let urls = record.message.split(' ').filter_map(|word| word.split_once("://"));
            let mut logins = urls.filter_map(|(_, rest)| rest.rsplit_once('@'));
            assert!(logins.all(|(login, _)| login == "***") && !record.message.contains('\n'));
            true
        });
    }
}
