//! The `hearthd` that `enroll` uploads, and what that program needs on a machine.

use std::fs::File;
use std::io::{self, Read};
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
        let bytes = read(path).map_err(|error| unusable(&error))?;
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

/// A file that is no program may be a whole disk, so only its start is read.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    (&mut file).take(ELF_MAGIC.len() as u64).read_to_end(&mut bytes)?;
    if bytes == ELF_MAGIC {
        file.read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}

fn inspect(bytes: &[u8]) -> Option<(Architecture, Vec<String>)> {
    let file = object::File::parse(bytes).ok().filter(|file| file.format() == BinaryFormat::Elf)?;
    let libraries = file.import_libraries().ok()?;
    let names = libraries.map(|library| String::from_utf8(library.ok()?.name().into()).ok());
    Some((file.architecture(), names.collect::<Option<_>>()?))
}
