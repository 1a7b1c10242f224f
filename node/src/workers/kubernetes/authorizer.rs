//! Has the local API server refuse the certificates of a node that is suspended, or has left. Kubernetes itself
//! cannot revoke a certificate.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use hearth_model::NodeId;
use hearth_model::kubernetes::NODE_GROUP_PREFIX;
use hearth_supervisor::Context;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::{Shared, machine};

pub(super) const PORT: u16 = 7838;
/// How long the API server remembers an answer.
const MEMORY: &str = "10s";
const MAX_REQUEST_BYTES: usize = 1 << 20;
const MAX_CONNECTIONS: usize = 4096;

/// Writes the API server's list of authorizers, and returns its path.
pub(super) fn configure() -> anyhow::Result<String> {
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "hearth", "cluster": {"server": format!("http://127.0.0.1:{PORT}")}}],
        "contexts": [{"name": "hearth", "context": {"cluster": "hearth"}}],
        "current-context": "hearth",
    });
    let webhook = json!({
        "timeout": "10s",
        "authorizedTTL": MEMORY,
        "unauthorizedTTL": MEMORY,
        "subjectAccessReviewVersion": "v1",
        "matchConditionSubjectAccessReviewVersion": "v1",
        "failurePolicy": "Deny",
        "connectionInfo": {"type": "KubeConfigFile", "kubeConfigFile": machine::write("config/authorizer.kubeconfig", kubeconfig.to_string())?},
        "matchConditions": [{"expression": format!("has(request.groups) && request.groups.exists(g, g.startsWith('{NODE_GROUP_PREFIX}'))")}],
    });
    let file = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AuthorizationConfiguration",
        "authorizers": [{"type": "Webhook", "name": "hearth", "webhook": webhook}, {"type": "Node", "name": "node"}, {"type": "RBAC", "name": "rbac"}],
    });
    Ok(machine::write("config/authorization.json", file.to_string())?)
}

/// The API server runs only while this has the port, since whoever answers there can allow anything.
pub(super) async fn serve(listener: TcpListener, shared: &Shared, context: &Context) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((tcp, _)) => drop(connections.spawn(context.attribute(attend(tcp, shared.clone())))),
                // There are no file descriptors left.
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            },
            Some(_) = connections.join_next() => {}
        }
    }
}

pub(super) async fn listen() -> std::io::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, PORT)).await
}

async fn attend(tcp: TcpStream, shared: Shared) -> hyper::Result<()> {
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let nodes = shared.nodes.clone();
        async move {
            let body = Limited::new(request.into_body(), MAX_REQUEST_BYTES)
                .collect()
                .await
                .map(|body| body.to_bytes());
            let review =
                body.ok().and_then(|body| serde_json::from_slice(&body).ok()).unwrap_or_default();
            let nodes = nodes.get().unwrap_or_default();
            let answer =
                judge(&review, |id| nodes.all.get(&id).is_some_and(|node| !node.is_suspended));
            Response::builder()
                .header(header::CONTENT_TYPE, "application/json")
                .body(answer.to_string())
        }
    });
    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(tcp), service).await
}

/// It allows nothing. A call that it does not deny goes on to Kubernetes' own authorizers.
fn judge(review: &Value, is_in: impl Fn(NodeId) -> bool) -> Value {
    let mut groups = review["spec"]["groups"].as_array().into_iter().flatten();
    let node =
        groups.find_map(|group| group.as_str()?.strip_prefix(NODE_GROUP_PREFIX)?.parse().ok());
    let status = match node.is_some_and(is_in) {
        true => json!({"allowed": false}),
        false => {
            json!({"allowed": false, "denied": true, "reason": "this node is suspended, or has left Kubernetes"})
        }
    };
    json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "status": status})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_node_that_is_in_gets_past() {
        let [inside, outside] = [1, 2].map(|byte| NodeId::from_bytes([byte; 16]));
        let is_denied =
            |review: Value| judge(&review, |id| id == inside)["status"]["denied"] == true;
        let of = |id: NodeId| json!({"spec": {"groups": ["system:nodes", format!("{NODE_GROUP_PREFIX}{id}")]}});
        assert_eq!([of(inside), of(outside), Value::Null].map(is_denied), [false, true, true]);
    }
}
