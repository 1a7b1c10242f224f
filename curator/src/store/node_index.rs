//! Finds the few nodes that one node's call needs. A pass over the fleet for each call would take quadratic time.

use std::collections::{BTreeSet, HashMap};

use hearth_model::{NodeId, NodeState};

use crate::records::NodeRecord;

#[derive(Clone, Default)]
pub(super) struct NodeIndex {
    pub site_label: String,
    /// Those that wait for approval.
    pub waiting: BTreeSet<NodeId>,
    /// By the value of the site label, whoever has set it.
    pub sites: HashMap<String, BTreeSet<NodeId>>,
}

impl NodeIndex {
    pub fn of<'a>(
        site_label: &str,
        nodes: impl Iterator<Item = (&'a NodeId, &'a NodeRecord)>,
    ) -> Self {
        let mut index = Self { site_label: site_label.into(), ..Self::default() };
        nodes.for_each(|(id, node)| index.add(*id, node));
        index
    }

    pub fn add(&mut self, id: NodeId, node: &NodeRecord) {
        if node.state == NodeState::New {
            self.waiting.insert(id);
        }
        if let Some(site) = node.labels.get(&self.site_label) {
            self.sites.entry(site.into()).or_default().insert(id);
        }
    }

    pub fn remove(&mut self, id: NodeId, node: &NodeRecord) {
        self.waiting.remove(&id);
        if let Some(site) = node.labels.get(&self.site_label)
            && self.sites.get_mut(site).is_some_and(|all| all.remove(&id) && all.is_empty())
        {
            self.sites.remove(site);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::records::*;
    use crate::store::{State, golden};

    #[test]
    fn a_site_follows_labels_deletions_damage_and_the_choice_of_label() {
        let mut state = golden().0;
        let (id, node) = state.all::<NodeRecord>().next().unwrap();
        let (id, path, mut node) = (*id, NodeRecord::path(id), json!(node));
        let mut cluster = json!(state.single::<ClusterRecord>().unwrap());
        let usual = state.single::<ClusterRecord>().unwrap().config.site_label.to_string();
        let sites = |state: &State| {
            let has = |site: &&str| state.nodes_at(site).any(|(other, _)| *other == id);
            ["a", "b", "c"].into_iter().filter(has).collect::<String>()
        };
        let mut label = |state: &mut State, labels| {
            node["labels"] = labels;
            state.apply(&path, 2, Some(node.to_string().as_bytes())).unwrap();
            sites(state)
        };
        assert_eq!(label(&mut state, json!({&usual: "a"})), "a");
        assert_eq!(label(&mut state, json!({&usual: "b", "shop": "c"})), "b");

        cluster["config"]["site_label"] = "shop".into();
        state.apply(&ClusterRecord::path(&Only), 3, Some(cluster.to_string().as_bytes())).unwrap();
        assert_eq!(sites(&state), "c");
        assert_eq!(sites(&state.fork()), "c");

        assert!(state.apply(&path, 4, Some(b"{")).is_err());
        assert_eq!(sites(&state), "c");
        state.note_damage(path.as_bytes(), 4);
        assert_eq!(label(&mut state, json!({&usual: "a"})), "");
    }
}
