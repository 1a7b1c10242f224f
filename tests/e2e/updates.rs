//! Updates of daemons. A new version is this build with a few bytes added, or a script that misbehaves.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::*;

/// Passes the node's check of a program before its trial.
const IMPOSTOR: &str = "#!/bin/sh\n[ \"$1\" != --version ] || exec echo hearthd 9\n";
const QUICK: &str = "--healthy-after 1s --fall-back-after 90s";

fn hearthd_with(tail: &str) -> Vec<u8> {
    [fs::read(program("hearthd")).unwrap(), tail.into()].concat()
}

/// Returns its digest.
fn push(lab: &Lab, name: &str, contents: impl AsRef<[u8]>) -> Value {
    fs::write(lab.path(name), contents).unwrap();
    lab.json(&format!("artifact push {name} {name}"))["digest"].clone()
}

fn digest_of(path: &Path) -> Value {
    format!("sha256:{}", hearth_pki::sha256_hex(&fs::read(path).unwrap())).into()
}

#[test]
fn a_cluster_is_updated_under_writes_and_a_node_that_was_off_follows() {
    let (lab, hosts) = Lab::with_members::<5>(3, "");
    let [first, .., canary, off] = &hosts;
    assert_eq!(lab.node(first)["digest"], digest_of(&first.program()));
    lab.json(&format!("node label {} ring=first", canary.name()));
    let digest = push(&lab, "v2", hearthd_with("v2"));
    off.shut_down();

    lab.while_writing(|writer| {
        let start = lab
            .ctl(&format!("update start v2 --canary ring=first {QUICK} --wait --timeout 10m"))
            .succeeds();
        assert_mentions(&start.stderr, &["not updated yet: node-5 (it is not connected)"]);
        writer.wait_for_more();
    });
    // The canary is first, and no member stops before the one before it has committed.
    let mut events: Vec<_> = (hosts[..4].iter())
        .flat_map(|host| {
            let is_event = |line: &&str| {
                line.contains("an update is to be tried") || line.contains("is committed")
            };
            host.log()
                .lines()
                .filter(is_event)
                .map(|line| (line[..24].to_owned(), host.name()))
                .collect::<Vec<_>>()
        })
        .collect();
    events.sort();
    assert!(events.len() == 8 && events[0].1 == canary.name(), "{events:#?}");
    assert!(events.chunks(2).all(|pair| pair[0].1 == pair[1].1), "{events:#?}");

    off.start();
    lab.wait_update(off.name(), "committed");
    assert!(lab.nodes().iter().all(|node| node["digest"] == digest));
    assert_eq!(lab.json(&format!("update start v2 --canary ring=first {QUICK}"))["changed"], false);
    lab.ctl("artifact delete v2").fails(1, &["in use"]);

    // The installed program starts the committed one, and what a node has fetched goes.
    canary.kill();
    canary.start();
    canary.wait_well();
    assert_eq!(
        canary.daemon().pid().map(|pid| digest_of(format!("/proc/{pid}/exe").as_ref())),
        Some(digest)
    );
    eventually(|| files_under(&canary.file("data/artifacts")), Vec::is_empty);
    assert_mentions(&lab.json("audit").to_string(), &["update.start", "update.rolled-out"]);
}

#[test]
#[ignore = "long"]
fn a_bad_program_is_never_committed_and_the_node_says_why() {
    let (lab, _first) = Lab::with_cluster("");
    let worker = lab.worker();
    lab.json("node label node-2 bad=yes");
    let own = lab.node(&worker)["digest"].clone();
    let whole = fs::read("/bin/true").unwrap();
    let mut foreign = whole.clone();
    // The machine in the ELF header.
    foreign[18] ^= 0x89;
    let cases = [
        ("half", whole[..whole.len() / 2].to_vec(), "truncated", ""),
        ("foreign", foreign, "another architecture", ""),
        ("other", whole, "is not hearthd", ""),
        (
            "crash",
            format!("{IMPOSTOR}echo last words >&2; exit 3").into(),
            "exit status: 3",
            "last words",
        ),
        (
            "hang",
            format!("{IMPOSTOR}echo so far >&2; exec sleep 9999").into(),
            "hung, and was killed",
            "so far",
        ),
    ];
    for (name, contents, reason, line) in cases {
        push(&lab, name, contents);
        let start = format!(
            "update start {name} -l bad --healthy-after 0 --fall-back-after 5s --wait --timeout 5m"
        );
        lab.ctl(&start).fails(1, &["halted", "node-2 fell back", reason]);
        assert_mentions(&lab.ctl("update status").succeeds().stdout, &["fell-back", reason, line]);
        worker.wait_well();
        assert_eq!(lab.node(&worker)["digest"], own);
    }

    // Only a resume has it tried again.
    let tries = || worker.log().matches("an update is to be tried").count();
    worker.kill();
    worker.start();
    worker.wait_well();
    assert_eq!((lab.update_of("node-2")["state"].clone(), tries()), (json!("fell-back"), 2));
    assert_eq!(lab.json("update resume")["changed"], true);
    eventually(tries, |tries| *tries == 3);
    lab.json("update cancel");
    assert_eq!(lab.json("update status"), json!([]));
    worker.wait_well();
}

#[test]
fn a_trial_falls_back_for_a_service_and_a_later_package_wins() {
    let (lab, _first) = Lab::with_cluster("");
    let (worker, installed) = (lab.host(), lab.path("hearthd"));
    let install = |contents: Vec<u8>| {
        fs::write(lab.path("new"), contents).unwrap();
        // Copied by another process, since a child that another test forks could keep the file open for writing.
        run(std::process::Command::new("install").args([&lab.path("new"), &installed])).succeeds();
    };
    let start = |file: &Path| {
        let mut command = worker.run_command(&installed);
        command.arg("--config").arg(file);
        drop(worker.spawn(command));
        worker.wait_well();
    };
    let file = lab.token_file("--auto-approve --label new=yes");
    install(hearthd_with("v1"));
    start(&file);
    let digest = push(&lab, "v2", hearthd_with("v2"));

    // It runs once, and fails ever after.
    lab.apply("name = 'once'\nselector = 'new'\ncommand = ['sh', '-c', 'mkdir \"$HEARTH_DATA_DIR/ran\" && exec sleep 9999']");
    eventually(|| lab.json("service list").to_string(), |list| list.contains("\"running\""));
    let failed = lab
        .ctl("update start v2 -l new --healthy-after 1h --fall-back-after 40s --wait --timeout 5m");
    failed.fails(1, &["not healthy within 40s", "the service once"]);
    assert_mentions(&lab.update_of("node-2")["log"].to_string(), &["trying the update"]);

    lab.json("service delete once --yes");
    lab.json(&format!("update start v2 -l new {QUICK} --wait --timeout 5m"));
    assert_eq!(lab.node(&worker)["digest"], digest);

    // The launcher passes a signal on, and a package that is installed later is not updated again.
    worker.shut_down();
    install(hearthd_with("v3"));
    start(&file);
    eventually(|| lab.node(&worker), |node| node["digest"] == digest_of(&installed));
    assert_mentions(&lab.update_of("node-2").to_string(), &["committed", "has since been given"]);
    assert!(!worker.file("programs").exists());
}

#[test]
#[ignore = "long"]
fn a_crash_at_any_step_leaves_a_node_that_runs() {
    let (lab, first) = Lab::with_cluster("");
    let points = [
        "update: staged#1",
        "write update: after#1",
        "update: armed#1",
        "update: slots switched#1",
    ];
    for (number, point) in points.into_iter().enumerate() {
        let name = format!("v{number}");
        let digest = push(&lab, &name, hearthd_with(&name));
        first.kill();
        first.start_with(|run| run.env("HEARTH_TEST_CRASH", point));
        lab.json(&format!("update start {name} {QUICK}"));
        first.wait_dead(point);
        first.kill();
        first.start();
        if point.starts_with("write update") {
            assert_mentions(
                text(&lab.wait_update("node-1", "fell-back")["reason"]),
                &["did not start"],
            );
            eventually(|| lab.json("update status"), |updates| updates[0]["rollout"] == "halted");
            lab.json("update resume");
        }
        lab.wait_update("node-1", "committed");
        assert_eq!(lab.node(&first)["digest"], digest, "{point}");
    }
}

#[test]
fn a_staged_update_waits_for_its_window_and_gives_way_to_a_later_one() {
    let (lab, first) = Lab::with_cluster("");
    let closed = (jiff::Timestamp::now() + std::time::Duration::from_hours(72))
        .strftime("%a 02:00-04:00 UTC");
    push(&lab, "never", format!("{IMPOSTOR}exit 1"));
    push(&lab, "notes", "text");
    lab.ctl("update start notes").fails(2, &["neither a Hearth image nor a hearthd program"]);
    lab.ctl("update start absent").fails(1, &["there is no artifact absent"]);
    lab.ctl("update pause").fails(1, &["there are no updates"]);
    run(lab.ctl_command("update start never --window").arg(closed.to_string())).succeeds();
    lab.wait_update("node-1", "staged");
    assert_mentions(text(&lab.json("update status")[0]["reason"]), &["waiting for the window"]);
    assert_eq!(
        [
            lab.json("update pause")["changed"].clone(),
            lab.json("update status")[0]["rollout"].clone()
        ],
        [json!(true), json!("paused")]
    );

    let digest = push(&lab, "v2", hearthd_with("v2"));
    lab.json(&format!("update start v2 {QUICK} --wait --timeout 5m"));
    assert_eq!(
        (lab.node(&first)["digest"].clone(), lab.json("update status").as_array().unwrap().len()),
        (digest, 1)
    );

    // A trial that is cancelled falls back, to the program that was committed.
    let (before, third) =
        (lab.node(&first)["digest"].clone(), push(&lab, "v3", hearthd_with("v3")));
    lab.json("update start v3 --healthy-after 1h");
    eventually(|| lab.node(&first), |node| node["digest"] == third);
    lab.json("update cancel");
    eventually(|| lab.node(&first), |node| node["digest"] == before);
}
