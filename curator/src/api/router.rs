//! The one way in: every request is authorized here, and then goes to its handler.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use hearth_model::{Refusal, one_line};
use hearth_pki::ChannelBinding;
use hearth_proto::{to_refusal, to_status};
use tonic::body::Body;
use tonic::service::Routes;
use tonic_health::ServingStatus::{NotServing, Serving};
use tower::ServiceExt;

use super::{Handlers, web};
use crate::auth::{CallerKind, Peer, access, authorize};
use crate::rules::not_allowed;

/// Few nodes are ever asked, and the decoded descriptors cost time at each start, and memory.
static REFLECTION: LazyLock<Routes> = LazyLock::new(|| {
    let builder = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(hearth_proto::DESCRIPTOR)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    const VALID: &str = "the descriptors are made by the build";
    Routes::new(builder().build_v1().expect(VALID))
        .add_service(builder().build_v1alpha().expect(VALID))
        .prepare()
});

/// What a node serves on its port: health and reflection, and with a curator, everything.
#[derive(Clone)]
pub struct Api {
    routes: Routes,
    handlers: Option<Arc<Handlers>>,
}

impl Api {
    pub(crate) async fn with_handlers(
        handlers: Option<Handlers>,
        running: bool,
    ) -> anyhow::Result<Self> {
        let handlers = handlers.map(Arc::new);
        let (reporter, health) = tonic_health::server::health_reporter();
        let status = |serving| if serving { Serving } else { NotServing };
        reporter.set_service_status("", status(running)).await;
        let services = access::TABLE.keys().filter_map(|path| path.split('/').nth(1));
        for service in services.filter(|name| name.starts_with("hearth.")) {
            reporter.set_service_status(service, status(handlers.is_some())).await;
        }
        let mut routes = Routes::new(health);
        if let Some(handlers) = &handlers {
            routes = super::add_services(routes, handlers);
        }
        Ok(Self { routes: routes.prepare(), handlers })
    }

    /// Takes note of a finished handshake. `certificate` is the client's own, in DER.
    pub fn peer(
        &self,
        address: SocketAddr,
        binding: ChannelBinding,
        certificate: Option<&[u8]>,
    ) -> Arc<Peer> {
        let state = self.handlers.as_ref().map(|handlers| handlers.store.cached());
        Arc::new(Peer::new(state.as_deref(), address, binding, certificate))
    }

    /// The node or the user that a peer is, if the cluster has a place for it now.
    pub fn known_as(&self, peer: &Peer) -> Option<CallerKind> {
        peer.known_as(&self.handlers.as_ref()?.store.cached())
    }

    /// How many changes wait for the store. With no curator, there are none.
    #[doc(hidden)]
    pub fn backlog(&self) -> usize {
        self.handlers.as_ref().map_or(0, |handlers| handlers.sessions.backlog())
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
            return web::serve(self.handlers.as_deref(), peer, request.into_parts().0).await;
        }
        let Some((path, access)) = access::TABLE.get_key_value(request.uri().path()) else {
            return to_status(not_allowed("this release has no such method")).into_http();
        };
        let (auth, address) =
            (self.handlers.as_ref().map(|handlers| &*handlers.auth), peer.address);
        let (attempt, who) = authorize(auth, peer, access).await;
        let response = match who {
            Ok(who) => {
                request.extensions_mut().insert(who);
                let is_reflection = path.starts_with("/grpc.reflection.");
                let routes = if is_reflection { REFLECTION.clone() } else { self.routes };
                let Ok(response) = routes.oneshot(request).await;
                response
            }
            Err(refusal) => to_status(refusal).into_http(),
        };
        // Only a call that has failed before its first message has a status among its headers.
        if let (Some(status), Some(auth)) =
            (tonic::Status::from_header_map(response.headers()), auth)
        {
            let refusal = to_refusal(status);
            tracing::debug!("refused {path} to {address}: {}", one_line(&refusal.message));
            auth.record_refusal(&attempt, &refusal).await;
        }
        response
    }
}

fn is_grpc(request: &http::HeaderMap) -> bool {
    let kind = request.get(http::header::CONTENT_TYPE);
    kind.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}
