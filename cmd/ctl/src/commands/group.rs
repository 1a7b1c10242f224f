//! `ctl group`: what the identity provider's groups may do in the cluster.

use hearth_model::oidc::GroupName;
use hearth_model::{Rights, Selector};
use hearth_proto::v1::GroupGrant;
use hearth_terminal::{Failure, note};
use serde_json::{Value, json};

use crate::client::{Globals, Session};
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Give a role to everyone in a group, in place of the group's present grant
    Grant {
        /// The group, exactly as the provider's ID tokens have it
        group: GroupName,
        /// viewer, operator or admin; or for CI jobs, deployer or backup
        #[arg(long)]
        role: String,
        /// Limit the role to the nodes that match
        #[arg(short = 'l', long)]
        selector: Option<Selector>,
    },
    /// List the groups that have a role
    List,
    /// End a group's grant, at once
    Revoke { group: GroupName },
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Grant { group, role, selector } => {
                grant(&group, Rights::new(&role, selector.unwrap_or_default())?, globals).await
            }
            Self::List => list(globals).await,
            Self::Revoke { group } => revoke(&group, globals).await,
        }
    }
}

async fn grant(group: &GroupName, rights: Rights, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let config = call!(session, cluster.get_config, GetConfigRequest {})?.config;
    let (role, selector) = (rights.role_name().into(), rights.selector.to_string());
    let reply = call!(
        session,
        sso.grant_group,
        GrantGroupRequest { group: group.to_string(), role, selector }
    )?;
    let mut json = json(&reply.grant.unwrap_or_default());
    json["changed"] = reply.changed.into();
    globals.terminal.result(json, format_args!("The group {group} has the role {rights}."));
    if config.unwrap_or_default().oidc.get("oidc_issuer").is_none_or(String::is_empty) {
        note(
            "Single sign-on is off. To turn it on:  ctl cluster configure --set oidc_issuer=URL oidc_client_id=ID",
        );
    }
    Ok(())
}

async fn list(globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let grants = list!(session, sso.list_groups, ListGroupsRequest {}, grants)?;
    let rows = grants.iter().cloned().map(|one| {
        [
            one.group,
            one.role,
            one.selector,
            output::time(one.granted).unwrap_or_default(),
            one.granted_by,
        ]
    });
    let table = output::table(["GROUP", "ROLE", "SELECTOR", "GRANTED", "BY"], rows);
    globals.terminal.result(grants.iter().map(json).collect(), table);
    Ok(())
}

async fn revoke(group: &GroupName, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let reply = call!(session, sso.revoke_group, RevokeGroupRequest { group: group.to_string() })?;
    let text = match reply.changed {
        true => format!("The grant of the group {group} is revoked."),
        false => format!("The group {group} had no grant; see `ctl group list`."),
    };
    globals.terminal.result(json!({"changed": reply.changed, "group": group}), text);
    Ok(())
}

fn json(grant: &GroupGrant) -> Value {
    json!({
        "group": grant.group,
        "role": grant.role,
        "selector": output::or_null(&grant.selector),
        "granted": output::time(grant.granted),
        "granted_by": grant.granted_by,
    })
}
