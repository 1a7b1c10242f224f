//! A job that has no context, and only an invitation in a variable.
//!
//! Its key is derived from the invitation, so every run logs in as the same user. That key is never written. The
//! certificates go to a temporary context.

use std::sync::Mutex;

use hearth_nodefile::Invitation;
use hearth_pki::PrivateKey;
use hearth_terminal::Failure;
use tempfile::TempDir;

use super::{Context, ContextName};

const VARIABLE: &str = "HEARTH_INVITATION";

static JOB: Mutex<Option<(TempDir, Invitation)>> = Mutex::new(None);

/// `None` unless the variable is set.
pub fn context() -> Result<Option<(Context, Invitation)>, Failure> {
    let mut job = JOB.lock().map_err(Failure::failed)?;
    if let Some(text) = std::env::var_os(VARIABLE).filter(|text| !text.is_empty() && job.is_none())
    {
        let invitation = Invitation::parse(text.as_encoded_bytes()).map_err(|error| {
            Failure::invalid(format!("{VARIABLE} must have the text of an invitation: {error}"))
        })?;
        let dir = tempfile::tempdir().map_err(|error| {
            Failure::failed(format!("cannot make a temporary directory: {error}"))
        })?;
        *job = Some((dir, invitation));
    }
    Ok(job.as_ref().map(|(dir, invitation)| {
        (Context { name: ContextName::default(), dir: dir.path().into() }, invitation.clone())
    }))
}

/// Whether this is the job's temporary context.
pub fn owns(context: &Context) -> bool {
    key_of(context).is_some()
}

pub(super) fn key_of(context: &Context) -> Option<PrivateKey> {
    let job = JOB.lock().ok()?;
    let (_, invitation) = job.as_ref().filter(|(dir, _)| dir.path() == context.dir)?;
    Some(hearth_pki::invitation_key(&invitation.secret))
}

pub fn clean_up() {
    drop(JOB.lock().map(|mut job| job.take()));
}
