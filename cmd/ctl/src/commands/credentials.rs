//! The credentials that outlive a user, for `ctl user` and `ctl doctor`.

use hearth_model::UserName;
use hearth_proto::v1::UserCredential;
use hearth_terminal::{Failure, shell_word};
use serde_json::{Value, json};

use crate::client::Session;
use crate::output;

/// One user's, or with no name those of revoked users that no admin has chosen to keep.
pub async fn list(
    session: &Session,
    user: Option<&UserName>,
) -> Result<Vec<UserCredential>, Failure> {
    let user = user.map(ToString::to_string).unwrap_or_default();
    list!(session, credentials.list_credentials, ListCredentialsRequest { user }, credentials)
}

/// Ends a user's open invitations, tokens, Hosts and JWTs, and returns them. Ending any other kind could lock someone out.
pub async fn end(
    session: &Session,
    user: &UserName,
    is_self: bool,
) -> Result<Vec<UserCredential>, Failure> {
    let mut ended = Vec::new();
    // These admit no one any more, and their nodes need the ranges.
    let mut in_use = super::host::list(session).await?;
    in_use.retain(|host| !host.node_state.is_empty() && !host.pod_cidrs.is_empty());
    for credential in list(session, Some(user)).await? {
        let name = credential.id.clone();
        match credential.kind.as_str() {
            "invitation" => drop(call!(session, users.revoke_user, RevokeUserRequest { name })?),
            "token" => drop(call!(session, tokens.revoke_token, RevokeTokenRequest { id: name })?),
            "host" if in_use.iter().all(|host| host.name != name) => {
                call!(session, hosts.delete_host, DeleteHostRequest { name })?;
            }
            // Whoever rotates it is given the new JWT.
            "registration" if !is_self => drop(call!(
                session,
                registrations.rotate_registration,
                RotateRegistrationRequest { name, ..Default::default() }
            )?),
            _ => continue,
        }
        ended.push(credential);
    }
    Ok(ended)
}

/// The command that ends it, unless its kind is from a later release.
pub fn command(credential: &UserCredential) -> Option<String> {
    let verb = match credential.kind.as_str() {
        "invitation" | "user" => "user revoke",
        "token" => "token revoke",
        "registration" => "registration rotate",
        "host" => "host delete",
        "trust" => "attestation trust remove",
        "permit" => "node reseal --cancel",
        "group" => "group revoke",
        _ => return None,
    };
    let end_of_flags = if credential.id.starts_with('-') { "-- " } else { "" };
    Some(format!("ctl {verb} {end_of_flags}{}", shell_word(&credential.id)))
}

pub fn json(credentials: &[UserCredential]) -> Value {
    let one = |one: &UserCredential| json!({"user": one.user, "kind": one.kind, "id": one.id, "detail": one.detail, "command": command(one)});
    credentials.iter().map(one).collect()
}

pub fn table(credentials: &[UserCredential]) -> String {
    let row = |one: &UserCredential| {
        [one.kind.clone(), one.id.clone(), command(one).unwrap_or_default(), one.detail.clone()]
    };
    output::table_sparing(
        ["KIND", "ID", "TO END IT", "DETAIL"],
        credentials.iter().map(row),
        &["DETAIL"],
    )
}
