//! The runbooks, and `hearthd recover`.

use std::fs;

use hearth_launcher::Stop;
use serde_json::json;

use crate::harness::*;

#[test]
fn every_runbook_has_a_test() {
    let tests = concat!(
        include_str!("recovery.rs"),
        include_str!("ca/backups.rs"),
        include_str!("ca/compromise.rs")
    );
    let opened = tests.matches(concat!("Runbook::", "open(")).count();
    assert_eq!(Runbook::sections(), opened);
}

#[test]
fn a_node_is_locked() {
    let (lab, [a, b, worker]) = Lab::with_members(2, "");
    let all = [&a, &b, &worker];
    all.into_iter().for_each(Host::kill);
    a.tpm2(&format!("pcrextend 7:sha256={}", "ab".repeat(32)));
    b.tpm().stop(Stop::AtOnce).unwrap();
    fs::remove_dir_all(b.dir().join("tpm")).unwrap();
    b.start_tpm().unwrap();
    fs::remove_file(worker.file("boot/sealed")).unwrap();

    let before = all.map(Host::fingerprint);
    lab.recover(&worker, "").fails(1, &["unlock key is with the cluster", "no curator"]);
    lab.recover(&worker, "--sole-member").fails(1, &["no consensus member"]);
    lab.recover(&a, "--tpm none").fails(1, &["must be sealed to a TPM"]);
    // Another node's envelope opens with the same key, but does not open this vault.
    let envelope = fs::read(a.file("boot/recovery.age")).unwrap();
    fs::copy(b.file("boot/recovery.age"), a.file("boot/recovery.age")).unwrap();
    lab.recover(&a, "").fails(1, &["does not open with this node's keys"]);
    fs::write(a.file("boot/recovery.age"), envelope).unwrap();
    assert_eq!(all.map(Host::fingerprint), before);

    for host in all {
        if host.name() == worker.name() {
            lab.wait_voters(2);
        }
        Runbook::open(&lab, "A node is locked").next(host);
    }
    all.into_iter().for_each(Host::wait_well);
    lab.recover(&a, "").fails(1, &["another hearthd"]);
    for host in [&a, &worker] {
        let reset =
            format!("node reset --node-address {} --confirm {}", host.address(), host.name());
        lab.ctl(&reset).fails(1, &["not an image", "hearthd reset"]);
    }
    assert_eq!(lab.json("cluster status")["epoch"], 1);
}

#[test]
fn one_of_three_is_destroyed() {
    let (lab, [a, _b, c]) = Lab::with_members(3, "");
    c.kill();
    let (mut runbook, new) =
        (Runbook::open(&lab, "A member is lost, and there is still a quorum"), lab.host());
    for _ in 0..3 {
        runbook.next(&new);
    }
    assert_eq!(lab.keys_held(&a), ["node-2", "node-4"]);
}

#[test]
fn two_of_three_are_lost_and_later_return() {
    let (lab, [a, b, c, d, e]) = Lab::with_members(3, "");
    // Through the survivor, which a quorum need not include.
    lab.json(&format!("node label node-4 written=last --endpoint {}", a.address()));
    a.kill();
    [&b, &c].into_iter().for_each(Host::kill);
    let mut runbook = Runbook::open(&lab, "Quorum is lost for good");
    assert_mentions(
        &runbook.next(&a).unwrap().stderr,
        &["restored data is from", "must be repeated", "node-2 is now a worker"],
    );
    runbook.next(&a);
    assert_eq!(
        (&lab.node(&d)["labels"], &lab.json("cluster status")["epoch"]),
        (&json!({"written": "last"}), &json!(2))
    );

    // They return while the new members are off, and so make a cluster of the old epoch.
    let worker = lab.worker();
    [&a, &d, &e, &worker].into_iter().for_each(Host::kill);
    [&b, &c].into_iter().for_each(Host::start);
    [&b, &c].into_iter().for_each(Host::wait_well);
    let stale = b.address().to_string();
    lab.ctl(&format!("node list --endpoint {stale}"))
        .fails(1, &["from epoch 1", "moved on to epoch 2"]);
    worker.start_with(|run| run.args(["--endpoint", &stale]));
    assert_eq!(worker.wait_reason(&["moved on to epoch 2"])["phase"], "joining");

    [&a, &d, &e].into_iter().for_each(Host::start);
    [&b, &c].into_iter().for_each(Host::wait_erased);
    lab.json("cluster wait --voters 3 --nodes 6 --timeout 90s");
    assert_eq!(lab.node(&b)["roles"], json!([]));
    lab.set_members("add", &[&b], 4);
}

#[test]
fn one_of_two_is_put_back() {
    let (lab, [a, b]) = Lab::with_members(1, "");
    let alone = a.snapshot_between_runs("");
    lab.set_members("add", &[&b], 2);
    lab.json(&format!("node label node-2 written=later --endpoint {}", b.address()));
    a.kill();
    alone.put_back();
    a.start();
    // The other has no quorum, and so no curator's certificate to be believed by.
    a.wait_reason(&["before a change of members", "Members disagree"]);
    b.wait_reason(&["no quorum"]);
    [&a, &b].into_iter().for_each(Host::kill);
    lab.recover(&a, "--sole-member").fails(1, &["found to be stale", "--force"]);

    Runbook::open(&lab, "Members disagree").next(&b);
    a.start();
    lab.json("cluster wait --voters 1 --nodes 2");
    assert_eq!(lab.node(&b)["labels"]["written"], "later");
}

#[test]
fn the_last_write_before_a_kill_survives_sole_member() {
    let (lab, host) = Lab::with_cluster("");
    for round in 1..=3 {
        // The daemon dies the instant that etcd acknowledges the write, and takes etcd along.
        let point = "store audit+nodes: after#1";
        host.kill();
        host.start_with(|run| run.env("HEARTH_TEST_CRASH", point));
        host.wait_well();
        // It gets no answer. Left to try again, it would hide a loss.
        let label =
            Stream::start(lab.ctl_command(&format!("-o json node label node-1 round={round}")));
        host.wait_dead(point);
        drop(label);
        host.kill();
        lab.recover(&host, "--sole-member").succeeds();
        host.start();
        assert_eq!(lab.node(&host)["labels"]["round"], round.to_string());
    }
}

#[test]
fn every_member_is_destroyed() {
    let (lab, [a, b, running, rebooted]) = Lab::with_members(2, "");
    lab.json("backup create --out backup.age");
    let (pin, late) = (lab.json("cluster status")["ca_pin"].clone(), lab.worker());
    [&a, &b, &rebooted, &late].into_iter().for_each(Host::cut_power);
    rebooted.start();

    let (mut runbook, new) = (Runbook::open(&lab, "Every member is lost"), lab.host());
    assert_mentions(
        &runbook.next(&new).unwrap().stderr,
        &["restored data is from", "old. Later revocations must be repeated"],
    );
    runbook.next(&new);
    [&running, &rebooted].into_iter().for_each(Host::wait_well);
    let status = lab.json("cluster wait --voters 1 --nodes 3");
    assert_eq!((&status["epoch"], &status["ca_pin"]), (&json!(2), &pin));
    assert_eq!(lab.node(&new)["tpm_usage"], "present-and-used");

    let vault = fs::read(late.file("data/vault")).unwrap();
    late.start_with(|run| run.args(["--endpoint", &new.address().to_string()]));
    late.wait_reason(&["no record of node", "restored from data of", "keeps its data"]);
    assert_eq!(fs::read(late.file("data/vault")).unwrap(), vault);

    [&new, &running].into_iter().for_each(Host::cut_power);
    [&new, &running].into_iter().for_each(Host::start);
    running.wait_well();
    // They were not destroyed after all.
    [&a, &b].into_iter().for_each(Host::start);
    [&a, &b].into_iter().for_each(Host::wait_erased);
    lab.json("cluster wait --voters 1 --nodes 5 --timeout 90s");

    // What they knew is not lost, and brings the late node back.
    let saved = files_under(&a.file("backups"))
        .into_iter()
        .find(|file| file.to_string_lossy().ends_with("superseded.age"));
    fs::copy(saved.unwrap(), lab.path("newer.age")).unwrap();
    let third = lab.host();
    lab.recover(&third, "--from newer.age --force").succeeds();
    third.start();
    late.wait_well();
}

#[test]
fn going_back_to_an_older_backup_needs_a_higher_epoch() {
    let (lab, [first, worker]) = Lab::with_members(1, "");
    lab.json("backup create --out backup.age");
    first.kill();
    lab.recover(&first, "--sole-member --epoch 1").fails(1, &["already had epoch 1"]);
    lab.recover(&first, "--sole-member --epoch 3").succeeds();
    first.start();
    eventually(|| worker.stored("boot/directory").unwrap(), |directory| directory["epoch"] == 3);
    let new = lab.host();
    lab.recover(&new, "--from backup.age").fails(1, &["still serving", "--force"]);
    first.kill();
    assert_eq!(lab.recover(&new, "--from backup.age -o json").json()["epoch"], 4);

    // With the worker off, there is no one to ask.
    worker.kill();
    new.hearthd("reset --yes").succeeds();
    assert_eq!(lab.recover(&new, "--from backup.age -o json").json()["epoch"], 2);
    worker.start();
    new.start();
    eventually(|| new.log(), |log| log.contains("it has seen epoch 3"));
    new.kill();
    Runbook::open(&lab, "A restore goes wrong").next(&new);
    lab.json(&format!("cluster wait --nodes 2 --timeout 90s --endpoint {}", new.address()));
}

#[test]
fn a_restore_that_is_cut_off_at_any_step_can_be_repeated() {
    let (lab, first) = Lab::with_cluster("");
    lab.json("node label node-1 kept=yes");
    lab.json("backup create --out backup.age");
    first.kill();
    let recover = |host: &Host, form: &str, variable: &str, value: &std::ffi::OsStr| {
        let mut hearthd = lab.hearthd(host);
        run(hearthd
            .args(["recover", "--recovery-key", "contexts/default/recovery.key"])
            .args(form.split(' '))
            .env(variable, value))
    };
    let blank = lab.host();
    for (host, form) in [(&blank, "--from backup.age"), (&first, "--sole-member")] {
        let trace = host.dir().join("trace");
        recover(host, form, "HEARTH_TEST_TRACE", trace.as_os_str()).succeeds();
        let trace = fs::read_to_string(trace).unwrap();
        assert_mentions(&trace, &["restore: old store removed", "write sealed: after"]);
        // A file that is staged, or yet to be, is as the last one's "after" left things.
        for point in trace.lines().filter(|point| {
            point.contains("after#") && !point.contains("Z.age") || point.starts_with("restore")
        }) {
            if form.starts_with("--from") {
                host.hearthd("reset --yes").succeeds();
            }
            assert_eq!(
                recover(host, form, "HEARTH_TEST_CRASH", point.as_ref()).code,
                None,
                "{point}"
            );
            host.kill();
            host.start();
            assert_eq!(
                host.wait_reason(&["restore was cut off", form.split(' ').next().unwrap()])["phase"],
                "locked"
            );
            host.kill();
            lab.recover(host, form).succeeds();
            host.start();
            assert_mentions(
                &lab.json(&format!("node list --endpoint {}", host.address())).to_string(),
                &["kept"],
            );
            host.kill();
        }
    }
}

#[test]
fn a_restore_to_a_given_epoch_can_be_repeated_and_does_not_overstate_its_data() {
    let (lab, host) = Lab::with_cluster("");
    host.kill();
    let last_word = jiff::Timestamp::now();
    eventually(jiff::Timestamp::now, |now| now.as_second() > last_word.as_second());
    fs::File::options()
        .append(true)
        .open(host.file("data/etcd/member/snap/db"))
        .unwrap()
        .set_modified(std::time::SystemTime::now())
        .unwrap();
    let mut recover = lab.hearthd(&host);
    recover.args(
        "recover --recovery-key contexts/default/recovery.key --sole-member --epoch 10 -o json"
            .split(' '),
    );
    assert_eq!(run(recover.env("HEARTH_TEST_CRASH", "write sealed: after#1")).code, None);
    let restored = run(recover.env_remove("HEARTH_TEST_CRASH")).succeeds().json();
    assert_eq!(restored["epoch"], 10);
    assert!(text(&restored["data_time"]).parse::<jiff::Timestamp>().unwrap() <= last_word);
}
