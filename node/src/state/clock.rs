//! The time that an image saves on disk. `os::time` uses it as a lower limit when it sets the clock.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::frame::{self, Format};
use super::{FileError, Layout};

/// What an image knows of the time without a clock.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct SavedTime {
    /// The last that another machine has confirmed. The clock is never set to before it.
    pub confirmed: Timestamp,
    /// The last by its own clock. That may have been wrong, and so serves only when the clock is surely worse.
    pub seen: Timestamp,
}

impl Format for SavedTime {
    const KIND: &str = "clock";
    const VERSION: u32 = 1;
}

impl SavedTime {
    pub fn read(layout: &Layout) -> Result<Option<Self>, FileError> {
        frame::read(layout, &layout.clock())
    }

    pub fn write(&self, layout: &Layout) -> Result<(), hearth_files::Error> {
        layout.files.create_dir(&layout.boot())?;
        frame::write(layout, &layout.clock(), self)
    }
}
