//! Short campaigns, with the `hearthd` and `ctl` that `cargo test --workspace` builds.
#![cfg(test)]

use std::process::Command;
use std::sync::Mutex;

/// Root in a user namespace can mount no block device, just as any other user.
const UNPRIVILEGED: &[&str] = &["unshare", "--map-root-user"];

/// All that it printed. The logs of one that fails are kept.
fn campaign(wrapper: &[&str], flags: &str, expected: i32) -> String {
    // Each keeps two cores busy, and its calls have deadlines.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let mut dir = tempfile::tempdir().unwrap();
    let mut chaos = Command::new("env");
    chaos
        .env("CACHE_DIRECTORY", env!("CARGO_TARGET_TMPDIR"))
        .args(wrapper)
        .arg(env!("CARGO_BIN_EXE_hearth-chaos"));
    let output = chaos.args(flags.split(' ')).arg("--dir").arg(dir.path()).output().unwrap();
    let printed = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
    dir.disable_cleanup(output.status.code() != Some(expected));
    assert_eq!(output.status.code(), Some(expected), "{printed}");
    printed
}

#[track_caller]
fn assert_mentions(printed: &str, parts: &[&str]) {
    for part in parts {
        assert!(printed.contains(part), "no {part:?} in:\n{printed}");
    }
}

/// It needs root, or `sudo -v` first.
fn as_root() -> &'static [&'static str] {
    const SUDO: &[&str] = &["sudo", "-n", "--preserve-env=CACHE_DIRECTORY,HEARTH_ETCD"];
    if rustix::process::geteuid().is_root() { &[] } else { SUDO }
}

/// Which faults take effect depends on their timing, so none is asked for by name.
#[test]
fn a_short_campaign_breaks_no_promise() {
    let kinds = "process,network,full-disk,tpm,membership";
    assert_mentions(
        &campaign(as_root(), &format!("--seed 1 --faults 15 --kinds {kinds}"), 0),
        &[
            " 15 faults\n",
            "changes acknowledged",
            "calls of revoked users answered",
            "reads of the whole audit log",
            "Every promise is kept",
        ],
    );
}

#[test]
#[ignore = "long"]
fn a_true_power_cut_loses_unsynced_writes_and_breaks_no_promise() {
    let printed = campaign(as_root(), "--seed 1 --faults 3 --kinds power", 0);
    assert_mentions(&printed, &["disks seen to lose an unsynced write", "Every promise is kept"]);
}

#[test]
#[ignore = "long"]
fn rotations_under_faults_break_no_promise() {
    let printed = campaign(as_root(), "--seed 1 --faults 20 --kinds rotation,process,power", 0);
    assert_mentions(&printed, &["CA rotated", "Every promise is kept"]);
}

#[test]
#[ignore = "long"]
fn updates_and_rollouts_under_faults_break_no_promise() {
    let printed =
        campaign(as_root(), "--seed 1 --faults 10 --kinds update,rollout,process,power", 0);
    assert_mentions(
        &printed,
        &[" 10 faults\n", "updates started", "service files applied", "Every promise is kept"],
    );
}

#[test]
#[ignore = "long"]
fn a_site_opens_with_no_uplink() {
    let printed = campaign(as_root(), "--seed 1 --faults 1 --kinds uplink", 0);
    assert_mentions(&printed, &["boots with no uplink", "Every promise is kept"]);
}

#[test]
#[ignore = "long"]
fn disks_that_lose_confirmed_writes_are_caught_without_root() {
    assert_mentions(
        &campaign(UNPRIVILEGED, "--seed 2 --faults 2 --kinds process,power --plant", 1),
        &[
            "true power cuts need root",
            "BROKEN: no acknowledged change is lost",
            "BROKEN: no revoked user is served",
            "BROKEN: no audit entry goes early",
            "The last faults before that",
        ],
    );
}

#[test]
#[ignore = "long"]
fn an_audit_log_that_drops_entries_is_caught() {
    let printed = campaign(&[], "--seed 2 --faults 1 --kinds tpm --plant short-audit-log", 1);
    assert_mentions(&printed, &["BROKEN: no audit entry goes early"]);
    assert_eq!(printed.matches("BROKEN").count(), 1, "{printed}");
}
