//! A cluster that the released programs have made is upgraded a node at a time, while it is in use.
//!
//! To extend the test, add to the step that fits: [`Cluster::make`] for what the release stores,
//! [`Cluster::check_mixed`] for what must work after each node's upgrade, and a step of its own for
//! what must work afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use hearth_launcher::Stop;
use serde_json::{Value, json};

use super::tour::{DECLARED, Tour, trusted_tpm, wait_for_service};
use crate::harness::Version::{Current, Released};
use crate::harness::*;

/// Fields that a restart changes, and prose, which a release may reword.
const CHANGING: [&str; 4] = ["reason", "last_seen", "version", "certificate_expires"];

#[test]
fn a_released_cluster_is_upgraded_a_node_at_a_time_and_loses_nothing() {
    let lab = Lab::new();
    let cluster = Cluster::make(&lab);
    let declared = Views::take(&lab, DECLARED.map(String::from));
    let nodes = cluster.node_views();
    lab.json("backup create --out released.age");

    let [a, b, c] = &cluster.members;
    cluster.upgrade(&cluster.worker, "running", Released);
    cluster.upgrade(a, "running", Current);
    cluster.old_and_new_members_open_each_other();
    cluster.artifacts_and_updates_wait_for_old_members();
    cluster.new_kinds_of_service_wait_for_old_members();
    cluster.upgrade(b, "running", Released);
    cluster.upgrade(c, "running", Current);
    cluster.upgrade(&cluster.locked, "locked", Released);
    for version in Version::BOTH {
        lab.use_ctl(version);
        declared.assert_kept(&lab, "");
        nodes.assert_kept(&lab, "");
    }

    cluster.the_artifact_reaches_the_upgraded_members();
    cluster.old_permits_and_envelopes_open();
    cluster.old_contexts_and_invitations_open();
    let newcomers = cluster.old_node_files_admit_new_nodes();
    cluster.an_old_node_joins_and_becomes_a_member();

    let others = [&cluster.worker, &cluster.locked, &cluster.evicted];
    cluster.members.iter().chain(others).chain(&newcomers).for_each(Host::kill);
    the_old_backup_restores(&lab, &declared);
}

struct Cluster<'a> {
    lab: &'a Lab,
    members: [Host; 3],
    /// It runs a service, and has a permit to reseal.
    worker: Host,
    /// Its TPM will not unseal.
    locked: Host,
    /// It has failed to become a member, and is off.
    evicted: Host,
}

impl<'a> Cluster<'a> {
    /// With the released programs alone, and with every kind of record that they know.
    fn make(lab: &'a Lab) -> Self {
        lab.use_ctl(Released);
        lab.use_hearthd(Released);
        let Tour { first, worker, .. } = Tour::take(lab);
        let mut kinds = BTreeSet::from([see_a_defragmentation(&first)]);

        let members = [first, lab.worker(), lab.worker()];
        lab.set_members("add", &[&members[1], &members[2]], 3);
        let (evicted, file) = (lab.host(), lab.token_file("--auto-approve --role consensus"));
        evicted.start_with(|run| run.arg("--config").arg(file).args(["--etcd", "/no/etcd"]));
        evicted.wait_phase("running");
        eventually(|| lab.json("cluster status"), |status| status["members"][3].is_object());
        evicted.kill();

        let locked = lab.worker();
        locked.update_firmware(7);
        locked.start();
        lab.wait_health(&locked, "locked");

        let cluster = Self { lab, members, worker, locked, evicted };
        cluster.wait_for_members();
        // Every node now fails attestation, and a released one that does can stall as it becomes a member.
        lab.json(&format!("attestation trust add {}", trusted_tpm()));
        let stored = cluster.members[0].etcdctl("get --prefix /hearth/ --keys-only");
        kinds.extend(stored["kvs"].as_array().unwrap().iter().map(kind));
        assert_eq!(kinds, released_kinds());
        cluster
    }

    fn node_views(&self) -> Views {
        let nodes = self.lab.nodes();
        let each = nodes.iter().map(|node| format!("node describe {}", text(&node["id"])));
        Views::take(self.lab, each.chain(["service list".into()]))
    }

    /// Restarts a node with the current program, while this `ctl` writes. No write may fail or be lost.
    fn upgrade(&self, host: &Host, phase: &str, ctl: Version) {
        self.lab.use_ctl(ctl);
        self.lab.while_writing(|writer| {
            writer.wait_for_more();
            host.daemon().stop(Stop::Gently).unwrap();
            writer.wait_for_more();
            host.install(Current);
            host.start();
            host.wait_phase(phase);
            self.wait_for_members();
        });
        self.check_mixed();
    }

    /// Each `ctl` writes through each member, reads that through the next, and reaches the worker.
    fn check_mixed(&self) {
        let lab = self.lab;
        for version in Version::BOTH {
            lab.use_ctl(version);
            for (one, next) in self.members.iter().zip(self.members.iter().cycle().skip(1)) {
                let token = lab.json(&format!("token create --endpoint {}", one.address()));
                let listed = lab.json(&format!("token list --endpoint {}", next.address()));
                assert!(listed.as_array().unwrap().iter().any(|other| other["id"] == token["id"]));
            }
            wait_for_service(lab, &self.worker);
        }
    }

    /// `cluster wait` would also wait for the evicted node.
    #[track_caller]
    fn wait_for_members(&self) {
        let is_voting = |member: &Value| member["voter"] == true && member["healthy"] == true;
        eventually(
            || self.lab.json("cluster status")["members"].as_array().unwrap().clone(),
            |members| members.len() == 3 && members.iter().all(is_voting),
        );
    }

    /// After a power cut, with the first member upgraded and the second not.
    fn old_and_new_members_open_each_other(&self) {
        let [new, old, last] = &self.members;
        self.members.iter().for_each(Host::cut_power);
        [new, old].into_iter().for_each(Host::start);
        [new, old].into_iter().for_each(|host| drop(host.wait_phase("running")));
        last.start();
        self.wait_for_members();
    }

    fn artifacts_and_updates_wait_for_old_members(&self) {
        let (lab, [new, ..]) = (self.lab, &self.members);
        lab.use_ctl(Current);
        fs::write(lab.path("next"), "#!/bin/sh\n").unwrap();
        let at = format!("--endpoint {}", new.address());
        lab.ctl(&format!("artifact push next next {at}")).fails(1, &["has no artifacts"]);
        lab.ctl(&format!("update start next {at}")).fails(1, &["update it by hand first"]);
    }

    fn new_kinds_of_service_wait_for_old_members(&self) {
        let (lab, [new, old, _]) = (self.lab, &self.members);
        fs::write(
            lab.path("job.toml"),
            "name = 'job'\nselector = ''\ncommand = ['true']\nschedule = 'once'",
        )
        .unwrap();
        for words in [
            "service apply job.toml",
            "offline allow shops -l shop --for 1h",
            "link limit shops -l shop --heartbeat 1m",
            "apply job.toml",
            "kubernetes enable next",
            "user invite eve --role operator -l shop --out eve.toml",
            "group grant ops --role viewer",
        ] {
            lab.ctl(&format!("{words} --endpoint {}", new.address()))
                .fails(1, &["update every member first"]);
            lab.ctl(&format!("{words} --endpoint {}", old.address())).fails(1, &["release"]);
        }
        let configure = |member: &Host| {
            lab.ctl(&format!(
                "cluster configure --set log_url=syslog://127.0.0.1 --endpoint {}",
                member.address()
            ))
        };
        configure(new).fails(1, &["update every member first"]);
        configure(old).fails(2, &["is not a setting"]);
    }

    fn the_artifact_reaches_the_upgraded_members(&self) {
        self.lab.use_ctl(Current);
        eventually(|| self.lab.json("artifact list"), |listed| listed[0]["members"] == 3);
    }

    fn old_permits_and_envelopes_open(&self) {
        self.lab.use_ctl(Current);
        self.worker.update_firmware(7);
        self.worker.start();
        self.worker.wait_phase("running");
        self.lab.json(&format!("node unlock {}", self.locked.name()));
        self.locked.wait_phase("running");
    }

    fn old_contexts_and_invitations_open(&self) {
        let lab = self.lab;
        lab.use_ctl(Current);
        assert_eq!(lab.json("--context alice cluster status")["user_role"], "viewer");
        lab.ctl_as("carol", "node list").fails(1, &["revoked"]);
        assert_eq!(lab.json("--context bob login bob.toml")["role"], "operator");
        // And the other way round.
        lab.json("user invite dave --role viewer --out dave.toml");
        lab.use_ctl(Released);
        assert_eq!(lab.json("--context bob cluster status")["user"], "bob");
        assert_eq!(lab.json("--context dave login dave.toml")["role"], "viewer");
    }

    fn old_node_files_admit_new_nodes(&self) -> [Host; 2] {
        let lab = self.lab;
        for file in ["first.toml", "token.toml", "edge.toml", "host.toml"] {
            let [old, new] = Version::BOTH.map(|version| {
                let mut check = std::process::Command::new(version.program("hearthd"));
                run(check.args(["-o", "json", "check"]).arg(lab.path(file))).succeeds().json()
            });
            assert_eq!(losses(file, &old, &new), [""; 0]);
        }
        lab.use_ctl(Current);
        lab.use_hearthd(Current);
        ["token", "edge"].map(|way| {
            let host = lab.host();
            host.start_from(&lab.path(&format!("{way}.toml")));
            host.wait_phase("running");
            assert_eq!(lab.node(&host)["labels"], json!({"via": way}));
            host
        })
    }

    fn an_old_node_joins_and_becomes_a_member(&self) {
        let (lab, host) = (self.lab, &self.evicted);
        lab.use_ctl(Current);
        let entries = lab.json("attestation trust list");
        lab.json(&format!("attestation trust remove --yes {}", text(&entries[0]["id"])));
        lab.json(&format!("node decommission --yes {}", host.name()));
        host.hearthd("reset --yes").succeeds();
        host.start_from(&lab.token_file("--auto-approve --label zone=a --role consensus"));
        lab.wait_voters(4);
        wait_for_service(lab, host);
        let file = fs::read_link(format!("/proc/{}/exe", host.daemon().pid().unwrap())).unwrap();
        assert_eq!(file, Released.program("hearthd").canonicalize().unwrap());
    }
}

fn the_old_backup_restores(lab: &Lab, declared: &Views) {
    lab.use_ctl(Released);
    let summary = lab.json("backup verify released.age");
    lab.use_ctl(Current);
    assert_eq!(losses("backup", &summary, &lab.json("backup verify released.age")), [""; 0]);
    let host = lab.host();
    lab.recover(&host, "--from released.age").succeeds();
    host.start();
    let endpoint = format!("--endpoint {}", host.address());
    declared.assert_kept(lab, &endpoint);
    lab.json(&format!("node label {} zone=a {endpoint}", host.name()));
    wait_for_service(lab, &host);
}

/// The kinds in the `tables!` of the release's own source.
fn released_kinds() -> BTreeSet<String> {
    let source = fs::read_to_string(released("source/curator/src/store/state.rs")).unwrap();
    let kinds = source.split("] at \"").skip(1);
    kinds.map(|rest| rest.split_once('"').unwrap().0.into()).collect()
}

fn kind(entry: &Value) -> String {
    String::from_utf8(bytes(&entry["key"])).unwrap().split('/').nth(2).unwrap().into()
}

/// Returns the kind of the record that a member holds only while it defragments.
fn see_a_defragmentation(member: &Host) -> String {
    member.kill();
    member.start_with(|run| run.args(["--etcd-quota", "8"]));
    member.wait_well();
    // The watch starts with the latest change, and so shows that it is ready.
    let latest = member.etcdctl("get /")["header"]["revision"].clone();
    let watch = Stream::start(
        member
            .etcdctl_command(&format!("watch --prefix /hearth/ --rev {latest} --dial-timeout 90s")),
    );
    watch.until(|_| true);
    // Over half of the quota, and nearly all of it history.
    for _ in 0..44 {
        member.etcdctl(&format!("put ballast {}", "x".repeat(100_000)));
    }
    let kinds = |reply: &Value| {
        let events = reply["Events"].as_array().into_iter().flatten();
        events.map(|event| kind(&event["kv"])).find(|kind| kind == "upkeep")
    };
    let seen = kinds(watch.until(|reply| kinds(reply).is_some()).last().unwrap()).unwrap();
    member.etcdctl("del ballast");
    seen
}

/// What some commands printed before the upgrade.
struct Views(BTreeMap<String, Value>);

impl Views {
    fn take(lab: &Lab, commands: impl IntoIterator<Item = String>) -> Self {
        Self(commands.into_iter().map(|command| (command.clone(), lab.json(&command))).collect())
    }

    /// Waits until the commands print all of that again. They may print more.
    #[track_caller]
    fn assert_kept(&self, lab: &Lab, flags: &str) {
        for (command, old) in &self.0 {
            let look = || losses(command, old, &lab.json(&format!("{command} {flags}")));
            eventually(look, Vec::is_empty);
        }
    }
}

/// What `old` has, and `new` lacks or has another value for.
fn losses(path: &str, old: &Value, new: &Value) -> Vec<String> {
    match (old, new) {
        (Value::Object(fields), Value::Object(_)) => (fields.iter())
            .filter(|(name, _)| !CHANGING.contains(&name.as_str()))
            .flat_map(|(name, field)| losses(&format!("{path}.{name}"), field, &new[name]))
            .collect(),
        (Value::Array(items), Value::Array(others)) => (items.iter())
            .filter(|item| !others.iter().any(|other| losses(path, item, other).is_empty()))
            .map(|item| format!("{path} has lost {item}"))
            .collect(),
        _ if old == new => Vec::new(),
        _ => vec![format!("{path} was {old}, and is {new}")],
    }
}
