//! The worker and the monitor, on slots in a temporary directory.

use std::sync::Arc;

use hearth_artifact::digest_of_stream;
use hearth_proto::convert::duration_to_wire;
use hearth_proto::v1;
use hearth_supervisor::runnable;

use super::*;
use crate::session::ReportPart;
use crate::session::testing::{TestSession, run_worker, until};
use crate::state::testing::TestNode;
use crate::state::{DueProgram, Programs};

#[tokio::test]
async fn a_program_is_staged_then_armed_in_its_turn_and_never_tried_twice() {
    let (node, mut session) = (TestNode::new().await, TestSession::default());
    let (disk, dir) = (node.storage.disk().clone(), tempfile::tempdir().unwrap());
    let (file, text) = (dir.path().join("new"), "#!/bin/sh\necho hearthd 9\n");
    std::fs::write(&file, text).unwrap();
    let (digest, programs) =
        (digest_of_stream(text.as_bytes()).unwrap(), Programs::new(dir.path(), &file));
    let updater = |session: &TestSession| Updater {
        inbox: session.inbox(),
        updates: Updates::new(Arc::new(programs.clone()), disk.clone()),
        status: node.status.clone(),
        storage: node.storage.clone(),
        tpm: None,
        artifacts: ArtifactStatuses::new([(digest, ArtifactStatus::Ready(file.clone()))].into()),
        services: Default::default(),
        curator: Default::default(),
        kubernetes: Default::default(),
    };
    let order = |attempt, may_try| {
        let (digest, time) = (digest.to_string(), Some(duration_to_wire(Duration::from_secs(50))));
        let order = v1::UpdateOrder {
            id: 7,
            attempt,
            digest,
            may_try,
            healthy_after: time,
            fall_back_after: time,
            ..Default::default()
        };
        v1::Assignment { update: Some(order), ..Default::default() }
    };
    let reported = |worker: &Updater| {
        let mut report = v1::Report::default();
        ReportPart::write(&*worker.updates.progress.borrow(), &mut report);
        report.update.unwrap_or_default()
    };

    let worker = updater(&session);
    session.assign(order(1, false));
    run_worker(runnable(&worker, run), async |_| {
        until(|| reported(&worker).state == "staged").await;
        assert_eq!(programs.take_due().unwrap(), DueProgram::Installed);
        session.assign(order(1, true));
        programs.restart_wanted().await;
    })
    .await;
    assert!(
        matches!(programs.take_due().unwrap(), DueProgram::Trial(_, limit) if limit.as_secs() == 125)
    );
    assert_eq!(programs.take_due().unwrap(), DueProgram::Installed);

    // This program is not the one that was to be tried, so the trial has failed.
    let worker = updater(&session);
    assert!(worker.updates.settle().await);
    assert!(
        reported(&worker).state == "fell-back"
            && reported(&worker).reason.contains("did not start")
    );
    assert!(worker.has_finished(Attempt { id: 7, number: 1 }));
    session.assign(order(2, false));
    run_worker(runnable(&worker, run), async |_| {
        until(|| reported(&worker).state == "staged").await
    })
    .await;
}
