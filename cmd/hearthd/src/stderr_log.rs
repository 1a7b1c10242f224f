//! The log on standard error. A reader that stalls loses lines, and never holds the node up.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

const MAX_PENDING_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    pending: String::new(),
    queued: 0,
    written: 0,
    dropped: 0,
    is_behind: false,
});
static NEWS: Condvar = Condvar::new();

struct Queue {
    pending: String,
    /// These three count lines.
    queued: u64,
    written: u64,
    dropped: u64,
    /// A wait has run out, and no other is made until the reader has caught up.
    is_behind: bool,
}

pub fn push(line: &str) {
    static WRITER: Once = Once::new();
    WRITER.call_once(|| drop(std::thread::Builder::new().name("log".into()).spawn(write_out)));
    let mut queue = lock();
    if queue.pending.len() > MAX_PENDING_BYTES {
        queue.dropped += 1;
        return;
    }
    queue.pending.extend([line, "\n"]);
    queue.queued += 1;
    NEWS.notify_all();
}

/// Waits a moment for what has been pushed to be written, so that a crash does not take it along.
pub fn flush() {
    let queue = lock();
    let goal = queue.queued;
    let waited =
        NEWS.wait_timeout_while(queue, PATIENCE, |queue| queue.written < goal && !queue.is_behind);
    let (mut queue, wait) = waited.unwrap_or_else(PoisonError::into_inner);
    queue.is_behind |= wait.timed_out();
}

fn write_out() {
    loop {
        let waited = NEWS.wait_while(lock(), |queue| queue.pending.is_empty());
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
        let (mut text, count) = (std::mem::take(&mut queue.pending), queue.queued);
        if let dropped @ 1.. = std::mem::take(&mut queue.dropped) {
            text += &format!(
                "hearthd: {dropped} lines are missing here, since this log is read too slowly\n"
            );
        }
        drop(queue);
        // A log that cannot be written must not stop the node.
        let _ = io::stderr().write_all(text.as_bytes());
        let mut queue = lock();
        queue.written = count;
        queue.is_behind &= count < queue.queued;
        NEWS.notify_all();
    }
}

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
