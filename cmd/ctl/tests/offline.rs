//! The commands that need no cluster.
#![cfg(test)]

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

fn ctl(home: &Path, words: &str) -> (i32, Value) {
    let mut ctl = Command::new(env!("CARGO_BIN_EXE_ctl"));
    ctl.env_clear().env("XDG_CONFIG_HOME", home).current_dir(home);
    let output = ctl.args(words.split(' ')).args(["-o", "json"]).output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn init_makes_private_keys_and_a_current_context() {
    let home = tempfile::tempdir().unwrap();
    let (code, made) = ctl(home.path(), "init --context prod --out first.toml");
    assert_eq!((code, &made["changed"]), (0, &json!(true)));
    for file in [
        "hearth/prod",
        "hearth/prod/owner.key",
        "hearth/prod/recovery.key",
        "hearth/prod/claim.secret",
        "first.toml",
    ] {
        assert_eq!(
            home.path().join(file).metadata().unwrap().permissions().mode() & 0o077,
            0,
            "{file}"
        );
    }

    let recipient = made["recovery_key"].as_str().unwrap();
    let (_, other) = ctl(
        home.path(),
        &format!("init --context lab --out lab.toml --recovery-recipient {recipient}"),
    );
    assert!(
        other["recovery_key"] == recipient && !home.path().join("hearth/lab/recovery.key").exists()
    );
    let (_, contexts) = ctl(home.path(), "context list");
    assert_eq!([&contexts[1]["name"], &contexts[1]["current"]], [&json!("prod"), &json!(true)]);
    assert_eq!(ctl(home.path(), "context use lab").1["changed"], true);
    assert_eq!(ctl(home.path(), "context use absent").0, 1);
}

#[test]
fn bad_input_exits_2_with_a_json_error_and_makes_nothing() {
    let home = tempfile::tempdir().unwrap();
    let commands = [
        "init --out f --label a",
        "init --out f --domain A_B",
        "init --out f --certificate-lifetime 1s",
        "init --out f --recovery-recipient AGE-SECRET-KEY-1HUNTER2",
        "init --out f --context ../x",
        "takeownership",
        "token revoke abcdef.hunter2",
        "token create --ttl 1y",
        "node label n a",
        "node approve",
        "cluster configure --set tpm",
        "frobnicate",
    ];
    for words in commands {
        let (code, json) = ctl(home.path(), words);
        assert_eq!((code, &json["error"]["code"]), (2, &json!("invalid-input")), "{words}");
        assert!(!json.to_string().to_lowercase().contains("hunter2"), "{json}");
    }
    assert_eq!(home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn there_is_completion_for_the_usual_shells() {
    let home = tempfile::tempdir().unwrap();
    for shell in ["bash", "zsh", "fish"] {
        let (_, json) = ctl(home.path(), &format!("completion {shell}"));
        assert!(json["script"].as_str().unwrap().contains("takeownership"));
    }
}
