//! Evidence that tpm2-tools has made, good and bad, and ours as tpm2-tools sees it.

use std::process::Command;

use data_encoding::HEXLOWER;
use hearth_attest::Nonce;
use hearth_client::{Client, Connection};
use hearth_model::{Reason, Refusal};
use hearth_pki::tls::Credential;
use hearth_proto::to_refusal;
use hearth_proto::v1::{
    Challenge, CommitRequest, DescribeLockRequest, Evidence, GetChallengeRequest, JoinRequest,
    ProveTpmRequest, RegisterRequest,
};

use crate::harness::*;

const P256: &str = "ecc256:ecdsa-sha256:null";

#[test]
fn the_tools_evidence_is_accepted_and_each_forgery_is_refused_and_recorded() {
    let (lab, first) = Lab::with_cluster("--attestation enforce");
    let (own, other) = (lab.host(), lab.host());
    let (key, stranger) =
        (own.tool_key("ak", P256, "|restricted"), other.tool_key("ak", P256, "|restricted"));
    let loose = own.tool_key("loose", P256, "");
    let token = Simulated::token_in(&lab.token_file("--auto-approve"));
    let refused = |outcome: Result<(), Refusal>, action: &str, words: &str| {
        let refusal = outcome.unwrap_err();
        assert_eq!(refusal.reason, Reason::AttestationFailed, "{refusal}");
        assert_mentions(&refusal.message, &[words]);
        lab.wait_audited(action, "refused", words);
    };
    block_on(async {
        let register = async |node: &Simulated, curator: &Connection, evidence| {
            let (node_key_proof, tpm_usage) =
                (curator.binding.prove_key(&node.node_key), "present-and-used".into());
            let request =
                RegisterRequest { evidence, node_key_proof, tpm_usage, ..node.request(&token) };
            curator.enrolment().register(request).await.map(drop).map_err(to_refusal)
        };
        for algorithm in ["rsa2048:rsassa-sha256:null", "ecc384:ecdsa-sha384:null"] {
            let (node, key) =
                (Simulated::new(&lab, &first), own.tool_key("another", algorithm, "|restricted"));
            let curator = connect(&node.client).await;
            register(&node, &curator, Some(key.answer(&key.challenge(&curator).await, &curator)))
                .await
                .unwrap();
        }

        let node = Simulated::new(&lab, &first);
        let curator = connect(&node.client).await;
        refused(register(&node, &curator, None).await, "node.register", "no quote");
        let evidence = loose.answer(&loose.challenge(&curator).await, &curator);
        refused(
            register(&node, &curator, Some(evidence)).await,
            "node.register",
            "is not restricted",
        );
        let borrowed =
            GetChallengeRequest { endorsements: key.request().endorsements, ..stranger.request() };
        let challenge = curator
            .attestation()
            .get_challenge(borrowed)
            .await
            .unwrap()
            .into_inner()
            .challenge
            .unwrap();
        refused(
            register(&node, &curator, Some(stranger.quote(&challenge, &curator))).await,
            "node.register",
            "did not open the credential",
        );
        register(&node, &curator, Some(key.answer(&key.challenge(&curator).await, &curator)))
            .await
            .unwrap();
        assert_eq!(
            lab.json(&format!("node describe {}", node.id()))["tpm"]["ek_hash"],
            own.ek_hash("rsa")
        );
        assert_eq!(node.commit().await.unwrap_err().reason, Reason::AttestationFailed);

        let curator = connect(&node.client).await;
        let evidence = Some(key.answer(&key.challenge(&curator).await, &curator));
        curator
            .enrolment()
            .commit(CommitRequest { cluster_unlock_key: node.unlock_key.into(), evidence })
            .await
            .unwrap();
        let join = async |curator: &Connection, evidence: &Evidence| {
            let joined = curator
                .enrolment()
                .join(JoinRequest { evidence: Some(evidence.clone()), ..Default::default() })
                .await;
            joined
                .map(|joined| assert_eq!(joined.get_ref().cluster_unlock_key, node.unlock_key))
                .map_err(to_refusal)
        };
        let good = key.answer(&key.challenge(&curator).await, &curator);
        join(&curator, &good).await.unwrap();
        refused(join(&curator, &good).await, "node.join", "is replayed");
        key.challenge(&curator).await;
        refused(join(&curator, &good).await, "node.join", "is replayed");

        let elsewhere = connect(&node.client).await;
        let relayed = key.answer(&key.challenge(&elsewhere).await, &curator);
        refused(join(&elsewhere, &relayed).await, "node.join", "made for another connection");
        let foreign = stranger.quote(&key.challenge(&curator).await, &curator);
        refused(join(&curator, &foreign).await, "node.join", "it is from another TPM");
        let mut lying = key.answer(&key.challenge(&curator).await, &curator);
        lying.pcrs.insert(7, "ab".repeat(32));
        refused(join(&curator, &lying).await, "node.join", "do not match the quoted digest");
        let few = Challenge { pcrs: vec![0], ..key.challenge(&curator).await };
        refused(
            join(&curator, &key.answer(&few, &curator)).await,
            "node.join",
            "not of the PCRs that were asked for",
        );

        // A real node's join key, on a machine with a good TPM of its own.
        let join_key =
            serde_json::from_value(lab.envelope(&first)["configuration"]["join_key"].clone())
                .unwrap();
        let copy =
            connect(&lab.client(&first, Some(Credential::self_signed(&join_key).unwrap()))).await;
        let evidence = stranger.answer(&stranger.challenge(&copy).await, &copy);
        refused(join(&copy, &evidence).await, "node.join", "copied to another machine");
        assert_eq!(lab.node(&first)["attested"], true);
    });
}

#[test]
fn tpm2_checkquote_accepts_our_quotes() {
    let (_lab, host) = Lab::with_cluster("");
    host.update_firmware(7);
    host.start();
    host.wait_phase("locked");
    let data = block_on(async {
        let (binding, mut node) = hearth_client::dial_locked(&host.address().into()).await.unwrap();
        let nonce = Nonce::generate();
        let challenge =
            Some(Challenge { nonce: nonce.0.into(), pcrs: vec![0, 7], ..Default::default() });
        let evidence = node
            .prove_tpm(ProveTpmRequest { challenge })
            .await
            .unwrap()
            .into_inner()
            .evidence
            .unwrap();
        let lock =
            node.describe_lock(DescribeLockRequest {}).await.unwrap().into_inner().lock.unwrap();
        host.write("ak.pub", &lock.attestation_key);
        host.write("quote", &evidence.quote);
        host.write("signature", &evidence.signature);
        HEXLOWER.encode(&nonce.qualifying_data(&binding))
    });
    host.kill();
    host.write("ak.pem", host.tpm2("print -t TPMT_PUBLIC -f pem ak.pub").as_bytes());
    host.tpm2("pcrread sha256:0,7 -o values");
    let check = |data: &str| {
        let words = format!(
            "checkquote -u ak.pem -m quote -s signature -f values -l sha256:0,7 -g sha256 -q {data}"
        );
        run(Command::new("tpm2").current_dir(host.dir()).args(words.split(' '))).code
    };
    assert_eq!((check(&data), check(&"00".repeat(32))), (Some(0), Some(1)));
}

/// A new connection, on which to make several calls.
async fn connect(client: &Client) -> Connection {
    client.disconnect();
    client.call("Connect", async |curator| Ok(tonic::Response::new(curator))).await.unwrap()
}
