//! Users: invitations, logins and revocations, and the credentials that a user leaves behind.

use std::time::Duration;

use hearth_model::{Rights, Selector, UserName};
use hearth_proto::convert::{
    bundle_to_wire, duration_to_wire, optional_duration_from_wire, time_to_wire,
};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::auth::Caller;
use crate::records::{Author, AuthorityRecord, UserRecord};
use crate::rules::users::{self, NewUser};
use crate::rules::{credentials, not_allowed, sso};
use crate::store::Txn;

const DEFAULT_TTL: Duration = Duration::from_hours(24);

serve! { user_service_server::UserService:
    invite_user(InviteUserRequest) -> InviteUserResponse;
    list_users(ListUsersRequest) -> ListUsersResponse as ListUsersStream;
    revoke_user(RevokeUserRequest) -> RevokeUserResponse;
    login(LoginRequest) -> LoginResponse;
    renew_user_certificate(RenewUserCertificateRequest) -> RenewUserCertificateResponse;
}

async fn invite_user(call: Call, asked: InviteUserRequest) -> Reply<InviteUserResponse> {
    let rights = Rights::new(&asked.role, Selector::default())?;
    Ok(InviteUserResponse { user: Some(invite(call, asked, Some(rights)).await?) })
}

async fn invite(call: Call, asked: InviteUserRequest, rights: Option<Rights>) -> Reply<User> {
    let new = NewUser {
        name: asked.name.parse()?,
        rights,
        secret: asked.secret.parse()?,
        ttl: optional_duration_from_wire(asked.ttl)?.unwrap_or(DEFAULT_TTL),
        certificate_lifetime: optional_duration_from_wire(asked.certificate_lifetime)?,
    };
    let invite = |txn: &mut Txn| users::invite(txn, &new, call.who.user()?.0, Timestamp::now());
    let user = call.audited(Target::new(&new.name), invite).await?;
    Ok(view(&new.name, &user))
}

async fn list_users(call: Call, _: ListUsersRequest) -> StreamReply<ListUsersResponse> {
    let state = call.store.cached();
    let invited = state.all::<UserRecord>().map(|(name, user)| view(name, user));
    let users = invited.chain(super::sso::users(&state)).collect();
    call.pages(users, |users| ListUsersResponse { users })
}

async fn revoke_user(call: Call, asked: RevokeUserRequest) -> Reply<RevokeUserResponse> {
    let name = asked.name.parse()?;
    let revoke = |txn: &mut Txn| users::revoke(txn, &name, Timestamp::now());
    Ok(RevokeUserResponse { changed: call.audited(Target::new(&name), revoke).await? })
}

async fn login(mut call: Call, asked: LoginRequest) -> Reply<LoginResponse> {
    let (name, secret) = (asked.name.parse()?, asked.secret.parse()?);
    call.who.act_as(&name);
    let login = |txn: &mut Txn| {
        users::login(txn, &name, &secret, call.who.caller().key()?, Timestamp::now())
    };
    let grant = call.audited(Target::new(&name), login).await?;
    let state = call.store.cached();
    Ok(LoginResponse {
        certificate: grant.sign(&state)?.der().into(),
        ca_bundle: bundle_to_wire(&state.single::<AuthorityRecord>()?.bundle),
    })
}

async fn renew_user_certificate(
    call: Call,
    _: RenewUserCertificateRequest,
) -> Reply<RenewUserCertificateResponse> {
    let Caller::UserKey { name, key } = call.who.caller() else {
        return Err(not_allowed("the caller has proved no user's key"));
    };
    let grant = call.store.transact(|txn| users::renew(txn, name, *key, Timestamp::now())).await?;
    Ok(RenewUserCertificateResponse { certificate: grant.sign(&call.store.cached())?.der().into() })
}

fn view(name: &UserName, user: &UserRecord) -> User {
    let state = match (user.revoked, user.has_logged_in()) {
        (Some(_), _) => "revoked",
        (_, true) => "active",
        _ if user.invitation_expires <= Timestamp::now() => "expired",
        _ => "invited",
    };
    let is_unused = user.revoked.is_none() && user.key.is_none();
    User {
        name: name.to_string(),
        role: user.rights.role_name().into(),
        selector: user.rights.selector.to_string(),
        computers: user.keys().count() as u32,
        state: state.into(),
        invited: Some(time_to_wire(user.invited)),
        invited_by: user.invited_by.to_string(),
        invitation_expires: is_unused.then(|| time_to_wire(user.invitation_expires)),
        certificate_lifetime: user.certificate_lifetime().map(duration_to_wire),
        ..Default::default()
    }
}

serve! { right_service_server::RightService:
    invite_with_rights(InviteWithRightsRequest) -> InviteWithRightsResponse;
    set_rights(SetRightsRequest) -> SetRightsResponse;
}

async fn invite_with_rights(
    call: Call,
    asked: InviteWithRightsRequest,
) -> Reply<InviteWithRightsResponse> {
    let (request, selector) = (asked.request.unwrap_or_default(), asked.selector.parse()?);
    let rights =
        (!asked.another_computer).then(|| Rights::new(&request.role, selector)).transpose()?;
    Ok(InviteWithRightsResponse { user: Some(invite(call, request, rights).await?) })
}

async fn set_rights(call: Call, asked: SetRightsRequest) -> Reply<SetRightsResponse> {
    let (name, selector) =
        (asked.name.parse()?, asked.selector.map(|text| text.parse()).transpose()?);
    let set =
        |txn: &mut Txn| users::set_rights(txn, &name, asked.role.as_deref(), selector.as_ref());
    let (changed, user) = call.audited(Target::new(&name), set).await?;
    Ok(SetRightsResponse { changed, user: Some(view(&name, &user)) })
}

serve! { credential_service_server::CredentialService:
    list_credentials(ListCredentialsRequest) -> ListCredentialsResponse as ListCredentialsStream;
    keep_credentials(KeepCredentialsRequest) -> KeepCredentialsResponse;
}

async fn list_credentials(
    call: Call,
    asked: ListCredentialsRequest,
) -> StreamReply<ListCredentialsResponse> {
    let (state, asked) = (call.store.cached(), &asked.user);
    let name: Option<UserName> = (!asked.is_empty()).then(|| asked.parse()).transpose()?;
    match name.as_ref().filter(|name| **name != UserName::owner()) {
        Some(name) if name.is_sso() => _ = sso::find(&mut Txn::new(&state), name)?,
        Some(name) => _ = users::find(&mut Txn::new(&state), name)?,
        None => {}
    }
    let wanted = |author: &Author| match &name {
        Some(name) => author.user == *name,
        None => credentials::needs_review(&state, author),
    };
    let found = credentials::list(&state, wanted, Timestamp::now());
    let found = found.into_iter().map(|one| UserCredential {
        user: one.author.user.to_string(),
        kind: one.kind.as_str().into(),
        id: one.id,
        detail: one.detail,
    });
    call.pages(found.collect(), |credentials| ListCredentialsResponse { credentials })
}

async fn keep_credentials(
    call: Call,
    asked: KeepCredentialsRequest,
) -> Reply<KeepCredentialsResponse> {
    let name = asked.user.parse()?;
    let keep = |txn: &mut Txn| credentials::keep(txn, &name);
    Ok(KeepCredentialsResponse { changed: call.audited(Target::new(&name), keep).await? })
}
