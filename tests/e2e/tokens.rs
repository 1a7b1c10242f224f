use hearth_model::Reason;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_use_limit_is_exact_when_nodes_race() {
    let (lab, first) = Lab::with_cluster("");
    let token = Simulated::token_in(&lab.token_file("--uses 5"));
    let outcomes = block_on(async {
        let mut racers = tokio::task::JoinSet::new();
        for node in (0..24).map(|_| Simulated::new(&lab, &first)) {
            let request = node.request(&token);
            racers.spawn(async move {
                node.send(request).await.map(drop).map_err(|refusal| refusal.reason)
            });
        }
        racers.join_all().await
    });
    let count = |wanted| outcomes.iter().filter(|outcome| **outcome == wanted).count();
    assert_eq!((count(Ok(())), count(Err(Reason::TokenSpent))), (5, 19));
    assert_eq!((lab.nodes().len(), lab.json("token list")), (6, json!([])));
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
