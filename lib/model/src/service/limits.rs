//! The most of the machine that a service may use.

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::text::quoted;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Limits {
    /// In bytes.
    pub memory: Option<u64>,
    /// In thousandths of a core.
    pub millicores: Option<u32>,
    /// Threads count too.
    pub processes: Option<u32>,
}

impl Limits {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn parse_memory(text: &str) -> Result<u64, Invalid> {
        let size = text.parse::<bytesize::ByteSize>();
        size.map(|size| size.0)
            .map_err(|_| Invalid::new(format!("{} is not a size, such as 256MiB", quoted(text))))
    }

    /// As [`Self::parse_memory`] reads it, with nothing rounded.
    pub fn format_memory(bytes: u64) -> String {
        if bytes.is_multiple_of(MIB) { format!("{}MiB", bytes / MIB) } else { format!("{bytes}B") }
    }

    /// `0.5`, or `500m`.
    pub fn parse_cores(text: &str) -> Result<u32, Invalid> {
        let (number, unit) = text.strip_suffix('m').map_or((text, 1000.0), |number| (number, 1.0));
        let cores = number.parse::<f64>().ok().filter(|cores| cores.is_finite());
        cores.map(|cores| (cores * unit).round() as u32).ok_or_else(|| {
            Invalid::new(format!("{} is not a number of cores, such as 0.5", quoted(text)))
        })
    }

    /// The bounds are the kernel's, but for the least memory: a smaller number has most likely lost its unit.
    pub(super) fn check(&self) -> Result<(), Invalid> {
        let fault = if self.memory.is_some_and(|bytes| !(4 * MIB..=1 << 50).contains(&bytes)) {
            "the limit on memory is from 4MiB to 1PiB; give a unit, as in 256MiB"
        } else if self.millicores.is_some_and(|cores| !(10..=4_096_000).contains(&cores)) {
            "the limit on cpu is from 0.01 to 4096 cores"
        } else if self.processes.is_some_and(|count| !(1..=4_000_000).contains(&count)) {
            "the limit on processes is from 1 to 4000000"
        } else {
            return Ok(());
        };
        Err(Invalid::new(fault))
    }
}
