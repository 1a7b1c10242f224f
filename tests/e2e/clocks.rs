//! Wrong wall clocks, by libfaketime.

use std::path::Path;
use std::process::Command;

use jiff::Timestamp;

use crate::harness::*;

#[test]
fn clocks_ten_minutes_apart_work() {
    // With certificates this short, their own life gives no slack.
    let (lab, _first) = Lab::with_cluster("--certificate-lifetime 10s");
    let clock = lab.path("clock");
    for offset in ["+600", "-600"] {
        std::fs::write(&clock, offset).unwrap();
        let (host, file) = (lab.host(), lab.token_file("--auto-approve"));
        for _ in ["register", "join"] {
            host.start_with(|run| with_clock(run, &clock).arg("--config").arg(&file));
            assert!(host.wait_phase("running")["reason"].is_null());
            host.kill();
        }
        run(with_clock(&mut lab.ctl_command("node list"), &clock)).succeeds();
    }
}

#[test]
fn further_apart_the_message_shows_both_and_the_node_recovers() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, clock, file) = (lab.host(), lab.path("clock"), lab.token_file("--auto-approve"));
    let set = |offset: &str| {
        std::fs::write(lab.path("next"), offset)
            .and_then(|()| std::fs::rename(lab.path("next"), &clock))
            .unwrap();
    };
    for (offset, hours) in [("-3h", -3), ("+72h", 72), ("+2h", 2)] {
        set(offset);
        host.start_with(|run| with_clock(run, &clock).arg("--config").arg(&file));
        let status = host.wait_reason(&["this machine's says", "the curator's says"]);
        let times = text(&status["reason"])
            .split([' ', ',', ';'])
            .filter_map(|word| word.parse::<Timestamp>().ok());
        let [here, there] = times.collect::<Vec<_>>()[..] else { panic!("{status}") };
        assert_eq!((here.duration_since(there).as_secs_f64() / 3600.0).round(), f64::from(hours));
        set("+0");
        eventually(
            || host.status(),
            |status| status["phase"] == "running" && status["reason"].is_null(),
        );
        host.kill();
    }
    set("-3h");
    run(with_clock(&mut lab.ctl_command("node list"), &clock))
        .fails(1, &["this machine's says", "the curator's says"]);
}

/// Has a program add the offset in a file to its wall clock.
pub fn with_clock<'a>(command: &'a mut Command, offset_file: &Path) -> &'a mut Command {
    let libraries = std::fs::read_dir("/usr/lib")
        .unwrap()
        .map(|dir| dir.unwrap().path().join("faketime/libfaketimeMT.so.1"));
    let library =
        libraries.into_iter().find(|path| path.exists()).expect("libfaketime is not installed");
    command.env("LD_PRELOAD", library).env("FAKETIME_TIMESTAMP_FILE", offset_file);
    command
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
        .env("NO_FAKE_STAT", "1")
}
