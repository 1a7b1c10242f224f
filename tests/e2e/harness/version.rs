//! The last release's programs, beside those of this checkout.

use std::path::PathBuf;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Version {
    Released,
    #[default]
    Current,
}

impl Version {
    pub const BOTH: [Self; 2] = [Self::Released, Self::Current];

    pub fn program(self, name: &str) -> PathBuf {
        match self {
            Self::Released => released("bin").join(name),
            Self::Current => super::program(name),
        }
    }
}

/// A path in the release's directory, which has its programs in `bin` and its files in `source`.
pub fn released(path: &str) -> PathBuf {
    super::variable("HEARTH_RELEASE").join(path)
}
