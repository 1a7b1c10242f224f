//! What is on a data device, as far as that can be told without a key, and the raw writes that change it.
//!
//! Hearth's volume is LUKS2 whose label says whether it is finished, and whose subsystem is the node's
//! id. cryptsetup fills megabytes with noise before it writes a header, so a claim in the device's last
//! sector covers the time in which there is none.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use hearth_model::NodeId;

pub(super) const FINISHED: &str = "hearth-volume-1";
pub(super) const UNFINISHED: &str = "hearth-unfinished-1";
const CLAIM: &str = "hearth-claim-1 ";

const SECTOR: usize = 512;
/// Partition tables, file systems, RAID, LVM and ZFS all keep something this near to an end.
const MARGIN: u64 = 1 << 20;
/// LUKS2's headers and key slots.
const KEY_AREA: u64 = 16 << 20;
/// Where each of LUKS2's two headers is, and how it begins.
const HEADERS: [(usize, &[u8]); 2] = [(0, b"LUKS\xba\xbe\0\x02"), (0x4000, b"SKUL\xba\xbe\0\x02")];
const LABEL_AT: usize = 24;
const SUBSYSTEM_AT: usize = 208;
const FIELD_BYTES: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Contents {
    Blank,
    /// Its making or its wiping was interrupted. It holds no data.
    Unfinished(NodeId),
    Volume(NodeId),
    /// A volume of a later release.
    Newer,
    Other,
}

impl Contents {
    pub fn of(device: &File) -> io::Result<Self> {
        let size = size(device)?;
        let length = size.min(MARGIN);
        let (mut head, mut tail) = (vec![0; length as usize], vec![0; length as usize]);
        device.read_exact_at(&mut head, 0)?;
        device.read_exact_at(&mut tail, size - length)?;

        let headers = HEADERS.iter().filter_map(|(at, magic)| {
            let header = head.get(*at..at + SECTOR).filter(|header| header.starts_with(magic))?;
            let field = |at: usize| text(&header[at..at + FIELD_BYTES]);
            Some(match (field(LABEL_AT), field(SUBSYSTEM_AT).parse()) {
                (FINISHED, Ok(node)) => Self::Volume(node),
                (UNFINISHED, Ok(node)) => Self::Unfinished(node),
                (label, Ok(_)) if label.starts_with("hearth-") => Self::Newer,
                _ => Self::Other,
            })
        });
        // The two are written one after the other, and the one that says there is data is believed.
        let header = headers.min_by_key(|contents| matches!(contents, Self::Unfinished(_)));
        // Erased flash reads as ones.
        let is_empty = |bytes: &[u8]| [0, 0xff].iter().any(|fill| bytes.iter().all(|b| b == fill));
        Ok(header
            .or(claimant(&tail).map(Self::Unfinished))
            .unwrap_or(if is_empty(&head) && is_empty(&tail) { Self::Blank } else { Self::Other }))
    }

    pub fn node(self) -> Option<NodeId> {
        match self {
            Self::Unfinished(node) | Self::Volume(node) => Some(node),
            _ => None,
        }
    }
}

pub(super) fn size(mut device: &File) -> io::Result<u64> {
    device.seek(SeekFrom::End(0))
}

/// Marks the device as this node's, and destroys any headers and key slots.
pub(super) fn claim(device: &File, node: NodeId) -> io::Result<()> {
    let mut sector = format!("{CLAIM}{node}").into_bytes();
    sector.resize(SECTOR, 0);
    write_at_end(device, &sector)?;
    hearth_faults::point(format_args!("volume: claimed"));
    write(device, &vec![0; size(device)?.min(KEY_AREA) as usize], 0)
}

/// Takes the claim away, unless the volume's own data has taken its place.
pub(super) fn release(device: &File) -> io::Result<()> {
    let mut sector = [0; SECTOR];
    device.read_exact_at(&mut sector, size(device)?.saturating_sub(SECTOR as u64))?;
    claimant(&sector).map_or(Ok(()), |_| write_at_end(device, &[0; SECTOR]))
}

/// Makes a device of this node's blank. If that is interrupted, it can be repeated.
pub(super) fn wipe(device: &File, node: NodeId) -> io::Result<()> {
    claim(device, node)?;
    let start = size(device)?.saturating_sub(MARGIN);
    write(device, &vec![0; MARGIN as usize - SECTOR], start)?;
    release(device)
}

/// Whether either header of a volume is at this place on a disk.
pub(crate) fn begins_at(disk: &File, start: u64) -> io::Result<bool> {
    for (at, magic) in HEADERS {
        let mut header = [0; SECTOR];
        disk.read_exact_at(&mut header, start + at as u64)?;
        if header.starts_with(magic) && header[LABEL_AT..].starts_with(b"hearth-") {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Makes a stretch of a disk that no partition has into a blank device, unless a volume begins there.
pub(crate) fn clear_unused(disk: &File, start: u64, end: u64) -> io::Result<()> {
    if begins_at(disk, start)? {
        return Ok(());
    }
    let zeros = vec![0; MARGIN as usize];
    write(disk, &zeros, start).and(write(disk, &zeros, end - MARGIN))
}

fn claimant(tail: &[u8]) -> Option<NodeId> {
    text(tail.last_chunk::<SECTOR>()?).strip_prefix(CLAIM)?.parse().ok()
}

fn text(field: &[u8]) -> &str {
    str::from_utf8(field.split(|byte| *byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

fn write_at_end(device: &File, bytes: &[u8]) -> io::Result<()> {
    write(device, bytes, size(device)?.saturating_sub(bytes.len() as u64))
}

fn write(device: &File, bytes: &[u8], at: u64) -> io::Result<()> {
    device.write_all_at(bytes, at)?;
    device.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 32 << 20;

    fn device() -> File {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE).unwrap();
        file
    }

    fn node() -> NodeId {
        hearth_pki::PrivateKey::generate().public().node_id()
    }

    fn put_header(device: &File, which: usize, label: &str, node: NodeId) {
        let (at, magic) = HEADERS[which];
        let mut header = [0; SECTOR];
        for (at, field) in
            [(0, magic), (LABEL_AT, label.as_bytes()), (SUBSYSTEM_AT, node.to_string().as_bytes())]
        {
            header[at..at + field.len()].copy_from_slice(field);
        }
        device.write_all_at(&header, at as u64).unwrap();
    }

    #[test]
    fn one_byte_near_either_end_is_someone_elses() {
        assert_eq!(Contents::of(&device()).unwrap(), Contents::Blank);
        for at in [0, 0x438, MARGIN - 1, SIZE - MARGIN, SIZE - 1] {
            let device = device();
            device.write_all_at(&[1], at).unwrap();
            assert_eq!(Contents::of(&device).unwrap(), Contents::Other, "{at}");
        }
    }

    #[test]
    fn either_header_shows_that_there_is_data() {
        let node = node();
        for finished in 0..2 {
            let device = device();
            claim(&device, node).unwrap();
            assert_eq!(Contents::of(&device).unwrap(), Contents::Unfinished(node));
            put_header(&device, 1 - finished, UNFINISHED, node);
            put_header(&device, finished, FINISHED, node);
            assert_eq!(Contents::of(&device).unwrap(), Contents::Volume(node));
            put_header(&device, finished, "hearth-volume-2", node);
            assert_eq!(Contents::of(&device).unwrap(), Contents::Newer);
            put_header(&device, finished, "photos", node);
            assert_eq!(Contents::of(&device).unwrap(), Contents::Other);
        }
    }

    #[test]
    fn a_wiped_device_is_blank_and_unused_space_keeps_a_volume() {
        let (device, node) = (device(), node());
        device.write_all_at(&vec![7; SIZE as usize], 0).unwrap();
        put_header(&device, 1, FINISHED, node);
        clear_unused(&device, 0, SIZE).unwrap();
        assert_eq!(Contents::of(&device).unwrap(), Contents::Volume(node));
        wipe(&device, node).unwrap();
        assert_eq!(Contents::of(&device).unwrap(), Contents::Blank);

        device.write_all_at(&vec![7; SIZE as usize], 0).unwrap();
        clear_unused(&device, 0, SIZE).unwrap();
        assert_eq!(Contents::of(&device).unwrap(), Contents::Blank);
    }

    #[test]
    fn fuzz_headers_and_claims() {
        let (device, node) = (device(), node());
        put_header(&device, 0, FINISHED, node);
        let (mut header, mut claim) = (vec![0; SECTOR], format!("{CLAIM}{node}").into_bytes());
        device.read_exact_at(&mut header, 0).unwrap();
        claim.resize(SECTOR, 0);
        hearth_fuzz::fuzz(&[header, claim], |bytes| {
            device.set_len(bytes.len() as u64).unwrap();
            device.write_all_at(bytes, 0).unwrap();
            let contents = Contents::of(&device).unwrap();
            let is_all = |fill: u8| bytes.iter().all(|byte| *byte == fill);
            assert_eq!(contents == Contents::Blank, is_all(0) || is_all(0xff));
            contents.node().is_some()
        });
    }
}
