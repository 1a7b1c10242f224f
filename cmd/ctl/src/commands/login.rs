//! `ctl login`. The key is on disk before the invitation is spent on it, and the certificate before the
//! invitation is removed, so a login that is interrupted can be repeated.

use std::path::PathBuf;

use hearth_model::Reason;
use hearth_nodefile::Invitation;
use hearth_pki::Certificate;
use hearth_pki::tls::Trust;
use hearth_proto::convert::bundle_from_wire;
use hearth_terminal::{Failure, note, warn};
use serde_json::json;

use crate::client::context::{CLIENT_KEY, Contexts};
use crate::client::dial::{Curators, target};
use crate::client::{Globals, Session};

#[derive(clap::Args)]
pub struct Login {
    /// The invitation, from `ctl user invite`
    file: PathBuf,
}

impl Login {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let invitation = Invitation::load(&self.file).map_err(Failure::invalid)?;
        let contexts = Contexts::find()?;
        let context = contexts.get(globals.context.clone().unwrap_or_default());
        if context.owner_key()?.is_some() {
            let message = format!(
                "context {} is an owner's, and its keys are never replaced; log in with --context NAME",
                context.name
            );
            return Err(Failure::new(Reason::Conflict, message));
        }
        let trust = match context.cas()? {
            Some(cas) if cas.pins().iter().any(|pin| invitation.ca_pins.contains(pin)) => {
                Trust::Bundle(cas)
            }
            Some(_) => return Err(context.has_other_ca()),
            None => Trust::Pins(invitation.ca_pins.clone()),
        };
        let mut target = target(globals, &context.notes()?, trust);
        target.endpoints.extend(invitation.endpoints.iter().cloned());
        let login = async || -> Result<_, Failure> {
            let curators = Curators::new(&target, Some(&context.client_key_or_new()?))?;
            let (name, secret) = (invitation.user.to_string(), invitation.secret.expose().into());
            Ok(call!(curators, users.login, LoginRequest { name, secret })?)
        };
        let _lock = context.lock()?;
        let reply = match login().await {
            // The context's key is that of a user who was revoked, and is of no more use.
            Err(failure) if failure.reason() == Reason::Revoked => {
                context.retire(CLIENT_KEY)?;
                login().await?
            }
            reply => reply?,
        };

        let cas = bundle_from_wire(&reply.ca_bundle)?;
        context.note_endpoints(&[globals.endpoint.as_slice(), &invitation.endpoints].concat())?;
        context.cas_or(&cas)?;
        context.save_client_certificate(&Certificate::try_from(reply.certificate.as_slice())?)?;
        contexts.adopt(&context, globals.context.is_some())?;
        // A pipe is not ours to remove, and holds nothing any more.
        if let Some(file) = self
            .file
            .canonicalize()
            .ok()
            .filter(|file| file.is_file() && !self.file.starts_with("/dev"))
            && let Err(error) =
                hearth_files::remove(&file).and_then(|_| hearth_files::remove(&self.file))
        {
            warn(format_args!(
                "the invitation is used up, but its file could not be removed: {error}"
            ));
        }

        let globals = Globals { context: Some(context.name.clone()), ..globals.clone() };
        let status = Session::open(&globals).await?.status().await?;
        let (user, role, name) = (&invitation.user, &status.user_role, &context.name);
        let json = json!({"changed": true, "context": name.to_string(), "name": user, "role": role, "cluster_id": status.cluster_id});
        globals.terminal.result(json, format_args!("You are {user} ({role}), in context {name}."));
        if contexts.current()? != *name {
            note(format_args!("To make this context the current one:  ctl context use {name}"));
        }
        Ok(())
    }
}
