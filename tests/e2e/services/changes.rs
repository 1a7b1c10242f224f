//! How far a change goes, and what it restarts.

use std::fs;

use hearth_model::NodeId;

use crate::harness::*;

#[test]
fn a_halted_revision_stays_on_the_node_that_has_it_and_reaches_no_other() {
    let (lab, mut hosts) = Lab::with_members::<2>(1, "");
    // The rollout then has passed the place of the node that comes to match.
    hosts.sort_by_cached_key(|host| text(&lab.node(host)["id"]).parse::<NodeId>().unwrap());
    let [later, victim] = &hosts;
    let file = |word: &str, wait: &str, end: &str| {
        format!(
            "name = 'app'\nselector = 'app'\nhealthy_after = '{wait}'\ncommand = ['sh', '-c', 'echo {word} >>starts; {end}']"
        )
    };
    let starts =
        |host: &Host| fs::read_to_string(host.file("data/services/app/starts")).unwrap_or_default();
    lab.json(&format!("node label {} app=yes", victim.name()));
    lab.apply(&file("good", "0s", "exec sleep 1d"));
    eventually(|| starts(victim), |starts| starts == "good\n");
    lab.wait_rollout("app", "complete");
    lab.apply(&file("bad", "1h", "exit 3"));
    lab.wait_rollout("app", "halted");

    lab.json(&format!("node label {} app=yes", later.name()));
    assert_eq!(eventually(|| starts(later), |starts| !starts.is_empty()), "good\n");
    assert_mentions(&lab.ctl("service apply service.toml").succeeds().stderr, &["has halted"]);
    assert_eq!(lab.service("app")["rollout"], "halted");

    victim.kill();
    let before = starts(victim);
    victim.start();
    let after = eventually(|| starts(victim), |starts| *starts != before);
    assert!(after.lines().skip(1).all(|line| line == "bad"), "{after}");
    assert!(starts(later).lines().all(|line| line == "good"));
}

#[test]
fn a_change_of_files_reloads_a_service_and_halts_if_that_ends_it() {
    let (lab, host) = Lab::with_cluster("");
    let apply = |wait: &str, tables: &str| {
        let script = r#"
cd "$HEARTH_RUN_DIR"
look() { grep -q fatal conf && exit 3; echo "$1:" $(cat conf extra secrets/* 2>/dev/null); }
trap 'look reloaded' HUP
look started
while :; do sleep 1d & wait $!; done"#;
        let keys =
            format!("name = 'app'\nselector = ''\nreload_signal = 'HUP'\nhealthy_after = '{wait}'");
        let file = format!(
            "{keys}\nstop_timeout = '1s'\ncommand = ['sh', '-c', '''{script}''']\n{tables}"
        );
        fs::write(lab.path("app.toml"), file).unwrap();
        lab.ctl("service apply app.toml --wait")
    };
    let said = |last: &str| {
        let output = lab.wait_output(&host, "app", |output| output.contains(last));
        let is_own = |line: &&str| line.starts_with("started:") || line.starts_with("reloaded:");
        output.lines().filter(is_own).collect::<Vec<_>>().join("; ")
    };
    apply("0s", "files = { conf = 'one', extra = '+' }").succeeds();
    said("one");
    apply("0s", "files = { conf = 'two' }\nsecrets = { key = '!' }").succeeds();
    assert_eq!(said("two"), "started: one+; reloaded: two!");
    assert_eq!(placements(&lab.service("app")), ["node-1 running 2"]);

    // Its health is judged afresh, though the process is the same.
    apply("1h", "files = { conf = 'fatal' }").fails(1, &["halted", "revision 3", "exit status: 3"]);
    apply("0s", "files = { conf = 'three' }").succeeds();
    assert!(said("three").ends_with("started: three"));

    // The node's labels make 35 MB of a file that is within the limit.
    let labels: Vec<_> =
        (0..100).map(|number| format!("key-{number}={}", "v".repeat(60))).collect();
    lab.json(&format!("node label node-1 {}", labels.join(" ")));
    let swollen = format!("files = {{ conf = '{}' }}", "$(HEARTH_NODE_LABELS)".repeat(5000));
    apply("0s", &swollen).fails(1, &["halted", "over 8 MiB"]);
}
