mod causes;
mod credentials;
mod limited;

use hearth_client::Connection;
use hearth_model::Reason;
use hearth_pki::{Certificate, PrivateKey};
use hearth_proto::v1::WatchNodesRequest;
use serde_json::json;

use crate::harness::*;

#[test]
fn an_invitation_is_swapped_once_and_its_holder_learns_how_it_ended() {
    let (lab, _first) = Lab::with_cluster("");
    let invite = |name: &str, flags: &str| {
        lab.json(&format!("user invite {name} --role viewer --force --out {name}.toml {flags}"))
    };
    let copy = |from: &str, to: &str| std::fs::copy(lab.path(from), lab.path(to)).unwrap();
    invite("alice", "");
    copy("alice.toml", "replaced.toml");
    invite("alice", "");
    copy("alice.toml", "copy.toml");
    lab.ctl("login alice.toml").fails(1, &["--context NAME"]);
    lab.ctl_as("x", "login replaced.toml").fails(1, &["was revoked"]);
    assert_eq!(lab.json("--context alice login alice.toml")["role"], "viewer");
    assert!(!lab.path("alice.toml").exists());
    lab.ctl_as("x", "login copy.toml").fails(1, &["is spent"]);
    lab.ctl("user invite alice --role admin --out again.toml").fails(1, &["already a user"]);
    lab.ctl("user invite owner --role viewer --out again.toml").fails(2, &["owner rotate"]);
    lab.ctl("user invite bob --role viewer --out again.toml --certificate-lifetime 25h")
        .fails(2, &["24h"]);

    invite("bob", "--ttl 1s");
    invite("carol", "");
    lab.json("user revoke carol");
    let states = || {
        lab.json("user list")
            .as_array()
            .unwrap()
            .iter()
            .map(|user| user["state"].clone())
            .collect::<Vec<_>>()
    };
    eventually(states, |states| *states == ["active", "expired", "revoked"]);
    lab.ctl_as("x", "login bob.toml").fails(1, &["expired at"]);
    lab.ctl_as("x", "login carol.toml").fails(1, &["was revoked at"]);
    let mut guess = hearth_nodefile::Invitation::load(&lab.path("copy.toml")).unwrap();
    guess.secret = hearth_pki::generate_token();
    let answers = ["alice", "bob", "carol", "nobody"].map(|name| {
        guess.user = name.parse().unwrap();
        std::fs::write(lab.path("guess.toml"), guess.to_toml()).unwrap();
        lab.ctl_as("x", "login guess.toml").fails(1, &["does not know"]).stderr
    });
    assert!(answers.iter().all(|answer| *answer == answers[0]));
}

#[test]
fn a_login_that_is_cut_off_at_any_step_can_be_repeated() {
    let (lab, _first) = Lab::with_cluster("");
    let login = |name: &str| {
        lab.json(&format!("user invite {name} --role viewer --out {name}.toml"));
        lab.ctl_command(&format!("--context {name} login {name}.toml"))
    };
    run(login("model").env("HEARTH_TEST_TRACE", lab.path("trace"))).succeeds();
    let trace = std::fs::read_to_string(lab.path("trace")).unwrap();
    assert!(trace.contains("reply Login") && trace.contains("write client.pem"));
    for (index, point) in trace.lines().enumerate() {
        let name = format!("user-{index}");
        assert_eq!(run(login(&name).env("HEARTH_TEST_CRASH", point)).code, None, "{point}");
        if lab.path(&format!("{name}.toml")).exists() {
            lab.ctl_as(&name, &format!("login {name}.toml")).succeeds();
        }
        assert_eq!(lab.json(&format!("--context {name} cluster status"))["user"], name, "{point}");
    }
}

#[test]
fn a_certificate_renews_after_a_holiday_until_its_user_is_revoked() {
    let (lab, first) = Lab::with_cluster("");
    lab.add_user("alice", "operator --certificate-lifetime 5s");
    let validity = || {
        let pem = std::fs::read(lab.path("contexts/alice/client.pem")).unwrap();
        Certificate::all_from_pem(&pem).unwrap()[0].claims().unwrap().validity
    };
    let old = validity();
    assert_eq!(old.lifetime().as_secs(), 5);
    eventually(jiff::Timestamp::now, |now| *now > old.expires);
    lab.ctl_as("alice", "node list").succeeds();
    assert!(validity().issued >= old.expires);

    lab.add_user("bob", "viewer");
    lab.copy_context("bob", "stolen", "ca.pem client.key client.pem context.json");
    let follower = Stream::start(lab.ctl_command("--context bob -o json audit --follow"));
    follower.until(|entry| entry["actor"] == "bob");
    block_on(async {
        let client = lab.client(&first, Some(lab.credentials_of("bob").1));
        let watch = async |curator: Connection| {
            curator.nodes().watch_nodes(WatchNodesRequest::default()).await
        };
        let mut nodes = client.call("WatchNodes", watch).await.unwrap();
        assert!(client.next(&mut nodes).await.unwrap().synced);
        lab.json("user revoke bob");
        assert_eq!(client.next(&mut nodes).await.unwrap_err().reason, Reason::Revoked);
    });
    follower.until(|entry| entry["error"]["code"] == "revoked");
    lab.ctl_as("bob", "node list").fails(1, &["bob was revoked at"]);

    // A new invitation brings no old key back, also in the same context.
    lab.add_user("bob", "admin");
    lab.ctl_as("bob", "user list").succeeds();
    lab.ctl_as("stolen", "node list").fails(1, &["revoked"]);
}

#[test]
fn no_one_grants_more_than_they_have() {
    let (lab, first) = Lab::with_cluster("");
    lab.add_user("op", "operator");
    lab.add_user("root", "admin");
    let pending = |flags: &str| {
        let node = Simulated::new(&lab, &first);
        block_on(node.present(text(&lab.json(&format!("token create {flags}"))["token"]))).unwrap();
        node.id()
    };
    let (worker, member) = (pending(""), pending("--role consensus"));
    let host = |name: &str, key: &PrivateKey, roles: &str| {
        let record =
            format!("[[host]]\nname = 'h'\npublic_key = '{}'\nroles = [{roles}]", key.public());
        std::fs::write(lab.path(name), record).unwrap();
    };
    let key = PrivateKey::generate();
    host("member-host.toml", &key, "'consensus'");
    host("worker-host.toml", &key, "");
    let denied = |words: &str| {
        drop(lab.ctl_as("op", &format!("--yes {words}")).fails(1, &["needs the role admin"]))
    };
    denied("host apply member-host.toml");

    lab.json("host apply member-host.toml");
    lab.json("registration create members --role consensus");
    let token = lab.json("token create --role consensus --ttl 1s --out member.toml");
    lab.json("token create --out forged.toml");
    let forged = std::fs::read_to_string(lab.path("forged.toml"))
        .unwrap()
        .replace("{ ttl", "{ roles = ['consensus'], ttl");
    let forgotten = forged.replace(
        Simulated::token_in(&lab.path("forged.toml")).expose(),
        hearth_pki::generate_token().expose(),
    );
    std::fs::write(lab.path("forged.toml"), forgotten).unwrap();
    for words in [
        "token create --role consensus",
        "token refresh member.toml",
        &format!("token revoke {}", text(&token["id"])),
        "token refresh forged.toml",
        "registration create mine --role consensus",
        "registration create members",
        "registration show members",
        "registration renew members",
        "registration rotate members",
        "registration delete members",
        "host apply worker-host.toml",
        "host delete h",
        &format!("node role add consensus {worker}"),
        &format!("node approve {worker} {member}"),
        &format!("node resume {member}"),
        "node role remove consensus node-1",
        "node decommission node-1",
        "node reseal node-1 --next-boot",
        "user invite friend --role viewer --out friend.toml",
        "cluster configure --set tpm=disabled",
        "backup create --out backup.age",
    ] {
        denied(words);
    }
    assert_eq!(lab.json(&format!("node describe {worker}"))["state"], "new");
    for verb in ["approve", "role add gpu", "suspend", "resume", "decommission", "delete"] {
        assert_eq!(
            lab.json(&format!("--context op --yes node {verb} {worker}"))["changed"],
            json!(true)
        );
    }
    lab.ctl_as("root", &format!("node approve {member}")).succeeds();
    lab.ctl_as("root", "token refresh forged.toml").fails(1, &["never takes a file's word"]);
    lab.ctl_as("root", "--yes owner rotate").fails(1, &["no owner key"]);
    lab.ctl_as("root", "--yes recovery rotate --recovery-key contexts/default/recovery.key")
        .fails(1, &["only the owner"]);
    lab.ctl_as("root", "user revoke owner").fails(2, &["owner rotate"]);
}
