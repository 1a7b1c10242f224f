//! A bound on an age file's header. The `age` crate parses the header again after each of its lines.

/// The last line begins so.
const END: &[u8] = b"--- ";
/// A recipient takes two.
const MAX_LINES: usize = 1000;
pub const MAX_BYTES: usize = 64 << 10;

/// It looks at no more than the first [`MAX_BYTES`].
pub fn ends_soon(file: &[u8]) -> bool {
    let lines = file[..file.len().min(MAX_BYTES)].split(|byte| *byte == b'\n');
    lines.take(MAX_LINES).any(|line| line.starts_with(END))
}
