//! The layout of an image's disk, which its builder and its first boot share.

/// A GPT partition. Its type says what it is, and its name is for people.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Partition {
    pub number: u32,
    pub name: &'static str,
    /// The type's GUID, as it is written.
    kind: u128,
}

/// The EFI partition, with the system and the node file.
pub const SYSTEM_A: Partition =
    Partition { number: 1, name: "hearth-system-a", kind: 0xc12a7328_f81f_11d2_ba4b_00a0c93ec93b };
/// Empty, and of the type "Linux reserved".
pub const SYSTEM_B: Partition =
    Partition { number: 2, name: "hearth-system-b", kind: 0x8da63339_0007_60c0_c436_083ac8230908 };
/// The state directory, on ext4.
pub const STATE: Partition =
    Partition { number: 3, name: "hearth-state", kind: 0x0fc63daf_8483_4772_8e79_3d69d8477de4 };
/// The LUKS2 volume.
pub const DATA: Partition =
    Partition { number: 4, name: "hearth-data", kind: 0xca7d7ccb_63ed_4c53_861c_1742536059cc };

pub const SECTOR: u64 = 512;
pub const MIB: u64 = 1 << 20;
pub const SLOT_BYTES: u64 = 256 * MIB;
/// The two slots, and a MiB for the partition table at each end. The state partition begins here in
/// every release, so writing an image over a node's disk leaves its state alone.
pub const IMAGE_BYTES: u64 = 2 * SLOT_BYTES + 2 * MIB;
pub const MIN_DISK_BYTES: u64 = 1024 * MIB;

/// In the EFI partition's root.
pub const NODE_FILE: &str = "node.toml";

impl Partition {
    /// The type's GUID as GPT stores it.
    pub fn kind(&self) -> [u8; 16] {
        guid_bytes(self.kind)
    }
}

/// GPT stores a GUID's first three fields with their low bytes first.
pub fn guid_bytes(guid: u128) -> [u8; 16] {
    let mut bytes = guid.to_be_bytes();
    for field in [0..4, 4..6, 6..8] {
        bytes[field].reverse();
    }
    bytes
}
