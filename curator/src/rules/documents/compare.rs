//! Finds how documents differ from the records, and shows a caller no more than they may read.

use std::collections::{BTreeSet, HashMap, HashSet};

use hearth_model::{DocumentKind, Invalid, Reason, Refusal, UserRole, printable};
use hearth_nodefile::{Document, Shown, Spec};

use super::super::{not_allowed, scope};
use super::stored::{self, Stored};
use super::{Caller, Difference, Fault, Plan, steps};
use crate::records::ServiceRecord;
use crate::store::State;

impl Plan {
    pub fn compare(
        state: &State,
        documents: Vec<(usize, Document)>,
        prune: &BTreeSet<DocumentKind>,
        caller: &Caller,
    ) -> Self {
        let (mut plan, mut rest) = (Self::new(state), documents);
        for kind in DocumentKind::ALL.iter().copied() {
            let own: Vec<_>;
            (own, rest) = rest.into_iter().partition(|(_, one)| one.kind() == kind);
            // A user prunes only the kinds that they may delete.
            let prunes = prune.contains(&kind)
                && steps::deleting_method(kind).is_some_and(|method| (caller.may)(method).is_ok());
            if own.is_empty() && !prunes {
                continue;
            }
            let stored = stored::all(state, kind, caller.request.rights);
            let mut matcher = Matcher::new(&stored, caller);
            for (place, document) in own {
                plan.warnings.extend(halted(state, &document, &mut matcher));
                match matcher.compare(place, document) {
                    Ok(difference) => {
                        plan.differences.extend(difference.into_iter().flat_map(split_host))
                    }
                    Err(refusal) => {
                        plan.faults.push(Fault { place: Some(place), key: "", refusal })
                    }
                }
            }
            let is_left_out = |one: &&Stored| {
                prunes && one.is_seen && !matcher.declared.contains(&one.document.id())
            };
            stored.iter().filter(is_left_out).for_each(|one| plan.prune(&one.document, caller));
        }
        for old in plan.differences.iter().filter_map(|one| one.old.as_ref()) {
            if let Spec::Service(name, _) = &old.spec {
                plan.bases.extend(state.get::<ServiceRecord>(name).map(|record| record.newest.id));
            }
        }
        plan
    }

    /// A deployer's services and an admin's come from different repositories, so neither prunes the other's.
    fn prune(&mut self, document: &Document, caller: &Caller) {
        let is_deployer = scope::is_deployer(caller.request.rights);
        match &document.spec {
            Spec::Service(name, service) if service.unprivileged != is_deployer => {
                let owner = if is_deployer { "an admin" } else { "a deployer" };
                self.warnings.push(format!(
                    "the service {name} is not pruned, because {owner} has applied it"
                ));
            }
            _ => {
                let (old, shown) = (Some(document.clone()), shown(caller, Some(document)));
                self.differences.push(Difference { place: None, old, new: None, shown });
            }
        }
    }
}

/// As in `ctl service show`, only an admin sees a stored service's variables and files.
fn shown(caller: &Caller, old: Option<&Document>) -> Shown {
    match old.map(|old| &old.spec).filter(|_| caller.request.by < UserRole::Admin) {
        Some(Spec::Service(_, old)) if old.unprivileged => Shown::Changes,
        Some(Spec::Service(..)) => Shown::Names,
        _ => Shown::Values,
    }
}

/// Another key is another machine. So the old Host is deleted, and the user is asked about that.
fn split_host(difference: Difference) -> Vec<Difference> {
    match [&difference.old, &difference.new].map(|side| side.as_ref().map(|one| &one.spec)) {
        [Some(Spec::Host(old)), Some(Spec::Host(new))] if old.public_key != new.public_key => {
            let Difference { place, old, new, shown } = difference;
            vec![
                Difference { place: None, old, new: None, shown },
                Difference { place, old: None, new, shown },
            ]
        }
        _ => vec![difference],
    }
}

/// Applying the same again must not resume a rollout: a job applies every file at each commit.
fn halted(state: &State, document: &Document, matcher: &mut Matcher) -> Option<String> {
    let Spec::Service(name, _) = &document.spec else { return None };
    state.get::<ServiceRecord>(name)?.halted.as_ref()?;
    matcher.difference(None, document.clone()).is_ok_and(|found| found.is_none()).then(|| {
        format!("the rollout of {name} stays halted; change the file, or continue with `ctl service apply`")
    })
}

/// Pairs the documents of one kind with what is stored.
struct Matcher<'a> {
    caller: &'a Caller<'a>,
    by_id: HashMap<String, &'a Stored>,
    /// Only nodes can share a name. One that the caller does not see is as one that does not exist.
    nodes_by_name: HashMap<String, Vec<&'a Stored>>,
    declared: HashSet<String>,
}

impl<'a> Matcher<'a> {
    fn new(stored: &'a [Stored], caller: &'a Caller<'a>) -> Self {
        let (mut by_id, mut nodes_by_name) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for one in stored {
            if one.document.kind() == DocumentKind::Node {
                if !one.is_seen {
                    continue;
                }
                nodes_by_name.entry(one.document.name()).or_default().push(one);
            }
            by_id.insert(one.document.id(), one);
        }
        Self { caller, by_id, nodes_by_name, declared: HashSet::new() }
    }

    fn compare(&mut self, place: usize, document: Document) -> Result<Option<Difference>, Refusal> {
        let id = self.find(&document)?.map_or(&document, |stored| &stored.document).id();
        if !self.declared.insert(id) {
            let (kind, name) = (document.kind(), printable(&document.name()));
            return Err(Invalid::new(format!("the {kind} {name} is declared twice")).into());
        }
        self.difference(Some(place), document)
    }

    fn difference(
        &self,
        place: Option<usize>,
        mut new: Document,
    ) -> Result<Option<Difference>, Refusal> {
        let rights = self.caller.request.rights;
        (self.caller.may)(comparing_method(&new))?;
        let stored = self.find(&new)?;
        if stored.is_some_and(|stored| !stored.is_seen) {
            let (kind, name) = (new.kind(), printable(&new.name()));
            return Err(not_allowed(format!(
                "the {kind} {name} is not for the role {rights} to change"
            )));
        }
        let old = stored.map(|stored| &stored.document);
        let keeps_secrets = new.keeps_secrets();
        new.keep_secrets(old)?;
        old.into_iter().for_each(|old| new.inherit(old));
        if old.is_some_and(|old| old.matches(&new)) {
            return Ok(None);
        }
        // A command of the deployer's could print them.
        if scope::is_deployer(rights) && keeps_secrets {
            return Err(not_allowed(
                "a deployer cannot keep the secrets of a service that it changes; give them by file, env or age",
            ));
        }
        Ok(Some(Difference {
            place,
            old: old.cloned(),
            new: Some(new),
            shown: shown(self.caller, old),
        }))
    }

    fn find(&self, document: &Document) -> Result<Option<&'a Stored>, Refusal> {
        let Spec::Node(node) = &document.spec else {
            return Ok(self.by_id.get(&document.id()).copied());
        };
        let found = match node.id {
            Some(_) => self.by_id.get(&document.id()).map(std::slice::from_ref),
            None => self.nodes_by_name.get(&document.name()).map(Vec::as_slice),
        };
        let name = printable(&document.id());
        match found.unwrap_or_default() {
            [only] => Ok(Some(only)),
            [] => Err(Refusal::new(
                Reason::NotFound,
                format!(
                    "there is no node {name}, or it is decommissioned; a document enrols no node"
                ),
            )),
            _ => Err(Refusal::new(
                Reason::Ambiguous,
                format!("several nodes are called {name}; add the id"),
            )),
        }
    }
}

/// To be told whether a value is the same is to be able to guess it. So a secret, or a service's variable, is compared
/// only for someone who may change it.
fn comparing_method(document: &Document) -> &'static str {
    match document.kind() {
        DocumentKind::Settings if document.secrets().is_empty() => "ClusterService/GetConfig",
        DocumentKind::Service => "DeploymentService/DeclareService",
        DocumentKind::Host => "HostService/ListHosts",
        DocumentKind::Registration => "RegistrationService/ListRegistrations",
        DocumentKind::Policy => "AttestationService/ListPolicies",
        DocumentKind::Trust => "AttestationService/ListTrust",
        DocumentKind::OfflinePolicy => "OfflineService/ListOffline",
        DocumentKind::LinkPolicy => "LinkService/ListLinks",
        DocumentKind::Group => "SsoService/ListGroups",
        DocumentKind::Node => "NodeService/GetNodes",
        _ => "ClusterService/Configure",
    }
}
