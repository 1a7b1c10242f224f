//! Watching an update.

use serde_json::Value;

use super::{Lab, eventually};

impl Lab {
    /// A node's entry in the latest update.
    #[track_caller]
    pub fn update_of(&self, name: &str) -> Value {
        let updates = self.json("update status");
        let mut nodes = updates[0]["nodes"].as_array().into_iter().flatten();
        nodes.find(|node| node["name"] == name).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_update(&self, name: &str, state: &str) -> Value {
        eventually(|| self.update_of(name), |node| node["state"] == state)
    }
}
