//! Wrong wall clocks, by libfaketime.

use std::path::Path;
use std::process::Command;

use jiff::Timestamp;
use serde_json::Value;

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
    let set = |offset| set_clock(&clock, offset);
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

#[test]
fn one_wrong_member_deletes_nothing_and_says_so_and_a_cluster_that_was_off_prunes() {
    let (lab, hosts) = Lab::with_members::<3>(3, "");
    let (odd, clock) = (&hosts[2], lab.path("clock"));
    set_clock(&clock, "+0");
    odd.kill();
    odd.start_with(|run| with_clock(run, &clock));
    odd.wait_well();
    lab.wait_voters(3);
    lab.json("token create --ttl 1h");
    let (entries, tokens) = (ids(&lab.json("audit")), lab.json("token list"));
    let through_odd = format!("node list --endpoint {}", odd.address());
    // A certificate from a clock that is two hours behind would still be in date.
    for (round, offset) in ["+365d", "-2h"].into_iter().enumerate() {
        set_clock(&clock, offset);
        lab.json(&format!("node label node-1 round={round}"));
        odd.wait_reason(&["this member's clock is wrong", "most members' clocks say"]);
        eventually(|| lab.node(odd), |node| text(&node["reason"]).contains("clock is wrong"));
        lab.ctl(&through_odd).fails(1, &["the clocks are"]);
        // Nor does it serve a caller whose clock is as wrong as its own.
        let mut caller = lab.ctl_command(&format!("{through_odd} --timeout 1s"));
        let attempt = || run(with_clock(&mut caller, &clock)).fails(1, &[]);
        eventually(attempt, |ran| ran.stderr.contains("clock is wrong"));
        set_clock(&clock, "+0");
        odd.wait_well();
        lab.json(&through_odd);
        let is_near = |node: &Value| {
            let end: Timestamp = text(&node["certificate_expires"]).parse().unwrap();
            (23..=24).contains(&end.duration_since(Timestamp::now()).as_hours())
        };
        eventually(|| lab.node(odd), is_near);
    }

    odd.kill();
    set_clock(&clock, "+365d");
    odd.start_with(|run| with_clock(run, &clock));
    let status = odd.wait_reason(&["this machine's clock seems wrong", "the curator's says"]);
    assert!(!status.to_string().contains("recover"), "{status}");
    set_clock(&clock, "+0");
    odd.wait_well();
    assert!(ids(&lab.json("audit")).starts_with(&entries));
    assert_eq!(lab.json("token list"), tokens);

    hosts.iter().for_each(Host::kill);
    set_clock(&clock, "+365d");
    hosts[1..].iter().for_each(|host| host.start_with(|run| with_clock(run, &clock)));
    let ctl = |words| ctl_at(&lab, &clock, words);
    eventually(|| ids(&ctl("audit")), |kept| !kept.iter().any(|id| entries.contains(id)));
    eventually(|| ids(&ctl("token list")), Vec::is_empty);
}

#[test]
fn a_sole_member_prunes_only_with_a_witness_and_keeps_what_a_slow_clock_has_stamped() {
    let (lab, first) = Lab::with_cluster("");
    let (worker, clock) = (lab.worker(), lab.path("clock"));
    let ctl = |words: &str| ctl_at(&lab, &clock, words);
    let restart = |host: &Host, offset| {
        host.kill();
        set_clock(&clock, offset);
        host.start_with(|run| with_clock(run, &clock));
        host.wait_phase("running");
    };
    let label = |value: &str| ctl(&format!("node label node-1 step={value}"));
    // Each round trims by count and then by age, so a second trim shows that a round is over.
    let after_a_round = |name: &str| {
        let changes = || {
            let entries = ctl("audit").as_array().unwrap().clone();
            entries.into_iter().filter(|entry| entry["outcome"] != "refused").collect::<Vec<_>>()
        };
        let count = changes().len();
        ctl(&format!("cluster configure --set audit_count={count}"));
        eventually(changes, |kept| kept.len() <= count);
        label(name);
        let kept = eventually(changes, |kept| kept.len() <= count);
        assert_eq!(kept.len(), count, "{kept:#?}");
        kept
    };
    (0..8).for_each(|step| drop(label(&step.to_string())));
    restart(&first, "-365d");
    label("behind");
    restart(&first, "+0");
    restart(&worker, "+0");
    let kept = after_a_round("corrected");
    let place = |step| kept.iter().position(|entry| text(&entry["detail"]).contains(step));
    assert!(place("step=7").is_some() && place("step=7") < place("step=behind"), "{kept:#?}");

    worker.kill();
    restart(&first, "+365d");
    after_a_round("alone");
    restart(&worker, "+365d");
    let old = ids(&kept.into());
    eventually(|| ids(&ctl("audit")), |now| !now.iter().any(|id| old.contains(id)));
}

#[test]
fn a_permit_to_reseal_keeps_its_length_when_the_clock_is_stepped() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, clock, file) = (lab.host(), lab.path("clock"), lab.token_file("--auto-approve"));
    set_clock(&clock, "+0");
    host.start_with(|run| with_clock(run, &clock).arg("--config").arg(&file));
    host.wait_phase("running");
    lab.json("node reseal node-2 --next-boot");
    let days_left = || {
        let envelope = lab.envelope(&host);
        let end = text(&envelope["configuration"]["permit"]["expires"]).parse::<Timestamp>();
        (end.expect("the permit has gone").duration_since(Timestamp::now()).as_hours() + 12) / 24
    };
    for (offset, days) in [("+365d", 366), ("+0", 1)] {
        set_clock(&clock, offset);
        eventually(days_left, |left| *left == days);
    }
    host.wait_well();
}

fn ids(list: &Value) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| text(&item["id"]).into()).collect()
}

/// The result of a `ctl` command that runs by this clock.
#[track_caller]
fn ctl_at(lab: &Lab, offset_file: &Path, words: &str) -> Value {
    let mut ctl = lab.ctl_command(&format!("-o json {words}"));
    run(with_clock(&mut ctl, offset_file)).succeeds().json()
}

/// Steps the clock of the programs that use this file. None sees it half written.
pub fn set_clock(offset_file: &Path, offset: &str) {
    let next = offset_file.with_extension("next");
    std::fs::write(&next, offset).and_then(|()| std::fs::rename(&next, offset_file)).unwrap();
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
