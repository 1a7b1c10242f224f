//! What a curator serves. A handler parses its request, runs a rule, and puts the answer on the wire.
//!
//! [`router`] authorizes each request. A handler is a plain function of a [`Call`] and the request's message,
//! and a line in its file's [`serve!`] makes it a gRPC method.

mod artifacts;
mod attestation;
mod audit;
mod authority;
mod backup;
mod call;
mod cluster;
mod deployments;
mod diagnostics;
mod documents;
mod enrolment;
mod hosts;
mod inspection;
mod kubernetes;
mod kubernetes_view;
mod links;
mod machines;
mod membership;
mod metrics;
mod node_change;
mod node_view;
mod nodes;
mod offline;
mod ownership;
mod presence;
mod registrations;
mod rotation_view;
mod router;
mod seals;
mod services;
mod sso;
mod store;
mod tokens;
mod updates;
mod users;
mod web;

use std::sync::Arc;

use call::{Call, Outbox, PAGE, Reply, StreamReply};
use hearth_proto::v1;
pub use metrics::{ClusterMetrics, ScrapeTarget};
pub use router::Api;
use tonic::service::Routes;

use crate::auth::Authorizer;
use crate::controllers::log_forwarding::LogForwarder;
use crate::controllers::membership::Members;
use crate::sessions::NodeSessions;
use crate::store::Store;

/// The parts of a curator that handlers use. It is private, so no method can be called past the router.
#[derive(Clone)]
pub(crate) struct Handlers {
    pub store: Store,
    pub auth: Arc<Authorizer>,
    pub sessions: Arc<NodeSessions>,
    pub members: Arc<Members>,
    pub artifacts: Option<hearth_artifact::Store>,
    pub logs: Arc<LogForwarder>,
}

fn add_services(routes: Routes, handlers: &Arc<Handlers>) -> Routes {
    macro_rules! add {
        ($($_method:ident: $_client:path, $module:ident::$server:ident;)+) => {
            routes$(.add_service(v1::$module::$server::from_arc(handlers.clone())))+
        };
    }
    hearth_proto::curator_services!(add)
}

/// Implements a gRPC service by the functions that have its methods' names. `as` names a stream's type.
macro_rules! serve {
    ($service:path: $($method:ident($request:ty) -> $response:ty $(as $stream:ident)?;)+) => {
        #[tonic::async_trait]
        impl $service for $crate::api::Handlers {$(
            $(type $stream = $crate::api::call::Messages<$response>;)?

            async fn $method(
                &self,
                request: tonic::Request<$request>,
            ) -> Result<tonic::Response<serve!(@reply $response $(, $stream)?)>, tonic::Status> {
                let call = $crate::api::Call::new(self, request.extensions()).map_err(hearth_proto::to_status)?;
                let reply = $method(call, request.into_inner()).await;
                reply.map(tonic::Response::new).map_err(hearth_proto::to_status)
            }
        )+}
    };
    (@reply $message:ty) => { $message };
    (@reply $message:ty, $stream:ident) => { $crate::api::call::Messages<$message> };
}
use serve;
