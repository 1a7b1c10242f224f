//! Holds each site to its caps. The nodes of a site that has one all prefer the same curator, so no count is shared.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::rules::links::Uplink;
use crate::store::lock;

/// So a node that ignores its pause cannot silence its site for long, and a cap that is raised soon takes effect.
const LONGEST_PAUSE: Duration = Duration::from_mins(10);

/// When an uplink has passed all that it has been given. Its lock is fair, so it is also the queue.
type BusyUntil = Arc<tokio::sync::Mutex<Instant>>;

/// For one direction.
#[derive(Default)]
pub(crate) struct Caps(Mutex<HashMap<Uplink, BusyUntil>>);

impl Caps {
    /// Waits until the uplink is free, and then takes it for so long. A caller that gives up has taken nothing.
    pub async fn take_turn(&self, uplink: Uplink, time: Duration) {
        let entry = self.entry(uplink);
        let mut busy_until = entry.lock().await;
        sleep_until(*busy_until).await;
        *busy_until = Instant::now() + time;
    }

    /// Counts what has been sent already, and returns how long its sender is to wait.
    pub async fn charge(&self, uplink: Uplink, time: Duration) -> Duration {
        let entry = self.entry(uplink);
        let (mut busy_until, now) = (entry.lock().await, Instant::now());
        *busy_until = (now.max(*busy_until) + time).min(now + LONGEST_PAUSE);
        *busy_until - now
    }

    fn entry(&self, uplink: Uplink) -> BusyUntil {
        let (mut all, now) = (lock(&self.0), Instant::now());
        if all.len() == all.capacity() {
            all.retain(|_, one| {
                Arc::strong_count(one) > 1 || one.try_lock().is_ok_and(|until| *until > now)
            });
            // So that the next pass is as far off as this one was long.
            let kept = all.len();
            all.reserve(kept + 1);
        }
        all.entry(uplink).or_insert_with(|| Arc::new(now.into())).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn site(name: impl ToString) -> Uplink {
        Uplink::Site(name.to_string())
    }

    #[tokio::test(start_paused = true)]
    async fn a_site_shares_its_cap_and_neither_an_abandoned_call_nor_another_site_uses_it() {
        let (caps, start) = (Caps::default(), Instant::now());
        caps.take_turn(site("a"), 5 * SECOND).await;
        tokio::time::timeout(SECOND, caps.take_turn(site("a"), 60 * SECOND)).await.unwrap_err();
        caps.take_turn(site("b"), 60 * SECOND).await;
        tokio::join!(caps.take_turn(site("a"), 2 * SECOND), caps.take_turn(site("a"), 2 * SECOND));
        assert_eq!(start.elapsed().as_secs(), 7);
    }

    #[tokio::test(start_paused = true)]
    async fn senders_wait_for_each_other_and_idle_sites_are_forgotten() {
        let caps = Caps::default();
        assert_eq!(caps.charge(site("a"), 2000 * SECOND).await, LONGEST_PAUSE);
        for number in 0..500 {
            caps.charge(site(number), SECOND / 2).await;
            tokio::time::advance(SECOND).await;
        }
        assert_eq!(caps.charge(site("a"), SECOND).await, 101 * SECOND);
        assert!(lock(&caps.0).len() < 20);
    }
}
