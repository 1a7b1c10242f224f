//! `ctl user`: inviting, listing and revoking users. `ctl login` is the other end of an invitation.

use std::path::PathBuf;
use std::time::Duration;

use hearth_model::{Rights, Selector, UserName, format_duration, parse_duration, printable};
use hearth_nodefile::Invitation;
use hearth_proto::convert::{duration_from_wire, duration_to_wire, list_from_wire};
use hearth_proto::v1::{InviteUserRequest, User};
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
    /// Change a user's role or selector, with no new invitation
    #[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
    Set {
        name: UserName,
        /// viewer, operator, admin, deployer or backup
        #[arg(long, group = "change")]
        role: Option<String>,
        /// Limit the role to the nodes that match; '' ends the limit
        #[arg(short = 'l', long, group = "change")]
        selector: Option<Selector>,
    },
    /// End a user's invitation, certificates and open streams, at once, and list what they made
    Revoke {
        name: UserName,
        /// Also end their open invitations, tokens and Hosts, and rotate the registrations that they have seen
        #[arg(long)]
        with_credentials: bool,
    },
    /// Let someone who was revoked log in by single sign-on again
    Readmit { name: UserName },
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
    /// viewer, operator or admin; or for a CI job, deployer or backup
    #[arg(long, required_unless_present = "another_computer")]
    role: Option<String>,
    /// Limit the role to the nodes that match
    #[arg(short = 'l', long)]
    selector: Option<Selector>,
    /// For a user who has logged in, and who keeps their role and their other computers
    #[arg(long, conflicts_with_all = ["role", "selector", "certificate_lifetime"])]
    another_computer: bool,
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
                let header =
                    ["NAME", "ROLE", "STATE", "INVITED", "BY", "INVITATION EXPIRES", "SELECTOR"];
                globals.terminal.result(
                    users.iter().map(json).collect(),
                    output::table(header, users.iter().map(row)),
                );
            }
            Self::Set { name, role, selector } => {
                let (session, selector) =
                    (Session::open(globals).await?, selector.map(|one| one.to_string()));
                let reply = call!(
                    session,
                    rights.set_rights,
                    SetRightsRequest { name: name.to_string(), role, selector }
                )?;
                let user = reply.user.unwrap_or_default();
                let mut json = json(&user);
                json["changed"] = reply.changed.into();
                globals
                    .terminal
                    .result(json, format_args!("{name} has the role {}.", describe(&user)));
            }
            Self::Revoke { name, with_credentials } => {
                return revoke(name, with_credentials, globals).await;
            }
            Self::Readmit { name } => return readmit(name, globals).await,
            Self::Credentials { name, keep: true } => return keep(name, globals).await,
            Self::Credentials { name, keep: false } => {
                let made = credentials::list(&Session::open(globals).await?, Some(&name)).await?;
                globals.terminal.result(credentials::json(&made), credentials::table(&made));
            }
        }
        Ok(())
    }
}

async fn revoke(name: UserName, with_credentials: bool, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let is_self = session.status().await?.user == name.as_str();
    let end = async || match with_credentials {
        true => credentials::end(&session, &name, is_self).await,
        false => Ok(Vec::new()),
    };
    // Whoever revokes themselves can do nothing afterwards. Anyone else goes first, so that they can make no more.
    let (mut own, mut ended) = (None, Vec::new());
    if is_self {
        ended = end().await?;
        own = Some(credentials::list(&session, Some(&name)).await);
    }
    let changed =
        call!(session, users.revoke_user, RevokeUserRequest { name: name.to_string() })?.changed;
    let made = match own {
        Some(own) => own,
        None => {
            ended = end().await?;
            credentials::list(&session, Some(&name)).await
        }
    };
    let mut text = format!("{name} is {}revoked.", if changed { "" } else { "already " });
    if !ended.is_empty() {
        let list = ended.iter().map(|one| format!("{} {}", one.kind, one.id));
        text += &printable(&format!(" Ended: {}.", list.collect::<Vec<_>>().join(", ")));
    }
    if let Some(made) = made.as_deref().ok().filter(|made| !made.is_empty()) {
        text += &format!(
            " These credentials, which {name} made or saw, stay valid:\n\n{}",
            credentials::table(made)
        );
    }
    let listed = made.as_deref().ok().map(credentials::json);
    globals.terminal.result(json!({"changed": changed || !ended.is_empty(), "name": name, "credentials": listed, "ended": credentials::json(&ended)}), text);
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

async fn readmit(name: UserName, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let reply = call!(session, sso.readmit_user, ReadmitUserRequest { name: name.to_string() })?;
    globals.terminal.result(
        json!({"changed": reply.changed, "name": name}),
        format_args!("{name} may log in by single sign-on, if one of their groups has a role."),
    );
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
        let selector = self.selector.unwrap_or_default();
        let rights = self.role.map(|role| Rights::new(&role, selector.clone())).transpose()?;
        let out = OutFile::check(&self.out, self.force)?;
        let session = Session::open(globals).await?;
        let (status, secret) = (session.status().await?, hearth_pki::generate_token());
        let request = InviteUserRequest {
            name: self.name.to_string(),
            role: rights.as_ref().map(Rights::role_name).unwrap_or_default().into(),
            secret: secret.expose().into(),
            ttl: Some(duration_to_wire(self.ttl)),
            certificate_lifetime: self.certificate_lifetime.map(duration_to_wire),
        };
        // A curator of an earlier release has only the first call.
        let user = if rights.as_ref().is_some_and(Rights::is_plain) {
            call!(session, users.invite_user, InviteUserRequest { ..request })?.user
        } else {
            let (request, selector, another_computer) =
                (Some(request), selector.to_string(), self.another_computer);
            call!(
                session,
                rights.invite_with_rights,
                InviteWithRightsRequest { request, selector, another_computer }
            )?
            .user
        };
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
        let (user, path) = (user.unwrap_or_default(), self.out.display());
        let mut json = json(&user);
        (json["changed"], json["out"]) = (true.into(), path.to_string().into());
        let expires = output::time(user.invitation_expires).unwrap_or_default();
        globals.terminal.result(
            json,
            format_args!(
                "Wrote {path}, which lets {} in once, with the role {}, until {expires}.",
                self.name,
                describe(&user)
            ),
        );
        if rights.is_some_and(|rights| rights.machine_role.is_some()) {
            note(
                "Give the job the file's text in the variable HEARTH_INVITATION, and run the job once before that time.",
            );
        } else {
            note(format_args!(
                "Send the file privately. On the user's computer:  ctl login {}",
                shell_word(path)
            ));
        }
        Ok(())
    }
}

fn describe(user: &User) -> String {
    let limit = output::or_null(&user.selector).map(|selector| format!(" for {selector}"));
    printable(&format!("{}{}", user.role, limit.unwrap_or_default()))
}

fn json(user: &User) -> Value {
    json!({
        "name": user.name,
        "role": user.role,
        "selector": output::or_null(&user.selector),
        "computers": user.computers,
        "state": user.state,
        "invited": output::time(user.invited),
        "invited_by": user.invited_by,
        "invitation_expires": output::time(user.invitation_expires),
        "certificate_lifetime": duration_from_wire(user.certificate_lifetime).ok().map(format_duration),
        "sso": output::or_null(&user.issuer).map(|issuer| json!({"issuer": issuer, "subject": user.subject, "groups": user.groups})),
    })
}

fn row(user: &User) -> [String; 7] {
    let [invited, expires] =
        [user.invited, user.invitation_expires].map(|time| output::time(time).unwrap_or_default());
    [
        user.name.clone(),
        user.role.clone(),
        user.state.clone(),
        invited,
        user.invited_by.clone(),
        expires,
        user.selector.clone(),
    ]
}
