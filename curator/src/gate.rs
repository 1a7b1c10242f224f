//! The one way in to every method.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use hearth_model::{Reason, Refusal};
use hearth_pki::ChannelBinding;
use hearth_proto::{to_status, v1};
use jiff::Timestamp;
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::ServingStatus::{NotServing, Serving};
use tower::ServiceExt;

use crate::caller::{Caller, not_allowed};
use crate::store::State;
use crate::{Curator, Peer, api};

/// Who may call each method: what the `.proto` files declare, and the standard services.
static ACCESS: LazyLock<HashMap<String, Vec<v1::Caller>>> = LazyLock::new(|| {
    let mut access = hearth_proto::declared_callers();
    let public = [
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ];
    access.extend(public.map(|path| (path.into(), vec![v1::Caller::Anyone])));
    access
});

/// What a node serves on its port: health and reflection, and with a curator, everything.
#[derive(Clone)]
pub struct Api {
    routes: Routes,
    curator: Option<Curator>,
}

/// A caller that the gate has let through to this method. Only the gate makes one.
#[derive(Clone)]
pub(crate) struct Authorized {
    peer: Arc<Peer>,
    caller: Caller,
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

    pub async fn handle(
        self,
        peer: Arc<Peer>,
        mut request: http::Request<Body>,
    ) -> http::Response<Body> {
        match self.authorize(&peer, request.uri().path()).await {
            Ok(caller) => request.extensions_mut().insert(Authorized { peer, caller }),
            Err(refusal) => {
                tracing::debug!("refused {} to {}: {refusal}", request.uri().path(), peer.address);
                return to_status(refusal).into_http();
            }
        };
        let Ok(response) = self.routes.oneshot(request).await;
        response
    }

    async fn authorize(&self, peer: &Peer, path: &str) -> Result<Caller, Refusal> {
        let allowed =
            ACCESS.get(path).ok_or_else(|| not_allowed("this release has no such method"))?;
        let absent = || Refusal::new(Reason::Unavailable, "this node runs no curator");
        if allowed.contains(&v1::Caller::Anyone) {
            let served = self.curator.is_some() || !path.starts_with("/hearth.");
            return served.then_some(Caller::Anonymous).ok_or_else(absent);
        }
        let store = self.curator.as_ref().ok_or_else(absent)?.store();
        let check = || {
            let state = store.cached();
            let caller = peer.identify(&state, Timestamp::now())?;
            if allowed.contains(&caller.kind()) {
                Ok(caller)
            } else {
                Err(wrong_kind(&state, caller, allowed, path))
            }
        };
        if let Ok(caller) = check() {
            return Ok(caller);
        }
        // A node acts on being told "no", so a refusal must not come from a stale cache.
        store.sync().await?;
        check()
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

    pub fn caller(&self) -> Caller {
        self.caller
    }

    pub fn node(&self) -> Result<hearth_model::NodeId, Refusal> {
        self.caller.node().ok_or_else(|| not_allowed("the caller is not a node"))
    }
}

fn wrong_kind(state: &State, caller: Caller, allowed: &[v1::Caller], path: &str) -> Refusal {
    match caller {
        Caller::NewKey(_) | Caller::JoinKey(_) if allowed.contains(&v1::Caller::OwnerKey) => {
            not_allowed(
                "this key is not the cluster's owner key; use the context in which `ctl init` made the first node's file",
            )
        }
        Caller::NewKey(key) if allowed.contains(&v1::Caller::JoinKey) => {
            crate::rules::enrolment::unknown(state, key.node_id())
        }
        _ => {
            let name = |kind: &v1::Caller| match kind {
                v1::Caller::NewKey => "a new key",
                v1::Caller::JoinKey => "a node's join key",
                v1::Caller::OwnerKey => "the owner key",
                v1::Caller::Node => "a node's certificate",
                v1::Caller::User => "a user's certificate",
                v1::Caller::Anyone | v1::Caller::Unspecified => "no certificate",
            };
            let needed: Vec<_> = allowed.iter().map(name).collect();
            not_allowed(format!(
                "{path} needs {}, and the caller has {}",
                needed.join(" or "),
                name(&caller.kind())
            ))
        }
    }
}
