//! On how many nodes each service would start, restart, reload or stop.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use hearth_model::service::Service;
use hearth_model::{Labels, NodeId, NodeState, Role, Selector, ServiceName};
use hearth_nodefile::{NodeSpec, Spec};
use hearth_proto::v1::ServiceEffect;

use super::super::{causes, scope};
use super::Difference;
use crate::records::{NodeRecord, ServiceRecord};
use crate::store::State;

type Facts<'a> = (&'a BTreeSet<Role>, &'a Labels);

#[derive(Clone, Copy)]
enum Effect {
    None,
    Reload,
    Restart,
}

/// `after` has the differences made. Only the nodes in the `scope` count.
pub(super) fn of(
    differences: &[Difference],
    after: &State,
    scope: &Selector,
) -> Vec<ServiceEffect> {
    let (mut old_services, mut old_nodes) = (BTreeMap::new(), HashMap::new());
    for difference in differences {
        match (&difference.document().spec, difference.old.as_ref().map(|old| &old.spec)) {
            (_, Some(Spec::Service(name, old))) => _ = old_services.insert(name, Some(&**old)),
            (Spec::Service(name, _), _) => _ = old_services.insert(name, None),
            (
                _,
                Some(Spec::Node(NodeSpec {
                    id: Some(id),
                    roles: Some(roles),
                    labels: Some(labels),
                    ..
                })),
            ) => {
                old_nodes.insert(*id, (roles, labels));
            }
            _ => {}
        }
    }
    let running = after.all::<NodeRecord>().filter(|(_, node)| {
        node.state == NodeState::Up && !node.suspended && scope::has(scope, node)
    });
    let all: Vec<_> = running.map(|(id, node)| (*id, &node.roles, node.granted_labels())).collect();
    let facts = |wanted: &dyn Fn(&NodeId) -> bool| -> Vec<[Facts; 2]> {
        let chosen = all.iter().filter(|(id, ..)| wanted(id));
        let both = chosen.map(|(id, roles, labels)| (old_nodes.get(id), (*roles, &**labels)));
        both.map(|(old, new)| [old.copied().unwrap_or(new), new]).collect()
    };
    let (every, changed) = (facts(&|_| true), facts(&|id| old_nodes.contains_key(id)));
    let mut names: BTreeSet<_> = after.table::<ServiceRecord>().keys().collect();
    names.extend(old_services.keys());
    let effect = |name: &ServiceName| {
        let new = after.get::<ServiceRecord>(name).map(|record| &record.newest.service);
        match old_services.get(name) {
            Some(old) => count(name, [*old, new], &every),
            None => count(name, [new, new], &changed),
        }
    };
    let has_any = |one: &ServiceEffect| one.starts + one.restarts + one.reloads + one.stops > 0;
    names.into_iter().map(effect).filter(has_any).collect()
}

fn count(
    name: &ServiceName,
    services: [Option<&Service>; 2],
    nodes: &[[Facts; 2]],
) -> ServiceEffect {
    let mut total = ServiceEffect { service: name.to_string(), ..Default::default() };
    // Nodes with the same overrides have the same service, which is costly to make.
    let mut known = HashMap::new();
    for node in nodes {
        let running =
            |side: usize| services[side].filter(|one| one.selects(node[side].0, node[side].1));
        let [(_, old_labels), (_, new_labels)] = *node;
        match (running(0), running(1)) {
            (None, None) => {}
            (None, Some(_)) => total.starts += 1,
            (Some(_), None) => total.stops += 1,
            (Some(_), Some(new)) if old_labels != new_labels && causes::runs_with_labels(new) => {
                total.restarts += 1
            }
            (Some(old), Some(new)) => {
                let overrides = (old.overrides_for(old_labels), new.overrides_for(new_labels));
                let effect = || between(&old.for_node(old_labels), &new.for_node(new_labels));
                match known.entry(overrides).or_insert_with(effect) {
                    Effect::None => {}
                    Effect::Reload => total.reloads += 1,
                    Effect::Restart => total.restarts += 1,
                }
            }
        }
    }
    total
}

fn between(old: &Service, new: &Service) -> Effect {
    let (old, mut new) = (old.essence(), new.essence());
    if old == new {
        return Effect::None;
    }
    (new.files, new.secrets) = (old.files.clone(), old.secrets.clone());
    if old == new && new.reload_signal.is_some() { Effect::Reload } else { Effect::Restart }
}
