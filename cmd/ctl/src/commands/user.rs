//! `ctl user`: inviting, listing and revoking users. `ctl login` is the other end of an invitation.

use std::path::PathBuf;
use std::time::Duration;

use hearth_model::{UserName, UserRole, format_duration, parse_duration};
use hearth_nodefile::Invitation;
use hearth_proto::convert::{duration_from_wire, duration_to_wire, list_from_wire};
use hearth_proto::v1::User;
use hearth_terminal::{Failure, note, shell_word, warn};
use serde_json::{Value, json};

use super::credentials;
use crate::client::{Globals, Session};
use crate::output::{self, OutFile};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write an invitation that one person can use once, with `ctl login`
    Invite(Invite),
    /// List the users, and those who are invited
    List,
    /// End a user's invitation, certificates and open streams, at once, and list what they made
    Revoke { name: UserName },
    /// List the credentials that a user has made or seen, which revoking the user does not end
    Credentials {
        name: UserName,
        /// Accept the credentials from before the user was revoked, so that `ctl doctor` stops listing them
        #[arg(long)]
        keep: bool,
    },
}

#[derive(clap::Args)]
pub struct Invite {
    name: UserName,
    /// viewer, operator or admin
    #[arg(long)]
    role: UserRole,
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
    /// How long the invitation lasts
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    ttl: Duration,
    /// A lifetime for the user's certificates that is shorter than the cluster's setting
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    certificate_lifetime: Option<Duration>,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Invite(invite) => return invite.execute(globals).await,
            Self::List => {
                let session = Session::open(globals).await?;
                let users = list!(session, users.list_users, ListUsersRequest {}, users)?;
                let header = ["NAME", "ROLE", "STATE", "INVITED", "BY", "INVITATION EXPIRES"];
                globals.terminal.result(
                    users.iter().map(json).collect(),
                    output::table(header, users.iter().map(row)),
                );
            }
            Self::Revoke { name } => return revoke(name, globals).await,
            Self::Credentials { name, keep: true } => return keep(name, globals).await,
            Self::Credentials { name, keep: false } => {
                let made = credentials::list(&Session::open(globals).await?, Some(&name)).await?;
                globals.terminal.result(credentials::json(&made), credentials::table(&made));
            }
        }
        Ok(())
    }
}

async fn revoke(name: UserName, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    // Whoever revokes themselves can list nothing afterwards.
    let mut own = None;
    if session.status().await?.user == name.as_str() {
        own = Some(credentials::list(&session, Some(&name)).await);
    }
    let changed =
        call!(session, users.revoke_user, RevokeUserRequest { name: name.to_string() })?.changed;
    let made = match own {
        Some(own) => own,
        None => credentials::list(&session, Some(&name)).await,
    };
    let mut text = format!("{name} is {}revoked.", if changed { "" } else { "already " });
    if let Some(made) = made.as_deref().ok().filter(|made| !made.is_empty()) {
        text += &format!(
            " These credentials, which {name} made or saw, stay valid:\n\n{}",
            credentials::table(made)
        );
    }
    let listed = made.as_deref().ok().map(credentials::json);
    globals.terminal.result(json!({"changed": changed, "name": name, "credentials": listed}), text);
    match made.as_deref() {
        Ok([]) => {}
        Ok(_) => note(format_args!(
            "\nEnd each credential that you do not trust. `ctl doctor` lists the rest until you run:  ctl user credentials {name} --keep"
        )),
        // The user is revoked all the same. A curator of an earlier release has no such list.
        Err(failure) => warn(format_args!(
            "credentials that {name} made or saw stay valid, and cannot be listed ({failure}); `ctl audit` shows \
             which to revoke or rotate"
        )),
    }
    Ok(())
}

async fn keep(name: UserName, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let user = name.to_string();
    let reply = call!(session, credentials.keep_credentials, KeepCredentialsRequest { user })?;
    globals.terminal.result(
        json!({"changed": reply.changed, "name": name}),
        format_args!("The credentials that {name} made before being revoked are kept."),
    );
    Ok(())
}

impl Invite {
    async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let out = OutFile::check(&self.out, self.force)?;
        let session = Session::open(globals).await?;
        let (status, secret) = (session.status().await?, hearth_pki::generate_token());
        let reply = call!(
            session,
            users.invite_user,
            InviteUserRequest {
                name: self.name.to_string(),
                role: self.role.to_string(),
                secret: secret.expose().into(),
                ttl: Some(duration_to_wire(self.ttl)),
                certificate_lifetime: self.certificate_lifetime.map(duration_to_wire),
            }
        )?;
        // People often reach the cluster by another address than its nodes do.
        let mut endpoints = list_from_wire(&status.endpoints)?;
        let own = session.context().notes()?.endpoints;
        endpoints.extend(
            own.into_iter().filter(|address| !status.endpoints.contains(&address.to_string())),
        );
        endpoints.truncate(hearth_model::Address::MAX_LISTED);
        out.write(
            Invitation::new(self.name.clone(), endpoints, list_from_wire(&status.ca_pins)?, secret)
                .to_toml()
                .as_bytes(),
        )?;
        let (user, path) = (reply.user.unwrap_or_default(), self.out.display());
        let mut json = json(&user);
        (json["changed"], json["out"]) = (true.into(), path.to_string().into());
        let expires = output::time(user.invitation_expires).unwrap_or_default();
        globals.terminal.result(
            json,
            format_args!(
                "Wrote {path}, which makes {} {} once, until {expires}.",
                self.name,
                with_article(self.role)
            ),
        );
        note(format_args!(
            "Send the file privately. On the user's computer:  ctl login {}",
            shell_word(path)
        ));
        Ok(())
    }
}

fn with_article(role: UserRole) -> String {
    format!("{} {role}", if role == UserRole::Viewer { "a" } else { "an" })
}

fn json(user: &User) -> Value {
    json!({
        "name": user.name,
        "role": user.role,
        "state": user.state,
        "invited": output::time(user.invited),
        "invited_by": user.invited_by,
        "invitation_expires": output::time(user.invitation_expires),
        "certificate_lifetime": duration_from_wire(user.certificate_lifetime).ok().map(format_duration),
    })
}

fn row(user: &User) -> [String; 6] {
    let [invited, expires] =
        [user.invited, user.invitation_expires].map(|time| output::time(time).unwrap_or_default());
    [
        user.name.clone(),
        user.role.clone(),
        user.state.clone(),
        invited,
        user.invited_by.clone(),
        expires,
    ]
}
