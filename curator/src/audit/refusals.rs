//! Records refusals in the audit log. Anyone can cause a refusal, so the rate of these entries is limited.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hearth_model::{Reason, Refusal};

use super::{AuditEvent, Target, next_id};
use crate::records::RefusalRecord;
use crate::store::{Store, Txn, lock};

/// Each curator writes this many at once, and then one in each interval.
const BURST: u32 = 30;
const INTERVAL: Duration = Duration::from_secs(6);
/// A node that is refused asks again every few seconds, for as long as it is on.
const REPEAT_AFTER: Duration = Duration::from_mins(10);
const WRITE_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct RefusalLog(Mutex<Limiter>);

#[derive(Default)]
struct Limiter {
    /// When each allowance is whole again: that of users, and that of all others. No stranger uses
    /// up the first.
    whole_at: [Option<Instant>; 2],
    written: HashMap<String, Instant>,
    left_out: u64,
}

impl Limiter {
    /// If this refusal is to be written: how many have been left out since the last that was.
    fn admit(&mut self, repeat_key: String, by_user: bool, now: Instant) -> Option<u64> {
        let whole_at = &mut self.whole_at[usize::from(by_user)];
        let next = whole_at.map_or(now, |time| time.max(now)) + INTERVAL;
        let is_recent = |time: &Instant| now.duration_since(*time) < REPEAT_AFTER;
        if next > now + INTERVAL * BURST || self.written.get(&repeat_key).is_some_and(is_recent) {
            self.left_out += 1;
            return None;
        }
        *whole_at = Some(next);
        self.written.retain(|_, time| is_recent(time));
        self.written.insert(repeat_key, now);
        Some(std::mem::take(&mut self.left_out))
    }
}

impl RefusalLog {
    pub async fn record(
        &self,
        store: &Store,
        event: &AuditEvent,
        target: &Target,
        refusal: &Refusal,
    ) {
        // This one reason stands for many causes.
        let cause = if refusal.reason == Reason::AttestationFailed {
            &refusal.message
        } else {
            refusal.reason.as_str()
        };
        let repeat_key = format!("{} {} {cause} {}", event.actor, event.action, target.id);
        let by_user = !event.actor.contains(':');
        let admitted = lock(&self.0).admit(repeat_key, by_user, Instant::now());
        let Some(left_out) = admitted else { return };
        let (id, mut entry) =
            (next_id(), event.entry(target, &format!("{}: {refusal}", refusal.reason)));
        if left_out > 0 {
            entry.detail += &format!(" [{left_out} earlier refusals are not recorded]");
        }
        let store = store.clone();
        // The refusal does not wait for a slow store. Its entry does, since no repeat would replace it.
        let written = tokio::spawn(async move {
            let write = |txn: &mut Txn| Ok(txn.put(&id, &RefusalRecord(entry.clone())));
            if store.transact(write).await.is_err() {
                tracing::warn!("cannot record that {} was refused {}", entry.actor, entry.action);
            }
        });
        let _ = tokio::time::timeout(WRITE_DEADLINE, written).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_bounded_and_counted_and_hides_no_user() {
        let (mut limiter, start) = (Limiter::default(), Instant::now());
        let written = (0..1000).filter_map(|n| limiter.admit(n.to_string(), false, start)).count();
        assert_eq!(written, BURST as usize);
        assert_eq!(limiter.admit("alice".into(), true, start), Some(970));
        assert_eq!(limiter.admit("a".into(), false, start + INTERVAL), Some(0));
        assert_eq!(limiter.admit("b".into(), false, start + INTERVAL), None);
        assert_eq!(limiter.admit("alice".into(), true, start + REPEAT_AFTER / 2), None);
        assert_eq!(limiter.admit("alice".into(), true, start + REPEAT_AFTER), Some(2));
        assert_eq!(limiter.written.len(), 2);
    }
}
