//! Updates of images. A new system is this build with another command line, which may break it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use hearth_launcher::Firmware;
use serde_json::{Value, json};

use crate::harness::*;
use crate::rig::*;

/// An emulated boot on a busy machine can take minutes.
const GOOD: &str = "--healthy-after 3s --fall-back-after 6m";
/// For a trial that can only run out of time.
const BRIEF: &str = "--healthy-after 0 --fall-back-after 45s";
/// The firmware tries this before the disk at each boot but a trial's, and that shows in PCR 4.
const EMPTY_DRIVE: &str = "-device ide-cd,bootindex=0";
/// QEMU then ends where the guest would reboot, so that the test can act in between.
const STOP_AT_REBOOT: &str = "-no-reboot";

impl Rig {
    /// Builds an image and pushes it. Returns its digest.
    fn push(&self, name: &str, flags: &str) -> Value {
        self.build(&format!("--out {name}.img {flags}"));
        self.json(&format!("artifact push {name} {name}.img"))["digest"].clone()
    }

    /// A worker that has booted the image `v1`, beside a member that is a daemon.
    fn worker_on_v1(&self, firmware: &Firmware, qemu_flags: &str) -> Guest {
        let guest = self.guest(1, "v1.img");
        self.configure(&guest, &self.token_file("--auto-approve --label vm=yes"));
        guest.boot_with(firmware, qemu_flags);
        guest.wait_line(&["the node file is erased"]);
        guest
    }

    #[track_caller]
    fn update(&self, name: &str, times: &str) -> Ran {
        self.ctl(&format!("update start {name} {times} --wait --timeout 40m"))
    }

    #[track_caller]
    fn wait_running(&self, guest: &Guest, digest: &Value) -> Value {
        guest.wait_phase("running");
        eventually(
            || self.describe(guest),
            |node| node["health"] == "healthy" && node["digest"] == *digest,
        )
    }

    /// How many seals of the node's key are on its disk, less the one for other boot attempts, which comes a moment after a boot.
    fn seals(&self, guest: &Guest) -> usize {
        std::fs::write(self.path("state"), guest.partition(3)).unwrap();
        // This replays the journal, and then says that it has changed something.
        let file = self.sh("e2fsck -fy state >&2 || true; debugfs -R 'cat boot/sealed' state");
        file.matches("\"private\"").count() - file.matches("\"wider\"").count()
    }
}

fn wait_stopped(guest: &Guest) {
    eventually(|| guest.qemu().is_running(), |is_on| !is_on);
}

#[test]
fn an_attested_image_is_updated_and_outlasts_a_bad_update_and_forgetful_firmware() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let _first = rig.cluster_at_gateway();
        let v1 = rig.push("v1", "");
        let guest = rig.worker_on_v1(&Firmware::Uefi, EMPTY_DRIVE);
        let id = rig.wait_running(&guest, &v1)["id"].clone();
        rig.json("attestation policy add shop --artifact v1 -l vm");
        rig.json("cluster configure --set attestation=enforce");

        let v2 = rig.push("v2", "--cmdline version=2");
        rig.update("v2", GOOD).succeeds();
        assert_eq!(rig.wait_running(&guest, &v2)["attested"], true);
        // The rest came from the running slot.
        let console = guest.console();
        let fetched = console.split_once(" from members").unwrap().0.rsplit(' ').next().unwrap();
        assert!(fetched.parse::<u32>().unwrap() < 1_000_000, "{fetched}");

        // A file that is cut short: the firmware goes on to the committed system in the same boot.
        rig.push("v3", "--cmdline version=3");
        guest.ask(r#"{"execute":"set-action","arguments":{"reboot":"shutdown"}}"#).unwrap();
        rig.json(&format!("update start v3 {GOOD}"));
        wait_stopped(&guest);
        let ((start, _), slot) = (guest.extent(2), guest.partition(2));
        let entry = memchr::memmem::find(&slot, b"BOOTX64 EFI").unwrap() as u64;
        let disk = File::options().write(true).open(guest.disk()).unwrap();
        disk.write_all_at(&(1u32 << 20).to_le_bytes(), start + entry + 28).unwrap();
        guest.boot_with(&Firmware::Uefi, EMPTY_DRIVE);
        assert_mentions(text(&rig.wait_update("vm-1", "fell-back")["reason"]), &["did not start"]);
        rig.wait_running(&guest, &v2);
        eventually(|| rig.json("update status"), |updates| updates[0]["rollout"] == "halted");

        // No update stands for v2 now, and the firmware has lost all that it knew.
        rig.json("update cancel");
        guest.cut_power();
        std::fs::remove_file(guest.dir().join("variables.fd")).unwrap();
        guest.boot_with(&Firmware::Uefi, EMPTY_DRIVE);
        let node = rig.wait_running(&guest, &v2);
        assert_eq!([&node["id"], &node["attested"]], [&id, &json!(true)]);
        guest.cut_power();
        // Those for v2, in a trial or not, and with or without the kernel in PCR 4.
        assert_eq!(rig.seals(&guest), 4);
        rig.sh("sfdisk --verify vm-1/disk.img 2>&1 | grep 'No errors detected'");
    });
}

#[test]
fn secure_boot_takes_a_signed_update_and_refuses_another() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let (_first, signing) = (rig.cluster_at_gateway(), rig.signing_flags());
        let v1 = rig.push("v1", signing);
        let guest = rig.worker_on_v1(&Firmware::SecureBoot, "");
        rig.json("attestation policy add shop --from-node vm-1 --artifact v1 -l vm");
        rig.json("cluster configure --set attestation=enforce");

        rig.sh("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=other -keyout other.key -out other.pem 2>&1");
        rig.push("foreign", "--cmdline version=2 --sign-key other.key --sign-cert other.pem");
        rig.update("foreign", GOOD).fails(1, &["vm-1 fell back", "the firmware refused it"]);
        rig.wait_running(&guest, &v1);

        let v2 = rig.push("v2", &format!("--cmdline version=2 {signing}"));
        rig.update("v2", GOOD).succeeds();
        guest.cut_power();
        guest.boot_with(&Firmware::SecureBoot, "");
        let node = rig.wait_running(&guest, &v2);
        assert_eq!([&node["attested"], &node["tpm"]["sealed_pcrs"]], [&json!(true), &json!([7])]);
    });
}

#[test]
fn a_system_that_panics_or_lacks_its_disk_falls_back() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let (_first, v1) = (rig.cluster_at_gateway(), rig.push("v1", ""));
        let guest = rig.worker_on_v1(&Firmware::Uefi, "");
        for (name, words, sign) in [
            ("panic", "rdinit=/absent", "Kernel panic"),
            // Only PID 1 can end this one.
            ("no-disk", "module_blacklist=virtio_blk", "the disk with this image is not found"),
        ] {
            rig.push(name, &format!("--cmdline {words}"));
            rig.update(name, BRIEF).fails(1, &["vm-1 fell back", "did not start"]);
            rig.wait_running(&guest, &v1);
            guest.wait_line(&[sign]);
        }
    });
}

/// The watchdog has ten minutes, in which this is idle.
#[test]
fn a_hardware_watchdog_ends_a_hang_before_init() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let [kernel, modules] = ["HEARTH_FULL_KERNEL", "HEARTH_FULL_MODULES"].map(variable);
        for (target, link) in [(kernel, "kernel"), (modules, "modules")] {
            std::os::unix::fs::symlink(target, rig.path(link)).unwrap();
        }
        let full = "--kernel kernel --modules modules";
        let (_first, v1) = (rig.cluster_at_gateway(), rig.push("v1", full));
        let guest = rig.worker_on_v1(
            &Firmware::Uefi,
            "-device ipmi-bmc-sim,id=bmc -device isa-ipmi-kcs,bmc=bmc",
        );
        let id = rig.wait_running(&guest, &v1)["id"].clone();

        let mut build = rig.build_command(&format!("--out hang.img {full} --cmdline"));
        run(build.arg("rdinit=/absent root=/dev/absent rootwait")).succeeds();
        rig.json("artifact push hang hang.img");
        rig.json("update start hang");
        guest.wait_line(&["the BMC's watchdog is set to 600 s"]);
        let (start, boots) = (Instant::now(), || guest.console().matches("init starts").count());
        while boots() == 1 && start.elapsed() < Duration::from_mins(15) {
            std::thread::sleep(Duration::from_secs(5));
        }
        assert_mentions(text(&rig.wait_update("vm-1", "fell-back")["reason"]), &["did not start"]);
        assert_eq!(rig.wait_running(&guest, &v1)["id"], id);
        assert!(!guest.console().contains("Kernel panic"));

        let v2 = rig.push("v2", &format!("{full} --cmdline version=2"));
        rig.update("v2", GOOD).succeeds();
        rig.wait_running(&guest, &v2);
        guest.wait_line(&["the BMC's watchdog is stopped"]);
    });
}

#[test]
fn a_system_with_no_network_or_a_failing_service_falls_back() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let (_first, v1) = (rig.cluster_at_gateway(), rig.push("v1", "--program /bin/busybox"));
        let guest = rig.worker_on_v1(&Firmware::Uefi, "");
        let script = "cd $HEARTH_DATA_DIR; echo x >>starts; busybox sync; echo starts: `busybox wc -l <starts`; exec busybox sleep 9999";
        rig.apply(&format!(
            "name = 'till'\nselector = 'vm'\ncommand = ['busybox', 'sh', '-c', '{script}']"
        ));
        let has_started = |count| {
            let log = || rig.ctl("node logs vm-1 --path root.roles.services").stdout;
            eventually(log, |log| log.contains(&format!("starts: {count}")));
        };
        has_started(1);

        rig.push("no-network", "--program /bin/busybox --cmdline module_blacklist=virtio_net");
        rig.update("no-network", "--healthy-after 2m --fall-back-after 40s")
            .fails(1, &["not healthy within 40s"]);
        assert_mentions(
            &rig.update_of("vm-1")["log"].to_string(),
            &["root.update: trying the update"],
        );
        has_started(2);
        rig.push("no-program", "");
        rig.update("no-program", "--healthy-after 2m --fall-back-after 2m")
            .fails(1, &["the service till fails"]);
        rig.wait_running(&guest, &v1);
        has_started(3);
    });
}

#[test]
fn a_power_cut_at_each_step_and_a_second_update_lose_nothing() {
    with_rig(|rig| {
        rig.dnsmasq("");
        let (_first, v1) = (rig.cluster_at_gateway(), rig.push("v1", ""));
        let (guest, v2) = (
            rig.worker_on_v1(&Firmware::Uefi, STOP_AT_REBOOT),
            rig.push("v2", "--cmdline version=2"),
        );
        let restart = |flags| {
            guest.cut_power();
            guest.boot_with(&Firmware::Uefi, flags);
        };
        // While the slot is written, or just after; then with BootNext set; then in the trial.
        let closed =
            (jiff::Timestamp::now() + Duration::from_hours(72)).strftime("%a 02:00-04:00 UTC");
        rig.push("replaced", "--cmdline version=0");
        run(rig.ctl_command("update start replaced --window").arg(closed.to_string())).succeeds();
        let (start, _) = guest.extent(2);
        let mut sector = [0; 512];
        let look = || {
            File::open(guest.disk())
                .unwrap()
                .read_exact_at(&mut sector, start)
                .map(|()| sector[510])
                .unwrap()
        };
        eventually(look, |byte| *byte != 0);
        restart(STOP_AT_REBOOT);
        rig.wait_update("vm-1", "staged");
        rig.json("update start v2 --healthy-after 1h");
        wait_stopped(&guest);
        guest.boot();
        rig.wait_running(&guest, &v2);
        rig.ctl(&format!("node recover --node-address {}", guest.address())).fails(1, &["update"]);
        restart("");
        assert_mentions(
            text(&rig.wait_update("vm-1", "fell-back")["reason"]),
            &["lost power in its trial"],
        );
        rig.wait_running(&guest, &v1);

        // Just after the commit's write of the partition table.
        rig.json(&format!("update start v2 {GOOD}"));
        eventually(|| guest.extent(1).0, |now| *now == start);
        restart("");
        rig.wait_running(&guest, &v2);
        rig.wait_update("vm-1", "committed");
    });
}

#[test]
fn three_members_and_a_worker_that_was_off_are_updated_under_writes() {
    with_rig_alone(|rig| {
        rig.dnsmasq("");
        rig.init("--storage encrypted");
        rig.build("--config first.toml --out v1.img");
        let guests = [1, 2, 3, 4].map(|number| rig.guest_with_disk(number, "v1.img", "3G"));
        guests[0].boot();
        rig.json(&format!("takeownership --endpoint {} --timeout 6m", guests[0].address()));
        let join = rig.token_file("--auto-approve");
        for guest in &guests[1..] {
            rig.configure(guest, &join);
            guest.boot();
        }
        rig.json("cluster wait --nodes 4 --timeout 10m");
        rig.json("node role add consensus vm-2 vm-3");
        rig.json("cluster wait --voters 3 --timeout 10m");
        rig.json("node poweroff vm-4 --yes");
        guests[3].wait_off();

        let v2 = rig.push("v2", "--cmdline version=2");
        rig.while_writing(|writer| {
            rig.update("v2", GOOD).succeeds();
            writer.wait_for_more();
        });
        guests[3].boot();
        rig.wait_update("vm-4", "committed");
        guests.iter().for_each(|guest| drop(rig.wait_running(guest, &v2)));
    });
}
