//! The standing connection to a curator. It reports, follows the assignment, and renews the certificate.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hearth_client::{Client, Target, describe_clocks};
use hearth_model::{Address, Phase, Reason, Refusal, RosterVersion};
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::convert::{duration_from_wire, list_from_wire, time_from_wire};
use hearth_proto::v1::{
    AttendRequest, AttendResponse, GetInfoRequest, ProveNodeKeyRequest, Report,
};
use hearth_supervisor::{Backoff, Context, Published};
use jiff::Timestamp;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, WatchStream};

use super::sealing::Orders;
use super::{HeldCertificate, Link, Unlocked, answers, services, tidy};
use crate::Daemon;
use crate::evidence::Witness;
use crate::options::own_address;
use crate::status::Topic;

/// How often a node that has a problem of its own looks whether it has gone. A well node sets no timer.
const RECHECK: Duration = Duration::from_secs(2);
/// How often a node that is not attested tries again, in case its TPM has had a passing fault.
const RECHECK_TPM: Duration = Duration::from_mins(5);
/// A stream that has lasted this long is replaced at once when it breaks.
const STEADY: Duration = Duration::from_secs(1);
/// The curator's time is a moment old when it arrives, so clocks just at the limit draw no warning.
const CLOCK_SLACK: Duration = Duration::from_secs(30);
/// Questions past this many go unanswered. A curator has fewer open, but some of these may be abandoned.
const MAX_ANSWERS: usize = 256;

/// What outlasts a broken connection.
pub(super) struct Presence {
    daemon: Daemon,
    unlocked: Unlocked,
    certificate: Option<HeldCertificate>,
    published: Option<Published<Credential>>,
    name: Option<Published<String>>,
    backoff: Backoff,
    /// The curator's clock, and when that was read.
    curator_time: Option<(Timestamp, Instant)>,
    /// Whether a curator has checked its TPM in this spell, and the last `attest` that it has answered.
    is_checked: bool,
    rechecked: String,
    is_tidy: bool,
}

/// Reads `bound`, and on a member `curator`; writes `credential`, `name` and `link`.
pub(super) async fn run(presence: Arc<Mutex<Presence>>, context: Context) -> anyhow::Result<()> {
    let mut presence = presence.lock().await;
    loop {
        let (daemon, had_certificate) = (presence.daemon.clone(), presence.certificate.is_some());
        let (mut curators, had_curator) =
            (daemon.curator.subscribe(), daemon.curator.get().is_some());
        let Err(refusal) = presence.attend(&context).await;
        daemon.peers.note_call(Some(&refusal));
        match refusal.reason {
            Reason::Suspended | Reason::Decommissioned => {
                presence.unlocked.dismiss(refusal);
                return Ok(());
            }
            Reason::CertificateExpired if had_certificate => presence.certificate = None,
            _ => {
                daemon.status.note(Topic::Presence, Some(refusal.message));
                let mut directory = daemon.directory.subscribe();
                tokio::select! {
                    () = sleep(presence.backoff.next_delay()) => {}
                    _ = curators.wait_for(Option::is_some), if !had_curator => {}
                    _ = directory.changed() => {}
                }
            }
        }
    }
}

impl Presence {
    pub fn new(daemon: &Daemon, unlocked: Unlocked) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            daemon: daemon.clone(),
            certificate: unlocked.certificate.clone(),
            published: None,
            name: None,
            backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(4)),
            curator_time: None,
            // A certificate comes only with a check.
            is_checked: unlocked.certificate.is_some(),
            rechecked: String::new(),
            is_tidy: false,
            unlocked,
        }))
    }

    /// Holds one stream until it breaks.
    async fn attend(&mut self, context: &Context) -> Result<Infallible, Refusal> {
        let (daemon, storage) = (self.daemon.clone(), self.unlocked.storage.clone());
        let bound = daemon.bound.wait().await;
        let mut directory = daemon.directory.subscribe();
        // A sole member has no one else to call, until it hears of a later roster or epoch.
        while daemon.is_alone() && daemon.curator.get().is_none() {
            tokio::select! {
                _ = daemon.curator.wait() => {}
                _ = directory.changed() => {}
            }
        }
        let own = daemon.curator.get().map(|_| own_address(bound));
        let (is_own, mut is_earlier_release) = (own.is_some(), false);
        let first =
            [Vec::from_iter(own), daemon.options.endpoints.clone(), daemon.peers.addresses()]
                .concat();
        if !self.is_tidy {
            self.is_tidy = tidy(&daemon, &storage)
                .await
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .is_ok();
        }
        daemon.status.trust(storage.configuration().identity.ca_bundle.pins().first().copied());
        let node_key = storage.vault().node_key;
        let mut held = match self.certificate.clone().filter(|held| held.renew_at > Instant::now())
        {
            Some(held) => held,
            // The old one may have expired, and the join key never does.
            None => {
                let client = self
                    .client(&first, Credential::self_signed(&storage.configuration().join_key)?);
                HeldCertificate::request(&client, &node_key).await?
            }
        };
        self.hold(&held);

        if !self.is_checked {
            self.attest(&first, &held).await?;
        }
        let client = self.client_as_node(&first, &held).await;
        let (mut sealed, mut recheck_at) = (storage.seal().subscribe(), None);
        let mut address = daemon.options.advertised(bound);
        let reports = watch::Sender::new(self.report(&address));
        let attend =
            client.call("Attend", |curator| {
                let (outbox, answers) = mpsc::channel(1);
                let requests =
                    WatchStream::new(reports.subscribe()).merge(ReceiverStream::new(answers));
                async move {
                    Ok(curator.presence().attend(requests).await?.map(|stream| (stream, outbox)))
                }
            });
        let ((mut assignments, outbox), mut answering) = (attend.await?, JoinSet::new());
        let mut services = daemon.services.subscribe();
        let mut clock_steps = daemon.clock_steps.subscribe();
        daemon.peers.note_call(None);
        let (mut wanted_lifetime, mut link, opened) =
            (held.lifetime, None::<Published<Link>>, Instant::now());
        loop {
            let problem = daemon.status.standing_note();
            let news = self.report(&address);
            reports.send_if_modified(|old| {
                // A reason with a time in it differs each time, and a heartbeat must write nothing.
                let gist = |request: &AttendRequest| {
                    request.report.clone().map(|report| Report {
                        reason: report.reason.split(':').take(1).collect(),
                        ..report
                    })
                };
                gist(&std::mem::replace(old, news.clone())) != gist(&news)
            });
            tokio::select! {
                message = client.next(&mut assignments) => {
                    if opened.elapsed() > STEADY {
                        self.backoff.reset();
                    }
                    let mut message = message?;
                    if let Some(question) = message.question.take() {
                        let answer = answers::answer(daemon.tree.clone(), daemon.instance, question);
                        let outbox = outbox.clone();
                        if answering.len() < MAX_ANSWERS {
                            answering.spawn(async move { outbox.send(AttendRequest { report: None, answer: Some(answer.await) }).await.is_ok() });
                        }
                        continue;
                    }
                    let assignment = message.assignment.clone().unwrap_or_default();
                    is_earlier_release = assignment.generation == 0;
                    let orders = Orders::new(&assignment, time_from_wire(message.time));
                    let roster = RosterVersion { epoch: assignment.epoch, generation: assignment.generation };
                    client.retarget(|target| target.roster = target.roster.max(roster));
                    let lifetime = self.follow(message, client.epoch(), client.roster())?;
                    let news = Link { client: client.clone(), roster_generation: assignment.roster_generation, orders, services: services::Wanted::new(&assignment, &address) };
                    match &link {
                        None => link = Some(self.unlocked.link.publish(news)),
                        Some(published) => published.replace(news),
                    }
                    if std::mem::replace(&mut wanted_lifetime, lifetime) != lifetime && lifetime != held.lifetime {
                        held.renew_at = Instant::now();
                    }
                    self.look_after_itself(&held).await;
                    context.healthy();
                    daemon.status.note(Topic::Presence, None);
                    daemon.status.enter(Phase::Running, None);
                    recheck_at = (!assignment.attest.is_empty()).then(|| recheck_at.unwrap_or(Instant::now() + RECHECK_TPM));
                    if !assignment.attest.is_empty() && assignment.attest != self.rechecked {
                        (self.rechecked, self.is_checked) = (assignment.attest, false);
                        self.attest(&first, &held).await?;
                    }
                }
                () = sleep_until(recheck_at.unwrap_or(opened)), if recheck_at.is_some() => {
                    self.attest(&first, &held).await?;
                    recheck_at = Some(Instant::now() + RECHECK_TPM);
                }
                () = sleep_until(held.renew_at) => {
                    held = HeldCertificate::request(&client, &node_key).await?;
                    tracing::debug!("renewed the node's certificate");
                    client.retarget(|target| target.credential = Some(held.credential.clone()));
                    self.hold(&held);
                    if self.clocks_differ().is_some() {
                        self.read_curators_clock(&client).await;
                    }
                    self.look_after_itself(&held).await;
                }
                () = sleep(RECHECK), if problem.is_some() => {
                    let was_wrong = daemon.status.has(Topic::Clock);
                    if was_wrong {
                        self.read_curators_clock(&client).await;
                    }
                    self.look_after_itself(&held).await;
                    if was_wrong && !daemon.status.has(Topic::Clock) {
                        held.renew_at = Instant::now();
                    }
                }
                // A member's own curator dates its certificate, by the clock that has just been changed.
                _ = clock_steps.changed() => held.renew_at = Instant::now(),
                () = daemon.status.note_differs(&problem) => {}
                () = daemon.options.moved(bound, &address) => {
                    address = daemon.options.advertised(bound);
                    if let Some((published, mut news)) = link.as_ref().zip(self.unlocked.link.get()) {
                        news.services.address = address.clone();
                        published.replace(news);
                    }
                }
                // Such a curator may be stale, and cannot show it.
                _ = daemon.curator.wait(), if is_earlier_release && !is_own => {
                    return Err(Refusal::new(Reason::Unavailable, "this member moves to its own curator"));
                }
                _ = services.changed() => {}
                Some(_) = answering.join_next() => {}
                _ = sealed.changed() => {}
                _ = directory.changed() => if daemon.directory.get().epoch > client.epoch() {
                    return Err(Refusal::new(Reason::Unavailable, "the cluster has moved on to a later epoch"));
                } else if daemon.roster().is_none() && daemon.directory.get().roster > client.roster() {
                    // Not on a member, which often hears of a roster from its fellows first.
                    return Err(Refusal::new(Reason::Unavailable, "a curator with a later list of members has called"));
                },
            }
        }
    }

    /// Takes in an assignment, and returns the certificate lifetime that it asks for.
    fn follow(
        &mut self,
        message: AttendResponse,
        epoch: u64,
        roster: RosterVersion,
    ) -> Result<Duration, Refusal> {
        let assignment = message.assignment.unwrap_or_default();
        self.curator_time = time_from_wire(message.time).map(|time| (time, Instant::now()));

        match &self.name {
            Some(published) => published.replace(assignment.name),
            None => self.name = Some(self.daemon.name.publish(assignment.name)),
        }
        if let (Some(platform), Ok(power)) =
            (&self.daemon.options.platform, assignment.power.parse())
            && assignment.power_instance == self.daemon.instance
        {
            platform.go_down(power, "the cluster asks for it");
        }
        let curators = list_from_wire(&assignment.curators)?;
        self.daemon.directory.change(|directory| {
            // A stale curator would have the node forget where the others are.
            let is_stale = assignment.generation != 0 && roster < directory.roster;
            if epoch >= directory.epoch && !is_stale {
                (directory.epoch, directory.curators) = (epoch, curators);
            }
            directory.see_roster(roster);
        });
        Ok(duration_from_wire(assignment.certificate_lifetime)?)
    }

    /// If the curator's clock has been stepped since the last assignment, nothing else says so.
    async fn read_curators_clock(&mut self, client: &Client) {
        let ask = client
            .call("GetInfo", async |curator| curator.cluster().get_info(GetInfoRequest {}).await);
        if let Ok(Ok(info)) = timeout(RECHECK, Box::pin(ask)).await {
            self.curator_time = time_from_wire(info.time).map(|time| (time, Instant::now()));
        }
    }

    /// Saves what has changed, and checks the clock. A full disk or a wrong clock stops nothing.
    async fn look_after_itself(&mut self, held: &HeldCertificate) {
        let (status, problem) =
            (&self.daemon.status, |error: hearth_files::Error| error.to_string());
        status.note(
            Topic::Vault,
            self.unlocked
                .storage
                .save_certificate(held.certificate.clone())
                .await
                .err()
                .map(problem),
        );

        self.daemon.save_directory().await;
        status.note(Topic::Clock, self.clocks_differ());
    }

    fn clocks_differ(&self) -> Option<String> {
        let now = Timestamp::now();
        let limit = self.daemon.options.clock_leeway.saturating_add(CLOCK_SLACK);
        let theirs =
            self.curator_time.and_then(|(time, read)| time.checked_add(read.elapsed()).ok());
        let theirs = theirs.filter(|theirs| now.duration_since(*theirs).unsigned_abs() > limit);
        theirs.map(|theirs| format!("a clock is wrong: {}", describe_clocks(now, theirs)))
    }

    fn hold(&mut self, held: &HeldCertificate) {
        match &self.published {
            Some(published) => published.replace(held.credential.clone()),
            None => self.published = Some(self.daemon.credential.publish(held.credential.clone())),
        }
        self.certificate = Some(held.clone());
    }

    /// The first is enrolment's, if the curator takes the node key on that connection. An earlier release does not.
    async fn client_as_node(&self, first: &[Address], held: &HeldCertificate) -> Client {
        let (target, node_key) =
            (self.target(first, held.credential.clone()), self.unlocked.storage.vault().node_key);
        let Some(client) = self.unlocked.client.lock().await.take() else {
            return Client::new(target);
        };
        client.retarget(|old| *old = target);
        let prove = client.call("ProveNodeKey", |curator| {
            let request =
                ProveNodeKeyRequest { node_key_proof: curator.binding.prove_key(&node_key) };
            async move { curator.enrolment().prove_node_key(request).await }
        });
        if Box::pin(prove).await.is_err() {
            client.disconnect();
        }
        client
    }

    fn client(&self, first: &[Address], credential: Credential) -> Client {
        Client::new(self.target(first, credential))
    }

    fn target(&self, first: &[Address], credential: Credential) -> Target {
        let trust = Trust::Bundle(self.unlocked.storage.configuration().identity.ca_bundle);
        let directory = self.daemon.directory.get();
        let mut target = Target::new(directory.endpoints(first, &self.unlocked.fallback), trust);
        target.credential = Some(credential);
        (target.epoch, target.roster) = (directory.epoch, directory.roster);
        target.clock_leeway = self.daemon.options.clock_leeway;
        target
    }

    async fn attest(&mut self, first: &[Address], held: &HeldCertificate) -> Result<(), Refusal> {
        let witness = Witness::of(&self.unlocked.storage.configuration(), &self.daemon.options.tpm);
        if witness.has_tpm() {
            witness.attest(&self.client(first, held.credential.clone())).await?;
        }
        self.is_checked = true;
        Ok(())
    }

    fn report(&self, address: &Address) -> AttendRequest {
        let sealed = self.unlocked.storage.seal().sealed();
        let configuration = &sealed.configuration;
        let report = Report {
            name: self.daemon.options.name.as_ref().map(ToString::to_string).unwrap_or_default(),
            address: address.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            reason: self.daemon.status.standing_note().unwrap_or_default(),
            recovery_key: configuration
                .recovery_key
                .as_ref()
                .map(ToString::to_string)
                .unwrap_or_default(),
            instance: self.daemon.instance,
            image: self.daemon.options.platform.is_some(),
            sealed_pcrs: sealed.pcr_values().to_wire(),
            secure_boot: self.daemon.options.has_secure_boot(),
            services: services::reports(&self.daemon.services),
            permit: configuration.permit.map_or(0, |permit| permit.id),
            spent_permit: configuration.spent_permit,
        };
        AttendRequest { report: Some(report), answer: None }
    }
}
