use std::time::Duration;

use hearth_model::UserName;
use hearth_proto::convert::{
    bundle_to_wire, duration_to_wire, optional_duration_from_wire, time_to_wire,
};
use hearth_proto::v1::credential_service_server::CredentialService;
use hearth_proto::v1::user_service_server::UserService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Replies, Reply, reply};
use crate::audit::Target;
use crate::caller::{Caller, not_allowed};
use crate::gate::Authorized;
use crate::records::{Author, AuthorityRecord, UserRecord};
use crate::rules::credentials;
use crate::rules::users::{self, NewUser};
use crate::store::Txn;

const DEFAULT_TTL: Duration = Duration::from_hours(24);

#[tonic::async_trait]
impl UserService for Handlers {
    async fn invite_user(&self, request: Request<InviteUserRequest>) -> Reply<InviteUserResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let new = NewUser {
                name: asked.name.parse()?,
                role: asked.role.parse()?,
                secret: asked.secret.parse()?,
                ttl: optional_duration_from_wire(asked.ttl)?.unwrap_or(DEFAULT_TTL),
                certificate_lifetime: optional_duration_from_wire(asked.certificate_lifetime)?,
            };
            let invite = |txn: &mut Txn| users::invite(txn, &new, who.user()?.0, Timestamp::now());
            let user = self.audited(&who, Target::new(&new.name), invite).await?;
            Ok(InviteUserResponse { user: Some(view(&new.name, &user)) })
        })
        .await
    }

    type ListUsersStream = Replies<ListUsersResponse>;

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<Self::ListUsersStream> {
        reply(async {
            let users = self
                .store()
                .cached()
                .all::<UserRecord>()
                .map(|(name, user)| view(name, user))
                .collect();
            Ok(self.pages(Authorized::of(&request)?, users, |users| ListUsersResponse { users }))
        })
        .await
    }

    async fn revoke_user(&self, request: Request<RevokeUserRequest>) -> Reply<RevokeUserResponse> {
        reply(async {
            let (who, name) = (Authorized::of(&request)?, request.get_ref().name.parse()?);
            let revoke = |txn: &mut Txn| users::revoke(txn, &name, Timestamp::now());
            Ok(RevokeUserResponse {
                changed: self.audited(&who, Target::new(&name), revoke).await?,
            })
        })
        .await
    }

    async fn login(&self, request: Request<LoginRequest>) -> Reply<LoginResponse> {
        reply(async {
            let (name, secret) =
                (request.get_ref().name.parse()?, request.get_ref().secret.parse()?);
            let who = Authorized::of(&request)?.acting_as(&name);
            let login = |txn: &mut Txn| {
                users::login(txn, &name, &secret, who.caller().key()?, Timestamp::now())
            };
            let grant = self.audited(&who, Target::new(&name), login).await?;
            let state = self.store().cached();
            Ok(LoginResponse {
                certificate: grant.sign(&state)?.der().into(),
                ca_bundle: bundle_to_wire(&state.single::<AuthorityRecord>()?.bundle),
            })
        })
        .await
    }

    async fn renew_user_certificate(
        &self,
        request: Request<RenewUserCertificateRequest>,
    ) -> Reply<RenewUserCertificateResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let Caller::UserKey { name, key } = who.caller() else {
                return Err(not_allowed("the caller has proved no user's key"));
            };
            let grant = self
                .store()
                .transact(|txn| users::renew(txn, name, *key, Timestamp::now()))
                .await?;
            Ok(RenewUserCertificateResponse {
                certificate: grant.sign(&self.store().cached())?.der().into(),
            })
        })
        .await
    }
}

fn view(name: &UserName, user: &UserRecord) -> User {
    let state = match (user.revoked, user.key) {
        (Some(_), _) => "revoked",
        (_, Some(_)) => "active",
        _ if user.invitation_expires <= Timestamp::now() => "expired",
        _ => "invited",
    };
    let is_unused = user.revoked.is_none() && user.key.is_none();
    User {
        name: name.to_string(),
        role: user.role.to_string(),
        state: state.into(),
        invited: Some(time_to_wire(user.invited)),
        invited_by: user.invited_by.to_string(),
        invitation_expires: is_unused.then(|| time_to_wire(user.invitation_expires)),
        certificate_lifetime: user.certificate_lifetime().map(duration_to_wire),
    }
}

#[tonic::async_trait]
impl CredentialService for Handlers {
    type ListCredentialsStream = Replies<ListCredentialsResponse>;

    async fn list_credentials(
        &self,
        request: Request<ListCredentialsRequest>,
    ) -> Reply<Self::ListCredentialsStream> {
        reply(async {
            let (state, asked) = (self.store().cached(), &request.get_ref().user);
            let name: Option<UserName> = (!asked.is_empty()).then(|| asked.parse()).transpose()?;
            if let Some(name) = name.as_ref().filter(|name| **name != UserName::owner()) {
                users::find(&mut Txn::new(&state), name)?;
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
            Ok(self.pages(Authorized::of(&request)?, found.collect(), |credentials| {
                ListCredentialsResponse { credentials }
            }))
        })
        .await
    }

    async fn keep_credentials(
        &self,
        request: Request<KeepCredentialsRequest>,
    ) -> Reply<KeepCredentialsResponse> {
        reply(async {
            let (who, name) = (Authorized::of(&request)?, request.get_ref().user.parse()?);
            let keep = |txn: &mut Txn| credentials::keep(txn, &name);
            Ok(KeepCredentialsResponse {
                changed: self.audited(&who, Target::new(&name), keep).await?,
            })
        })
        .await
    }
}
