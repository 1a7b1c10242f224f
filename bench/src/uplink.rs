//! Counting all that a member sends from its port, with the packets' headers.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context as _, ensure};

pub struct Uplink;

impl Uplink {
    pub fn count(member: SocketAddr) -> anyhow::Result<Self> {
        let rule = format!("ip saddr {} tcp sport {} counter", member.ip(), member.port());
        nft(&format!(
            "table ip uplink {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
        ))?;
        Ok(Self)
    }

    pub fn bytes(self) -> anyhow::Result<f64> {
        let counter = nft("list table ip uplink")?;
        nft("delete table ip uplink")?;
        let bytes = counter.split_whitespace().skip_while(|word| *word != "bytes").nth(1);
        Ok(bytes.context("nft shows no counter")?.parse()?)
    }
}

fn nft(rules: &str) -> anyhow::Result<String> {
    let program = hearth_files::find_program("nft").context("nft is not installed")?;
    let output = Command::new(program).arg(rules).output()?;
    ensure!(output.status.success(), "nft: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}
