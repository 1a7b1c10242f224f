//! Counting all that a member sends from its port, with the packets' headers.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context as _, ensure};

pub struct Uplink;

impl Uplink {
    pub fn count(member: SocketAddr) -> anyhow::Result<Self> {
        Self::count_by(&format!("ip saddr {} tcp sport {} counter", member.ip(), member.port()))
    }

    /// Also what it receives there.
    pub fn count_both_ways(member: SocketAddr) -> anyhow::Result<Self> {
        let (ip, port) = (member.ip(), member.port());
        Self::count_by(&format!(
            "ip saddr {ip} tcp sport {port} counter; ip daddr {ip} tcp dport {port} counter"
        ))
    }

    fn count_by(rule: &str) -> anyhow::Result<Self> {
        nft(&format!(
            "table ip uplink {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
        ))?;
        Ok(Self)
    }

    pub fn bytes(self) -> anyhow::Result<f64> {
        let counter = nft("list table ip uplink")?;
        nft("delete table ip uplink")?;
        let counts =
            counter.split(" bytes ").skip(1).filter_map(|rest| rest.split_whitespace().next());
        let counts = counts.map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        counts.into_iter().reduce(|one, other| one + other).context("nft shows no counter")
    }
}

fn nft(rules: &str) -> anyhow::Result<String> {
    let program = hearth_files::find_program("nft").context("nft is not installed")?;
    let output = Command::new(program).arg(rules).output()?;
    ensure!(output.status.success(), "nft: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
