//! What is wrong with a file, and where. Every reader in this crate gives this error.

use std::fmt;
use std::path::PathBuf;

use hearth_model::Token;

/// In bytes. A message that repeats a huge value loses its middle, since the cause can be at either end.
const SHOWN_AT_EACH_END: usize = 1024;

/// Shown as `FILE:LINE: cause; suggestion`.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub(crate) path: Option<PathBuf>,
    pub(crate) line: Option<usize>,
    pub(crate) message: String,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.path, self.line) {
            (Some(path), Some(line)) => write!(f, "{}:{line}: ", path.display())?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (Some(path), None) => write!(f, "{}: ", path.display())?,
            (None, None) => {}
        }
        // A token that was pasted in the wrong place is quoted as a key or an address would be.
        let mut message = hearth_model::printable(&self.message);
        for start in 0..message.len() {
            if message.get(start..start + 23).is_some_and(|part| part.parse::<Token>().is_ok()) {
                message.replace_range(start + 7..start + 23, &"*".repeat(16));
            }
        }
        // Only now, or the cut could leave most of a token that no longer looks like one.
        if message.len() > 2 * SHOWN_AT_EACH_END {
            let head = message.floor_char_boundary(SHOWN_AT_EACH_END);
            let tail = message.ceil_char_boundary(message.len() - SHOWN_AT_EACH_END);
            message.replace_range(head..tail, "…");
        }
        f.write_str(&message)
    }
}
