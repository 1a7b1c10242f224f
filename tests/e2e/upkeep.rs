//! Compaction, defragmentation and the quota. Ballast is written beside Hearth's records.

use crate::harness::*;

/// Writes about 100 kB. Returns whether etcd took it.
fn put_ballast(host: &Host, number: u32) -> bool {
    run(host.etcdctl_command(&format!("put ballast/{number}")).arg("x".repeat(100_000))).code
        == Some(0)
}

fn size(host: &Host) -> Option<u64> {
    let status = run(&mut host.etcdctl_command("endpoint status")).stdout;
    serde_json::from_str::<serde_json::Value>(&status).ok()?[0]["Status"]["dbSize"].as_u64()
}

#[test]
fn a_full_store_says_so_and_recovers() {
    let (lab, [a, b, c]) = Lab::with_members(3, "");
    let all = [&a, &b, &c];
    (0..30)
        .for_each(|number| assert!(eventually(|| put_ballast(&a, number), |is_taken| *is_taken)));
    // No curator can start on a full store, and none is needed to mend it.
    all.into_iter().for_each(Host::kill);
    all.into_iter().for_each(|host| host.start_with(|run| run.args(["--etcd-quota", "2"])));
    b.wait_reason(&["the store is full", "--etcd-quota"]);
    assert!(!put_ballast(&a, 30));
    eventually(
        || run(&mut a.etcdctl_command("del --prefix ballast")),
        |deleted| deleted.code == Some(0),
    );

    lab.json("node label node-1 written=yes --timeout 90s");
    lab.wait_voters(3);
    eventually(
        || all.map(size),
        |sizes| sizes.iter().all(|size| size.is_some_and(|size| size < 1 << 20)),
    );
}

#[test]
fn history_is_compacted_and_members_defragment_one_at_a_time() {
    let (lab, hosts) = Lab::with_members::<3>(3, "");
    hosts.iter().for_each(Host::kill);
    hosts.iter().for_each(|host| host.start_with(|run| run.args(["--etcd-quota", "12"])));
    lab.wait_voters(3);
    // One key, so nearly all of it is history.
    (0..54).for_each(|_| assert!(eventually(|| put_ballast(&hosts[0], 0), |is_taken| *is_taken)));
    // The last write is the one that passes half of the quota, so none follows the compaction. The end
    // of a lease from before the restart would be one.
    let leases = || run(hosts[0].etcdctl_command("lease list").arg("-w=simple")).stdout;
    eventually(leases, |leases| leases.starts_with("found 3 "));
    std::fs::write(lab.path("ballast"), "x".repeat(1_300_000)).unwrap();
    let put_last = || {
        let value = std::fs::File::open(lab.path("ballast")).unwrap();
        hosts[0].etcdctl_command("put ballast/0").stdin(value).output().unwrap()
    };
    eventually(put_last, |put| put.status.success());
    let logs = eventually(
        || hosts.each_ref().map(Host::log),
        |logs| logs.iter().all(|log| log.contains("defragmented")),
    );
    let mut events: Vec<_> = logs
        .iter()
        .flat_map(|log| log.lines())
        .filter(|line| line.contains(" defragment"))
        .collect();
    events.sort();
    assert!(
        events
            .chunks_exact(2)
            .all(|pair| pair[0].contains("defragmenting") && pair[1].contains("defragmented")),
        "{events:#?}"
    );
    assert!(logs.iter().all(|log| !log.contains("reached its quota")));
    lab.json("node label node-1 written=yes");
}
