//! Renewal, with the shortest lifetime that there is.

use hearth_model::Reason;
use hearth_proto::v1::GetStatusRequest;
use jiff::Timestamp;
use serde_json::Value;

use crate::harness::*;

fn expiry(node: &Value) -> Timestamp {
    text(&node["certificate_expires"]).parse().unwrap()
}

#[test]
fn certificates_renew_without_a_dropped_stream() {
    let (lab, first) = Lab::with_cluster("");
    let (worker, trace) = (lab.host(), lab.path("trace"));
    let file = lab.token_file("--auto-approve");
    worker.start_with(|run| run.arg("--config").arg(&file).env("HEARTH_TEST_TRACE", &trace));
    worker.wait_phase("running");

    // Half of this is left at each renewal, and a busy machine can hold a write up for five seconds.
    lab.json("cluster configure --set certificate_lifetime=20s");
    let soon = |node: &Value| expiry(node).duration_since(Timestamp::now()).as_secs() < 60;
    let mut last = expiry(&eventually(|| lab.node(&worker), soon));
    for _ in 0..3 {
        let renewed = eventually(|| lab.node(&worker), |node| expiry(node) > last);
        assert_eq!(renewed["health"], "healthy");
        last = expiry(&renewed);
    }
    assert!(expiry(&lab.node(&first)) > Timestamp::now() && soon(&lab.node(&first)));
    let trace = std::fs::read_to_string(trace).unwrap();
    assert!(trace.contains("call Attend#1") && !trace.contains("call Attend#2"), "{trace}");
}

#[test]
fn expired_certificates_are_replaced_through_the_join_key_and_the_owner_key() {
    let (lab, first) = Lab::with_cluster("--certificate-lifetime 5s");
    let worker = lab.worker();
    let (old_user, old_file) =
        (lab.user_credential(), std::fs::read(lab.context_file("client.pem")).unwrap());
    [&worker, &first].into_iter().for_each(Host::kill);
    let stopped = Timestamp::now();
    eventually(Timestamp::now, |now| now.duration_since(stopped).as_secs() > 5);

    first.start();
    worker.start();
    first.wait_phase("running");
    worker.wait_phase("running");
    let client = lab.client(&first, Some(old_user));
    let status = block_on(client.call("GetStatus", async |curator| {
        curator.cluster().get_status(GetStatusRequest {}).await
    }));
    assert_eq!(status.unwrap_err().reason, Reason::CertificateExpired);

    std::fs::rename(lab.context_file("owner.key"), lab.path("offline")).unwrap();
    lab.ctl("node list").fails(1, &["owner.key", "put the key back"]);
    std::fs::rename(lab.path("offline"), lab.context_file("owner.key")).unwrap();
    lab.json("cluster wait --nodes 2");
    assert!(lab.nodes().iter().all(|node| expiry(node) > stopped));
    assert_ne!(std::fs::read(lab.context_file("client.pem")).unwrap(), old_file);
}
