//! The log on disk: for each class of line, a series of encrypted segments of which the oldest are removed.
//!
//! A segment is only appended to, and only by the run of the daemon that has begun it. So a power cut can harm
//! no more than its last frame. Everything here blocks, and no file stays open, so the volume can close at any time.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use hearth_files::Error;
use hearth_pki::SecretKey;
use hearth_proto::v1::{LogLine, LogPage};
use prost::Message;

const HEADER: &[u8] = b"hearth log 1\n";
const SEGMENT_BYTES: u64 = 1 << 20;
const FRAME_BYTES: usize = 64 << 10;
/// For each class. Every run begins new ones, however little it writes.
const MAX_SEGMENTS: usize = 128;

/// Each has its own room, so that a flood in one pushes out nothing of the others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LogClass {
    Node,
    Kernel,
    /// What services and other programs print.
    Output,
}

/// Orders all lines, whatever the clock has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogPlace {
    pub run: u64,
    pub sequence: u64,
}

#[derive(Clone)]
pub(crate) struct LogFiles {
    pub(super) dir: PathBuf,
    pub(super) vault: PathBuf,
    pub(super) key: SecretKey,
}

/// A segment that may be appended to.
pub(crate) struct OpenSegment {
    name: String,
    bytes: u64,
}

impl LogClass {
    pub const ALL: [Self; 3] = [Self::Node, Self::Kernel, Self::Output];

    fn name(self) -> &'static str {
        ["node", "kernel", "output"][self as usize]
    }

    fn room(self) -> u64 {
        [8, 4, 32][self as usize] << 20
    }

    fn segment(self, first: LogPlace) -> String {
        format!("{}-{:010}-{:016}", self.name(), first.run, first.sequence)
    }
}

impl LogFiles {
    /// The runs that have any lines, the oldest first.
    pub fn runs(&self) -> Result<Vec<u64>, Error> {
        let mut runs = Vec::new();
        for class in LogClass::ALL {
            runs.extend(self.segments(class)?.iter().map(|first| first.run));
        }
        runs.sort();
        runs.dedup();
        Ok(runs)
    }

    /// The lines are on the disk when this returns. After an error, `open` is empty, so nothing follows a torn frame.
    pub fn append(
        &self,
        class: LogClass,
        run: u64,
        open: &mut Option<OpenSegment>,
        lines: Vec<LogLine>,
    ) -> Result<(), Error> {
        let mut lines = lines.into_iter().peekable();
        while let Some(sequence) = lines.peek().map(|line| line.sequence) {
            let mut segment = match open.take().filter(|segment| segment.bytes < SEGMENT_BYTES) {
                Some(segment) => segment,
                None => self.begin(class, LogPlace { run, sequence })?,
            };
            let mut frames = Vec::new();
            while lines.peek().is_some() && segment.bytes + (frames.len() as u64) < SEGMENT_BYTES {
                frames.extend(self.frame(&segment.name, &mut lines));
            }
            let path = self.dir.join(&segment.name);
            let write = |mut file: File| file.write_all(&frames).and_then(|()| file.sync_data());
            File::options()
                .append(true)
                .open(&path)
                .and_then(write)
                .map_err(Error::at("write", &path))?;
            segment.bytes += frames.len() as u64;
            *open = Some(segment);
        }
        Ok(())
    }

    /// The lines of every class from a place on, in order. What cannot be read is left out.
    pub fn read(
        &self,
        start: LogPlace,
    ) -> Result<impl Iterator<Item = (LogPlace, LogLine)>, Error> {
        let mut classes = Vec::new();
        for class in LogClass::ALL {
            let mut segments = self.segments(class)?;
            segments.drain(..segments.partition_point(|first| *first <= start).saturating_sub(1));
            let lines =
                segments.into_iter().flat_map(move |first| self.read_segment(class, first, start));
            classes.push(lines.peekable());
        }
        Ok(std::iter::from_fn(move || {
            let heads = classes.iter_mut().filter_map(|lines| Some((lines.peek()?.0, lines)));
            heads.min_by_key(|(place, _)| *place)?.1.next()
        }))
    }

    /// Makes room first, since that may be what a full disk needs.
    fn begin(&self, class: LogClass, first: LogPlace) -> Result<OpenSegment, Error> {
        // If the data disk has been unmounted, nothing must be written to the disk below it.
        self.vault.metadata().map_err(Error::at("find", &self.vault))?;
        hearth_files::create_dir(&self.dir)?;
        let mut bytes = SEGMENT_BYTES + FRAME_BYTES as u64;
        for (count, old) in self.segments(class)?.into_iter().rev().enumerate() {
            let path = self.dir.join(class.segment(old));
            bytes += path.metadata().map_or(0, |file| file.len());
            if bytes > class.room() || count + 1 >= MAX_SEGMENTS {
                hearth_files::remove(&path)?;
            }
        }
        let name = class.segment(first);
        let path = self.dir.join(&name);
        let create = || {
            File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&path)?
                .write_all(HEADER)?;
            File::open(&self.dir)?.sync_all()
        };
        create().map_err(Error::at("create", &path))?;
        Ok(OpenSegment { name, bytes: HEADER.len() as u64 })
    }

    /// The ciphertext's length, the last line's sequence, and the ciphertext.
    fn frame(&self, segment: &str, lines: &mut impl Iterator<Item = LogLine>) -> Vec<u8> {
        let (mut page, mut bytes) = (LogPage::default(), 0);
        while bytes < FRAME_BYTES
            && let Some(line) = lines.next()
        {
            bytes += line.encoded_len();
            page.lines.push(line);
        }
        let last = page.lines.last().map_or(0, |line| line.sequence).to_be_bytes();
        let sealed = self.key.encrypt(&page.encode_to_vec(), &[segment.as_bytes(), &last].concat());
        [&(sealed.len() as u32).to_be_bytes()[..], &last, &sealed].concat()
    }

    fn read_segment(
        &self,
        class: LogClass,
        first: LogPlace,
        start: LogPlace,
    ) -> impl Iterator<Item = (LogPlace, LogLine)> {
        let (name, place) = (class.segment(first), move |sequence| LogPlace { sequence, ..first });
        // It may have been removed since it was listed.
        let file = std::fs::read(self.dir.join(&name)).ok().filter(|file| file.starts_with(HEADER));
        let (file, mut offset) = (file.unwrap_or_default(), HEADER.len());
        let frames = std::iter::from_fn(move || {
            let (length, rest) = file.get(offset..)?.split_first_chunk::<4>()?;
            let (last, rest) = rest.split_first_chunk::<8>()?;
            let sealed = rest.get(..u32::from_be_bytes(*length) as usize)?;
            offset += length.len() + last.len() + sealed.len();
            let is_wanted = place(u64::from_be_bytes(*last)) >= start;
            let plain =
                is_wanted.then(|| self.key.decrypt(sealed, &[name.as_bytes(), last].concat()).ok());
            Some(plain.flatten().and_then(|plain| LogPage::decode(plain.as_slice()).ok()))
        });
        let lines = frames.flatten().flat_map(|page| page.lines);
        lines
            .map(move |line| (place(line.sequence), line))
            .filter(move |(place, _)| *place >= start)
    }

    /// Where each begins, in order.
    fn segments(&self, class: LogClass) -> Result<Vec<LogPlace>, Error> {
        let first = |path: &Path| {
            let name = path.file_name()?.to_str()?;
            let (run, sequence) =
                name.strip_prefix(class.name())?.strip_prefix('-')?.split_once('-')?;
            Some(LogPlace { run: run.parse().ok()?, sequence: sequence.parse().ok()? })
        };
        let mut all: Vec<_> =
            hearth_files::list(&self.dir)?.iter().filter_map(|path| first(path)).collect();
        all.sort();
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &[u8] = include_bytes!("../../golden/log-1");
    const FIRST: &str = "node-0000000001-0000000000000000";

    fn files() -> (tempfile::TempDir, LogFiles) {
        let dir = tempfile::tempdir().unwrap();
        let files =
            LogFiles { dir: dir.path().into(), vault: dir.path().into(), key: [7; 32].into() };
        (dir, files)
    }

    fn lines(sequences: impl IntoIterator<Item = u64>, message: &str) -> Vec<LogLine> {
        let line = |sequence| LogLine { sequence, message: message.into(), ..Default::default() };
        sequences.into_iter().map(line).collect()
    }

    fn places(files: &LogFiles, run: u64, sequence: u64) -> Vec<(u64, u64)> {
        let read = files.read(LogPlace { run, sequence }).unwrap();
        read.map(|(place, _)| (place.run, place.sequence)).collect()
    }

    #[test]
    fn lines_come_back_in_order_from_any_place() {
        let (_dir, files) = files();
        files.append(LogClass::Output, 1, &mut None, lines([1, 2, 5], "plain")).unwrap();
        files.append(LogClass::Node, 1, &mut None, lines([0, 3], "plain")).unwrap();
        files.append(LogClass::Kernel, 2, &mut None, lines([0], "plain")).unwrap();
        assert_eq!(places(&files, 1, 2), [(1, 2), (1, 3), (1, 5), (2, 0)]);
        assert_eq!(files.runs().unwrap(), [1, 2]);
        assert!(
            !String::from_utf8_lossy(&std::fs::read(files.dir.join(FIRST)).unwrap())
                .contains("plain")
        );
    }

    #[test]
    fn a_flood_stays_within_its_room_and_leaves_the_other_classes() {
        let ((_dir, files), mut open) = (files(), None);
        files.append(LogClass::Node, 1, &mut None, lines([0], "own")).unwrap();
        files.append(LogClass::Kernel, 1, &mut open, lines(1..=2000, &"x".repeat(4000))).unwrap();
        let sizes = hearth_files::list(&files.dir)
            .unwrap()
            .into_iter()
            .map(|path| path.metadata().unwrap().len());
        assert!((2 << 20..=LogClass::Kernel.room()).contains(&sizes.sum()));
        let kept = places(&files, 0, 0);
        assert_eq!([kept[0], kept[kept.len() - 1]], [(1, 0), (1, 2000)]);
    }

    #[test]
    fn version_one_opens_and_damage_costs_no_earlier_frame() {
        let (_dir, files) = files();
        let read = |bytes: &[u8]| {
            std::fs::write(files.dir.join(FIRST), bytes).unwrap();
            Vec::from_iter(files.read(LogPlace::default()).unwrap().map(|(_, line)| line.message))
        };
        assert_eq!(read(GOLDEN), ["first", "second"]);
        let second = GOLDEN.len() - 12 - 28 - 12;
        for at in 0..GOLDEN.len() {
            let mut flipped = GOLDEN.to_vec();
            flipped[at] ^= 0x80;
            for found in [read(&flipped), read(&GOLDEN[..at])] {
                assert!(if at < second { found.len() < 2 } else { found == ["first"] }, "{at}");
            }
        }
    }

    #[test]
    fn fuzz_segments() {
        let (_dir, files) = files();
        let path = files.dir.join(FIRST);
        hearth_fuzz::fuzz(&[GOLDEN], |bytes| {
            std::fs::write(&path, bytes).unwrap();
            let found = Vec::from_iter(files.read(LogPlace::default()).unwrap());
            // Writing over a file is much slower than making one.
            std::fs::remove_file(&path).unwrap();
            assert!(
                found.iter().all(|(_, line)| line.message == "first" || line.message == "second")
            );
            !found.is_empty()
        });
    }
}
