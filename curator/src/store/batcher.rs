//! Sends the reads and the transactions that wait at the same moment to etcd as one batch.
//!
//! Nothing is delayed to make a batch. A batch is whatever arrived while etcd was handling the previous batch.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::join_all;
use hearth_model::{Reason, Refusal};
use tokio::sync::{mpsc, oneshot};

use super::etcd::in_time;
use super::{Etcd, Plan, StoreKeys};

/// How many wait in each queue, and so how many go in one round.
const QUEUE: usize = 512;
/// etcd's limit on a transaction's comparisons, and a third of that on its size.
const MAX_PATHS: usize = 128;
const MAX_BYTES: usize = 512 << 10;

type Reply<T> = oneshot::Sender<Result<T, Refusal>>;
/// The reply is whether its expectations held, and a revision at which that shows.
type Job = (Plan, Reply<(bool, i64)>);

pub(super) struct WriteBatcher {
    reads: mpsc::Sender<Reply<i64>>,
    jobs: mpsc::Sender<Job>,
}

/// The task that does a batcher's work.
pub(super) struct BatchTask {
    reads: mpsc::Receiver<Reply<i64>>,
    jobs: mpsc::Receiver<Job>,
}

impl WriteBatcher {
    pub fn new() -> (Self, BatchTask) {
        let ((reads, to_read), (jobs, to_do)) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
        (Self { reads, jobs }, BatchTask { reads: to_read, jobs: to_do })
    }

    /// As [`Etcd::revision`]. The read begins after this call does.
    pub async fn revision(&self) -> Result<i64, Refusal> {
        ask(&self.reads, |reply| reply).await
    }

    /// As [`Etcd::commit`].
    pub async fn commit(&self, plan: Plan) -> Result<(bool, i64), Refusal> {
        ask(&self.jobs, |reply| (plan, reply)).await
    }
}

async fn ask<Request, T>(
    queue: &mpsc::Sender<Request>,
    request: impl FnOnce(Reply<T>) -> Request,
) -> Result<T, Refusal> {
    let (reply, answer) = oneshot::channel();
    let exchange = async {
        queue.send(request(reply)).await.ok()?;
        answer.await.ok()
    };
    in_time(exchange).await?.ok_or_else(stopping)?
}

pub(super) fn stopping() -> Refusal {
    Refusal::new(Reason::Unavailable, "the curator is stopping")
}

impl BatchTask {
    pub async fn run(mut self, etcd: &Etcd, keys: impl Fn() -> Arc<StoreKeys>) -> Infallible {
        let read = async {
            let mut waiting = Vec::new();
            while self.reads.recv_many(&mut waiting, QUEUE).await > 0 {
                let revision = etcd.revision().await;
                waiting.drain(..).for_each(|reply| drop(reply.send(revision.clone())));
            }
        };
        let write = async {
            let mut waiting = Vec::new();
            while self.jobs.recv_many(&mut waiting, QUEUE).await > 0 {
                let wanted = waiting.drain(..).filter(|(_, reply)| !reply.is_closed());
                let keys = keys();
                join_all(batches(wanted).into_iter().map(|batch| send(batch, etcd, &keys))).await;
            }
        };
        tokio::join!(read, write);
        std::future::pending().await
    }
}

/// If an expectation fails, nothing of the batch is written, and each of its plans is sent alone.
async fn send(batch: Vec<Job>, etcd: &Etcd, keys: &StoreKeys) {
    let plans: Vec<_> = batch.iter().map(|(plan, _)| plan).collect();
    match etcd.commit_together(&plans, keys).await {
        Ok((false, _)) if batch.len() > 1 => {
            let alone = async |(plan, reply): Job| drop(reply.send(etcd.commit(plan, keys).await));
            join_all(batch.into_iter().map(alone)).await;
        }
        outcome => batch.into_iter().for_each(|(_, reply)| drop(reply.send(outcome.clone()))),
    }
}

/// Groups plans so that each group, as one transaction, does what its plans would do one after another.
fn batches<T>(jobs: impl Iterator<Item = (Plan, T)>) -> Vec<Vec<(Plan, T)>> {
    let (mut batches, mut open) = (Vec::<Vec<_>>::new(), Footprint::default());
    for job in jobs {
        match batches.last_mut().filter(|_| open.has_room_for(&job.0)) {
            Some(batch) => {
                open.add(&job.0);
                batch.push(job);
            }
            None => {
                open = Footprint::default();
                open.add(&job.0);
                batches.push(vec![job]);
            }
        }
    }
    batches
}

#[derive(Default)]
struct Footprint {
    /// The revision that each path is to have, and whether it is written.
    paths: BTreeMap<String, (i64, bool)>,
    bytes: usize,
}

impl Footprint {
    /// A plan expects something of every path that it writes.
    fn has_room_for(&self, plan: &Plan) -> bool {
        let mut count = self.paths.len();
        for (path, revision) in &plan.expected {
            match self.paths.get(path) {
                None => count += 1,
                Some(known) if *known == (*revision, false) && !plan.writes.contains_key(path) => {}
                Some(_) => return false,
            }
        }
        count <= MAX_PATHS && self.bytes + size(plan) <= MAX_BYTES
    }

    fn add(&mut self, plan: &Plan) {
        let entry = |(path, revision): (&String, &i64)| {
            (path.clone(), (*revision, plan.writes.contains_key(path)))
        };
        self.paths.extend(plan.expected.iter().map(entry));
        self.bytes += size(plan);
    }
}

fn size(plan: &Plan) -> usize {
    plan.writes.values().flatten().map(|put| put.json.len()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Put;

    /// Reads `cluster` at a revision and another path, and writes so many bytes to a third.
    fn plan(cluster: i64, reads: &str, writes: &str, bytes: usize) -> Plan {
        let expected = [("cluster", cluster), (reads, 0), (writes, 0)];
        let put = Put { json: vec![0; bytes].into(), lease: 0 };
        Plan {
            expected: expected.map(|(path, at)| (path.into(), at)).into(),
            writes: [(writes.into(), Some(put))].into(),
        }
    }

    fn sizes(plans: impl IntoIterator<Item = Plan>) -> Vec<usize> {
        batches(plans.into_iter().map(|plan| (plan, ()))).iter().map(Vec::len).collect()
    }

    #[test]
    fn plans_go_together_only_if_neither_writes_what_the_other_reads() {
        let with_first = |second| sizes([plan(1, "token", "a", 1), second]);
        assert_eq!(with_first(plan(1, "token", "b", 1)), [2]);
        for rival in [
            plan(1, "token", "a", 1),
            plan(1, "a", "b", 1),
            plan(1, "b", "token", 1),
            plan(2, "token", "b", 1),
        ] {
            assert_eq!(with_first(rival), [1, 1]);
        }
    }

    #[test]
    fn a_batch_stays_within_etcds_limits() {
        let many =
            |count, bytes| sizes((0..count).map(|n: u32| plan(1, "token", &n.to_string(), bytes)));
        assert_eq!(many(200, 1), [126, 74]);
        assert_eq!(many(3, 200 << 10), [2, 1]);
        assert_eq!(many(2, 1 << 20), [1, 1]);
    }
}
