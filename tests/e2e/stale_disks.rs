//! A member's disk is put back as it once was.

use crate::harness::*;

#[test]
fn a_member_from_when_it_was_alone_misleads_no_one_and_catches_up() {
    // In the snapshot `b` is a worker, and the other two are not known.
    let (lab, [a, b]) = Lab::with_members(1, "");
    let token = lab.token_file("--auto-approve");
    lab.copy_context("default", "unaware", "ca.pem owner.key context.json");
    let alone = a.snapshot_between_runs("");
    let (c, worker) = (lab.worker(), lab.worker());
    lab.set_members("add", &[&b, &c], 3);
    lab.json("node label node-4 written=later");
    eventually(|| worker.stored("boot/directory").unwrap(), |it| it["curators"][2].is_string());

    // With the others off, nothing can tell it.
    [&a, &b, &c, &worker].into_iter().for_each(Host::cut_power);
    alone.put_back();
    a.start();
    a.wait_well();
    lab.gives_up("node list --timeout 1s", "list of members is out of date");
    worker.start();
    assert_eq!(worker.wait_reason(&["list of members is out of date"])["phase"], "joining");
    b.start();
    assert_eq!(b.wait_reason(&["cannot open alone"])["phase"], "joining");
    let newcomer = lab.host();
    newcomer.start_from(&token);
    newcomer.wait_well();

    c.start();
    eventually(|| a.has_data_aside(), |is_aside| *is_aside);
    lab.json("cluster wait --voters 3 --nodes 4");
    assert!(!b.has_data_aside() && !c.has_data_aside());
    assert_eq!(a.superseded_backups().len(), 1);
    let through_a = format!("-o json node describe node-4 --endpoint {}", a.address());
    assert_eq!(lab.ctl_as("unaware", &through_a).succeeds().json()["labels"]["written"], "later");

    // The node that only the stale member knew has not lost its key.
    assert_eq!(lab.node(&newcomer)["suspended"], true);
    lab.json(&format!("node resume {}", newcomer.name()));
    newcomer.cut_power();
    newcomer.start();
    lab.json("cluster wait --voters 3 --nodes 5");
}

#[test]
fn a_member_from_when_it_was_alone_is_told_so_after_a_rotation() {
    let (lab, [a, b, c]) = Lab::with_members(1, "");
    let alone = a.snapshot_between_runs("");
    lab.set_members("add", &[&b, &c], 3);
    lab.json("ca rotate --compromised --wait --timeout 4m");

    // It knows neither the others' CA nor their store key, and the cluster has its word that it does.
    a.cut_power();
    alone.put_back();
    a.start();
    eventually(|| a.has_data_aside(), |is_aside| *is_aside);
    lab.json("cluster wait --voters 3 --nodes 3 --timeout 2m");
    assert!(!b.has_data_aside() && !c.has_data_aside());
}

#[test]
#[ignore = "long"]
fn a_node_that_has_replaced_its_key_at_a_stale_member_still_opens() {
    let (lab, [a, b, c, worker]) = Lab::with_members(1, "");
    // The rotation waits a while for this node, so the snapshot is of its first stage.
    worker.cut_power();
    lab.json("ca rotate");
    let alone = a.snapshot_between_runs("");
    eventually(|| lab.json("ca status"), |status| status["stage"] == "complete");
    lab.set_members("add", &[&b, &c], 3);

    [&a, &b, &c].into_iter().for_each(Host::cut_power);
    alone.put_back();
    [&a, &worker].into_iter().for_each(Host::start);
    eventually(|| worker.log(), |log| log.contains("has replaced its unlock key"));
    worker.cut_power();

    [&b, &c].into_iter().for_each(Host::start);
    eventually(|| a.has_data_aside(), |is_aside| *is_aside);
    lab.wait_voters(3);
    worker.start();
    lab.json("cluster wait --nodes 4 --timeout 1m");
}

#[test]
fn a_member_from_when_it_was_alone_knows_that_without_its_etcd() {
    let (lab, [a, b, c]) = Lab::with_members(1, "");
    let token = lab.token_file("--auto-approve");
    let alone = a.snapshot_between_runs("");
    lab.set_members("add", &[&b, &c], 3);
    [&a, &b, &c].into_iter().for_each(Host::cut_power);
    alone.put_back();
    a.start();
    let newcomer = lab.host();
    newcomer.start_from(&token);
    newcomer.wait_well();
    a.shut_down();

    // As on a full disk, it gets the roster while its etcd cannot start.
    [&b, &c].into_iter().for_each(Host::start);
    a.start_with(|command| command.env("HEARTH_ETCD", "/bin/false"));
    eventually(|| a.log(), |log| log.contains("its disk may be an old copy"));
    a.shut_down();
    a.start();
    eventually(|| a.has_data_aside(), |is_aside| *is_aside);
    lab.wait_voters(3);
    assert!(!b.has_data_aside() && !c.has_data_aside());
    assert_eq!(lab.node(&newcomer)["suspended"], true);
}

#[test]
fn etcds_data_alone_is_put_back_while_the_others_run() {
    let (lab, [a, b, c]) = Lab::with_members(1, "");
    lab.add_user("former", "admin");
    let alone = a.snapshot_between_runs("data/etcd");
    lab.set_members("add", &[&b, &c], 3);
    lab.json("user revoke --yes former");

    a.kill();
    alone.put_back();
    a.start();
    // Either the leader reaches its etcd first, and that catches up; or it elects itself, and is replaced.
    let through_a = format!("node list --timeout 1s --endpoint {}", a.address());
    lab.assert_never_served("former", &a, || lab.ctl(&through_a).code == Some(0));
    lab.wait_voters(3);
    assert!(!b.has_data_aside() && !c.has_data_aside());
    lab.ctl_as("former", &format!("node list --endpoint {}", a.address())).fails(1, &["revoked"]);
}

#[test]
fn etcds_data_from_an_earlier_membership_is_replaced() {
    let (lab, [a, _b, c]) = Lab::with_members(3, "");
    let earlier = c.snapshot_between_runs("data/etcd");
    lab.set_members("remove", &[&c], 2);
    c.wait_erased();
    lab.set_members("add", &[&c], 3);

    c.kill();
    earlier.put_back();
    c.start();
    eventually(|| c.has_data_aside(), |is_aside| *is_aside);
    lab.wait_voters(3);
    c.wait_well();
    assert!(!a.has_data_aside());
}

#[test]
fn a_disk_from_before_an_upgrade_costs_no_other_member_its_data() {
    let lab = Lab::new();
    let a = lab.host();
    a.install(Version::Released);
    a.start_from(&lab.init(""));
    lab.take_ownership(&a);
    let (b, c) = (lab.worker(), lab.worker());
    a.shut_down();
    let released = a.snapshot("");
    a.install(Version::Current);
    a.start();
    lab.set_members("add", &[&b, &c], 3);
    lab.json("node label node-2 written=later");

    [&a, &b, &c].into_iter().for_each(Host::cut_power);
    released.put_back();
    a.install(Version::Released);
    a.start();
    a.wait_well();
    b.start();
    eventually(|| b.log(), |log| log.contains("this member keeps its data"));
    c.start();
    let through_b = format!("node describe node-2 --endpoint {}", b.address());
    assert_eq!(lab.json(&through_b)["labels"]["written"], "later");

    a.kill();
    a.install(Version::Current);
    a.start();
    eventually(|| a.has_data_aside(), |is_aside| *is_aside);
    lab.wait_voters(3);
    assert!(!b.has_data_aside() && !c.has_data_aside());
}

#[test]
fn a_restore_is_refused_while_any_node_in_the_backup_has_a_cluster() {
    let (lab, [first, worker]) = Lab::with_members(1, "");
    lab.json("backup create --out backup.age");
    // The only member is now one that the backup does not know.
    let successor = lab.worker();
    lab.set_members("add", &[&successor], 2);
    lab.set_members("remove", &[&first], 1);
    first.kill();
    lab.wait_health(&worker, "healthy");

    let blank = lab.host();
    let address = successor.address().to_string();
    lab.recover(&blank, "--from backup.age").fails(1, &["still serving", &address, "--force"]);
    assert!(blank.fingerprint().is_empty());
    assert_eq!(lab.json("cluster status")["epoch"], 1);
}
