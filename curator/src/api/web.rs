//! The plain HTTP route. It serves a node file at a registration's URI, to a caller that has the registration's JWT.

use std::sync::Arc;

use hearth_model::{Jwt, Reason, Refusal, Ticket};
use hearth_nodefile::{NodeFile, Register, Way};
use http::header::{ALLOW, AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use jiff::Timestamp;
use tonic::body::Body;

use super::Handlers;
use crate::audit::Target;
use crate::auth::{Peer, access, authorize, no_curator};
use crate::records::AuthorityRecord;
use crate::rules::registrations;
use crate::store::Txn;

pub(crate) async fn serve(
    handlers: Option<&Handlers>,
    peer: Arc<Peer>,
    request: Parts,
) -> Response<Body> {
    let bearer =
        request.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let path = request.uri.path();
    let outcome = match (handlers, bearer) {
        _ if request.method != Method::GET && request.method != Method::HEAD => {
            let message = "this port serves gRPC, and GET of a registration";
            let mut response = text(StatusCode::METHOD_NOT_ALLOWED, message);
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        (_, None) if !path.starts_with(registrations::PATH) => {
            return text(StatusCode::NOT_FOUND, "this port serves gRPC, and /registrations/NAME");
        }
        (None, _) => Err(no_curator()),
        (_, None) => {
            Err(Refusal::new(Reason::TokenInvalid, "send the registration's JWT as a bearer token"))
        }
        (Some(handlers), Some((_, jwt))) => fetch(handlers, peer, path, jwt.parse().ok()).await,
    };
    match outcome {
        Ok(file) => respond(StatusCode::OK, "application/toml", file.to_toml().to_string()),
        Err(refusal) => refuse(&refusal),
    }
}

pub(crate) fn refuse(refusal: &Refusal) -> Response<Body> {
    match refusal.reason {
        Reason::Unavailable | Reason::Failed => {
            text(StatusCode::SERVICE_UNAVAILABLE, &refusal.message)
        }
        Reason::LimitReached => text(StatusCode::TOO_MANY_REQUESTS, &refusal.message),
        _ => {
            let mut response =
                text(StatusCode::UNAUTHORIZED, &format!("{}: {refusal}", refusal.reason));
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            response
        }
    }
}

/// The file has the JWT that was presented, and never a later one, which would outlast it.
async fn fetch(
    Handlers { auth, store, .. }: &Handlers,
    peer: Arc<Peer>,
    path: &str,
    jwt: Option<Jwt>,
) -> Result<NodeFile, Refusal> {
    let read = |txn: &mut Txn| {
        let jwt = jwt.as_ref().ok_or_else(registrations::unknown_jwt)?;
        registrations::verify(txn, jwt, Some(path), Timestamp::now())?;
        let pins = txn.single::<AuthorityRecord>()?.bundle.pins();
        let table =
            Register::new(txn.unguarded().endpoints()?, pins, Some(Ticket::Jwt(jwt.clone())));
        Ok(NodeFile::new(Default::default(), Way::Register(table)))
    };
    let (attempt, who) =
        authorize(Some(auth), peer, &access::TABLE[access::FETCH_REGISTRATION]).await;
    let who = who?;
    // The row lets anyone in, so the checks that guard a certificate are made here for the JWT.
    auth.check_clock(who.peer())?;
    auth.screen(who.peer(), read)?;
    let outcome = store.transact(read).await;
    if let Err(refusal) = &outcome {
        let name = jwt.as_ref().and_then(hearth_pki::jwt::registration);
        who.set_target(&name.map(Target::new).unwrap_or_default());
        auth.record_refusal(&attempt, refusal).await;
    }
    outcome
}

fn text(status: StatusCode, message: &str) -> Response<Body> {
    respond(status, "text/plain; charset=utf-8", format!("{message}\n"))
}

fn respond(status: StatusCode, kind: &'static str, body: String) -> Response<Body> {
    let mut response = Response::new(Body::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
