use std::time::Duration;

use hearth_model::{Refusal, Token, TokenId, TokenTerms};
use hearth_proto::convert::{
    duration_to_wire, list_to_wire, optional_duration_from_wire, policy_from_wire, time_to_wire,
};
use hearth_proto::v1::token_service_server::TokenService;
use hearth_proto::v1::*;
use jiff::Timestamp;
use tonic::Request;

use super::{Handlers, Replies, Reply, reply};
use crate::audit::Target;
use crate::gate::Authorized;
use crate::records::TokenRecord;
use crate::rules::tokens;
use crate::store::Txn;

const DEFAULT_TTL: Duration = Duration::from_hours(24);

#[tonic::async_trait]
impl TokenService for Handlers {
    async fn create_token(
        &self,
        request: Request<CreateTokenRequest>,
    ) -> Reply<CreateTokenResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let (token, terms) = parse(request.into_inner())?;
            let create =
                |txn: &mut Txn| tokens::create(txn, &token, &terms, who.role()?, Timestamp::now());
            let record = self.audited(&who, Target::new(token.id()), create).await?;
            tracing::info!("token {} is made", token.id());
            Ok(CreateTokenResponse {
                token: token.expose().into(),
                info: Some(view(&token.id(), &record)),
            })
        })
        .await
    }

    async fn refresh_token(
        &self,
        request: Request<RefreshTokenRequest>,
    ) -> Reply<RefreshTokenResponse> {
        reply(async {
            let who = Authorized::of(&request)?;
            let RefreshTokenRequest { token, replacement } = request.into_inner();
            let (old, replacement): (Token, _) = (token.parse()?, replacement.unwrap_or_default());
            // The reply has no token, so the curator must not make one.
            let (new, is_recorded): (Token, _) =
                (replacement.token.parse()?, replacement.ttl.is_some());
            let recorded = Some(parse(replacement)?.1).filter(|_| is_recorded);
            let refresh = |txn: &mut Txn| {
                tokens::refresh(txn, [&old, &new], recorded.as_ref(), who.role()?, Timestamp::now())
            };
            let (changed, record) = self.audited(&who, Target::new(old.id()), refresh).await?;
            let current = if changed { new.id() } else { old.id() };
            Ok(RefreshTokenResponse { changed, info: Some(view(&current, &record)) })
        })
        .await
    }

    type ListTokensStream = Replies<ListTokensResponse>;

    async fn list_tokens(
        &self,
        request: Request<ListTokensRequest>,
    ) -> Reply<Self::ListTokensStream> {
        reply(async {
            let (state, now) = (self.store().cached(), Timestamp::now());
            let live = state.all::<TokenRecord>().filter(|(_, record)| record.end(now).is_none());
            let live = live.map(|(id, record)| view(id, record)).collect();
            Ok(self.pages(Authorized::of(&request)?, live, |tokens| ListTokensResponse { tokens }))
        })
        .await
    }

    async fn revoke_token(
        &self,
        request: Request<RevokeTokenRequest>,
    ) -> Reply<RevokeTokenResponse> {
        reply(async {
            let (who, id): (_, TokenId) =
                (Authorized::of(&request)?, request.get_ref().id.parse()?);
            let changed = self
                .audited(&who, Target::new(&id), |txn| {
                    tokens::revoke(txn, &id, who.role()?, Timestamp::now())
                })
                .await?;
            tracing::info!("token {id} is revoked");
            Ok(RevokeTokenResponse { changed })
        })
        .await
    }
}

fn parse(request: CreateTokenRequest) -> Result<(Token, TokenTerms), Refusal> {
    let policy =
        policy_from_wire(request.labels, &request.roles, request.auto_approve, request.uses)?;
    let ttl = optional_duration_from_wire(request.ttl)?.unwrap_or(DEFAULT_TTL);
    let token = if request.token.is_empty() {
        hearth_pki::generate_token()
    } else {
        request.token.parse()?
    };
    Ok((token, TokenTerms::new(ttl, policy, request.description)))
}

fn view(id: &TokenId, record: &TokenRecord) -> TokenInfo {
    TokenInfo {
        id: id.to_string(),
        description: record.description.clone(),
        created: Some(time_to_wire(record.created)),
        expires: record.expires.map(time_to_wire),
        ttl: Some(duration_to_wire(record.terms().ttl.unwrap_or_default())),
        uses_left: record.uses_left(),
        uses: record.policy.uses,
        auto_approve: record.policy.auto_approve,
        roles: list_to_wire(&record.policy.roles),
        labels: record.policy.labels.clone().into(),
    }
}
