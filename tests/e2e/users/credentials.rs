//! What a revoked user leaves behind.

use hearth_pki::PrivateKey;
use serde_json::Value;

use crate::harness::*;

#[test]
fn what_a_revoked_user_made_is_listed_until_it_is_ended_or_kept() {
    let (lab, _first) = Lab::with_cluster("");
    lab.add_user("eve", "admin");
    let as_eve = |words: &str| lab.json(&format!("--context eve {words}"));
    let host = format!("[[host]]\nname = 'db'\npublic_key = '{}'", PrivateKey::generate().public());
    std::fs::write(lab.path("hosts.toml"), &host).unwrap();
    for words in ["token create", "registration create seen", "registration create unseen"] {
        lab.json(words);
    }
    let (token, ended) = (as_eve("token create --ttl 0"), as_eve("token create"));
    lab.json(&format!("token revoke {}", text(&ended["id"])));
    as_eve("registration create own");
    as_eve("registration show seen");
    as_eve("host apply hosts.toml");
    assert_eq!(lab.json("host apply hosts.toml")["changed"], false);
    std::fs::write(lab.path("hosts.toml"), host + "\nlabels.edited = 'yes'").unwrap();
    lab.json("host apply hosts.toml");
    as_eve("user invite friend --role admin --out friend.toml");
    lab.json("--context friend login friend.toml");
    as_eve("user invite later --role viewer --out later.toml");
    let trust = as_eve(&format!("attestation trust add --ek sha256:{}", "ab".repeat(32)));
    as_eve("node reseal node-1 --next-boot");
    let found = || {
        let findings = lab.json("doctor")["findings"].as_array().unwrap().clone();
        findings.into_iter().find(|finding| finding["check"] == "credentials")
    };
    assert_eq!(found(), None);

    let made = as_eve("user revoke eve")["credentials"].clone();
    let expected = [
        "user friend",
        "invitation later",
        &format!("token {}", text(&token["id"])),
        "registration own",
        "registration seen",
        "host db",
        &format!("trust {}", text(&trust["id"])),
        &format!("permit {}", text(&lab.nodes()[0]["id"])),
    ];
    assert_eq!(names(&made), expected);
    let again = lab.ctl("user revoke eve").succeeds().stdout;
    assert_mentions(&again, &["already revoked", "ctl host delete db"]);

    // A new invitation of the same name vouches for nothing.
    lab.add_user("eve", "operator");
    assert_mentions(text(&found().unwrap()["problem"]), &expected);
    for credential in &made.as_array().unwrap()[1..] {
        lab.json(&format!("--yes {}", text(&credential["command"]).strip_prefix("ctl ").unwrap()));
    }
    assert_eq!(names(&lab.json("user credentials eve")), ["user friend"]);
    assert_eq!(found().unwrap()["commands"][0], "ctl user revoke friend");
    lab.json("user credentials eve --keep");
    assert_eq!(found(), None);
    lab.ctl("user credentials friend --keep").fails(1, &["has not been revoked"]);
    lab.ctl("user credentials nobody").fails(1, &["there is no user"]);
}

fn names(credentials: &Value) -> Vec<String> {
    let name = |one: &Value| format!("{} {}", text(&one["kind"]), text(&one["id"]));
    credentials.as_array().unwrap().iter().map(name).collect()
}
