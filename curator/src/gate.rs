//! The one way in to every method.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex};

use hearth_model::{Reason, Refusal, UserName, UserRole, one_line};
use hearth_pki::ChannelBinding;
use hearth_proto::{Access, to_refusal, to_status, v1};
use jiff::Timestamp;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::ServingStatus::{NotServing, Serving};
use tower::ServiceExt;

use crate::audit::{Deed, Target};
use crate::caller::{Acquaintance, Caller, not_allowed};
use crate::records::{Only, OwnerRecord, UserRecord};
use crate::rules::users;
use crate::store::{State, Txn};
use crate::{Curator, Peer, api, lock, web};

/// Who may call each method: what the `.proto` files declare, and the standard services.
static ACCESS: LazyLock<HashMap<String, Access>> = LazyLock::new(|| {
    let mut access = hearth_proto::declared_access();
    let public = [
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ];
    for path in public {
        access.entry(path.into()).or_default().callers = vec![v1::Caller::Anyone];
    }
    access
});

/// What a node serves on its port: health and reflection, and with a curator, everything.
#[derive(Clone)]
pub struct Api {
    routes: Routes,
    curator: Option<Curator>,
}

/// A caller that the gate has let through to this method. Only the gate makes one. For a user, the
/// cache then has every change that was made before the call.
#[derive(Clone)]
pub(crate) struct Authorized {
    peer: Arc<Peer>,
    caller: Caller,
    deed: Deed,
    /// What the call is about, once its handler knows. It is for the record of a refusal.
    target: Arc<Mutex<Target>>,
}

impl Api {
    /// `running` is what the health service says of the node as a whole.
    pub async fn new(curator: Option<Curator>, running: bool) -> anyhow::Result<Self> {
        let (reporter, health) = tonic_health::server::health_reporter();
        let status = |serving| if serving { Serving } else { NotServing };
        reporter.set_service_status("", status(running)).await;
        for service in ACCESS
            .keys()
            .filter_map(|path| path.split('/').nth(1))
            .filter(|name| name.starts_with("hearth."))
        {
            reporter.set_service_status(service, status(curator.is_some())).await;
        }
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(hearth_proto::DESCRIPTOR)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let mut routes = Routes::new(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        if let Some(curator) = &curator {
            routes = api::add_services(routes, curator);
        }
        Ok(Self { routes: routes.prepare(), curator })
    }

    /// Takes note of a finished handshake. `certificate` is the client's own, in DER.
    pub fn peer(
        &self,
        address: SocketAddr,
        binding: ChannelBinding,
        certificate: Option<&[u8]>,
    ) -> Arc<Peer> {
        let state = self.curator.as_ref().map(|curator| curator.store().cached());
        Arc::new(Peer::new(state.as_deref(), address, binding, certificate))
    }

    /// The node or the user that a peer is, if the cluster has a place for it now.
    pub fn known_as(&self, peer: &Peer) -> Option<Acquaintance> {
        peer.known_as(&self.curator.as_ref()?.store().cached())
    }

    /// A refusal in the protocol of a request that has these headers.
    pub fn refuse(request: &http::HeaderMap, refusal: Refusal) -> http::Response<Body> {
        if is_grpc(request) { to_status(refusal).into_http() } else { web::refuse(&refusal) }
    }

    pub async fn handle(
        self,
        peer: Arc<Peer>,
        mut request: http::Request<Body>,
    ) -> http::Response<Body> {
        if !is_grpc(request.headers()) {
            return web::serve(self.curator.as_ref(), &peer, request.into_parts().0).await;
        }
        let (path, target) = (request.uri().path().to_owned(), Arc::<Mutex<Target>>::default());
        let Some(access) = ACCESS.get(&path) else {
            return to_status(not_allowed("this release has no such method")).into_http();
        };
        let caller = self.authorize(&peer, access).await;
        let actor = self.curator.as_ref().map(|curator| peer.actor(&curator.store().cached()));
        let deed = Deed {
            actor: actor.unwrap_or_default(),
            address: Some(peer.address.ip()),
            action: &access.action,
        };
        let response = match caller {
            Ok(caller) => {
                let who = Authorized {
                    peer: peer.clone(),
                    caller,
                    deed: deed.clone(),
                    target: target.clone(),
                };
                request.extensions_mut().insert(who);
                let Ok(response) = self.routes.oneshot(request).await;
                response
            }
            Err(refusal) => to_status(refusal).into_http(),
        };
        // Only a call that has failed before its first message has a status among its headers.
        if let (Some(status), Some(curator)) =
            (tonic::Status::from_header_map(response.headers()), &self.curator)
        {
            let (refusal, target) = (to_refusal(status), lock(&target).clone());
            tracing::debug!("refused {path} to {}: {}", peer.address, one_line(&refusal.message));
            curator.record_refusal(&deed, &target, &refusal).await;
        }
        response
    }

    async fn authorize(&self, peer: &Peer, access: &Access) -> Result<Caller, Refusal> {
        let absent = || Refusal::new(Reason::Unavailable, "this node runs no curator");
        if access.callers.contains(&v1::Caller::Anyone) {
            // Health and reflection have no action, and need no curator.
            let served = self.curator.is_some() || access.action.is_empty();
            return served.then_some(Caller::Anonymous).ok_or_else(absent);
        }
        let curator = self.curator.as_ref().ok_or_else(absent)?;
        curator.check_clock(peer)?;
        let store = curator.store();
        let check = || {
            let state = store.cached();
            match peer.identify(&state, Timestamp::now())? {
                caller if !access.callers.contains(&caller.kind()) => {
                    Err(wrong_kind(&state, &caller, access))
                }
                Caller::User { name, role, .. } if access.role.is_none_or(|least| role < least) => {
                    let least = access.role.map_or("that no user has", UserRole::as_str);
                    Err(not_allowed(format!(
                        "{} needs the role {least}, and {name} has the role {role}",
                        access.action
                    )))
                }
                caller => Ok(caller),
            }
        };
        // A node acts on being told "no", so a refusal must not come from a stale cache. Nor must a
        // "yes" to a user, who may just have been revoked through another curator.
        let first = check();
        curator.screen(peer, |_| first.as_ref().map_err(Refusal::clone))?;
        match first {
            Ok(Caller::User { .. }) | Err(_) => store.sync().await.and_then(|()| check()),
            admitted => admitted,
        }
    }
}

impl Authorized {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self, Refusal> {
        request
            .extensions()
            .get()
            .cloned()
            .ok_or_else(|| not_allowed("the call did not pass the gate"))
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    pub fn user(&self) -> Result<(&UserName, UserRole), Refusal> {
        match &self.caller {
            Caller::User { name, role, .. } => Ok((name, *role)),
            _ => Err(not_allowed("the caller is not a user")),
        }
    }

    pub fn role(&self) -> Result<UserRole, Refusal> {
        Ok(self.user()?.1)
    }

    pub fn deed(&self) -> &Deed {
        &self.deed
    }

    /// For a call that succeeds only if the caller proves to be this one.
    pub fn acting_as(mut self, actor: impl ToString) -> Self {
        self.deed.actor = actor.to_string();
        self
    }

    pub fn aim_at(&self, target: &Target) {
        lock(&self.target).clone_from(target);
    }

    /// Makes a transaction depend on a person's not having been revoked. The rules do that for nodes.
    pub fn confirm(&self, txn: &mut Txn) -> Result<(), Refusal> {
        match &self.caller {
            Caller::User { name, .. } if *name != UserName::owner() => {
                _ = txn.get::<UserRecord>(name)
            }
            Caller::User { .. } | Caller::OwnerKey(_) => _ = txn.get::<OwnerRecord>(&Only),
            _ => return Ok(()),
        }
        let is_same = self.peer.identify(txn.unguarded(), Timestamp::now())? == self.caller;
        is_same.then_some(()).ok_or_else(|| not_allowed("the caller's key has just been replaced"))
    }

    pub fn node(&self) -> Result<hearth_model::NodeId, Refusal> {
        self.caller.node().ok_or_else(|| not_allowed("the caller is not a node"))
    }
}

fn is_grpc(request: &http::HeaderMap) -> bool {
    let kind = request.get(http::header::CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn wrong_kind(state: &State, caller: &Caller, access: &Access) -> Refusal {
    let (allowed, action) = (&access.callers, &access.action);
    match caller {
        Caller::NewKey(_) | Caller::JoinKey(_) if allowed.contains(&v1::Caller::OwnerKey) => {
            users::not_the_owner(state)
        }
        Caller::NewKey(key) if allowed.contains(&v1::Caller::UserKey) => {
            users::unknown_key(state, key)
        }
        Caller::NewKey(key) if allowed.contains(&v1::Caller::JoinKey) => {
            crate::rules::enrolment::unknown(state, key.node_id())
        }
        _ => {
            let name = |kind: &v1::Caller| match kind {
                v1::Caller::NewKey => "a new key",
                v1::Caller::JoinKey => "a node's join key",
                v1::Caller::OwnerKey => "the owner key",
                v1::Caller::UserKey => "a user's key",
                v1::Caller::Node => "a node's certificate",
                v1::Caller::User => "a user's certificate",
                v1::Caller::Anyone | v1::Caller::Unspecified => "no certificate",
            };
            let needed: Vec<_> = allowed.iter().map(name).collect();
            not_allowed(format!(
                "{action} needs {}, and the caller has {}",
                needed.join(" or "),
                name(&caller.kind())
            ))
        }
    }
}
