//! A unified kernel image: systemd's boot stub, a PE file, with the system's parts added as sections.

use anyhow::{Context as _, ensure};

use crate::sha256;

/// Offsets from the PE signature.
const MACHINE: usize = 4;
const SECTION_COUNT: usize = 6;
const SYMBOL_TABLE: usize = 12;
const OPTIONAL_HEADER_BYTES: usize = 20;
const OPTIONAL_HEADER: usize = 24;
const DATA_BYTES: usize = 32;
const SECTION_ALIGNMENT: usize = 56;
const FILE_ALIGNMENT: usize = 60;
const IMAGE_BYTES: usize = 80;
const HEADER_BYTES: usize = 84;
const CHECKSUM: usize = 88;
const SIGNATURES: usize = 168;

const X86_64: usize = 0x8664;
const SECTION_HEADER_BYTES: usize = 40;
const READABLE_DATA: usize = 0x4000_0040;
/// From this release on, the stub measures its own `.sbat` section too.
const MEASURES_SBAT: u32 = 254;
const FIRST_TO_MEASURE: u32 = 252;

pub(crate) struct Parts<'a> {
    pub kernel: &'a [u8],
    pub os_release: &'a [u8],
    pub command_line: &'a [u8],
    pub initrd: &'a [u8],
}

impl Parts<'_> {
    /// In the order in which the stub measures them.
    fn sections(&self) -> [(&str, &[u8]); 4] {
        [
            (".linux", self.kernel),
            (".osrel", self.os_release),
            (".cmdline", self.command_line),
            (".initrd", self.initrd),
        ]
    }
}

pub(crate) struct Stub {
    bytes: Vec<u8>,
    pe: usize,
    table: usize,
    sections: Vec<Section>,
    release: u32,
}

struct Section {
    name: Vec<u8>,
    size: usize,
    address: usize,
    file_size: usize,
    offset: usize,
}

impl Stub {
    pub fn parse(bytes: Vec<u8>) -> anyhow::Result<Self> {
        let mut stub = Self::parse_headers(bytes).context("it is no x86-64 UEFI program")?;
        let magic = String::from_utf8_lossy(stub.section(".sdmagic").unwrap_or_default());
        let release = magic
            .split_once("systemd-stub ")
            .and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        stub.release =
            (release.filter(|release| *release >= FIRST_TO_MEASURE)).with_context(|| {
                format!("it is not systemd's stub, release {FIRST_TO_MEASURE} or later")
            })?;
        ensure!(stub.section(".linux").is_none(), "it has a kernel in it already");
        Ok(stub)
    }

    fn parse_headers(bytes: Vec<u8>) -> Option<Self> {
        let pe = number::<4>(&bytes, 0x3c).filter(|_| bytes.starts_with(b"MZ"))?;
        let table = pe + OPTIONAL_HEADER + number::<2>(&bytes, pe + OPTIONAL_HEADER_BYTES)?;
        let section = |index| {
            let header =
                bytes.get(table + index * SECTION_HEADER_BYTES..)?.get(..SECTION_HEADER_BYTES)?;
            let [size, address, file_size, offset] =
                [8, 12, 16, 20].map(|at| number::<4>(header, at));
            let name = header[..8].iter().copied().take_while(|byte| *byte != 0).collect();
            let section = Section {
                name,
                size: size?,
                address: address?,
                file_size: file_size?,
                offset: offset?,
            };
            (section.offset + section.file_size <= bytes.len()).then_some(section)
        };
        let count = number::<2>(&bytes, pe + SECTION_COUNT)?;
        let sections = (0..count).map(section).collect::<Option<_>>()?;
        let is_whole = bytes.get(pe..pe + 4)? == b"PE\0\0"
            && number::<2>(&bytes, pe + MACHINE)? == X86_64
            && table >= pe + SIGNATURES + 8
            && bytes.len() >= table;
        is_whole.then_some(Self { bytes, pe, table, sections, release: 0 })
    }

    pub fn with(&self, parts: &Parts) -> anyhow::Result<Vec<u8>> {
        let field = |at| number::<4>(&self.bytes, self.pe + at).unwrap_or_default();
        let (in_memory, in_file) = (field(SECTION_ALIGNMENT), field(FILE_ALIGNMENT));
        let is_sane = |alignment: usize| alignment.is_power_of_two() && alignment <= 1 << 16;
        let mut header = self.table + self.sections.len() * SECTION_HEADER_BYTES;
        let ends =
            |end: fn(&Section) -> usize| self.sections.iter().map(end).max().unwrap_or_default();
        let (file_end, mut address) =
            (ends(|s| s.offset + s.file_size), ends(|s| s.address + s.size));
        ensure!(
            is_sane(in_memory)
                && is_sane(in_file)
                && header + 4 * SECTION_HEADER_BYTES <= field(HEADER_BYTES).min(file_end),
            "the boot stub has no room for more sections"
        );
        // What follows the sections, symbols or a signature, would be a gap that signers hash differently.
        let mut image = self.bytes[..file_end].to_vec();
        let mut data_bytes = field(DATA_BYTES);
        // The kernel comes last, since it may unpack itself in place.
        for (name, contents) in parts.sections().into_iter().rev() {
            address = address.next_multiple_of(in_memory);
            image.resize(image.len().next_multiple_of(in_file), 0);
            let (offset, file_size) = (image.len(), contents.len().next_multiple_of(in_file));
            image.extend(contents);
            image.resize(offset + file_size, 0);
            image[header..header + SECTION_HEADER_BYTES].fill(0);
            image[header..header + name.len()].copy_from_slice(name.as_bytes());
            let values = [contents.len(), address, file_size, offset, READABLE_DATA];
            for (at, value) in [8, 12, 16, 20, 36].into_iter().zip(values) {
                put::<4>(&mut image, header + at, value)?;
            }
            header += SECTION_HEADER_BYTES;
            (address, data_bytes) = (address + contents.len(), data_bytes + file_size);
        }
        put::<2>(&mut image, self.pe + SECTION_COUNT, self.sections.len() + 4)?;
        put::<4>(&mut image, self.pe + DATA_BYTES, data_bytes)?;
        put::<4>(&mut image, self.pe + IMAGE_BYTES, address.next_multiple_of(in_memory))?;
        put::<4>(&mut image, self.pe + CHECKSUM, 0)?;
        put::<8>(&mut image, self.pe + SYMBOL_TABLE, 0)?;
        put::<8>(&mut image, self.pe + SIGNATURES, 0)?;
        Ok(image)
    }

    /// For each section the stub extends by the hash of its name, and then by that of its contents.
    pub fn pcr11(&self, parts: &Parts) -> String {
        let own = self.section(".sbat").filter(|_| self.release >= MEASURES_SBAT);
        let mut pcr = vec![0; 32];
        for (name, contents) in parts.sections().into_iter().chain(own.map(|own| (".sbat", own))) {
            for event in [sha256(&[name.as_bytes(), b"\0"]), sha256(&[contents])] {
                pcr = sha256(&[&pcr, &event]);
            }
        }
        data_encoding::HEXLOWER.encode(&pcr)
    }

    fn section(&self, name: &str) -> Option<&[u8]> {
        let section = self.sections.iter().find(|section| section.name == name.as_bytes())?;
        self.bytes.get(section.offset..section.offset + section.size)
    }
}

/// The release, such as `6.1.0-18-amd64`, from the header of a bzImage that has an EFI entry point.
pub(crate) fn kernel_version(kernel: &[u8]) -> Option<String> {
    let at = number::<2>(kernel, 0x20e).filter(|_| kernel.starts_with(b"MZ"))? + 0x200;
    let is_part = |c: &&u8| c.is_ascii_alphanumeric() || b"._-+~".contains(c);
    let version: String =
        kernel.get(at..)?.iter().take(64).take_while(is_part).map(|c| char::from(*c)).collect();
    let is_kernel = kernel.get(0x202..0x206)? == b"HdrS";
    (is_kernel && version.starts_with(|c: char| c.is_ascii_digit())).then_some(version)
}

fn number<const BYTES: usize>(bytes: &[u8], at: usize) -> Option<usize> {
    let field = bytes.get(at..)?.first_chunk::<BYTES>()?;
    Some(field.iter().rev().fold(0, |value, byte| value << 8 | usize::from(*byte)))
}

fn put<const BYTES: usize>(image: &mut [u8], at: usize, value: usize) -> anyhow::Result<()> {
    let bytes = (value as u64).to_le_bytes();
    ensure!(bytes[BYTES..].iter().all(|byte| *byte == 0), "the system is too large for a PE file");
    image[at..at + BYTES].copy_from_slice(&bytes[..BYTES]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const PARTS: Parts =
        Parts { kernel: b"kernel", os_release: b"ID=x", command_line: b"quiet", initrd: b"initrd" };

    /// The least that passes for a stub: its headers, and the two sections that are read.
    fn stub(release: u32) -> Vec<u8> {
        let (mut bytes, pe) = (vec![0; 0x800], 0x80);
        let magic = format!("#### LoaderInfo: systemd-stub {release}.1 ####");
        let mut text =
            |at: usize, text: &str| bytes[at..at + text.len()].copy_from_slice(text.as_bytes());
        [
            (0, "MZ"),
            (pe, "PE"),
            (0x188, ".sdmagic"),
            (0x1b0, ".sbat"),
            (0x400, &magic),
            (0x600, "sbat"),
        ]
        .into_iter()
        .for_each(|(at, words)| text(at, words));
        let sections =
            [(0x188, [magic.len(), 0x1000, 0x200, 0x400]), (0x1b0, [4, 0x2000, 0x200, 0x600])];
        let sections =
            sections.into_iter().flat_map(|(at, values)| (at + 8..).step_by(4).zip(values));
        let header = [
            (MACHINE, X86_64 | 2 << 16),
            (OPTIONAL_HEADER_BYTES, 0xf0),
            (SECTION_ALIGNMENT, 0x1000),
            (FILE_ALIGNMENT, 0x200),
            (HEADER_BYTES, 0x400),
        ];
        let fields = header.map(|(at, value)| (pe + at, value)).into_iter().chain([(0x3c, pe)]);
        fields.chain(sections).for_each(|(at, value)| put::<4>(&mut bytes, at, value).unwrap());
        bytes
    }

    #[test]
    fn the_parts_can_be_read_back_and_the_release_decides_what_is_measured() {
        let parse = |release| Stub::parse(stub(release));
        let image = Stub::parse_headers(parse(252).unwrap().with(&PARTS).unwrap()).unwrap();
        for (name, contents) in PARTS.sections() {
            assert_eq!(image.section(name), Some(contents));
        }
        assert!(Stub::parse(image.bytes).is_err() && parse(251).is_err());
        let [old, same, new] = [252, 253, 257].map(|release| parse(release).unwrap().pcr11(&PARTS));
        assert!(old == same && old != new);
    }

    #[test]
    fn fuzz_stubs_and_kernels() {
        hearth_fuzz::fuzz(&[stub(252)], |bytes| {
            kernel_version(bytes);
            Stub::parse(bytes.into()).and_then(|stub| stub.with(&PARTS)).is_ok()
        });
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_damaged_stub_is_refused_or_still_holds_the_parts(
            changes in prop::collection::vec((0..0x1e0_usize, any::<u8>()), 1..4),
            length in prop_oneof![0..0x800_usize, Just(0x800)],
        ) {
            let mut bytes = stub(252);
            changes.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            bytes.truncate(length);
            prop_assert_eq!(kernel_version(&bytes), None);
            if let Ok(image) = Stub::parse(bytes).and_then(|stub| stub.with(&PARTS)) {
                let image = Stub::parse_headers(image).unwrap();
                prop_assert_eq!(image.section(".initrd"), Some(PARTS.initrd));
            }
        }
    }
}
