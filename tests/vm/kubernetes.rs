//! A worker of Kubernetes that is an image. It has control groups of version 2, and the kernel's WireGuard.

use hearth_launcher::Firmware;
use serde_json::json;

use crate::harness::*;
use crate::kubernetes_cluster::WORKER;
use crate::rig::*;

#[test]
fn an_image_runs_a_pod_and_drains_before_it_reboots() {
    with_rig_alone(|rig| {
        rig.dnsmasq("");
        let _controller = rig.first_node("HEARTH_BUNDLE", "");
        rig.json("kubernetes enable k8s");
        rig.import_box();
        rig.json(&format!("token create --auto-approve {WORKER} --out join.toml"));
        rig.build("--config join.toml --cmdline HEARTH_ROOT_SERVICES=true --out hearth.img");
        let guest = rig.guest_with_disk(1, "hearth.img", "8G");
        guest.boot_with(&Firmware::Uefi, "-m 2048");
        rig.json("kubernetes wait --nodes 1 --timeout 20m");
        rig.wait_ready(1);
        rig.deploy_web(1);
        let serving = || {
            rig.until("wait pod -l app=web --for condition=Ready --timeout 1m");
            rig.get("pods -l app=web")["items"][0].clone()
        };
        let pod = serving();
        let name = text(&pod["metadata"]["name"]);
        // From the controller, and so through WireGuard. The image has no other than the kernel's.
        assert_eq!(
            rig.until(&format!("get --raw /api/v1/namespaces/default/pods/{name}/proxy/")),
            "vm-1\n"
        );
        assert!(!rig.ctl("node tree vm-1").succeeds().stdout.contains("wireguard-go"));
        assert_eq!(
            rig.exec(&pod, "stat -fc %t /sys/fs/cgroup; cat /secret/pin"),
            "63677270\nthe-pin-is-8271"
        );
        assert_eq!(rig.exec(&pod, "wget -qO- web.default.svc.cluster.local"), "vm-1");

        let boot = rig.get("node vm-1")["status"]["nodeInfo"]["bootID"].clone();
        rig.json("node reboot vm-1");
        guest.wait_line(&["ready for the reboot"]);
        assert!(!guest.console().contains("cannot unmount"));
        assert_eq!(rig.get("node vm-1")["spec"]["unschedulable"], true);
        rig.kubectl(&format!("get pod {name}")).fails(1, &["NotFound"]);
        let state = || {
            let node = rig.get("node vm-1");
            json!([node["status"]["nodeInfo"]["bootID"] == boot, node["spec"]["unschedulable"]])
        };
        eventually(state, |state| *state == json!([false, null]));
        serving();
    });
}
