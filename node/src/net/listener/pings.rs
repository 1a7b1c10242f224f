//! When a connection is pinged, and how long it has to answer.

use std::pin::Pin;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use hearth_curator::Peer;
use hearth_model::{DEFAULT_HEARTBEAT, time_to_notice_loss};
use hyper::rt::{Sleep, Timer};
use hyper::server::conn::http2::Builder;
use hyper_util::rt::TokioTimer;

/// The pings that are due within so long go together. Waking a thread for each would cost more than the ping does.
const STEP: Duration = Duration::from_millis(200);

pub(super) fn configure<Executor>(builder: &mut Builder<Executor>, peer: Arc<Peer>) {
    builder
        .timer(PingTimer(peer))
        .keep_alive_interval(DEFAULT_HEARTBEAT)
        .keep_alive_timeout(time_to_notice_loss(DEFAULT_HEARTBEAT) - DEFAULT_HEARTBEAT);
}

/// hyper fixes its intervals before the caller is known. So its timer stretches them, to the caller's heartbeat.
struct PingTimer(Arc<Peer>);

impl PingTimer {
    fn adjust(&self, deadline: Instant) -> Instant {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let (start, now) = (*START, Instant::now());
        start + due(now - start, deadline.saturating_duration_since(now), self.0.heartbeat())
    }
}

/// It is never late, so a loss is seen within the time that is promised.
fn due(now: Duration, wait: Duration, heartbeat: Duration) -> Duration {
    let exact = now + wait.mul_f64(heartbeat.div_duration_f64(DEFAULT_HEARTBEAT));
    exact - Duration::from_nanos((exact.as_nanos() % STEP.as_nanos()) as u64)
}

impl Timer for PingTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        TokioTimer::new().sleep_until(self.adjust(deadline))
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn Sleep>>, deadline: Instant) {
        TokioTimer::new().reset(sleep, self.adjust(deadline));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_stretched_and_then_cut_to_a_step() {
        let due = |now, wait, heartbeat| {
            let [now, wait, heartbeat] = [now, wait, heartbeat].map(Duration::from_millis);
            due(now, wait, heartbeat).as_millis()
        };
        assert_eq!(
            [due(10, 4000, 4000), due(199, 4000, 4000), due(250, 8000, 60_000)],
            [4000, 4000, 120_200]
        );
    }
}
