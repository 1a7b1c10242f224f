//! Reads a child's output as lines, at a bounded cost however much the child writes.
//!
//! Each second, a pipe gets an allowance of lines and bytes, and can save up for a burst. Output past the allowance is dropped unread, except for
//! its end, which may say why the program failed. So a program that writes a lot does not wait for its log. Dropping
//! has a cost too, so a program that writes megabytes a second does wait on its pipe.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, sleep, sleep_until};

use crate::log::MAX_LINE_BYTES;

const PERIOD: Duration = Duration::from_secs(1);
const ALLOWANCE: Amount = Amount { lines: 1000, bytes: 256 << 10 };
const BURST: Amount = Amount { lines: 10_000, bytes: 2 << 20 };
/// How much is kept of the end of what is over the allowance.
const TAIL: Amount = Amount { lines: 100, bytes: 32 << 10 };
/// No share of either is smaller than this.
const LEAST: Amount = Amount { lines: 10, bytes: MAX_LINE_BYTES };
/// What a pipe holds.
const READ_BYTES: usize = 64 << 10;
/// Between reads, so that a program that writes a byte at a time does not wake this one for each.
const PAUSE: Duration = Duration::from_millis(1);
/// Between reads that are dropped. It makes 4 MiB a second.
const FLOOD_PAUSE: Duration = Duration::from_millis(16);
/// Short enough to drain a pipe within a second of its program's exit.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const LINES_PER_YIELD: usize = 16;

/// How many pipes are over their allowance. They share one, so that many cost little more than one does.
static FLOODS: AtomicUsize = AtomicUsize::new(0);

pub(crate) enum Piece<'a> {
    /// With its newline. A longer line than [`MAX_LINE_BYTES`] comes as several.
    Line(&'a [u8]),
    /// So many bytes are left out here.
    Dropped(u64),
}

/// Reads a pipe to its end.
pub(crate) async fn read(pipe: impl AsyncRead + Unpin, take: impl FnMut(Piece)) {
    read_among(&FLOODS, pipe, take).await;
}

async fn read_among(
    floods: &AtomicUsize,
    mut pipe: impl AsyncRead + Unpin,
    mut take: impl FnMut(Piece),
) {
    let (mut backlog, mut flood) = (Backlog::default(), None::<Flood>);
    let (mut left, mut period_end) = (BURST, Instant::now() + PERIOD);
    loop {
        let is_open = tokio::select! {
            is_open = backlog.fill(&mut pipe) => is_open,
            () = sleep_until(period_end), if flood.is_some() => true,
        };
        let sharers = flood.as_ref().map_or(1, Flood::count);
        if Instant::now() >= period_end {
            if left.is_spent() {
                backlog.give_tail(TAIL.share(sharers), is_open, &mut take).await;
            } else {
                flood = None;
            }
            let periods = 1 + period_end.elapsed().as_secs().min(60) as usize;
            left = if flood.is_some() { ALLOWANCE.share(sharers) } else { left.refilled(periods) };
            period_end = Instant::now() + PERIOD;
        }
        backlog.give(&mut left, is_open, &mut take).await;
        if !is_open {
            return backlog.give_tail(TAIL, is_open, &mut take).await;
        }
        if left.is_spent() {
            flood.get_or_insert_with(|| Flood::join(floods));
            backlog.keep_last(TAIL.bytes);
            sleep(FLOOD_PAUSE.mul_f64(sharers as f64).min(LONGEST_PAUSE)).await;
        } else {
            sleep(PAUSE).await;
        }
    }
}

#[derive(Clone, Copy)]
struct Amount {
    lines: usize,
    bytes: usize,
}

impl Amount {
    fn share(self, among: usize) -> Self {
        Self {
            lines: (self.lines / among).max(LEAST.lines),
            bytes: (self.bytes / among).max(LEAST.bytes),
        }
    }

    fn refilled(self, periods: usize) -> Self {
        Self {
            lines: (self.lines + periods * ALLOWANCE.lines).min(BURST.lines),
            bytes: (self.bytes + periods * ALLOWANCE.bytes).min(BURST.bytes),
        }
    }

    fn is_spent(self) -> bool {
        self.lines == 0 || self.bytes == 0
    }
}

/// Counts a pipe among those that are over their allowance, until it is dropped.
struct Flood<'a>(&'a AtomicUsize);

impl<'a> Flood<'a> {
    fn join(floods: &'a AtomicUsize) -> Self {
        floods.fetch_add(1, Ordering::Relaxed);
        Self(floods)
    }

    fn count(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Flood<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What has been read, and not yet passed on.
#[derive(Default)]
struct Backlog {
    bytes: Vec<u8>,
    /// How many bytes have been dropped just before these.
    dropped: u64,
}

impl Backlog {
    /// Returns whether the pipe is still open. Dropping the future loses nothing.
    async fn fill(&mut self, pipe: &mut (impl AsyncRead + Unpin)) -> bool {
        self.bytes.reserve(READ_BYTES);
        matches!(pipe.take(READ_BYTES as u64).read_buf(&mut self.bytes).await, Ok(1..))
    }

    /// Passes on whole lines for as long as there is any allowance `left`.
    async fn give(&mut self, left: &mut Amount, is_open: bool, take: &mut impl FnMut(Piece)) {
        let mut given = 0;
        while !left.is_spent()
            && let Some(line) = first_line(&self.bytes[given..], is_open)
        {
            take(Piece::Line(line));
            given += line.len();
            *left = Amount { lines: left.lines - 1, bytes: left.bytes.saturating_sub(line.len()) };
            if left.lines.is_multiple_of(LINES_PER_YIELD) {
                tokio::task::yield_now().await;
            }
        }
        self.bytes.drain(..given);
    }

    /// Passes on only the last lines, after saying how much is dropped before them.
    async fn give_tail(&mut self, tail: Amount, is_open: bool, take: &mut impl FnMut(Piece)) {
        self.keep_last(tail.bytes);
        let is_cut = self.dropped > 0;
        let lines = self.bytes.split_inclusive(|byte| *byte == b'\n');
        let mut lengths: Vec<_> = lines.rev().take(tail.lines).map(<[u8]>::len).collect();
        // A cut leaves a part of a line at the front, which is worth showing only if it is all that there is.
        if is_cut && lengths.len() > 1 && lengths.iter().sum::<usize>() == self.bytes.len() {
            lengths.pop();
        }
        self.keep_last(lengths.iter().sum());
        if let dropped @ 1.. = std::mem::take(&mut self.dropped) {
            take(Piece::Dropped(dropped));
        }
        self.give(&mut Amount { lines: usize::MAX, bytes: usize::MAX }, is_open, take).await;
    }

    fn keep_last(&mut self, bytes: usize) {
        let excess = self.bytes.len().saturating_sub(bytes);
        self.bytes.drain(..excess);
        self.dropped += excess as u64;
    }
}

fn first_line(bytes: &[u8], is_open: bool) -> Option<&[u8]> {
    let most = &bytes[..bytes.len().min(MAX_LINE_BYTES)];
    match most.iter().position(|byte| *byte == b'\n') {
        Some(end) => Some(&most[..=end]),
        None => (most.len() == MAX_LINE_BYTES || !is_open && !most.is_empty()).then_some(most),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[derive(Default)]
    struct Seen {
        lines: Vec<Vec<u8>>,
        dropped: u64,
        written: u64,
    }

    impl Seen {
        fn logged(&self) -> u64 {
            self.lines.iter().map(|line| line.len() as u64).sum()
        }
    }

    /// What comes of a program that writes `text` again and again for `seconds`, and then its last words.
    async fn run(floods: &AtomicUsize, text: &[u8], pause: Duration, seconds: u64) -> Seen {
        let (mut writer, pipe) = tokio::io::duplex(READ_BYTES);
        let (mut seen, end) = (Seen::default(), Instant::now() + Duration::from_secs(seconds));
        let write = async move {
            let mut written = 0;
            while Instant::now() < end {
                writer.write_all(text).await.unwrap();
                written += text.len() as u64;
                if !pause.is_zero() {
                    sleep(pause).await;
                }
            }
            writer.write_all(b"\nbye").await.unwrap();
            written + 4
        };
        let read = read_among(floods, pipe, |piece| match piece {
            Piece::Line(line) => seen.lines.push(line.into()),
            Piece::Dropped(bytes) => seen.dropped += bytes,
        });
        let (written, ()) = tokio::join!(write, read);
        seen.written = written;
        assert_eq!(seen.logged() + seen.dropped, written);
        assert_eq!(seen.lines.last().unwrap(), b"bye");
        seen
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_any_shape_costs_only_its_allowance() {
        let binary: Vec<u8> = (0..=255).cycle().take(8192).collect();
        for text in [b"y\n".repeat(4096), vec![b'\n'; 8192], vec![0; 8192], binary] {
            let floods = AtomicUsize::new(0);
            let seen = run(&floods, &text, Duration::ZERO, 3).await;
            assert!(seen.lines.len() <= 9000 + 4 * 1100 && seen.logged() <= 11 * (292 << 10));
            assert!(seen.lines.iter().all(|line| line.len() <= MAX_LINE_BYTES));
            assert!((8 << 20..16 << 20).contains(&seen.written), "{}", seen.written);
            assert_eq!(floods.into_inner(), 0);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn floods_share_one_allowance_and_a_quiet_neighbour_loses_nothing() {
        let (floods, yes, talk) = (AtomicUsize::new(0), b"y\n".repeat(4096), b"talk\n".repeat(90));
        let loud = join_all((0..10).map(|_| run(&floods, &yes, Duration::ZERO, 20)));
        let (loud, quiet) = tokio::join!(loud, run(&floods, &talk, PERIOD / 10, 20));
        // Each has a whole burst in its first second, and a whole tail at its end.
        let lines: usize = loud.iter().map(|seen| seen.lines.len()).sum();
        assert!(lines <= 10 * 9000 + (10 + 21) * 1100, "{lines}");
        assert!(loud.iter().map(|seen| seen.written).sum::<u64>() < 100 << 20);
        assert_eq!((quiet.dropped, quiet.lines.len()), (0, 20 * 900 + 2));
    }

    #[tokio::test(start_paused = true)]
    async fn the_end_of_a_burst_is_logged_while_the_program_is_silent() {
        let (floods, (mut writer, pipe)) = (AtomicUsize::new(0), tokio::io::duplex(READ_BYTES));
        let burst: String = (1..=12000).map(|number| format!("{number}\n")).collect();
        writer.write_all(burst.as_bytes()).await.unwrap();
        let mut log = String::new();
        let read = read_among(&floods, pipe, |piece| match piece {
            Piece::Line(line) => log += str::from_utf8(line).unwrap(),
            Piece::Dropped(bytes) => log += &format!("[{bytes}]\n"),
        });
        tokio::select! {
            () = read => unreachable!(),
            () = sleep(PERIOD * 3) => assert_eq!(floods.load(Ordering::Relaxed), 0),
        }
        assert!(log.contains("\n10000\n[11400]\n11901\n") && log.ends_with("\n12000\n"), "{log}");
    }
}
