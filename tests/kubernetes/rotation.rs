//! A rotation of the CA, under running pods.

use std::process::Command;

use crate::cluster::*;
use crate::harness::*;

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[test]
fn pods_and_kubeconfigs_outlast_a_rotation_and_the_old_keys_do_not() {
    with_lab(|lab| {
        let first = lab
            .first_node("HEARTH_BUNDLE", "--role kubernetes-controller --role kubernetes-worker");
        let second = lab.add_node(3, "--role kubernetes-controller");
        lab.json("cluster wait --nodes 2");
        lab.json("kubernetes enable k8s");
        let third = lab.add_node(4, WORKER);
        lab.import_box();
        lab.wait_ready(2);
        lab.deploy_web(2);
        let pods = lab.wait_web(&[&first, &third]);
        let processes = || [&first, &third].map(|node| node.sh("pgrep -x httpd").succeeds().stdout);
        let before = processes();
        let read = |pod, file| lab.exec(pod, &format!("cat {ACCOUNT}/{file}"));
        // As a pod that has read its CAs only at its start.
        std::fs::write(lab.path("first-ca.pem"), read(&pods[0], "ca.crt")).unwrap();
        let answer = |node: &Node, flags: &[&str]| {
            let mut curl = Command::new("curl");
            curl.current_dir(lab.path("")).args([
                "-sm10",
                "-o/dev/null",
                "-w%{http_code}",
                "--cacert",
                "first-ca.pem",
            ]);
            run(curl.args(flags).arg(format!("https://{}:6443/version", node.ip()))).stdout
        };
        let with_token =
            |node, token: &str| answer(node, &["-H", &format!("Authorization: Bearer {token}")]);

        for flags in ["", "--compromised"] {
            let old_token = read(&pods[0], "token");
            let admin = second
                .sh("cat /run/hearth-kubernetes/pki/admin.crt /run/hearth-kubernetes/pki/node.key");
            std::fs::write(lab.path("old-admin.pem"), admin.succeeds().stdout).unwrap();
            let with_certificate = |node| answer(node, &["--cert", "old-admin.pem"]);
            assert_eq!([with_token(&first, &old_token), with_certificate(&first)], ["200"; 2]);

            lab.json(&format!("ca rotate --wait --timeout 8m {flags}"));
            lab.json("kubernetes wait");
            for node in [&first, &second] {
                assert_eq!([with_token(node, &old_token), with_certificate(node)], ["401"; 2]);
                for pod in &pods {
                    eventually(|| with_token(node, &read(pod, "token")), |code| code == "200");
                }
            }
            // The kubeconfig is the one from before, and the Secret is still readable.
            assert_eq!(lab.get("secret web")["data"]["pin"], "dGhlLXBpbi1pcy04Mjcx");
            assert_eq!(processes(), before);
        }
    });
}
