//! Who may call what.

mod first_minute;
mod names;
mod selectors;

use std::collections::BTreeSet;
use std::process::Command;

use hearth_client::{Client, Connection};
use hearth_model::{Reason, Refusal};
use hearth_pki::tls::Credential;
use hearth_pki::{Authority, PrivateKey, Subject, Validity};
use hearth_proto::v1::{
    AttendRequest, CertifyServiceRequest, FetchServiceRequest, JoinRequest, RegisterRequest, Report,
};
use prost::Message;
use tokio_stream::StreamExt;
use tonic::Request;

use crate::harness::*;

/// Written out again here, so that a change of a `.proto` file's rights must be made twice.
const RIGHTS: &[(&str, &[&str])] = &[
    ("GetInfo GetSuccessions", &["anyone"]),
    ("DraftSuccession AddSuccession ListNodeKeys AddRestoreKeys", &["owner key"]),
    ("GetRotation", VIEWERS),
    ("ConfigureNetwork ExportDocuments", ADMINS),
    ("PlanDocuments ReadStoredLogs InspectNode", VIEWERS),
    ("ApplyDocuments LabelNodes", OPERATORS),
    ("SendLogs", &["node"]),
    ("ReplaceUnlockKey", &["node"]),
    ("Register", &["new key", "join key", "revoked user's key"]),
    ("WatchApproval Commit Join", &["join key"]),
    ("RenewCertificate ProveNodeKey", &["join key", "node"]),
    ("Attend Attest FetchRoster ConfirmRoster HandOverNodes", &["node"]),
    ("FetchService CertifyService", &["node"]),
    ("LocateArtifact ReadArtifact CheckReader FindUnused ReadShared", &["node"]),
    ("ListArtifacts", VIEWERS),
    ("PushArtifact PushChunks DeleteArtifact", ADMINS),
    ("Relay", &["member"]),
    ("ListServices ReadLogs GetTree ListClocks", VIEWERS),
    ("ApplyService DeleteService", ADMINS),
    ("ShowService ListOffline ListLinks", VIEWERS),
    ("LimitLink RemoveLink", ADMINS),
    ("DeclareService RollBackService RestartService RunJob AllowOffline RemoveOffline", ADMINS),
    ("FindPeers FetchOfflineGrant ReportOffline", &["node"]),
    // Only a neighbour of the node that is asked, which a member never has.
    ("AskNeighbour", &[]),
    ("GetKubernetes CertifyKubernetesUser", VIEWERS),
    ("EnableKubernetes UpgradeKubernetes DisableKubernetes", ADMINS),
    ("RestoreKubernetes ImportKubernetesImage", ADMINS),
    ("CertifyKubernetesNode WatchKubernetesNodes RecordKubernetesMembers", &["node"]),
    ("ListUpdates", VIEWERS),
    ("PauseUpdate", OPERATORS),
    ("StartUpdate ResumeUpdate CancelUpdate", ADMINS),
    ("GetChallenge", &["new key", "join key", "node", "revoked user's key"]),
    ("ReportLock", &["new key", "revoked user's key"]),
    ("DescribeLock ProveTpm Deliver", &["anyone"]),
    ("GetRecoveryQuestion DescribeMachine ProveMachineTpm", &["anyone"]),
    ("StartRecovery GetRecoveryOutcome", &["anyone"]),
    ("ListTrust ListPolicies", VIEWERS),
    ("Reseal GetLock Unlock", OPERATORS),
    ("AddTrust RemoveTrust AddPolicy RemovePolicy ForgetTpm", ADMINS),
    ("ProveClaim IssueOwnerCertificate RotateRecoveryKey", &["owner key"]),
    ("GetRecoveryChallenge RotateOwnerKey", &["new key", "owner key", "revoked user's key"]),
    ("Login", &["new key", "user's key", "revoked user's key"]),
    ("RenewUserCertificate", &["user's key"]),
    ("GetStatus GetConfig ListNodes WatchNodes GetNodes ReadAudit", VIEWERS),
    ("ListTokens ListRegistrations ListHosts ListUsers ListCredentials", VIEWERS),
    ("ApproveNodes LabelNode AddRole RemoveRole", OPERATORS),
    ("SuspendNodes ResumeNodes DecommissionNodes DeleteNodes", OPERATORS),
    ("RebootNode PowerOffNode", OPERATORS),
    ("CreateToken RefreshToken RevokeToken ApplyHosts DeleteHost", OPERATORS),
    ("CreateRegistration GetRegistration DeleteRegistration", OPERATORS),
    ("RenewRegistration RotateRegistration", OPERATORS),
    ("Configure CreateBackup RepairRecord InviteUser RevokeUser KeepCredentials", ADMINS),
    ("InviteWithRights SetRights", ADMINS),
    ("GetSsoProvider LoginWithSso", &["new key", "user's key", "revoked user's key"]),
    ("ListGroups", VIEWERS),
    ("GrantGroup RevokeGroup ReadmitUser", ADMINS),
];
/// What these may call beyond their row in [`RIGHTS`]. A deployer also has a viewer's rows.
const MACHINES: [(&str, &str); 2] = [
    (
        "deployer",
        "PushArtifact PushChunks DeleteArtifact ApplyService DeclareService DeleteService RollBackService RestartService RunJob ApplyDocuments",
    ),
    ("backup", "GetStatus CreateBackup"),
];
/// What an operator loses by a selector. `selectors` tries all the others.
const WHOLE_CLUSTER: &str = "AddRole CertifyKubernetesUser ListCredentials ListGroups ListLinks ListOffline ListPolicies ListTrust ListUpdates ListUsers PauseUpdate";
const VIEWERS: &[&str] = &["viewer", "operator", "admin", "owner"];
const OPERATORS: &[&str] = &["operator", "admin", "owner"];
const ADMINS: &[&str] = &["admin", "owner"];

#[test]
fn every_method_is_refused_to_every_caller_that_it_does_not_name() {
    let (lab, first) = Lab::with_cluster("");
    for (name, role) in [
        ("viewer", "viewer"),
        ("operator", "operator"),
        ("admin", "admin"),
        ("revoked", "admin"),
        ("limited", "operator -l site=a"),
        ("deployer", "deployer"),
        ("backup", "backup"),
    ] {
        lab.add_user(name, role);
    }
    lab.json("user revoke revoked");
    block_on(async {
        let (node, gone) = (Simulated::new(&lab, &first), Simulated::new(&lab, &first));
        let self_signed = |key: &PrivateKey| Some(Credential::self_signed(key).unwrap());
        let worker = node.enrol(&lab).await;
        let service = service_credential(&lab, &lab.client(&first, Some(worker.clone()))).await;
        let callers = [
            ("anonymous", None),
            ("new key", self_signed(&PrivateKey::generate())),
            ("join key", self_signed(&node.join_key)),
            ("owner key", self_signed(&lab.key("owner.key"))),
            ("node", Some(worker)),
            ("owner", Some(lab.user_credential())),
            ("viewer", Some(lab.credentials_of("viewer").1)),
            ("operator", Some(lab.credentials_of("operator").1)),
            ("admin", Some(lab.credentials_of("admin").1)),
            ("limited", Some(lab.credentials_of("limited").1)),
            ("deployer", Some(lab.credentials_of("deployer").1)),
            ("backup", Some(lab.credentials_of("backup").1)),
            ("user's key", self_signed(&lab.credentials_of("admin").0)),
            ("revoked user", Some(lab.credentials_of("revoked").1)),
            ("revoked user's key", self_signed(&lab.credentials_of("revoked").0)),
            ("service", Some(service)),
            ("another CA's owner", Some(foreign_owner())),
            ("decommissioned node", Some(gone.enrol(&lab).await)),
            ("decommissioned join key", self_signed(&gone.join_key)),
        ];
        lab.json(&format!("node decommission --yes {}", gone.id()));

        let paths = methods();
        assert!(hearth_proto::declared_access().values().all(|access| !access.action.is_empty()));
        assert_eq!(paths.len(), RIGHTS.iter().flat_map(|(names, _)| names.split(' ')).count());
        for (number, (kind, credential)) in (1..).zip(callers) {
            // One address may fail only 1,200 times a minute, and a restart forgets the count.
            if number % (1000 / paths.len()) == 0 {
                first.kill();
                first.start();
                first.wait_well();
            }
            let client = lab.client(&first, credential);
            for path in &paths {
                let is_in =
                    |names: &str| names.split(' ').any(|name| path.ends_with(&format!("/{name}")));
                let rights = RIGHTS.iter().find(|(names, _)| is_in(names));
                let allowed = rights.unwrap_or_else(|| panic!("{path} is not in RIGHTS")).1;
                let outcome = call_empty(&client, path).await;
                // An empty request has no labels, so this is past the check of who may call.
                let outcome = outcome.or_else(|refusal| {
                    if refusal.message.contains("cannot admit") { Ok(()) } else { Err(refusal) }
                });
                let is_refused = outcome.as_ref().is_err_and(|refusal| {
                    matches!(
                        refusal.reason,
                        Reason::NotAllowed
                            | Reason::UnknownKey
                            | Reason::Decommissioned
                            | Reason::Revoked
                    )
                });
                let is_named = allowed.contains(&kind)
                    || allowed == ["anyone"]
                    || kind == "limited" && allowed.contains(&"operator") && !is_in(WHOLE_CLUSTER)
                    || kind == "deployer" && allowed.contains(&"viewer")
                    || MACHINES.iter().any(|(role, names)| *role == kind && is_in(names));
                assert_eq!(is_refused, !is_named, "{kind} calling {path}: {outcome:?}");
            }
            let undeclared = call_empty(&client, "/hearth.v1.NodeService/Undeclared").await;
            assert_eq!(undeclared.unwrap_err().reason, Reason::NotAllowed);
        }
    });
}

#[test]
fn a_node_cannot_take_what_is_another_nodes() {
    let (lab, first) = Lab::with_cluster("");
    let token = Simulated::token_in(&lab.token_file("--auto-approve"));
    block_on(async {
        let (victim, mut thief) = (Simulated::new(&lab, &first), Simulated::new(&lab, &first));
        victim.enrol(&lab).await;

        // Another's node key, which it cannot prove.
        let request = RegisterRequest {
            node_key: victim.node_key.public().as_bytes().into(),
            ..thief.request(&token)
        };
        assert_eq!(thief.send(request).await.unwrap_err().reason, Reason::NotAllowed);

        // The same name gets it a record and a key of its own.
        let certificate =
            thief.send(thief.request(&token)).await.and(thief.commit().await).unwrap();
        assert_eq!(
            certificate.claims().unwrap().subject,
            Subject::Node(thief.join_key.public().node_id())
        );
        assert_eq!(join(&thief.client).await.unwrap(), thief.unlock_key);

        // Not even the join key itself replaces the node key or the unlock key.
        thief.client = victim.client.clone();
        assert_eq!(thief.send(thief.request(&token)).await.unwrap_err().reason, Reason::Conflict);
        assert_eq!(thief.commit().await.unwrap_err().reason, Reason::Conflict);
        assert_eq!(join(&victim.client).await.unwrap(), victim.unlock_key);

        // The node key is no join key.
        let client = lab.client(&first, Some(Credential::self_signed(&victim.node_key).unwrap()));
        assert_eq!(join(&client).await.unwrap_err().reason, Reason::UnknownKey);
    });
}

#[test]
fn a_node_that_is_not_approved_gets_nothing() {
    let (lab, first) = Lab::with_cluster("");
    block_on(async {
        let node = Simulated::new(&lab, &first);
        node.send(node.request(&Simulated::token_in(&lab.token_file("")))).await.unwrap();
        assert_eq!(node.commit().await.unwrap_err().reason, Reason::Conflict);
        assert_eq!(join(&node.client).await.unwrap_err().reason, Reason::Conflict);
    });
}

/// curl stands for any gRPC client that has only the context's files.
#[test]
fn health_reflection_and_calls_work_with_the_contexts_files() {
    let (lab, first) = Lab::with_cluster("");
    let curl = |path: &str, message: Vec<u8>| {
        let length = u32::try_from(message.len()).unwrap().to_be_bytes();
        std::fs::write(lab.path("request"), [&[0], &length[..], &message].concat()).unwrap();
        let mut curl = Command::new("curl");
        curl.current_dir(lab.context_file("")).args([
            "-qsS",
            "--http2",
            "--noproxy",
            "*",
            "-D-",
            "-o-",
        ]);
        curl.args(["--cacert", "ca.pem", "--cert", "client.pem", "--key", "client.key"]);
        curl.args([
            "--connect-to",
            &format!("::{}", first.address()),
            "-H",
            "content-type: application/grpc",
        ]);
        curl.args(["--data-binary", &format!("@{}", lab.path("request").display())]);
        run(curl.arg(format!("https://hearth.internal{path}"))).succeeds().stdout
    };
    assert_mentions(
        &curl("/grpc.health.v1.Health/Check", vec![]),
        &["\u{8}\u{1}", "grpc-status: 0"],
    );
    assert_mentions(
        &curl("/hearth.v1.NodeService/ListNodes", vec![]),
        &["node-1", "grpc-status: 0"],
    );
    let list = tonic_reflection::pb::v1::ServerReflectionRequest {
        host: String::new(),
        message_request: Some(
            tonic_reflection::pb::v1::server_reflection_request::MessageRequest::ListServices(
                String::new(),
            ),
        ),
    };
    for version in ["v1", "v1alpha"] {
        let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        assert_mentions(
            &curl(&path, list.encode_to_vec()),
            &["hearth.v1.NodeService", "grpc.health.v1.Health"],
        );
    }
}

fn methods() -> BTreeSet<String> {
    let mut paths = BTreeSet::new();
    for file in prost_types::FileDescriptorSet::decode(hearth_proto::DESCRIPTOR).unwrap().file {
        for service in &file.service {
            paths.extend(
                service.method.iter().map(|method| {
                    format!("/{}.{}/{}", file.package(), service.name(), method.name())
                }),
            );
        }
    }
    paths
}

/// Sends any method one empty message, and reads none of the answer.
async fn call_empty(client: &Client, path: &str) -> Result<(), Refusal> {
    let call = async |curator: Connection| {
        let mut grpc = tonic::client::Grpc::new(curator.channel);
        grpc.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        grpc.server_streaming(Request::new(()), path.parse().unwrap(), codec).await
    };
    client.call(path, call).await.map(drop)
}

async fn join(client: &Client) -> Result<Vec<u8>, Refusal> {
    let joined =
        client.call("Join", async |curator| curator.enrolment().join(JoinRequest::default()).await);
    Ok(joined.await?.cluster_unlock_key)
}

/// Of a service that has the owner's name.
async fn service_credential(lab: &Lab, node: &Client) -> Credential {
    lab.json("node label simulated serves=yes");
    lab.apply("name = 'owner'\nselector = 'serves'\ncommand = ['true']");
    let key = PrivateKey::generate();
    let attend = async |curator: Connection| {
        let report = Report { address: "127.0.0.1:1".into(), ..Default::default() };
        let first = tokio_stream::once(AttendRequest { report: Some(report), answer: None });
        curator.presence().attend(first.chain(tokio_stream::pending())).await
    };
    let mut stream = node.call("Attend", attend).await.unwrap();
    while node.next(&mut stream).await.unwrap().assignment.unwrap().services.is_empty() {}
    let request =
        CertifyServiceRequest { name: "owner".into(), public_key: key.public().as_bytes().into() };
    let certify =
        async |curator: Connection| curator.services().certify_service(request.clone()).await;
    let der = node.call("CertifyService", certify).await.unwrap().certificate.unwrap().der;
    Credential::new(&key, [&der.as_slice().try_into().unwrap()]).unwrap()
}

fn foreign_owner() -> Credential {
    let (domain, key) = (Default::default(), PrivateKey::generate());
    let subject = Subject::User { name: hearth_model::UserName::owner(), generation: 1 };
    let validity = Validity::starting(jiff::Timestamp::now(), std::time::Duration::from_hours(1));
    let certificate =
        Authority::generate(&domain).unwrap().issue(&domain, &subject, &key.public(), validity);
    Credential::new(&key, [&certificate.unwrap()]).unwrap()
}

#[test]
fn a_worker_gets_no_roster_no_store_key_and_nothing_of_anothers_service() {
    let (lab, first) = Lab::with_cluster("");
    lab.apply("name = 'db'\nrole = 'consensus'\ncommand = ['sleep', '1d']\nhealthy_after = '0s'");
    lab.wait_rollout("db", "complete");
    block_on(async {
        let client = lab.client(&first, Some(Simulated::new(&lab, &first).enrol(&lab).await));
        let fetch = async |curator: Connection| {
            curator.membership().fetch_roster(hearth_proto::v1::FetchRosterRequest {}).await
        };
        assert!(client.call("FetchRoster", fetch).await.unwrap().membership.is_none());

        let fetch = async |curator: Connection| {
            curator
                .services()
                .fetch_service(FetchServiceRequest { name: "db".into(), ..Default::default() })
                .await
        };
        assert_eq!(
            client.call("FetchService", fetch).await.err().unwrap().reason,
            Reason::NotFound
        );
        let public_key = PrivateKey::generate().public().as_bytes().to_vec();
        let request = CertifyServiceRequest { name: "db".into(), public_key };
        let certify =
            async |curator: Connection| curator.services().certify_service(request.clone()).await;
        assert_eq!(
            client.call("CertifyService", certify).await.unwrap_err().reason,
            Reason::NotFound
        );
    });
}
