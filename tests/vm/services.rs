//! Services on an image, which has control groups of version 2, and no root file system but its initramfs.

use crate::harness::*;
use crate::rig::*;

#[test]
fn an_image_runs_a_container_within_its_limits_and_with_no_uplink() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let first = rig.cluster_at_gateway();
        rig.json("token create --auto-approve --label vm=yes --out join.toml");
        rig.build("--config join.toml --out hearth.img");
        let guest = rig.guest(1, "hearth.img");
        guest.boot();
        rig.sh("umoci init --layout images; umoci new --image images:1; umoci unpack --image images:1 bundle
            mkdir bundle/rootfs/bin; cp /bin/busybox bundle/rootfs/bin; umoci repack --image images:1 bundle
            umoci config --image images:1 --config.user 1234");
        rig.json("artifact push box images");
        rig.json("artifact push busybox /bin/busybox");
        let serve = "echo open $(busybox id -u) > $HEARTH_DATA_DIR/index.html; exec busybox httpd -f -h $HEARTH_DATA_DIR";
        rig.apply(&format!(
            "name = 'web'\nselector = 'vm'\nimage = 'box'\ncommand = ['busybox', 'sh', '-c', '{serve}']\nstop_timeout = '1s'
            limits = {{ memory = '64MiB', cpu = 1, processes = 20 }}
            probe = {{ command = ['busybox', 'wget', '-qO-', 'http://localhost/'], timeout = '1m', grace = '5m' }}"
        ));
        rig.apply("name = 'hog'\nselector = 'vm'\nartifact = 'busybox'\nschedule = 'once'\nlimits = { memory = '16MiB' }
            command = ['$(HEARTH_ARTIFACT_DIR)/busybox', 'sort', '/dev/urandom']");
        guest.wait_phase("running");
        rig.wait_placements("web", &["vm-1 running 1"]);
        eventually(|| rig.service("hog").to_string(), |hog| hog.contains("killed for memory"));

        rig.json("offline allow shops -l vm --for 1h --alone");
        eventually(|| rig.json("offline list"), |list| list[0]["nodes"][0]["ready"] == true);
        first.kill();
        guest.cut_power();
        guest.boot();
        let page =
            || rig.sh(&format!("curl -qsm 5 --noproxy '*' http://{}/ || true", guest.address()));
        eventually(page, |page| page == "open 1234\n");
    });
}
