//! One service on this node. An exit is its runnable's failure, so the tree restarts it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::service::{Service, ServiceState};
use hearth_model::{Refusal, ServiceName};
use hearth_supervisor::{Context, Process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until, timeout};
use zeroize::Zeroizing;

use super::provision::{Held, Provision};
use super::shim::{self, Files, Order, Plan, Update};
use super::{AssignedServices, ServiceStatus, ServiceStatuses, Services};

/// For the shim's own part in an order.
const SHIM_TIMEOUT: Duration = Duration::from_secs(8);
/// How long a restart waits for a new revision or certificate.
const CATCH_UP: Duration = Duration::from_secs(5);

/// What outlasts a restart.
pub(super) struct Runner {
    statuses: ServiceStatuses,
    name: ServiceName,
    provision: Provision,
    /// What was last started, or reloaded.
    started: Option<Service>,
    state: ServiceState,
    last_error: Option<String>,
    /// Since it last stayed up.
    failures: u32,
    /// Why the cluster gives it nothing.
    refusal: Option<String>,
}

pub(super) async fn run(runner: Arc<Mutex<Runner>>, context: Context) -> anyhow::Result<()> {
    let mut runner = runner.lock().await;
    // A process that ends at once would interrupt the fetching of its successor, time after time.
    let _ = timeout(CATCH_UP, runner.fetch_while(Provision::can_catch_up)).await;
    runner.fetch_while(|provision| provision.held().is_none()).await;
    let mut next = runner.provision.held().cloned();
    while let Some(held) = next {
        next = runner.run_once(held, &context).await.inspect_err(|error| runner.fail(error))?;
    }
    Ok(())
}

impl Runner {
    pub fn new(
        worker: &Services,
        name: &ServiceName,
        wanted: watch::Receiver<AssignedServices>,
    ) -> Self {
        Self {
            statuses: worker.statuses.clone(),
            name: name.clone(),
            provision: Provision::new(worker, name, wanted),
            started: None,
            state: ServiceState::Starting,
            last_error: None,
            failures: 0,
            refusal: None,
        }
    }

    /// Runs the process until it must be replaced, and returns by what; or until the runnable is stopped.
    async fn run_once(&mut self, held: Held, context: &Context) -> anyhow::Result<Option<Held>> {
        self.take_up(&held.service);
        let (plan, mut files) = self.provision.render(&held)?;
        let time_limit = plan.stop_timeout + SHIM_TIMEOUT;
        let stop = context.stop_signal_with(plan.stop_timeout);
        self.publish();
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let mut orders = UnixStream::from_std(ours)?;
        let process = Process::new(shim::command(self.name.as_str())?);
        let process = process.named(&plan.command[0]).reading(OwnedFd::from(theirs));
        tracing::info!("starting {}", plan.command[0]);

        let mut next = None;
        let attend = async {
            let mut is_heard =
                send(&mut orders, &Order::Start(plan.clone().into(), files.clone())).await;
            let (mut unsettled_since, mut has_ended) = (None::<Instant>, false);
            // The shim confirms the start, and each new revision. Health is judged from the last of those.
            let mut unconfirmed = 1_usize;
            while is_heard {
                let wait = self.provision.held().unwrap_or(&held).service.healthy_after;
                let settles = unsettled_since.map(|since| since + wait);
                tokio::select! {
                    biased;
                    () = stop.raised() => break,
                    confirmation = orders.read_u8(), if !has_ended => {
                        has_ended = confirmation.is_err();
                        unconfirmed = unconfirmed.saturating_sub(1);
                        unsettled_since = (!has_ended && unconfirmed == 0).then(Instant::now);
                    }
                    () = sleep_until(settles.unwrap_or_else(Instant::now)), if settles.is_some() => {
                        (unsettled_since, self.state, self.failures) = (None, ServiceState::Running, 0);
                        context.healthy();
                    }
                    news = self.provision.news() => self.note(news),
                }
                let latest = self.provision.held().unwrap_or(&held).clone();
                let kept = self.provision.render(&latest).ok().filter(|(new_plan, _)| {
                    self.can_keep_process(&latest.service, has_ended)
                        && plan
                            == Plan {
                                facts: plan.facts.clone(),
                                healthy_after: plan.healthy_after,
                                ..new_plan.clone()
                            }
                });
                let Some((_, new_files)) = kept else {
                    next = Some(latest);
                    break;
                };
                let is_new_revision = self.take_up(&latest.service);
                if is_new_revision {
                    tracing::info!("reloading {}, because its files have changed", plan.command[0]);
                    (unconfirmed, unsettled_since) = (unconfirmed + 1, None);
                }
                self.publish();
                if let Some(update) = difference(&files, &new_files, is_new_revision) {
                    is_heard = send(&mut orders, &Order::Update(update)).await;
                }
                files = new_files;
            }
            if !is_heard {
                // The shim is ending, and its exit says why; or it is stuck, and is replaced.
                tokio::time::sleep(time_limit).await;
                next = self.provision.held().cloned();
            }
            send(&mut orders, &Order::Stop).await;
            time_limit
        };
        process.run_until(attend).await?;
        // The runnable may have been stopped meanwhile.
        Ok(next.filter(|_| !stop.is_raised()))
    }

    /// Returns whether `service` runs differently from the last, and so has yet to show that it stays up.
    fn take_up(&mut self, service: &Service) -> bool {
        let is_new =
            !self.started.replace(service.clone()).is_some_and(|old| runs_alike(&old, service));
        if is_new {
            (self.state, self.last_error, self.failures) = (ServiceState::Starting, None, 0);
        }
        is_new
    }

    /// Whether the process can go on for `service`, once it has been given the files.
    fn can_keep_process(&self, service: &Service, has_ended: bool) -> bool {
        let Some(started) = &self.started else { return false };
        let mut reloaded = started.clone();
        // One that is failing may be about to end again, and the new files would get the blame.
        if service.reload_signal.is_some() && !has_ended && self.state != ServiceState::Failing {
            (reloaded.files, reloaded.secrets) = (service.files.clone(), service.secrets.clone());
        }
        runs_alike(&reloaded, service)
    }

    async fn fetch_while(&mut self, is_lacking: fn(&Provision) -> bool) {
        while is_lacking(&self.provision) {
            self.publish();
            let news = self.provision.news().await;
            self.note(news);
        }
    }

    fn note(&mut self, news: Result<(), Refusal>) {
        let refusal = news.err().map(|refusal| refusal.message);
        if let Some(words) = refusal.as_ref().filter(|_| self.refusal.is_none()) {
            tracing::warn!("{words}");
        }
        self.refusal = refusal;
    }

    fn fail(&mut self, error: &anyhow::Error) {
        (self.state, self.failures) = (ServiceState::Failing, self.failures.saturating_add(1));
        // Each new text is a write to the store, and a program's last words often have the time in them.
        if self.failures.is_power_of_two() {
            self.last_error = Some(hearth_model::one_line(&format!("{error:#}")));
        }
        self.publish();
    }

    fn publish(&self) {
        let held = self.provision.held();
        // A revision that has yet to be started has done nothing to be judged by.
        let is_started = held
            .zip(self.started.as_ref())
            .is_some_and(|(held, old)| runs_alike(old, &held.service));
        let mut status = ServiceStatus {
            revision_id: held.map_or(0, |held| held.revision_id),
            state: if is_started { self.state } else { ServiceState::Starting },
            last_error: self.refusal.clone().or(self.last_error.clone()),
            certificate: held
                .and_then(|held| Some(held.certificate.certificate.claims()?.validity)),
        };
        // A revision that it cannot get has failed here, or the rollout would wait for good.
        if let Some(wanted) =
            self.provision.wanted_revision().filter(|id| *id != status.revision_id)
            && self.refusal.is_some()
        {
            (status.revision_id, status.state) = (wanted, ServiceState::Failing);
        }
        let change = |all: &mut std::collections::BTreeMap<_, _>| {
            all.insert(self.name.clone(), status.clone()).is_none_or(|old| old != status)
        };
        self.statuses.send_if_modified(change);
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.statuses.send_modify(|all| drop(all.remove(&self.name)));
    }
}

/// Whether one's process will do for the other. Where a service runs, and how it rolls out, is no matter to that.
fn runs_alike(one: &Service, other: &Service) -> bool {
    let mut one = one.clone();
    (one.role, one.selector) = (other.role.clone(), other.selector.clone());
    (one.batch, one.healthy_after) = (other.batch, other.healthy_after);
    one.certificate_lifetime = other.certificate_lifetime;
    one == *other
}

fn difference(old: &Files, new: &Files, is_new_revision: bool) -> Option<Update> {
    let changed: Files = (new.iter())
        .filter(|(name, contents)| old.get(*name) != Some(contents))
        .map(|(name, contents)| (name.clone(), contents.clone()))
        .collect();
    let removed = old.keys().filter(|name| !new.contains_key(*name)).cloned().collect();
    // Only a new revision removes a file.
    (is_new_revision || !changed.is_empty()).then_some(Update { changed, removed, is_new_revision })
}

/// Returns whether the shim has taken it.
async fn send(orders: &mut UnixStream, order: &Order) -> bool {
    let mut line = Zeroizing::new(serde_json::to_vec(order).unwrap_or_default());
    line.push(b'\n');
    matches!(timeout(SHIM_TIMEOUT, orders.write_all(&line)).await, Ok(Ok(())))
}
