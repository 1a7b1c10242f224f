//! `ctl node network`: shows an image's network settings, or has it try others.

use std::path::PathBuf;
use std::time::Duration;

use hearth_model::{Address, Reason, format_duration, parse_duration, printable};
use hearth_nodefile::Network as Settings;
use hearth_proto::convert::duration_to_wire;
use hearth_proto::v1::{NetworkState, NetworkStep, Node};
use hearth_terminal::{Failure, note};
use serde_json::json;

use crate::client::{Globals, Session, Wait, nodes};

#[derive(clap::Args)]
pub struct Network {
    /// An id, a name, or a unique prefix of an id
    node: String,
    /// Change to the [network] table in this file; the node goes back unless it then reaches a curator
    #[arg(long, value_name = "FILE")]
    apply: Option<PathBuf>,
    /// How long the node tries the new settings
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_duration, requires = "apply")]
    revert_after: Duration,
}

impl Network {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let settings = self
            .apply
            .as_deref()
            .map(Settings::load_table)
            .transpose()
            .map_err(Failure::invalid)?;
        let session = Session::open(globals).await?;
        let node = nodes::get_one(&session, self.node).await?;
        let (mut state, changed) = match &settings {
            None => (step(&session, &node, NetworkStep::default()).await?, false),
            Some(settings) => apply(&session, &node, settings, self.revert_after).await?,
        };
        state.settings = state.settings.lines().map(printable).collect::<Vec<_>>().join("\n");
        let (name, addresses) = (&node.name, printable(&state.addresses.join(", ")));
        let text = match (&settings, changed) {
            (None, _) => format!("# {name} has {addresses}\n{}", state.settings),
            (_, true) => format!("{name} has saved the new settings, and has {addresses}."),
            (_, false) => format!("{name} already has those settings."),
        };
        let json = json!({"changed": changed, "id": node.id, "name": name, "addresses": state.addresses, "settings": state.settings});
        globals.terminal.result(json, text);
        Ok(())
    }
}

async fn apply(
    session: &Session,
    node: &Node,
    settings: &Settings,
    limit: Duration,
) -> Result<(NetworkState, bool), Failure> {
    let confirm = NetworkStep { trial: fastrand::u64(1..), ..Default::default() };
    let begin = NetworkStep {
        settings: settings.to_toml(),
        limit: Some(duration_to_wire(limit)),
        ..confirm.clone()
    };
    let state = step(session, node, begin).await?;
    if !state.is_trying {
        return Ok((state, false));
    }
    note(format_args!(
        "{} tries the settings. Unless this command confirms them within {}, it goes back.",
        node.name,
        format_duration(limit)
    ));
    // A sole member takes its curator along to its new address.
    let is_member = node.roles.iter().any(|role| role == "consensus");
    if let Some(old) = node.address.parse::<Address>().ok().filter(|_| is_member) {
        let plan = settings.plan();
        let all =
            settings.addresses.iter().chain(plan.iter().flat_map(|one| &one.addressing.addresses));
        session.add_endpoints(
            all.map(|net| std::net::SocketAddr::new(net.addr(), old.port()).into()).collect(),
        );
    }
    let (mut wait, mut cause) =
        (Wait::new(limit + Duration::from_secs(5)).quietly(), "it does not answer".to_owned());
    while let Some(outcome) = wait.within(step(session, node, confirm.clone())).await {
        match outcome {
            Ok(state) if state.pending.is_empty() => {
                // The context learns where the members are now.
                drop(session.status().await);
                return Ok((state, true));
            }
            Ok(state) => cause = state.pending,
            // The node itself has said that the trial is over.
            Err(failure) if failure.reason() == Reason::NotFound => {
                return Err(Failure::failed(printable(&format!(
                    "{failure}. Before that: {cause}"
                ))));
            }
            Err(failure) => cause = failure.to_string(),
        }
        wait.pause(&cause).await;
    }
    let message = format!(
        "{} has not confirmed the settings, and goes back to the former ones: {cause}",
        node.name
    );
    Err(Failure::failed(printable(&message)))
}

async fn step(session: &Session, node: &Node, step: NetworkStep) -> Result<NetworkState, Failure> {
    let (node, step) = (node.id.clone(), Some(step));
    Ok(call!(session, machines.configure_network, ConfigureNetworkRequest { node, step })?
        .state
        .unwrap_or_default())
}
