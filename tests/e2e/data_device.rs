//! What `--data-device` refuses. The tests that make a volume need a guest, and are in `tests/vm`.

use crate::harness::*;

#[test]
fn a_device_that_is_not_fit_is_named_and_the_machine_stays_blank() {
    let lab = Lab::new();
    let (host, file, device) = (lab.host(), lab.init("--storage encrypted"), lab.path("device"));
    host.start_with(|run| run.arg("--config").arg(file).arg("--data-device").arg(&device));
    assert_eq!(
        host.wait_reason(&["cannot read the data device", "No such file"])["phase"],
        "locked"
    );
    let mut contents = vec![0; 4 << 20];
    hearth_files::replace(&device, &contents).unwrap();
    host.wait_reason(&["is not a block device"]);
    contents[0x438] = 0x53;
    hearth_files::replace(&device, &contents).unwrap();
    host.wait_reason(&["is never formatted"]);
    assert!(host.fingerprint().is_empty() && std::fs::read(&device).unwrap() == contents);
}

#[test]
fn a_reset_with_the_wrong_device_wipes_nothing() {
    let (lab, first) = Lab::with_cluster("");
    first.kill();
    std::fs::write(lab.path("device"), "photos").unwrap();
    let before = first.fingerprint();
    run(lab.hearthd(&first).args(["reset", "--yes", "--data-device", "device"]))
        .fails(1, &["nothing is wiped"]);
    assert_eq!(first.fingerprint(), before);

    // A node that has enrolled without one is not held up by it, and leaves it alone.
    first.start_with(|run| run.arg("--data-device").arg(lab.path("device")));
    first.wait_phase("running");
    assert_mentions(&first.log(), &["does not use --data-device"]);
    assert_eq!(std::fs::read(lab.path("device")).unwrap(), b"photos");
}
