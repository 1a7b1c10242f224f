//! etcd by itself, in plain TCP on loopback.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use etcd_client::{Client, Compare, CompareOp, Txn, TxnOp};
use hearth_launcher::{Machine, Service, Stop, find_program};
use hyper_util::rt::TokioIo;
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tonic::transport::Endpoint;

use crate::{Bench, PATIENCE, rate, until};

/// A write that has gone to a dead leader hangs, so the floor sends another this soon.
const RETRY: Duration = Duration::from_millis(40);
/// About that of a node's record.
const VALUE: [u8; 512] = [b'x'; 512];

pub struct BareEtcd {
    size: usize,
    dir: TempDir,
}

impl BareEtcd {
    /// A new cluster, and the time from its start to its first write. A sole member has 10/100 ms timing.
    pub async fn start(bench: &Bench, size: usize) -> anyhow::Result<(Self, Duration)> {
        let (etcd, start) = (Self { size, dir: bench.scratch()? }, Instant::now());
        (0..size).try_for_each(|member| etcd.start_member(member))?;
        let first_write = async || Ok(connect(0).await?.put("key", VALUE, None).await?);
        timeout(PATIENCE, until("etcd", first_write)).await??;
        Ok((etcd, start.elapsed()))
    }

    /// Kills the leader, and returns the time until a follower had a write acknowledged. Then it is started again.
    pub async fn fail_over(&mut self) -> anyhow::Result<Duration> {
        let find_leader = async || {
            let mut leader = None;
            for member in 0..self.size {
                let status = timeout(PATIENCE, connect(member).await?.status()).await??;
                if status.header().is_some_and(|header| header.member_id() == status.leader()) {
                    leader = Some(member);
                }
            }
            leader.context("there is none")
        };
        let leader = until("a leader", find_leader).await?;
        let mut follower = connect((leader + 1) % self.size).await?;
        timeout(PATIENCE, follower.put("key", VALUE, None)).await??;

        let start = Instant::now();
        self.service(leader).stop(Stop::AtOnce)?;
        until("a write", async || Ok(timeout(RETRY, follower.put("key", VALUE, None)).await??))
            .await?;
        let time = start.elapsed();
        self.start_member(leader)?;
        Ok(time)
    }

    fn start_member(&self, member: usize) -> anyhow::Result<()> {
        let all: Vec<_> =
            (0..self.size).map(|other| format!("m{other}={}", url(other, 2380))).collect();
        let mut etcd = Command::new(program()?);
        etcd.env_clear().current_dir(self.dir.path()).args([
            format!("--name=m{member}"),
            format!("--listen-client-urls={}", url(member, 2379)),
            format!("--advertise-client-urls={}", url(member, 2379)),
            format!("--listen-peer-urls={}", url(member, 2380)),
            format!("--initial-advertise-peer-urls={}", url(member, 2380)),
            format!("--initial-cluster={}", all.join(",")),
        ]);
        etcd.args(["--pre-vote", "--logger=zap", "--enable-grpc-gateway=false"]);
        if self.size == 1 {
            etcd.args(["--heartbeat-interval=10", "--election-timeout=100"]);
        }
        self.service(member).start(etcd).map(drop)
    }

    fn service(&self, member: usize) -> Service {
        Service::new(self.dir.path(), &format!("m{member}"))
    }
}

impl Drop for BareEtcd {
    fn drop(&mut self) {
        (0..self.size).for_each(|member| drop(self.service(member).stop(Stop::AtOnce)));
    }
}

/// The one that `hearthd` runs.
pub fn program() -> anyhow::Result<PathBuf> {
    find_program(std::env::var_os("HEARTH_ETCD").unwrap_or("etcd".into()))
        .context("there is no etcd on PATH")
}

/// Each compares one new key's revision, and puts it.
pub async fn transactions_per_second(bench: &Bench, count: usize) -> anyhow::Result<f64> {
    let _etcd = BareEtcd::start(bench, 1).await?;
    let client = connect(0).await?;
    rate(count, |number| {
        let (mut kv, key) = (client.kv_client(), format!("/nodes/{number}"));
        async move {
            let is_new = Compare::mod_revision(key.as_str(), CompareOp::Equal, 0);
            let reply =
                kv.txn(Txn::new().when([is_new]).and_then([TxnOp::put(key, VALUE, None)])).await?;
            ensure!(reply.succeeded(), "a new key was there already");
            Ok(())
        }
    })
    .await
}

/// How many entries a Hearth member's Raft log has had. Every write is one, even if it changes no key.
pub async fn raft_index(member: &Machine) -> anyhow::Result<u64> {
    // A socket's path is limited to 107 bytes.
    let dir = std::fs::File::open(member.state_dir().join("run/etcd"))?;
    let socket = format!("/proc/self/fd/{}/client:0", std::os::fd::AsRawFd::as_raw_fd(&dir));
    let dial = tower::service_fn(move |_| {
        let socket = socket.clone();
        async move { UnixStream::connect(socket).await.map(TokioIo::new) }
    });
    let channel = Endpoint::from_static("http://etcd").connect_with_connector(dial).await?;
    let mut client = Client::from_channel(etcd_client::Channel::Tonic(channel), None).await?;
    Ok(timeout(PATIENCE, client.status()).await??.raft_index())
}

async fn connect(member: usize) -> anyhow::Result<Client> {
    let channel = Endpoint::from_shared(url(member, 2379))?.connect().await?;
    Ok(Client::from_channel(etcd_client::Channel::Tonic(channel), None).await?)
}

fn url(member: usize, port: u16) -> String {
    format!("http://127.0.0.{}:{port}", member + 1)
}
