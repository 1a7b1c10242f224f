//! This machine's programs: those that go into the image, and those that help to make it.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use hearth_files::find_program;
use hearth_model::one_line;
use hearth_supervisor::Process;
use object::LittleEndian as LE;
use object::elf::{EM_X86_64, FileHeader64};
use object::read::elf::FileHeader;

use crate::input::read;
use crate::root::Root;

const DEADLINE: Duration = Duration::from_mins(5);
const TOOLS: [(&str, &str); 3] =
    [("cryptsetup", "cryptsetup-bin"), ("mke2fs", "e2fsprogs"), ("modprobe", "kmod")];
/// libtss2 loads this only when it opens the TPM, so `ldd` does not list it.
const TPM_DRIVER: &str = "libtss2-tcti-device.so.0";
/// The small parts of the C library. A program that is shipped later may need one, and cannot bring its own.
const C_LIBRARY: [&str; 4] = ["libdl.so.2", "libpthread.so.0", "libresolv.so.2", "librt.so.1"];

pub(crate) async fn add(root: &mut Root, hearthd: &Path, etcd: &Path) -> anyhow::Result<()> {
    let libraries = add_one(root, "usr/bin/hearthd", hearthd).await?;
    let loader = libraries.iter().find(|path| path.contains("/libtss2-tctildr."));
    let loader = loader.with_context(|| format!("{} is not hearthd", hearthd.display()))?;
    let driver = Path::new(loader).with_file_name(TPM_DRIVER);
    add_one(root, &driver.to_string_lossy(), &driver).await?;
    for part in
        C_LIBRARY.map(|name| driver.with_file_name(name)).iter().filter(|part| part.exists())
    {
        add_one(root, &part.to_string_lossy(), part).await?;
    }
    add_one(root, "usr/bin/etcd", etcd).await?;
    for (name, package) in TOOLS {
        add_one(root, &format!("usr/sbin/{name}"), &require(name, package)?).await?;
    }
    // Only services that have an image need it, and a node with none says so.
    if let Some(crun) = hearth_files::find_program("crun") {
        add_one(root, "usr/sbin/crun", &crun).await?;
    }
    // The kernel calls it there for a cipher or a file system.
    root.link("sbin/modprobe", "../usr/sbin/modprobe");
    Ok(())
}

pub(crate) async fn add_extra(root: &mut Root, programs: &[PathBuf]) -> anyhow::Result<()> {
    let mut names = BTreeSet::from(["hearthd".into(), "etcd".into()]);
    for program in programs {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        ensure!(names.insert(name.clone()), "the image already has a program named {name}");
        add_one(root, &format!("usr/bin/{name}"), program).await?;
    }
    Ok(())
}

/// Adds a program and its libraries, each where it is on this machine. Returns the libraries.
async fn add_one(root: &mut Root, to: &str, from: &Path) -> anyhow::Result<Vec<String>> {
    let contents = read(from)?;
    let header = FileHeader64::<LE>::parse(&*contents);
    ensure!(
        header.is_ok_and(|header| header.is_little_endian() && header.e_machine(LE) == EM_X86_64),
        "{} is not an x86-64 Linux program",
        from.display()
    );
    root.program(to, contents);
    let libraries = libraries_of(from).await?;
    for path in &libraries {
        // The image has no cache for the loader, which then looks only in the system's directories.
        ensure!(
            ["/lib", "/usr/lib"].iter().any(|dir| path.starts_with(dir)),
            "{} uses {path}, and an image takes libraries only from /lib and /usr/lib",
            from.display()
        );
        root.program(path, read(path.as_ref())?);
    }
    Ok(libraries)
}

/// The paths of the shared libraries that a program loads on this machine, its loader among them.
pub async fn libraries_of(program: &Path) -> anyhow::Result<Vec<String>> {
    let listing = match run("ldd", "libc-bin", [std::path::absolute(program)?]).await {
        Err(error) if error.to_string().contains("not a dynamic executable") => String::new(),
        listing => listing?,
    };
    libraries_in(&listing, program)
}

fn libraries_in(listing: &str, program: &Path) -> anyhow::Result<Vec<String>> {
    let mut libraries = Vec::new();
    for line in listing.lines().map(str::trim) {
        if let Some(name) = line.strip_suffix(" => not found") {
            bail!("{} needs {name}, which this machine lacks", program.display());
        }
        let path = line.split(" => ").last().and_then(|rest| Some(rest.rsplit_once(" (")?.0));
        libraries.extend(path.filter(|path| path.starts_with('/')).map(String::from));
    }
    Ok(libraries)
}

/// Signs for Secure Boot. sbsign would put the time of day into the signature.
pub(crate) async fn sign(image: &[u8], key: &Path, certificate: &Path) -> anyhow::Result<Vec<u8>> {
    let dir = tempfile::tempdir()?;
    let (plain, signed) = (dir.path().join("plain.efi"), dir.path().join("signed.efi"));
    std::fs::write(&plain, image)?;
    let files = [("-key", key), ("-certs", certificate), ("-in", &plain), ("-out", &signed)];
    let files = files.into_iter().flat_map(|(flag, path)| [flag.as_ref(), path.as_os_str()]);
    let flags = ["sign", "-h", "sha256", "-time", "1", "-pass", ""].map(OsStr::new);
    run("osslsigncode", "osslsigncode", flags.into_iter().chain(files)).await.context(
        "cannot sign; --sign-key must be an RSA key in PEM with no passphrase, and --sign-cert must be its certificate",
    )?;
    read(&signed)
}

/// Returns its standard output.
pub(crate) async fn run(
    name: &str,
    package: &str,
    arguments: impl IntoIterator<Item: AsRef<OsStr>>,
) -> anyhow::Result<String> {
    let mut command = Command::new(require(name, package)?);
    // A variable such as LD_LIBRARY_PATH would be an input that no one sees.
    command.env_clear().env("PATH", "/usr/bin:/bin").args(arguments);
    let output = Process::new(command).output(&[], DEADLINE).await;
    let output = output.with_context(|| format!("cannot run {name}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let words = format!("{} {}", text(&output.stdout), text(&output.stderr)).replace('\n', " ");
    ensure!(output.status.success(), "{name} failed: {}", one_line(words.trim()));
    Ok(text(&output.stdout))
}

fn require(name: &str, package: &str) -> anyhow::Result<PathBuf> {
    find_program(name)
        .with_context(|| format!("there is no {name} on PATH; install it (in Debian, {package})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_what_ldd_prints() {
        let sample = "\tlinux-vdso.so.1 (0x7f)\n\tlibc.so.6 => /lib/libc.so.6 (0x7e)\n\t/lib64/ld.so.2 (0x7d)\n";
        hearth_fuzz::fuzz(&[sample], |bytes| {
            let listing = String::from_utf8_lossy(bytes);
            let Ok(paths) = libraries_in(&listing, "program".as_ref()) else { return false };
            assert!(paths.iter().all(|path| path.starts_with('/') && listing.contains(path)));
            !paths.is_empty()
        });
    }
}
