//! Stored logs, `ctl node inspect` and `ctl support-bundle`.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

fn messages(lab: &Lab, flags: &str) -> Vec<String> {
    let ran = lab.ctl(&format!("-o json node logs {flags}")).succeeds();
    ran.stdout
        .lines()
        .map(|line| text(&serde_json::from_str::<Value>(line).unwrap()["message"]).into())
        .collect()
}

#[test]
fn a_burst_of_lines_outlasts_a_true_power_cut() {
    in_own_namespaces(|| {
        let (lab, _first) = Lab::with_cluster("");
        let (worker, file) = (lab.host(), lab.token_file("--auto-approve --label loud=yes"));
        lab.sh("truncate -s 128M disk; mkfs.ext4 -q disk; mkdir -p node-2/state; mount -o loop disk node-2/state");
        worker.start_from(&file);
        worker.wait_phase("running");
        lab.ctl("node logs node-2 --previous-boot")
            .fails(1, &["node-2 has no log of such an earlier boot"]);
        lab.apply("name = 'loud'\nselector = 'loud'\ncommand = ['sh', '-c', 'seq -f \"sale %g of the day\" 5000; exec sleep 1d']");
        lab.wait_output(&worker, "loud", |output| output.contains("sale 5000 "));
        // The promise is of this time. The copy lacks whatever has not been synced, as the disk would.
        std::thread::sleep(Duration::from_secs(5));
        worker.signal(Signal::STOP);
        lab.sh("cp --sparse=always disk cut");
        worker.cut_power();
        lab.sh("umount node-2/state; ! grep -q 'of the day' cut; mount -o loop cut node-2/state");
        lab.json("service delete loud --yes");
        worker.start();
        worker.wait_phase("running");

        let all: Vec<_> = (1..=5000).map(|number| format!("sale {number} of the day")).collect();
        assert_eq!(
            messages(&lab, "node-2 --previous-boot --path root.roles.services --grep sale"),
            all
        );
        assert_eq!(messages(&lab, "node-2 --since 1h --grep sale -n 2"), all[4998..]);
        for flags in
            ["--boot 0 --grep sale", "--since 2100-01-01", "--since 1h --grep sale --level warn"]
        {
            assert_eq!(messages(&lab, &format!("node-2 {flags}")), [""; 0]);
        }
        let stream = Stream::start(
            lab.ctl_command("-o json node logs node-2 --since 1h --follow --grep sale"),
        );
        lab.apply("name = 'late'\nselector = 'loud'\ncommand = ['sh', '-c', 'echo last sale; exec sleep 1d']");
        assert_eq!(stream.until(|line| line["message"] == "last sale").len(), 5001);
        worker.kill();
        lab.sh("umount node-2/state");
    });
}

#[test]
fn a_flood_pushes_out_none_of_the_nodes_own_lines() {
    let (lab, first) = Lab::with_cluster("");
    let own = messages(&lab, "node-1 --boot 0 --path root.enrolment");
    let flood =
        "for round in $(seq 14); do seq -f %04000.0f 200; sleep 1; done; echo over; exec sleep 1d";
    for name in ["a", "b"] {
        lab.apply(&format!(
            "name = '{name}'\nselector = ''\ncommand = ['sh', '-c', '({flood}) | tee /dev/stderr']"
        ));
    }
    lab.wait_output(&first, "b", |output| output.contains("over"));
    assert!(!messages(&lab, "node-1 --grep wear").is_empty());
    let sizes = files_under(&first.file("data/logs"))
        .into_iter()
        .map(|file| file.metadata().unwrap().len());
    assert!((4 << 20..10 << 20).contains(&sizes.sum::<u64>()));
    assert!(
        !own.is_empty()
            && messages(&lab, "node-1 --boot 0 --path root.enrolment").starts_with(&own)
    );
}

#[test]
fn a_node_shows_its_machine_and_a_bundle_has_no_planted_secret() {
    let (lab, first) = Lab::with_cluster("");
    let [frozen, off] = lab.two_sites();
    let inspect = |topic: &str| lab.json(&format!("node inspect node-1 {topic}"));
    let has = |table: &Value, key: &str, value: Value| {
        table.as_array().unwrap().iter().any(|row| row[key] == value)
    };
    assert!(has(&inspect("disks")["file_systems"], "has_data", true.into()));
    assert!(has(&inspect("network")["addresses"], "address", "127.0.0.1/8".into()));
    assert!(has(
        &inspect("processes")["processes"],
        "pid",
        first.daemon().pid().unwrap().as_raw_pid().into()
    ));
    assert_mentions(
        &lab.ctl("node inspect node-1 hardware").succeeds().stdout,
        &["memory:", "GiB", "IBM"],
    );
    assert_mentions(
        &lab.ctl("node inspect node-1 network").succeeds().stdout,
        &["NAME ", "RECEIVED", "\nlo "],
    );
    lab.ctl("node inspect node-1 disk").fails(2, &["disks, network"]);

    let token = lab.json("token create");
    let jwt = lab.json("registration create fleet");
    lab.json(
        "cluster configure --set backup_secret_key=planted-s3 log_authorization=planted-header",
    );
    lab.apply(
        "name = 'leaky'\nrole = 'consensus'\ncommand = ['sh', '-c', 'echo planted-argument $A; cat \"$HEARTH_RUN_DIR/secrets/a\" >&2; exit 1']\n\
         environment.A = 'planted-variable'\nfiles.a = 'planted-file'\nsecrets.a = 'planted-secret'",
    );
    assert_mentions(text(&lab.wait_rollout("leaky", "halted")["reason"]), &["planted"]);
    off.kill();
    frozen.signal(Signal::STOP);
    let made = lab.ctl("support-bundle --out bundle.tgz").succeeds();
    assert_mentions(&made.stderr, &["node-2 has not answered", "node-3 has not answered"]);
    lab.sh("tar -xzf bundle.tgz");
    let all =
        lab.sh("cd hearth-support; find . -type f | sort; cat index.json cluster/* nodes/*/*");
    assert_mentions(
        &all,
        &[
            "/log.txt",
            "/metrics.txt",
            "/disks.json",
            "cluster/doctor.json",
            "the curator is serving",
            "\"answered\": false",
        ],
    );
    let claim = std::fs::read_to_string(lab.context_file("claim.secret"))
        .unwrap_or("no claim secret".into());
    for secret in [
        "planted",
        "PRIVATE KEY",
        "AGE-SECRET",
        text(&token["token"]),
        text(&jwt["token"]),
        claim.trim(),
    ] {
        assert_eq!(all.lines().find(|line| line.contains(secret)), None);
    }
    lab.json("support-bundle node-1 --out bundle.tgz --force --with-service-output");
    assert_mentions(&lab.sh("tar -xzOf bundle.tgz"), &["leaky: planted-argument"]);
}
