use hearth_model::{Refusal, RegistrationName, TokenTerms};
use hearth_proto::convert::{
    list_to_wire, optional_duration_from_wire, policy_from_wire, time_to_wire,
};
use hearth_proto::v1::registration_service_server::RegistrationService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Replies, Reply, confirm, reply};
use crate::audit::{Deed, Target};
use crate::gate::Authorized;
use crate::records::{AuthorityRecord, RegistrationRecord};
use crate::rules::registrations::{self, NewRegistration, Reissue};
use crate::store::{State, Txn};

#[tonic::async_trait]
impl RegistrationService for Handlers {
    async fn create_registration(
        &self,
        request: Request<CreateRegistrationRequest>,
    ) -> Reply<CreateRegistrationResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let policy =
                policy_from_wire(asked.labels, &asked.roles, asked.auto_approve, asked.uses)?;
            let duration = optional_duration_from_wire(asked.duration)?.unwrap_or_default();
            let new = NewRegistration {
                name: asked.name.parse()?,
                url: Some(asked.url).filter(|url| !url.is_empty()),
                terms: TokenTerms::new(duration, policy, asked.description),
            };
            let create =
                |txn: &mut Txn| registrations::create(txn, &new, who.role()?, Timestamp::now());
            let (changed, record) = self.audited(&who, Target::new(&new.name), create).await?;
            if !changed {
                self.record_showing(&who, &new.name).await?;
            }
            let held = TokenTerms::new(
                record.duration().unwrap_or_default(),
                record.policy.clone(),
                record.description.clone(),
            );
            let differs =
                !changed && (held != new.terms || new.url.is_some_and(|url| url != record.uri));
            Ok(CreateRegistrationResponse {
                changed,
                differs,
                registration: self.with_jwt(&new.name, &record)?,
            })
        })
        .await
    }

    type ListRegistrationsStream = Replies<ListRegistrationsResponse>;

    async fn list_registrations(
        &self,
        request: Request<ListRegistrationsRequest>,
    ) -> Reply<Self::ListRegistrationsStream> {
        reply(async {
            let state = self.store().cached();
            let live = state.all::<RegistrationRecord>().filter(|(_, record)| record.key.is_some());
            let live =
                live.map(|(name, record)| view(&state, name, record)).collect::<Result<_, _>>()?;
            Ok(self.pages(Authorized::of(&request)?, live, |registrations| {
                ListRegistrationsResponse { registrations }
            }))
        })
        .await
    }

    async fn get_registration(
        &self,
        request: Request<GetRegistrationRequest>,
    ) -> Reply<GetRegistrationResponse> {
        reply(async {
            let (who, name) = (Authorized::of(&request)?, request.get_ref().name.parse()?);
            let record = self.record_showing(&who, &name).await?;
            Ok(GetRegistrationResponse { registration: self.with_jwt(&name, &record)? })
        })
        .await
    }

    async fn renew_registration(
        &self,
        request: Request<RenewRegistrationRequest>,
    ) -> Reply<RenewRegistrationResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let how = Reissue::SameKey { serial: asked.serial };
            let registration = self
                .reissue(&who, &asked.name, how, optional_duration_from_wire(asked.duration)?)
                .await?;
            Ok(RenewRegistrationResponse { registration })
        })
        .await
    }

    async fn rotate_registration(
        &self,
        request: Request<RotateRegistrationRequest>,
    ) -> Reply<RotateRegistrationResponse> {
        reply(async {
            let (who, asked) = (Authorized::of(&request)?, request.into_inner());
            let how = Reissue::NewKey { old: Some(asked.public_key).filter(|key| !key.is_empty()) };
            let registration = self
                .reissue(&who, &asked.name, how, optional_duration_from_wire(asked.duration)?)
                .await?;
            Ok(RotateRegistrationResponse { registration })
        })
        .await
    }

    async fn delete_registration(
        &self,
        request: Request<DeleteRegistrationRequest>,
    ) -> Reply<DeleteRegistrationResponse> {
        reply(async {
            let (who, name) = (Authorized::of(&request)?, request.get_ref().name.parse()?);
            let delete = |txn: &mut Txn| registrations::delete(txn, &name, who.role()?);
            Ok(DeleteRegistrationResponse {
                changed: self.audited(&who, Target::new(&name), delete).await?,
            })
        })
        .await
    }
}

impl Handlers {
    async fn reissue(
        &self,
        who: &Authorized,
        name: &str,
        how: Reissue,
        duration: Option<std::time::Duration>,
    ) -> Result<Option<Registration>, Refusal> {
        let name = name.parse()?;
        let reissue = |txn: &mut Txn| {
            registrations::reissue(txn, &name, &how, duration, who.role()?, Timestamp::now())
        };
        self.with_jwt(&name, &self.audited(who, Target::new(&name), reissue).await?)
    }

    /// A JWT outlasts its reader's revocation, so who has seen it is recorded.
    async fn record_showing(
        &self,
        who: &Authorized,
        name: &RegistrationName,
    ) -> Result<RegistrationRecord, Refusal> {
        let (deed, target) =
            (Deed { action: "registration.show", ..who.deed().clone() }, Target::new(name));
        who.aim_at(&target);
        let find = |txn: &mut Txn| {
            confirm(who, txn)?;
            deed.record(txn, &target);
            registrations::show(txn, name, who.role()?)
        };
        self.store().transact(find).await
    }

    fn with_jwt(
        &self,
        name: &RegistrationName,
        record: &RegistrationRecord,
    ) -> Result<Option<Registration>, Refusal> {
        let state = self.store().cached();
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
) -> Result<Registration, Refusal> {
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
