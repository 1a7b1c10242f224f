//! Registrations. An answer that has a JWT leaves a record of who has seen it.

use hearth_model::{RegistrationName, TokenTerms};
use hearth_proto::convert::{
    list_to_wire, optional_duration_from_wire, policy_from_wire, time_to_wire,
};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::{AuthorityRecord, RegistrationRecord};
use crate::rules::registrations::{self, NewRegistration, Reissue};
use crate::rules::resource::{self, Applied};
use crate::rules::scope;
use crate::store::{State, Txn};

serve! { registration_service_server::RegistrationService:
    create_registration(CreateRegistrationRequest) -> CreateRegistrationResponse;
    list_registrations(ListRegistrationsRequest) -> ListRegistrationsResponse as ListRegistrationsStream;
    get_registration(GetRegistrationRequest) -> GetRegistrationResponse;
    renew_registration(RenewRegistrationRequest) -> RenewRegistrationResponse;
    rotate_registration(RotateRegistrationRequest) -> RotateRegistrationResponse;
    delete_registration(DeleteRegistrationRequest) -> DeleteRegistrationResponse;
}

async fn create_registration(
    call: Call,
    asked: CreateRegistrationRequest,
) -> Reply<CreateRegistrationResponse> {
    let policy = policy_from_wire(asked.labels, &asked.roles, asked.auto_approve, asked.uses)?;
    let duration = optional_duration_from_wire(asked.duration)?.unwrap_or_default();
    let (name, url) = (asked.name.parse()?, Some(asked.url).filter(|url| !url.is_empty()));
    let new = NewRegistration { url, terms: TokenTerms::new(duration, policy, asked.description) };
    let Applied { record, changed, differs } =
        call.apply::<RegistrationRecord>(&name, &new, false).await?;
    if !changed {
        call.record_showing(&name).await?;
    }
    let registration = call.with_jwt(&name, &record)?;
    Ok(CreateRegistrationResponse { changed, differs, registration })
}

async fn list_registrations(
    call: Call,
    _: ListRegistrationsRequest,
) -> StreamReply<ListRegistrationsResponse> {
    let (state, scope) = (call.store.cached(), call.who.scope()?);
    let all = resource::list::<RegistrationRecord>(&state)
        .filter(|(_, record)| scope.matches(&record.policy.labels))
        .map(|(name, record)| view(&state, name, record));
    call.pages(all.collect::<Reply<_>>()?, |registrations| ListRegistrationsResponse {
        registrations,
    })
}

async fn get_registration(
    call: Call,
    asked: GetRegistrationRequest,
) -> Reply<GetRegistrationResponse> {
    let name = asked.name.parse()?;
    let record = call.record_showing(&name).await?;
    Ok(GetRegistrationResponse { registration: call.with_jwt(&name, &record)? })
}

async fn renew_registration(
    call: Call,
    asked: RenewRegistrationRequest,
) -> Reply<RenewRegistrationResponse> {
    let how = Reissue::SameKey { serial: asked.serial };
    let registration =
        call.reissue(&asked.name, how, optional_duration_from_wire(asked.duration)?).await?;
    Ok(RenewRegistrationResponse { registration })
}

async fn rotate_registration(
    call: Call,
    asked: RotateRegistrationRequest,
) -> Reply<RotateRegistrationResponse> {
    let how = Reissue::NewKey { old: Some(asked.public_key).filter(|key| !key.is_empty()) };
    let registration =
        call.reissue(&asked.name, how, optional_duration_from_wire(asked.duration)?).await?;
    Ok(RotateRegistrationResponse { registration })
}

async fn delete_registration(
    call: Call,
    asked: DeleteRegistrationRequest,
) -> Reply<DeleteRegistrationResponse> {
    let changed = call.delete::<RegistrationRecord>(&asked.name.parse()?, false).await?;
    Ok(DeleteRegistrationResponse { changed })
}

impl Call {
    async fn reissue(
        &self,
        name: &str,
        how: Reissue,
        duration: Option<std::time::Duration>,
    ) -> Reply<Option<Registration>> {
        let name = name.parse()?;
        let reissue = |txn: &mut Txn| {
            self.check_scope(txn, &name)?;
            registrations::reissue(txn, &name, &how, duration, self.who.role()?, Timestamp::now())
        };
        self.with_jwt(&name, &self.audited(Target::new(&name), reissue).await?)
    }

    /// A JWT outlasts its reader's revocation, so who has seen it is recorded.
    async fn record_showing(&self, name: &RegistrationName) -> Reply<RegistrationRecord> {
        let (event, target) =
            (self.who.event().with_action("registration.show"), Target::new(name));
        self.who.set_target(&target);
        let find = |txn: &mut Txn| {
            self.who.confirm_as_author(txn)?;
            self.check_scope(txn, name)?;
            event.record(txn, &target);
            registrations::show(txn, name, self.who.role()?)
        };
        self.store.transact(find).await
    }

    /// A limited user gets only the JWT of a registration that they could have made.
    fn check_scope(&self, txn: &mut Txn, name: &RegistrationName) -> Reply<()> {
        let scope = self.who.scope()?;
        let record = txn
            .get::<RegistrationRecord>(name)
            .filter(|record| scope.matches(&record.policy.labels));
        scope::check_policy(
            scope,
            &record.ok_or_else(|| resource::missing::<RegistrationRecord>(name))?.policy,
        )
    }

    fn with_jwt(
        &self,
        name: &RegistrationName,
        record: &RegistrationRecord,
    ) -> Reply<Option<Registration>> {
        let state = self.store.cached();
        Ok(Some(Registration {
            token: record.jwt(&state, name)?.expose().into(),
            ..view(&state, name, record)?
        }))
    }
}

fn view(
    state: &State,
    name: &RegistrationName,
    record: &RegistrationRecord,
) -> Reply<Registration> {
    Ok(Registration {
        name: name.to_string(),
        uri: record.uri.clone(),
        token: String::new(),
        ca_cert: state.single::<AuthorityRecord>()?.bundle.to_pem(),
        public_key: record.public_key().map(|key| key.to_pem()).unwrap_or_default(),
        serial: record.serial,
        created: Some(time_to_wire(record.created)),
        expires: record.expires.map(time_to_wire),
        uses_left: record.uses_left(),
        auto_approve: record.policy.auto_approve,
        labels: record.policy.labels.clone().into(),
        roles: list_to_wire(&record.policy.roles),
        description: record.description.clone(),
    })
}
