//! `ctl login`. The certificate is on disk before the invitation is removed, so a login that is interrupted can be repeated.

use std::path::PathBuf;

use hearth_model::Reason;
use hearth_nodefile::Invitation;
use hearth_terminal::{Failure, note, warn};
use serde_json::json;

use crate::client::context::Contexts;
use crate::client::login::log_in;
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
        log_in(&context, &invitation, globals).await?;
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
