//! A bit flips in a member's database, or the wrong etcd is started on it.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_member_whose_copy_differs_never_serves_and_heals() {
    let (lab, hosts) = Lab::with_members::<3>(3, "");
    lab.add_user("mallory", "admin");
    let [a, b, c] = &hosts;

    // The revocation compares a revision that this copy no longer has.
    lab.json(&format!("user list --endpoint {}", c.address()));
    c.shut_down();
    c.flip_bit("/hearth/users/mallory", Part::ModRevision);
    lab.json("user revoke --yes mallory");
    lab.while_writing(|_| {
        c.start();
        lab.assert_never_served("mallory", c, || c.has_data_aside());
        lab.wait_voters(3);
    });
    lab.ctl_as("mallory", &format!("node list --endpoint {}", c.address())).fails(1, &["revoked"]);
    assert!(!a.has_data_aside() && !b.has_data_aside());

    // While it runs, and leads.
    let leader = lab.leader(&hosts);
    let before = leader.etcdctl("get /")["header"]["member_id"].clone();
    leader.flip_bit("/hearth/authority", Part::Value);
    eventually(
        || leader.log(),
        |log| {
            log.matches("differs from the other").count() > usize::from(leader.name() == c.name())
        },
    );
    let id = || serde_json::from_str(&run(&mut leader.etcdctl_command("get /")).stdout).ok();
    eventually(id, |now: &Option<serde_json::Value>| {
        now.as_ref().is_some_and(|now| now["header"]["member_id"] != before)
    });
    lab.wait_voters(3);
    let status = lab.json(&format!("cluster status --endpoint {}", leader.address()));
    assert_eq!(status["damaged_records"], json!([]));
}

#[test]
fn a_member_that_has_missed_changes_heals_after_the_others_have_compacted() {
    let (lab, [a, b, c]) = Lab::with_members(3, "");
    lab.add_user("mallory", "admin");
    lab.json(&format!("user list --endpoint {}", c.address()));
    c.shut_down();
    c.flip_bit("/hearth/users/mallory", Part::ModRevision);
    lab.json("user revoke --yes mallory");
    // That copy fails these too, so its own start does not bring it up to the compacted revision.
    for value in 0..30 {
        lab.json(&format!("node label {} round={value}", a.name()));
    }
    let revision = a.etcdctl("get /")["header"]["revision"].clone();
    run(&mut a.etcdctl_command(&format!("compact {revision}"))).succeeds();
    c.start();
    lab.assert_never_served("mallory", &c, || c.has_data_aside());
    lab.wait_voters(3);
    assert!(!a.has_data_aside() && !b.has_data_aside());
}

#[test]
fn a_sole_member_serves_what_is_whole_and_names_the_rest() {
    let (lab, [first, worker]) = Lab::with_members(1, "");
    lab.apply("name = 'idle'\nselector = ''\ncommand = ['sleep', '1000']\n");
    lab.wait_rollout("idle", "complete");
    lab.json("backup create --out good.age");
    let node = format!("/hearth/nodes/{}", text(&lab.node(&worker)["id"]));

    // What goes bad under a running curator is written again from its memory.
    first.flip_bit(&node, Part::Value);
    assert!(!lab.ctl("backup create --out mended.age").succeeds().stderr.contains("lacks"));
    lab.ctl("backup verify mended.age").succeeds();

    // A later entry is not in the backup.
    let oldest = first.etcdctl("get --prefix /hearth/audit/ --keys-only --limit 1");
    let oldest = String::from_utf8(bytes(&oldest["kvs"][0]["key"])).unwrap();
    first.shut_down();
    let entry = first.flip_bit(&oldest, Part::Value);
    let service = first.flip_bit("/hearth/services/idle", Part::Value);
    first.flip_bit("/hearth/last-backup", Part::Path);
    first.start();
    first.wait_reason(&["3 records are damaged", "ctl cluster repair"]);
    assert_eq!(lab.json("doctor")["findings"][0]["check"], "damaged-records");
    lab.json("node label node-1 written=yes");
    lab.wait_health(&worker, "healthy");
    let tree = || lab.json("node tree node-2").to_string();
    assert_mentions(&tree(), &["root.roles.services.idle"]);
    lab.ctl("service apply service.toml").fails(1, &[&service, "damaged"]);
    assert_mentions(
        &lab.ctl("backup create --out part.age").succeeds().stderr,
        &["lacks", &service],
    );

    let listed = lab.json("cluster repair");
    assert_eq!(
        (&listed["changed"], listed["damaged"].as_array().unwrap().len()),
        (&json!(false), 3)
    );
    let repaired = lab.json("cluster repair --from good.age --discard --yes");
    assert_eq!(repaired["replaced"], json!([entry, service]));
    assert_eq!(repaired["dropped"], json!([r"/\xe8earth/last-backup"]));
    assert_eq!(lab.service("idle")["revision"], 1);
    first.wait_well();

    // A node's key is never taken for absent.
    worker.kill();
    first.shut_down();
    first.flip_bit(&node, Part::Value);
    lab.recover(&first, "--sole-member").fails(1, &[&node, "would be lost", "--force"]);
    [&first, &worker].into_iter().for_each(Host::start);
    worker.wait_reason(&[&node, "damaged"]);
    lab.json("cluster repair --from good.age --yes");
    worker.wait_well();
}

#[test]
fn a_sole_member_that_has_gone_by_a_flipped_bit_is_never_outvoted() {
    let (lab, [first, second]) = Lab::with_members(1, "");
    lab.add_user("mallory", "admin");
    first.shut_down();
    first.flip_bit("/hearth/users/mallory", Part::ModRevision);
    first.start();
    // In a replay of the log, this transaction fails.
    lab.json("user revoke --yes mallory");
    lab.json("node role add consensus node-2");
    second.wait_reason(&["is not promoted", "Members disagree"]);
    lab.json("node label node-1 written=yes");

    [&first, &second].into_iter().for_each(Host::kill);
    lab.recover(&first, "--sole-member").succeeds();
    assert!(first.has_data_aside());
    [&first, &second].into_iter().for_each(Host::start);
    lab.set_members("add", &[&second], 2);
    let through_second = format!("node list --endpoint {}", second.address());
    lab.ctl_as("mallory", &through_second).fails(1, &["revoked"]);
}

#[test]
fn the_wrong_version_of_etcd_is_named_and_nothing_is_moved() {
    let etcd = |series| {
        let name = format!("HEARTH_ETCD_{series}");
        std::env::var(&name).unwrap_or_else(|_| panic!("{name} is not set; run `./dev test`"))
    };
    let (old, new, lab) = (etcd("3_4"), etcd("3_5"), Lab::new());
    let [a, b, c] = [(); 3].map(|()| lab.host());
    let start = |host: &Host, file: &std::path::Path| {
        host.start_with(|run| run.args(["--etcd", &new, "--config"]).arg(file));
    };
    start(&a, &lab.init(""));
    lab.take_ownership(&a);
    let token = lab.token_file("--auto-approve --role consensus");
    [&b, &c].into_iter().for_each(|host| start(host, &token));
    lab.wait_voters(3);
    let member_id = || c.etcdctl("get /")["header"]["member_id"].clone();
    let before = member_id();

    // As the released version left it: with no note of the etcd that has run.
    c.kill();
    let note = c.snapshot("data/etcd/member");
    std::fs::remove_file(c.file("data/etcd/member/hearth")).unwrap();
    let failures = || c.log().matches("etcd cannot go back").count();
    c.start_with(|run| run.args(["--etcd", &old]));
    eventually(failures, |count| *count > 5);
    let status = c.wait_reason(&["this is etcd 3.4.", "the data is from etcd 3.5"]);
    assert!(!text(&status["reason"]).contains("damaged"));

    c.kill();
    note.put_back();
    let newer = lab.path("etcd-3.6");
    std::fs::write(&newer, "#!/bin/sh\necho 'etcd Version: 3.6.4'\n").unwrap();
    std::fs::set_permissions(&newer, std::fs::Permissions::from_mode(0o755)).unwrap();
    c.start_with(|run| run.arg("--etcd").arg(&newer));
    c.wait_reason(&["3.6.4 is not started", "first run etcd 3.5.26", "has last run 3.5."]);

    c.kill();
    c.start_with(|run| run.args(["--etcd", &new]));
    c.wait_well();
    assert!(member_id() == before && !c.has_data_aside());
}
