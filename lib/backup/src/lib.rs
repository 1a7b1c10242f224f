//! The backup file, and what else `ctl` must know of the store without linking the curator.
//!
//! [`Contents`] is the file's format. [`Backup`] reads enough of the records to say which cluster a file is
//! of. Only the curator knows every kind of record, so a restore checks more than this crate does.

mod file;
mod kubernetes;
mod signer;
mod summary;
mod versions;

pub use file::Contents;
pub use kubernetes::KubernetesData;
pub use signer::Signer;
pub use summary::{Backup, Summary};
pub use versions::{FORMAT_LEVEL, check_etcd_version, check_format_level};
