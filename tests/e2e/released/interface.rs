//! No JSON field and no path in the supervision tree has gone, whichever `ctl` calls whichever nodes.

use super::commands::commands;
use super::shapes::Shapes;
use super::tour::Tour;
use crate::demo::Demo;
use crate::harness::Version::{Current, Released};
use crate::harness::*;

/// The commands that the tour leaves out.
const NOT_TOURED: [&str; 9] = [
    // These print no JSON.
    "hearthd run",
    "hearthd machine",
    "hearthd manual",
    "ctl manual",
    // This one has a test of its own below.
    "ctl enroll",
    // These need an image.
    "ctl image build",
    "ctl image configure",
    "ctl node reboot",
    "ctl node poweroff",
];

#[test]
fn every_command_prints_what_it_did_with_old_and_new_nodes() {
    let old = shapes(Released, Released);
    for (command, help) in commands(Released) {
        let is_covered = old.has_command(&command) || NOT_TOURED.contains(&command.as_str());
        assert!(is_covered || !help.subcommands.is_empty(), "the tour lacks {command}");
    }
    for (ctl, hearthd) in [(Current, Current), (Released, Current), (Current, Released)] {
        assert_eq!(old.breaks(&shapes(ctl, hearthd)), [""; 0], "{ctl:?} ctl, {hearthd:?} hearthd");
    }
}

#[test]
fn enroll_prints_what_it_did() {
    in_own_namespaces(|| {
        let [old, new] = [(Released, 2), (Current, 3)].map(|(version, number)| {
            let (lab, mut shapes) = (Lab::new(), Shapes::default());
            lab.use_ctl(version);
            let server = lab.server(number, "first");
            for flag in ["--build-host", "--bootstrap"] {
                let mut enroll = lab.enroll(&format!("-o json root@{} {flag}", server.address));
                shapes.record(&format!("ctl enroll {flag}"), &run(&mut enroll).succeeds().json());
            }
            shapes
        });
        assert_eq!(old.breaks(&new), [""; 0]);
    });
}

/// The tour, and then the commands that would leave no cluster to upgrade.
fn shapes(ctl: Version, hearthd: Version) -> Shapes {
    let Demo(lab) = &Demo(Lab::new());
    lab.use_ctl(ctl);
    lab.use_hearthd(hearthd);
    let mut tour = Tour::take(lab);
    [&tour.first, &tour.worker].into_iter().for_each(Host::kill);
    let blank = lab.host();
    tour.hearthd(&blank, "recover", "--from tour.age --recovery-key contexts/default/recovery.key");
    tour.hearthd(&blank, "completion", "bash");
    tour.ctl("completion", "bash");
    tour.ctl("dev up", "--nodes 1 --dir demo");
    tour.ctl("dev status", "");
    tour.ctl("dev down", "");
    tour.shapes
}
