//! `ctl image`: disk images whose operating system is Hearth. It needs no cluster, and no root.

use std::fs::{File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use hearth_image::{Recipe, System};
use hearth_model::Invalid;
use hearth_model::image::{IMAGE_BYTES, MIB, MIN_DISK_BYTES, SECTOR};
use hearth_nodefile::NodeFile;
use hearth_terminal::{Failure, note, shell_word, warn};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use zeroize::Zeroizing;

use super::programs::{find_etcd, find_hearthd};
use crate::client::Globals;
use crate::output::{self, OutFile};

const MAX_DISK_BYTES: u64 = 1 << 44;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a disk image that boots into a node
    Build(Box<Build>),
    /// Put a node file into an image; what is measured and signed stays as it is
    Configure {
        disk: PathBuf,

        /// The node file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Build {
    /// An x86-64 kernel, such as /boot/vmlinuz-VERSION
    #[arg(long, env = "HEARTH_KERNEL", value_name = "PATH")]
    kernel: PathBuf,

    /// That kernel's modules, such as /lib/modules/VERSION
    #[arg(long, env = "HEARTH_MODULES", value_name = "DIR")]
    modules: PathBuf,

    #[arg(long, value_name = "DISK")]
    out: PathBuf,

    /// What to write: a disk, or an installer for a CD drive or a stick (iso), or for PXE and HTTP boot (efi)
    #[arg(long, default_value = "disk")]
    format: Format,

    /// The bytes in a sector of the disk; an installer finds that out itself
    #[arg(long, value_name = "512|4096", value_parser = parse_sector_size)]
    sector_size: Option<u64>,

    /// Take from this directory, such as /lib/firmware, the firmware files that the modules ask for
    #[arg(long, value_name = "DIR")]
    firmware: Option<PathBuf>,

    /// Replace DISK if it exists
    #[arg(long)]
    force: bool,

    /// The node file to put on the EFI partition
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// Sign for Secure Boot with this RSA key, in PEM
    #[arg(long, value_name = "K", requires = "sign_cert")]
    sign_key: Option<PathBuf>,

    /// That key's certificate, in PEM
    #[arg(long, value_name = "C", requires = "sign_key")]
    sign_cert: Option<PathBuf>,

    /// A module to include, in addition to the modules for common disks and network cards; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    module: Vec<String>,

    /// A program for services, to put into /usr/bin with its libraries; may be repeated
    #[arg(long, value_name = "PATH")]
    program: Vec<PathBuf>,

    /// Words to add to the kernel's command line, such as HEARTH_LOG_LEVEL=debug
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    cmdline: String,

    /// Make the file as large as a disk, such as 8G, to boot a virtual machine from it
    #[arg(long, value_parser = parse_size)]
    size: Option<u64>,

    /// [default: the one beside ctl, or else on PATH]
    #[arg(long, value_name = "PATH")]
    hearthd: Option<PathBuf>,

    /// [default: HEARTH_ETCD, or else the one on PATH]
    #[arg(long, value_name = "PATH")]
    etcd: Option<PathBuf>,

    /// systemd's boot stub
    #[arg(long, value_name = "PATH", default_value = hearth_image::DEFAULT_STUB)]
    stub: PathBuf,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Disk,
    Iso,
    Efi,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Build(build) => build.execute(globals).await,
            Self::Configure { disk, config } => configure(&disk, &config, globals),
        }
    }
}

impl Build {
    async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let node_file = self.config.as_deref().map(read_node_file).transpose()?;
        let contents = node_file.as_ref().map(|contents| contents.as_slice());
        let to_install = contents.filter(|file| {
            self.format != Format::Disk
                && NodeFile::parse(file).is_ok_and(|file| file.install.is_some())
        });
        if self.format != Format::Disk && to_install.is_none() {
            return Err(Failure::invalid(
                "an installer needs --config, with a node file that has an [install] table; an empty table takes the machine's only disk",
            ));
        }
        if self.format != Format::Disk && self.size.or(self.sector_size).is_some() {
            return Err(Failure::invalid("--size and --sector-size are only for --format disk"));
        }
        let out = OutFile::check(&self.out, self.force)?;
        let hearthd = self.hearthd.map_or_else(find_hearthd, Ok)?;
        let etcd = self.etcd.map_or_else(find_etcd, Ok)?;
        let mut recipe = Recipe::new(self.kernel, self.modules, hearthd, etcd);
        (recipe.extra_modules, recipe.command_line) = (self.module, self.cmdline);
        (recipe.extra_programs, recipe.firmware) = (self.program, self.firmware);
        (recipe.stub, recipe.signer) = (self.stub, self.sign_key.zip(self.sign_cert));
        let (system, size) = match to_install {
            Some(node_file) => write_installer(&recipe, node_file, self.format, &out).await?,
            None => {
                let (system, size) = (build(&recipe).await?, self.size.unwrap_or(IMAGE_BYTES));
                let sector = self.sector_size.unwrap_or(SECTOR);
                out.write_with(|disk| {
                    disk.set_len(size)
                        .and_then(|()| hearth_image::install(disk, sector, &system.bytes, contents))
                })?;
                (system, size)
            }
        };
        if recipe.firmware.is_some() && system.firmware.is_empty() {
            warn("that directory has no file that the image's modules ask for");
        }

        let json = json!({
            "changed": true,
            "path": self.out.display().to_string(),
            "size": size,
            "system_size": system.bytes.len(),
            "kernel": system.kernel_version,
            "signed": recipe.signer.is_some(),
            "pcr11": system.pcr11,
            "firmware": system.firmware,
        });
        let signed = if recipe.signer.is_some() { "signed" } else { "not signed" };
        let megabytes = system.bytes.len() as f64 / 1e6;
        let kind = if to_install.is_some() {
            "an installer; keep it as secret as the node file"
        } else {
            "sparse"
        };
        let fields = [
            ("Image", format!("{}, {} MiB, {kind}", self.out.display(), size / MIB)),
            ("System", format!("{megabytes:.1} MB, Linux {}, {signed}", system.kernel_version)),
            ("PCR 11", system.pcr11),
        ];
        globals.terminal.result(json, output::fields(fields));
        if size > IMAGE_BYTES && to_install.is_none() {
            note(
                "Writing this whole file to an existing node's disk would destroy that node. To update a node, write only the first 514 MiB.",
            );
        }
        if node_file.is_none() {
            let disk = shell_word(self.out.display());
            note(format_args!(
                "The image has no node file yet:  ctl image configure {disk} --config FILE"
            ));
        }
        Ok(())
    }
}

/// Returns the system that it installs, and the file's size.
async fn write_installer(
    recipe: &Recipe,
    node_file: &[u8],
    format: Format,
    out: &OutFile,
) -> Result<(System, u64), Failure> {
    let (system, installer) =
        with_progress(async |show| recipe.build_installer(node_file, show).await).await?;
    if format == Format::Efi {
        return out.write(&installer.bytes).map(|()| (system, installer.bytes.len() as u64));
    }
    let (iso, mut size) =
        (installer.to_iso().await.map_err(|error| Failure::failed(format_args!("{error:#}")))?, 0);
    out.write_with(|mut file| std::io::copy(&mut &iso, &mut file).map(|bytes| size = bytes))?;
    Ok((system, size))
}

pub async fn build(recipe: &Recipe) -> Result<System, Failure> {
    with_progress(async |show| recipe.build(show).await).await
}

/// Shows a progress bar on a terminal.
async fn with_progress<T>(
    work: impl AsyncFnOnce(hearth_image::Progress) -> anyhow::Result<T>,
) -> Result<T, Failure> {
    let style = ProgressStyle::with_template("{msg:17} {wide_bar} {percent:>3}%");
    let bar = ProgressBar::new(1).with_style(style.map_err(Failure::failed)?);
    let bar = bar.with_finish(ProgressFinish::AndClear);
    let show = |step: &str, done, all| {
        bar.set_message(step.to_owned());
        bar.set_length(all);
        bar.set_position(done);
    };
    work(&show).await.map_err(|error| Failure::invalid(format_args!("{error:#}")))
}

fn configure(disk: &Path, config: &Path, globals: &Globals) -> Result<(), Failure> {
    let contents = read_node_file(config)?;
    let put = File::options().read(true).write(true).open(disk).and_then(|file| {
        hearth_image::check_image(&file)?;
        if file.metadata()?.is_file() {
            file.set_permissions(Permissions::from_mode(0o600))?;
        }
        hearth_image::put_node_file(&file, &contents)
            .and_then(|changed| file.sync_all().map(|()| changed))
    });
    let changed = put.map_err(|error| {
        let message = format!("cannot change {}: {error}", disk.display());
        match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::NotFound => Failure::invalid(message),
            _ => Failure::failed(message),
        }
    })?;
    let text = format!(
        "{} {} that node file.",
        disk.display(),
        if changed { "now has" } else { "already has" }
    );
    globals.terminal.result(json!({"changed": changed}), text);
    Ok(())
}

/// The file as it is, once it has proved valid: on the machine, no one could fix it.
fn read_node_file(path: &Path) -> Result<Zeroizing<Vec<u8>>, Failure> {
    let unusable =
        |why: &dyn std::fmt::Display| Failure::invalid(format_args!("{}: {why}", path.display()));
    let contents = hearth_files::read(path).map_err(Failure::invalid)?;
    let contents = contents.ok_or_else(|| unusable(&"there is no such node file"))?;
    NodeFile::parse(&contents).map_err(|error| unusable(&error)).map(|_| contents)
}

fn parse_sector_size(text: &str) -> Result<u64, Invalid> {
    let size = text.parse().ok().filter(|size| hearth_image::SECTOR_SIZES.contains(size));
    size.ok_or_else(|| Invalid::new("write 512 or 4096"))
}

fn parse_size(text: &str) -> Result<u64, Invalid> {
    let text = text.trim().to_ascii_uppercase();
    let text = text.trim_end_matches('B').trim_end_matches('I');
    let scaled = |(unit, shift): (char, u32)| {
        text.strip_suffix(unit)?.trim().parse::<u64>().ok()?.checked_mul(1 << shift)
    };
    ([('M', 20), ('G', 30), ('T', 40)].into_iter().find_map(scaled))
        .filter(|size| (MIN_DISK_BYTES..=MAX_DISK_BYTES).contains(size))
        .ok_or_else(|| Invalid::new("write a whole number with M, G or T, from 1G to 16T"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_sizes() {
        hearth_fuzz::fuzz(&["8G", "1024 MiB", "16tb"], |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let Ok(size) = parse_size(&text) else { return false };
            assert_eq!(parse_size(&format!("{}M", size >> 20)), Ok(size));
            true
        });
    }
}
