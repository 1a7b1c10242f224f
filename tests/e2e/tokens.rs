use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use hearth_model::{Reason, Token};
use serde_json::json;

use crate::harness::*;

#[test]
fn fifty_machines_race_for_ten_uses_across_three_curators() {
    let (lab, curators) = Lab::with_members::<3>(3, "");
    let token = lab.json("token create --uses 10");
    let jwt = lab.json("registration create fleet --uses 10");
    for credential in [token, jwt] {
        let outcomes = block_on(async {
            let mut racers = tokio::task::JoinSet::new();
            for index in 0..50 {
                let (mut node, ticket) = (
                    Simulated::new(&lab, &curators[index % 3]),
                    text(&credential["token"]).to_owned(),
                );
                let join_key = hearth_pki::tls::Credential::self_signed(&node.join_key).unwrap();
                let another_curator = lab.client(&curators[(index + 1) % 3], Some(join_key));
                racers.spawn(async move {
                    let first = settled(&node, &ticket).await;
                    node.client = another_curator;
                    assert_eq!(settled(&node, &ticket).await, first, "a retry has the same answer");
                    first
                });
            }
            racers.join_all().await
        });
        let count = |wanted| outcomes.iter().filter(|outcome| **outcome == wanted).count();
        assert_eq!((count(Ok(())), count(Err(Reason::TokenSpent))), (10, 40));
    }
    assert_eq!(lab.nodes().len(), 23);
}

/// Tries again, as a node does, while there is no answer either way.
async fn settled(node: &Simulated, ticket: &str) -> Result<(), Reason> {
    loop {
        match node.present(ticket).await.map(drop).map_err(|refusal| refusal.reason) {
            Err(Reason::Unavailable | Reason::TimedOut) => {}
            outcome => return outcome,
        }
    }
}

#[test]
fn a_holder_learns_how_a_token_ended_and_a_guess_learns_nothing() {
    let (lab, first) = Lab::with_cluster("");
    let present = |token: &str| block_on(Simulated::new(&lab, &first).present(token));
    let [expired, spent, revoked, live] = ["--ttl 1s", "--uses 1", "", ""]
        .map(|flags| text(&lab.json(&format!("token create {flags}"))["token"]).to_owned());
    present(&spent).unwrap();
    lab.json(&format!("token revoke {revoked}"));
    eventually(|| lab.json("token list"), |tokens| tokens[1].is_null());
    let reasons = [&expired, &spent, &revoked].map(|token| present(token).unwrap_err().reason);
    assert_eq!(reasons, [Reason::TokenExpired, Reason::TokenSpent, Reason::TokenRevoked]);
    let unknown = present("zzzzzz.0000000000000000").unwrap_err();
    for token in [expired, spent, revoked, live] {
        assert_eq!(present(&format!("{}.0000000000000000", &token[..6])).unwrap_err(), unknown);
    }
}

#[test]
fn refresh_replaces_a_token_only_when_it_is_due() {
    let (lab, first) = Lab::with_cluster("");
    let present = |token: &Token| block_on(Simulated::new(&lab, &first).present(token.expose()));
    let file = lab.token_file("--ttl 1h --uses 1 --auto-approve --label pool=a --description spot");
    let read = || std::fs::read_to_string(&file).unwrap();
    let refresh = || run(lab.ctl_command("-o json token refresh").arg(&file));
    std::fs::write(&file, format!("# mine\n{}\n[labels]\nrack = 7 # too\n", read())).unwrap();
    std::fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    let (before, old) = (read(), Simulated::token_in(&file));
    assert_eq!((&refresh().succeeds().json()["changed"], read()), (&json!(false), before));

    present(&old).unwrap();
    lab.json("cluster configure --set endpoints=curator.example.internal");
    let (made, new) = (refresh().succeeds().json(), Simulated::token_in(&file));
    assert_eq!(
        (&made["changed"], &made["id"], &made["uses_left"]),
        (&json!(true), &json!(new.id()), &json!(1))
    );
    assert_mentions(&read(), &["# mine", "rack = 7 # too", "curator.example.internal:7835"]);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);

    // As if the cluster had long swept it away.
    std::fs::write(&file, read().replace(new.expose(), hearth_pki::generate_token().expose()))
        .unwrap();
    let again = refresh().succeeds().json();
    for field in ["changed", "uses_left", "auto_approve", "labels", "description"] {
        assert_eq!(again[field], made[field]);
    }

    lab.json(&format!("token revoke {}", text(&again["id"])));
    let secret = Simulated::token_in(&file).expose()[7..].to_owned();
    refresh().fails(1, &["was revoked"]);
    std::fs::write(&file, read().replace(&secret, &"0".repeat(16))).unwrap();
    let before = read();
    assert_eq!(refresh().fails(1, &["was revoked"]).json()["error"]["code"], "token-revoked");
    assert_eq!(read(), before);
    assert_eq!(present(&new).unwrap(), "standby", "a replaced token lives out its time");

    let short = lab.token_file("--ttl 2s");
    eventually(
        || run(lab.ctl_command("-o json token refresh").arg(&short)).json(),
        |result| result["changed"] == true,
    );
    lab.ctl("token refresh first.toml").fails(2, &["first node's file"]);
    lab.ctl("token refresh absent.toml").fails(2, &["absent.toml"]);
}

#[test]
fn a_nodes_own_token_is_erased_only_once_it_has_its_certificate() {
    let (lab, _first) = Lab::with_cluster("");
    let host = lab.host();
    host.give_node_file(&std::fs::read(lab.token_file("--uses 1")).unwrap()).unwrap();
    host.start();
    host.wait_phase("awaiting-approval");
    assert!(host.file("boot/node.toml").exists());
    lab.json("node approve node-2");
    host.wait_phase("running");
    assert!(host.file("data/vault").exists() && !host.file("boot/node.toml").exists());
    assert_eq!(lab.json("token list"), json!([]));
}

#[test]
fn a_pending_node_keeps_its_identity_and_outlives_its_token() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, file) = (lab.host(), lab.token_file(""));
    host.start_from(&file);
    let id = host.wait_phase("awaiting-approval")["node_id"].clone();
    let revoke = format!("token revoke {}", Simulated::token_in(&file).id());
    assert_eq!(
        [lab.json(&revoke), lab.json(&revoke)].map(|one| one["changed"].clone()),
        [true, false]
    );
    host.cut_power();
    host.start();
    assert_eq!(host.wait_phase("awaiting-approval")["node_id"], id);
    lab.json("node approve node-2");
    assert_eq!(host.wait_phase("running")["node_id"], id);
}

#[test]
fn a_node_says_how_its_token_ended_and_takes_a_new_one() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, file) = (lab.host(), lab.token_file("--ttl 1s"));
    eventually(|| lab.json("token list"), |tokens| *tokens == json!([]));
    host.start_from(&file);
    let id = host.wait_reason(&["expired at"])["node_id"].clone();

    let revoked = lab.token_file("");
    lab.json(&format!("token revoke {}", Simulated::token_in(&revoked).expose()));
    let good = lab.token_file("--auto-approve");
    let secret = Simulated::token_in(&good).expose()[7..].to_owned();
    std::fs::write(
        lab.path("guess"),
        std::fs::read_to_string(&good).unwrap().replace(&secret, &"0".repeat(16)),
    )
    .unwrap();
    for (next, words) in [(revoked, "was revoked"), (lab.path("guess"), "does not know this token")]
    {
        std::fs::rename(next, &file).unwrap();
        assert_eq!(host.wait_reason(&[words])["phase"], "registering");
    }
    assert_eq!(lab.nodes().len(), 1);
    std::fs::rename(good, &file).unwrap();
    assert_eq!(host.wait_phase("running")["node_id"], id);
}

#[test]
fn defaults_listing_and_out_files() {
    let (lab, _first) = Lab::with_cluster("");
    let made = lab.json("token create");
    let life = text(&made["expires"])
        .parse::<jiff::Timestamp>()
        .unwrap()
        .duration_since(text(&made["created"]).parse().unwrap());
    assert_eq!(
        (life.as_hours(), &made["uses_left"], &made["auto_approve"]),
        (24, &json!(null), &json!(false))
    );
    let endless = run(lab
        .ctl_command("-o json token create --ttl 0 --uses 2 --description")
        .arg("a\x1b[2Jb"))
    .json();
    assert_eq!((&endless["expires"], &endless["uses_left"]), (&json!(null), &json!(2)));

    std::fs::write(lab.path("mine"), "keep").unwrap();
    lab.ctl("token create --out mine").fails(1, &["--force"]);
    lab.ctl("token create --out absent/file").fails(1, &["absent/file"]);
    lab.ctl("token create --uses 0").fails(2, &[]);
    lab.ctl("token revoke aaaaaa").fails(1, &["there is no token"]);
    assert_eq!(std::fs::read_to_string(lab.path("mine")).unwrap(), "keep");

    let listed = lab.json("token list");
    assert_eq!(
        (&listed[0]["id"], &listed[1]["description"], &listed[2]),
        (&made["id"], &json!("a\x1b[2Jb"), &json!(null))
    );
    assert!(listed[0].get("token").is_none() && !lab.ctl("token list").stdout.contains('\x1b'));
}
