//! A lab whose machines can run a kubelet, and the owner's kubectl.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use hearth_launcher::{Machine, Sandbox};
use serde_json::{Value, json};

use crate::harness::*;

pub const WORKER: &str = "--role kubernetes-worker";

pub struct Node {
    machine: Machine,
    sandbox: Sandbox,
}

/// Whatever the test starts ends with its namespaces.
pub fn with_lab(test: impl FnOnce(&Lab)) {
    in_own_namespaces(|| test(&Lab::new()));
}

impl Lab {
    /// The cluster's member, `node-2`, with a bundle pushed as `k8s`.
    pub fn first_node(&self, bundle: &str, flags: &str) -> Node {
        let first = self.node_from(2, &self.init(flags));
        self.json(&format!("takeownership --endpoint {}", first.ip()));
        self.push("k8s", bundle);
        first
    }

    pub fn push(&self, name: &str, bundle: &str) {
        run(self.ctl_command(&format!("artifact push {name}")).arg(variable(bundle))).succeeds();
    }

    /// `node-NUMBER`, at 10.9.0.NUMBER. `flags` are those of its token.
    pub fn add_node(&self, number: u8, flags: &str) -> Node {
        self.node_from(number, &self.token_file(&format!("--auto-approve {flags}")))
    }

    fn node_from(&self, number: u8, file: &Path) -> Node {
        let machine = Machine::new(&self.path(""), Ipv4Addr::LOCALHOST, number);
        machine.give_node_file(&std::fs::read(file).unwrap()).unwrap();
        let node =
            Node { sandbox: Sandbox::new(machine.dir(), [10, 9, 0, number].into()), machine };
        node.switch_on();
        node
    }

    /// Waits for this many workers and for all other nodes, and writes the owner's kubeconfig.
    #[track_caller]
    pub fn wait_ready(&self, workers: usize) -> Value {
        self.json(&format!("kubernetes wait --nodes {workers}"));
        let status = self.json("kubernetes wait");
        self.json("kubernetes kubeconfig --out kubeconfig --force");
        status
    }

    /// Imports BusyBox as the image `box:1`.
    pub fn import_box(&self) {
        self.sh(r#"umoci init --layout images; umoci new --image images:box; umoci unpack --image images:box root
            mkdir root/rootfs/bin; cp /bin/busybox root/rootfs/bin
            for name in $(/bin/busybox --list); do [ "$name" = busybox ] || ln root/rootfs/bin/busybox "root/rootfs/bin/$name"; done
            umoci repack --image images:box root; umoci config --image images:box --config.entrypoint sh --config.entrypoint -c --config.cmd false"#);
        self.json("artifact push box:1 images");
        self.json("kubernetes import-image box:1");
    }

    pub fn kubectl_command(&self, words: &str) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .current_dir(self.path(""));
        kubectl
            .env("HOME", self.path(""))
            .env("KUBECONFIG", self.path("kubeconfig"))
            .args(words.split_whitespace());
        kubectl
    }

    pub fn kubectl(&self, words: &str) -> Ran {
        run(&mut self.kubectl_command(words))
    }

    /// Repeats a command until it succeeds, and returns its output.
    #[track_caller]
    pub fn until(&self, words: &str) -> String {
        eventually(|| self.kubectl(words), |ran| ran.code == Some(0)).stdout
    }

    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.until(&format!("get {what} -o json --request-timeout 10s")))
            .unwrap()
    }

    #[track_caller]
    pub fn create(&self, objects: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        std::fs::write(self.path("objects.json"), list.to_string()).unwrap();
        self.until("apply -f objects.json");
    }

    /// A Deployment `web` whose pods are on different nodes if they can be. Each serves its node's name on port 80.
    pub fn deploy_web(&self, replicas: u32) {
        let labels = json!({"app": "web"});
        let container = json!({
            "name": "web",
            "image": "box:1",
            "args": ["echo $NODE >/index.html; echo serving; exec httpd -f -h /"],
            "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 10},
            "volumeMounts": [{"name": "secret", "mountPath": "/secret"}, {"name": "settings", "mountPath": "/settings"}],
        });
        let pod = json!({
            "terminationGracePeriodSeconds": 1,
            "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": labels}}],
            "containers": [container],
            "volumes": [{"name": "secret", "secret": {"secretName": "web"}}, {"name": "settings", "configMap": {"name": "web"}}],
        });
        let metadata = json!({"name": "web"});
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        self.create(&[
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"pin": "the-pin-is-8271"}}),
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"colour": "the-colour-is-teal"}}),
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"type": "NodePort", "selector": labels, "ports": [{"port": 80, "nodePort": 30080}]}}),
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}}),
        ]);
    }

    /// Waits until the ready pods of `web` are on exactly these nodes, and returns them in that order.
    #[track_caller]
    pub fn wait_web(&self, nodes: &[&Node]) -> Vec<Value> {
        let look = || {
            let mut pods = self.get("pods -l app=web")["items"].as_array().unwrap().clone();
            pods.retain(|pod| {
                pod["metadata"]["deletionTimestamp"].is_null()
                    && pod["status"]["containerStatuses"][0]["ready"] == true
            });
            pods.sort_by_key(|pod| pod["spec"]["nodeName"].to_string());
            Pods(pods)
        };
        eventually(look, |pods| {
            pods.0
                .iter()
                .map(|pod| text(&pod["spec"]["nodeName"]))
                .eq(nodes.iter().map(|node| node.name()))
        })
        .0
    }

    /// Repeats a shell command in a pod until it succeeds, and returns its output.
    #[track_caller]
    pub fn exec(&self, pod: &Value, script: &str) -> String {
        let exec = || {
            run(self
                .kubectl_command(&format!(
                    "exec {} -- timeout 10 sh -ec",
                    text(&pod["metadata"]["name"])
                ))
                .arg(script))
        };
        eventually(exec, |ran| ran.code == Some(0)).stdout.trim().into()
    }

    /// A node's entry in `ctl kubernetes status`.
    pub fn status_of(&self, node: &Node) -> Value {
        let status = self.json("kubernetes status");
        status["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|one| one["name"] == node.name())
            .cloned()
            .unwrap_or_default()
    }
}

struct Pods(Vec<Value>);

impl std::fmt::Debug for Pods {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.0.iter().map(|pod| text(&pod["spec"]["nodeName"]))).finish()
    }
}

impl Node {
    pub fn name(&self) -> &str {
        self.machine.name()
    }

    pub fn ip(&self) -> Ipv4Addr {
        self.sandbox.ip()
    }

    pub fn file(&self, path: &str) -> PathBuf {
        self.machine.state_dir().join(path)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.sandbox.service().log_file()).unwrap_or_default()
    }

    /// A command that has not started.
    pub fn hearthd(&self, words: &str) -> Command {
        let mut command = self.machine.command(&program("hearthd"));
        command.args(words.split_whitespace());
        command
    }

    pub fn switch_on(&self) {
        self.sandbox
            .start(&self.hearthd(&format!("run --tpm none --name {}", self.name())))
            .unwrap();
    }

    pub fn cut_power(&self) {
        assert!(self.sandbox.cut_power().unwrap());
    }

    /// A shell command on the machine, as root.
    pub fn sh(&self, script: &str) -> Ran {
        run(&mut self.sandbox.shell(script).unwrap())
    }

    /// Waits until the machine has no process, mount, rule, route, interface or file of Kubernetes'.
    #[track_caller]
    pub fn wait_clean(&self) {
        let script = "ps -eo comm | grep -E 'kube|containerd|httpd|coredns|wireguard|^sleep' || :
            grep -E 'kubelet|containerd|/var/log/' /proc/mounts || :
            nft list tables; ip -brief route show root 10.244.0.0/16; ip -brief link | grep -Ev '^(lo|eth0)' || :
            ls -d /run/hearth-kubernetes /sys/fs/cgroup/kubepods /sys/fs/cgroup/*/kubepods /sys/fs/cgroup/*/hearth-shims 2>/dev/null || :";
        eventually(|| self.sh(script).succeeds().stdout, String::is_empty);
        eventually(|| self.file("data/kubernetes").exists(), |is_there| !is_there);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.name(),
                lines[lines.len().saturating_sub(20)..].join("\n")
            );
        }
        self.sandbox.cut_power().unwrap();
    }
}
