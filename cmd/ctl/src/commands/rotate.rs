//! Replacing the owner key and the recovery key. The new key is on disk before the cluster hears of it,
//! so a rotation that is interrupted is finished by running it again.

use std::path::PathBuf;

use hearth_client::Connection;
use hearth_model::{CaPin, Health, NodeState, Reason, Refusal, Selector};
use hearth_nodefile::load_recovery_key;
use hearth_pki::tls::Trust;
use hearth_pki::{RecoveryChallenge, RecoveryKey, RecoveryPublicKey};
use hearth_proto::convert::bundle_from_wire;
use hearth_proto::v1::{
    GetRecoveryChallengeRequest, Node, RotateOwnerKeyRequest, RotateRecoveryKeyRequest,
};
use hearth_terminal::{Failure, note, warn};
use serde_json::json;
use tonic::Status;

use crate::client::context::{CLIENT_KEY, Context, Contexts, OWNER_KEY, RECOVERY_KEY};
use crate::client::dial::{Curators, target};
use crate::client::successions::{Signer, trust_for};
use crate::client::{Globals, Session, Wait, nodes};

#[derive(clap::Subcommand)]
pub enum Owner {
    /// Make a new owner key, and end the old key and every certificate that was issued with it
    Rotate {
        /// Prove the recovery key, when the owner key is lost or has been replaced by someone else
        #[arg(long, value_name = "FILE")]
        recovery_key: Option<PathBuf>,
        /// The CA's pin, in a context that has no cluster yet; `hearthd status` on any node shows it
        #[arg(long, value_name = "PIN")]
        ca_pin: Option<CaPin>,
    },
}

#[derive(clap::Subcommand)]
pub enum Recovery {
    /// Make a new recovery key, and have every node write an envelope for it
    Rotate {
        /// The current recovery key
        #[arg(long, value_name = "FILE")]
        recovery_key: PathBuf,
        /// A new age public key of your own, so that none is made here
        #[arg(long, value_name = "age1…")]
        recovery_recipient: Option<String>,
    },
}

impl Owner {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let Self::Rotate { recovery_key, ca_pin } = self;
        let recovery_key = recovery_key.as_deref().map(load_recovery_key).transpose()?;
        let contexts = Contexts::find()?;
        let context = contexts.chosen(globals.context.as_ref())?;
        let _lock = context.lock()?;
        let old = if recovery_key.is_some() { None } else { context.owner_key()? };
        let is_resumed = context.has_next(OWNER_KEY);
        if old.is_none() && recovery_key.is_none() && !is_resumed {
            let message = format!(
                "context {} has no owner key; use the owner's context, or give --recovery-key FILE",
                context.name
            );
            return Err(Failure::new(Reason::NotAllowed, message));
        }
        let target = target(globals, &context.notes()?, trust(&context, ca_pin, globals).await?);
        if target.endpoints.is_empty() {
            return Err(Failure::invalid("give a member's address with --endpoint ADDR"));
        }
        globals.terminal.confirm(
            "This ends the owner key, and every certificate that was issued with that key.",
        )?;

        let new = context.next_owner_key()?;
        let curators = Curators::new(&target, Some(&new))?;
        let rotate = async |curator: Connection| {
            let mut request = RotateOwnerKeyRequest::default();
            match (&recovery_key, &old) {
                (Some(key), _) => request.recovery_answer = answer(&curator, key).await?,
                (None, old) => {
                    request.owner_key_proof =
                        curator.binding.prove_key(old.as_ref().unwrap_or(&new))
                }
            }
            curator.ownership().rotate_owner_key(request).await
        };
        let reply = curators.call("RotateOwnerKey", rotate).await;
        let reply = check_reply(reply, &context, OWNER_KEY, is_resumed)?;
        context.note_endpoints(&globals.endpoint)?;
        let cas = context.cas_or(&bundle_from_wire(&reply.ca_bundle)?)?;
        Signer::new(&context, &target, new.clone(), recovery_key.as_ref())?.announce_keys().await?;
        // Whoever has a copy of the old context must not be able to use the next certificate.
        context.retire(CLIENT_KEY)?;
        context.promote_next(OWNER_KEY)?;
        contexts.adopt(&context, true)?;
        Session::without_certificate(context.clone(), &cas, globals)?.renew().await?;

        let json = json!({"changed": true, "context": context.name.to_string(), "owner_key": new.public().to_string()});
        globals.terminal.result(
            json,
            format_args!("The new owner key is {}. Back it up.", context.path(OWNER_KEY).display()),
        );
        note(
            "If the old key was stolen, check `ctl audit`. Users, tokens and members that were made with the old key stay.",
        );
        Ok(())
    }
}

impl Recovery {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let Self::Rotate { recovery_key: old_file, recovery_recipient } = self;
        // Parsed here because clap repeats what it refuses, and this may be a private key by mistake.
        let given: Option<RecoveryPublicKey> =
            recovery_recipient.as_deref().map(str::parse).transpose()?;
        let session = Session::open(globals).await?;
        let context = session.context();
        let _lock = context.lock()?;
        let is_resumed = context.has_next(RECOVERY_KEY);
        let (old, notes) = (load_recovery_key(&old_file)?, context.notes()?);
        let owner_key = context.owner_key()?.ok_or_else(|| {
            let message = format!(
                "context {} has no owner key, and only the owner can replace the recovery key",
                context.name
            );
            Failure::new(Reason::NotAllowed, message)
        })?;
        globals
            .terminal
            .confirm("This replaces the key that opens every node and every later backup.")?;

        // This key has already been replaced from here, by a run that may have been interrupted while it waited.
        let done = notes
            .recovery_recipient
            .clone()
            .filter(|_| !is_resumed && notes.replaced_recipient == Some(old.public()));
        let given = given.or(done);
        let new = given
            .clone()
            .map_or_else(|| context.next_recovery_key().map(|key| key.public()), Ok)?;
        let target = target(globals, &notes, trust(context, None, globals).await?);
        let curators = Curators::new(&target, Some(&owner_key))?;
        let rotate = async |curator: Connection| {
            let request = RotateRecoveryKeyRequest {
                recovery_key: new.to_string(),
                recovery_answer: answer(&curator, &old).await?,
            };
            curator.ownership().rotate_recovery_key(request).await
        };
        let reply = curators.call("RotateRecoveryKey", rotate).await;
        let changed =
            check_reply(reply, context, RECOVERY_KEY, is_resumed)?.changed || given.is_none();
        context.change_notes(|notes| {
            notes.recovery_recipient = Some(new.clone());
            if changed && old.public() != new {
                notes.replaced_recipient = Some(old.public());
            }
        })?;
        Signer::new(context, &target, owner_key, None)?.announce_keys().await?;
        let retired = match given {
            None => context.promote_next(RECOVERY_KEY)?,
            Some(_) if context.recovery_key()?.is_some_and(|own| own.public() != new) => {
                context.retire(RECOVERY_KEY)?
            }
            Some(_) => None,
        };

        // This comes before the wait, which an impatient owner may interrupt.
        if context.recovery_key()?.is_some() {
            note(format_args!(
                "The new recovery key is {}. Move it offline.",
                context.path(RECOVERY_KEY).display()
            ));
        }
        let place = retired.map(|path| format!(", now {},", path.display())).unwrap_or_default();
        note(format_args!(
            "Keep the old key{place} for as long as you keep older backups. Take a new backup with `ctl backup create`."
        ));

        let behind = await_envelopes(&session, globals).await?;
        let json = json!({
            "changed": changed,
            "recovery_key": new,
            "nodes_behind": behind.iter().map(|node| json!({"id": node.id, "name": node.name})).collect::<Vec<_>>(),
        });
        globals.terminal.result(json, format_args!("The recovery key is now {new}."));
        if !behind.is_empty() {
            let names: Vec<_> = behind.iter().take(20).map(|node| node.name.as_str()).collect();
            warn(format_args!(
                "only the old key opens these nodes ({} in all) until each node is back and has written a new envelope: {}",
                behind.len(),
                names.join(", ")
            ));
        }
        Ok(())
    }
}

async fn trust(context: &Context, pin: Option<CaPin>, globals: &Globals) -> Result<Trust, Failure> {
    trust_for(context, pin.as_slice(), &[], globals).await?.ok_or_else(|| {
        Failure::invalid(format_args!(
            "context {} has no cluster yet; give its CA's pin with --ca-pin, from `hearthd status` on any node or from `ctl backup verify`",
            context.name
        ))
    })
}

/// A wrong key gives a wrong answer, which the cluster then refuses and records.
async fn answer(curator: &Connection, key: &RecoveryKey) -> Result<Vec<u8>, Status> {
    let question =
        curator.ownership().get_recovery_challenge(GetRecoveryChallengeRequest {}).await?;
    Ok(RecoveryChallenge::answer(&question.get_ref().challenge, key, &curator.binding)
        .unwrap_or(vec![0]))
}

/// A new key is thrown away only if it was made just now, and the cluster has said no to it.
fn check_reply<T>(
    reply: Result<T, Refusal>,
    context: &Context,
    key: &str,
    is_resumed: bool,
) -> Result<T, Failure> {
    match reply {
        Err(refusal) if refusal.reason == Reason::NotAllowed && !is_resumed => {
            context.discard_next(key).and(Err(refusal.into()))
        }
        Err(refusal) if refusal.reason == Reason::TimedOut => Err(Failure::new(
            refusal.reason,
            format!(
                "{refusal}. The cluster may have taken the new key; run this command again to finish"
            ),
        )),
        reply => Ok(reply?),
    }
}

/// Waits for the nodes that are connected, and returns all that have no envelope for the new key.
async fn await_envelopes(session: &Session, globals: &Globals) -> Result<Vec<Node>, Failure> {
    let mut wait = Wait::for_progress(globals.timeout, globals);
    loop {
        let mut behind = nodes::list(session, &Selector::default()).await?;
        behind.retain(|node| node.state == NodeState::Up.as_str() && !node.envelope_current);
        wait.note_left(behind.len());
        if behind.iter().all(|node| node.health != Health::Healthy.as_str()) || wait.is_over() {
            return Ok(behind);
        }
        wait.pause("the nodes are writing their envelopes").await;
    }
}
