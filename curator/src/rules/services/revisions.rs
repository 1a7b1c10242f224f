//! Making a service's revisions: by a declaration, by going back, or by an order to restart.

use hearth_model::artifact::ArtifactKind;
use hearth_model::service::{KeyType, Service};
use hearth_model::{Invalid, Refusal, Rights, Selector, ServiceName, UserRole};
use hearth_pki::P256Authority;

use super::super::resource::{self, Change, Diff, Request, Resource};
use super::super::{conflict, rollout, scope};
use super::{MAX_SERVICES, require_level};
use crate::records::*;
use crate::store::{State, Txn};

/// With so many of the largest, a record still fits one transaction.
const MAX_EARLIER: usize = 3;
const MAX_PAST: usize = 20;
/// A curator of release 0.1.0 keeps no more of a node's report.
const MAX_SERVICES_AT_LEVEL_0: usize = 64;

impl Resource for ServiceRecord {
    type Name = ServiceName;
    type Spec = Service;
    const NOUN: &str = "service";
    const COMMAND: &str = "ctl service";
    const MAY_DELETE_ABSENT: bool = true;

    fn id(name: &ServiceName, _: &Self::Spec) -> ServiceName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &ServiceName) -> Option<ServiceName> {
        Some(name.clone())
    }

    fn check_scope(
        txn: &mut Txn,
        name: &ServiceName,
        new: &Service,
        by: &Rights,
    ) -> Result<(), Refusal> {
        scope::check_declaration(txn, by, name, new)
    }

    fn validate(txn: &mut Txn, service: &Service, by: UserRole) -> Result<(), Refusal> {
        require_level(txn.unguarded(), service.level())?;
        let named = [(&service.artifact, false), (&service.image, true)];
        for (name, is_root) in
            named.into_iter().filter_map(|(name, is_root)| Some((name.as_ref()?, is_root)))
        {
            let fault = match resource::get::<ArtifactRecord>(txn, name, by)?.kind {
                ArtifactKind::Container if is_root => continue,
                _ if is_root => "is no container image; name it with `artifact`, and not `image`",
                ArtifactKind::Container => {
                    "is a container image; name it with `image`, and not `artifact`"
                }
                _ => continue,
            };
            return Err(Invalid::new(format!("{name} {fault}")).into());
        }
        Ok(())
    }

    fn matches(&self, service: &Service) -> bool {
        self.newest.service == *service
    }

    /// The same declaration again lets a rollout that is held up go on.
    fn change(
        txn: &mut Txn,
        name: &ServiceName,
        service: &Service,
        diff: Diff<Self>,
        request: Request,
    ) -> Result<Change<Self>, Refusal> {
        let state = txn.unguarded();
        if let Diff::Same(old) = diff {
            let same = rollout::resume(state, name, old);
            let outcome = if same.halted.is_some() { "stays halted" } else { "goes on" };
            return Ok(Change::Write(same, format!("revision {} {outcome}", old.newest.number)));
        }
        match (diff.stored(), state.all::<Self>().len()) {
            (None, MAX_SERVICES..) => {
                let message = format!("a cluster has at most {MAX_SERVICES} services; delete one");
                return Err(Invalid::new(message).into());
            }
            (None, MAX_SERVICES_AT_LEVEL_0..) => require_level(state, 1)?,
            _ => {}
        }
        if service.key_type == KeyType::P256 && txn.get::<ServiceAuthorityRecord>(&Only).is_none() {
            let signer = P256Authority::generate(&state.single::<ClusterRecord>()?.config.domain)?;
            txn.put(&Only, &ServiceAuthorityRecord { signer, next: None, former: None });
        }
        let record = revise(txn, name, diff.stored(), service, (0, Cause::Apply), request);
        let user = service.user.as_ref().map(|user| format!(", as {user}")).unwrap_or_default();
        let what = service
            .command
            .iter()
            .take(1)
            .cloned()
            .chain(service.artifacts().map(ToString::to_string));
        let description = format!(
            "revision {}: {}{user}",
            record.newest.number,
            what.collect::<Vec<_>>().join(", ")
        );
        Ok(Change::Write(record, description))
    }
}

/// Deletes a service with its history, which has secrets too. Returns whether that is a change.
pub(crate) fn delete(txn: &mut Txn, name: &ServiceName, request: Request) -> Result<bool, Refusal> {
    scope::check_service(txn, request.rights, name)?;
    if !txn.unguarded().is_damaged::<ServiceHistoryRecord>(name)
        && txn.get::<ServiceHistoryRecord>(name).is_some()
    {
        txn.delete::<ServiceHistoryRecord>(name);
    }
    resource::delete::<ServiceRecord>(txn, name, request)
}

/// Returns whether that is a change, and the revision that the nodes go to. A new revision gets the `id`, by which a
/// repeated call is known.
pub(crate) fn roll_back(
    txn: &mut Txn,
    name: &ServiceName,
    id: u64,
    request: Request,
) -> Result<(bool, Revision), Refusal> {
    let old = resource::get::<ServiceRecord>(txn, name, request.by)?;
    require_level(txn.unguarded(), 1)?;
    // Taking a rollback back would bring the bad revision to every node at once.
    if old.newest.id == id || matches!(old.newest.cause, Cause::RollBack(_)) && old.is_rolling() {
        return Ok((false, old.newest.clone()));
    }
    let none = || {
        conflict(format!(
            "{name} has no earlier revision to go back to; apply another file, or delete it"
        ))
    };
    if old.newest.reach != Reach::Everyone {
        let (former, mut record) = (old.last_complete().ok_or_else(none)?, old.clone());
        record.halted.get_or_insert_with(|| {
            format!("a user has rolled revision {} back", old.newest.number)
        });
        record.take_back();
        txn.describe(format_args!("from revision {} to {}", old.newest.number, former.number));
        return Ok((txn.put(name, &record), former.clone()));
    }
    let former = history(txn.unguarded(), name, old).and_then(|history| history.former.as_ref());
    let former = former.ok_or_else(none)?;
    ServiceRecord::validate(txn, &former.service, request.by)?;
    let record = revise(
        txn,
        name,
        Some(old),
        &former.service,
        (id, Cause::RollBack(former.number)),
        request,
    );
    txn.describe(format_args!(
        "revision {} is revision {} again",
        record.newest.number, former.number
    ));
    Ok((txn.put(name, &record), record.newest))
}

/// Orders a restart of a service, or a run of a job, as a revision that changes nothing else.
pub(crate) fn restart(
    txn: &mut Txn,
    name: &ServiceName,
    selector: &Selector,
    is_job: bool,
    id: u64,
    request: Request,
) -> Result<Revision, Refusal> {
    let (state, old) = (txn.unguarded(), resource::get::<ServiceRecord>(txn, name, request.by)?);
    require_level(state, 1)?;
    if old.newest.id == id {
        return Ok(old.newest.clone());
    }
    // Under a new id, a revision that has halted would reach further nodes.
    let is_settled =
        |complete: &&Revision| old.is_rolled_back || complete.service == old.newest.service;
    // A job that has failed is not tried again by itself, so this is the way to do that.
    let is_retry = is_job && old.halted.is_some() && *selector == Selector::default();
    let complete = old.last_complete().filter(is_settled).or(is_retry.then_some(&old.newest)).ok_or_else(|| {
        conflict(format!("the rollout of revision {} has not finished; wait for it, or run `ctl service rollback {name}`", old.newest.number))
    })?;
    if complete.service.job.is_some() != is_job {
        let (what, command) =
            if is_job { ("has no schedule", "restart") } else { ("is a job", "run") };
        return Err(Invalid::new(format!("{name} {what}; use `ctl service {command}`")).into());
    }
    let record = revise(
        txn,
        name,
        Some(old),
        &complete.service,
        (id, Cause::Restart(selector.clone())),
        request,
    );
    let mut nodes = state
        .all::<NodeRecord>()
        .filter(|(_, node)| super::is_ordered(&record.newest, node))
        .peekable();
    if nodes.peek().is_none() {
        return Err(conflict(format!("no node of {name} matches")));
    }
    if let Some((_, old)) =
        nodes.find(|(id, _)| state.is_present(**id) && super::level_of(state, **id) == 0)
    {
        return Err(conflict(format!(
            "{} runs a release that takes no such order; update it, or leave it out with -l",
            old.name
        )));
    }
    txn.describe(format_args!("revision {}; selector: [{selector}]", record.newest.number));
    txn.put(name, &record);
    Ok(record.newest)
}

/// A curator of release 0.1.0 changes a service and not its history, which then counts for nothing.
pub(crate) fn history<'a>(
    state: &'a State,
    name: &ServiceName,
    record: &ServiceRecord,
) -> Option<&'a ServiceHistoryRecord> {
    state.get::<ServiceHistoryRecord>(name).filter(|history| history.newest_id == record.newest.id)
}

/// The record with a new revision. This writes the history, and the caller writes the record.
fn revise(
    txn: &mut Txn,
    name: &ServiceName,
    old: Option<&ServiceRecord>,
    service: &Service,
    (id, cause): (u64, Cause),
    request: Request,
) -> ServiceRecord {
    let revisions = old.into_iter().flat_map(ServiceRecord::revisions);
    let mut earlier: Vec<_> = revisions.filter(|one| one.reach != Reach::NoOne).cloned().collect();
    // The nodes of the one that must go have halted a rollout, so they lose little by going at once.
    let reach = if earlier.len() > MAX_EARLIER { earlier.remove(0).reach } else { Reach::NoOne };
    let newest = Revision {
        id: if id == 0 { fastrand::u64(1..) } else { id },
        number: old.map_or(0, |old| old.newest.number) + 1,
        applied: request.now,
        reach,
        service: service.clone(),
        cause,
    };
    let state = txn.unguarded();
    if let Some(old) = old.filter(|_| !state.is_damaged::<ServiceHistoryRecord>(name)) {
        let kept = history(state, name, old);
        let replaced = old.last_complete().filter(|complete| complete.service != *service);
        let past =
            std::iter::once(old.summary()).chain(kept.iter().flat_map(|kept| kept.past.clone()));
        let history = ServiceHistoryRecord {
            newest_id: newest.id,
            former: replaced.or(kept.and_then(|kept| kept.former.as_ref())).cloned(),
            past: past.take(MAX_PAST).collect(),
        };
        txn.put(name, &history);
    }
    ServiceRecord { newest, earlier, wave: Default::default(), halted: None, is_rolled_back: false }
}
