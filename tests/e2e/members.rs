//! Growing, shrinking and replacing the members.

use hearth_launcher::Stop;
use serde_json::json;

use crate::harness::*;

#[test]
fn one_three_five_three_two_one_loses_no_write() {
    let (lab, [a, b, c, d, e]) = Lab::with_members(1, "");
    lab.while_writing(|writer| {
        let change = |verb, hosts: &[&Host], voters| {
            lab.set_members(verb, hosts, voters);
            writer.wait_for_more();
        };
        change("add", &[&b, &c], 3);
        assert_eq!(
            [&a, &c].map(|host| lab.keys_held(host)),
            [["node-2", "node-3"], ["node-1", "node-2"]]
        );
        change("add", &[&d, &e], 5);
        change("remove", &[&a, &c], 3);
        change("remove", &[&b], 2);
        assert_eq!(lab.keys_held(&e), ["node-4"]);
        change("remove", &[&d], 1);
        assert_eq!(lab.keys_held(&e), ["node-5"]);
    });
    for former in [&a, &b, &c, &d] {
        former.wait_erased();
        eventually(
            || lab.open_node(&e, former),
            |(configuration, _, vault)| {
                configuration["roster"].is_null() && vault["store"].is_null()
            },
        );
    }
    let all = [&a, &b, &c, &d, &e];
    all.into_iter().for_each(Host::cut_power);
    all.into_iter().for_each(Host::start);
    all.into_iter().for_each(Host::wait_well);
}

/// The first daemon to reach each step dies there, and then the power goes for all.
#[test]
fn a_power_cut_to_all_at_any_step_of_growing_or_shrinking() {
    let (lab, hosts) = Lab::with_members::<3>(1, "");
    let steps = lab.path("steps");
    std::fs::create_dir(&steps).unwrap();
    let cut_power = || {
        hosts.iter().for_each(Host::kill);
        hosts
            .iter()
            .for_each(|host| host.start_with(|run| run.env("HEARTH_TEST_CRASH_ONCE", &steps)));
    };
    cut_power();
    let endpoints = hosts.each_ref().map(|host| host.address().to_string()).join(",");
    for (wish, voters) in [
        ("add consensus node-2", 2),
        ("add consensus node-3", 3),
        ("remove consensus node-1", 2),
        ("remove consensus node-3", 1),
    ] {
        for words in
            [format!("node role {wish}"), format!("cluster wait --voters {voters} --nodes 3")]
        {
            let mut is_done = false;
            while !is_done {
                let look = || {
                    (
                        lab.ctl(&format!("{words} --timeout 1s --endpoint {endpoints}")),
                        hosts.iter().all(|host| host.daemon().is_running()),
                    )
                };
                (_, is_done) = eventually(look, |(ran, all_run)| ran.code == Some(0) || !all_run);
                if !is_done {
                    cut_power();
                }
            }
        }
    }
    // There are nearly thirty. The cut for one can come in the middle of the next, so none is certain.
    let passed = files_under(&steps);
    assert!(passed.len() >= 20, "{passed:#?}");
    hosts.iter().for_each(Host::kill);
    hosts[1].start();
    hosts[1].wait_well();
}

#[test]
fn a_change_that_would_lose_quorum_is_refused() {
    let (lab, [a, b, c, d]) = Lab::with_members(3, "");
    lab.ctl("node role remove consensus node-1 node-2 node-3").fails(1, &["last consensus member"]);
    lab.ctl("node suspend node-2").fails(1, &["role remove consensus"]);
    c.kill();
    let is_down = |status: &serde_json::Value| status["members"][2]["healthy"] == false;
    for curator in [&a, &b] {
        eventually(
            || lab.json(&format!("cluster status --endpoint {}", curator.address())),
            is_down,
        );
    }
    for words in ["role remove consensus node-2", "decommission --yes node-1"] {
        lab.ctl(&format!("node {words}"))
            .fails(1, &["would lose its quorum", "decommission node-3"]);
    }
    lab.json(&format!("node role add consensus {}", d.name()));
    eventually(
        || lab.json("cluster status"),
        |status| text(&status["pending"]).contains("node-3 is down"),
    );
    c.start();
    lab.wait_voters(4);
}

#[test]
fn decommissioning_a_member_names_those_that_still_have_its_key() {
    let (lab, [a, b, c, d, e]) = Lab::with_members(5, "");
    // A live one, through its own curator, while another is away.
    b.kill();
    let gone = lab
        .ctl(&format!(
            "node decommission --yes -o json node-1 --timeout 90s --endpoint {}",
            a.address()
        ))
        .succeeds();
    assert_mentions(&gone.stderr, &["yet to be dropped by node-2"]);
    assert_eq!(gone.json()["changed"], true);
    a.wait_phase("decommissioned");
    assert!(!a.file("data/etcd").exists() && lab.keys_held(&a).is_empty());
    assert!(lab.keys_held(&b).contains(&"node-1".into()));
    b.start();
    lab.wait_voters(4);
    assert_eq!(lab.keys_held(&b), ["node-3", "node-4", "node-5"]);
    assert_eq!(lab.json("node decommission --yes node-1")["nodes"][0]["key_holders"], json!(null));

    // A dead one, which returns while there is no quorum, and again when there is.
    e.kill();
    lab.json("node decommission --yes node-5 --timeout 90s");
    lab.wait_voters(3);
    [&c, &d].into_iter().for_each(Host::kill);
    b.wait_reason(&["no quorum"]);
    e.start();
    e.wait_reason(&["cannot open alone"]);
    c.start();
    e.wait_phase("decommissioned");
    assert!(!e.file("data/etcd").exists() && lab.keys_held(&e).is_empty());
    assert!(!b.log().contains("so node-5"));
}

#[test]
fn a_node_that_never_catches_up_is_evicted_and_makes_way() {
    let (lab, _first) = Lab::with_cluster("");
    let (broken, file) = (lab.host(), lab.token_file("--auto-approve --role consensus"));
    broken.start_with(|run| run.arg("--config").arg(&file).args(["--etcd", "/no/etcd"]));
    broken.wait_phase("running");
    eventually(|| lab.node(&broken), |node| text(&node["reason"]).contains("no etcd at /no/etcd"));
    let good = lab.host();
    good.start_from(&file);
    let is_voter =
        |member: &serde_json::Value| member["name"] == "node-3" && member["voter"] == true;
    eventually(
        || lab.json("cluster status"),
        |status| status["members"].as_array().unwrap().iter().any(is_voter),
    );
    assert!(lab.keys_held(&broken).is_empty());
    lab.set_members("remove", &[&broken], 2);
}

#[test]
fn an_unused_role_draws_a_warning() {
    let (lab, first) = Lab::with_cluster("");
    assert_mentions(
        &lab.ctl("node role add concensus node-1").succeeds().stderr,
        &["nothing uses the role concensus"],
    );
    assert_eq!(lab.node(&first)["roles"], json!(["concensus", "consensus"]));
    let remove = || lab.json("node role remove concensus node-1")["changed"].clone();
    assert_eq!([remove(), remove()], [true, false]);
    lab.ctl("node role add Bad_Role node-1").fails(2, &["not a role"]);
}

#[test]
fn the_leader_is_killed_and_then_all_are_restarted_in_turn() {
    let (lab, hosts) = Lab::with_members::<4>(3, "");
    let (leader, worker) = (lab.leader(&hosts), &hosts[3]);
    assert!(
        processes_in(&leader.state_dir())
            .iter()
            .any(|line| line.contains("--election-timeout=1000"))
    );
    worker.kill();
    worker.start_with(|run| run.args(["--endpoint", &leader.address().to_string()]));
    worker.wait_well();
    let ids = [worker, leader].map(|host| text(&host.status()["node_id"]).to_owned());
    let other = hosts.iter().find(|host| host.name() != leader.name()).unwrap();

    lab.while_writing(|writer| {
        leader.kill();
        writer.wait_for_more();
        let attendances =
            || other.etcdctl(&format!("get --prefix --keys-only /hearth/presence/{}", ids[0]));
        let has_moved = |reply: &serde_json::Value| {
            reply["kvs"]
                .as_array()
                .into_iter()
                .flatten()
                .any(|entry| !bytes(&entry["key"]).ends_with(ids[1].as_bytes()))
        };
        eventually(attendances, has_moved);
        assert_eq!(lab.node(worker)["health"], "healthy");
        leader.start();
        lab.wait_voters(3);

        for member in &hosts[..3] {
            member.daemon().stop(Stop::Gently).unwrap();
            writer.wait_for_more();
            member.start();
            lab.wait_voters(3);
        }
    });
    worker.wait_well();
}
