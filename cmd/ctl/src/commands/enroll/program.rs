//! The `hearthd` that is to be uploaded, and what it needs of a machine.

use std::path::Path;

use elf::ElfBytes;
use elf::abi::{DT_NEEDED, EM_AARCH64, EM_RISCV, EM_X86_64};
use elf::endian::AnyEndian;
use hearth_terminal::Failure;

pub struct Program {
    pub bytes: Vec<u8>,
    pub digest: String,
    /// As `uname -m` has it, for the architectures that Hearth runs on.
    pub architecture: Option<&'static str>,
    pub libraries: Vec<String>,
}

impl Program {
    pub fn load(path: &Path) -> Result<Self, Failure> {
        let unfit = |why: &dyn std::fmt::Display| {
            Failure::invalid(format_args!("cannot upload {}: {why}", path.display()))
        };
        if !path.is_file() {
            return Err(unfit(&"there is no such file"));
        }
        let bytes = std::fs::read(path).map_err(|error| unfit(&error))?;
        let (machine, libraries) =
            inspect(&bytes).map_err(|_| unfit(&"it is not a Linux program"))?;
        let architecture = match machine {
            EM_X86_64 => Some("x86_64"),
            EM_AARCH64 => Some("aarch64"),
            EM_RISCV => Some("riscv64"),
            _ => None,
        };
        Ok(Self { digest: hearth_pki::sha256_hex(&bytes), bytes, architecture, libraries })
    }
}

fn inspect(bytes: &[u8]) -> Result<(u16, Vec<String>), elf::ParseError> {
    let file = ElfBytes::<AnyEndian>::minimal_parse(bytes)?;
    let (common, mut libraries) = (file.find_common_data()?, Vec::new());
    if let (Some(entries), Some(strings)) = (common.dynamic, common.dynsyms_strs) {
        for entry in entries.iter().filter(|entry| entry.d_tag == DT_NEEDED) {
            libraries.push(strings.get(entry.d_val().try_into()?)?.into());
        }
    }
    Ok((file.ehdr.e_machine, libraries))
}
