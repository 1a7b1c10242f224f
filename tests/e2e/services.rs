//! Services: their files, their identity, their bounds and their rollouts.

mod changes;
mod containers;
mod node;
mod offline;
mod releases;
mod running;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::json;

use crate::harness::*;

const PAGE: &str = include_str!("../../docs/services.md");

/// Applies the manual's example, with these keys added. The directory has the copy of nginx that it runs.
fn apply_example(lab: &Lab, keys: &str) -> tempfile::TempDir {
    // The service's user may have no way into this checkout.
    let programs = tempfile::tempdir_in("/tmp").unwrap();
    let nginx = programs.path().join("nginx");
    fs::set_permissions(programs.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let original =
        hearth_files::find_program("nginx").expect("there is no nginx; run `./dev test`");
    // Written from here, a process that another test forks could still hold it open when it is run.
    run(Command::new("install").args([&original, &nginx])).succeeds();
    for (name, file) in ["web.toml", "probe.toml"].into_iter().zip(blocks(PAGE, "toml")) {
        let file = file.replace("/usr/sbin/nginx", nginx.to_str().unwrap());
        fs::write(
            lab.path(name),
            file.replace("\"1h\"", &format!("\"8s\"\nhealthy_after = \"1s\"\n{keys}")),
        )
        .unwrap();
    }
    for line in blocks(PAGE, "sh")[0].lines() {
        lab.ctl(&format!("--timeout 90s {}", line.strip_prefix("ctl ").unwrap())).succeeds();
    }
    programs
}

#[test]
fn nginx_and_curl_take_a_p256_chain_with_no_ed25519_in_it() {
    let (lab, [first, _second]) = Lab::with_members(1, "");
    let _programs = apply_example(&lab, "key_type = 'p256'");
    lab.wait_output(&first, "probe", |output| output.contains(" greets OU=service,CN=probe "));
    lab.apply(
        r#"name = "chain"
        selector = "web"
        key_type = "p256"
        command = ["sh", "-c", """cd "$HEARTH_RUN_DIR"; openssl x509 -in ca.pem -out own
            for file in own cert.pem; do openssl x509 -noout -text -in $file; done
            openssl verify -CAfile own cert.pem; exec sleep 1d"""]"#,
    );
    let chain = lab.wait_output(&first, "chain", |output| output.contains("cert.pem: OK"));
    assert!(
        chain.matches("NIST CURVE: P-256").count() == 2 && !chain.contains("ED25519"),
        "{chain}"
    );
}

#[test]
fn the_example_serves_mutual_tls_across_renewals_a_kill_and_the_loss_of_its_label() {
    let (lab, [first, second]) = Lab::with_members(1, "");
    let _programs = apply_example(&lab, "");

    let greetings = |output: &str| -> BTreeSet<String> {
        output
            .lines()
            .filter(|line| line.contains(" greets OU=service,CN=probe "))
            .map(String::from)
            .collect()
    };
    for host in [&first, &second] {
        // Each has another of the client's certificates. By the fourth, nginx's first has expired.
        let output = lab.wait_output(host, "probe", |output| greetings(output).len() >= 4);
        assert!(
            greetings(&output).iter().all(|line| line.starts_with(text(&lab.node(host)["id"])))
        );
        // A machine that stalls for seconds can be late with a renewal.
        let is_excused = |line: &&str| line.contains("expired") || !line.starts_with("curl: (");
        assert_eq!(output.lines().find(|line| !is_excused(line)), None, "{output}");
        assert_eq!(restarts(&lab, host, "web"), 0);
    }
    // The owner has a certificate of the cluster, and is not the probe.
    let mut curl = Command::new("curl");
    curl.current_dir(lab.context_file("")).args([
        "-qsk",
        "--noproxy",
        "*",
        "--cert",
        "client.pem",
        "--key",
        "client.key",
    ]);
    assert_mentions(
        &run(curl.arg(format!("https://{}:8443/", first.address().ip()))).stdout,
        &["403"],
    );

    let master = fs::read_to_string(second.file("data/services/web/nginx.pid")).unwrap();
    kill_process(Pid::from_raw(master.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    let is_back =
        |node: &serde_json::Value| node["state"] == "running" && !node["last_error"].is_null();
    let service = eventually(|| lab.service("web"), |service| is_back(&service["nodes"][1]));
    assert_mentions(
        text(&service["nodes"][1]["last_error"]),
        &["nginx ended", "killed by signal 9"],
    );
    let before = greetings(&lab.wait_output(&second, "probe", |_| true));
    lab.wait_output(&second, "probe", |output| !greetings(output).is_subset(&before));

    assert!(processes_in(&second.state_dir()).iter().any(|line| line.contains("nginx: worker")));
    lab.json("node label node-2 web-");
    lab.wait_placements("web", &["node-1 running 1"]);
    assert_eq!(processes_in(&second.file("data/services/web")), [""; 0]);
    assert!(second.file("data/services/web/body").is_dir());
}

/// It says what it can see, and leaves behind a process of another session that ignores SIGTERM.
const SPY: &str = r#"
name = "spy"
role = "spy"
reload_signal = "USR1"
healthy_after = "0s"
stop_timeout = "1s"
command = ["sh", "-c", """
trap 'echo "reloaded: $(tr -d " \\n" <"$HEARTH_RUN_DIR/node.json") $(cat "$HEARTH_RUN_DIR/motd")"' USR1
setsid sh -c 'trap "" TERM; exec sleep 1d' &
echo "given: $0 $GREETING $(wc -c <"$HEARTH_RUN_DIR/secrets/password") in $(stat -f -c %T "$HEARTH_RUN_DIR")"
cd "$HEARTH_DATA_DIR/../../.."
echo "state:" $(find . -type f | sort)
echo "through proc:" $(cat /proc/*/root"$PWD"/boot/sealed 2>/dev/null | wc -c)
echo "daemon's variables:" $(env | grep -c -e HEARTH_TPM -e HEARTH_LISTEN)
echo "user: $(id -u)"
echo "huge pages: $(grep THP_enabled /proc/self/status | cut -f 2)"
echo kept >>"$HEARTH_DATA_DIR/data"
echo ready
while :; do sleep 1d & wait $!; done
""", "a $(b) 'c'"]
environment = { GREETING = "from $(HEARTH_NODE_NAME)" }
files = { motd = "$(HEARTH_NODE_LABELS)" }
secrets = { password = "correct-horse-battery" }
"#;

#[test]
fn a_service_gets_its_own_and_nothing_of_the_daemons_and_never_outlives_it() {
    let (lab, first) = Lab::with_cluster("");
    let unprivileged = lab.host();
    let mut command = unprivileged.run();
    command.arg("--config").arg(lab.token_file("--auto-approve"));
    drop(
        unprivileged.spawn(wrapped(&command, &["unshare", "--map-user=1000", "--map-group=1000"])),
    );
    unprivileged.wait_phase("running");
    lab.apply(SPY);
    assert_eq!(lab.ctl("node role add spy node-1 node-2").succeeds().stderr, "");

    let own = fs::read_to_string("/proc/self/status").unwrap();
    let huge_pages =
        own.lines().find(|line| line.starts_with("THP_enabled")).unwrap().split('\t').next_back();
    let huge_pages = &format!("huge pages: {}\n", huge_pages.unwrap());
    let usual = if geteuid().is_root() { 65534 } else { geteuid().as_raw() };
    for (host, user) in [(&first, usual), (&unprivileged, 1000)] {
        let own = ["ca.pem", "cert.pem", "key.pem", "motd", "node.json", "secrets/password"];
        let own = own.map(|file| format!("./run/services/spy/{file}")).join(" ");
        assert_mentions(
            &lab.wait_output(host, "spy", |output| output.contains("ready")),
            &[
                &format!("given: a $(b) 'c' from {} 21 in tmpfs\n", host.name()),
                &format!("state: {own}\n"),
                "through proc: 0\n",
                "daemon's variables: 0\n",
                &format!("user: {user}\n"),
                huge_pages,
            ],
        );
        lab.json(&format!("node label {} zone=b", host.name()));
        lab.wait_output(host, "spy", |output| {
            output.contains(r#""labels":{"zone":"b"}"#) && output.contains("} zone=b\n")
        });
        assert_eq!(restarts(&lab, host, "spy"), 0);
    }
    let shown = ["service list -o json", "audit", "node logs node-1"]
        .map(|words| lab.ctl(words).succeeds().stdout);
    assert!(!shown.concat().contains("correct-horse") && !shown[0].contains("GREETING\":"));
    for file in files_under(&lab.path("")).iter().filter(|file| !file.ends_with("service.toml")) {
        let contents = fs::read(file).unwrap_or_default();
        assert!(memchr::memmem::find(&contents, b"correct-horse").is_none(), "{}", file.display());
    }

    lab.json("node role remove spy node-2");
    lab.wait_placements("spy", &["node-1 running 1"]);
    assert_eq!(processes_in(&unprivileged.file("data/services")), [""; 0]);
    // This waits until nothing is left in the state directory.
    first.kill();
    first.start();
    eventually(
        || fs::read_to_string(first.file("data/services/spy/data")).unwrap(),
        |data| data == "kept\nkept\n",
    );
    lab.json("service delete spy --yes");
    eventually(|| processes_in(&first.file("data/services")), Vec::is_empty);
    assert!(first.file("data/services/spy/data").exists());
    lab.ctl("service delete spy --yes").fails(1, &["no service spy"]);
}

#[test]
fn a_change_halts_at_the_first_failure_and_services_outlast_the_curators() {
    let (lab, hosts) = Lab::with_members::<3>(1, "");
    let file = |script: &str, wait: &str| {
        format!(
            "name = 'app'\nselector = ''\nhealthy_after = '{wait}'\ncommand = ['sh', '-c', '{script}']"
        )
    };
    let good = file("echo $$ >>starts; exec sleep 1d", "0s");
    let starts = |host: &Host| -> Vec<i32> {
        let starts = fs::read_to_string(host.file("data/services/app/starts")).unwrap_or_default();
        starts.lines().map(|pid| pid.parse().unwrap()).collect()
    };
    let counts = || hosts.each_ref().map(|host| starts(host).len());
    assert_eq!(
        lab.apply(&good),
        json!({"changed": true, "name": "app", "revision": 1, "nodes": 3})
    );
    lab.wait_rollout("app", "complete");
    eventually(counts, |counts| *counts == [1; 3]);
    assert_eq!(lab.apply(&good)["changed"], false);

    fs::write(lab.path("bad.toml"), file("echo out of cheese >&2; exit 3", "1h")).unwrap();
    lab.ctl("service apply bad.toml --wait --timeout 90s")
        .fails(1, &["halted", "exit status: 3", "out of cheese"]);
    let halted = placements(&lab.wait_rollout("app", "halted"));
    let victim = halted.iter().position(|line| line.ends_with("failing 2")).unwrap();
    assert_eq!(halted.iter().filter(|line| line.ends_with("running 1")).count(), 2);
    lab.wait_audited("service.halt", "failed", "out of cheese");
    assert_mentions(&lab.ctl("doctor").succeeds().stdout, &["The rollout of app has halted"]);
    assert!(hosts[victim].status()["reason"].is_null());

    // Going back restarts only the node that had moved.
    lab.apply(&good);
    lab.wait_rollout("app", "complete");
    lab.wait_placements("app", &["node-1 running 3", "node-2 running 3", "node-3 running 3"]);
    eventually(counts, |counts| *counts == [0, 1, 2].map(|index| 1 + usize::from(index == victim)));

    let [curator, killed, left] = &hosts;
    let (before, untouched) = (starts(killed), starts(left));
    curator.kill();
    killed.wait_reason(&["curator"]);
    kill_process(Pid::from_raw(*before.last().unwrap()).unwrap(), Signal::KILL).unwrap();
    eventually(|| starts(killed).len(), |count| *count == before.len() + 1);
    curator.start();
    lab.wait_placements("app", &["node-1 running 3", "node-2 running 3", "node-3 running 3"]);
    assert_eq!(starts(left), untouched);
}

#[test]
fn a_node_says_why_it_cannot_run_a_service_and_gets_none_by_its_own_label() {
    let (lab, _first) = Lab::with_cluster("");
    let (host, file) = (lab.host(), lab.token_file("--auto-approve --label given=yes"));
    host.start_with(|run| {
        run.arg("--config").arg(file).args(["--label=db=yes", "--root-services=false"])
    });
    host.wait_phase("running");
    assert_eq!(lab.apply("name = 'db'\nselector = 'db'\ncommand = ['true']")["nodes"], 0);

    let no_root = if geteuid().is_root() { "runs no service as root" } else { "only its user" };
    for (name, keys, cause) in [
        ("absent", "command = ['no-such-program']", "cannot start no-such-program"),
        ("stranger", "command = ['true']\nuser = 'no-such-user'", "no user no-such-user"),
        ("mighty", "command = ['true']\nuser = 'root'", no_root),
    ] {
        lab.apply(&format!("name = '{name}'\nselector = 'given'\nhealthy_after = '0s'\n{keys}"));
        assert_mentions(
            text(&lab.wait_rollout(name, "halted")["nodes"][0]["last_error"]),
            &[cause],
        );
    }
    assert!(!host.file("data/services/db").exists());
}

#[test]
fn a_new_user_takes_over_the_data_and_root_leaves_no_mount() {
    let (lab, host) = Lab::with_cluster("");
    for (revision, user) in (1..).zip(["4242:4243", "root"]) {
        let script =
            "mkdir -p a; echo >>a/b; echo is $(id -u):$(id -g) of $(stat -c %u a/b); exec sleep 1d";
        lab.apply(&format!("name = 'app'\nselector = ''\nuser = '{user}'\nhealthy_after = '0s'\ncommand = ['sh', '-c', '{script}']"));
        let expected = match revision {
            _ if !geteuid().is_root() => "a service can have only its user",
            1 => "is 4242:4243 of 4242",
            _ => "is 0:0 of 0",
        };
        lab.wait_output(&host, "app", |output| output.contains(expected));
    }
    host.kill();
    eventually(|| files_under(&host.file("run/services/app")), Vec::is_empty);
}

#[test]
fn neither_a_slow_stop_nor_a_mended_wait_nor_an_early_reload_holds_a_service_back() {
    let (lab, host) = Lab::with_cluster("");
    let file = |name: &str, keys: &str, script: &str| {
        format!(
            "name = '{name}'\n{keys}\ncommand = ['sh', '-c', '{script}; while :; do sleep 1d & wait; done']"
        )
    };
    lab.apply(&file("deaf", "selector = ''\nstop_timeout = '1h'", r#"trap "" TERM; echo deaf"#));
    lab.wait_output(&host, "deaf", |output| output.contains("\ndeaf"));
    lab.json("service delete deaf --yes");

    // It sets its handler only once its files have changed.
    let slow = r#"echo up; until grep -q early "$HEARTH_RUN_DIR/node.json"; do sleep 0.1; done; trap "echo reloaded" HUP"#;
    let keys = "selector = ''\nreload_signal = 'HUP'\nhealthy_after = '0s'";
    lab.apply(&file("slow", keys, slow));
    lab.wait_output(&host, "slow", |output| output.contains("\nup"));
    lab.json("node label node-1 early=yes");
    let output = lab.wait_output(&host, "slow", |output| {
        output.contains("reloaded") || output.contains("killed")
    });
    assert_eq!(output, "starting sh\nup\nreloaded\n");

    lab.apply(&file("patient", "selector = ''\nhealthy_after = '1h'", "echo up"));
    lab.wait_output(&host, "patient", |output| output.contains("\nup"));
    lab.apply(&file("patient", "selector = ''\nhealthy_after = '0s'", "echo up"));
    lab.wait_placements("patient", &["node-1 running 2"]);
    assert_eq!(lab.wait_output(&host, "patient", |_| true), "starting sh\nup\n");

    fs::write(lab.path("slip.toml"), file("patient", "role = 'concensus'", "echo up")).unwrap();
    lab.ctl("service apply slip.toml").fails(2, &["would stop everywhere", "--yes"]);
}

fn restarts(lab: &Lab, host: &Host, service: &str) -> u64 {
    let tree = lab.json(&format!("node tree {}", host.name()));
    let path = format!("root.roles.services.{service}");
    tree.as_array().unwrap().iter().find(|one| one["path"] == path).unwrap()["restarts"]
        .as_u64()
        .unwrap()
}
