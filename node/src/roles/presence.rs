//! The standing connection to a curator. It reports, follows the assignment, and renews the certificate.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hearth_client::{Client, Target, describe_clocks};
use hearth_model::{Address, Phase, Reason, Refusal};
use hearth_pki::tls::{Credential, Trust};
use hearth_proto::convert::{duration_from_wire, list_from_wire, time_from_wire};
use hearth_proto::v1::{AttendRequest, AttendResponse, Report};
use hearth_supervisor::{Context, Published};
use jiff::Timestamp;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::WatchStream;

use super::{HeldCertificate, Unlocked, tidy};
use crate::Daemon;
use crate::disk::Directory;
use crate::options::own_address;
use crate::status::Topic;

/// How often a node that has a problem of its own looks whether it has gone. A well node sets no timer.
const RECHECK: Duration = Duration::from_secs(2);
/// The curator's time is a moment old when it arrives, so clocks just at the limit draw no warning.
const CLOCK_SLACK: Duration = Duration::from_secs(30);

/// What outlasts a broken connection.
pub(super) struct Presence {
    daemon: Daemon,
    unlocked: Unlocked,
    certificate: Option<HeldCertificate>,
    published: Option<Published<Credential>>,
    directory: Directory,
    saved_directory: Directory,
    /// The curator's clock, and when that was read.
    curator_time: Option<(Timestamp, Instant)>,
    is_tidy: bool,
}

/// Reads `bound`, and on a member `curator`; writes `credential`.
pub(super) async fn run(presence: Arc<Mutex<Presence>>, context: Context) -> anyhow::Result<()> {
    let mut presence = presence.lock().await;
    loop {
        let had_certificate = presence.certificate.is_some();
        let Err(refusal) = presence.attend(&context).await;
        match refusal.reason {
            Reason::Suspended | Reason::Decommissioned => {
                presence.unlocked.dismiss(refusal);
                return Ok(());
            }
            Reason::CertificateExpired if had_certificate => presence.certificate = None,
            _ => return Err(refusal.into()),
        }
    }
}

impl Presence {
    pub fn new(daemon: &Daemon, unlocked: Unlocked) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            daemon: daemon.clone(),
            certificate: unlocked.certificate.clone(),
            published: None,
            directory: unlocked.directory.clone(),
            saved_directory: unlocked.saved_directory.clone(),
            curator_time: None,
            is_tidy: false,
            unlocked,
        }))
    }

    /// Holds one stream until it breaks.
    async fn attend(&mut self, context: &Context) -> Result<Infallible, Refusal> {
        let (daemon, storage) = (self.daemon.clone(), self.unlocked.storage.clone());
        let bound = daemon.bound.wait().await;
        let mut first = daemon.options.endpoints.clone();
        if storage.vault().store.is_some() {
            daemon.curator.wait().await;
            first.insert(0, own_address(bound));
        }
        if !self.is_tidy {
            self.is_tidy = tidy(&daemon, &storage)
                .await
                .inspect_err(|error| tracing::warn!("{error:#}"))
                .is_ok();
        }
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
        let mut wanted_lifetime = held.lifetime;
        loop {
            let has_problem = daemon.status.standing_note().is_some();
            tokio::select! {
                message = client.next(&mut assignments) => {
                    let lifetime = self.follow(message?, client.epoch())?;
                    if std::mem::replace(&mut wanted_lifetime, lifetime) != lifetime && lifetime != held.lifetime {
                        held.renew_at = Instant::now();
                    }
                    self.look_after_itself(&held).await;
                    context.healthy();
                    daemon.status.enter(Phase::Running, None);
                }
                () = sleep_until(held.renew_at) => {
                    held = HeldCertificate::request(&client, &node_key).await?;
                    tracing::debug!("renewed the node's certificate");
                    client.retarget(|target| target.credential = Some(held.credential.clone()));
                    self.hold(&held);
                    self.look_after_itself(&held).await;
                }
                () = sleep(RECHECK), if has_problem => self.look_after_itself(&held).await,
            }
            let reason = daemon.status.standing_note().unwrap_or_default();
            reports.send_if_modified(|request| {
                let report = request.report.get_or_insert_default();
                // A message with a time in it differs each time, and a heartbeat must write nothing.
                let is_news = report.reason.split(':').next() != reason.split(':').next();
                report.reason = reason;
                is_news
            });
        }
    }

    /// Takes in an assignment, and returns the certificate lifetime that it asks for.
    fn follow(&mut self, message: AttendResponse, epoch: u64) -> Result<Duration, Refusal> {
        let assignment = message.assignment.unwrap_or_default();
        self.curator_time = time_from_wire(message.time).map(|time| (time, Instant::now()));
        self.directory.epoch = self.directory.epoch.max(epoch);
        self.directory.curators = list_from_wire(&assignment.curators)?;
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

        let mut saved = Ok(());
        if self.directory != self.saved_directory {
            let directory = self.directory.clone();
            let write =
                self.daemon.disk.with(move |layout| directory.write(layout).map(|()| directory));
            saved = write.await.map(|directory| self.saved_directory = directory);
        }
        status.note(Topic::Directory, saved.err().map(problem));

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
        let mut target =
            Target::new(self.directory.endpoints(first, &self.unlocked.fallback), trust);
        target.credential = Some(credential);
        target.epoch = self.directory.epoch;
        target.clock_leeway = self.daemon.options.clock_leeway;
        Client::new(target)
    }

    fn report(&self, address: &Address) -> AttendRequest {
        let report = Report {
            name: self.daemon.options.name.as_ref().map(ToString::to_string).unwrap_or_default(),
            address: address.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            reason: self.daemon.status.standing_note().unwrap_or_default(),
        };
        AttendRequest { report: Some(report) }
    }
}
