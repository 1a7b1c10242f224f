//! A server that is not the cluster's curator is told nothing.

use std::io::Read;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use hearth_model::Reason;
use hearth_pki::tls::{Credential, server_config};
use hearth_pki::{Authority, Certificate, PrivateKey, Subject, Validity};

use crate::harness::*;

#[test]
fn an_impostor_receives_not_one_byte() {
    let (lab, first) = Lab::with_cluster("");
    let (file, joining) = (lab.token_file(""), lab.worker());
    let (pending, blank) = (lab.host(), lab.host());
    pending.start_from(&file);
    pending.wait_phase("awaiting-approval");
    lab.json(&format!("node approve {}", joining.name()));
    let ca = Certificate::all_from_pem(&std::fs::read(lab.context_file("ca.pem")).unwrap())
        .unwrap()
        .remove(0);
    let worker = Simulated::new(&lab, &first);
    let certificate = block_on(async {
        worker.enrol(&lab).await;
        worker.commit().await.unwrap()
    });
    let (other_ca, other_curator) = other_cluster(&worker.node_key);
    let disguises = [
        (vec![&certificate, &ca], "runs no curator"),
        (vec![&other_curator, &other_ca], "another cluster"),
        (vec![&other_curator, &ca], "not from the CA"),
    ];
    [&first, &joining, &pending].into_iter().for_each(Host::kill);

    let worn = Arc::new(Mutex::new(None));
    let heard = impersonate(&first, worn.clone());
    for (chain, words) in disguises {
        *worn.lock().unwrap() = Some(Credential::new(&worker.node_key, chain).unwrap());
        for host in [&blank, &pending, &joining] {
            host.start_from(&file);
            host.wait_reason(&[words]);
            host.kill();
        }
        lab.gives_up("token create --timeout 2s", words);
    }
    let heard = eventually(|| heard.lock().unwrap().clone(), |heard| heard.len() >= 12);
    assert!(heard.iter().all(Vec::is_empty), "{heard:?}");
    assert!(blank.fingerprint().is_empty());
}

#[test]
fn another_owners_cluster_is_not_claimed() {
    let (lab, first) = Lab::with_cluster("");
    lab.json("init --context other --out other.toml");
    let claim = format!("takeownership --context other --endpoint {}", first.address());
    let pin = lab.json("cluster status")["ca_pin"].clone();
    lab.ctl(&claim).fails(1, &["not the cluster's owner key"]);
    lab.ctl(&format!("{claim} --ca-pin {}", text(&pin))).fails(1, &["not the cluster's owner key"]);

    // A cluster that was made with the owner's public key, but without the claim secret.
    std::fs::copy(lab.context_file("owner.key"), lab.path("contexts/other/owner.key")).unwrap();
    lab.ctl(&claim).fails(1, &["does not know this claim secret"]);
    assert!(!lab.path("contexts/other/ca.pem").exists());
}

#[test]
fn the_claim_secret_is_never_sent() {
    let lab = Lab::new();
    let (host, key) = (lab.host_off(), PrivateKey::generate());
    lab.init("");
    let (ca, curator) = other_cluster(&key);
    let heard = impersonate(
        &host,
        Arc::new(Mutex::new(Some(Credential::new(&key, [&curator, &ca]).unwrap()))),
    );
    // Its time can run out before it has said anything.
    let claim = || {
        lab.gives_up(
            &format!("takeownership --timeout 3s --endpoint {}", host.address()),
            "gave up",
        );
        heard.lock().unwrap().concat()
    };
    let heard = eventually(claim, |heard| !heard.is_empty());
    let secret = std::fs::read_to_string(lab.context_file("claim.secret")).unwrap();
    assert_eq!(memchr::memmem::find(&heard, secret.trim().as_bytes()), None);
    assert!(!lab.context_file("ca.pem").exists());
}

/// A CA, and a curator's certificate from it.
fn other_cluster(key: &PrivateKey) -> (Certificate, Certificate) {
    let domain = Default::default();
    let authority = Authority::generate(&domain).unwrap();
    let subject = Subject::Curator { node: key.public().node_id(), epoch: 1 };
    let validity = Validity::starting(jiff::Timestamp::now(), std::time::Duration::from_hours(1));
    (
        authority.certificate().clone(),
        authority.issue(&domain, &subject, &key.public(), validity).unwrap(),
    )
}

/// Answers TLS at a stopped host's address, and keeps what each connection sends inside it.
fn impersonate(host: &Host, worn: Arc<Mutex<Option<Credential>>>) -> Arc<Mutex<Vec<Vec<u8>>>> {
    let (listener, heard) =
        (TcpListener::bind(host.address()).unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (config, log) = (server_config(move || worn.lock().unwrap().clone()), heard.clone());
    std::thread::spawn(move || {
        for tcp in listener.incoming().map(Result::unwrap) {
            let mut said = Vec::new();
            // However the connection ends, what came before is in `said`.
            let _ = rustls::StreamOwned::new(
                rustls::ServerConnection::new(config.clone()).unwrap(),
                tcp,
            )
            .read_to_end(&mut said);
            log.lock().unwrap().push(said);
        }
    });
    heard
}

#[test]
fn a_join_key_counts_as_the_node_only_with_the_node_key() {
    let (lab, first) = Lab::with_cluster("");
    block_on(async {
        let node = Simulated::new(&lab, &first);
        let prove = async |key: &hearth_pki::PrivateKey| {
            let call = node.client.call("ProveNodeKey", async |curator| {
                let request = hearth_proto::v1::ProveNodeKeyRequest {
                    node_key_proof: curator.binding.prove_key(key),
                };
                curator.enrolment().prove_node_key(request).await
            });
            call.await.map(drop).map_err(|refusal| refusal.reason)
        };
        let act = async || {
            let call = node.client.call("FetchRoster", async |curator| {
                curator.membership().fetch_roster(hearth_proto::v1::FetchRosterRequest {}).await
            });
            call.await.map(drop).map_err(|refusal| refusal.reason)
        };
        node.present(Simulated::token_in(&lab.token_file("--auto-approve")).expose())
            .await
            .unwrap();
        assert_eq!(prove(&node.node_key).await, Err(Reason::Conflict));
        node.commit().await.unwrap();
        assert_eq!(
            (prove(&node.join_key).await, act().await),
            (Err(Reason::NotAllowed), Err(Reason::NotAllowed))
        );
        assert_eq!((prove(&node.node_key).await, act().await), (Ok(()), Ok(())));
        lab.json("node suspend simulated");
        assert_eq!(act().await, Err(Reason::Suspended));
        lab.json("node resume simulated");
        node.client.disconnect();
        assert_eq!(act().await, Err(Reason::NotAllowed));
    });
}
