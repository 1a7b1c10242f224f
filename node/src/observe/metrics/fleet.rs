//! With `--metrics-fleet`, a member lists every node for Prometheus, and fetches each one's metrics over that node's own
//! connection. So a node behind NAT is scraped too.

use hearth_curator::{Curator, ScrapeTarget};
use http::StatusCode;
use serde_json::{Map, Value, json};

pub(super) const PREFIX: &str = "/nodes";

/// `rest` follows the prefix. `host` is the address by which Prometheus has called.
pub(super) async fn respond(
    curator: Option<Curator>,
    rest: &str,
    host: &str,
) -> (StatusCode, String) {
    let Some(curator) = curator else {
        return (StatusCode::SERVICE_UNAVAILABLE, "this node runs no curator\n".into());
    };
    if rest.is_empty() {
        let targets = curator.scrape_targets().into_iter().map(|node| target(&node, host));
        return (StatusCode::OK, targets.collect::<Value>().to_string());
    }
    let id = rest.strip_prefix('/').and_then(|rest| rest.strip_suffix("/metrics")?.parse().ok());
    let Some(id) = id else {
        return (StatusCode::NOT_FOUND, "try /nodes, or /nodes/ID/metrics\n".into());
    };
    match curator.scrape(id).await {
        Ok(text) => (StatusCode::OK, text),
        Err(refusal) => (StatusCode::SERVICE_UNAVAILABLE, format!("{refusal}\n")),
    }
}

/// In the form of Prometheus's HTTP service discovery. A node chooses its name, so only `node_id` is sure to be its own.
fn target(node: &ScrapeTarget, host: &str) -> Value {
    let mut labels = Map::new();
    labels.insert("__metrics_path__".into(), json!(format!("{PREFIX}/{}/metrics", node.id)));
    labels.insert("instance".into(), json!(node.name));
    labels.insert("node_id".into(), json!(node.id));
    labels.insert("__meta_hearth_member".into(), json!(node.is_member.to_string()));
    for (key, value) in node.labels.iter() {
        let key = key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        labels.insert(format!("__meta_hearth_label_{key}"), json!(value));
    }
    json!({"targets": [host], "labels": labels})
}
