//! From blank machines to pods that reach each other, and back.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::cluster::*;
use crate::harness::*;

#[test]
fn two_nodes_run_pods_that_reach_each_other_and_disable_leaves_nothing() {
    with_lab(|lab| {
        let first = lab.first_node("HEARTH_BUNDLE", WORKER);
        assert_eq!(lab.json("kubernetes enable k8s")["controllers"], json!(["node-2"]));
        assert_eq!(lab.json("kubernetes enable k8s")["changed"], false);
        let second = lab.add_node(3, &format!("{WORKER} --label shop=a"));
        lab.import_box();
        lab.wait_ready(2);
        let node = lab.get("node node-3");
        assert_eq!(
            [&node["metadata"]["labels"]["shop"], &node["spec"]["podCIDR"]],
            ["a", "10.244.1.0/24"]
        );
        lab.json("node label node-3 shop- ring=first");
        let labels = || lab.get("node node-3")["metadata"]["labels"].clone();
        eventually(labels, |labels| labels["ring"] == "first" && labels["shop"].is_null());

        lab.deploy_web(2);
        let pods = lab.wait_web(&[&first, &second]);
        let [name, address] =
            [text(&pods[1]["metadata"]["name"]), text(&pods[1]["status"]["podIP"])];
        assert_eq!(lab.exec(&pods[0], &format!("wget -qO- {address}")), "node-3");
        lab.exec(&pods[0], "wget -qO- web.default.svc.cluster.local | grep node-3");
        assert!(
            !first
                .sh("/run/hearth-kubernetes/tools/bin/wg show hearth-wg latest-handshakes")
                .succeeds()
                .stdout
                .ends_with("\t0\n")
        );
        let fetch = |url: &str, wanted: &str| {
            eventually(
                || run(Command::new("curl").args(["-sm5", url])).stdout,
                |page| page.trim() == wanted,
            );
        };
        fetch(&format!("{}:30080", first.ip()), "node-3");
        assert_eq!(lab.until(&format!("logs {name}")), "serving\n");
        assert_eq!(
            lab.exec(&pods[1], "cat /secret/pin /settings/colour"),
            "the-pin-is-8271the-colour-is-teal"
        );
        let mut forward = lab
            .kubectl_command(&format!("port-forward {name} 8080:80"))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        fetch("127.0.0.1:8080", "node-3");
        forward.kill().and_then(|()| forward.wait()).unwrap();

        // A pod's token is good, and no one gets in without one.
        let token = lab.exec(&pods[1], "cat /var/run/secrets/kubernetes.io/serviceaccount/token");
        assert_mentions(
            &lab.until(&format!("--token {token} auth whoami")),
            &["system:serviceaccount:default:default"],
        );
        for url in [
            format!("https://{}:6443/version", first.ip()),
            format!("https://{}:10250/pods", second.ip()),
        ] {
            assert_mentions(
                &run(Command::new("curl").args(["-sk", &url])).stdout,
                &["Unauthorized"],
            );
        }
        assert_eq!(lab.get("csr")["items"], json!([]));
        let stored = |words: &str| {
            run(Command::new("grep")
                .args(["-rqaF", words, "--include=db", "--include=*.wal"])
                .arg(first.file("data/kubernetes")))
            .code
        };
        assert_eq!(["the-colour-is-teal", "the-pin-is-8271"].map(stored), [Some(0), Some(1)]);

        // The pods outlast their daemon, whether that is stopped or killed.
        let process = || second.sh("pgrep -x httpd").succeeds().stdout;
        let before = process();
        let shims = second
            .sh("cat $(pgrep containerd-shim | sed 's|.*|/proc/&/cgroup|')")
            .succeeds()
            .stdout;
        assert_mentions(&shims, &[":/hearth-shims"]);
        for signal in ["TERM", "KILL"] {
            let kubelet = || second.sh("pgrep -x kubelet").stdout;
            let old = kubelet();
            second.sh(&format!("kill -{signal} $(cat /run/command.pid)")).succeeds();
            eventually(kubelet, |new| !new.is_empty() && *new != old);
            lab.wait_ready(2);
        }
        lab.exec(&pods[0], &format!("wget -qO- {address}"));
        assert_eq!(process(), before);

        lab.ctl("artifact delete k8s --yes").fails(1, &["in use by kubernetes"]);
        lab.ctl("kubernetes disable").fails(2, &["--yes"]);
        lab.json("kubernetes disable --yes");
        [&first, &second].into_iter().for_each(Node::wait_clean);
        assert_eq!(lab.json("kubernetes status")["nodes"], json!([]));
    });
}
