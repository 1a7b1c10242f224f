//! Simulated workers that run in this process.

use std::net::SocketAddr;

use anyhow::Context as _;
use hearth_model::Phase;
use hearth_node::SimulatedMachine;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::PATIENCE;

/// Their nodes stop when it is dropped.
#[derive(Default)]
pub struct Machines {
    all: Vec<SimulatedMachine>,
    nodes: JoinSet<Result<(), hearth_node::Error>>,
    power: CancellationToken,
}

impl Machines {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Blank ones, which are off.
    pub async fn add(
        &mut self,
        count: usize,
        prefix: &str,
        node_file: &[u8],
    ) -> anyhow::Result<()> {
        for number in self.all.len()..self.all.len() + count {
            let (name, nowhere) =
                (format!("{prefix}-{number}").parse()?, SocketAddr::from(([127, 0, 0, 1], 1)));
            self.all.push(SimulatedMachine::new(name, nowhere, node_file).await?);
        }
        Ok(())
    }

    /// Boots all that are off, and waits until they run. Returns their number.
    pub async fn boot(&mut self) -> anyhow::Result<usize> {
        let off = &self.all[self.nodes.len()..];
        let (arrived, mut arrivals) = mpsc::channel(off.len().max(1));
        for machine in off {
            let (machine, power, arrived) = (machine.clone(), self.power.clone(), arrived.clone());
            self.nodes.spawn(async move {
                let node = machine.boot();
                let status = node.status();
                node.run(async move {
                    let is_up = tokio::time::timeout(PATIENCE, status.reach(Phase::Running)).await;
                    drop(arrived.try_send(
                        is_up.with_context(|| format!("a node is stuck: {:?}", status.current())),
                    ));
                    drop(arrived);
                    power.cancelled().await;
                })
                .await
            });
        }
        drop(arrived);
        for _ in off {
            arrivals.recv().await.context("a simulated node has ended")??;
        }
        Ok(off.len())
    }

    pub async fn power_off(&mut self) -> anyhow::Result<()> {
        std::mem::take(&mut self.power).cancel();
        while let Some(ended) = self.nodes.join_next().await {
            ended??;
        }
        Ok(())
    }
}
