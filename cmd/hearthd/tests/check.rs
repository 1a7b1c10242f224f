//! The commands that need no running node.
#![cfg(test)]

use std::process::{Command, Output};

use serde_json::{Value, json};

const FILE: &str = include_str!("../../../lib/nodefile/golden/register-1.toml");

fn check(contents: &[u8]) -> (Option<i32>, Value) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    let output = hearthd(&["check", "-o", "json", file.path().to_str().unwrap()]);
    (output.status.code(), serde_json::from_slice(&output.stdout).unwrap())
}

fn hearthd(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_hearthd")).env_clear().args(arguments).output().unwrap()
}

#[test]
fn a_good_file_is_printed_without_its_secret() {
    let (code, json) = check(FILE.as_bytes());
    assert_eq!((code, &json["register"]["token_id"]), (Some(0), &json!("abcdef")));
    assert!(!json.to_string().contains("0123456789abcdef"));
}

#[test]
fn a_bad_or_huge_file_exits_2() {
    for (contents, cause) in
        [(b"[regster]".to_vec(), ":1: unknown key"), (vec![b'#'; (1 << 20) + 1], "1 MiB")]
    {
        let (code, json) = check(&contents);
        assert_eq!((code, &json["error"]["code"]), (Some(2), &json!("invalid-input")));
        assert!(json["error"]["message"].as_str().unwrap().contains(cause), "{json}");
    }
}

#[test]
fn a_bad_flag_exits_2_before_anything_is_made() {
    let dir = tempfile::tempdir().unwrap();
    let state = dir.path().join("state");
    for flag in
        ["--tpm=swtpm:path=/x", "--advertise=0.0.0.0", "--listen=:x", "--label=a", "--name=a\nb"]
    {
        let output = hearthd(&["run", flag, "--state-dir", state.to_str().unwrap()]);
        assert_eq!((output.status.code(), state.exists()), (Some(2), false), "{flag}");
    }
}
