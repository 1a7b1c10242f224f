//! The `hearthd` that `enroll` uploads, and what that program needs on a machine.

use std::path::Path;

use hearth_terminal::Failure;
use object::{Architecture, BinaryFormat, Object};

const ELF_MAGIC: &[u8] = b"\x7fELF";

pub struct Program {
    pub bytes: Vec<u8>,
    pub digest: String,
    /// As `uname -m` has it, for the architectures that Hearth runs on.
    pub architecture: Option<&'static str>,
    pub libraries: Vec<String>,
}

impl Program {
    pub fn load(path: &Path) -> Result<Self, Failure> {
        let unusable = |why: &dyn std::fmt::Display| {
            Failure::invalid(format_args!("cannot upload {}: {why}", path.display()))
        };
        if !path.is_file() {
            return Err(unusable(&"there is no such file"));
        }
        let bytes =
            hearth_files::read_if_it_starts_well(path, ELF_MAGIC.len(), |start| start == ELF_MAGIC)
                .map_err(|error| unusable(&error))?;
        let (machine, libraries) =
            inspect(&bytes).ok_or_else(|| unusable(&"the file is not a Linux program"))?;
        let architecture = match machine {
            Architecture::X86_64 | Architecture::X86_64_X32 => Some("x86_64"),
            Architecture::Aarch64 | Architecture::Aarch64_Ilp32 => Some("aarch64"),
            Architecture::Riscv64 | Architecture::Riscv32 => Some("riscv64"),
            _ => None,
        };
        Ok(Self { digest: hearth_pki::sha256_hex(&bytes), bytes, architecture, libraries })
    }
}

fn inspect(bytes: &[u8]) -> Option<(Architecture, Vec<String>)> {
    let file = object::File::parse(bytes).ok().filter(|file| file.format() == BinaryFormat::Elf)?;
    let libraries = file.import_libraries().ok()?;
    let names = libraries.map(|library| String::from_utf8(library.ok()?.name().into()).ok());
    Some((file.architecture(), names.collect::<Option<_>>()?))
}
