//! Link policies, bad links, and the spreading of workers over the curators.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// The curators that a node is connected to, each with the revision at which that was last written.
fn presence(member: &Host, node: &Host) -> Vec<(String, u64)> {
    let found = member
        .etcdctl(&format!("get --prefix /hearth/presence/{}/", text(&node.status()["node_id"])));
    let entry = |entry: &Value| {
        let key = data_encoding::BASE64.decode(text(&entry["key"]).as_bytes()).unwrap();
        let curator = String::from_utf8(key).unwrap().rsplit('/').next().unwrap().to_owned();
        (curator, entry["mod_revision"].as_u64().unwrap())
    };
    found["kvs"].as_array().into_iter().flatten().map(entry).collect()
}

fn revision(member: &Host) -> u64 {
    member.etcdctl("get /hearth/format")["header"]["revision"].as_u64().unwrap()
}

#[test]
fn a_policy_is_checked_listed_exported_and_pruned() {
    let (lab, [_member, _worker]) = Lab::with_members(1, "");
    for (flags, cause) in [
        ("", "needs heartbeat, download or upload"),
        ("--heartbeat 1s", "from 4s to 10m"),
        ("--download 1MB", "bits a second"),
        ("--download 64kbit", "at least 128kbit"),
    ] {
        lab.ctl(&format!("link limit all -l !wired {flags}")).fails(2, &[cause]);
    }
    for changed in [true, false] {
        let made = lab.json("link limit all -l !wired --heartbeat 60s --download 1.5Mbit");
        assert_eq!(made, json!({"changed": changed, "name": "all", "nodes": 1}));
    }
    let listed = json!([{"name": "all", "selector": "!wired", "heartbeat": "1m", "download": "1500kbit", "upload": null, "nodes": 1}]);
    assert_eq!(lab.json("link list"), listed);

    lab.json("export --out fleet");
    lab.ctl("diff fleet --exit-code").succeeds();
    lab.json("link remove all");
    lab.ctl("link remove all").fails(1, &["all"]);
    lab.json("apply fleet");
    assert_eq!(lab.json("link list"), listed);
    lab.sh("sed -i '/^heartbeat/d; s/1500kbit/fast/' fleet/link-policies/all.toml");
    lab.ctl("check fleet").fails(2, &["all.toml", "is not a rate"]);
    lab.sh("rm fleet/link-policies/all.toml");
    lab.json("apply fleet --prune --kind link-policy --yes");
    assert_eq!(lab.json("link list"), json!([]));
}

#[test]
fn a_slow_heartbeat_holds_for_both_ends_until_its_policy_is_removed() {
    let (lab, [member, usual, slow, idle]) = Lab::with_members(1, "--tpm-mode disabled");
    lab.json(&format!("node label {} wired=yes", usual.name()));
    lab.json("link limit mobile -l !wired --heartbeat 10m");
    // It comes after the policy on each node's stream.
    lab.apply("name = 'app'\nselector = ''\nhealthy_after = '1s'\ncommand = ['sleep', '1d']");
    lab.wait_rollout("app", "complete");

    [&usual, &slow].into_iter().for_each(|host| host.signal(Signal::STOP));
    let start = Instant::now();
    eventually(|| lab.node(&usual)["health"].take(), |health| health != "healthy");
    let before = presence(&member, &idle);
    // Longer than either end bears silence with no policy.
    sleep(Duration::from_secs(22).saturating_sub(start.elapsed()));
    assert_eq!(lab.node(&slow)["health"], "healthy");
    assert_eq!(presence(&member, &idle), before);

    // Its dead connection would last for half an hour, if its next run did not have it questioned.
    slow.signal(Signal::CONT);
    let (again, describe) =
        (lab.host(), format!("node describe {}", text(&idle.status()["node_id"])));
    idle.signal(Signal::STOP);
    run(Command::new("cp").arg("-a").args([idle.state_dir(), again.state_dir()])).succeeds();
    again.start();
    eventually(
        || lab.json(&describe)["address"].take(),
        |address| *address == again.address().to_string(),
    );

    lab.json("link remove mobile");
    let health_when_paused = || {
        slow.signal(Signal::CONT);
        sleep(Duration::from_secs(10));
        slow.signal(Signal::STOP);
        sleep(Duration::from_secs(13));
        lab.node(&slow)["health"].take()
    };
    eventually(health_when_paused, |health| health != "healthy");
    [&usual, &slow].into_iter().for_each(|host| host.signal(Signal::CONT));
}

#[test]
fn a_worker_leaves_a_curator_that_has_gone_silent() {
    let (_lab, [member, worker]) = Lab::with_members(1, "");
    member.signal(Signal::STOP);
    eventually(|| worker.log(), |log| log.contains("it has been silent for 20s"));
    member.signal(Signal::CONT);
    worker.wait_well();
}

#[test]
fn workers_spread_over_the_curators_and_return_to_one_that_comes_back() {
    let (lab, hosts) = Lab::with_members::<6>(3, "");
    let (members, workers) = hosts.split_at(3);
    let token = Simulated::token_in(&lab.token_file("--auto-approve"));
    for _ in 0..32 {
        block_on(Simulated::new(&lab, &members[0]).present(token.expose())).unwrap();
    }
    // A node's order changes at the next change that concerns it.
    lab.json("cluster configure --set backup_count=5");
    let first_of = |worker: &Host| {
        let first = worker.stored("boot/directory").unwrap()["curators"][0].take();
        members.iter().find(|member| first == member.address().to_string()).unwrap()
    };
    let wait_at_first = |worker: &Host| {
        let look =
            || (presence(first_of(worker), worker), first_of(worker).status()["node_id"].take());
        eventually(look, |(at, first)| at.len() == 1 && *first == at[0].0);
    };
    workers.iter().for_each(wait_at_first);
    let newcomer = lab.worker();
    wait_at_first(&newcomer);

    let lost = first_of(&newcomer);
    let other = members.iter().find(|member| member.name() != lost.name()).unwrap();
    let id = lost.status()["node_id"].take();
    lost.kill();
    eventually(|| presence(other, &newcomer), |at| at.iter().any(|(curator, _)| id != *curator));
    lost.start();
    lost.wait_well();
    workers.iter().chain([&newcomer]).for_each(wait_at_first);
}

#[test]
#[ignore = "long"]
fn on_a_thin_link_a_node_enrols_takes_an_artifact_and_stays_healthy_for_ten_minutes() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        let (link, _member) = ThinLink::with_cluster(&lab);
        let (node, start) = (link.worker(&lab), Instant::now());
        lab.json(&format!("node label {} shop=yes", node.name()));
        lab.sh("mkdir app; head -c 4194304 /dev/urandom >app/data; printf '#!/bin/sh\\nexec sleep 1d' >app/run; chmod +x app/run");
        lab.json("artifact push app app");
        lab.apply("name = 'app'\nselector = 'shop'\nartifact = 'app'\ncommand = ['$(HEARTH_ARTIFACT_DIR)/run']");
        let before = node.log().len();
        while start.elapsed() < Duration::from_mins(10) {
            assert_eq!(lab.node(&node)["health"], "healthy");
            sleep(Duration::from_secs(1));
        }
        assert_eq!(placements(&lab.service("app")), ["node-2 running 1"]);
        let log = node.log().split_off(before);
        assert!(!log.contains("curator") && !log.contains("cannot fetch"), "{log}");
    });
}

#[test]
#[ignore = "long"]
fn a_link_that_drops_each_minute_costs_few_writes_and_restarts_no_service() {
    const DROPS: u64 = 8;
    in_own_namespaces(|| {
        let lab = Lab::new();
        let (link, member) = ThinLink::with_cluster(&lab);
        let node = link.worker(&lab);
        lab.json(&format!("node label {} shop=yes", node.name()));
        lab.apply("name = 'app'\nselector = 'shop'\ncommand = ['sh', '-c', 'echo started; exec sleep 1d']");
        lab.wait_rollout("app", "complete");
        let before = revision(&member);
        for down in [5, 15, 25, 40].into_iter().cycle().take(DROPS as usize) {
            for (is_down, seconds) in [(true, down), (false, 60 - down)] {
                link.set_down(is_down);
                sleep(Duration::from_secs(seconds));
            }
        }
        node.wait_well();
        let writes = revision(&member) - before;
        assert!((1..=3 * DROPS).contains(&writes), "{writes}");
        assert_eq!(
            lab.wait_output(&node, "app", |output| !output.is_empty()).matches("started").count(),
            1
        );
    });
}
