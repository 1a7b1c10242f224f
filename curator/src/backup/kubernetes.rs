//! Reads Kubernetes' data for a backup, a page at a time, over a controller's own connection.

use std::time::Duration;

use hearth_backup::KubernetesData;
use hearth_model::{NodeId, Reason, Refusal};
use hearth_pki::Bytes;
use hearth_proto::v1::{KubernetesCursor, Question};
use tokio::time::timeout;

use crate::records::KubernetesRecord;
use crate::sessions::NodeSessions;

/// For each voter.
const DEADLINE: Duration = Duration::from_mins(10);

/// From the first voter that gives all of it.
pub(super) async fn fetch(
    sessions: &NodeSessions,
    record: &KubernetesRecord,
) -> Result<KubernetesData, Refusal> {
    let mut outcome = Err(Refusal::new(Reason::Conflict, "no controller has started yet"));
    for voter in &record.voters {
        let late = |_| Refusal::new(Reason::TimedOut, "a controller gives it too slowly");
        outcome = timeout(DEADLINE, fetch_from(sessions, record.id, *voter))
            .await
            .map_err(late)
            .flatten();
        if outcome.as_ref().err().is_none_or(|refusal| refusal.reason == Reason::LimitReached) {
            break;
        }
    }
    outcome
}

async fn fetch_from(
    sessions: &NodeSessions,
    cluster_id: u64,
    voter: NodeId,
) -> Result<KubernetesData, Refusal> {
    let (mut data, mut bytes) = (KubernetesData::default(), 0);
    let mut next = Some(KubernetesCursor { cluster_id, ..Default::default() });
    while let Some(cursor) = next {
        let page = sessions
            .ask(voter, Question { kubernetes: Some(cursor.clone()), ..Default::default() })
            .await?
            .kubernetes;
        // Each page must move on, so that no controller can keep this going for ever.
        let page = page
            .filter(|page| page.next.as_ref().is_none_or(|next| next.from_key > cursor.from_key));
        let page =
            page.ok_or_else(|| Refusal::new(Reason::Failed, "a controller gives no data"))?;
        bytes += prost::Message::encoded_len(&page);
        if bytes > KubernetesData::MAX_BYTES {
            return Err(Refusal::new(
                Reason::LimitReached,
                format!("it is over {} MiB", KubernetesData::MAX_BYTES >> 20),
            ));
        }
        data.entries.extend(page.entries.into_iter().map(|(key, value)| (key, Bytes(value))));
        next = page.next;
    }
    Ok(data)
}
