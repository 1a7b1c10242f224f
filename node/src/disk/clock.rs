use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout};

/// The last time that another machine has confirmed. An image's clock is never set to before it.
#[derive(Serialize, Deserialize)]
pub(crate) struct SavedTime {
    pub time: Timestamp,
}

impl Format for SavedTime {
    const KIND: &str = "clock";
    const VERSION: u32 = 1;
}

impl SavedTime {
    pub fn read(layout: &Layout) -> Result<Option<Self>, FileError> {
        frame::read(&layout.clock())
    }

    pub fn write(&self, layout: &Layout) -> Result<(), hearth_files::Error> {
        hearth_files::create_dir(&layout.boot())?;
        frame::write(&layout.clock(), self)
    }
}
