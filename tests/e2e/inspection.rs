//! `ctl node logs` and `ctl node tree`.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::harness::*;

#[test]
fn every_curator_shows_every_nodes_log_and_tree() {
    let (lab, [first, second, worker]) = Lab::with_members(2, "");
    let lines = |words: &str| -> Vec<Value> {
        let ran = lab.ctl(&format!("node logs -o json {words}")).succeeds();
        ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    // The worker is connected to one of them, so the other must relay.
    for curator in [&first, &second] {
        let through = format!("--endpoint {}", curator.address());
        let all = lines(&format!("node-3 {through}"));
        assert!(
            all.iter().any(|line| line["message"] == format!("listening on {}", worker.address()))
        );
        let tree = lab.ctl(&format!("node tree node-3 {through}")).succeeds().stdout;
        assert_mentions(&tree, &["\nroot ", "\n├─listener ", "\n│ ├─presence ", "\n└─update "]);
    }
    let etcd = "root.roles.consensus.etcd";
    let (all, grave) = (lines(&format!("node-1 --path {etcd}")), lines("node-1 --level WARN"));
    assert!(
        all.iter().all(|line| line["path"] == etcd)
            && all.iter().any(|line| line["level"] == "info")
    );
    assert!(
        grave.iter().all(|line| line["level"] != "info")
            && grave.iter().any(|line| line["path"] == etcd)
    );
    assert!(!all.iter().any(|line| text(&line["message"]).contains("\"level\"")));
    assert_eq!(lines("node-1 --tail 2").len(), 2);
    lab.ctl("node logs node-1 --path root.role").fails(1, &["node-1 has no runnable root.role"]);
    lab.ctl("node logs node-1 --level loud").fails(2, &["warn"]);

    let follower =
        Stream::start(lab.ctl_command("node logs node-3 --follow --path root.listener -o json"));
    let listens = |line: &Value| text(&line["message"]).starts_with("listening on");
    let before = follower.until(listens);
    worker.kill();
    lab.wait_health(&worker, "unreachable");
    lab.ctl("node tree node-3").fails(1, &["node-3 is not connected"]);
    worker.start();
    assert_ne!(follower.until(listens).last(), before.last());
}

#[test]
fn a_reader_that_stalls_holds_nothing_up_and_one_that_leaves_ends_quietly() {
    let (lab, [_first, worker]) = Lab::with_members(1, "");
    // It writes when it is told to: far more each time than any buffer on the way holds.
    let flood = r#"seq -f "%04000.0f" 250; echo "burst $((n += 1)) \033[2J""#;
    lab.apply(&format!(
        "name = 'noisy'\nselector = '!quiet,noisy'\nreload_signal = 'HUP'\nhealthy_after = '0s'\n\
         command = ['sh', '-c', '''trap '{flood}' HUP; echo ready; while :; do sleep 1d & wait; done''']"
    ));
    lab.json("node label node-2 noisy=0");
    lab.wait_output(&worker, "noisy", |output| output.contains("ready"));
    let mut command = lab.ctl_command("node logs node-2 --follow --path root.roles.services");
    let mut stalled = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(stalled.stdout.take().unwrap());
    output.read_line(&mut String::new()).unwrap();
    for burst in 1..=12 {
        lab.json(&format!("node label node-2 noisy={burst}"));
        let last = || {
            lab.ctl("node logs node-2 --tail 1 --path root.roles.services.noisy").succeeds().stdout
        };
        eventually(last, |line| line.contains(&format!(r"burst {burst} \u{{1b}}[2J")));
    }
    assert!(output.lines().any(|line| line.unwrap().contains("burst 12")));
    stalled.kill().unwrap();
    let mut notes = String::new();
    stalled.stderr.take().unwrap().read_to_string(&mut notes).unwrap();
    stalled.wait().unwrap();
    assert_mentions(&notes, &["lines are missing"]);

    for words in ["node logs node-2", "node logs node-2 --follow --path root.listener"] {
        let pipeline = ["bash", "-o", "pipefail", "-c", r#""$@" | head -n 1"#, "-"];
        let mut command: Command = wrapped(&lab.ctl_command(words), &pipeline);
        let ran = run(&mut command).succeeds();
        assert_eq!(
            (ran.stdout.lines().count(), ran.stderr.contains("error")),
            (1, false),
            "{ran:?}"
        );
    }
}

#[test]
fn a_node_goes_on_while_no_one_reads_its_standard_error() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, fifo) = (lab.host(), lab.path("unread"));
    run(Command::new("mkfifo").arg(&fifo)).succeeds();
    let mut command = host.run();
    command.arg("--config").arg(lab.token_file("--auto-approve --label noisy=")).env("FIFO", &fifo);
    drop(host.spawn(wrapped(&command, &["sh", "-c", r#"exec "$@" 2<>"$FIFO""#, "-"])));
    host.wait_phase("running");
    lab.apply("name = 'noisy'\nselector = 'noisy'\ncommand = ['sh', '-c', 'seq -f %0999.0f 3000; echo over; exec sleep 1d']");
    lab.wait_output(&host, "noisy", |output| output.ends_with("over\n"));
    // The node says that it stops, on the same pipe.
    host.signal(rustix::process::Signal::TERM);
    eventually(|| host.daemon().is_running(), |is_running| !is_running);
}
