//! Workers that come, are drained, and are shut out; and what users may do.

use serde_json::json;

use crate::harness::*;
use crate::rig::*;

#[test]
fn a_worker_drains_within_its_budget_and_is_refused_once_it_is_out() {
    with_rig(|rig| {
        let first = rig.first_node("HEARTH_BUNDLE", "");
        rig.json("kubernetes enable k8s --network routes --drain-timeout 1h");
        let [leaver, stolen] = [3, 4].map(|number| rig.add_node(number, WORKER));
        rig.import_box();
        rig.wait_ready(2);
        rig.deploy_web(2);
        let pods = rig.wait_web(&[&leaver, &stolen]);
        assert_eq!(
            rig.exec(&pods[0], &format!("wget -qO- {}", text(&pods[1]["status"]["podIP"]))),
            "node-4"
        );
        // A controller that is no worker reaches pods, as webhooks need.
        let proxied = format!(
            "get --raw /api/v1/namespaces/default/pods/{}/proxy/",
            text(&pods[0]["metadata"]["name"])
        );
        assert_eq!(rig.until(&proxied), "node-3\n");
        rig.kubectl("get node node-2").fails(1, &["NotFound"]);

        rig.kubectl("create poddisruptionbudget web --selector app=web --min-available 2")
            .succeeds();
        rig.json("node role remove kubernetes-worker node-3");
        eventually(|| rig.status_of(&leaver), |node| node["state"] == "draining");
        // Its other pods have gone by then, so it has tried these too.
        eventually(
            || {
                rig.get("pods -n kube-system --field-selector spec.nodeName=node-3")["items"]
                    .clone()
            },
            |pods| *pods == json!([]),
        );
        assert_eq!(rig.get("node node-3")["spec"]["unschedulable"], true);
        assert_eq!(
            rig.wait_web(&[&leaver, &stolen])[0]["metadata"]["uid"],
            pods[0]["metadata"]["uid"]
        );
        rig.kubectl("delete poddisruptionbudget web").succeeds();
        rig.wait_web(&[&stolen, &stolen]);
        leaver.wait_clean();
        eventually(|| rig.kubectl("get node node-3"), |ran| ran.stderr.contains("NotFound"));

        for file in ["ca.crt", "kubelet.crt", "node.key"] {
            std::fs::write(
                rig.path(file),
                stolen.sh(&format!("cat /run/hearth-kubernetes/pki/{file}")).succeeds().stdout,
            )
            .unwrap();
        }
        let as_kubelet = |words: &str| {
            let flags = "--kubeconfig /dev/null --certificate-authority ca.crt --client-certificate kubelet.crt --client-key node.key";
            rig.kubectl(&format!("{flags} --server https://{}:6443 {words}", first.ip()))
        };
        as_kubelet("get secret web").succeeds();
        as_kubelet("get secrets -n kube-system").fails(1, &["Forbidden"]);
        as_kubelet("label node node-4 node-restriction.kubernetes.io/pci=yes")
            .fails(1, &["not allowed to modify labels"]);
        rig.json("node decommission node-4 --no-drain --yes");
        eventually(
            || as_kubelet("get --raw /api/v1/services"),
            |ran| ran.stderr.contains("has left Kubernetes"),
        );
        eventually(
            || {
                stolen
                    .sh("pgrep -x httpd; grep kubelet /proc/mounts; ls /run/hearth-kubernetes/pki")
                    .stdout
            },
            String::is_empty,
        );
        eventually(|| rig.get("nodes")["items"].clone(), |nodes| *nodes == json!([]));
    });
}

#[test]
fn users_have_their_roles_and_what_stands_in_the_way_is_named() {
    with_rig(|rig| {
        let first = rig.first_node("HEARTH_BUNDLE", "--certificate-lifetime 30s");
        let enable = |flags: &str| rig.ctl(&format!("kubernetes enable k8s {flags}"));
        let wait_reason = |words: &str| {
            eventually(
                || rig.status_of(&first),
                |node| node["state"] == "failing" && text(&node["reason"]).contains(words),
            )
        };
        enable("--pod-cidr 10.96.0.0/12").fails(2, &["overlaps the service CIDR"]);
        enable("--service-cidr 10.9.0.0/16").succeeds();
        wait_reason("10.9.0.2 is inside the service CIDR");
        assert_mentions(&rig.ctl("doctor").stdout, &["Not ready in Kubernetes: node-2"]);
        enable("").fails(1, &["other networks"]);
        rig.json("kubernetes disable --yes");

        first.sh("echo '/dev/sdb2 partition' >>/run/fakeswaps; setsid -f busybox httpd -f -p 6443 >/dev/null 2>&1").succeeds();
        rig.json("node role add kubernetes-worker node-2");
        enable("--network none").succeeds();
        wait_reason("needs the port 6443");
        first.sh("kill $(pgrep -x busybox)").succeeds();
        wait_reason("/dev/sdb2 is swap");
        first.sh("echo Filename >/run/fakeswaps").succeeds();
        // With no CNI plugin the node is not ready, until the user brings one.
        eventually(|| rig.ctl("kubernetes kubeconfig --out kubeconfig"), |ran| ran.code == Some(0));
        eventually(
            || rig.get("node node-2")["status"].to_string(),
            |status| status.contains("cni plugin not initialized"),
        );
        let network = json!({"cniVersion": "1.0.0", "name": "own", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]});
        first.sh(&format!("echo '{network}' >/etc/cni/net.d/own.conflist")).succeeds();
        rig.wait_ready(1);

        for (user, role) in [("ann", "viewer"), ("bob", "operator"), ("cat", "admin")] {
            rig.add_user(user, role);
            rig.ctl_as(user, &format!("kubernetes kubeconfig --out {user}.json")).succeeds();
        }
        let may = |user: &str| {
            ["list nodes", "create pods --subresource eviction", "create pods", "get secrets"].map(
                |what| {
                    rig.kubectl(&format!("--kubeconfig {user}.json auth can-i {what}"))
                        .stdout
                        .trim()
                        == "yes"
                },
            )
        };
        assert_eq!(
            ["ann", "bob", "cat"].map(may),
            [[true, false, false, false], [true, true, false, false], [true; 4]]
        );
        rig.ctl_as("bob", "token create --role kubernetes-controller")
            .fails(1, &["needs the role admin"]);
        rig.json("user revoke cat --yes");
        rig.kubectl("--kubeconfig cat.json get nodes").fails(1, &["revoked"]);

        // Every certificate has now expired several times over.
        let certificate =
            || first.sh("cat /run/hearth-kubernetes/pki/kubelet-server.crt").succeeds().stdout;
        for _ in 0..4 {
            let old = certificate();
            eventually(certificate, |new| *new != old);
        }
        rig.until("get --raw /api/v1/nodes/node-2/proxy/healthz");
        let renewed = || rig.get("lease -n kube-node-lease node-2")["spec"]["renewTime"].clone();
        let last = renewed();
        eventually(renewed, |time| *time != last);
    });
}
