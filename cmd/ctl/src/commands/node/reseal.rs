//! `ctl node reseal`: gives or cancels a permit to reseal, and waits until each node has saved the change.

use std::time::Duration;

use hearth_model::{Health, NodeState, Reason, Selector, parse_duration};
use hearth_proto::convert::duration_to_wire;
use hearth_proto::v1::Node;
use hearth_terminal::{Failure, note, warn};

use crate::client::{Globals, Session, Wait, nodes};
use crate::output;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("permit").args(["next_boot", "cancel"]).required(true))]
pub struct Reseal {
    /// Ids, names, or unique prefixes of ids
    #[arg(value_name = "NODE", required_unless_present = "selector", conflicts_with = "selector")]
    nodes: Vec<String>,
    /// Every node that matches, and is sealed to a TPM
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// Let them come up once under changed PCRs, and seal to the new values
    #[arg(long)]
    next_boot: bool,
    /// How long the permit lasts
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration, conflicts_with = "cancel")]
    ttl: Duration,
    /// Cancel the permit
    #[arg(long)]
    cancel: bool,
}

impl Reseal {
    pub async fn execute(mut self, globals: &Globals) -> Result<(), Failure> {
        if self.selector.as_ref().is_some_and(Selector::is_empty) {
            return Err(Failure::invalid("an empty selector would match every node; name a label"));
        }
        let session = Session::open(globals).await?;
        if let Some(selector) = &self.selector {
            let is_sealed =
                |node: &Node| node.state == NodeState::Up.as_str() && node.tpm.is_some();
            let matching = nodes::list(&session, selector).await?.into_iter();
            self.nodes = matching.filter(is_sealed).map(|node| node.id).collect();
            if self.nodes.is_empty() {
                let message = format!("no node that is sealed to a TPM matches {selector}");
                return Err(Failure::new(Reason::NotFound, message));
            }
        }
        let permit = if self.cancel { 0 } else { fastrand::u64(1..) };
        let changes = call!(
            session,
            seals.reseal,
            ResealRequest { nodes: self.nodes, permit, ttl: Some(duration_to_wire(self.ttl)) }
        )?
        .changes;
        let ids: Vec<_> = changes.iter().map(|change| change.id.clone()).collect();
        let mut wait = Wait::for_progress(globals.timeout, globals);
        let nodes = loop {
            let nodes = nodes::get(&session, ids.clone()).await?;
            let is_behind = |node: &&Node| match &node.tpm {
                Some(tpm) if self.cancel => {
                    tpm.reseal_armed && node.health == Health::Healthy.as_str()
                }
                // One that was waiting for a permit uses it at once.
                Some(tpm) => {
                    !tpm.reseal_armed
                        && (tpm.reseal_expires.is_some() || node.health != Health::Healthy.as_str())
                }
                None => false,
            };
            wait.note_left(nodes.iter().filter(is_behind).count());
            let describe = |node: &Node| {
                format!("{} ({})", node.name, output::or_null(&node.reason).unwrap_or(&node.health))
            };
            let behind: Vec<_> = nodes.iter().filter(is_behind).take(10).map(describe).collect();
            if behind.is_empty() {
                break nodes;
            }
            let cause = format!(
                "the change is not yet on the disk of {}. Each node saves the change when the node is back. Until then, do not update those nodes",
                behind.join(", ")
            );
            wait.pause_or_time_out(&cause).await?;
        };
        output::node::show_changes(&changes, &globals.terminal, |changed| {
            match (self.cancel, changed) {
                (false, _) => format!(
                    "may come up once under changed PCRs, for {}",
                    hearth_model::format_duration(self.ttl)
                ),
                (true, true) => "no longer has a permit to reseal".into(),
                (true, false) => "has no permit to reseal".into(),
            }
        });
        if !self.cancel {
            note(
                "Until then, the disks of these nodes open with their TPMs, whatever the nodes boot. Update and reboot the nodes now.",
            );
        }
        for node in nodes
            .iter()
            .filter(|node| self.cancel && node.tpm.as_ref().is_some_and(|tpm| tpm.reseal_armed))
        {
            warn(format_args!(
                "{} is not connected, and keeps the permit on its disk until the node is back; no curator accepts that permit",
                node.name
            ));
        }
        Ok(())
    }
}
