//! What the holder of a former member's whole state can no longer do.

use std::io::Read;
use std::net::TcpListener;
use std::sync::Arc;

use hearth_model::{Reason, UserName};
use hearth_pki::succession::{Statement, Succession};
use hearth_pki::tls::{Credential, server_config};
use hearth_pki::{Authority, PrivateKey, RecoveryKey, Subject, Validity};
use hearth_proto::v1::{GetStatusRequest, JoinRequest};
use serde_json::{from_value, json};

use crate::harness::*;

#[test]
fn a_member_is_stolen() {
    let (lab, [a, b, stolen, worker]) = Lab::with_members(3, "");
    let jwt = lab.json("registration create edge --auto-approve")["token"].clone();
    let (records, old_store_key) = (lab.open_store(&stolen), lab.store_key(&stolen));
    let join_key: PrivateKey =
        from_value(lab.envelope(&stolen)["configuration"]["join_key"].clone()).unwrap();
    let ca: Authority = from_value(records["/hearth/authority"]["signer"].clone()).unwrap();
    let (key, domain) = (PrivateKey::generate(), Default::default());
    let certify = |subject| {
        let validity =
            Validity::starting(jiff::Timestamp::now(), std::time::Duration::from_hours(1));
        let certificate = ca.issue(&domain, &subject, &key.public(), validity).unwrap();
        Credential::new(&key, [&certificate, ca.certificate()]).unwrap()
    };
    let owner = certify(Subject::User { name: UserName::owner(), generation: 1 });
    stolen.kill();

    block_on(async {
        let status = async |client: &hearth_client::Client| {
            let call = client.call("GetStatus", async |curator| {
                curator.cluster().get_status(GetStatusRequest {}).await
            });
            call.await.map(drop).map_err(|refusal| refusal.reason)
        };
        let connected = lab.client(&a, Some(owner.clone()));
        assert_eq!(status(&connected).await, Ok(()));

        let mut runbook = Runbook::open(&lab, "A member is stolen");
        runbook.next(&a);
        for client in [connected, lab.client(&b, Some(owner.clone()))] {
            assert_eq!(status(&client).await, Err(Reason::CertificateExpired));
        }
        let client = lab.client(&a, Some(Credential::self_signed(&join_key).unwrap()));
        let join = client
            .call("Join", async |curator| curator.enrolment().join(JoinRequest::default()).await);
        assert_eq!(join.await.err().unwrap().reason, Reason::Decommissioned);

        // The thief has the registration's key, and so its JWTs let no one in unasked.
        assert_mentions(&lab.ctl("ca status").stderr, &["edge", "wait for approval"]);
        assert_mentions(&lab.ctl("doctor").stdout, &["ctl registration rotate edge"]);
        assert_eq!(Simulated::new(&lab, &a).present(text(&jwt)).await.unwrap(), "new");
        runbook.next(&a);
        let refusal = Simulated::new(&lab, &a).present(text(&jwt)).await.unwrap_err();
        assert_eq!(refusal.reason, Reason::TokenRevoked);
        let jwt = lab.json("registration show edge")["token"].clone();
        assert_eq!(Simulated::new(&lab, &a).present(text(&jwt)).await.unwrap(), "standby");
    });

    lab.wait_behind(&[]);
    for entry in a.etcdctl("get --prefix /hearth")["kvs"].as_array().unwrap() {
        let (path, value) = (bytes(&entry["key"]), bytes(&entry["value"]));
        if let Ok(json) = old_store_key.decrypt(&value[9..], &[&value[..9], &path].concat()) {
            let path = String::from_utf8(path).unwrap();
            let is_old =
                records.contains_key(&path) || !String::from_utf8_lossy(&json).contains("\"ca.");
            assert!(
                is_old
                    && ["audit", "refusals", "presence"].contains(&path.split('/').nth(2).unwrap()),
                "{path}"
            );
        }
    }
    let old_key = from_value(records[&format!("/hearth/nodes/{}", text(&worker.status()["node_id"]))]["cluster_unlock_key"].clone());
    assert!(disk_key(&lab.envelope(&worker)["configuration"], &old_key.unwrap()).is_none());

    // The thief names a CA and keys of their own, in a succession that the old CA has signed.
    let anchor: hearth_pki::succession::Anchor =
        from_value(lab.envelope(&worker)["configuration"]["anchor"].clone()).unwrap();
    let (own_ca, own_recovery_key) =
        (Authority::generate(&domain).unwrap(), RecoveryKey::generate());
    let statement = Statement::new(
        Some(anchor.statement()),
        9,
        own_ca.certificate(),
        key.public(),
        &own_recovery_key.public(),
    );
    let mut forged = Succession::new(statement, &own_ca, Some(&ca));
    forged.sign_as_owner(&key);
    forged.sign_for_recovery(&own_recovery_key);
    let mut after = anchor.clone();
    after.follow(&[forged]);
    assert_eq!((&after, json!(anchor.cas().pins())), (&anchor, lab.pins_of("default")));

    // And then poses as a curator, at a member's address.
    [&a, &b, &worker].into_iter().for_each(Host::cut_power);
    let curator = certify(Subject::Curator { node: key.public().node_id(), epoch: 1 });
    let (listener, config) =
        (TcpListener::bind(a.address()).unwrap(), server_config(move || Some(curator.clone())));
    std::thread::spawn(move || {
        for tcp in listener.incoming().map(Result::unwrap) {
            let server = rustls::ServerConnection::new(Arc::clone(&config)).unwrap();
            // It hangs up on whoever has got through the handshake.
            let _ = rustls::StreamOwned::new(server, tcp).read(&mut [0]);
        }
    });
    worker.start();
    assert_eq!(worker.wait_reason(&["has been replaced"])["phase"], "joining");
    lab.gives_up("node list --timeout 2s", "has been replaced");
}

#[test]
fn an_admin_has_left() {
    let (lab, first) = Lab::with_cluster("");
    lab.add_user("alice", "admin");
    lab.json(
        "--context alice token create --auto-approve --role consensus --out alice-member.toml",
    );
    lab.json("--context alice user invite friend --role admin --out friend.toml");
    let before = lab.json("ca status")["ca_pin"].clone();
    let mut runbook = Runbook::open(&lab, "An admin has left");
    runbook.next(&first);
    lab.ctl_as("alice", "node list").fails(1, &["revoked"]);
    lab.ctl_as("friend", "login friend.toml").fails(1, &["revoked"]);
    let token = Simulated::token_in(&lab.path("alice-member.toml"));
    let refusal = block_on(Simulated::new(&lab, &first).present(token.expose())).unwrap_err();
    assert_eq!(refusal.reason, Reason::TokenRevoked);
    runbook.next(&first);
    assert_ne!(lab.json("ca status")["ca_pin"], before);
}
