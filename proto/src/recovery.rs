//! The limits and the words that both ends of `RecoveryService` must agree on.

/// Both ends hold a backup whole in memory.
pub const MAX_BACKUP_BYTES: u64 = 256 << 20;
/// An order must fit in the 256 KiB that a node takes from a caller with no certificate.
pub const MAX_NODE_FILE_BYTES: usize = 128 << 10;

/// The purposes of the two proofs of a ticket. They differ, so that neither end can echo the other's proof.
pub const CALLER_PROOF: &str = "hearth recovery caller";
pub const MACHINE_PROOF: &str = "hearth recovery machine";
