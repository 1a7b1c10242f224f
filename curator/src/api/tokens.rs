//! Making, refreshing, listing and revoking tokens.

use std::time::Duration;

use hearth_model::{Refusal, Token, TokenId, TokenTerms};
use hearth_proto::convert::{
    duration_to_wire, list_to_wire, optional_duration_from_wire, policy_from_wire, time_to_wire,
};
use hearth_proto::v1::*;
use jiff::Timestamp;

use super::{Call, Reply, StreamReply, serve};
use crate::audit::Target;
use crate::records::TokenRecord;
use crate::rules::{scope, tokens};
use crate::store::Txn;

const DEFAULT_TTL: Duration = Duration::from_hours(24);

serve! { token_service_server::TokenService:
    create_token(CreateTokenRequest) -> CreateTokenResponse;
    refresh_token(RefreshTokenRequest) -> RefreshTokenResponse;
    list_tokens(ListTokensRequest) -> ListTokensResponse as ListTokensStream;
    revoke_token(RevokeTokenRequest) -> RevokeTokenResponse;
}

async fn create_token(call: Call, asked: CreateTokenRequest) -> Reply<CreateTokenResponse> {
    let (token, terms) = parse(asked)?;
    scope::check_policy(call.who.scope()?, &terms.policy)?;
    let create =
        |txn: &mut Txn| tokens::create(txn, &token, &terms, call.who.role()?, Timestamp::now());
    let record = call.audited(Target::new(token.id()), create).await?;
    tracing::info!("token {} is made", token.id());
    Ok(CreateTokenResponse { token: token.expose().into(), info: Some(view(&token.id(), &record)) })
}

async fn refresh_token(call: Call, asked: RefreshTokenRequest) -> Reply<RefreshTokenResponse> {
    let RefreshTokenRequest { token, replacement } = asked;
    let (old, replacement): (Token, _) = (token.parse()?, replacement.unwrap_or_default());
    // The reply has no token, so the curator must not make one.
    let (new, is_recorded): (Token, _) = (replacement.token.parse()?, replacement.ttl.is_some());
    let recorded = Some(parse(replacement)?.1).filter(|_| is_recorded);
    let refresh = |txn: &mut Txn| {
        let (changed, record) = tokens::refresh(
            txn,
            [&old, &new],
            recorded.as_ref(),
            call.who.role()?,
            Timestamp::now(),
        )?;
        scope::check_policy(call.who.scope()?, &record.policy).map(|()| (changed, record))
    };
    let (changed, record) = call.audited(Target::new(old.id()), refresh).await?;
    let current = if changed { new.id() } else { old.id() };
    Ok(RefreshTokenResponse { changed, info: Some(view(&current, &record)) })
}

async fn list_tokens(call: Call, _: ListTokensRequest) -> StreamReply<ListTokensResponse> {
    let (state, now, scope) = (call.store.cached(), Timestamp::now(), call.who.scope()?);
    let live = state
        .all::<TokenRecord>()
        .filter(|(_, record)| record.end(now).is_none() && scope.matches(&record.policy.labels));
    let live = live.map(|(id, record)| view(id, record)).collect();
    call.pages(live, |tokens| ListTokensResponse { tokens })
}

async fn revoke_token(call: Call, asked: RevokeTokenRequest) -> Reply<RevokeTokenResponse> {
    let id: TokenId = asked.id.parse()?;
    let revoke = |txn: &mut Txn| tokens::revoke(txn, &id, call.who.rights()?, Timestamp::now());
    let changed = call.audited(Target::new(&id), revoke).await?;
    tracing::info!("token {id} is revoked");
    Ok(RevokeTokenResponse { changed })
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
