//! What a command has just made can be used by the next, with no wait between.

use rustix::process::Signal;

use crate::harness::*;

#[test]
fn a_node_can_be_used_as_soon_as_it_is_owned_approved_or_resumed() {
    let lab = Lab::new();
    let (first, worker) = (lab.host(), lab.host());
    first.start_from(&lab.init(""));
    lab.take_ownership(&first);
    assert_eq!(lab.node(&first)["attested"], true);
    lab.json("node tree node-1");
    lab.json("attestation policy add known --from-node node-1");
    lab.json("cluster configure --set attestation=enforce");

    // The worker is held back for as long as a slower command takes, so that these come before it.
    worker.start_from(&lab.token_file(""));
    worker.wait_phase("awaiting-approval");
    worker.signal(Signal::STOP);
    lab.json("node approve node-2");
    std::thread::scope(|scope| {
        let lab = &lab;
        let commands = ["node tree node-2", "node logs node-2", "node reseal node-2 --next-boot"]
            .map(|words| scope.spawn(move || lab.ctl(words)));
        lab.json("doctor");
        worker.signal(Signal::CONT);
        for command in commands {
            command.join().unwrap().succeeds();
        }
    });

    lab.json("node suspend node-2");
    worker.wait_reason(&["suspended"]);
    lab.json("node resume node-2");
    lab.json("node tree node-2");

    lab.apply("name = 'idle'\nselector = ''\nbatch = 2\ncommand = ['sleep', '1000']\n");
    lab.ctl("node logs node-2 --path root.roles.services.idle").succeeds();

    // A node that is off is not waited for, whatever is changed in its record.
    worker.kill();
    lab.wait_health(&worker, "unreachable");
    lab.json("node label node-2 edited=yes");
    lab.ctl("node tree node-2 --timeout 14s").fails(1, &["not connected"]);
}
