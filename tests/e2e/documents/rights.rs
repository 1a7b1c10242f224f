//! Documents give no user more than the single commands do, and a plan holds only while the cluster is as it was.

use hearth_model::Reason;
use hearth_proto::v1::{ApplyDocumentsRequest, Document, DocumentSet, PlanDocumentsRequest};

use super::{SLEEP, host};
use crate::harness::*;

#[test]
fn a_job_with_the_role_deployer_applies_its_services_and_nothing_else() {
    let (lab, _first) = Lab::with_cluster("");
    let [own, other] = lab.two_sites();
    lab.apply(&format!("name = 'theirs'\nselector = 'site=a'\n{SLEEP}\nenvironment.KEY = 'hidden-7c1'\nsecrets.pin = 'x'"));
    lab.apply(&format!("name = 'far'\nselector = 'site=b'\n{SLEEP}"));
    lab.json("user invite ci --role deployer -l site=a --out ci.toml");
    for name in ["one", "two"] {
        lab.write(
            &format!("repo/{name}.toml"),
            &format!("name = '{name}'\nselector = 'site=a,absent'\n{SLEEP}\nenvironment.A = 'old-7c1'\nsecrets.pin = 'x'"),
        );
    }
    lab.job("ci", "apply repo --prune --yes --wait").succeeds();
    lab.sh("sed s/old-/new-/ repo/one.toml >x.toml");
    let diff = lab.job("ci", "diff x.toml --prune").succeeds().stdout;
    assert!(diff.contains("+A = \"(hidden, changed)\"") && !diff.contains("7c1"), "{diff}");
    let pruned = lab.job("ci", "apply repo/one.toml --prune --yes").succeeds();
    assert_mentions(&pruned.stdout, &["deleted service two", "1 change,"]);
    assert!(pruned.stderr.contains("theirs is not pruned") && !pruned.stderr.contains("far"));
    lab.json("export --out all");
    assert_eq!(lab.changes("apply all --prune"), [""; 0]);
    lab.sh("grep -x 'unprivileged = true' all/services/one.toml; sed s/1d/2d/ all/services/one.toml >x.toml");
    lab.job("ci", "apply x.toml").fails(1, &["cannot keep"]);
    lab.job("ci", "export --out mine").fails(1, &["admin"]);

    lab.job("ci", "diff all/services/theirs.toml --exit-code").succeeds();
    lab.write(
        "x.toml",
        "name = 'theirs'\nselector = 'site=a'\ncommand = ['env']\nsecrets.pin = 'guess'",
    );
    let diff = lab.job("ci", "diff x.toml --exit-code").fails(1, &[]).stdout;
    assert!(!diff.contains("7c1") && !diff.contains("changed"), "{diff}");
    lab.add_user("ann", "operator -l site=a");
    lab.add_user("eve", "viewer");
    lab.json("registration create far --label site=b");
    let node = |host: &Host, keys: &str| format!("kind = 'node'\nname = '{}'\n{keys}", host.name());
    for (user, file, words) in [
        ("ci", "name = 'theirs'\nselector = 'site=a'\ncommand = ['env']\nsecrets.pin = { keep = true }".into(), "cannot keep"),
        ("ci", format!("name = 'far'\nselector = 'site=a'\n{SLEEP}"), "not for the role"),
        ("ci", format!("name = 'wide'\nselector = ''\n{SLEEP}"), "limited to"),
        ("ci", format!("name = 'root'\nselector = 'site=a'\nuser = 'root'\n{SLEEP}"), "never runs as root"),
        ("ci", node(&own, "labels.site = 'b'"), "needs the role operator"),
        ("ci", "kind = 'settings'\nbackup_count = 1".into(), "needs the role admin"),
        ("ann", node(&other, "labels.site = 'a'"), "there is no node"),
        ("ann", node(&own, "labels.site = 'b'"), "limited to"),
        ("ann", node(&own, "roles = ['db']"), "whole cluster"),
        ("ann", host("h", "10.0.0.0/24"), "limited to"),
        ("ann", "kind = 'registration'\nname = 'far'\nlabels.site = 'a'".into(), "not for the role"),
        ("ann", "kind = 'registration'\nname = 'new'".into(), "limited to"),
        ("ann", "kind = 'group'\nname = 'mine'\nrole = 'admin'".into(), "whole cluster"),
        ("eve", format!("name = 'far'\nselector = 'site=b'\n{SLEEP}"), "needs the role admin"),
        ("eve", "kind = 'settings'\nlog_authorization = 'guess'".into(), "needs the role admin"),
        ("eve", node(&own, "roles = ['db']"), "needs the role operator"),
    ] {
        lab.write("x.toml", &file);
        let ran = if user == "ci" { lab.job(user, "apply x.toml") } else { lab.ctl_as(user, "apply x.toml") };
        ran.fails(1, &["x.toml:", words]);
    }
    assert_mentions(&lab.ctl_as("eve", "diff x.toml").succeeds().stdout, &["+roles = [\"db\"]"]);
    assert_eq!(lab.changes("diff all"), [""; 0]);
}

#[test]
fn a_plan_is_a_conflict_after_another_change_and_a_repeated_call_does_nothing() {
    let (lab, first) = Lab::with_cluster("");
    let client = lab.client(&first, Some(lab.credentials_of("default").1));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let plan = |count: u64| {
        let document = Document {
            text: format!("kind = 'settings'\nbackup_count = {count}"),
            ..Default::default()
        };
        let set =
            DocumentSet { documents: vec![document], request_id: count, ..Default::default() };
        let call = client.call("PlanDocuments", async |curator| {
            let request = tokio_stream::once(PlanDocumentsRequest { set: Some(set.clone()) });
            curator
                .documents()
                .plan_documents(request)
                .await?
                .into_inner()
                .message()
                .await
                .map(tonic::Response::new)
        });
        let fingerprint = runtime.block_on(call).unwrap().unwrap().fingerprint;
        DocumentSet { fingerprint, ..set }
    };
    let apply = |set: &DocumentSet| {
        let call = client.call("ApplyDocuments", async |curator| {
            curator
                .documents()
                .apply_documents(tokio_stream::once(ApplyDocumentsRequest {
                    set: Some(set.clone()),
                }))
                .await
        });
        runtime.block_on(call).err().map(|refusal| refusal.reason)
    };
    let (anns, bobs) = (plan(1), plan(2));
    assert_eq!([apply(&anns), apply(&bobs)], [None, Some(Reason::Conflict)]);
    let bobs = plan(2);
    lab.json("cluster configure --set backup_count=3");
    assert_eq!([apply(&anns), apply(&bobs)], [None, Some(Reason::Conflict)]);
    assert_eq!(lab.json("cluster config")["backup_count"], 3);
}
