//! One run of each released command, with whichever programs the lab uses. The tour notes the shape of
//! what each prints, and leaves a cluster with most kinds of record.

use std::fs;

use hearth_pki::PrivateKey;
use serde_json::Value;

use super::shapes::Shapes;
use crate::harness::*;

const SERVICE: &str = r#"
name = "echo"
selector = "zone=a"
command = ["sh", "-c", 'cd "$HEARTH_RUN_DIR"; cat greeting secrets/word; exec sleep 100000']
healthy_after = "1s"
files.greeting = "hello "
secrets.word = "world\n"
"#;

pub struct Tour<'a> {
    lab: &'a Lab,
    pub shapes: Shapes,
    /// The sole member.
    pub first: Host,
    /// It runs the service `echo`, and has a permit to reseal.
    pub worker: Host,
}

impl<'a> Tour<'a> {
    /// Also leaves the context `alice`, the invitation `bob.toml`, and the node files `token.toml` and
    /// `edge.toml`.
    pub fn take(lab: &'a Lab) -> Self {
        let mut tour =
            Self { lab, shapes: Shapes::default(), first: lab.host(), worker: lab.host() };
        tour.first_node();
        tour.tokens();
        tour.registrations();
        tour.life_of_a_node();
        tour.attestation();
        tour.users();
        tour.services();
        tour.views();
        tour
    }

    #[track_caller]
    pub fn ctl(&mut self, command: &str, arguments: &str) -> Value {
        let output = self.lab.json(&format!("--yes {command} {arguments}"));
        self.shapes.record(&format!("ctl {command}"), &output);
        output
    }

    #[track_caller]
    pub fn hearthd(&mut self, host: &Host, command: &str, arguments: &str) -> Value {
        let mut hearthd = self.lab.hearthd(host);
        hearthd.args(["-o", "json", command]).args(arguments.split_whitespace());
        let output = run(&mut hearthd).succeeds().json();
        self.shapes.record(&format!("hearthd {command}"), &output);
        output
    }

    fn first_node(&mut self) {
        self.ctl("init", "--out first.toml --label zone=first");
        self.first.start_from(&self.lab.path("first.toml"));
        self.ctl("takeownership", &format!("--endpoint {}", self.first.address()));
        self.shapes.record("hearthd status", &self.first.wait_phase("running"));
        self.ctl("cluster configure", "--set backup_count=3");
        self.ctl("owner rotate", "");
        fs::copy(self.lab.context_file("recovery.key"), self.lab.path("old.key")).unwrap();
        self.ctl("recovery rotate", "--recovery-key old.key");
    }

    fn tokens(&mut self) {
        self.ctl(
            "token create",
            "--out pending.toml --uses 2 --label zone=a --description workers",
        );
        self.worker.start_from(&self.lab.path("pending.toml"));
        self.worker.wait_phase("awaiting-approval");
        self.ctl("node approve", "node-2");
        self.worker.wait_phase("running");
        self.ctl("token create", "--out token.toml --auto-approve --role db --label via=token");
        self.ctl("token refresh", "token.toml");
        let token = self.ctl("token create", "");
        self.ctl("token revoke", text(&token["id"]));
    }

    fn registrations(&mut self) {
        self.ctl("registration create", "edge --auto-approve --duration 24h --label via=edge");
        self.ctl("registration rotate", "edge");
        self.ctl("registration renew", "edge");
        self.ctl("registration show", "edge --out edge.toml");
        self.ctl("registration create", "gone");
        self.ctl("registration delete", "gone");
    }

    fn life_of_a_node(&mut self) {
        let (lab, host) = (self.lab, self.lab.host());
        let key = self.hearthd(&host, "join-key", "")["join_key"].clone();
        let other = || PrivateKey::generate().public().to_string();
        let hosts = [("brief", text(&key).into(), 1), ("kept", other(), 2), ("gone", other(), 3)];
        let record = |(name, key, range): (&str, String, u8)| {
            format!(
                "[[host]]\nname = '{name}'\npublic_key = '{key}'\nroles = ['db']\n\
                 labels.via = 'host'\npod_cidrs = ['10.{range}.0.0/24']\n"
            )
        };
        fs::write(lab.path("hosts.toml"), hosts.map(record).concat()).unwrap();
        self.ctl("host apply", "hosts.toml --out host.toml");
        self.ctl("host delete", "gone");
        for file in ["first.toml", "token.toml", "edge.toml", "host.toml"] {
            self.hearthd(&host, "check", file);
        }
        host.start_from(&lab.path("host.toml"));
        let id = host.wait_phase("running")["node_id"].clone();
        let id = text(&id);
        self.ctl("node label", &format!("{id} rack=1"));
        self.ctl("node role add", &format!("web {id}"));
        self.ctl("node role remove", &format!("web {id}"));
        self.ctl("node describe", id);

        host.update_firmware(7);
        host.start();
        let describe = || lab.json(&format!("node describe {id}"));
        self.shapes
            .record("ctl node describe", &eventually(describe, |node| node["health"] == "locked"));
        self.ctl("node unlock", id);
        // A locked node cannot be asked for its tree.
        assert_mentions(&host.log(), &[" root.rescue: "]);
        host.kill();
        for command in ["suspend", "resume", "forget-tpm", "decommission", "delete"] {
            self.ctl(&format!("node {command}"), id);
        }
        self.hearthd(&host, "reset", "--yes");
    }

    fn attestation(&mut self) {
        let entry = self.ctl("attestation trust add", &trusted_tpm());
        self.ctl("attestation trust list", "");
        self.ctl("attestation trust remove", text(&entry["id"]));
        for name in ["kept", "gone"] {
            self.ctl("attestation policy add", &format!("{name} --from-node node-2 -l zone=first"));
        }
        self.ctl("attestation policy remove", "gone");
        self.ctl("node reseal", "node-2 --next-boot");
    }

    fn users(&mut self) {
        for (name, role) in [("alice", "viewer"), ("bob", "operator"), ("carol", "admin")] {
            let flags = format!("--role {role} --out {name}.toml --certificate-lifetime 12h");
            self.ctl("user invite", &format!("{name} {flags}"));
        }
        self.ctl("login", "alice.toml --context alice");
        self.ctl("login", "carol.toml --context carol");
        self.ctl("context use", "default");
        self.ctl("user revoke", "carol");
        let refused = self.lab.ctl_as("alice", "-o json token create").fails(1, &[]);
        self.shapes.record("an error", &refused.json());
    }

    fn services(&mut self) {
        fs::write(self.lab.path("gone.toml"), SERVICE.replace("echo", "gone")).unwrap();
        self.ctl("service apply", "gone.toml");
        self.ctl("service delete", "gone");
        fs::write(self.lab.path("echo.toml"), SERVICE).unwrap();
        self.ctl("service apply", "echo.toml --wait");
        wait_for_service(self.lab, &self.worker);
    }

    fn views(&mut self) {
        self.ctl("cluster wait", "--nodes 2 --voters 1");
        self.ctl("backup create", "--out tour.age");
        self.ctl("backup verify", "tour.age");
        self.ctl("node describe", "node-2");
        for command in
            ["cluster status", "node list", "context list", "service list", "doctor", "top"]
        {
            self.ctl(command, "");
        }
        for command in DECLARED {
            self.ctl(command, "");
        }
        for node in ["node-1", "node-2"] {
            let tree = self.ctl("node tree", node);
            // A service that was deleted may not have stopped yet.
            let paths = tree.as_array().unwrap().iter().map(|runnable| text(&runnable["path"]));
            for path in paths.filter(|path| !path.contains(".gone")) {
                self.shapes.record_name(format!("the tree of {node}: {path}"));
            }
        }
        for (command, arguments) in
            [("node logs", "node-2 --follow"), ("node list", "--watch"), ("audit", "--follow")]
        {
            let stream =
                Stream::start(self.lab.ctl_command(&format!("-o json {command} {arguments}")));
            self.shapes.record(&format!("ctl {command}"), &stream.until(|_| true)[0]);
        }
    }
}

/// The commands that show what people have declared and done, whatever the nodes are doing.
pub const DECLARED: [&str; 8] = [
    "cluster config",
    "token list",
    "registration list",
    "host list",
    "user list",
    "attestation trust list",
    "attestation policy list",
    "audit",
];

/// Flags that trust one TPM, which is in no machine.
pub fn trusted_tpm() -> String {
    format!("--ek sha256:{} --label via=ek --role db", "ab".repeat(32))
}

/// Waits until the service `echo` has printed its file and its secret, in this run of the daemon.
#[track_caller]
pub fn wait_for_service(lab: &Lab, host: &Host) {
    lab.wait_output(host, "echo", |output| output.contains("hello world"));
}
