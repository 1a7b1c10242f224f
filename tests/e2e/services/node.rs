//! What a service gets of its node, and what it may cost the node.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use hearth_pki::Certificate;
use jiff::Timestamp;
use rustix::process::geteuid;

use crate::clocks::with_clock;
use crate::harness::*;

fn service(name: &str, keys: &str, script: &str) -> String {
    format!(
        "name = '{name}'\nselector = ''\nhealthy_after = '0s'\n{keys}\n\
         command = ['sh', '-c', '''{script}; while :; do sleep 1d & wait $!; done''']"
    )
}

/// A cluster whose daemon is started by another program, in the lab's directory.
fn cluster_under(wrapper: &[&str]) -> (Lab, Host) {
    let lab = Lab::new();
    let host = lab.host();
    let mut run = host.run();
    run.arg("--config").arg(lab.init("")).current_dir(lab.path(""));
    drop(host.spawn(wrapped(&run, wrapper)));
    lab.take_ownership(&host);
    host.wait_phase("running");
    (lab, host)
}

#[test]
fn no_child_inherits_a_descriptor_or_the_raised_limit_and_a_flood_is_dropped() {
    // As the TPM's is, this descriptor is open without O_CLOEXEC.
    let (lab, host) = cluster_under(&["sh", "-ec", r#"ulimit -Sn 777; exec "$@" 7>stray"#, "sh"]);
    lab.apply(&service("app", "", r#"echo "limit: $(ulimit -Sn)""#));
    assert_mentions(
        &lab.wait_output(&host, "app", |output| output.contains("limit:")),
        &["limit: 777\n"],
    );
    let daemon = Path::new("/proc").join(host.daemon().pid().unwrap().to_string());
    let stray = lab.path("stray").canonicalize().unwrap();
    let holders = || {
        let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        processes
            .filter(|process| process.join("fd/7").read_link().is_ok_and(|file| file == stray))
            .collect()
    };
    // A child of the daemon has it between its fork and its exec.
    eventually(holders, |holders: &Vec<_>| *holders == [daemon.as_path()]);

    let start = Instant::now();
    let floods = "yes | head -c 3000000; head -c 3000000 /dev/zero >&2; echo the end";
    lab.apply(&service("flood", "", floods));
    let log = eventually(|| host.log(), |log| log.contains("services.flood: the end\n"));
    assert_mentions(&log, &["services.flood: y\n", "bytes of output are missing here"]);
    // A slower machine is allowed more, so this holds at any speed.
    let (periods, lines) =
        (start.elapsed().as_secs() as usize + 2, log.matches("services.flood: ").count());
    assert!(lines <= 10_000 + periods * 1200, "{lines} lines in {periods} s");
    assert!(log.matches("\\u{0}").count() <= (2 << 20) + periods * (300 << 10));
}

#[test]
fn a_new_user_is_given_nothing_that_is_mounted_below_the_data() {
    // The mounts are made in a namespace of the daemon's own.
    let (lab, host) = cluster_under(&["unshare", if geteuid().is_root() { "-m" } else { "-Urm" }]);
    let data = host.file("data/services/app");
    for dir in [lab.path("share"), data.join("dir")] {
        hearth_files::create_dir(&dir).unwrap();
    }
    for file in [lab.path("share/theirs"), lab.path("lone"), data.join("file"), data.join("own")] {
        fs::write(file, "").unwrap();
    }
    // Both are on the same device as the data.
    for (source, target) in [("share", "dir"), ("lone", "file")] {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--target={}", host.daemon().pid().unwrap())).arg("--mount");
        if !geteuid().is_root() {
            nsenter.args(["--user", "--preserve-credentials"]);
        }
        run(nsenter.args(["mount", "--bind"]).args([lab.path(source), data.join(target)]))
            .succeeds();
    }
    lab.apply(&service("app", "user = '4242'", "echo up"));
    // A user namespace of one user has no other to give anything to.
    let (last, owner) = match geteuid().as_raw() {
        0 => ("\nup\n", 4242),
        own => ("cannot give", own),
    };
    let output = lab.wait_output(&host, "app", |output| output.contains(last));
    assert_eq!(data.join("own").metadata().unwrap().uid(), owner);
    for theirs in ["share", "share/theirs", "lone"] {
        assert_eq!(lab.path(theirs).metadata().unwrap().uid(), geteuid().as_raw(), "{output}");
    }
    if geteuid().is_root() {
        let reports = ["app/dir is another mount", "app/file is another mount"];
        lab.wait_output(&host, "app", |output| reports.iter().all(|words| output.contains(words)));
    }
}

#[test]
fn a_certificate_from_a_wrong_clock_is_replaced_when_that_is_corrected() {
    let (lab, host) = Lab::with_cluster("");
    let copy =
        r#"copy() { cp "$HEARTH_RUN_DIR/cert.pem" next; mv next cert.pem; }; trap copy HUP; copy"#;
    lab.apply(&service("app", "reload_signal = 'HUP'", copy));
    lab.wait_rollout("app", "complete");
    let is_valid = || {
        let pem = fs::read(host.file("data/services/app/cert.pem")).ok()?;
        let claims = Certificate::all_from_pem(&pem).unwrap()[0].claims().unwrap();
        Some(claims.validity.covers(Timestamp::now(), Duration::ZERO))
    };
    let set = |offset: &str| {
        fs::write(lab.path("next"), offset).unwrap();
        fs::rename(lab.path("next"), lab.path("clock")).unwrap();
    };
    host.kill();
    set("+13h");
    host.start_with(|run| with_clock(run, &lab.path("clock")));
    eventually(is_valid, |is_valid| *is_valid == Some(false));
    set("+0");
    eventually(is_valid, |is_valid| *is_valid == Some(true));
}
