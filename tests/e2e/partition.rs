//! A member and a worker in a network namespace that nftables cuts off from the rest.

use std::process::Command;

use crate::harness::*;

const NAME: &str = "partition::a_member_in_a_minority_grants_nothing_and_catches_up";
const INSIDE: &str = "HEARTH_TEST_IN_NAMESPACE";
const ISLAND: &[&str] = &["ip", "netns", "exec", "island"];
const NETWORK: &str = "
    mount -t tmpfs tmpfs /run
    ip link set lo up
    ip netns add island
    ip link add shore type veth peer name pier netns island
    ip address add 10.9.0.1/24 dev shore
    ip link set shore up
    ip -n island address add 10.9.0.2/24 dev pier
    ip -n island link set pier up
    ip -n island link set lo up
    exec \"$@\"";
const CUT: &str = "table inet cut {
    chain in { type filter hook input priority 0; iifname pier drop; }
    chain out { type filter hook output priority 0; oifname pier drop; }
}";

#[test]
fn a_member_in_a_minority_grants_nothing_and_catches_up() {
    if std::env::var_os(INSIDE).is_none() {
        // The test runs again, in namespaces where it is root and has a network of its own.
        let mut own = Command::new(std::env::current_exe().unwrap());
        let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
        own.args(["--exact", NAME]).env(INSIDE, "1").env("PATH", path);
        let inner = run(&mut wrapped(&own, &["unshare", "-Urnm", "sh", "-ec", NETWORK, "sh"]));
        return assert!(inner.stdout.contains("1 passed"), "{}{}", inner.stdout, inner.stderr);
    }
    let lab = Lab::new();
    let [a, b, cut, staying, rebooting, pending] = std::array::from_fn(|_| lab.host_off());
    let ashore = |host: &Host, port: u16, file: &std::path::Path| {
        host.start_with(|run| {
            run.args(["--tpm", "none", "--listen", &format!("10.9.0.1:{port}"), "--config"])
                .arg(file)
        });
    };
    let on_island = |host: &Host, port: u16, file: &std::path::Path| {
        let mut daemon = host.run();
        daemon.args([
            "--tpm",
            "none",
            "--listen",
            &format!("10.9.0.2:{port}"),
            "--endpoint",
            "10.9.0.2:1",
            "--config",
        ]);
        drop(host.spawn(wrapped(daemon.arg(file), ISLAND)));
    };
    ashore(&a, 1, &lab.init(""));
    lab.json("takeownership --endpoint 10.9.0.1:1");
    let file = lab.token_file("--auto-approve");
    ashore(&b, 2, &file);
    on_island(&cut, 1, &file);
    lab.json("cluster wait --nodes 3");
    lab.set_members("add", &[&b, &cut], 3);
    on_island(&staying, 2, &file);
    on_island(&rebooting, 3, &file);
    on_island(&pending, 4, &lab.token_file(""));
    lab.json("cluster wait --nodes 5");
    staying.wait_phase("running");
    pending.wait_phase("awaiting-approval");
    rebooting.kill();

    let nft = |rules: &str| run(&mut wrapped(Command::new("nft").arg(rules), ISLAND)).succeeds();
    nft(CUT);
    // At once, while its curator still takes calls, and again when it knows that it is alone.
    for _ in 0..2 {
        rebooting.kill();
        on_island(&rebooting, 3, &file);
        let calls = ["node approve node-6", "takeownership", "node list"].map(|words| {
            let mut ctl = wrapped(
                &lab.ctl_command(&format!("{words} --timeout 6s --endpoint 10.9.0.2:1")),
                ISLAND,
            );
            std::thread::spawn(move || run(&mut ctl))
        });
        calls.into_iter().for_each(|call| drop(call.join().unwrap().fails(1, &["gave up"])));
        cut.wait_reason(&["no quorum", "node-1", "node-2"]);
        assert_eq!(
            [&staying, &rebooting].map(|host| host.status()["phase"].clone()),
            ["running", "joining"]
        );
    }
    lab.json("node suspend node-5");
    lab.json("node label node-3 written=meanwhile");

    nft("delete table inet cut");
    lab.wait_voters(3);
    cut.wait_well();
    staying.wait_well();
    assert_eq!(rebooting.wait_reason(&["suspended"])["phase"], "joining");
    assert_eq!(
        lab.json("node describe node-3 --endpoint 10.9.0.2:1")["labels"]["written"],
        "meanwhile"
    );
    assert_eq!(staying.log().matches("joining").count(), 1);
}
