//! Several controllers: losing one, losing all, changing them, and upgrading them.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::harness::*;
use crate::rig::*;

impl Rig {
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
    with_rig(|rig| {
        let member = rig.first_node("HEARTH_BUNDLE", "");
        let controllers =
            [3, 4, 5].map(|number| rig.add_node(number, "--role kubernetes-controller"));
        rig.json("cluster wait --nodes 4");
        rig.json("node role add kubernetes-worker node-2");
        rig.json("kubernetes enable k8s");
        rig.import_box();
        rig.wait_ready(1);
        assert_eq!(rig.etcd_members(), json!(["node-3", "node-4", "node-5"]));
        rig.deploy_web(1);
        rig.wait_web(&[&member]);

        // The worker's own API server goes.
        let log = rig.ctl("node logs node-2 --path root.roles.kubernetes.worker.api-proxy").stdout;
        let chosen = log.rsplit_once("API server at ").unwrap().1;
        let (lost, others): (Vec<_>, Vec<_>) =
            controllers.iter().partition(|node| chosen.starts_with(&format!("{}:", node.ip())));
        lost[0].cut_power();
        rig.kubectl(&format!("config use-context hearth-default@{}", others[0].name())).succeeds();
        rig.through(others[0], "scale deployment web --replicas 2");
        rig.wait_web(&[&member, &member]);

        // It comes back with no data, while all the others start again too.
        std::fs::remove_dir_all(lost[0].file("data/kubernetes")).unwrap();
        others.iter().copied().chain([&member]).for_each(Node::cut_power);
        controllers.iter().chain([&member]).for_each(Node::switch_on);
        eventually(|| member.sh("pgrep -cx httpd").stdout, |count| count == "2\n");
        rig.wait_ready(1);
        assert_mentions(&rig.through(lost[0], "get configmap web -o yaml"), &["teal"]);

        // All three hand over to a fourth.
        rig.ctl("node role remove kubernetes-controller node-3 node-4 node-5")
            .fails(1, &["no other controller"]);
        rig.json("node role remove kubernetes-controller node-3 node-4");
        rig.json("node role add kubernetes-controller node-2");
        rig.wait_ready(1);
        rig.json("node decommission node-5 --yes");
        rig.wait_ready(1);
        assert_eq!(rig.etcd_members(), json!(["node-2"]));
        controllers.iter().for_each(Node::wait_clean);
        assert!(controllers[0].file("data/kubernetes-etcd.former/member").exists());
        assert_mentions(&rig.through(&member, "get configmap web -o yaml"), &["teal"]);
    });
}

#[test]
fn an_upgrade_by_a_minor_version_goes_part_by_part_under_load() {
    with_rig(|rig| {
        let first = rig.first_node("HEARTH_OLD_BUNDLE", "");
        rig.json("node role add kubernetes-worker node-2");
        rig.json("kubernetes enable k8s");
        let second = rig.add_node(3, WORKER);
        rig.import_box();
        rig.push("new", "HEARTH_BUNDLE");
        assert!(text(&rig.wait_ready(2)["version"]).starts_with("1.33."));
        rig.deploy_web(2);
        rig.wait_web(&[&first, &second]);
        rig.kubectl("create poddisruptionbudget web --selector app=web --min-available 1")
            .succeeds();

        let is_done = AtomicBool::new(false);
        let written = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let write = |number: &usize| {
                    std::thread::sleep(crate::WRITE_PAUSE);
                    rig.kubectl(&format!("create configmap write-{number} --request-timeout 10s"))
                        .code
                        == Some(0)
                };
                (0..)
                    .take_while(|_| !is_done.load(Ordering::Relaxed))
                    .filter(write)
                    .collect::<Vec<_>>()
            });
            let upgrade = rig.ctl("kubernetes upgrade new --wait --yes --timeout 10m");
            is_done.store(true, Ordering::Relaxed);
            upgrade.succeeds();
            writer.join().unwrap()
        });
        let kept = rig.until("get configmaps -o name");
        assert!(
            !written.is_empty()
                && written.iter().all(|number| kept.contains(&format!("write-{number}\n")))
        );
        rig.wait_ready(2);
        let is_new = |node: &Value| {
            text(&node["status"]["nodeInfo"]["kubeletVersion"]).starts_with("v1.34.")
                && node["spec"]["unschedulable"].is_null()
        };
        eventually(
            || rig.get("nodes")["items"].as_array().unwrap().iter().map(is_new).collect::<Vec<_>>(),
            |all| *all == [true; 2],
        );
        assert_mentions(&rig.until("get --raw /version"), &["v1.34."]);
        rig.until("rollout status deployment web --timeout 10s");
        assert_eq!(
            rig.audit("").iter().filter(|line| line.contains("kubernetes.upgraded")).count(),
            3
        );
        rig.ctl("kubernetes upgrade k8s --yes").fails(1, &["cannot go back from 1.34"]);
        rig.json("artifact delete k8s --yes");
    });
}
