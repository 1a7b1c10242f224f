//! Limits, jobs, overrides and peers. The limits need root, as control groups do.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::clocks::{set_clock, with_clock};
use crate::harness::*;

fn shell_service(name: &str, script: &str, more: &str) -> String {
    format!(
        "name = '{name}'\nselector = ''\nhealthy_after = '0s'\ncommand = ['sh', '-c', '''{script}''']\n{more}"
    )
}

fn wait_error(lab: &Lab, name: &str, words: &[&str]) -> Value {
    let has_them =
        |node: &Value| words.iter().all(|word| node["last_error"].to_string().contains(word));
    eventually(|| lab.service(name)["nodes"][0].take(), has_them)
}

#[test]
fn limits_hold_and_no_process_outlives_its_service() {
    in_own_namespaces(|| {
        let (lab, first) = Lab::with_cluster("");
        lab.apply(&shell_service("hog", "exec tail /dev/zero", "limits = { memory = '32MiB' }"));
        wait_error(&lab, "hog", &["killed for memory", "32MiB"]);
        lab.json("service delete hog --yes");
        lab.apply(&shell_service(
            "forks",
            "for n in 1 2 3 4 5; do sleep 1d & echo forked $n; done; wait",
            "limits = { processes = 3 }",
        ));
        let output = lab
            .wait_output(&first, "forks", |output| output.to_lowercase().contains("cannot fork"));
        assert!(output.contains("forked 2") && !output.contains("forked 3"), "{output}");
        lab.json("service delete forks --yes");

        // A busy machine can only give it less.
        lab.apply(&shell_service(
            "spin",
            "timeout 3 sh -c 'while :; do :; done'; times; exec sleep 1d",
            "limits = { cpu = 0.1 }",
        ));
        let output = lab.wait_output(&first, "spin", |output| output.matches("0m").count() == 4);
        let seconds = output.lines().last().unwrap().split(['m', 's']).nth(1).unwrap();
        assert!(seconds.parse::<f64>().unwrap() < 1.0, "{output}");

        // Neither its process group nor its shim could end this one.
        let script =
            "[ -e was ] && exec sleep 1d; touch was; setsid sleep 2d & sleep 0.2; kill -9 $PPID";
        lab.apply(&shell_service("stray", script, ""));
        let processes = || processes_in(&first.file("data/services/stray")).concat();
        eventually(processes, |all| all.contains("1d") && !all.contains("2d"));
    });
}

#[test]
fn a_service_does_not_run_with_limits_that_cannot_be_enforced() {
    in_own_namespaces(|| {
        run(Command::new("mount").args(["-t", "tmpfs", "-o", "ro", "tmpfs", "/sys/fs/cgroup"]))
            .succeeds();
        let (lab, first) = Lab::with_cluster("");
        lab.apply(&shell_service("free", "exec sleep 1d", "user = 'root'"));
        lab.apply(&shell_service("bound", "echo started", "user = 'root'\nlimits = { cpu = 1 }"));
        assert_eq!(wait_error(&lab, "bound", &["cannot enforce its limits"])["state"], "failing");
        lab.wait_placements("free", &["node-1 running 1"]);
        assert!(!first.log().contains("bound: started"));
    });
}

#[test]
fn a_job_runs_once_or_when_it_is_told_or_due_and_keeps_its_results() {
    let (lab, first) = Lab::with_cluster("");
    let count = |name: &str| {
        fs::read_to_string(first.file(&format!("data/services/{name}/runs")))
            .unwrap_or_default()
            .len()
    };
    let results = |name: &str| {
        let runs = lab.json(&format!("service show {name}"))["nodes"][0]["runs"].take();
        runs.as_array().unwrap().iter().map(|run| run["error"].clone()).collect::<Vec<_>>()
    };
    let apply = |name, script: &str, more| {
        fs::write(
            lab.path("job.toml"),
            shell_service(name, &format!("echo >>runs; {script}"), more),
        )
        .unwrap();
        lab.ctl("service apply job.toml --wait")
    };
    apply("migrate", "true", "schedule = 'once'").succeeds();
    assert_eq!(
        (count("migrate"), placements(&lab.service("migrate"))),
        (1, vec!["node-1 succeeded 1".into()])
    );
    lab.ctl("service restart migrate").fails(2, &["ctl service run"]);
    lab.json("service run migrate --wait");
    apply("slow", "[ -e quick ] || sleep 1d", "schedule = 'once'\ndeadline = '3s'")
        .fails(1, &["deadline of 3s"]);
    fs::write(first.file("data/services/slow/quick"), "").unwrap();
    lab.json("service run slow --wait");
    assert_eq!(results("slow"), [json!(null), json!("it was stopped at its deadline of 3s")]);

    // It is due in two hours, and again on each of the next days, while the node is off.
    let later =
        (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(2 + 9)).strftime("%M %H");
    apply(
        "daily",
        "echo no paper >&2; exit 4",
        &format!("schedule = '{later} * * *'\ntime_zone = 'Asia/Tokyo'"),
    )
    .succeeds();
    assert_eq!(
        (count("daily"), placements(&lab.service("daily"))),
        (0, vec!["node-1 scheduled 1".into()])
    );
    first.kill();
    let clock = lab.path("clock");
    set_clock(&clock, "+72h");
    first.start_with(|run| with_clock(run, &clock));
    eventually(|| first.log(), |log| log.contains("daily: the run has failed"));
    first.kill();
    first.start();
    assert_eq!(wait_error(&lab, "daily", &["exit status: 4", "no paper"])["state"], "failing");
    lab.wait_placements("migrate", &["node-1 succeeded 2"]);
    assert_eq!([count("daily"), count("migrate"), results("migrate").len()], [1, 2, 2]);
}

#[test]
fn a_site_gets_only_its_own_settings_and_its_own_peers_first() {
    let (lab, [_member, a, b]) = Lab::with_members(1, "");
    lab.json("node label node-2 shop=yes topology.kubernetes.io/zone=a");
    lab.json("node label node-3 shop=yes topology.kubernetes.io/zone=b");
    let file = |store_b: &str| {
        format!(
            r#"name = "till"
            selector = "shop"
            uses = ["db"]
            healthy_after = "0s"
            command = ["sh", "-c", """cd "$HEARTH_RUN_DIR"; echo start $STORE $(cat secrets/*)
                while sleep 0.2; do
                    now="peers: $(echo $(grep -o 'node-.' peers/db.json) $(getent hosts db.service.$HEARTH_DOMAIN | cut -d ' ' -f 1))."
                    [ "$now" = "$before" ] || echo "$now"; before=$now
                done"""]
            environment = {{ STORE = "none" }}
            [[override]]
            selector = "topology.kubernetes.io/zone=a"
            environment = {{ STORE = "a" }}
            secrets = {{ a = "pin-a" }}
            [[override]]
            selector = "topology.kubernetes.io/zone=b"
            environment = {{ STORE = "{store_b}" }}
            secrets = {{ b = "pin-b" }}"#
        )
    };
    let starts = |host, last: &str| {
        lab.wait_output(host, "till", |output| output.contains(last)).matches("start ").count()
    };
    let wait_peers = |host, peers: &[&Host]| {
        let words = peers
            .iter()
            .map(|peer| peer.name().into())
            .chain(peers.iter().map(|peer| peer.address().ip().to_string()));
        let line = format!("peers: {}.\n", words.collect::<Vec<String>>().join(" "));
        lab.wait_output(host, "till", |output| output.ends_with(&line));
    };
    lab.apply(&file("b"));
    wait_peers(&a, &[]);
    lab.apply("name = 'db'\nselector = 'shop'\nhealthy_after = '0s'\ncommand = ['sleep', '1d']");
    wait_peers(&a, &[&a, &b]);
    wait_peers(&b, &[&b, &a]);

    lab.apply(&file("c"));
    lab.wait_placements("till", &["node-2 running 2", "node-3 running 2"]);
    assert_eq!([starts(&a, "start a pin-a\n"), starts(&b, "start c pin-b\n")], [1, 2]);
    lab.add_user("viewer", "viewer");
    let [own, others] = [lab.ctl("service show till"), lab.ctl_as("viewer", "service show till")]
        .map(|ran| ran.succeeds().stdout);
    assert!(
        own.contains("STORE = \"c\"")
            && !others.contains("STORE = \"c\"")
            && !own.contains("pin-a"),
        "{own}{others}"
    );

    b.kill();
    wait_peers(&a, &[&a]);
    lab.json("node label node-2 topology.kubernetes.io/zone=b");
    assert_eq!(starts(&a, "start c pin-b\n"), 2);
}
