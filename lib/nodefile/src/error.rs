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

/// The errors of one file, for a reader that goes on after the first.
#[derive(Default)]
pub(crate) struct Errors(Vec<Error>);

impl Errors {
    /// Finding an error's line takes a pass over the file, so a reader stops at this many.
    pub const MOST: usize = 50;

    pub fn add(&mut self, error: Error) {
        if !self.is_full() {
            self.0.push(error);
        }
    }

    pub fn ok<T>(&mut self, outcome: Result<T, Error>) -> Option<T> {
        outcome.map_err(|error| self.add(error)).ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= Self::MOST
    }

    /// In the order of their lines.
    pub fn finish(mut self) -> Result<(), Vec<Error>> {
        self.0.sort_by_key(|error| error.line);
        if self.0.is_empty() { Ok(()) } else { Err(self.0) }
    }

    /// For a reader that reports one error. `read` gives `None` only after it has added one.
    pub fn first_of<T>(read: impl FnOnce(&mut Self) -> Option<T>) -> Result<T, Error> {
        let mut errors = Self::default();
        let value = read(&mut errors);
        let unread = || Error { path: None, line: None, message: "it cannot be read".into() };
        errors.0.into_iter().next().map_or_else(|| value.ok_or_else(unread), Err)
    }
}

impl Error {
    /// As `Display`, but always with a line: an error of the whole file gets the first.
    pub fn to_string_in(&self, file: &std::path::Path) -> String {
        format!("{}:{}: {}", file.display(), self.line.unwrap_or(1), self.cause())
    }

    /// The cause alone, with no file and no line.
    pub fn cause(&self) -> String {
        Self { path: None, line: None, message: self.message.clone() }.to_string()
    }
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
