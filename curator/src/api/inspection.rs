//! Looking inside a node: its logs, its tree and its clock. Each is a question over the node's session.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use hearth_model::{NodeId, Refusal};
use hearth_proto::convert::time_from_wire;
use hearth_proto::v1::*;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{sleep, timeout};

use super::{Call, Outbox, Reply, StreamReply, serve};
use crate::records::{MemberRecord, NodeRecord};
use crate::rules::{not_allowed, references, scope};
use crate::sessions::NodeSessions;
use crate::store::Txn;

const CLOCKS_AT_ONCE: usize = 64;
const CLOCK_DEADLINE: Duration = Duration::from_secs(5);
const ALL_CLOCKS_DEADLINE: Duration = Duration::from_secs(15);
const MAX_FILTER_BYTES: usize = 1024;

serve! { inspection_service_server::InspectionService:
    read_logs(ReadLogsRequest) -> ReadLogsResponse as ReadLogsStream;
    get_tree(GetTreeRequest) -> GetTreeResponse;
    list_clocks(ListClocksRequest) -> ListClocksResponse as ListClocksStream;
    relay(RelayRequest) -> RelayResponse;
}

async fn read_logs(call: Call, asked: ReadLogsRequest) -> StreamReply<ReadLogsResponse> {
    let id = references::resolve(&call.store.cached(), call.who.scope()?, &asked.node)?;
    let filter = asked.filter.unwrap_or_default();
    check_filter(&filter.level, filter.path.len())?;
    call.sessions.await_connection(id).await;
    let (store, scope) = (call.store.clone(), call.who.scope()?.clone());
    let check = move || scope::check_node(&mut Txn::new(&store.cached()), &scope, id);
    call.stream(|outbox| send_logs(call.sessions.clone(), id, filter, check, outbox))
}

/// `bytes` is the length of the filter's other texts.
pub(super) fn check_filter(level: &str, bytes: usize) -> Reply<()> {
    let is_level = level.is_empty() || level.parse::<tracing::Level>().is_ok();
    if !is_level || bytes + level.len() > MAX_FILTER_BYTES {
        let rule = "the level must be error, warn, info, debug or trace, and the path and the text have at most 1 KiB";
        return Err(hearth_model::Invalid::new(rule).into());
    }
    Ok(())
}

async fn get_tree(call: Call, asked: GetTreeRequest) -> Reply<GetTreeResponse> {
    let id = references::resolve(&call.store.cached(), call.who.scope()?, &asked.node)?;
    call.sessions.await_connection(id).await;
    let topic = Some(question::Topic::Tree(Default::default()));
    let tree = match call.sessions.ask(id, Question { topic, ..Default::default() }).await?.content
    {
        Some(answer::Content::Tree(tree)) => Some(tree),
        _ => None,
    };
    Ok(GetTreeResponse { tree })
}

async fn list_clocks(call: Call, _: ListClocksRequest) -> StreamReply<ListClocksResponse> {
    let ids: Vec<_> = {
        let state = call.store.cached();
        let scope = call.who.scope()?;
        let ids = state
            .all::<NodeRecord>()
            .filter(|(_, node)| scope::has(scope, node))
            .map(|(id, _)| *id);
        ids.filter(|id| state.is_present(*id)).collect()
    };
    let sessions = call.sessions.clone();
    call.stream(async move |outbox| {
        let readings = stream::iter(ids).map(|id| read_clock(sessions.clone(), id));
        let readings =
            readings.buffer_unordered(CLOCKS_AT_ONCE).take_until(sleep(ALL_CLOCKS_DEADLINE));
        let mut pages = std::pin::pin!(readings.chunks(1024));
        while let Some(page) = pages.next().await {
            let clocks = page.into_iter().flatten().collect();
            outbox.send(ListClocksResponse { clocks }).await?;
        }
        Ok(())
    })
}

async fn relay(call: Call, asked: RelayRequest) -> Reply<RelayResponse> {
    let caller = call.who.node()?;
    if call.store.cached().get::<MemberRecord>(&caller).is_none() {
        return Err(not_allowed("only a consensus member may ask another node"));
    }
    let answer = call.sessions.ask_here(asked.node_id.parse()?, asked.question.unwrap_or_default());
    Ok(RelayResponse { answer: Some(answer.await?) })
}

/// The node is asked for a page only when the reader has taken the last.
async fn send_logs(
    sessions: Arc<NodeSessions>,
    id: NodeId,
    mut filter: LogFilter,
    check_scope: impl Fn() -> Result<(), Refusal>,
    outbox: Outbox<ReadLogsResponse>,
) -> Result<(), Refusal> {
    // Where the log ended when it was asked for. A busy one is otherwise never read to its end.
    let mut goal = None;
    loop {
        let topic = Some(question::Topic::Logs(filter.clone()));
        let page = match sessions.ask(id, Question { topic, ..Default::default() }).await?.content {
            Some(answer::Content::Logs(page)) => page,
            _ => return Ok(()),
        };
        check_scope()?;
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

async fn read_clock(sessions: Arc<NodeSessions>, id: NodeId) -> Option<Clock> {
    let asked = Timestamp::now();
    let answer = timeout(CLOCK_DEADLINE, sessions.ask(id, Question::default())).await;
    let (theirs, answered) = (time_from_wire(answer.ok()?.ok()?.time)?, Timestamp::now());
    let ahead = theirs.duration_since(answered).max(SignedDuration::ZERO);
    let skew = ahead + theirs.duration_since(asked).min(SignedDuration::ZERO);
    let skew = prost_types::Duration { seconds: skew.as_secs(), nanos: skew.subsec_nanos() };
    Some(Clock { node_id: id.to_string(), skew: Some(skew) })
}
