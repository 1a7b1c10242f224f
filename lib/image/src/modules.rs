//! The kernel modules that a node may need.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context as _, ensure};
use hearth_model::printable;

use crate::input::read;
use crate::programs;
use crate::root::Root;

/// The beginnings of their paths: disks, network cards, TPMs, watchdogs and ciphers.
const DIRECTORIES: &[&str] = &[
    "arch/x86/crypto/",
    "crypto/",
    "drivers/ata/",
    "drivers/char/hw_random/",
    "drivers/char/ipmi/",
    "drivers/char/tpm/",
    "drivers/mmc/",
    "drivers/net/ethernet/",
    "drivers/net/hyperv/",
    "drivers/net/phy/",
    "drivers/net/vmxnet3/",
    "drivers/nvme/host/",
    "drivers/pci/controller/",
    "drivers/scsi/aacraid/",
    "drivers/scsi/megaraid/",
    "drivers/scsi/mpi3mr/",
    "drivers/scsi/mpt3sas/",
    "drivers/scsi/smartpqi/",
    "drivers/usb/host/",
    "drivers/virtio/",
    "drivers/watchdog/",
];
/// These are taken if the kernel has them as modules.
const NAMES: &str = "8021q bonding button dm_integrity efivarfs evdev hpsa hv_storvsc intel_pmc_bxt lpc_ich i2c_i801 i2c_piix4 nls_ascii nls_cp437 nls_iso8859_1 \
                     nls_utf8 overlay sd_mod uas usb_storage virtio_blk virtio_net virtio_scsi vmw_pvscsi \
                     xen_blkfront xen_netfront";
/// For Kubernetes: the pods' links, the rules for services, and WireGuard.
const NETWORK_NAMES: &str = "nf_conntrack_netlink nf_tables nft_chain_nat nft_ct nft_fib_ipv4 nft_fib_ipv6 nft_masq nft_nat nft_numgen \
                             nft_reject_ipv4 nft_reject_ipv6 veth wireguard";
/// No node runs without these.
const NEEDED: [&str; 3] = ["dm_crypt", "ext4", "vfat"];
/// What depmod and modprobe read besides the modules.
const INPUTS: [&str; 3] = ["modules.order", "modules.builtin", "modules.builtin.modinfo"];
const INDEXES: [&str; 4] =
    ["modules.alias.bin", "modules.builtin.bin", "modules.dep.bin", "modules.softdep"];

/// Returns where the modules are on this machine.
pub(crate) async fn add(
    root: &mut Root,
    dir: &Path,
    version: &str,
    extra: &[String],
) -> anyhow::Result<Vec<std::path::PathBuf>> {
    let dir = dir.canonicalize().with_context(|| format!("cannot find {}", dir.display()))?;
    ensure!(
        dir.join("modules.builtin").is_file() && dir.ends_with(version),
        "{} does not hold the modules of this kernel; name the directory lib/modules/{version}",
        dir.display()
    );
    // An unpacked kernel package has no indexes, and its directory is not ours to write to.
    let scratch = tempfile::tempdir()?;
    let indexed = scratch.path().join("lib/modules").join(version);
    std::fs::create_dir_all(&indexed)?;
    for entry in hearth_files::list(&dir)? {
        let name = entry.file_name().unwrap_or_default();
        if entry.is_dir() || INPUTS.iter().any(|input| name == *input) {
            std::os::unix::fs::symlink(&entry, indexed.join(name))?;
        }
    }
    let flags = ["--config=/dev/null", version, "--basedir"].map(OsStr::new);
    programs::run("depmod", "kmod", flags.into_iter().chain([scratch.path().as_os_str()])).await?;

    let text = |name| anyhow::Ok(String::from_utf8(read(&indexed.join(name))?)?);
    let (dependencies, built_in) = (text("modules.dep")?, text("modules.builtin")?);
    let chosen = choose(&dependencies, &built_in, extra)?;
    for path in &chosen {
        root.file(&format!("lib/modules/{version}/{path}"), read(&dir.join(path))?);
    }
    for name in INDEXES {
        root.file(&format!("lib/modules/{version}/{name}"), read(&indexed.join(name))?);
    }
    // Or loading the module would make a bond0 that no one has asked for.
    root.file("etc/modprobe.d/bonding.conf", "options bonding max_bonds=0\n".into());
    Ok(chosen.into_iter().map(|path| dir.join(path)).collect())
}

/// The paths of the modules to take, with all that they depend on.
fn choose<'a>(
    dependencies: &'a str,
    built_in: &str,
    extra: &[String],
) -> anyhow::Result<BTreeSet<&'a str>> {
    let modules: BTreeMap<_, _> = (dependencies.lines())
        .filter_map(|line| line.split_once(':'))
        .map(|(path, needs)| (name_of(path), (path, needs)))
        .collect();
    let asked: Vec<_> = extra.iter().map(String::as_str).chain(NEEDED).map(name_of).collect();
    for name in &asked {
        ensure!(
            modules.contains_key(name) || built_in.lines().any(|path| name_of(path) == *name),
            "this kernel has no module {}",
            printable(name)
        );
    }
    let is_wanted = |name: &String, path: &str| {
        let inner = path.strip_prefix("kernel/").unwrap_or(path);
        asked.contains(name)
            || NAMES.split(' ').chain(NETWORK_NAMES.split(' ')).any(|known| known == name)
            || DIRECTORIES.iter().any(|dir| inner.starts_with(dir))
    };
    let wanted = modules.iter().filter(|(name, (path, _))| is_wanted(name, path));
    Ok(wanted.flat_map(|(_, (path, needs))| needs.split_whitespace().chain([*path])).collect())
}

/// `kernel/drivers/md/dm-crypt.ko.xz` is `dm_crypt`.
fn name_of(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split(".ko").next().unwrap_or(file).replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEPENDENCIES: &str = "\
kernel/drivers/md/dm-crypt.ko.xz: kernel/drivers/md/dm-mod.ko.xz
kernel/drivers/md/dm-mod.ko.xz:
kernel/drivers/net/ethernet/intel/igb.ko: kernel/drivers/dca/dca.ko
kernel/drivers/net/usb/r8152.ko:
kernel/sound/snd.ko:
";
    const BUILT_IN: &str = "kernel/fs/ext4/ext4.ko\nkernel/fs/fat/vfat.ko\n";

    #[test]
    fn a_module_comes_with_what_it_needs_and_an_unknown_one_is_an_error() {
        let chosen = choose(DEPENDENCIES, BUILT_IN, &["r8152".into()]).unwrap();
        let names: Vec<_> = chosen.into_iter().map(name_of).collect();
        assert_eq!(names, ["dca", "dm_crypt", "dm_mod", "igb", "r8152"]);
        let error = choose(DEPENDENCIES, BUILT_IN, &["r8153".into()]).unwrap_err();
        assert_eq!(error.to_string(), "this kernel has no module r8153");
        assert!(choose(DEPENDENCIES, "", &[]).is_err());
    }

    #[test]
    fn fuzz_dependencies() {
        hearth_fuzz::fuzz(&[DEPENDENCIES], |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let Ok(chosen) = choose(&text, BUILT_IN, &[]) else { return false };
            assert!(chosen.into_iter().any(|path| name_of(path) == "dm_crypt"));
            true
        });
    }
}
