//! `ctl login`. The certificate is on disk before the invitation is removed, so a login that is interrupted can be repeated.

use std::path::{Path, PathBuf};

use hearth_model::{CaPin, Reason, printable};
use hearth_nodefile::Invitation;
use hearth_terminal::{Failure, note, warn};
use serde_json::json;

use crate::client::context::Contexts;
use crate::client::login::log_in;
use crate::client::{Globals, Session, sso};

#[derive(clap::Args)]
#[command(override_usage = "ctl login [OPTIONS] <FILE>\n       ctl login --sso [OPTIONS]")]
pub struct Login {
    /// The invitation, from `ctl user invite`; it is removed afterwards
    #[arg(required_unless_present = "sso", conflicts_with_all = ["sso", "ca_pin", "id_token"])]
    file: Option<PathBuf>,
    /// Log in through the cluster's identity provider, by confirming a code in a browser
    #[arg(long)]
    sso: bool,
    /// With --sso, the CA's pin from `ctl cluster status`; needed the first time, as is --endpoint
    #[arg(long, value_name = "PIN", requires = "sso")]
    ca_pin: Option<CaPin>,
    /// With --sso, use the ID token in this file, and no browser; each renewal reads the file again
    #[arg(long, value_name = "FILE", requires = "sso")]
    id_token: Option<PathBuf>,
}

impl Login {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let invitation =
            self.file.as_deref().map(Invitation::load).transpose().map_err(Failure::invalid)?;
        let contexts = Contexts::find()?;
        // With no pin, this can only be a repeat of an earlier login.
        let repeated = contexts.chosen(None).ok().filter(|current| {
            self.sso && self.ca_pin.is_none() && globals.context.is_none() && sso::is_used(current)
        });
        let context =
            repeated.unwrap_or_else(|| contexts.get(globals.context.clone().unwrap_or_default()));
        if context.owner_key()?.is_some() {
            let message = format!(
                "context {} is an owner's, and its keys are never replaced; log in with --context NAME",
                context.name
            );
            return Err(Failure::new(Reason::Conflict, message));
        }
        match &invitation {
            Some(invitation) => log_in(&context, invitation, globals).await?,
            None => {
                Box::pin(sso::log_in(&context, self.ca_pin, self.id_token.as_deref(), globals))
                    .await?
            }
        }
        contexts.adopt(&context, globals.context.is_some())?;
        if let Some(file) = &self.file {
            remove_invitation(file);
        }

        let globals = Globals { context: Some(context.name.clone()), ..globals.clone() };
        let status = Session::open(&globals).await?.status().await?;
        let (user, role, name) = (printable(&status.user), &status.user_role, &context.name);
        let json = json!({"changed": true, "context": name.to_string(), "name": user, "role": role, "cluster_id": status.cluster_id});
        globals.terminal.result(json, format_args!("You are {user} ({role}), in context {name}."));
        if contexts.current()? != *name {
            note(format_args!("To make this context the current one:  ctl context use {name}"));
        }
        Ok(())
    }
}

fn remove_invitation(given: &Path) {
    // A pipe is not ours to remove, and holds nothing any more.
    if let Some(file) =
        given.canonicalize().ok().filter(|file| file.is_file() && !given.starts_with("/dev"))
        && let Err(error) = hearth_files::remove(&file).and_then(|_| hearth_files::remove(given))
    {
        warn(format_args!("the invitation is used up, but its file could not be removed: {error}"));
    }
}
