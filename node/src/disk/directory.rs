use hearth_model::Address;
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout};

/// Where the curators were last known to be, and the highest epoch seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Directory {
    pub epoch: u64,
    /// As the cluster last listed them.
    pub curators: Vec<Address>,
    /// Given with `--endpoint`, the latest first.
    pub added: Vec<Address>,
}

impl Format for Directory {
    const KIND: &str = "directory";
    const VERSION: u32 = 1;
}

impl Directory {
    /// A damaged one is moved aside: the node still has the addresses that it was first given.
    pub fn read(layout: &Layout) -> Result<Self, FileError> {
        match frame::read(&layout.directory()) {
            Err(FileError::Damaged { path, why }) => {
                let aside = layout.damaged_directory();
                std::fs::rename(&path, &aside)
                    .map_err(hearth_files::Error::at("move aside", &path))?;
                tracing::warn!(
                    "{} is damaged ({why}), and is now {}",
                    path.display(),
                    aside.display()
                );
                Ok(Self::default())
            }
            read => Ok(read?.unwrap_or_default()),
        }
    }

    pub fn write(&self, layout: &Layout) -> Result<(), hearth_files::Error> {
        frame::write(&layout.directory(), self)
    }

    /// Every address worth trying, the likeliest first.
    pub fn endpoints(&self, first: &[Address], last: &[Address]) -> Vec<Address> {
        [first, &self.curators, &self.added, last].concat()
    }

    pub fn add(&mut self, addresses: &[Address]) {
        self.added.retain(|address| !addresses.contains(address));
        self.added =
            addresses.iter().chain(&self.added).take(Address::MAX_LISTED).cloned().collect();
    }
}
