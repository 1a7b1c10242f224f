//! What is under way or stuck: services' rollouts, updates, Kubernetes and a rotation.

use hearth_model::Reason;
use hearth_model::kubernetes::KubernetesState;
use hearth_model::update::UpdateState;
use hearth_terminal::Failure;
use serde_json::{Value, json};

use crate::client::{Session, kubernetes, services};
use crate::commands::{ca, update};
use crate::output;

#[derive(Clone)]
pub struct Rollout {
    kind: &'static str,
    name: String,
    pub state: String,
    detail: String,
}

/// Those that have halted come first. Kubernetes is there whenever it is enabled.
pub async fn list(session: &Session) -> Result<Vec<Rollout>, Failure> {
    let services = services::list(session, None, true).await?.into_iter();
    let mut all: Vec<_> = (services.filter(|one| one.rollout != "complete"))
        .map(|one| Rollout {
            kind: "service",
            name: one.name,
            state: one.rollout,
            detail: one.reason,
        })
        .collect();
    for one in
        update::list_if_any(session).await?.into_iter().filter(|one| one.rollout != "complete")
    {
        let done =
            one.nodes.iter().filter(|node| node.state == UpdateState::Committed.as_str()).count();
        let detail = joined(format!("{done} of {} nodes", one.nodes.len()), &one.reason);
        all.push(Rollout { kind: "update", name: one.artifact, state: one.rollout, detail });
    }
    let found = kubernetes::get_if_any(session).await?;
    if let Some(cluster) = found.cluster {
        let ready =
            found.nodes.iter().filter(|node| node.state == KubernetesState::Ready.as_str()).count();
        let state = match (cluster.upgrade.is_empty(), ready == found.nodes.len()) {
            (false, _) => "upgrading",
            (_, true) => "ready",
            (_, false) => "degraded",
        };
        let detail =
            joined(format!("{ready} of {} nodes ready", found.nodes.len()), &cluster.upgrade);
        all.push(Rollout {
            kind: "kubernetes",
            name: cluster.version,
            state: state.into(),
            detail,
        });
    }
    match ca::get(session, true).await {
        Ok((rotation, _)) if !["none", "complete"].contains(&rotation.stage.as_str()) => {
            all.push(Rollout {
                kind: "rotation",
                name: "ca".into(),
                state: rotation.stage,
                detail: rotation.reason,
            });
        }
        Err(failure) if failure.reason() != Reason::NotAllowed => return Err(failure),
        _ => {}
    }
    all.sort_by_key(|one| one.state != "halted");
    Ok(all)
}

pub fn table(all: &[Rollout], width: Option<usize>) -> String {
    let rows = all
        .iter()
        .map(|one| [one.kind.into(), one.name.clone(), one.state.clone(), one.detail.clone()]);
    output::table_within(width, ["KIND", "NAME", "STATE", "DETAIL"], rows, &[]).0
}

pub fn json(one: &Rollout) -> Value {
    json!({"kind": one.kind, "name": one.name, "state": one.state, "detail": output::or_null(&one.detail)})
}

fn joined(first: String, more: &str) -> String {
    if more.is_empty() { first } else { format!("{first}; {more}") }
}
