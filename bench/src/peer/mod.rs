//! The peer: kubeadm's certificates, etcd, kube-apiserver and kube-controller-manager.

mod https;
mod joining;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use hearth_launcher::{Service, Stop, shell};
use tempfile::TempDir;

use self::https::Https;
use crate::report::Report;
use crate::usage::Process;
use crate::{Bench, floors, millis, until};

/// kubeadm refuses to advertise a loopback address, so the benchmark's own `lo` gets this one too.
const ADDRESS: &str = "10.9.0.1";
const PARTS: [&str; 3] = ["etcd", "kube-apiserver", "kube-controller-manager"];

const ETCD: &str = "--data-dir=etcd --name=peer --logger=zap --snapshot-count=10000
    --listen-client-urls=https://127.0.0.1:2379 --advertise-client-urls=https://127.0.0.1:2379
    --listen-peer-urls=https://127.0.0.1:2380 --initial-advertise-peer-urls=https://127.0.0.1:2380
    --initial-cluster=peer=https://127.0.0.1:2380
    --cert-file=pki/etcd/server.crt --key-file=pki/etcd/server.key
    --client-cert-auth --trusted-ca-file=pki/etcd/ca.crt
    --peer-cert-file=pki/etcd/peer.crt --peer-key-file=pki/etcd/peer.key
    --peer-client-cert-auth --peer-trusted-ca-file=pki/etcd/ca.crt";
/// Its limits on requests in flight are lifted, or it would tell most of the clients to wait a second.
const API_SERVER: &str = "--advertise-address=10.9.0.1 --authorization-mode=Node,RBAC
    --enable-admission-plugins=NodeRestriction --enable-bootstrap-token-auth --client-ca-file=pki/ca.crt
    --etcd-servers=https://127.0.0.1:2379 --etcd-cafile=pki/etcd/ca.crt
    --etcd-certfile=pki/apiserver-etcd-client.crt --etcd-keyfile=pki/apiserver-etcd-client.key
    --requestheader-client-ca-file=pki/front-proxy-ca.crt --requestheader-allowed-names=front-proxy-client
    --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group
    --service-account-issuer=https://kubernetes.default.svc.cluster.local
    --service-account-key-file=pki/sa.pub --service-account-signing-key-file=pki/sa.key
    --service-cluster-ip-range=10.96.0.0/12 --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key
    --enable-priority-and-fairness=false --max-requests-inflight=0 --max-mutating-requests-inflight=0";
/// It serves with the API server's certificate, or it would first make itself an RSA key.
const CONTROLLER_MANAGER: &str = "--kubeconfig=controller-manager.conf
    --authentication-kubeconfig=controller-manager.conf --authorization-kubeconfig=controller-manager.conf
    --client-ca-file=pki/ca.crt --root-ca-file=pki/ca.crt --requestheader-client-ca-file=pki/front-proxy-ca.crt
    --cluster-signing-cert-file=pki/ca.crt --cluster-signing-key-file=pki/ca.key
    --controllers=*,bootstrapsigner,tokencleaner --use-service-account-credentials
    --service-account-private-key-file=pki/sa.key --flex-volume-plugin-dir=volume-plugins
    --tls-cert-file=pki/apiserver.crt --tls-private-key-file=pki/apiserver.key
    --kube-api-qps=100000 --kube-api-burst=100000";

pub struct Programs {
    dir: PathBuf,
    version: String,
}

impl Programs {
    pub fn find(dir: Option<&Path>) -> anyhow::Result<Self> {
        let dir = dir.context(
            "name Kubernetes' programs with --kubernetes DIR, or use --only start,fleet,failover",
        )?;
        let (dir, kubeadm) = (std::path::absolute(dir)?, dir.join("kubeadm"));
        let version = Command::new(&kubeadm).args(["version", "-o", "short"]).output();
        let version = version.with_context(|| format!("cannot run {}", kubeadm.display()))?.stdout;
        shell(&format!("ip address add {ADDRESS}/32 dev lo"), &[])?;
        Ok(Self { dir, version: String::from_utf8(version)?.trim().into() })
    }
}

pub async fn measure(
    bench: &Bench,
    programs: &Programs,
    report: &mut Report,
) -> anyhow::Result<()> {
    let peer = Peer { dir: bench.scratch()? };
    report.add("peer_bootstrap_ms", millis(peer.start(programs).await?));
    bench.settle().await;
    let resident = PARTS.map(|part| Process::of(&peer.service(part))?.resident_mib());
    report.add("peer_mib", resident.into_iter().sum::<anyhow::Result<f64>>()?);
    report
        .add("peer_certificates_per_s", joining::per_second(peer.dir.path(), bench.batch()).await?);
    Ok(())
}

struct Peer {
    dir: TempDir,
}

impl Peer {
    /// Returns the time from nothing to a healthy controller manager.
    async fn start(&self, programs: &Programs) -> anyhow::Result<Duration> {
        let (dir, start) = (self.dir.path(), Instant::now());
        let (api, version, pki) = ("kubeadm.k8s.io/v1beta4", &programs.version, dir.join("pki"));
        let config = [
            serde_json::json!({"apiVersion": api, "kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": ADDRESS},
                "nodeRegistration": {"name": "peer", "criSocket": "unix:///nonexistent"}}),
            serde_json::json!({"apiVersion": api, "kind": "ClusterConfiguration", "kubernetesVersion": version,
                "encryptionAlgorithm": "ECDSA-P256", "certificatesDir": pki}),
        ];
        std::fs::write(
            dir.join("kubeadm.yaml"),
            format!("---\n{}\n---\n{}\n", config[0], config[1]),
        )?;
        for phase in ["certs all", "kubeconfig all --kubeconfig-dir=."] {
            let mut kubeadm = Command::new(programs.dir.join("kubeadm"));
            kubeadm
                .current_dir(dir)
                .args(["init", "phase"])
                .args(phase.split(' '))
                .arg("--config=kubeadm.yaml");
            let ran = kubeadm.output()?;
            ensure!(
                ran.status.success(),
                "kubeadm failed: {}",
                String::from_utf8_lossy(&ran.stderr)
            );
        }
        let https = Https::new(dir, None)?;
        self.run(PARTS[0], &floors::etcd_program()?, ETCD)?;
        // A client that comes before etcd listens waits a whole second to try again.
        until("etcd", async || Ok(tokio::net::TcpStream::connect("127.0.0.1:2379").await?)).await?;
        for (part, flags, port, path) in [
            (PARTS[1], API_SERVER, 6443, "/readyz"),
            (PARTS[2], CONTROLLER_MANAGER, 10257, "/healthz"),
        ] {
            self.run(part, &programs.dir.join(part), flags)?;
            let is_ready = async || match Process::of(&self.service(part)) {
                Ok(_) => https.connect(port).await?.send(path, None, None).await.map(|_| Ok(())),
                Err(ended) => Ok(Err(ended)),
            };
            until(part, is_ready).await??;
        }
        Ok(start.elapsed())
    }

    fn run(&self, part: &str, program: &Path, flags: &str) -> anyhow::Result<()> {
        let mut command = Command::new(program);
        command.env_clear().current_dir(self.dir.path()).args(flags.split_whitespace());
        self.service(part).start(command).map(drop)
    }

    fn service(&self, part: &str) -> Service {
        Service::new(self.dir.path(), part)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        PARTS.iter().for_each(|part| drop(self.service(part).stop(Stop::AtOnce)));
    }
}
