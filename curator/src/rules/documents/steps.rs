//! Turns differences into steps. A step runs the rule that one of the single commands runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hearth_attest::VendorCertificate;
use hearth_model::service::Service;
use hearth_model::{
    AdmissionPolicy, ClusterConfig, DocumentKind, LabelChange, Labels, NodeId, Reason, Refusal,
    Rights, Role, ServiceName, printable,
};
use hearth_nodefile::{Document, Host, NodeSpec, Spec};
use hearth_pki::Bytes;

use super::super::members::Alive;
use super::super::nodes::Departure;
use super::super::registrations::NewRegistration;
use super::super::resource::{self, Request};
use super::super::{
    conflict, groups, nodes, pcr_policies, policy, scope, services, settings, trust,
};
use super::{Difference, Fault};
use crate::audit::Target;
use crate::records::*;
use crate::store::{State, Txn};

/// It returns whether it has changed anything.
type Rule = dyn Fn(&mut Txn, Request) -> Result<bool, Refusal> + Send + Sync;

pub(crate) struct Step {
    /// Whose row of the access table it needs.
    pub method: &'static str,
    pub target: Target,
    /// If it reads nothing that such a step for another subject writes, they can share a transaction.
    pub sole_subject: Option<String>,
    place: Option<usize>,
    /// Its kind and name, for a message.
    about: String,
    /// The document's key that a refusal is most likely about.
    key: &'static str,
    rule: Box<Rule>,
}

/// A node first loses roles, then gets its labels, and then gains roles. So it never has more than before or after.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Order {
    /// These free names, ranges and ports.
    EarlyDeletion,
    Declaration(DocumentKind, usize),
    /// After its successor is there, so that no node is locked out in between.
    LateDeletion,
}

impl Step {
    pub fn run(&self, txn: &mut Txn, request: Request) -> Result<bool, Refusal> {
        (self.rule)(txn, request)
    }

    pub fn fault(&self, Refusal { reason, message, .. }: Refusal) -> Fault {
        let message = if self.place.is_some() {
            message
        } else {
            format!("cannot delete {}: {message}", self.about)
        };
        let is_about_key = self.key != "artifact" || reason == Reason::NotFound;
        Fault {
            place: self.place,
            key: if is_about_key { self.key } else { "" },
            refusal: Refusal::new(reason, message),
        }
    }

    fn new(
        difference: &Difference,
        method: &'static str,
        rule: impl Fn(&mut Txn, Request) -> Result<bool, Refusal> + Send + Sync + 'static,
    ) -> Self {
        let document = difference.document();
        let target = match &document.spec {
            Spec::Node(NodeSpec { id: Some(id), .. }) => Target::named(*id, document.name()),
            _ => Target::new(document.name()),
        };
        let is_alone = [DocumentKind::Node, DocumentKind::Host, DocumentKind::Trust]
            .contains(&document.kind());
        Self {
            method,
            target,
            sole_subject: is_alone.then(|| document.id()),
            place: difference.place,
            about: format!("the {} {}", document.kind(), printable(&document.name())),
            key: "",
            rule: Box::new(rule),
        }
    }
}

pub(super) fn deleting_method(kind: DocumentKind) -> Option<&'static str> {
    Some(match kind {
        DocumentKind::Service => "ServiceService/DeleteService",
        DocumentKind::Host => "HostService/DeleteHost",
        DocumentKind::Registration => "RegistrationService/DeleteRegistration",
        DocumentKind::Policy => "AttestationService/RemovePolicy",
        DocumentKind::Trust => "AttestationService/RemoveTrust",
        DocumentKind::OfflinePolicy => "OfflineService/RemoveOffline",
        DocumentKind::LinkPolicy => "LinkService/RemoveLink",
        DocumentKind::Group => "SsoService/RevokeGroup",
        _ => return None,
    })
}

/// The steps in order, and the Hosts to apply, with their documents' places.
pub(super) fn of(
    differences: &[Difference],
    state: &State,
    rights: &Rights,
    alive: &Alive,
) -> (Vec<Step>, Vec<(Option<usize>, HostRecord)>) {
    let (mut steps, mut hosts, ranks) = (Vec::new(), Vec::new(), service_ranks(differences));
    let leavers = leavers(differences);
    for difference in differences {
        let kind = difference.document().kind();
        let [old, new] =
            [&difference.old, &difference.new].map(|side| side.as_ref().map(|one| &one.spec));
        match (old, new) {
            (Some(Spec::Node(old)), Some(Spec::Node(new))) => {
                steps.extend(node(difference, [old, new], &leavers, alive))
            }
            (_, Some(Spec::Host(new))) => hosts.push((difference.place, host(new))),
            (old, Some(Spec::Service(name, new))) => {
                let mut service = Service::clone(new);
                service.unprivileged |= scope::is_deployer(rights);
                let planned = old.and_then(|_| revision_id(state.get(name)));
                let (order, name) = (Order::Declaration(kind, ranks[name]), name.clone());
                let apply = move |txn: &mut Txn, request: Request| {
                    if revision_id(txn.get(&name)) != planned {
                        return Err(conflict(format!(
                            "someone else has just changed the service {name}"
                        )));
                    }
                    Ok(resource::apply::<ServiceRecord>(txn, &name, &service, request)?.changed)
                };
                let step = Step::new(difference, "DeploymentService/DeclareService", apply);
                steps.push((order, Step { key: "artifact", ..step }));
            }
            (_, Some(_)) => steps.extend(
                declaration(difference, state).map(|step| (Order::Declaration(kind, 0), step)),
            ),
            (_, None) => steps.extend(deletion(difference)),
        }
    }
    steps.sort_by_key(|(order, _)| *order);
    (steps.into_iter().map(|(_, step)| step).collect(), hosts)
}

fn revision_id(record: Option<&ServiceRecord>) -> Option<u64> {
    record.map(|record| record.newest.id)
}

/// The nodes that are to lose a role with which they hold data. They are judged together, as in one command.
fn leavers(differences: &[Difference]) -> BTreeMap<Role, Arc<[NodeId]>> {
    let leaving = |role: &Role| {
        let has = |node: &NodeSpec| node.roles.as_ref().is_some_and(|roles| roles.contains(role));
        let ids = differences.iter().filter_map(|one| {
            match (&one.old.as_ref()?.spec, &one.new.as_ref()?.spec) {
                (Spec::Node(old), Spec::Node(new)) if has(old) && !has(new) => old.id,
                _ => None,
            }
        });
        ids.collect()
    };
    [Role::consensus(), Role::kubernetes_controller()]
        .map(|role| (role.clone(), leaving(&role)))
        .into()
}

/// A service's rank is above that of each one that it uses, unless they use each other.
fn service_ranks(differences: &[Difference]) -> BTreeMap<&ServiceName, usize> {
    let services = differences.iter().filter_map(|one| match &one.new.as_ref()?.spec {
        Spec::Service(name, service) => Some((name, &service.uses)),
        _ => None,
    });
    let (mut unseen, mut ranks): (BTreeMap<_, _>, _) = (services.collect(), BTreeMap::new());
    while let Some((name, uses)) = unseen.pop_first() {
        let mut path = vec![(name, uses.iter())];
        while let Some((name, uses)) = path.last_mut() {
            match uses.find_map(|used| unseen.remove_entry(used)) {
                Some((used, uses)) => path.push((used, uses.iter())),
                None => {
                    ranks.insert(*name, ranks.len());
                    path.pop();
                }
            }
        }
    }
    ranks
}

fn host(host: &Host) -> HostRecord {
    let mut policy = AdmissionPolicy::default();
    (policy.labels, policy.roles) = (host.labels.clone(), host.roles.clone());
    (policy.auto_approve, policy.uses) = (true, Some(1));
    let (name, pod_cidrs) = (host.name.clone(), host.pod_cidrs.clone());
    HostRecord { name, join_key: host.public_key, policy, pod_cidrs, made_by: None }
}

fn node(
    difference: &Difference,
    [old, new]: [&NodeSpec; 2],
    leavers: &BTreeMap<Role, Arc<[NodeId]>>,
    alive: &Alive,
) -> Vec<(Order, Step)> {
    let Some(id) = old.id else { return Vec::new() };
    let order = |phase| Order::Declaration(DocumentKind::Node, phase);
    let set_role = |role: &Role, has: bool| {
        let (role, alive, departure) = (role.clone(), alive.clone(), Departure::by_role(role, has));
        let going = leavers.get(&role).cloned().unwrap_or_default();
        let rule = move |txn: &mut Txn, request: Request| {
            scope::check_node(txn, &request.rights.selector, id)?;
            policy::check_node(txn, id, request.by)?;
            policy::check_roles(txn.unguarded(), &[role.clone()].into(), request.by)?;
            departure.check(txn, &going, &alive)?;
            nodes::set_role(txn, id, &role, has, request.now)
        };
        let method = if has { "NodeService/AddRole" } else { "NodeService/RemoveRole" };
        let mut step = Step { key: "roles", ..Step::new(difference, method, rule) };
        step.sole_subject.take_if(|_| departure != Departure::No);
        (order(if has { 2 } else { 0 }), step)
    };
    let [had, has]: [BTreeSet<Role>; 2] =
        [old, new].map(|side| side.roles.clone().unwrap_or_default());
    let mut steps: Vec<_> = had.difference(&has).map(|role| set_role(role, false)).collect();
    steps.extend(has.difference(&had).map(|role| set_role(role, true)));

    let [had, has]: [Labels; 2] = [old, new].map(|side| side.labels.clone().unwrap_or_default());
    if had != has {
        let mut set = has.clone();
        had.iter()
            .filter(|(key, value)| has.get(key) == Some(value))
            .for_each(|(key, _)| set.remove(key));
        let gone = had.iter().filter(|(key, _)| has.get(key).is_none());
        let change = LabelChange::new(set, gone.map(|(key, _)| key.into()).collect());
        let label = move |txn: &mut Txn, request: Request| {
            nodes::label(txn, id, &change.clone()?, request.rights)
        };
        steps.push((
            order(1),
            Step { key: "labels", ..Step::new(difference, "NodeService/LabelNode", label) },
        ));
    }
    steps
}

fn declaration(difference: &Difference, state: &State) -> Option<Step> {
    Some(match difference.new.as_ref()?.spec.clone() {
        Spec::Settings(new) => {
            let Spec::Settings(old) = &difference.old.as_ref()?.spec else { return None };
            let (mut changed, old) = (new.to_arguments(), old.to_arguments());
            changed.retain(|key, value| old.get(key) != Some(value));
            let key =
                ClusterConfig::KEYS.iter().find(|key| changed.contains_key(**key)).unwrap_or(&"");
            let step = Step::new(difference, "ClusterService/Configure", move |txn, request| {
                Ok(settings::change(txn, &changed, request.force)?.0)
            });
            Step { key, target: Target::new(state.get::<ClusterRecord>(&Only)?.id), ..step }
        }
        Spec::Registration { name, url, terms } => {
            let new = NewRegistration { url, terms };
            Step::new(difference, "RegistrationService/CreateRegistration", move |txn, request| {
                match resource::apply::<RegistrationRecord>(txn, &name, &new, request)? {
                    applied if applied.differs => Err(conflict(format!(
                        "the registration {name} cannot change, since its JWTs are in use; give it a new name, or first run `ctl registration delete {name}`"
                    ))),
                    applied => Ok(applied.changed),
                }
            })
        }
        Spec::Policy { name, selector, pcrs, artifact } => {
            let step =
                Step::new(difference, "AttestationService/AddPolicy", move |txn, request| {
                    let record =
                        PolicyRecord::new(txn, selector.clone(), pcrs.clone(), artifact.clone())?;
                    pcr_policies::replace(txn, &name, &record, request)
                });
            Step { key: "artifact", ..step }
        }
        Spec::TrustedCa(der) => {
            let name = VendorCertificate::find_all(&der).first()?.subject();
            let subject = Trusted::Ca { certificate: Bytes(der), name };
            Step::new(difference, "AttestationService/AddTrust", move |txn, request| {
                Ok(trust::add(txn, &subject, request.now))
            })
        }
        Spec::TrustedEk(hash, grants) => {
            Step::new(difference, "AttestationService/AddTrust", move |txn, request| {
                grants
                    .iter()
                    .try_for_each(|one| policy::check(txn.unguarded(), one, "", request.by))?;
                // A file that stays in git must not let a stolen machine in again.
                let admitted =
                    match txn.get::<TrustRecord>(&TrustId::of_ek(hash)).map(|old| &old.subject) {
                        Some(Trusted::Ek { admitted, .. }) => *admitted,
                        _ => None,
                    };
                Ok(trust::add(
                    txn,
                    &Trusted::Ek { hash, policy: grants.clone(), admitted },
                    request.now,
                ))
            })
        }
        Spec::OfflinePolicy { name, selector, limit, alone } => {
            let record = OfflineRecord { selector, limit, alone };
            Step::new(difference, "OfflineService/AllowOffline", move |txn, request| {
                Ok(resource::apply::<OfflineRecord>(txn, &name, &record, request)?.changed)
            })
        }
        Spec::LinkPolicy { name, selector, limits } => {
            let record = LinkRecord { selector, limits };
            Step::new(difference, "LinkService/LimitLink", move |txn, request| {
                Ok(resource::apply::<LinkRecord>(txn, &name, &record, request)?.changed)
            })
        }
        Spec::Group(name, rights) => {
            Step::new(difference, "SsoService/GrantGroup", move |txn, request| {
                Ok(groups::grant(txn, &name, &rights, request.now)?.0)
            })
        }
        Spec::Service(..) | Spec::Host(_) | Spec::Node(_) => return None,
    })
}

fn deletion(difference: &Difference) -> Option<(Order, Step)> {
    let old: &Document = difference.old.as_ref()?;
    let rule: Box<Rule> = match old.spec.clone() {
        Spec::Service(name, _) => {
            Box::new(move |txn, request| services::delete(txn, &name, request))
        }
        Spec::Host(host) => Box::new(move |txn, request| {
            resource::delete_at::<HostRecord>(
                txn,
                Some(host.public_key.node_id()),
                &host.name,
                request,
            )
        }),
        Spec::Registration { name, .. } => Box::new(move |txn, request| {
            resource::delete::<RegistrationRecord>(txn, &name, request)
        }),
        Spec::Policy { name, .. } => {
            Box::new(move |txn, request| resource::delete::<PolicyRecord>(txn, &name, request))
        }
        Spec::OfflinePolicy { name, .. } => {
            Box::new(move |txn, request| resource::delete::<OfflineRecord>(txn, &name, request))
        }
        Spec::LinkPolicy { name, .. } => {
            Box::new(move |txn, request| resource::delete::<LinkRecord>(txn, &name, request))
        }
        Spec::TrustedCa(_) | Spec::TrustedEk(..) => {
            let id = old.id().parse().ok()?;
            Box::new(move |txn, _| trust::remove(txn, &id).map(|()| true))
        }
        Spec::Group(name, _) => Box::new(move |txn, _| Ok(groups::revoke(txn, &name))),
        Spec::Settings(_) | Spec::Node(_) => return None,
    };
    let is_early = [DocumentKind::Service, DocumentKind::Host].contains(&old.kind());
    let order = if is_early { Order::EarlyDeletion } else { Order::LateDeletion };
    Some((order, Step::new(difference, deleting_method(old.kind())?, rule)))
}

#[cfg(test)]
mod tests {
    use hearth_nodefile::Sources;

    use super::*;

    #[test]
    fn a_service_comes_after_those_that_it_uses_and_a_circle_ends() {
        let difference = |(name, uses)| {
            let text = format!("name = '{name}'\nselector = ''\ncommand = 'true'\nuses = [{uses}]");
            let new = Document::parse(&text, &mut Sources::default())
                .unwrap()
                .pop()
                .map(|one| one.document);
            Difference { place: None, old: None, new, shown: hearth_nodefile::Shown::Values }
        };
        let all =
            [("a", "'c', 'absent'"), ("b", "'b'"), ("c", "'b', 'd'"), ("d", "'c'")].map(difference);
        let ranks: Vec<_> = service_ranks(&all).into_values().collect();
        assert_eq!(ranks, [3, 0, 2, 1]);
    }
}
