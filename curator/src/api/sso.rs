//! Single sign-on: logging in with an ID token, and the grants of the provider's groups.

use hearth_model::oidc::{GroupName, OidcConfig};
use hearth_model::{Reason, Refusal, Rights, UserName};
use hearth_proto::convert::{bundle_to_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::{AuditEvent, Target};
use crate::auth::Caller;
use crate::records::{self, AuthorityRecord, SsoUserRecord};
use crate::rules::{groups, sso};
use crate::store::{State, Txn};

serve! { sso_service_server::SsoService:
    get_sso_provider(GetSsoProviderRequest) -> GetSsoProviderResponse;
    login_with_sso(LoginWithSsoRequest) -> LoginWithSsoResponse;
    readmit_user(ReadmitUserRequest) -> ReadmitUserResponse;
    grant_group(GrantGroupRequest) -> GrantGroupResponse;
    list_groups(ListGroupsRequest) -> ListGroupsResponse as ListGroupsStream;
    revoke_group(RevokeGroupRequest) -> RevokeGroupResponse;
}

async fn get_sso_provider(call: Call, _: GetSsoProviderRequest) -> Reply<GetSsoProviderResponse> {
    let OidcConfig { issuer, client_id, scopes, ca, .. } = config_for_login(&call).await?;
    let scopes = list_to_wire(scopes.split_whitespace());
    Ok(GetSsoProviderResponse { issuer, client_id, scopes, ca })
}

async fn login_with_sso(call: Call, asked: LoginWithSsoRequest) -> Reply<LoginWithSsoResponse> {
    let (config, key) = (config_for_login(&call).await?, call.who.caller().key()?);
    let identity = call.auth.id_tokens.verify(&config, &asked.id_token, Timestamp::now()).await?;
    let login = |txn: &mut Txn| {
        call.who.set_target(&Target::new(sso::name_of(txn, &config.issuer, &identity)?));
        let (name, grant) = sso::login(txn, &config, &identity, key, Timestamp::now())?;
        // Not `Call::audited`: the person's name is known only within the transaction.
        if txn.has_writes() {
            let event = AuditEvent { actor: name.to_string(), ..call.who.event().clone() };
            event.record(txn, &Target::new(name));
        }
        Ok(grant)
    };
    let grant = call.store.transact(login).await??;
    let state = call.store.cached();
    Ok(LoginWithSsoResponse {
        certificate: grant.sign(&state)?.der().into(),
        ca_bundle: bundle_to_wire(&state.single::<AuthorityRecord>()?.bundle),
    })
}

async fn config_for_login(call: &Call) -> Reply<OidcConfig> {
    if let Caller::UserKey { name, .. } = call.who.caller() {
        let message =
            format!("this context's key belongs to {name}; log in with another --context");
        return Err(Refusal::new(Reason::Conflict, message));
    }
    call.store.transact(|txn| sso::config(txn).cloned()).await
}

async fn readmit_user(call: Call, asked: ReadmitUserRequest) -> Reply<ReadmitUserResponse> {
    let name = asked.name.parse()?;
    let readmit = |txn: &mut Txn| sso::readmit(txn, &name, Timestamp::now());
    Ok(ReadmitUserResponse { changed: call.audited(Target::new(&name), readmit).await? })
}

async fn grant_group(call: Call, asked: GrantGroupRequest) -> Reply<GrantGroupResponse> {
    let (group, rights) =
        (asked.group.parse()?, Rights::new(&asked.role, asked.selector.parse()?)?);
    let grant = |txn: &mut Txn| groups::grant(txn, &group, &rights, Timestamp::now());
    let (changed, grant) = call.audited(Target::new(&group), grant).await?;
    Ok(GrantGroupResponse { changed, grant: Some(grant_view(&group, &grant)) })
}

async fn list_groups(call: Call, _: ListGroupsRequest) -> StreamReply<ListGroupsResponse> {
    let state = call.store.cached();
    let grants = groups::list(&state).map(|(group, grant)| grant_view(group, grant)).collect();
    call.pages(grants, |grants| ListGroupsResponse { grants })
}

async fn revoke_group(call: Call, asked: RevokeGroupRequest) -> Reply<RevokeGroupResponse> {
    let group = asked.group.parse()?;
    let revoke = |txn: &mut Txn| Ok(groups::revoke(txn, &group));
    Ok(RevokeGroupResponse { changed: call.audited(Target::new(&group), revoke).await? })
}

fn grant_view(group: &GroupName, grant: &records::GroupGrant) -> GroupGrant {
    GroupGrant {
        group: group.to_string(),
        role: grant.rights.role_name().into(),
        selector: grant.rights.selector.to_string(),
        granted: Some(time_to_wire(grant.granted)),
        granted_by: grant.made_by.user.to_string(),
    }
}

/// The people who have logged in through the provider, for the list of users.
pub(super) fn users(state: &State) -> impl Iterator<Item = User> {
    state.all::<SsoUserRecord>().map(|(name, user)| user_view(state, name, user))
}

fn user_view(state: &State, name: &UserName, user: &SsoUserRecord) -> User {
    let view = User {
        name: name.to_string(),
        state: if user.revoked.is_some() { "revoked" } else { "no-grant" }.into(),
        invited: Some(time_to_wire(user.admitted)),
        issuer: user.issuer.clone(),
        subject: user.subject.clone(),
        groups: list_to_wire(&user.membership.groups),
        ..Default::default()
    };
    let Ok((group, rights)) = sso::present_grant(state, name, user) else { return view };
    User {
        state: "active".into(),
        role: rights.role_name().into(),
        selector: rights.selector.to_string(),
        invited_by: format!("group:{group}"),
        ..view
    }
}
