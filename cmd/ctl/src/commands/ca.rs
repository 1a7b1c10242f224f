//! `ctl ca`: replacing the cluster's CA, and the other keys that a former member knew.

use std::path::PathBuf;
use std::time::Duration;

use hearth_client::Connection;
use hearth_model::{CaPin, Invalid, Reason, Refusal, printable, short_list};
use hearth_nodefile::load_recovery_key;
use hearth_pki::tls::Trust;
use hearth_pki::{PublicKey, RecoveryKey, RestoreScope};
use hearth_proto::v1::{DraftSuccessionRequest, GetRotationRequest, NodeBehind, Rotation};
use hearth_terminal::{Failure, note, shell_word, warn};
use serde_json::{Value, json};

use crate::client::context::{Context, Contexts};
use crate::client::dial::target;
use crate::client::successions::Signer;
use crate::client::{Globals, Session, Wait, pages};
use crate::output;

const NODES_SHOWN: usize = 50;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the CAs, the stage of a rotation, and the nodes that have yet to follow
    Status,
    /// Replace the CA, the store key and the unlock keys; only the owner can
    Rotate(Rotate),
}

#[derive(clap::Args)]
pub struct Rotate {
    /// Refuse the old CA at once, because someone else may have its key; calls between services may fail for a moment
    #[arg(long)]
    compromised: bool,
    /// Return once the old CA is retired; only a --timeout that you give limits this
    #[arg(long)]
    wait: bool,
    /// Go on although nodes of an earlier release would be locked out
    #[arg(long, requires = "compromised")]
    force: bool,
    /// After a restore: the recovery key that the nodes know, which brings back those that have a later CA
    #[arg(long, value_name = "FILE")]
    recovery_key: Option<PathBuf>,
    /// The pin of the restored cluster's CA, from `ctl backup verify`, if this context has a later one
    #[arg(long, value_name = "PIN", requires = "recovery_key")]
    ca_pin: Option<CaPin>,
    /// Also open the nodes that say they replaced their unlock keys in this epoch
    #[arg(long, value_name = "N", requires = "recovery_key")]
    epoch: Option<u64>,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Status => {
                let (rotation, nodes) = get(&Session::open(globals).await?, false).await?;
                globals.terminal.result(json(&rotation, &nodes), text(&rotation, &nodes));
                warn_of_gaps(&rotation);
                Ok(())
            }
            Self::Rotate(rotate) => rotate.execute(globals).await,
        }
    }
}

impl Rotate {
    async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let recovery_key = self.recovery_key.as_deref().map(load_recovery_key).transpose()?;
        let context = Contexts::find()?.chosen(globals.context.as_ref())?;
        let signer = self.signer(&context, recovery_key.as_ref(), globals)?;
        if let Some(key) = &recovery_key {
            bring_nodes_back(&signer, key, self.epoch).await?;
        }
        let session = Session::open(globals).await?;
        if self.compromised {
            ask_about_members(&get(&session, true).await?.0, globals)?;
        }
        let request = DraftSuccessionRequest {
            replaces_ca: true,
            compromised: self.compromised,
            force: self.force,
            request_id: fastrand::u64(1..),
        };
        let changed = signer.add(request).await?;
        let pin = signer.anchor().await?.statement().ca.pin();
        note(if changed {
            format!("The new CA has the pin {pin}.")
        } else {
            "A rotation is already under way.".into()
        });
        // The context learns of the new CA now, even if the wait is interrupted.
        session.status().await?;
        if self.wait {
            await_completion(&session, globals).await?;
            session.status().await?;
        }
        let (rotation, nodes) = get(&session, false).await?;
        let mut json = json(&rotation, &nodes);
        json["changed"] = changed.into();
        globals.terminal.result(json, text(&rotation, &nodes));
        warn_of_gaps(&rotation);
        note(match rotation.stage.as_str() {
            "complete" => "Take a new backup, and keep the new pin with it.",
            _ => "The rotation goes on by itself; see `ctl ca status`.",
        });
        Ok(())
    }

    fn signer<'a>(
        &self,
        context: &Context,
        recovery_key: Option<&'a RecoveryKey>,
        globals: &Globals,
    ) -> Result<Signer<'a>, Failure> {
        let cas = context.cas()?.ok_or_else(|| context.not_ready())?;
        let owner_key = context.owner_key()?.ok_or_else(|| {
            let message = format!(
                "context {} has no owner key, and only the owner can replace the CA",
                context.name
            );
            Failure::new(Reason::NotAllowed, message)
        })?;
        let trust = self.ca_pin.map_or(Trust::Bundle(cas), |pin| Trust::Pins(vec![pin]));
        Signer::new(context, &target(globals, &context.notes()?, trust), owner_key, recovery_key)
    }
}

/// Does what `hearthd recover` does with the recovery key, for a restore that did not have the key that the nodes know.
async fn bring_nodes_back(
    signer: &Signer<'_>,
    key: &RecoveryKey,
    named: Option<u64>,
) -> Result<(), Failure> {
    let (origin, mut after) = (signer.anchor().await?.statement().origin, String::new());
    loop {
        let page = call!(signer.curators, authority.list_node_keys, ListNodeKeysRequest { after })?;
        // A key for the present epoch would outlast the next rotation.
        let present = signer.curators.client.epoch();
        if named.is_some_and(|epoch| epoch >= present) {
            return Err(Failure::invalid(format!(
                "--epoch must be below the cluster's epoch, {present}"
            )));
        }
        let epochs = named.iter().chain(&page.epochs).filter(|epoch| **epoch < present).take(8);
        let Some(last) = page.node_keys.keys().next_back() else { break };
        let keys_of = |(id, node_key): (&String, &Vec<u8>)| {
            let (node_key, mut keys) = (PublicKey::try_from(node_key.as_slice())?, Vec::new());
            for epoch in epochs.clone().copied() {
                keys.extend(
                    RestoreScope { origin, epoch }.key_for_owner(key, &node_key)?.0.expose(),
                );
            }
            Ok::<_, Invalid>((id.clone(), keys))
        };
        let keys = page.node_keys.iter().map(keys_of).collect::<Result<_, _>>()?;
        call!(signer.curators, authority.add_restore_keys, AddRestoreKeysRequest { keys })?;
        after = last.clone();
    }
    Ok(signer.add(DraftSuccessionRequest { force: true, ..Default::default() }).await.map(drop)?)
}

/// A stolen member that is still in the cluster would be given new keys.
fn ask_about_members(before: &Rotation, globals: &Globals) -> Result<(), Failure> {
    let names: Vec<_> = before.absent_members.iter().chain(&before.former_members).collect();
    if names.is_empty() {
        return Ok(());
    }
    let words = printable(&format!(
        "these are or were members, and can still call the cluster: {}. If one is stolen, decommission it, and then rotate.",
        short_list(names.into_iter(), 10)
    ));
    // A script that answers a theft is not held up.
    if globals.terminal.is_attended() {
        return globals.terminal.ask(format_args!("Careful: {words}"));
    }
    warn(words);
    Ok(())
}

async fn await_completion(session: &Session, globals: &Globals) -> Result<(), Failure> {
    let (mut wait, mut shown) =
        (Wait::new(globals.given_timeout().unwrap_or(Duration::MAX)).quietly().paced(), None);
    let mut since = std::time::Instant::now();
    loop {
        let rotation = match get(session, true).await {
            Ok((rotation, _)) if rotation.stage == "complete" => return Ok(()),
            // The rotation outlasts a time with no curator, and so does the wait.
            Err(failure) if failure.reason() == Reason::TimedOut && !wait.is_over() => continue,
            outcome => outcome?.0,
        };
        let news = printable(&format!("{}: {}", rotation.stage, rotation.reason));
        if shown.as_ref() != Some(&news) && since.elapsed() > Duration::from_secs(2) {
            note(&news);
            (shown, since) = (Some(news.clone()), std::time::Instant::now());
        }
        wait.pause_or_time_out(&format!("the rotation goes on, in the stage {news}")).await?;
    }
}

pub async fn get(session: &Session, brief: bool) -> Result<(Rotation, Vec<NodeBehind>), Failure> {
    let read = async |curator: Connection| {
        pages(curator.authority().get_rotation(GetRotationRequest { brief }).await?).await
    };
    let mut pages = session.call("GetRotation", read).await?.into_iter();
    let rotation = pages.next().and_then(|first| first.rotation);
    let rotation =
        rotation.ok_or_else(|| Refusal::new(Reason::Failed, "the curator sent no rotation"))?;
    let mut nodes: Vec<_> = pages.flat_map(|page| page.nodes).collect();
    nodes.sort_by_cached_key(|node| {
        (node.state != "too-old", crate::client::nodes::natural_order(&node.name))
    });
    Ok((rotation, nodes))
}

fn warn_of_gaps(rotation: &Rotation) {
    for (problem, command) in gaps(rotation) {
        warn(printable(&format!("{problem}; run `{command}`")));
    }
}

/// What a former holder of a key can still use, each with the command that ends it.
pub fn gaps(rotation: &Rotation) -> impl Iterator<Item = (String, String)> {
    let signers = rotation.has_stale_signers.then(|| {
        let problem =
            "an owner key or a recovery key that has been replaced can still sign a succession";
        (problem.into(), "ctl ca rotate".into())
    });
    let registrations = rotation.exposed_registrations.first().map(|first| {
        let names = short_list(rotation.exposed_registrations.iter(), 10);
        (
            format!("a former member may have the keys of these registrations, so their nodes now wait for approval: {names}"),
            format!("ctl registration rotate {}", shell_word(first)),
        )
    });
    signers.into_iter().chain(registrations)
}

fn json(rotation: &Rotation, nodes: &[NodeBehind]) -> Value {
    let node = |node: &NodeBehind| json!({"id": node.id, "name": node.name, "state": node.state, "reason": node.reason});
    json!({
        "ca_pin": rotation.ca_pins.first(),
        "ca_pins": rotation.ca_pins,
        "rotation": rotation.number,
        "stage": rotation.stage,
        "compromised": rotation.compromised,
        "started": output::time(rotation.started),
        "reason": output::or_null(&rotation.reason),
        "nodes": rotation.nodes,
        "nodes_behind": nodes.iter().map(node).collect::<Value>(),
    })
}

fn text(rotation: &Rotation, nodes: &[NodeBehind]) -> String {
    let mut fields = vec![("CA pin", rotation.ca_pins.first().cloned().unwrap_or_default())];
    fields.extend(rotation.ca_pins.iter().skip(1).map(|pin| ("Also trusted", pin.clone())));
    match output::time(rotation.started) {
        None => fields.push(("Rotation", "none so far".into())),
        Some(started) => fields.extend([
            (
                "Rotation",
                format!(
                    "{}, begun at {started}{}",
                    rotation.number,
                    if rotation.compromised { ", for a compromise" } else { "" }
                ),
            ),
            (
                "Stage",
                [rotation.stage.as_str(), &rotation.reason]
                    .join("; ")
                    .trim_end_matches("; ")
                    .into(),
            ),
            (
                "Nodes",
                format!(
                    "{} of {} have followed",
                    rotation.nodes.saturating_sub(rotation.nodes_behind),
                    rotation.nodes
                ),
            ),
        ]),
    }
    let mut text = output::fields(fields);
    if !nodes.is_empty() {
        let rows = nodes
            .iter()
            .take(NODES_SHOWN)
            .map(|node| [node.name.clone(), node.state.clone(), node.reason.clone()]);
        text += &format!("\n\n{}", output::table(["NODE", "STATE", "REASON"], rows));
    }
    if nodes.len() > NODES_SHOWN {
        text += &format!("\n(And {} more. -o json shows all.)", nodes.len() - NODES_SHOWN);
    }
    text
}
