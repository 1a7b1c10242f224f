use std::time::Duration;

use hearth_model::{AdmissionPolicy, Refusal, TokenId};
use hearth_proto::convert::{duration_from_wire, list_from_wire, list_to_wire, time_to_wire};
use hearth_proto::v1::token_service_server::TokenService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, PAGE, Replies, Reply, reply};
use crate::gate::Authorized;
use crate::records::TokenRecord;
use crate::rules::tokens::{self, NewToken};

const DEFAULT_TTL: Duration = Duration::from_hours(24);

#[tonic::async_trait]
impl TokenService for Handlers {
    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Reply<CreateTokenResponse> {
        reply(async {
            let new = parse(request.into_inner())?;
            let record =
                self.store().transact(|txn| tokens::create(txn, &new, Timestamp::now())).await?;
            tracing::info!("token {} is made", new.token.id());
            Ok(CreateTokenResponse {
                token: new.token.expose().into(),
                info: Some(view(&new.token.id(), &record)),
            })
        })
        .await
    }

    type ListTokensStream = Replies<ListTokensResponse>;

    async fn list_tokens(
        &self,
        request: Request<ListTokensRequest>,
    ) -> Reply<Self::ListTokensStream> {
        reply(async {
            self.store().sync().await?;
            let (state, now) = (self.store().cached(), Timestamp::now());
            let live = state.all::<TokenRecord>().filter(|(_, record)| record.end(now).is_none());
            let live: Vec<_> = live.map(|(id, record)| view(id, record)).collect();
            Ok(self.stream(Authorized::of(&request)?, async move |_, outbox| {
                for page in live.chunks(PAGE) {
                    outbox.send(ListTokensResponse { tokens: page.into() }).await?;
                }
                Ok(())
            }))
        })
        .await
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Reply<RevokeTokenResponse> {
        reply(async {
            let id: TokenId = request.get_ref().id.parse()?;
            let changed =
                self.store().transact(|txn| tokens::revoke(txn, &id, Timestamp::now())).await?;
            tracing::info!("token {id} is revoked");
            Ok(RevokeTokenResponse { changed })
        })
        .await
    }
}

fn parse(request: CreateTokenRequest) -> Result<NewToken, Refusal> {
    let mut policy = AdmissionPolicy::default();
    policy.labels = request.labels.try_into()?;
    policy.auto_approve = request.auto_approve;
    policy.uses = request.uses;
    policy.roles = list_from_wire(&request.roles)?.into_iter().collect();
    let ttl = request.ttl.map_or(Ok(DEFAULT_TTL), |ttl| duration_from_wire(Some(ttl)))?;
    Ok(NewToken {
        token: if request.token.is_empty() {
            hearth_pki::generate_token()
        } else {
            request.token.parse()?
        },
        ttl: Some(ttl).filter(|ttl| !ttl.is_zero()),
        policy,
        description: request.description,
    })
}

fn view(id: &TokenId, record: &TokenRecord) -> TokenInfo {
    TokenInfo {
        id: id.to_string(),
        description: record.description.clone(),
        created: Some(time_to_wire(record.created)),
        expires: record.expires.map(time_to_wire),
        uses_left: record.uses_left(),
        auto_approve: record.policy.auto_approve,
        roles: list_to_wire(&record.policy.roles),
        labels: record.policy.labels.clone().into(),
    }
}
