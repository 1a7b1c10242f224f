//! Workers that come, are drained, and are shut out; and what users may do.

use serde_json::json;

use crate::cluster::*;
use crate::harness::*;

#[test]
fn a_worker_drains_within_its_budget_and_is_refused_once_it_is_out() {
    with_lab(|lab| {
        let first = lab.first_node("HEARTH_BUNDLE", "");
        lab.json("kubernetes enable k8s --network routes --drain-timeout 1h");
        let [leaver, stolen] = [3, 4].map(|number| lab.add_node(number, WORKER));
        lab.import_box();
        lab.wait_ready(2);
        lab.deploy_web(2);
        let pods = lab.wait_web(&[&leaver, &stolen]);
        assert_eq!(
            lab.exec(&pods[0], &format!("wget -qO- {}", text(&pods[1]["status"]["podIP"]))),
            "node-4"
        );
        // A controller that is no worker reaches pods, as webhooks need.
        let proxied = format!(
            "get --raw /api/v1/namespaces/default/pods/{}/proxy/",
            text(&pods[0]["metadata"]["name"])
        );
        assert_eq!(lab.until(&proxied), "node-3\n");
        lab.kubectl("get node node-2").fails(1, &["NotFound"]);

        lab.kubectl("create poddisruptionbudget web --selector app=web --min-available 2")
            .succeeds();
        lab.json("node role remove kubernetes-worker node-3");
        eventually(|| lab.status_of(&leaver), |node| node["state"] == "draining");
        // Its other pods have gone by then, so it has tried these too.
        eventually(
            || {
                lab.get("pods -n kube-system --field-selector spec.nodeName=node-3")["items"]
                    .clone()
            },
            |pods| *pods == json!([]),
        );
        assert_eq!(lab.get("node node-3")["spec"]["unschedulable"], true);
        assert_eq!(
            lab.wait_web(&[&leaver, &stolen])[0]["metadata"]["uid"],
            pods[0]["metadata"]["uid"]
        );
        lab.kubectl("delete poddisruptionbudget web").succeeds();
        lab.wait_web(&[&stolen, &stolen]);
        leaver.wait_clean();
        eventually(|| lab.kubectl("get node node-3"), |ran| ran.stderr.contains("NotFound"));

        for file in ["ca.crt", "kubelet.crt", "node.key"] {
            std::fs::write(
                lab.path(file),
                stolen.sh(&format!("cat /run/hearth-kubernetes/pki/{file}")).succeeds().stdout,
            )
            .unwrap();
        }
        let as_kubelet = |words: &str| {
            let flags = "--kubeconfig /dev/null --certificate-authority ca.crt --client-certificate kubelet.crt --client-key node.key";
            lab.kubectl(&format!("{flags} --server https://{}:6443 {words}", first.ip()))
        };
        as_kubelet("get secret web").succeeds();
        as_kubelet("get secrets -n kube-system").fails(1, &["Forbidden"]);
        as_kubelet("label node node-4 node-restriction.kubernetes.io/pci=yes")
            .fails(1, &["not allowed to modify labels"]);
        lab.json("node decommission node-4 --no-drain --yes");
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
        eventually(|| lab.get("nodes")["items"].clone(), |nodes| *nodes == json!([]));
    });
}

#[test]
fn an_operators_decommission_drains_until_the_deadline_and_a_backup_says_what_it_lacks() {
    with_lab(|lab| {
        let member = lab.first_node("HEARTH_BUNDLE", "");
        let controller = lab.add_node(3, "--role kubernetes-controller");
        let worker = lab.add_node(4, WORKER);
        lab.json("cluster wait --nodes 3");
        lab.json("kubernetes enable k8s --drain-timeout 10s");
        lab.import_box();
        lab.wait_ready(1);
        lab.deploy_web(1);
        lab.wait_web(&[&worker]);
        lab.kubectl("create poddisruptionbudget web --selector app=web --min-available 1")
            .succeeds();
        lab.add_user("bob", "operator");
        lab.ctl_as("bob", "node decommission node-3 --yes").fails(1, &["needs the role admin"]);
        lab.ctl_as("bob", "node decommission node-4 --yes").succeeds();
        assert_mentions(&worker.log(), &["the drain is given up", "pods are left after 10s"]);
        worker.wait_clean();

        controller.cut_power();
        assert!(lab.json("backup create --out backup.age")["kubernetes_problem"].is_string());
        lab.ctl("kubernetes restore backup.age --yes").fails(2, &["no data of Kubernetes'"]);
        lab.json("cluster configure --set backup_interval=1s");
        eventually(
            || files_under(&member.file("backups")),
            |files| files.iter().any(|file| file.ends_with("without-kubernetes.age")),
        );
    });
}

#[test]
fn users_have_their_roles_and_what_stands_in_the_way_is_named() {
    with_lab(|lab| {
        let first = lab.first_node("HEARTH_BUNDLE", "");
        let enable = |flags: &str| lab.ctl(&format!("kubernetes enable k8s {flags}"));
        let wait_reason = |words: &str| {
            eventually(
                || lab.status_of(&first),
                |node| node["state"] == "failing" && text(&node["reason"]).contains(words),
            )
        };
        enable("--pod-cidr 10.96.0.0/12").fails(2, &["overlaps the service CIDR"]);
        enable("--service-cidr 10.9.0.0/16").succeeds();
        wait_reason("10.9.0.2 is inside the service CIDR");
        assert_mentions(&lab.ctl("doctor").stdout, &["Not ready in Kubernetes: node-2"]);
        enable("").fails(1, &["other networks"]);
        lab.json("kubernetes disable --yes");

        first.sh(r"setsid perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 7836, Proto => udp) or die; fork or sleep' >/dev/null 2>&1").succeeds();
        enable("").succeeds();
        wait_reason("needs the UDP port 7836");
        first.sh("! pgrep kube && kill $(pgrep -x perl)").succeeds();
        lab.json("kubernetes disable --yes");

        first.sh("echo '/dev/sdb2 partition' >>/run/fakeswaps; setsid -f busybox httpd -f -p 6443 >/dev/null 2>&1").succeeds();
        lab.json("node role add kubernetes-worker node-2");
        enable("--network none").succeeds();
        wait_reason("needs the port 6443");
        first.sh("kill $(pgrep -x busybox)").succeeds();
        wait_reason("/dev/sdb2 is swap");
        first.sh("echo Filename >/run/fakeswaps").succeeds();
        // With no CNI plugin the node is not ready, until the user brings one.
        eventually(|| lab.ctl("kubernetes kubeconfig --out kubeconfig"), |ran| ran.code == Some(0));
        eventually(
            || lab.get("node node-2")["status"].to_string(),
            |status| status.contains("cni plugin not initialized"),
        );
        let network = json!({"cniVersion": "1.0.0", "name": "own", "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]});
        first.sh(&format!("echo '{network}' >/etc/cni/net.d/own.conflist")).succeeds();
        lab.wait_ready(1);

        for (user, role) in [("ann", "viewer"), ("bob", "operator"), ("cat", "admin")] {
            lab.add_user(user, role);
            lab.ctl_as(user, &format!("kubernetes kubeconfig --out {user}.json")).succeeds();
        }
        let may = |user: &str| {
            ["list nodes", "create pods --subresource eviction", "create pods", "get secrets"].map(
                |what| {
                    lab.kubectl(&format!("--kubeconfig {user}.json auth can-i {what}"))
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
        lab.ctl_as("bob", "token create --role kubernetes-controller")
            .fails(1, &["needs the role admin"]);
        lab.json("user revoke cat --yes");
        lab.kubectl("--kubeconfig cat.json get nodes").fails(1, &["revoked"]);
    });
}

/// The certificates last ten minutes, in which this is idle.
#[test]
fn every_program_goes_on_after_its_first_certificate_has_expired() {
    with_lab(|lab| {
        let first =
            lab.first_node("HEARTH_BUNDLE", &format!("{WORKER} --certificate-lifetime 10m"));
        lab.json("kubernetes enable k8s");
        lab.import_box();
        lab.wait_ready(1);
        std::fs::write(
            lab.path("first.crt"),
            first.sh("cat /run/hearth-kubernetes/pki/admin.crt").succeeds().stdout,
        )
        .unwrap();
        let start = std::time::Instant::now();
        while lab.sh("openssl x509 -checkend 0 -in first.crt || :").contains("not expire") {
            assert!(start.elapsed() < std::time::Duration::from_mins(11));
            std::thread::sleep(std::time::Duration::from_secs(5));
        }
        // This takes the controller manager, the scheduler, the kubelet as a client and as a server, and kube-proxy.
        lab.deploy_web(1);
        assert_eq!(
            lab.exec(&lab.wait_web(&[&first])[0], "wget -qO- web.default.svc.cluster.local"),
            "node-2"
        );
        assert_eq!(lab.status_of(&first)["state"], "ready");
    });
}
