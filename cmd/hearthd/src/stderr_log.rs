//! The log on standard error. A reader that stalls loses lines, and never blocks the node.
//!
//! The node's own lines are written before the node continues, so that a crash does not lose them. Other programs'
//! output shares the stream. That output must not make the node wait, or push out the node's lines.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

const MAX_PENDING_BYTES: usize = 2 << 20;
/// Other programs' output is dropped past this, which leaves the rest for the node's own lines.
const MAX_PENDING_OUTPUT_BYTES: usize = 1 << 20;
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> = Mutex::new(Queue::new());
static QUEUE_CHANGED: Condvar = Condvar::new();

struct Queue {
    pending: String,
    /// These four count lines.
    queued: u64,
    written: u64,
    dropped: u64,
    /// What `queued` was after the latest line of another program's output.
    last_output: u64,
    /// A wait has run out, and no other is made until the reader has caught up.
    is_behind: bool,
}

/// Adds a line of the node's own.
pub fn push(line: &str) {
    let mut queue = lock();
    queue.add(line, MAX_PENDING_BYTES);
    wake_writer();
    // Output that has been written may still fill the pipe.
    if !queue.has_output() && has_room() {
        wait_for_writer(queue);
    }
}

/// Adds a line that a service or etcd has written.
pub fn push_output(line: &str) {
    lock().add_output(line);
    wake_writer();
}

/// Waits a moment for what has been pushed to be written.
pub fn flush() {
    wait_for_writer(lock());
}

impl Queue {
    const fn new() -> Self {
        Self {
            pending: String::new(),
            queued: 0,
            written: 0,
            dropped: 0,
            last_output: 0,
            is_behind: false,
        }
    }

    fn add(&mut self, line: &str, most_pending: usize) {
        if self.pending.len() > most_pending {
            self.dropped += 1;
        } else {
            self.pending.extend([line, "\n"]);
            self.queued += 1;
        }
    }

    fn add_output(&mut self, line: &str) {
        self.add(line, MAX_PENDING_OUTPUT_BYTES);
        self.last_output = self.queued;
    }

    /// Whether a line that is added now is written only after another program's output.
    fn has_output(&self) -> bool {
        self.written < self.last_output
    }
}

fn has_room() -> bool {
    let stderr = io::stderr();
    poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
}

fn wake_writer() {
    static WRITER: Once = Once::new();
    WRITER.call_once(|| drop(std::thread::Builder::new().name("log".into()).spawn(write_out)));
    QUEUE_CHANGED.notify_all();
}

fn wait_for_writer(queue: MutexGuard<'static, Queue>) {
    let goal = queue.queued;
    let waited = QUEUE_CHANGED
        .wait_timeout_while(queue, WRITE_TIMEOUT, |queue| queue.written < goal && !queue.is_behind);
    let (mut queue, wait) = waited.unwrap_or_else(PoisonError::into_inner);
    queue.is_behind |= wait.timed_out();
}

fn write_out() {
    loop {
        let waited = QUEUE_CHANGED.wait_while(lock(), |queue| queue.pending.is_empty());
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner);
        let (mut text, count) = (std::mem::take(&mut queue.pending), queue.queued);
        if let dropped @ 1.. = std::mem::take(&mut queue.dropped) {
            text += &format!(
                "hearthd: {dropped} lines are missing here, because this log is read too slowly\n"
            );
        }
        drop(queue);
        // A log that cannot be written must not stop the node.
        let _ = io::stderr().write_all(text.as_bytes());
        let mut queue = lock();
        queue.written = count;
        queue.is_behind &= count < queue.queued;
        QUEUE_CHANGED.notify_all();
    }
}

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_never_waited_for_and_leaves_room_for_the_nodes_own_lines() {
        let mut queue = Queue::new();
        queue.add("before", MAX_PENDING_BYTES);
        assert!(!queue.has_output());
        (0..1000).for_each(|_| queue.add_output(&"y".repeat(4095)));
        queue.add("after", MAX_PENDING_BYTES);
        assert!(queue.has_output() && queue.pending.ends_with("y\nafter\n"));
        assert_eq!((queue.queued, queue.dropped), (258, 744));
        queue.written = queue.queued - 1;
        assert!(!queue.has_output());
    }
}
