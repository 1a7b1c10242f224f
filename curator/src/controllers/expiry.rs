//! Deletes the tombstones of tokens that ended long ago.

use std::time::Duration;

use hearth_supervisor::Backoff;

use super::clock::ClockMonitor;
use crate::rules::ages::Ages;
use crate::rules::tokens;
use crate::store::{State, Store, Txn};

pub(crate) async fn run(store: &Store, clocks: &ClockMonitor) -> anyhow::Result<()> {
    // Short at first, while the machines that can confirm the time are coming up.
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_hours(24));
    loop {
        let has_work = |state: &State, ages: &Ages| tokens::sweep(&mut Txn::new(state), ages) > 0;
        if let Some(ages) = clocks.ages_if(has_work).await {
            let sweep = |txn: &mut Txn| Ok(tokens::sweep(txn, &ages));
            // A failure here must not take the curator down; the next round tries again.
            while store.transact(sweep).await.is_ok_and(|count| count > 0) {}
        }
        tokio::time::sleep(backoff.next_delay()).await;
    }
}
