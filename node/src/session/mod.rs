//! The node's one connection to a curator: an [`Assignment`] comes in, and a [`Report`] goes out.
//!
//! The session knows no worker. It publishes each assignment, and sends the report whenever a part of it has
//! changed. Its path in the tree is `root.roles.presence`.

mod assignment;
mod connect;
mod credential;
mod moving;
mod report;
#[cfg(test)]
pub(crate) mod testing;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

pub(crate) use assignment::{Assignment, Assignments, Connection, Inbox};
use connect::Progress;
pub(crate) use credential::NodeCertificate;
use hearth_client::Client;
use hearth_curator::Curator;
use hearth_model::{Address, Phase, Reason, Refusal, RosterVersion};
use hearth_proto::convert::{
    duration_from_wire, heartbeat_from_wire, list_from_wire, time_from_wire,
};
use hearth_proto::v1::{self, AttendRequest};
use hearth_supervisor::{Backoff, Context, Latest, Published};
use moving::{Move, OVERLAP, Return};
pub(crate) use report::{Report, ReportPart};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::{ReceiverStream, WatchStream};

use crate::config::Options;
use crate::enrolment::Unlocked;
use crate::net::{Peers, Port};
use crate::state::KnownCluster;
use crate::status::{StatusBoard, Topic};

/// How often a node that has a problem of its own looks whether it has gone. A healthy node sets no timer.
pub(crate) const RECHECK: Duration = Duration::from_secs(2);
/// A stream that has lasted this long is replaced at once when it breaks.
const STEADY: Duration = Duration::from_secs(1);

/// A curator's question, and the way back to that curator. A channel has room for 32 items whatever its bound, so
/// they are boxed.
pub(crate) type Question = (Box<v1::Question>, mpsc::Sender<Box<v1::Answer>>);

pub(crate) struct Session {
    pub options: Arc<Options>,
    pub status: StatusBoard,
    pub cluster: KnownCluster,
    pub port: Port,
    pub peers: Arc<Peers>,
    /// On a member, its own.
    pub curator: Latest<Curator>,
    pub unlocked: Unlocked,
    pub certificate: NodeCertificate,
    /// Tells this run of the daemon from another, such as a clone's.
    pub instance: u64,
    pub report: Mutex<Report>,
    /// These are the session's outputs.
    pub assignments: Assignments,
    pub connected: Latest<()>,
    pub questions: Latest<mpsc::Sender<Question>>,
}

/// Connects again and again, until the cluster dismisses the node.
pub(crate) async fn run(session: Arc<Session>, context: Context) -> anyhow::Result<()> {
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(4));
    // Enrolment gets a certificate only with a check of the TPM.
    let mut progress =
        Progress { is_attested: session.unlocked.certificate.is_some(), is_cleaned_up: false };
    let (mut moved, mut way_back) = (None, Return::default());
    loop {
        let had_certificate = session.certificate.get().is_some();
        let mut curators = session.curator.subscribe();
        let had_curator = session.curator.get().is_some();
        let outcome = session
            .attend(moved.take(), &mut way_back, &mut progress, &mut backoff, &context)
            .await;
        way_back.pause();
        let refusal = match outcome {
            Ok(next) => {
                moved = Some(next);
                continue;
            }
            Err(refusal) => refusal,
        };
        session.peers.note_call(Some(&refusal));
        // A node that has opened with no curator is held to what a curator would have asked first.
        let is_unproved = session.unlocked.is_offline && !progress.is_attested;
        match refusal.reason {
            Reason::AttestationFailed if is_unproved => {
                let _ = session.unlocked.dismissal.set(refusal);
                return Ok(());
            }
            Reason::Suspended | Reason::Decommissioned => {
                // The first dismissal is the one that counts.
                let _ = session.unlocked.dismissal.set(refusal);
                return Ok(());
            }
            Reason::CertificateExpired if had_certificate => session.certificate.set(None),
            _ => {
                session.status.note(Topic::Presence, Some(refusal.message));
                let mut directory = session.cluster.directory.subscribe();
                tokio::select! {
                    () = sleep(backoff.next_delay()) => {}
                    _ = curators.wait_for(Option::is_some), if !had_curator => {}
                    _ = directory.changed() => {}
                }
            }
        }
    }
}

/// What is published while a stream lasts, and through a move.
#[derive(Default)]
struct Current {
    assignment: Option<Published<(Connection, Arc<Assignment>)>>,
    connected: Option<Published<()>>,
    heartbeat: Option<Published<Duration>>,
}

impl Session {
    /// Holds one stream until it breaks, or the node moves.
    async fn attend(
        &self,
        moved: Option<Move>,
        way_back: &mut Return,
        progress: &mut Progress,
        backoff: &mut Backoff,
        context: &Context,
    ) -> Result<Move, Refusal> {
        let (moved, mut current, mut old_stream) =
            moved.map_or_else(Default::default, |it| (it.client, it.current, Some(it.old_stream)));
        let mut directory = self.cluster.directory.subscribe();
        let (own, ()) = tokio::join!(self.own_curator(), Box::pin(self.prepare_tpm(progress)));
        let client = Box::pin(self.connect(own.clone(), moved, progress)).await?;
        let (mut report, mut address) = (self.report.lock().await, self.port.address().await);
        let reports = watch::Sender::new(self.write(&mut report, &address, &self.status.problem()));
        let open = client.call("Attend", |curator| {
            let (outbox, answers) = mpsc::channel(1);
            let requests = (WatchStream::new(reports.subscribe()))
                .map(|report| AttendRequest { report: Some(report), answer: None })
                .merge(ReceiverStream::new(answers).map(|answer: Box<_>| answer_request(*answer)));
            async move {
                let opened = curator.presence().attend(requests).await?;
                Ok(opened.map(|stream| (stream, outbox, Box::new(curator))))
            }
        });
        let (mut messages, outbox, curator) = Box::pin(open).await?;
        let (mut dials, mut doubts) = (client.dials(), self.cluster.doubts.subscribe());
        self.peers.note_call(None);
        let (failures, mut failed) = mpsc::channel(1);
        let connection = Connection { client: client.clone(), failures };
        let (mut is_assigned, opened) = (false, Instant::now());
        let next = loop {
            let problem = self.status.problem();
            let news = self.write(&mut report, &address, &problem);
            let is_sent = reports.send_if_modified(|old| {
                stable_part(std::mem::replace(old, news.clone())) != stable_part(news)
            });
            if is_sent {
                Box::pin(curator.keep_alive()).await?;
            }
            let last = self.assignments.get().map(|(_, assignment)| assignment);
            // Such a curator may be stale, and cannot show it.
            let is_earlier_release = last.as_ref().is_some_and(|last| last.message.generation == 0);
            tokio::select! {
                message = client.next(&mut messages) => {
                    if opened.elapsed() > STEADY {
                        backoff.reset();
                    }
                    let message = message?;
                    if let Some(question) = message.question {
                        // A question that finds no room goes unanswered, and the curator gives it up.
                        let _ = self.questions.wait().await.try_send((question.into(), outbox.clone()));
                        continue;
                    }
                    let curator_time = time_from_wire(message.time).map(|time| (time, Instant::now()));
                    let message = message.assignment.unwrap_or_default();
                    let has_just_enrolled = self.cluster.directory.get().curators.is_empty();
                    self.note_curators(&message, &client, own.as_ref())?;
                    let heartbeat = heartbeat_from_wire(message.heartbeat);
                    if curator.set_heartbeat(heartbeat) {
                        break None;
                    }
                    match message.heartbeat {
                        Some(_) => self.cluster.heartbeat.publish_in(&mut current.heartbeat, heartbeat),
                        None => current.heartbeat = None,
                    }
                    way_back.aim(&client, &curator.address, self.first_curator(&message), has_just_enrolled);
                    self.status.set_name(Some(message.name.clone()));
                    self.publish(&mut current, &connection, Assignment { message, curator_time, address: address.clone() });
                    is_assigned = true;
                    self.save().await;
                    context.healthy();
                    self.status.note(Topic::Presence, None);
                    self.status.enter(Phase::Running, None);
                }
                moved = self.port.moved_from(&address) => {
                    address = moved;
                    self.cluster.doubts.send_replace(());
                    if let Some(Assignment { message, curator_time, .. }) = last.as_deref() {
                        let assignment = Assignment { message: message.clone(), curator_time: *curator_time, address: address.clone() };
                        self.publish(&mut current, &connection, assignment);
                    }
                }
                Some(refusal) = failed.recv() => return Err(refusal),
                _ = directory.changed() => self.check_is_latest(&client)?,
                _ = self.curator.wait(), if is_earlier_release && own.is_none() => {
                    return Err(unavailable("this member moves to its own curator"));
                }
                () = sleep(RECHECK), if problem.is_some() => self.save().await,
                () = self.status.problem_differs(&problem) => {}
                () = report.changed() => {}
                there = way_back.arrived() => break Some(there),
                () = moving::second_connection(&mut dials, opened), if current.heartbeat.is_some() => break Some(client.clone()),
                Ok(()) = doubts.changed(), if current.heartbeat.is_some() => Box::pin(curator.probe()).await?,
                () = sleep_until(opened + OVERLAP), if old_stream.is_some() && is_assigned => old_stream = None,
            }
        };
        Ok(Move {
            client: next,
            current,
            old_stream: Box::new((messages, reports, outbox, failed)),
        })
    }

    /// Where the node is to be, and within what time. Addresses from the command line come before the cluster's.
    fn first_curator(&self, message: &v1::Assignment) -> Option<(Address, Duration)> {
        let within = message.return_within.filter(|_| self.options.endpoints.is_empty())?;
        let first = self.cluster.directory.get().curators.into_iter().next()?;
        Some((
            first,
            duration_from_wire(Some(within)).ok()?.clamp(STEADY, Duration::from_hours(24)),
        ))
    }

    fn publish(&self, current: &mut Current, connection: &Connection, new: Assignment) {
        self.assignments.publish_in(&mut current.assignment, (connection.clone(), Arc::new(new)));
        current.connected.get_or_insert_with(|| self.connected.publish(()));
    }

    /// Takes in where an assignment says that the curators are, and which roster they have.
    fn note_curators(
        &self,
        message: &v1::Assignment,
        client: &Client,
        own: Option<&Address>,
    ) -> Result<(), Refusal> {
        let theirs = RosterVersion { epoch: message.epoch, generation: message.generation };
        client.retarget(|target| target.roster = target.roster.max(theirs));
        let (epoch, roster) = (client.epoch(), client.roster());
        let curators = list_from_wire(&message.curators)?;
        let is_reordered =
            message.return_within.is_some() && curators != self.cluster.directory.get().curators;
        self.cluster.directory.change(|directory| {
            // A stale curator would have the node forget where the others are.
            let is_stale = message.generation != 0 && roster < directory.roster;
            if epoch >= directory.epoch && !is_stale {
                (directory.epoch, directory.curators) = (epoch, curators);
            }
            directory.see_roster(roster);
        });
        // Transfers make their own connections, and must meet their site's cap at the same curator.
        if is_reordered {
            let endpoints = self.target(own, client.target().trust).endpoints;
            client.retarget(|target| target.endpoints = endpoints);
        }
        Ok(())
    }

    /// Refuses a curator that is behind what another has told this node.
    fn check_is_latest(&self, client: &Client) -> Result<(), Refusal> {
        let directory = self.cluster.directory.get();
        if directory.epoch > client.epoch() {
            return Err(unavailable("the cluster has moved on to a later epoch"));
        }
        // Not on a member, which often hears of a roster from the other members first.
        if self.cluster.roster().is_none() && directory.roster > client.roster() {
            return Err(unavailable("a curator with a later list of members has called"));
        }
        Ok(())
    }

    /// Saves what the next boot needs in order to connect.
    async fn save(&self) {
        Box::pin(self.certificate.save()).await;
        Box::pin(self.cluster.directory.save()).await;
    }

    fn write(&self, parts: &mut Report, address: &Address, problem: &Option<String>) -> v1::Report {
        // Each read of a variable is a call into the firmware.
        static SECURE_BOOT: LazyLock<bool> = LazyLock::new(crate::os::efi::has_secure_boot);
        let mut report = v1::Report {
            name: self.options.name.as_ref().map(ToString::to_string).unwrap_or_default(),
            address: address.to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            reason: problem.clone().unwrap_or_default(),
            instance: self.instance,
            image: self.options.is_image,
            secure_boot: *SECURE_BOOT,
            ..Default::default()
        };
        parts.write(&mut report);
        report
    }
}

/// A reason with a time in it differs each time, and a heartbeat must write nothing.
fn stable_part(report: v1::Report) -> v1::Report {
    v1::Report { reason: report.reason.split(':').take(1).collect(), ..report }
}

fn answer_request(answer: v1::Answer) -> AttendRequest {
    AttendRequest { report: None, answer: Some(answer) }
}

fn unavailable(why: &str) -> Refusal {
    Refusal::new(Reason::Unavailable, why)
}
