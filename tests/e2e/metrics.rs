//! Metrics, health checks and alert rules, with Prometheus's own programs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use hearth_launcher::{Service, Stop};

use crate::harness::*;

const PAGE: &str = include_str!("../../docs/monitoring.md");
const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging");

struct Prometheus(Service);

impl Drop for Prometheus {
    fn drop(&mut self) {
        self.0.stop(Stop::AtOnce).unwrap();
    }
}

#[test]
fn prometheus_scrapes_a_node_and_the_docs_and_rules_name_what_it_has() {
    let lab = Lab::new();
    let (host, file) = (lab.host(), lab.init(""));
    host.start_with(|run| watched(&host, run).args(["--metrics-fleet", "--config"]).arg(file));
    lab.take_ownership(&host);
    // It has no port for metrics.
    let worker = lab.worker();
    lab.apply("name = 'app'\nrole = 'consensus'\ncommand = ['false']\nhealthy_after = '1h'");
    lab.json("backup create --out backup.age");
    lab.ctl("node describe absent").fails(1, &[]);
    let restarts = r#"hearth_runnable_restarts_total{path="root.roles.services.app"} "#;
    let metrics = wait_metrics(&host, &[r#"hearth_rollout_halted{service="app"} 1"#, restarts]);
    assert_mentions(
        &metrics,
        &[
            "hearth_phase{phase=\"running\"} 1\n",
            "hearth_calls_total{method=\"GetNodes\",outcome=\"not-found\"} 1\n",
            "hearth_call_duration_seconds_count{method=\"CreateBackup\"} 1\n",
            "hearth_certificate_lifetime_seconds{subject=\"service/app\"} 86400\n",
            "hearth_nodes{health=\"healthy\"} 2\n",
        ],
    );
    fs::write(lab.path("metrics"), &metrics).unwrap();
    let mut check = Command::new("promtool");
    let check = check
        .args(["check", "metrics"])
        .stdin(File::open(lab.path("metrics")).unwrap())
        .output()
        .unwrap();
    assert!(check.status.success(), "{check:?}");
    for words in [["check", "rules", "alerts.yml"], ["test", "rules", "alerts-test.yml"]] {
        run(Command::new("promtool").current_dir(PACKAGING).args(words)).succeeds();
    }
    let served: BTreeSet<_> = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
        .collect();
    assert_eq!(names(PAGE), served);
    assert!(names(include_str!("../../packaging/alerts.yml")).is_subset(&served));

    let (ip, rules) = (host.address().ip(), format!("{PACKAGING}/alerts.yml"));
    let config = blocks(PAGE, "yaml")[0]
        .replace("10.0.0.1", &ip.to_string())
        .replace("/usr/share/hearth/alerts.yml", &format!("{rules:?}"));
    fs::write(lab.path("prometheus.yml"), config + "global: {scrape_interval: 1s}").unwrap();
    let (prometheus, mut command) =
        (Prometheus(Service::new(&lab.path(""), "prometheus")), Command::new("prometheus"));
    command
        .current_dir(lab.path(""))
        .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
    command.arg(format!("--web.listen-address={ip}:19090"));
    drop(prometheus.0.start(command).unwrap());
    let query = format!("{ip}:19090/api/v1/query?query=hearth_backup_age_seconds");
    eventually(|| get(&query), |answer| answer.contains(r#""kind":"downloaded""#));
    let ask = |query: &str| {
        let mut promtool = Command::new("promtool");
        run(promtool.args(["query", "instant", &format!("http://{ip}:19090"), query]))
            .succeeds()
            .stdout
    };
    let through_curator = format!("hearth_connected{{instance=\"{}\"}}", worker.name());
    eventually(|| ask(&through_curator), |answer| answer.contains("=> 1 "));
    worker.kill();
    eventually(|| ask("up == 0"), |answer| answer.contains(worker.name()));

    let dashboard: serde_json::Value =
        serde_json::from_str(include_str!("../../packaging/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = text(&target["expr"]);
        assert!(!names(query).is_empty() && names(query).is_subset(&served), "{query}");
        ask(&query.replace("$__rate_interval", "1m"));
    }
}

#[test]
fn readiness_and_the_quorum_margin_follow_the_loss_of_members() {
    let (lab, [first, second, third]) = Lab::with_members(3, "");
    let check = |path: &str| get(&format!("{}:7836/{path}", first.address().ip()));
    first.kill();
    first.start_with(|run| watched(&first, run));
    wait_metrics(&first, &["hearth_quorum_margin 1\n", "hearth_voters 3\n"]);
    eventually(|| check("readyz"), |answer| answer == "ok\n200");
    lab.wait_voters(3);
    third.kill();
    wait_metrics(&first, &["hearth_quorum_margin 0\n"]);
    second.kill();
    wait_metrics(&first, &["hearth_quorum_margin -1\n", "hearth_connected 0\n"]);
    // Its own curator may take it in for a moment, until etcd has noticed that it has no leader.
    eventually(|| check("readyz"), |answer| answer == "no curator\n503");
    assert_eq!(check("healthz"), "ok\n200");
    assert!(check("other").ends_with("404") && check("nodes").ends_with("404"));
}

fn watched<'a>(host: &Host, run: &'a mut Command) -> &'a mut Command {
    run.arg(format!("--metrics-listen={}", host.address().ip()))
}

/// The body, and then the status.
fn get(url: &str) -> String {
    run(Command::new("curl").args(["-qs", "--noproxy", "*", "-m", "60", "-w", "%{http_code}", url]))
        .stdout
}

#[track_caller]
fn wait_metrics(host: &Host, parts: &[&str]) -> String {
    let url = format!("{}:7836/metrics", host.address().ip());
    let answer = eventually(|| get(&url), |answer| parts.iter().all(|part| answer.contains(part)));
    answer.strip_suffix("200").unwrap().into()
}

fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    words
        .filter(|word| word.starts_with("hearth_"))
        .map(|word| word.trim_end_matches("_bucket"))
        .collect()
}
