//! `ctl service show`: one service's declaration, its history, and each node's state.

use std::collections::BTreeMap;

use hearth_model::service::Service;
use hearth_model::{ServiceName, format_duration, printable};
use hearth_nodefile::ServiceFile;
use hearth_proto::v1::{JobRun, JobRuns, ServiceRevision, ShowServiceRequest, ShowServiceResponse};
use hearth_terminal::Failure;
use serde_json::{Value, json};

use crate::client::{Globals, Session, services};
use crate::output;

pub(super) async fn run(name: &ServiceName, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let mut parts = fetch(&session, name).await?.into_iter();
    let ShowServiceResponse { spec, hides_values, history, .. } = parts.next().unwrap_or_default();
    let runs: BTreeMap<String, JobRuns> = parts.flat_map(|part| part.runs).collect();
    let file =
        ServiceFile::render(name, &Service::try_from(spec.unwrap_or_default())?, hides_values);
    let listed = services::list(&session, Some(name), false).await?.pop().unwrap_or_default();
    let runs_of = |id: &str| runs.get(id).map_or(&[][..], |job| &job.runs);

    let mut json = super::json(&listed);
    (json["file"], json["history"]) =
        (file.clone().into(), history.iter().map(revision_json).collect());
    for (node, placement) in json["nodes"].as_array_mut().into_iter().flatten().zip(&listed.nodes) {
        node["runs"] = runs_of(&placement.node_id).iter().map(run_json).collect();
    }

    let time = |time| output::time(time).unwrap_or_default();
    let revisions = history.iter().map(|one| {
        [
            one.revision.to_string(),
            time(one.applied),
            one.change.clone(),
            one.outcome.clone(),
            one.reason.clone(),
        ]
    });
    let mut sections = vec![
        file.lines().map(printable).collect::<Vec<_>>().join("\n"),
        output::table(["REVISION", "APPLIED", "CHANGE", "OUTCOME", "REASON"], revisions),
        super::text(std::slice::from_ref(&listed)),
    ];
    let all_runs = listed
        .nodes
        .iter()
        .flat_map(|node| runs_of(&node.node_id).iter().map(move |run| (node, run)));
    let rows = all_runs.map(|(node, run)| {
        let result = if run.error.is_empty() { "succeeded" } else { &run.error };
        [
            node.node_name.clone(),
            time(run.started),
            format_duration(std::time::Duration::from_secs(run.seconds)),
            result.into(),
        ]
    });
    sections.extend(
        (!runs.is_empty()).then(|| output::table(["NODE", "STARTED", "TOOK", "RESULT"], rows)),
    );
    globals.terminal.result(json, sections.join("\n\n"));
    Ok(())
}

/// The newest revision's, with no secrets.
pub(super) async fn declaration(session: &Session, name: &ServiceName) -> Result<Service, Failure> {
    Ok(fetch(session, name)
        .await?
        .into_iter()
        .find_map(|part| part.spec)
        .unwrap_or_default()
        .try_into()?)
}

async fn fetch(session: &Session, name: &ServiceName) -> Result<Vec<ShowServiceResponse>, Failure> {
    let request = ShowServiceRequest { name: name.to_string() };
    let show = async |curator: hearth_client::Connection| {
        crate::client::pages(curator.deployments().show_service(request.clone()).await?).await
    };
    session.call("ShowService", show).await
}

fn revision_json(one: &ServiceRevision) -> Value {
    json!({
        "revision": one.revision,
        "applied": output::time(one.applied),
        "change": one.change,
        "outcome": one.outcome,
        "reason": output::or_null(&one.reason),
    })
}

fn run_json(run: &JobRun) -> Value {
    json!({"started": output::time(run.started), "seconds": run.seconds, "succeeded": run.error.is_empty(), "error": output::or_null(&run.error)})
}
