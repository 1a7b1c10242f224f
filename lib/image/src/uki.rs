//! A unified kernel image: systemd's boot stub, a PE file, with the system's parts added as sections.
//!
//! `object` reads the headers. The sections are appended here, because its writer lays a whole file out anew, and
//! the stub's own bytes must stay where they are. No crate reads the version from a kernel's own header.

use anyhow::{Context as _, ensure};
use hearth_model::artifact::{Digest, SystemHashes};
use object::pe::{
    IMAGE_DIRECTORY_ENTRY_SECURITY, IMAGE_FILE_MACHINE_AMD64, IMAGE_SCN_CNT_INITIALIZED_DATA,
    IMAGE_SCN_MEM_READ, ImageDataDirectory, ImageDosHeader, ImageNtHeaders64, ImageSectionHeader,
};
use object::pod::bytes_of;
use object::read::pe::ImageNtHeaders;
use object::{LittleEndian as LE, U32};

use crate::root::TAKES_UPDATES;

const DIRECTORY_BYTES: usize = size_of::<ImageDataDirectory>();
const SECTION_HEADER_BYTES: usize = size_of::<ImageSectionHeader>();
/// Where the entry for signatures is, from the start of the PE headers.
const SIGNATURES: usize =
    size_of::<ImageNtHeaders64>() + IMAGE_DIRECTORY_ENTRY_SECURITY * DIRECTORY_BYTES;
const CHECKSUM: usize = 88;
/// From this release on, the stub measures its own `.sbat` section too.
const MEASURES_SBAT: u32 = 254;
const FIRST_TO_MEASURE: u32 = 252;
const TOO_LARGE: &str = "the system is too large for a PE file";

/// A unified kernel image.
#[non_exhaustive]
pub struct System {
    pub bytes: Vec<u8>,
    /// PCR 11 of the SHA-256 bank once it has booted, in hex.
    pub pcr11: String,
    pub kernel_version: String,
    /// The firmware files that it has.
    pub firmware: Vec<String>,
}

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
    headers: ImageNtHeaders64,
    sections: Vec<ImageSectionHeader>,
    /// Where in the file the headers are, and the table of sections.
    pe: usize,
    table: usize,
    release: u32,
}

impl Stub {
    pub fn parse(bytes: Vec<u8>) -> anyhow::Result<Self> {
        let mut stub = Self::parse_headers(bytes).context("it is no x86-64 UEFI program")?;
        stub.read_release()?;
        ensure!(stub.section(".linux").is_none(), "it already contains a kernel");
        Ok(stub)
    }

    fn read_release(&mut self) -> anyhow::Result<()> {
        let magic = String::from_utf8_lossy(self.section(".sdmagic").unwrap_or_default());
        let release = magic
            .split_once("systemd-stub ")
            .and_then(|(_, rest)| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        self.release =
            (release.filter(|release| *release >= FIRST_TO_MEASURE)).with_context(|| {
                format!("it is not systemd's stub, release {FIRST_TO_MEASURE} or later")
            })?;
        Ok(())
    }

    fn parse_headers(bytes: Vec<u8>) -> Option<Self> {
        let pe = ImageDosHeader::parse(&*bytes).ok()?.nt_headers_offset();
        let mut table = u64::from(pe);
        let headers = *ImageNtHeaders64::parse(&*bytes, &mut table).ok()?.0;
        let sections: Vec<_> = headers.sections(&*bytes, table).ok()?.iter().copied().collect();
        let (pe, table) = (pe as usize, table as usize);
        let is_whole = headers.file_header.machine.get(LE) == IMAGE_FILE_MACHINE_AMD64
            && table >= pe + SIGNATURES + DIRECTORY_BYTES
            && sections.iter().all(|section| end_in_file(section) <= bytes.len());
        is_whole.then_some(Self { bytes, headers, sections, pe, table, release: 0 })
    }

    pub fn with(&self, parts: &Parts) -> anyhow::Result<Vec<u8>> {
        let mut headers = self.headers;
        let (file, optional) = (&mut headers.file_header, &mut headers.optional_header);
        let (in_memory, in_file) = (get(optional.section_alignment), get(optional.file_alignment));
        let is_sane = |alignment: usize| alignment.is_power_of_two() && alignment <= 1 << 16;
        let mut next_header = self.table + self.sections.len() * SECTION_HEADER_BYTES;
        let file_end = self.sections.iter().map(end_in_file).max().unwrap_or_default();
        let ends = self.sections.iter().map(|one| get(one.virtual_address) + get(one.virtual_size));
        let mut address = ends.max().unwrap_or_default();
        ensure!(
            is_sane(in_memory)
                && is_sane(in_file)
                && next_header + 4 * SECTION_HEADER_BYTES
                    <= get(optional.size_of_headers).min(file_end),
            "the boot stub has no room for more sections"
        );
        // What follows the sections, symbols or a signature, would be a gap that signers hash differently.
        let mut image = self.bytes[..file_end].to_vec();
        let mut data_bytes = get(optional.size_of_initialized_data);
        // The kernel comes last, since it may unpack itself in place.
        for (name, contents) in parts.sections().into_iter().rev() {
            address = address.next_multiple_of(in_memory);
            image.resize(image.len().next_multiple_of(in_file), 0);
            let (offset, file_size) = (image.len(), contents.len().next_multiple_of(in_file));
            image.extend(contents);
            image.resize(offset + file_size, 0);
            let mut section = ImageSectionHeader {
                virtual_size: field(contents.len())?,
                virtual_address: field(address)?,
                size_of_raw_data: field(file_size)?,
                pointer_to_raw_data: field(offset)?,
                characteristics: (IMAGE_SCN_CNT_INITIALIZED_DATA | IMAGE_SCN_MEM_READ).into(),
                ..Default::default()
            };
            section.name[..name.len()].copy_from_slice(name.as_bytes());
            put(&mut image, next_header, bytes_of(&section));
            next_header += SECTION_HEADER_BYTES;
            (address, data_bytes) = (address + contents.len(), data_bytes + file_size);
        }
        file.number_of_sections.set(LE, (self.sections.len() + 4).try_into().context(TOO_LARGE)?);
        (file.pointer_to_symbol_table, file.number_of_symbols) = Default::default();
        optional.size_of_initialized_data = field(data_bytes)?;
        optional.size_of_image = field(address.next_multiple_of(in_memory))?;
        optional.check_sum.set(LE, 0);
        put(&mut image, self.pe, bytes_of(&headers));
        put(&mut image, self.pe + SIGNATURES, &[0; DIRECTORY_BYTES]);
        Ok(image)
    }

    /// For each section the stub extends by the hash of its name, and then by that of its contents.
    pub fn pcr11(&self, parts: &Parts) -> Digest {
        let own = self.section(".sbat").filter(|_| self.release >= MEASURES_SBAT);
        let mut pcr = [0; 32];
        for (name, contents) in parts.sections().into_iter().chain(own.map(|own| (".sbat", own))) {
            for event in [sha256(&[name.as_bytes(), b"\0"]), sha256(&[contents])] {
                pcr = sha256(&[&pcr, &event]);
            }
        }
        Digest(pcr)
    }

    /// The hash that firmware measures and a signature covers: all but the checksum and the signatures.
    fn authenticode(&self) -> Option<Digest> {
        let (bytes, entry) = (self.bytes.as_slice(), self.pe + SIGNATURES);
        let (signatures, _) =
            object::pod::from_bytes::<ImageDataDirectory>(bytes.get(entry..)?).ok()?;
        let mut hashed = get(self.headers.optional_header.size_of_headers);
        let mut parts = vec![
            bytes.get(..self.pe + CHECKSUM)?,
            bytes.get(self.pe + CHECKSUM + 4..entry)?,
            bytes.get(entry + DIRECTORY_BYTES..hashed)?,
        ];
        let mut sections = self.sections.clone();
        sections.sort_by_key(|section| get(section.pointer_to_raw_data));
        for section in sections {
            parts.push(bytes.get(get(section.pointer_to_raw_data)..end_in_file(&section))?);
            hashed += get(section.size_of_raw_data);
        }
        parts.extend(bytes.get(hashed..bytes.len().checked_sub(get(signatures.size))?));
        Some(Digest(sha256(&parts)))
    }

    fn section(&self, name: &str) -> Option<&[u8]> {
        let section = self.sections.iter().find(|section| section.raw_name() == name.as_bytes())?;
        self.bytes.get(get(section.pointer_to_raw_data)..)?.get(..get(section.virtual_size))
    }
}

/// What a boot of this system measures. `None` if the bytes are no system of Hearth's, and an error if they are
/// one that no node should try.
pub fn measure(system: &[u8]) -> anyhow::Result<Option<SystemHashes>> {
    // The stub's name is near the start, so it is there even in a file that is cut short.
    let start = &system[..system.len().min(1 << 20)];
    let has = |text: &str| start.windows(text.len()).any(|window| window == text.as_bytes());
    let stub = Stub::parse_headers(system.into());
    let os_release = stub.as_ref().and_then(|stub| stub.section(".osrel")).unwrap_or_default();
    if !os_release.starts_with(b"ID=hearth\n") {
        ensure!(stub.is_some() || !has("systemd-stub "), "the system is truncated or damaged");
        return Ok(None);
    }
    ensure!(
        !os_release.ends_with(crate::root::IS_INSTALLER.as_bytes()),
        "this is an installer; an update needs an image that is built with --format disk"
    );
    ensure!(
        os_release.ends_with(TAKES_UPDATES.as_bytes()),
        "this system is from a release that cannot commit an update; build it again with this ctl and hearthd"
    );
    let hashes = stub.and_then(|mut stub| {
        stub.read_release().ok()?;
        let [kernel, os_release, command_line, initrd] =
            [".linux", ".osrel", ".cmdline", ".initrd"].map(|name| stub.section(name));
        let parts = Parts {
            kernel: kernel?,
            os_release: os_release?,
            command_line: command_line?,
            initrd: initrd?,
        };
        Some(SystemHashes {
            image: stub.authenticode()?,
            kernel: Stub::parse_headers(parts.kernel.into())?.authenticode()?,
            pcr11: stub.pcr11(&parts),
        })
    });
    hashes.map(Some).context("the system is truncated or damaged")
}

/// The hash by which firmware measures an x86-64 UEFI program.
pub fn authenticode(program: Vec<u8>) -> Option<[u8; 32]> {
    Some(Stub::parse_headers(program)?.authenticode()?.0)
}

/// The release, such as `6.1.0-18-amd64`, from the header of a bzImage that has an EFI entry point.
pub(crate) fn kernel_version(kernel: &[u8]) -> Option<String> {
    let pointer = kernel.get(0x20e..)?.first_chunk().filter(|_| kernel.starts_with(b"MZ"))?;
    let at = usize::from(u16::from_le_bytes(*pointer)) + 0x200;
    let is_part = |c: &&u8| c.is_ascii_alphanumeric() || b"._-+~".contains(c);
    let version: String =
        kernel.get(at..)?.iter().take(64).take_while(is_part).map(|c| char::from(*c)).collect();
    let is_kernel = kernel.get(0x202..0x206)? == b"HdrS";
    (is_kernel && version.starts_with(|c: char| c.is_ascii_digit())).then_some(version)
}

pub(crate) fn sha256(parts: &[&[u8]]) -> [u8; 32] {
    let mut hash = aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256);
    parts.iter().for_each(|part| hash.update(part));
    std::array::from_fn({
        let hash = hash.finish();
        move |at| hash.as_ref()[at]
    })
}

fn end_in_file(section: &ImageSectionHeader) -> usize {
    get(section.pointer_to_raw_data) + get(section.size_of_raw_data)
}

fn get(field: U32<LE>) -> usize {
    field.get(LE) as usize
}

fn field(value: usize) -> anyhow::Result<U32<LE>> {
    Ok(U32::new(LE, value.try_into().context(TOO_LARGE)?))
}

fn put(image: &mut [u8], at: usize, bytes: &[u8]) {
    image[at..at + bytes.len()].copy_from_slice(bytes);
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
        // The machine and the count of sections, the optional header's size and magic, the two alignments,
        // and the size of all headers.
        let header = [
            (4, 0x8664 | 2 << 16),
            (20, 0xf0),
            (24, 0x20b),
            (56, 0x1000),
            (60, 0x200),
            (84, 0x400),
        ];
        let fields = header.map(|(at, value)| (pe + at, value)).into_iter().chain([(0x3c, pe)]);
        fields
            .chain(sections)
            .for_each(|(at, value)| put(&mut bytes, at, &(value as u32).to_le_bytes()));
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
            drop(measure(bytes));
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
