//! What goes wrong with one member's etcd.

use std::fs;

use hearth_pki::SecretKey;
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

#[test]
fn a_member_whose_data_is_lost_or_damaged_rejoins_as_a_learner() {
    let (lab, [a, b, c]) = Lab::with_members(3, "");
    let cluster = lab.json("cluster status")["ca_pin"].clone();
    let etcd_id = |host: &Host| {
        run(&mut host.etcdctl_command("get /")).stdout.split("\"revision").next().map(String::from)
    };
    let rejoins = |host: &Host, before| {
        eventually(
            || (etcd_id(host), host.status()),
            |(now, _)| *now != before && now.as_ref().is_some_and(|id| id.contains("member_id")),
        );
        assert_eq!(lab.wait_voters(3)["ca_pin"], cluster);
        host.wait_well();
    };

    // With no quorum to copy from, it waits.
    let before = etcd_id(&a);
    [&a, &b, &c].into_iter().for_each(Host::kill);
    fs::remove_dir_all(a.file("data/etcd")).unwrap();
    [&a, &b].into_iter().for_each(Host::start);
    a.wait_reason(&["is missing", "added again as a learner"]);
    assert!(!a.file("data/etcd").exists());
    c.start();
    rejoins(&a, before);

    let before = etcd_id(&b);
    b.kill();
    damage(&b);
    b.start();
    rejoins(&b, before);
    assert!(b.file("data/etcd.damaged/member/wal").exists());
    lab.set_members("remove", &[&b], 2);
    eventually(|| b.file("data/etcd.damaged").exists(), |is_there| !is_there);
}

#[test]
fn a_sole_member_whose_data_is_damaged_says_so() {
    let (_lab, host) = Lab::with_cluster("");
    host.kill();
    damage(&host);
    host.start();
    host.wait_reason(&["seems damaged", "hearthd recover --from"]);
    assert!(host.file("data/etcd/member/wal").exists() && !host.file("data/etcd.damaged").exists());
}

#[test]
fn an_etcd_that_hangs_is_started_again() {
    let (lab, host) = Lab::with_cluster("");
    let children = fs::read_dir(format!("/proc/{}/task", host.daemon().pid().unwrap())).unwrap();
    let children: String = children
        .filter_map(|task| fs::read_to_string(task.unwrap().path().join("children")).ok())
        .collect();
    kill_process(Pid::from_raw(children.trim().parse().unwrap()).unwrap(), Signal::STOP).unwrap();
    host.wait_reason(&["etcd does not answer"]);
    host.wait_well();
    lab.json("node label node-1 written=yes");
}

#[test]
fn a_member_below_the_stores_format_level_does_not_serve() {
    let (lab, host) = Lab::with_cluster("");
    let key = lab.store_key(&host);
    set_level(&lab, &host, &key, 2);
    for _ in ["running", "restarted"] {
        host.wait_reason(&["format level 2", "upgrade hearthd"]);
        lab.gives_up("node list --timeout 1s", "runs no curator");
        host.kill();
        host.start();
    }
    host.wait_reason(&["format level 2"]);
    set_level(&lab, &host, &key, 1);
    assert_eq!(lab.json("cluster status")["format_level"], 1);
}

fn set_level(lab: &Lab, host: &Host, key: &SecretKey, level: u32) {
    let header = [&[1], &key.id()[..]].concat();
    let ciphertext = key.encrypt(
        format!(r#"{{"level":{level}}}"#).as_bytes(),
        &[&header[..], b"/hearth/format"].concat(),
    );
    fs::write(lab.path("value"), [header, ciphertext].concat()).unwrap();
    let put = host
        .etcdctl_command("put /hearth/format")
        .stdin(fs::File::open(lab.path("value")).unwrap())
        .output();
    assert!(put.unwrap().status.success());
}

fn damage(host: &Host) {
    for file in files_under(&host.file("data/etcd")) {
        fs::write(file, [0x5a; 16384]).unwrap();
    }
}

#[test]
fn a_broken_etcd_program_is_not_taken_for_damaged_data() {
    let (_lab, host) = Lab::with_cluster("");
    host.kill();
    host.start_with(|run| run.args(["--etcd", "/bin/false"]));
    let log = eventually(|| host.log(), |log| log.matches("ERROR").count() > 4);
    assert!(!log.contains("damaged"), "{log}");
    host.wait_reason(&["/bin/false ended"]);
}
