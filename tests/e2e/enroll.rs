//! `ctl enroll`, against a real sshd and sudo. A script stands in for systemctl.

mod foreign_files;

use std::os::unix::net::UnixDatagram;

use serde_json::json;

use crate::harness::*;

const ODD: &str = "it's \"$(touch pwned)\" `id` \\ %h";
const NODES_FILES: [&str; 5] = [
    "/etc/systemd/system/hearthd.service",
    "/usr/local/bin/hearthd",
    "/var/lib/hearth/boot/directory",
    "/var/lib/hearth/boot/recovery.age",
    "/var/lib/hearth/boot/sealed",
];

#[test]
fn a_first_node_and_then_two_more_as_root_and_through_sudo() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        let [first, second, third] =
            [(2, "first"), (3, ODD), (4, "third")].map(|(number, name)| lab.server(number, name));
        first.sh("echo '# mine' >/etc/default/hearthd; mkdir /var/lib/tpm
            swtpm socket --tpm2 --daemon --tpmstate dir=/var/lib/tpm --flags not-need-init,startup-clear \
            --server type=tcp,port=2321 --ctrl type=tcp,port=2322 >/dev/null 2>&1").succeeds();
        let name = format!("first {ODD}");
        let bootstrap = || {
            let mut enroll = lab.enroll("-o json root@10.9.0.2 --bootstrap --domain lab.internal --label zone=a --pod-cidr 10.244.0.0/24");
            run(enroll.args(["--tpm", "swtpm:host=127.0.0.1,port=2321", "--name", &name]))
                .succeeds()
                .json()
        };
        let node = &bootstrap()["nodes"][0];
        assert_eq!(
            [&node["name"], &node["tpm_usage"], &node["labels"]],
            [&json!(name), &json!("present-and-used"), &json!({"zone": "a"})]
        );
        assert_eq!(lab.json("cluster status")["domain"], "lab.internal");
        assert_eq!(bootstrap()["changed"], false);
        assert_mentions(&first.sh("cat /etc/default/hearthd").stdout, &["# mine\nHEARTH_NAME="]);
        let verified =
            first.sh("systemd-analyze verify /etc/systemd/system/hearthd.service").succeeds();
        assert!(!verified.stderr.contains("hearthd"), "{verified:?}");

        let odd_path = lab.path(ODD);
        std::os::unix::fs::symlink(program("hearthd"), &odd_path).unwrap();
        let both = |flags: &str| {
            run(lab
                .enroll(&format!("-o json root@10.9.0.3 behind {flags} --hearthd"))
                .arg(&odd_path))
            .succeeds()
        };
        let made = both("--label zone=b --role consensus");
        assert_mentions(
            &made.stderr,
            &[
                "behind: checking",
                "behind: uploading",
                "behind: recording the Host third",
                "third is up",
            ],
        );
        assert_eq!(
            [&made.json()["nodes"][0]["name"], &made.json()["nodes"][1]["labels"]],
            [&json!(ODD), &json!({"zone": "b"})]
        );
        lab.wait_voters(3);
        let hosts = lab.json("host list");
        assert_eq!(
            (both("").json()["changed"].clone(), lab.json("host list")),
            (json!(false), hosts)
        );
        for server in [&first, &second, &third] {
            assert_eq!(server.sh("grep -c restart /var/log/systemctl").stdout, "1\n");
            assert_eq!(server.sh("ls /pwned").code, Some(2));
        }
        assert_eq!([second.files(), third.files()], [NODES_FILES; 2]);
        assert!(!lab.path("pwned").exists());

        run(&mut lab.enroll("behind --pod-cidr 10.244.0.128/25"))
            .fails(1, &["overlaps 10.244.0.0/24"]);
        run(&mut lab.enroll("root@10.9.0.3 --name renamed")).succeeds();
        eventually(
            || lab.ctl("-o json node describe renamed").json(),
            |node| node["host"] == "renamed",
        );
        run(&mut lab.enroll("behind --bootstrap --context other"))
            .fails(1, &["node of another cluster"]);
        assert_eq!(
            run(&mut lab.enroll("-o json behind --label rack=7")).json()["nodes"][0]["labels"],
            json!({"rack": "7", "zone": "b"})
        );
    });
}

#[test]
fn each_obstacle_gets_a_clear_error_and_a_cut_off_run_is_repeated() {
    in_own_namespaces(|| {
        let lab = Lab::new();
        let (first, server) = (lab.host_off(), lab.server(2, "box"));
        let file = lab.init("");
        first.start_with(|run| {
            run.args(["--tpm", "none", "--listen", "10.9.0.1", "--config"]).arg(file)
        });
        lab.json("takeownership --endpoint 10.9.0.1");
        let refused =
            |words: &str, parts: &[&str]| drop(run(&mut lab.enroll(words)).fails(1, parts));

        let other_key = std::fs::read_to_string(lab.path("user_key.pub")).unwrap();
        std::fs::write(lab.path("changed"), format!("10.9.0.2 {other_key}")).unwrap();
        refused(
            "root@10.9.0.2 --ssh-option UserKnownHostsFile=changed",
            &["host key has changed", "ssh-keygen"],
        );
        refused("root@10.9.0.2 --ssh-option UserKnownHostsFile=none", &["host key is not known"]);
        refused("stranger@10.9.0.2", &["refused the login"]);
        refused("guest@10.9.0.2", &["sudo wants a password"]);
        refused("root@10.9.0.2 --port 23", &["Connection refused"]);
        for words in [
            "root@$(id)",
            "-- -oProxyCommand=id",
            "a b --pod-cidr 10.1.0.0/24",
            "a --label b=$(id)",
            "a --domain b",
            "a --hearthd ssh_config",
        ] {
            run(&mut lab.enroll(words)).fails(2, &[]);
        }

        // Stand-ins, ahead of the real programs on its PATH, make it another kind of machine.
        lab.json("cluster configure --set tpm=required");
        for (program, script, parts) in [
            (
                "uname",
                "[ $1 = -m ] && echo s390x || /usr/bin/uname $1",
                &["on s390x", "uses no TPM"][..],
            ),
            ("ldconfig", "/sbin/ldconfig -p | grep -v tss2", &["lacks the libraries libtss2"]),
            ("etcd", "exit 127", &["it has no etcd"]),
            ("etcd", "echo etcd Version: 3.5.2", &["etcd 3.5.2 can lose"]),
            ("date", "echo 946684800", &["clocks are", "2000-01-01"]),
        ] {
            server.sh(&format!("printf '#!/bin/sh\\n%s\\n' '{script}' | install /dev/stdin /usr/local/bin/{program}")).succeeds();
            refused("root@10.9.0.2 --role consensus", parts);
            server.sh(&format!("rm /usr/local/bin/{program}")).succeeds();
        }
        lab.json("cluster configure --set tpm=best-effort");

        // The connection breaks in the middle of the upload.
        std::fs::write(
            lab.path("flaky"),
            "exec 3<>/dev/tcp/10.9.0.2/22; cat <&3 & dd bs=64K count=40 >&3 2>/dev/null; kill $!",
        )
        .unwrap();
        run(lab.enroll("root@10.9.0.2 --ssh-option").arg("ProxyCommand=bash flaky"))
            .fails(1, &["uploading", "ssh failed"]);
        eventually(|| server.files(), Vec::is_empty);

        let record =
            run(&mut lab.enroll("deploy@10.9.0.2 --build-host --label a=b --context absent"))
                .succeeds()
                .stdout;
        assert_eq!(server.files(), ["/usr/local/bin/hearthd", "/var/lib/hearth/boot/join-key"]);
        assert_eq!(lab.json("host list"), json!([]));
        std::fs::write(lab.path("box.toml"), record).unwrap();
        let id = lab.json("host apply box.toml")["hosts"][0]["node_id"].clone();
        refused("root@10.9.0.2 --bootstrap", &["already has a cluster"]);

        server.sh("rmdir /run/systemd/system").succeeds();
        let message = run(&mut lab.enroll("deploy@10.9.0.2 --listen 10.9.0.2:9000"))
            .fails(1, &["no systemd"])
            .stderr;
        let command = &message[message.find("env HEARTH_").unwrap()..].trim();
        server.sh(&format!("setsid {command} >/var/log/hearthd 2>&1 &")).succeeds();
        lab.json("cluster wait --nodes 2 --timeout 90s");
        // One machine that fails holds up no other.
        let partly = run(&mut lab.enroll("guest@10.9.0.2 deploy@10.9.0.2"))
            .fails(1, &["1 of 2 machines failed", "box is up"]);
        assert_mentions(&partly.stdout, &[text(&id), "10.9.0.2:9000", "a=b"]);
    });
}

#[test]
fn systemd_is_told_ready_as_soon_as_status_answers() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, file, socket) = (lab.host(), lab.token_file(""), lab.path("notify"));
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
    host.start_with(|run| run.env("NOTIFY_SOCKET", &socket).arg("--config").arg(&file));
    let next = || {
        let mut message = [0; 4096];
        let length = systemd.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    };
    assert!(next().starts_with("READY=1\n"));
    host.hearthd("status").succeeds();
    eventually(next, |message| message.contains("STATUS=awaiting-approval: waiting for"));
}
