use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use hearth_model::{NodeId, Refusal};
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::inspection_service_server::InspectionService;
use hearth_proto::v1::*;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{sleep, timeout};
use tonic::Request;

use super::{Handlers, Outbox, Replies, Reply, reply};
use crate::Curator;
use crate::caller::not_allowed;
use crate::gate::Authorized;
use crate::records::{MemberRecord, NodeRecord};
use crate::rules::references;

const CLOCKS_AT_ONCE: usize = 64;
const CLOCK_DEADLINE: Duration = Duration::from_secs(5);
const ALL_CLOCKS_DEADLINE: Duration = Duration::from_secs(15);
const MAX_FILTER_BYTES: usize = 1024;

#[tonic::async_trait]
impl InspectionService for Handlers {
    type ReadLogsStream = Replies<ReadLogsResponse>;

    async fn read_logs(&self, request: Request<ReadLogsRequest>) -> Reply<Self::ReadLogsStream> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let (id, filter) =
                (references::resolve(&self.store().cached(), &asked.node)?, asked.filter.unwrap_or_default());
            let is_level = filter.level.is_empty() || filter.level.parse::<tracing::Level>().is_ok();
            if !is_level || filter.path.len() + filter.level.len() > MAX_FILTER_BYTES {
                let rule = "a level is error, warn, info, debug or trace, and a path is that of a runnable";
                return Err(hearth_model::Invalid::new(rule).into());
            }
            self.await_connection(id).await;
            Ok(self.stream(who, move |curator, outbox| read_logs(curator, id, filter, outbox)))
        })
        .await
    }

    async fn get_tree(&self, request: Request<GetTreeRequest>) -> Reply<GetTreeResponse> {
        reply(async {
            let id = references::resolve(&self.store().cached(), &request.get_ref().node)?;
            self.await_connection(id).await;
            let topic = Some(question::Topic::Tree(Default::default()));
            let tree = match self.0.ask(id, Question { id: 0, topic }).await?.content {
                Some(answer::Content::Tree(tree)) => Some(tree),
                _ => None,
            };
            Ok(GetTreeResponse { tree })
        })
        .await
    }

    type ListClocksStream = Replies<ListClocksResponse>;

    async fn list_clocks(
        &self,
        request: Request<ListClocksRequest>,
    ) -> Reply<Self::ListClocksStream> {
        reply(async {
            let ids: Vec<_> = {
                let state = self.store().cached();
                let ids = state.all::<NodeRecord>().map(|(id, _)| *id);
                ids.filter(|id| state.is_present(*id)).collect()
            };
            Ok(self.stream(Authorized::of(&request)?, async move |curator, outbox| {
                let readings = stream::iter(ids).map(|id| read_clock(curator.clone(), id));
                let readings = readings
                    .buffer_unordered(CLOCKS_AT_ONCE)
                    .take_until(sleep(ALL_CLOCKS_DEADLINE));
                let mut pages = std::pin::pin!(readings.chunks(1024));
                while let Some(page) = pages.next().await {
                    outbox
                        .send(ListClocksResponse { clocks: page.into_iter().flatten().collect() })
                        .await?;
                }
                Ok(())
            }))
        })
        .await
    }

    async fn relay(&self, request: Request<RelayRequest>) -> Reply<RelayResponse> {
        reply(async {
            let (caller, asked) = (Authorized::of(&request)?.node()?, request.into_inner());
            if self.store().cached().get::<MemberRecord>(&caller).is_none() {
                return Err(not_allowed("only a consensus member may ask another node"));
            }
            let answer =
                self.0.ask_here(asked.node_id.parse()?, asked.question.unwrap_or_default());
            Ok(RelayResponse { answer: Some(answer.await?) })
        })
        .await
    }
}

/// The node is asked for a page only when the reader has taken the last.
async fn read_logs(
    curator: Curator,
    id: NodeId,
    mut filter: LogFilter,
    outbox: Outbox<ReadLogsResponse>,
) -> Result<(), Refusal> {
    // Where the log ended when it was asked for. A busy one is otherwise never read to its end.
    let mut goal = None;
    loop {
        let topic = Some(question::Topic::Logs(filter.clone()));
        let page = match curator.ask(id, Question { id: 0, topic }).await?.content {
            Some(answer::Content::Logs(page)) => page,
            _ => return Ok(()),
        };
        let end = page.end.unwrap_or_default();
        let (instance, latest) = *goal.get_or_insert((end.instance, page.latest));
        let goes_on = filter.follow || end.instance == instance && end.sequence < latest;
        filter.after = page.end;
        outbox.send(ReadLogsResponse { page: Some(page) }).await?;
        if !goes_on {
            return Ok(());
        }
    }
}

async fn read_clock(curator: Curator, id: NodeId) -> Option<Clock> {
    let asked = Timestamp::now();
    let answer = timeout(CLOCK_DEADLINE, curator.ask(id, Question::default())).await;
    let (theirs, answered) = (time_from_wire(answer.ok()?.ok()?.time)?, Timestamp::now());
    let ahead = theirs.duration_since(answered).max(SignedDuration::ZERO);
    let skew = ahead + theirs.duration_since(asked).min(SignedDuration::ZERO);
    let skew = prost_types::Duration { seconds: skew.as_secs(), nanos: skew.subsec_nanos() };
    Some(Clock { node_id: id.to_string(), skew: Some(skew) })
}
