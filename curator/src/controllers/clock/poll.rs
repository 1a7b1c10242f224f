//! Reading other machines' clocks, by calls that every release answers.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hearth_client::ask_time;
use hearth_model::NodeId;
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::Question;
use jiff::Timestamp;
use tokio::time::{Instant, timeout_at};

use super::ClockMonitor;
use crate::auth::clock::Reading;
use crate::records::StatusRecord;
use crate::rules::members;
use crate::sessions::questions::curator_target;

const DEADLINE: Duration = Duration::from_secs(5);
/// How many workers a sole member asks.
const WORKERS_ASKED: usize = 4;

/// The clocks that have answered.
pub(super) struct Poll {
    /// How many there are to be a majority of.
    size: usize,
    /// This machine's comes first, if it counts.
    readings: Vec<(NodeId, Reading)>,
}

impl Poll {
    /// The first clock that a majority agrees with.
    pub fn agreed(&self) -> Option<Reading> {
        let mut readings = self.readings.iter().map(|(_, reading)| *reading);
        readings.find(|reading| self.agreeing_with(*reading).count() > self.size / 2)
    }

    /// A time that each clock of that majority has reached.
    pub fn earliest_of_majority(&self) -> Option<Timestamp> {
        self.agreeing_with(self.agreed()?).min()
    }

    /// A clock that disagrees with this machine's.
    pub fn dissent(&self) -> Option<(NodeId, Reading)> {
        self.readings.iter().copied().find(|(_, reading)| !reading.agrees_with(Timestamp::now()))
    }

    fn agreeing_with(&self, reading: Reading) -> impl Iterator<Item = Timestamp> {
        let times = self.readings.iter().map(|(_, other)| other.now());
        times.filter(move |time| reading.agrees_with(*time))
    }

    /// Takes in answers until a majority agrees, so that a silent machine holds nothing up.
    async fn gather(
        mut self,
        mut answers: FuturesUnordered<impl Future<Output = Option<(NodeId, Reading)>>>,
    ) -> Self {
        let deadline = Instant::now() + DEADLINE;
        while self.agreed().is_none()
            && let Ok(Some(answer)) = timeout_at(deadline, answers.next()).await
        {
            self.readings.extend(answer);
        }
        self
    }
}

impl ClockMonitor {
    pub(super) async fn poll_voters(&self) -> Poll {
        let voters: Vec<_> = members::voters(&self.store.cached()).collect();
        let own = self.own_reading();
        let others = voters.iter().filter(|id| **id != own.0).map(|id| self.read_voter(*id));
        let readings = Vec::from_iter(voters.contains(&own.0).then_some(own));
        Poll { size: voters.len(), readings }.gather(others.collect()).await
    }

    /// For a sole member. An image is not asked, since it may have its time from this curator.
    pub(super) async fn poll_workers(&self) -> Poll {
        let own = self.own_reading();
        let workers: Vec<_> = {
            let state = self.store.cached();
            let candidates = state
                .all::<StatusRecord>()
                .filter(|(id, status)| **id != own.0 && !status.image && state.is_present(**id));
            candidates.map(|(id, _)| *id).take(WORKERS_ASKED).collect()
        };
        // One clock alone is never a majority.
        let poll = Poll { size: 1 + workers.len().max(1), readings: vec![own] };
        poll.gather(workers.into_iter().map(|id| self.read_worker(id)).collect()).await
    }

    fn own_reading(&self) -> (NodeId, Reading) {
        (self.node_id, Reading::of(Timestamp::now()))
    }

    async fn read_voter(&self, id: NodeId) -> Option<(NodeId, Reading)> {
        let target = curator_target(&self.store.cached(), id).ok()?;
        let (curator, time) = ask_time(&target, target.endpoints.first()?).await.ok()?;
        // Another may have its address by now, and must not count twice.
        (curator == id).then(|| (id, Reading::of(time)))
    }

    async fn read_worker(&self, id: NodeId) -> Option<(NodeId, Reading)> {
        let answer = self.sessions.ask(id, Question::default()).await.ok()?;
        Some((id, Reading::of(time_from_wire(answer.time)?)))
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    /// The majority's time, in minutes, given each answer's.
    fn majority(size: usize, minutes: &[i64]) -> Option<i64> {
        let id = hearth_pki::PrivateKey::generate().public().node_id();
        let reading = |minutes: &i64| {
            (id, Reading::of(Timestamp::UNIX_EPOCH + SignedDuration::from_mins(*minutes)))
        };
        let poll = Poll { size, readings: minutes.iter().map(reading).collect() };
        poll.earliest_of_majority().map(|time| time.as_second() / 60)
    }

    #[test]
    fn only_a_majority_of_all_the_voters_gives_a_time() {
        assert_eq!(majority(3, &[500_000, 103, 100]), Some(100));
        assert_eq!(majority(3, &[110, 0, 100]), Some(100));
        assert_eq!(majority(3, &[500_000, 100]), None);
        assert_eq!(majority(3, &[100]), None);
        assert_eq!(majority(2, &[500_000, 100]), None);
        assert_eq!(majority(5, &[500_000, 500_000, 100]), None);
    }
}
