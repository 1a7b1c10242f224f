//! Short campaigns, with the `hearthd` and `ctl` that `cargo test --workspace` builds.
#![cfg(test)]

use std::process::Command;

/// All that it printed. The logs of one that fails are kept.
fn campaign(flags: &str, expected: i32) -> String {
    let mut dir = tempfile::tempdir().unwrap();
    let mut chaos = Command::new(env!("CARGO_BIN_EXE_hearth-chaos"));
    let output = chaos.args(flags.split(' ')).arg("--dir").arg(dir.path()).output().unwrap();
    let printed = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    dir.disable_cleanup(output.status.code() != Some(expected));
    assert_eq!(output.status.code(), Some(expected), "{printed}");
    printed
}

#[test]
fn a_short_campaign_breaks_no_promise() {
    let printed = campaign("--seed 1 --faults 25", 0);
    for words in
        [" 25 faults\n", "total power cut", "changes acknowledged", "Every promise is kept"]
    {
        assert!(printed.contains(words), "{printed}");
    }
}

#[test]
fn disks_that_lose_confirmed_writes_are_caught() {
    let printed = campaign("--seed 2 --faults 4 --plant", 1);
    assert!(printed.contains("BROKEN: no acknowledged change is lost"), "{printed}");
}
