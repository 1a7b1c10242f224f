//! The standing connection to a curator. It reports, follows the assignment, and renews the certificate.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hearth_client::{Client, Target, describe_clocks};
use hearth_model::{Address, Phase, Reason, Refusal};
use hearth_pki::RecoveryPublicKey;
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::convert::{duration_from_wire, list_from_wire, time_from_wire};
use hearth_proto::v1::{AttendRequest, AttendResponse, Report};
use hearth_supervisor::{Backoff, Context, Published};
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::WatchStream;

use super::{HeldCertificate, Link, Unlocked, tidy};
use crate::Daemon;
use crate::options::own_address;
use crate::status::Topic;

/// How often a node that has a problem of its own looks whether it has gone. A well node sets no timer.
const RECHECK: Duration = Duration::from_secs(2);
/// A stream that has lasted this long is replaced at once when it breaks.
const STEADY: Duration = Duration::from_secs(1);
/// The curator's time is a moment old when it arrives, so clocks just at the limit draw no warning.
const CLOCK_SLACK: Duration = Duration::from_secs(30);

/// What outlasts a broken connection.
pub(super) struct Presence {
    daemon: Daemon,
    unlocked: Unlocked,
    certificate: Option<HeldCertificate>,
    published: Option<Published<Credential>>,
    backoff: Backoff,
    /// The curator's clock, and when that was read.
    curator_time: Option<(Timestamp, Instant)>,
    /// Whom the cluster wants the recovery envelope to be for.
    recovery_key: Option<RecoveryPublicKey>,
    is_tidy: bool,
}

/// Reads `bound`, and on a member `curator`; writes `credential` and `link`.
pub(super) async fn run(presence: Arc<Mutex<Presence>>, context: Context) -> anyhow::Result<()> {
    let mut presence = presence.lock().await;
    loop {
        let (daemon, had_certificate) = (presence.daemon.clone(), presence.certificate.is_some());
        let (mut curators, had_curator) =
            (daemon.curator.subscribe(), daemon.curator.get().is_some());
        let Err(refusal) = presence.attend(&context).await;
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
            backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(4)),
            curator_time: None,
            recovery_key: None,
            is_tidy: false,
            unlocked,
        }))
    }

    /// Holds one stream until it breaks.
    async fn attend(&mut self, context: &Context) -> Result<Infallible, Refusal> {
        let (daemon, storage) = (self.daemon.clone(), self.unlocked.storage.clone());
        let bound = daemon.bound.wait().await;
        let mut directory = daemon.directory.subscribe();
        // A sole member has no one else to call, until it hears of a later epoch.
        while daemon.roster().is_some_and(|roster| roster.is_sole())
            && daemon.curator.get().is_none()
        {
            tokio::select! {
                _ = daemon.curator.wait() => {}
                _ = directory.changed() => {}
            }
        }
        let own = daemon.curator.get().map(|_| own_address(bound));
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

        let client = self.client(&first, held.credential.clone());
        let reports = watch::Sender::new(self.report(&daemon.options.advertised(bound)));
        let attend = client.call("Attend", |curator| {
            let reports = WatchStream::new(reports.subscribe());
            async move { curator.presence().attend(reports).await }
        });
        let mut assignments = attend.await?;
        let (mut wanted_lifetime, mut link, opened) = (held.lifetime, None, Instant::now());
        loop {
            let problem = daemon.status.standing_note();
            reports.send_if_modified(|request| {
                let (report, reason) =
                    (request.report.get_or_insert_default(), problem.clone().unwrap_or_default());
                // A message with a time in it differs each time, and a heartbeat must write nothing.
                let is_news = report.reason.split(':').next() != reason.split(':').next();
                report.reason = reason;
                let recipient = self.envelope_recipient();
                std::mem::replace(&mut report.recovery_key, recipient.clone()) != recipient
                    || is_news
            });
            tokio::select! {
                message = client.next(&mut assignments) => {
                    if opened.elapsed() > STEADY {
                        self.backoff.reset();
                    }
                    let message = message?;
                    let roster_generation = message.assignment.as_ref().map_or(0, |assignment| assignment.roster_generation);
                    let lifetime = self.follow(message, client.epoch())?;
                    let news = Link { client: client.clone(), roster_generation };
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
                }
                () = sleep_until(held.renew_at) => {
                    held = HeldCertificate::request(&client, &node_key).await?;
                    tracing::debug!("renewed the node's certificate");
                    client.retarget(|target| target.credential = Some(held.credential.clone()));
                    self.hold(&held);
                    self.look_after_itself(&held).await;
                }
                () = sleep(RECHECK), if problem.is_some() => self.look_after_itself(&held).await,
                () = daemon.status.note_differs(&problem) => {}
                _ = directory.changed() => if daemon.directory.get().epoch > client.epoch() {
                    return Err(Refusal::new(Reason::Unavailable, "the cluster has moved on to a later epoch"));
                },
            }
        }
    }

    /// Takes in an assignment, and returns the certificate lifetime that it asks for.
    fn follow(&mut self, message: AttendResponse, epoch: u64) -> Result<Duration, Refusal> {
        let assignment = message.assignment.unwrap_or_default();
        self.curator_time = time_from_wire(message.time).map(|time| (time, Instant::now()));
        self.recovery_key = assignment.recovery_key.parse().ok();
        let curators = list_from_wire(&assignment.curators)?;
        self.daemon.directory.change(|directory| {
            if epoch >= directory.epoch {
                (directory.epoch, directory.curators) = (epoch, curators);
            }
        });
        Ok(duration_from_wire(assignment.certificate_lifetime)?)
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
        let (storage, wanted) = (&self.unlocked.storage, self.recovery_key.clone());
        let mut rewritten = Ok(());
        if wanted.is_some() && wanted != storage.configuration().recovery_key {
            rewritten = storage.reseal(|configuration| configuration.recovery_key = wanted).await;
        }
        status.note(
            Topic::Envelope,
            rewritten.err().map(|error| {
                format!("cannot write an envelope for the new recovery key: {error:#}")
            }),
        );

        let now = Timestamp::now();
        let limit = self.daemon.options.clock_leeway.saturating_add(CLOCK_SLACK);
        let theirs =
            self.curator_time.and_then(|(time, read)| time.checked_add(read.elapsed()).ok());
        let theirs = theirs.filter(|theirs| now.duration_since(*theirs).unsigned_abs() > limit);
        status.note(
            Topic::Clock,
            theirs.map(|theirs| format!("a clock is wrong: {}", describe_clocks(now, theirs))),
        );
    }

    fn hold(&mut self, held: &HeldCertificate) {
        match &self.published {
            Some(published) => published.replace(held.credential.clone()),
            None => self.published = Some(self.daemon.credential.publish(held.credential.clone())),
        }
        self.certificate = Some(held.clone());
    }

    fn client(&self, first: &[Address], credential: Credential) -> Client {
        let trust = Trust::Bundle(self.unlocked.storage.configuration().identity.ca_bundle);
        let directory = self.daemon.directory.get();
        let mut target = Target::new(directory.endpoints(first, &self.unlocked.fallback), trust);
        target.credential = Some(credential);
        target.epoch = directory.epoch;
        target.clock_leeway = self.daemon.options.clock_leeway;
        Client::new(target)
    }

    fn envelope_recipient(&self) -> String {
        self.unlocked
            .storage
            .configuration()
            .recovery_key
            .map(|key| key.to_string())
            .unwrap_or_default()
    }

    fn report(&self, address: &Address) -> AttendRequest {
        let report = Report {
            name: self.daemon.options.name.as_ref().map(ToString::to_string).unwrap_or_default(),
            address: address.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            reason: self.daemon.status.standing_note().unwrap_or_default(),
            recovery_key: self.envelope_recipient(),
        };
        AttendRequest { report: Some(report) }
    }
}
