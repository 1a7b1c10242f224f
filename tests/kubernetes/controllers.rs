//! Several controllers: losing one, losing all, changing them, and upgrading them.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::cluster::*;
use crate::harness::*;

impl Lab {
    /// Through one controller's API server.
    #[track_caller]
    fn through(&self, node: &Node, words: &str) -> String {
        self.until(&format!(
            "--context hearth-default@{} --request-timeout 10s {words}",
            node.name()
        ))
    }

    fn etcd_members(&self) -> Value {
        let status = self.json("kubernetes status");
        status["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|node| node["etcd"] == "voter")
            .map(|node| node["name"].clone())
            .collect()
    }
}

#[test]
fn three_controllers_outlast_the_loss_of_one_and_of_all_and_can_be_replaced() {
    with_lab(|lab| {
        let member = lab.first_node("HEARTH_BUNDLE", "");
        let controllers =
            [3, 4, 5].map(|number| lab.add_node(number, "--role kubernetes-controller"));
        lab.json("cluster wait --nodes 4");
        lab.json("node role add kubernetes-worker node-2");
        lab.json("kubernetes enable k8s");
        lab.import_box();
        lab.wait_ready(1);
        assert_eq!(lab.etcd_members(), json!(["node-3", "node-4", "node-5"]));
        lab.deploy_web(1);
        lab.wait_web(&[&member]);

        // The worker's own API server goes.
        let log = lab.ctl("node logs node-2 --path root.roles.kubernetes.worker.api-proxy").stdout;
        let chosen = log.rsplit_once("API server at ").unwrap().1;
        let (lost, others): (Vec<_>, Vec<_>) =
            controllers.iter().partition(|node| chosen.starts_with(&format!("{}:", node.ip())));
        lost[0].cut_power();
        lab.kubectl(&format!("config use-context hearth-default@{}", others[0].name())).succeeds();
        lab.through(others[0], "scale deployment web --replicas 2");
        lab.wait_web(&[&member, &member]);

        // It comes back with damaged data, while all the others start again too.
        let files = files_under(&lost[0].file("data/kubernetes"));
        files
            .iter()
            .filter(|file| file.ends_with("snap/db"))
            .for_each(|file| std::fs::write(file, [7; 65536]).unwrap());
        others.iter().copied().chain([&member]).for_each(Node::cut_power);
        controllers.iter().chain([&member]).for_each(Node::switch_on);
        eventually(|| member.sh("pgrep -cx httpd").stdout, |count| count == "2\n");
        lab.wait_ready(1);
        assert_mentions(&lab.through(lost[0], "get configmap web -o yaml"), &["teal"]);

        // All three hand over to a fourth.
        lab.ctl("node role remove kubernetes-controller node-3 node-4 node-5")
            .fails(1, &["no other controller"]);
        lab.json("node role remove kubernetes-controller node-3 node-4");
        lab.json("node role add kubernetes-controller node-2");
        lab.wait_ready(1);
        lab.json("node decommission node-5 --yes");
        lab.wait_ready(1);
        assert_eq!(lab.etcd_members(), json!(["node-2"]));
        controllers.iter().for_each(Node::wait_clean);
        assert!(
            files_under(&controllers[0].file("data/kubernetes-etcd.former"))
                .iter()
                .any(|file| file.ends_with("snap/db"))
        );
        assert_mentions(&lab.through(&member, "get configmap web -o yaml"), &["teal"]);
    });
}

#[test]
fn an_upgrade_by_a_minor_version_goes_part_by_part_under_load() {
    with_lab(|lab| {
        let first = lab.first_node("HEARTH_OLD_BUNDLE", "");
        lab.json("node role add kubernetes-worker node-2");
        lab.json("kubernetes enable k8s");
        let second = lab.add_node(3, &format!("{WORKER} --role kubernetes-controller"));
        let _third = lab.add_node(4, "--role kubernetes-controller");
        lab.json("cluster wait --nodes 3");
        lab.import_box();
        lab.push("new", "HEARTH_BUNDLE");
        assert!(text(&lab.wait_ready(2)["version"]).starts_with("1.33."));
        lab.deploy_web(2);
        lab.wait_web(&[&first, &second]);
        lab.kubectl("create poddisruptionbudget web --selector app=web --min-available 1")
            .succeeds();

        let is_done = AtomicBool::new(false);
        let written = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let write = |number: &usize| {
                    std::thread::sleep(crate::WRITE_PAUSE);
                    lab.kubectl(&format!("create configmap write-{number} --request-timeout 10s"))
                        .code
                        == Some(0)
                };
                (0..)
                    .take_while(|_| !is_done.load(Ordering::Relaxed))
                    .filter(write)
                    .collect::<Vec<_>>()
            });
            let upgrade =
                lab.ctl("kubernetes upgrade new --backup before.age --wait --yes --timeout 10m");
            is_done.store(true, Ordering::Relaxed);
            upgrade.succeeds();
            writer.join().unwrap()
        });
        let kept = lab.until("get configmaps -o name");
        assert!(
            !written.is_empty()
                && written.iter().all(|number| kept.contains(&format!("write-{number}\n")))
        );
        lab.wait_ready(2);
        let is_new = |node: &Value| {
            text(&node["status"]["nodeInfo"]["kubeletVersion"]).starts_with("v1.34.")
                && node["spec"]["unschedulable"].is_null()
        };
        eventually(
            || lab.get("nodes")["items"].as_array().unwrap().iter().map(is_new).collect::<Vec<_>>(),
            |all| *all == [true; 2],
        );
        assert_mentions(&lab.until("get --raw /version"), &["v1.34."]);
        lab.until("rollout status deployment web --timeout 10s");
        assert_eq!(
            lab.audit("").iter().filter(|line| line.contains("kubernetes.upgraded")).count(),
            3
        );
        lab.ctl("kubernetes upgrade k8s --yes").fails(1, &["cannot go back from 1.34"]);

        // Only a restore goes back.
        lab.json("kubernetes restore before.age --yes");
        assert!(text(&lab.wait_ready(2)["version"]).starts_with("1.33."));
        lab.wait_web(&[&first, &second]);
        lab.json("artifact delete new --yes");
    });
}

#[test]
fn a_backup_brings_the_workloads_back_after_the_only_member_and_controller_is_lost() {
    with_lab(|lab| {
        let first = lab.first_node("HEARTH_BUNDLE", "");
        lab.json("kubernetes enable k8s");
        let worker = lab.add_node(3, WORKER);
        lab.import_box();
        let lost = lab.wait_ready(1)["nodes"][0]["id"].clone();
        lab.deploy_web(1);
        lab.wait_web(&[&worker]);
        // Several pages.
        std::fs::write(lab.path("large"), "x".repeat(900_000)).unwrap();
        ["a", "b", "c"].iter().for_each(|name| {
            drop(lab.until(&format!("create configmap {name} --from-file large")))
        });
        lab.json("backup create --out backup.age");
        assert!(lab.json("backup verify backup.age")["kubernetes_objects"].as_u64() > Some(200));
        lab.kubectl("delete deployment web").succeeds();
        lab.kubectl("create configmap later").succeeds();

        first.cut_power();
        std::fs::remove_dir_all(first.file("")).unwrap();
        let mut recover =
            first.hearthd("recover --yes --tpm none --name node-2 --listen 127.0.0.1:7835 --advertise 10.9.0.2 --from");
        run(recover
            .arg(lab.path("backup.age"))
            .arg("--recovery-key")
            .arg(lab.context_file("recovery.key")))
        .succeeds();
        first.switch_on();
        lab.json(&format!("node decommission {} --yes", text(&lost)));
        lab.json("kubernetes restore backup.age --yes");
        lab.wait_ready(1);
        let pods = lab.wait_web(&[&worker]);
        assert_eq!(
            lab.exec(&pods[0], "cat /secret/pin; echo; wget -qO- web.default.svc.cluster.local"),
            "the-pin-is-8271\nnode-3"
        );
        assert_eq!(text(&lab.get("configmap c")["data"]["large"]).len(), 900_000);
        lab.kubectl("get configmap later").fails(1, &["NotFound"]);
        assert!(!lab.json("artifact list").to_string().contains("kubernetes-restore"));
    });
}
