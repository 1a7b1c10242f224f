//! All nodes off, and on again.

use jiff::Timestamp;

use crate::harness::*;

fn cold_start(lab: &Lab, order: &[&Host], voters: usize) {
    order.iter().for_each(|host| host.cut_power());
    for host in order {
        host.start();
        // Each gets as far as it can before the next starts.
        eventually(
            || host.status(),
            |status| !status["reason"].is_null() || status["phase"] == "running",
        );
    }
    lab.wait_voters(voters);
    order.iter().for_each(|host| host.wait_well());
}

#[test]
fn one_two_three_and_five_members_come_back_in_any_order() {
    let (lab, [a, b, c, d, e, worker]) = Lab::with_members(1, "");
    cold_start(&lab, &[&worker, &b, &a, &c, &d, &e], 1);
    lab.set_members("add", &[&b], 2);
    cold_start(&lab, &[&a, &worker, &b], 2);
    cold_start(&lab, &[&b, &a], 2);
    c.wait_well();
    lab.set_members("add", &[&c], 3);
    for order in
        [[&a, &b, &c], [&a, &c, &b], [&b, &a, &c], [&b, &c, &a], [&c, &a, &b], [&c, &b, &a]]
    {
        cold_start(&lab, &order, 3);
    }
    lab.set_members("add", &[&d, &e], 5);
    cold_start(&lab, &[&worker, &e, &d, &c, &b, &a], 5);
    cold_start(&lab, &[&c, &a, &worker, &e, &b, &d], 5);
}

#[test]
fn one_of_three_stays_shut_and_two_suffice_after_every_certificate_has_expired() {
    let (lab, hosts) = Lab::with_members::<4>(3, "");
    let [a, b, c, worker] = &hosts;
    lab.json("cluster configure --set certificate_lifetime=5s");
    let ends_soon = |node: &serde_json::Value| {
        text(&node["certificate_expires"])
            .parse::<Timestamp>()
            .unwrap()
            .duration_since(Timestamp::now())
            .as_secs()
            < 6
    };
    eventually(|| lab.nodes(), |nodes| nodes.iter().all(ends_soon));
    lab.take_ownership(a);
    hosts.iter().for_each(Host::cut_power);
    let stopped = Timestamp::now();
    eventually(Timestamp::now, |now| now.duration_since(stopped).as_secs() > 5);

    c.start();
    worker.start();
    let status = c.wait_reason(&["cannot open alone", "node-1", "node-2"]);
    assert_eq!(
        (status["phase"].as_str(), worker.wait_reason(&["no curator"])["phase"].as_str()),
        (Some("joining"), Some("joining"))
    );
    assert!(processes_in(&c.file("run")).is_empty());
    b.start();
    worker.wait_phase("running");
    lab.json("node label node-4 written=yes");
}

#[test]
fn members_return_on_new_addresses() {
    let (lab, [a, b, c, worker]) = Lab::with_members(1, "");
    let elsewhere = || lab.host_off().address().to_string();
    let restart = |host: &Host, flags: &[&str]| host.start_with(|run| run.args(flags));

    // Alone: it calls the others.
    let address = elsewhere();
    [&a, &b, &c, &worker].into_iter().for_each(Host::kill);
    restart(&a, &["--listen", &address]);
    [&b, &c, &worker].into_iter().for_each(Host::start);
    lab.json(&format!("cluster wait --nodes 4 --timeout 90s --endpoint {address}"));
    lab.set_members("add", &[&b, &c], 3);

    // As one of three.
    let address = elsewhere();
    b.kill();
    restart(&b, &["--listen", &address]);
    eventually(|| lab.wait_voters(3), |status| status["members"][1]["address"] == address);

    // All three, and two of them are told of the third.
    let addresses = [elsewhere(), elsewhere(), elsewhere()];
    [&a, &b, &c, &worker].into_iter().for_each(Host::kill);
    restart(&a, &["--listen", &addresses[0]]);
    restart(&b, &["--listen", &addresses[1], "--endpoint", &addresses[0]]);
    restart(&c, &["--listen", &addresses[2], "--endpoint", &addresses[0]]);
    worker.start();
    // What the cluster knew before the cut can pass for its goal, and the context learns from this.
    let wait = format!("cluster wait --voters 3 --nodes 4 --endpoint {}", addresses[2]);
    eventually(
        || lab.json(&wait),
        |status| (0..3).all(|index| status["members"][index]["address"] == addresses[index]),
    );
    worker.wait_well();
    a.kill();
    lab.json("node label node-4 written=yes");
}
