//! How much of a transfer is in flight.
//!
//! TCP alone fills a slow link's queue, and then a ping or a vote waits behind the whole queue. So a transfer is a
//! series of calls, and it asks for less when the calls take longer than the fastest one did.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;

/// The most that one call carries.
pub const MAX_PIECE_BYTES: u64 = 1 << 20;
const PIECES_IN_FLIGHT: u64 = 4;
const MIN_WINDOW_BYTES: u64 = 16 << 10;
/// The window grows while a call waits in queues for less than the first, and shrinks above the second.
const SHORT_DELAY: Duration = Duration::from_millis(200);
const LONG_DELAY: Duration = Duration::from_millis(500);
/// A call that takes longer has waited in a queue, even if no call was ever faster.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(800);

pub struct Pace {
    window: u64,
    fastest: Duration,
}

impl Default for Pace {
    fn default() -> Self {
        Self { window: MIN_WINDOW_BYTES, fastest: LONGEST_ROUND_TRIP }
    }
}

impl Pace {
    /// Runs calls until there are no more, or one fails. `next` is given the bytes that a call should carry, and
    /// returns the bytes that it does carry, with the call.
    pub async fn run<Call, E>(
        &mut self,
        mut next: impl FnMut(u64) -> Option<(u64, Call)>,
    ) -> Result<(), E>
    where
        Call: Future<Output = Result<(), E>>,
    {
        let (mut calls, mut in_flight) = (FuturesUnordered::new(), 0);
        loop {
            while in_flight < self.window
                && (calls.len() as u64) < 2 * PIECES_IN_FLIGHT
                && let Some((bytes, call)) = next(self.piece_bytes())
            {
                in_flight += bytes;
                let start = Instant::now();
                calls.push(async move { call.await.map(|()| (bytes, start.elapsed())) });
            }
            let Some((bytes, time)) = calls.next().await.transpose()? else { return Ok(()) };
            in_flight -= bytes;
            self.note(bytes, time);
        }
    }

    pub fn piece_bytes(&self) -> u64 {
        (self.window / PIECES_IN_FLIGHT).max(MIN_WINDOW_BYTES)
    }

    /// Takes in how long a call took.
    pub fn note(&mut self, bytes: u64, time: Duration) {
        self.fastest = self.fastest.min(time);
        let window = match time - self.fastest {
            delay if delay < SHORT_DELAY => self.window + bytes / 2,
            delay if delay > LONG_DELAY => self.window.saturating_sub(bytes / 2),
            _ => self.window,
        };
        self.window = window.clamp(MIN_WINDOW_BYTES, PIECES_IN_FLIGHT * MAX_PIECE_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The largest and the last window on a link with an endless queue.
    fn windows(bytes_per_second: f64, round_trip: Duration) -> (u64, u64) {
        let (mut pace, mut largest) = (Pace::default(), 0);
        for _ in 0..1000 {
            let time = Duration::from_secs_f64(pace.window as f64 / bytes_per_second);
            pace.note(pace.piece_bytes(), time.max(round_trip));
            largest = largest.max(pace.window);
        }
        (largest, pace.window)
    }

    #[test]
    fn a_slow_link_queues_under_a_second_and_a_fast_one_is_filled() {
        assert!(windows(125e3, Duration::from_millis(30)).0 < 125_000);
        assert_eq!(windows(1e9, Duration::from_millis(1)).1, 4 << 20);
        assert_eq!(windows(10e6, Duration::from_millis(600)).1, 4 << 20);
    }
}
