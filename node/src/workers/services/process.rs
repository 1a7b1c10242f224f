//! One process of a service, from the daemon's side: it is started under a shim, given its news, and judged.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use futures_util::future::BoxFuture;
use hearth_model::service::{Limits, ServiceState};
use hearth_model::{ServiceName, format_duration};
use hearth_supervisor::{Context, Process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::time::{Instant, sleep_until, timeout};
use zeroize::Zeroizing;

use super::cgroup::Cgroup;
use super::health::Health;
use super::held::Held;
use super::render::render;
use super::runner::Runner;
use super::shim::{self, Event, Files, Order, Plan, Update};

/// For the shim's own part in an order.
const SHIM_TIMEOUT: Duration = Duration::from_secs(8);
/// Each new text of a failing probe is a write to the store, and may have the time in it.
const PROBE_TEXT_PAUSE: Duration = Duration::from_secs(10);

/// Runs a shim on its end of a socket, as [`Process::run_until`] runs a program. The text is the program's name.
pub(crate) type Launch = for<'a> fn(
    &'a ServiceName,
    &'a str,
    std::os::unix::net::UnixStream,
    BoxFuture<'a, Duration>,
) -> BoxFuture<'a, anyhow::Result<()>>;

/// How a node runs its services' programs.
#[derive(Clone, Copy)]
pub(crate) struct Launcher {
    pub launch: Launch,
    pub uses_cgroups: bool,
}

impl Launcher {
    pub const REAL: Self = Self {
        launch: |name, program, socket, stop| {
            Box::pin(async move {
                let process = Process::new(shim::command(name.as_str())?);
                process.named(program).reading(OwnedFd::from(socket)).run_until(stop).await
            })
        },
        uses_cgroups: true,
    };

    /// Runs no program, and says that each has started.
    pub const SIMULATED: Self = Self {
        launch: |_, _, mut socket, stop| {
            Box::pin(async move {
                std::io::Write::write_all(
                    &mut socket,
                    format!("{}\n", serde_json::json!(Event::Confirmed)).as_bytes(),
                )?;
                stop.await;
                Ok(())
            })
        },
        uses_cgroups: false,
    };
}

/// Why a process has ended, if nothing went wrong.
pub(super) enum End {
    /// The runnable is stopped.
    Stopped,
    /// What is held now needs a process of its own.
    Replaced,
    /// A job has exited with 0.
    Succeeded,
}

/// The daemon's end of the socket to a shim.
struct Link {
    orders: OwnedWriteHalf,
    events: Lines<BufReader<OwnedReadHalf>>,
    exit_code: Option<i32>,
}

impl Runner {
    pub(super) async fn run_process(
        &mut self,
        held: &Held,
        context: &Context,
    ) -> anyhow::Result<End> {
        let (name, service, launcher) =
            (self.name.clone(), &held.revision.service, self.worker.launcher);
        let (plan, files) = render(&self.worker, &name, &self.provision.node(), held)?;
        let cgroup = match launcher.uses_cgroups {
            true => self.make_cgroup(&plan, service.limits).await?,
            false => None,
        };
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (events, orders) = UnixStream::from_std(ours)?.into_split();
        let mut link = Link { orders, events: BufReader::new(events).lines(), exit_code: None };
        let program = plan
            .command
            .first()
            .cloned()
            .or(service.image.as_ref().map(ToString::to_string))
            .unwrap_or_default();
        tracing::info!("starting {program}");

        let mut end = None;
        let attend = async {
            let cgroups = cgroup.as_ref().map(Cgroup::entrances).unwrap_or_default();
            let is_heard = link
                .send(&Order::Start(Plan { cgroups, ..plan.clone() }.into(), files.clone()))
                .await;
            let outcome = if is_heard {
                self.attend(held, (&plan, files), &mut link, context).await
            } else {
                None
            };
            let time_limit = plan.stop_timeout + SHIM_TIMEOUT;
            if outcome.is_none() {
                // The shim is ending, and its exit says why; or it is stuck, and is replaced.
                tokio::time::sleep(time_limit).await;
            }
            end = outcome.or(Some(Err(anyhow!("its shim does not answer"))));
            link.send(&Order::Stop).await;
            time_limit
        };
        let exit = (launcher.launch)(&name, &program, theirs, Box::pin(attend)).await;
        // The shim's last words may not have been read yet.
        let _ =
            timeout(Duration::from_secs(1), async { while link.next().await.is_some() {} }).await;
        if let Some(cgroup) = &cgroup {
            cgroup.kill().await;
        }
        let outcome = match end {
            Some(end) => end,
            None if service.job.is_some() && link.exit_code == Some(0) => Ok(End::Succeeded),
            None => exit.map(|()| End::Stopped),
        };
        if !cgroup.is_some_and(|cgroup| cgroup.has_run_out_of_memory()) {
            return outcome;
        }
        outcome.context(match service.limits.memory {
            Some(bytes) => format!(
                "it was killed for memory, with a limit of {}",
                Limits::format_memory(bytes)
            ),
            None => "it was killed for memory, because the node has too little".into(),
        })
    }

    /// A service with no limits of its own may run with no group.
    async fn make_cgroup(&self, plan: &Plan, limits: Limits) -> anyhow::Result<Option<Cgroup>> {
        match Cgroup::make(&plan.state_dir, &self.name, limits).await {
            Err(error) if limits.is_empty() => {
                tracing::debug!("running with no control group: {error:#}");
                Ok(None)
            }
            made => made.map(Some).map_err(|error| {
                error.context("this node cannot enforce its limits, so it is not started")
            }),
        }
    }

    /// Follows the process until it is to be stopped. `None` if the shim takes no order.
    async fn attend(
        &mut self,
        held: &Held,
        (plan, mut files): (&Plan, Files),
        link: &mut Link,
        context: &Context,
    ) -> Option<anyhow::Result<End>> {
        let (stop, job) =
            (context.stop_signal_with(plan.stop_timeout), held.revision.service.job.as_ref());
        let limit = job.map(|job| job.deadline).filter(|limit| !limit.is_zero());
        let deadline = limit.map(|limit| Instant::now() + limit);
        // The shim confirms the start, and each new revision. Health is judged from the last of those.
        let (mut unconfirmed, mut is_open, mut is_settled) = (1_usize, true, job.is_some());
        let (mut health, mut shown) = (Health::new(None, None), Instant::now());
        loop {
            let healthy_after =
                self.provision.held().unwrap_or(held).revision.service.healthy_after;
            let is_alive = is_open && link.exit_code.is_none();
            let settles = health.settles(healthy_after).filter(|_| is_alive && !is_settled);
            tokio::select! {
                biased;
                () = stop.raised() => return Some(Ok(End::Stopped)),
                event = link.next(), if is_open => match event {
                    Some(Event::Confirmed) => {
                        unconfirmed = unconfirmed.saturating_sub(1);
                        health = Health::new(plan.probe.clone(), (unconfirmed == 0).then(Instant::now));
                    }
                    Some(Event::Probed(answer)) if is_alive => {
                        if let Err(why) = health.note(&answer, Instant::now()) {
                            // The rollout and the service's users must not wait until the process has stopped.
                            let error = anyhow!(why);
                            self.show_failure(&error);
                            return Some(Err(error));
                        }
                        let failure = answer.err().map(|why| format!("its probe fails: {why}"));
                        let is_recent = self.probe_failure.is_some() && shown.elapsed() < PROBE_TEXT_PAUSE;
                        if failure != self.probe_failure && (failure.is_none() || !is_recent) {
                            (self.probe_failure, shown) = (failure, Instant::now());
                        }
                        self.publish();
                        continue;
                    }
                    Some(_) => {}
                    None => is_open = false,
                },
                () = sleep_until(settles.unwrap_or_else(Instant::now)), if settles.is_some() => {
                    is_settled = true;
                    self.settle(ServiceState::Running);
                    context.healthy();
                }
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() && is_alive => {
                    return Some(Err(anyhow!("it was stopped at its deadline of {}", format_duration(limit.unwrap_or_default()))));
                }
                news = self.provision.news() => self.note(news),
            }
            let mut latest = self.provision.held().unwrap_or(held).clone();
            if job.is_some() {
                // A run ends as it began, and only its certificate and its peers change.
                (latest.revision, latest.unpacked) = (held.revision.clone(), held.unpacked.clone());
            }
            let rendered = render(&self.worker, &self.name, &self.provision.node(), &latest).ok();
            let is_alike = |new: &Plan| {
                *plan
                    == Plan {
                        facts: plan.facts.clone(),
                        healthy_after: plan.healthy_after,
                        ..new.clone()
                    }
            };
            let has_ended = !is_open || link.exit_code.is_some();
            let new_files = match rendered {
                Some((_, files)) if job.is_some() => files,
                Some((new, files))
                    if is_alike(&new) && self.can_keep_process(&latest.revision, has_ended) =>
                {
                    files
                }
                _ if job.is_some() => files.clone(),
                _ => return Some(Ok(End::Replaced)),
            };
            let is_new_revision = job.is_none() && self.take_up(&latest);
            if is_new_revision {
                tracing::info!("reloading, because its files have changed");
                (unconfirmed, is_settled, health) =
                    (unconfirmed + 1, false, Health::new(None, None));
            }
            self.save_and_publish().await;
            if let Some(update) = difference(&files, &new_files, is_new_revision)
                && !link.send(&Order::Update(update)).await
            {
                return None;
            }
            files = new_files;
        }
    }
}

impl Link {
    /// Returns whether the shim has taken it.
    async fn send(&mut self, order: &Order) -> bool {
        let mut line = Zeroizing::new(serde_json::to_vec(order).unwrap_or_default());
        line.push(b'\n');
        matches!(timeout(SHIM_TIMEOUT, self.orders.write_all(&line)).await, Ok(Ok(())))
    }

    /// `None` once the shim has gone.
    async fn next(&mut self) -> Option<Event> {
        let event = serde_json::from_str(&self.events.next_line().await.ok()??).ok()?;
        if let Event::Ended(code) = event {
            self.exit_code = Some(code);
        }
        Some(event)
    }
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
