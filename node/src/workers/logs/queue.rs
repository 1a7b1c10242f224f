//! Lines that wait for the disk, or for a curator.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use hearth_proto::v1;
use hearth_supervisor::{LogLine, Tap, Tree};
use prost::Message;
use tokio::sync::Notify;

use super::to_wire;
use crate::state::{LogClass, locked};

/// By class. A burst of output, as large as a program is allowed, fits.
const ROOM: [usize; 3] = [1 << 20, 1 << 20, 6 << 20];
pub(super) const KERNEL_PATH: &str = "root.roles.kernel";

/// When a class is full, its oldest lines go.
#[derive(Default)]
pub(crate) struct LineQueue {
    classes: Mutex<[Waiting; 3]>,
    /// The sequence after the last line that was taken in.
    next: AtomicU64,
    dropped: AtomicU64,
    filled: Notify,
}

#[derive(Default)]
struct Waiting {
    lines: VecDeque<v1::LogLine>,
    bytes: usize,
}

/// Whether a runnable logs what another program prints, which may be anything.
pub(super) fn is_output(path: &str) -> bool {
    path.starts_with("root.roles.services.") || path.starts_with("root.roles.kubernetes.")
}

impl LineQueue {
    /// Takes in each new line, and first those that the tree still has and the queue has missed.
    pub(super) fn fill_from(self: &Arc<Self>, tree: &Tree) -> Tap {
        let queue = self.clone();
        tree.tap(self.next(), move |line| queue.push(line))
    }

    pub(super) fn next(&self) -> u64 {
        self.next.load(Ordering::Relaxed)
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    pub(super) fn count_dropped(&self, lines: usize) {
        self.dropped.fetch_add(lines as u64, Ordering::Relaxed);
    }

    /// Resolves once there is any line.
    pub(super) async fn filled(&self) {
        while locked(&self.classes).iter().all(|class| class.lines.is_empty()) {
            self.filled.notified().await;
        }
    }

    /// By class.
    pub(super) fn take_all(&self) -> [Vec<v1::LogLine>; 3] {
        std::mem::take(&mut *locked(&self.classes)).map(|class| class.lines.into())
    }

    /// The oldest lines that fit, and the node's own first.
    pub(super) fn take(&self, mut room: usize) -> Vec<v1::LogLine> {
        let mut taken = Vec::new();
        for class in &mut *locked(&self.classes) {
            while let Some(line) = class.lines.pop_front_if(|line| size(line) <= room) {
                (room, class.bytes) = (room - size(&line), class.bytes - size(&line));
                taken.push(line);
            }
        }
        taken
    }

    fn push(&self, line: &LogLine) {
        let class = match line.path.as_str() {
            KERNEL_PATH => LogClass::Kernel,
            path if line.is_quiet || is_output(path) => LogClass::Output,
            _ => LogClass::Node,
        };
        self.add(class, to_wire(line.clone()));
    }

    fn add(&self, class: LogClass, line: v1::LogLine) {
        let (room, waiting) = (ROOM[class as usize], &mut locked(&self.classes)[class as usize]);
        self.next.store(line.sequence + 1, Ordering::Relaxed);
        waiting.bytes += size(&line);
        waiting.lines.push_back(line);
        while waiting.bytes > room
            && let Some(oldest) = waiting.lines.pop_front()
        {
            waiting.bytes -= size(&oldest);
            self.count_dropped(1);
        }
        self.filled.notify_one();
    }
}

/// With its tag and its length.
pub(super) fn size(line: &v1::LogLine) -> usize {
    line.encoded_len() + 4
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_output_loses_only_its_own_oldest_lines_and_they_are_counted() {
        const LINES: u64 = 20_000;
        let queue = LineQueue::default();
        for sequence in 0..LINES {
            let class = if sequence == 0 { LogClass::Node } else { LogClass::Output };
            queue.add(
                class,
                v1::LogLine { sequence, message: "x".repeat(4096), ..Default::default() },
            );
        }
        let kept = queue.take(usize::MAX);
        let sequences: Vec<_> = kept.iter().map(|line| line.sequence).collect();
        assert_eq!(sequences, Vec::from_iter([0].into_iter().chain(queue.dropped() + 1..LINES)));
        let (bytes, room) = (kept[1..].iter().map(size).sum(), ROOM[LogClass::Output as usize]);
        assert!((room - size(&kept[1])..=room).contains(&bytes));
    }
}
