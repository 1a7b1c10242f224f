//! Applying many documents at once.
//!
//! [`compare`] finds how they differ from the records. [`steps`] turns each difference into the rules that the single
//! commands run. [`Plan::rehearse`] runs those on a copy of the records, which finds every refusal and an order that
//! works, before anything is written.

mod compare;
mod effects;
mod steps;
pub(crate) mod stored;

use hearth_model::Refusal;
use hearth_nodefile::{Document, Shown};
use hearth_proto::v1::ServiceEffect;
pub(crate) use steps::Step;

use super::hosts::HostSet;
use super::members::Alive;
use super::resource::Request;
use crate::records::{HostRecord, LastApplyRecord, Only};
use crate::store::{State, Txn};

/// A step that is refused is tried again after the others, in case it depends on one of them.
const PASSES: usize = 3;

pub(crate) struct Caller<'a> {
    pub request: Request<'a>,
    /// Checks the caller against a method's row of the access table, and gives the row's action.
    pub may: &'a dyn Fn(&str) -> Result<&'static str, Refusal>,
    /// Begins each transaction.
    pub confirm: &'a dyn Fn(&mut Txn) -> Result<(), Refusal>,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub differences: Vec<Difference>,
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
    pub effects: Vec<ServiceEffect>,
    /// In order, each with its action in the audit log. The Hosts come after them.
    pub steps: Vec<(&'static str, Step)>,
    pub hosts: Vec<HostRecord>,
    /// The revision of the last application, and of each service that is to change. A text does not show a new secret.
    bases: Vec<u64>,
}

/// At least one side is there.
pub(crate) struct Difference {
    /// Among the documents. A deletion has none.
    pub place: Option<usize>,
    pub old: Option<Document>,
    pub new: Option<Document>,
    shown: Shown,
}

pub(crate) struct Fault {
    pub place: Option<usize>,
    pub key: &'static str,
    pub refusal: Refusal,
}

impl Difference {
    pub fn document(&self) -> &Document {
        self.new.as_ref().or(self.old.as_ref()).expect("a difference has a side")
    }

    /// Before and after, with no secret.
    pub fn texts(&self) -> [String; 2] {
        let text = |side: &Option<Document>, earlier| {
            side.as_ref().map(|one| one.to_shown_text(earlier, self.shown)).unwrap_or_default()
        };
        [text(&self.old, None), text(&self.new, self.old.as_ref())]
    }
}

impl Plan {
    fn new(state: &State) -> Self {
        let last = state.table::<LastApplyRecord>().get(&Only);
        Self {
            bases: vec![last.map_or(0, |(revision, _)| revision.cast_unsigned())],
            ..Self::default()
        }
    }

    pub fn of_faults(faults: Vec<Fault>) -> Self {
        Self { faults, ..Self::default() }
    }

    /// It changes if someone else applies documents, or changes a resource that this plan would.
    pub fn fingerprint(&self) -> [u8; 32] {
        let texts = self.differences.iter().flat_map(Difference::texts);
        let hashes = texts.flat_map(|text| hearth_pki::sha256(text.as_bytes()));
        hearth_pki::sha256(
            &hashes
                .chain(self.bases.iter().flat_map(|base| base.to_be_bytes()))
                .collect::<Vec<_>>(),
        )
    }

    /// `state` is a copy of the records that the differences were found in.
    pub fn rehearse(&mut self, mut state: State, caller: &Caller, alive: &Alive) {
        let (mut due, hosts) = steps::of(&self.differences, &state, caller.request.rights, alive);
        for pass in 1..=PASSES {
            for step in std::mem::take(&mut due) {
                let outcome = (caller.may)(step.method).and_then(|action| {
                    state.pretend(|txn| {
                        (caller.confirm)(txn).and_then(|()| step.run(txn, caller.request))
                    })?;
                    Ok(action)
                });
                match outcome {
                    Ok(action) => self.steps.push((action, step)),
                    Err(_) if pass < PASSES => due.push(step),
                    Err(refusal) => self.faults.push(step.fault(refusal)),
                }
            }
        }
        let places: Vec<_>;
        (places, self.hosts) = hosts.into_iter().unzip();
        let allowed = (caller.may)("HostService/ApplyHosts")
            .and_then(|_| (caller.confirm)(&mut Txn::new(&state)));
        let refusals = match allowed {
            Ok(()) => HostSet::faults(&state, &self.hosts, caller.request),
            Err(refusal) => (0..places.len()).map(|at| (at, refusal.clone())).collect(),
        };
        let fault = |(at, refusal): (usize, Refusal)| Fault { place: places[at], key: "", refusal };
        self.faults.extend(refusals.into_iter().map(fault));
        if self.faults.is_empty() {
            self.effects = effects::of(&self.differences, &state, &caller.request.rights.selector);
        }
    }
}
