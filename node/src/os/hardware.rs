//! What the kernel knows of the machine: its maker, processor, memory, disks and network cards. Everything blocks.

use std::path::Path;

use hearth_proto::v1::{Inventory, InventoryCard, InventoryDisk};
use procfs::{CpuInfo, Current, Meminfo};

use super::network::Link;
use super::{attribute, entries};
use crate::tpm::TpmSource;

/// What is unknown, or is only for root to read, is left empty.
pub(crate) async fn inventory(tpm: &TpmSource) -> Inventory {
    let mut inventory = tokio::task::spawn_blocking(read).await.unwrap_or_default();
    if let Some(tpm) = tpm.find() {
        inventory.tpm = tpm.describe().await.unwrap_or_else(|_| "does not answer".into());
    }
    inventory.bounded()
}

fn read() -> Inventory {
    let dmi = |name| attribute(Path::new("/sys/class/dmi/id").join(name));
    // A board with no SMBIOS has a device tree.
    let tree = |name| Some(attribute(Path::new("/proc/device-tree").join(name))?.replace('\0', ""));
    let cpus = CpuInfo::current().ok();
    let card = |link: Link| {
        let driver = Path::new("/sys/class/net").join(&link.name).join("device/driver").read_link();
        let driver = driver.ok().and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
        InventoryCard { name: link.name, mac: link.mac, driver: driver.unwrap_or_default() }
    };
    Inventory {
        vendor: dmi("sys_vendor").unwrap_or_default(),
        model: dmi("product_name").or_else(|| tree("model")).unwrap_or_default(),
        serial: dmi("product_serial").or_else(|| tree("serial-number")).unwrap_or_default(),
        firmware: ["bios_vendor", "bios_version", "bios_date"]
            .into_iter()
            .filter_map(dmi)
            .collect::<Vec<_>>()
            .join(" "),
        cpu: cpus.as_ref().and_then(|cpus| cpus.model_name(0)).unwrap_or_default().into(),
        cpu_count: cpus.map_or(0, |cpus| cpus.num_cores() as u32),
        memory_bytes: Meminfo::current().map_or(0, |memory| memory.mem_total),
        disks: disks(),
        cards: Link::cards(None).into_iter().map(card).collect(),
        tpm: String::new(),
    }
}

/// Those that are hardware, and could hold a system: no CD drive, and no boot area of an eMMC.
pub(super) fn disks() -> Vec<InventoryDisk> {
    let describe = |dir: std::path::PathBuf| {
        let (name, read) = (dir.file_name()?.to_str()?, |file: &str| {
            attribute(dir.join(file)).filter(|text| !text.is_empty())
        });
        // The kernel counts in 512 bytes, whatever the sectors are.
        let bytes = read("size")?.parse::<u64>().ok()?.checked_mul(512)?;
        let is_disk = dir.join("device").exists()
            && bytes > 0
            && !name.starts_with("sr")
            && !name.contains("boot")
            && read("hidden").as_deref() != Some("1");
        // SCSI and SATA have it in a page with a header of four bytes.
        let in_page = || {
            Some(
                String::from_utf8_lossy(std::fs::read(dir.join("device/vpd_pg80")).ok()?.get(4..)?)
                    .trim_matches([' ', '\0'])
                    .into(),
            )
        };
        is_disk.then(|| InventoryDisk {
            name: name.into(),
            model: read("device/model").or_else(|| read("device/name")).unwrap_or_default(),
            serial: read("serial")
                .or_else(|| read("device/serial"))
                .or_else(in_page)
                .unwrap_or_default(),
            bytes,
        })
    };
    let mut disks: Vec<_> = entries("/sys/block").into_iter().filter_map(describe).collect();
    disks.sort_by(|one, other| one.name.cmp(&other.name));
    disks
}
