//! Calling a context's cluster as its user, with a certificate that renews itself.

use std::time::Duration;

use hearth_client::{Client, Connection, Target};
use hearth_model::{Address, Reason, Refusal, RosterVersion, UserName, format_duration};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{CaBundle, Certificate, PrivateKey, Subject};
use hearth_proto::convert::list_from_wire;
use hearth_proto::v1::{
    GetStatusRequest, GetStatusResponse, IssueOwnerCertificateRequest, RenewUserCertificateRequest,
};
use hearth_terminal::{Failure, note, warn};
use jiff::Timestamp;
use tokio::time::Instant;
use tonic::{Response, Status, Streaming};

use crate::Globals;
use crate::context::{Context, Contexts, Notes, OWNER_KEY};

/// A wait that is longer than this is explained.
const QUIET: Duration = Duration::from_secs(2);

/// Keeps a stream that breaks at once, again and again, from spinning.
const STREAM_PAUSE: Duration = Duration::from_millis(100);

pub struct Session {
    context: Context,
    target: Target,
    client: Client,
    client_key: PrivateKey,
}

impl Session {
    /// Returns once a curator has answered, and the context has learned where all of them are.
    pub async fn open(globals: &Globals) -> Result<Self, Failure> {
        let context = Contexts::find()?.chosen(globals.context.as_ref())?;
        let cas = context.cas()?.ok_or_else(|| context.not_ready())?;
        let session = Self::without_certificate(context, &cas, globals)?;
        let held = session.context.client_certificate()?.and_then(|certificate| {
            let claims = cas.verify_client(&certificate)?;
            let spent = claims.validity.spent(Timestamp::now());
            (claims.key == session.client_key.public()).then_some((certificate, spent))
        });
        match held {
            Some((certificate, spent)) if spent < 0.5 || session.lacks_owner_key()? => {
                session.present(&certificate)?
            }
            _ => session.renew().await?,
        }
        session.status().await?;
        Ok(session)
    }

    /// For [`Self::renew`] to be called on.
    pub fn without_certificate(
        context: Context,
        cas: &CaBundle,
        globals: &Globals,
    ) -> Result<Self, Failure> {
        let target = target(globals, &context.notes()?, Trust::Bundle(cas.clone()));
        let client_key = context.client_key_or_new()?;
        Ok(Self { context, client: Client::new(target.clone()), target, client_key })
    }

    /// Gets a new certificate: the owner by proving the owner key, and a user by proving their own.
    pub async fn renew(&self) -> Result<(), Failure> {
        let der = match self.context.owner_key()? {
            Some(owner_key) => {
                let owner = as_key(self.target.clone(), &owner_key)?;
                let request = IssueOwnerCertificateRequest {
                    public_key: self.client_key.public().as_bytes().into(),
                };
                let issue = async |curator: Connection| {
                    curator.ownership().issue_owner_certificate(request.clone()).await
                };
                let issued = patiently(self.target.timeout, async || {
                    owner.call("IssueOwnerCertificate", issue).await
                })
                .await;
                issued
                    .map_err(|refusal| self.context.explain_unfinished_rotation(refusal))?
                    .certificate
            }
            None if self.lacks_owner_key()? => {
                let message = format!(
                    "context {} has no current certificate, and no {} to get one with; put the key back, or replace it with `ctl owner rotate --recovery-key FILE`",
                    self.context.name,
                    self.context.path(OWNER_KEY).display()
                );
                return Err(Failure::new(Reason::CertificateExpired, message));
            }
            None => {
                let user = as_key(self.target.clone(), &self.client_key)?;
                let renew = async |curator: Connection| {
                    curator.users().renew_user_certificate(RenewUserCertificateRequest {}).await
                };
                patiently(self.target.timeout, async || {
                    user.call("RenewUserCertificate", renew).await
                })
                .await?
                .certificate
            }
        };
        let certificate = Certificate::try_from(der.as_slice())?;
        self.present(&certificate)?;
        self.remember(self.context.save_client_certificate(&certificate));
        Ok(())
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Whether the context has the owner's certificate, and not the key that renews it.
    fn lacks_owner_key(&self) -> Result<bool, Failure> {
        let holder =
            self.context.client_certificate()?.and_then(|certificate| certificate.claims());
        let is_owners = holder.is_some_and(|claims| matches!(claims.subject, Subject::User { name, .. } if name == UserName::owner()));
        Ok(is_owners && self.context.owner_key()?.is_none())
    }

    /// Makes a call that is safe to repeat, until a curator answers it or the timeout has passed.
    pub async fn call<T, Call>(
        &self,
        name: &str,
        call: impl Fn(Connection) -> Call,
    ) -> Result<T, Failure>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = async || self.client.call(name, &call).await;
        let outcome = match patiently(self.target.timeout, attempt).await {
            Err(refusal) if refusal.reason == Reason::Revoked && self.lacks_owner_key()? => {
                Err(refusal)
            }
            // The curator's clock is the one that counts, and a new owner key may have been put in place.
            Err(refusal)
                if matches!(refusal.reason, Reason::CertificateExpired | Reason::Revoked) =>
            {
                self.renew().await?;
                patiently(self.target.timeout, attempt).await
            }
            outcome => outcome,
        };
        let epoch = self.client.epoch();
        if epoch > self.target.epoch {
            self.remember(self.context.change_notes(|notes| notes.epoch = notes.epoch.max(epoch)));
        }
        Ok(outcome?)
    }

    /// Opens a stream that is not meant to end. The timeout bounds the first opening, and no later one.
    pub async fn open_stream<T, Call>(
        &self,
        name: &str,
        call: impl Fn(Connection) -> Call,
        has_opened: &mut bool,
    ) -> Result<T, Failure>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        if !*has_opened {
            hearth_terminal::end_with_reader();
        }
        loop {
            match self.call(name, &call).await {
                Err(failure) if *has_opened && failure.reason() == Reason::TimedOut => {}
                stream => return stream.inspect(|_| *has_opened = true),
            }
        }
    }

    /// Returns, after a moment, if a stream that has broken off is to be opened again.
    pub async fn resume_after(&self, refusal: Refusal) -> Result<(), Failure> {
        match refusal.reason {
            Reason::CertificateExpired => {}
            Reason::Unavailable => note(format_args!("Connecting again: {refusal}")),
            _ => return Err(refusal.into()),
        }
        tokio::time::sleep(STREAM_PAUSE).await;
        Ok(())
    }

    /// The next message of a stream that is not meant to end.
    pub async fn next<T>(&self, stream: &mut Streaming<T>) -> Result<T, Refusal> {
        self.client.next(stream).await
    }

    /// The cluster's status, from which the context also learns where the curators are.
    pub async fn status(&self) -> Result<GetStatusResponse, Failure> {
        let get =
            async |curator: Connection| curator.cluster().get_status(GetStatusRequest {}).await;
        let status = self.call("GetStatus", get).await?;
        let (id, mut curators) =
            (status.cluster_id.parse()?, list_from_wire::<Address>(&status.endpoints)?);
        for address in status.members.iter().filter_map(|member| member.address.parse().ok()) {
            if !curators.contains(&address) {
                curators.push(address);
            }
        }
        let roster = RosterVersion { epoch: status.epoch, generation: status.roster_generation };
        // The curator that is in use may be about to leave, even if --endpoint named only that one.
        self.client.retarget(|target| {
            let new: Vec<_> = curators
                .iter()
                .filter(|address| !target.endpoints.contains(address))
                .cloned()
                .collect();
            target.endpoints.extend(new);
            target.roster = target.roster.max(roster);
        });
        self.remember(self.context.change_notes(|notes| {
            notes.cluster_id = Some(id);
            notes.curators = curators;
            notes.roster = notes.roster.max(roster);
        }));
        Ok(status)
    }

    fn present(&self, certificate: &Certificate) -> Result<(), Failure> {
        let credential = Credential::new(&self.client_key, [certificate])?;
        self.client.retarget(|target| target.credential = Some(credential));
        self.client.disconnect();
        Ok(())
    }

    /// A context that cannot be written to, such as a mounted secret, can still be used.
    fn remember(&self, saved: Result<(), Failure>) {
        if let Err(failure) = saved {
            warn(failure);
        }
    }
}

/// Whom to call: the addresses on the command line, or else those that the context knows.
pub fn target(globals: &Globals, notes: &Notes, trust: Trust) -> Target {
    let endpoints: Vec<Address> = match globals.endpoint.as_slice() {
        // An owner often reaches the cluster by another address than its nodes do.
        [] => [notes.endpoints.as_slice(), &notes.curators].concat(),
        given => given.into(),
    };
    let mut target = Target::new(endpoints, trust);
    target.epoch = notes.epoch;
    target.roster = notes.roster;
    target.timeout = globals.timeout;
    target.clock_leeway = globals.clock_leeway;
    target
}

/// A client that proves a key, and has no certificate of the cluster.
pub fn as_key(mut target: Target, key: &PrivateKey) -> Result<Client, Failure> {
    target.credential = Some(Credential::self_signed(key)?);
    Ok(Client::new(target))
}

/// All the messages of a stream that ends, so that a listing that breaks off is repeated whole.
pub async fn pages<T>(reply: Response<Streaming<T>>) -> Result<Response<Vec<T>>, Status> {
    let (mut stream, mut pages) = (reply.into_inner(), Vec::new());
    while let Some(page) = stream.message().await? {
        pages.push(page);
    }
    Ok(Response::new(pages))
}

/// Tries again for as long as the cluster is only unavailable, and there is time.
pub async fn patiently<T>(
    timeout: Duration,
    attempt: impl AsyncFn() -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let mut wait = Wait::new(timeout);
    let mut cause = "no curator answers".to_owned();
    while let Some(outcome) = wait.within(attempt()).await {
        match outcome {
            Err(refusal) if refusal.reason == Reason::Unavailable => cause = refusal.message,
            Err(refusal) if refusal.reason == Reason::TimedOut => break,
            outcome => return outcome,
        }
        wait.pause(&cause).await;
    }
    Err(wait.timed_out(&cause))
}

/// A wait that looks again and again: quickly at first, and less often as it goes on.
pub struct Wait {
    start: Instant,
    timeout: Duration,
    is_explained: bool,
    /// The least that has been left to wait for, if progress earns more time.
    least_left: Option<usize>,
}

impl Wait {
    pub fn new(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout, is_explained: false, least_left: None }
    }

    /// For work that grows with the cluster. Unless `--timeout` was given, the time starts again at each
    /// step of [progress](Self::note_left).
    pub fn for_progress(timeout: Duration, globals: &Globals) -> Self {
        let least_left = globals.given_timeout().is_none().then_some(usize::MAX);
        Self { least_left, ..Self::new(timeout) }
    }

    /// Takes in how many nodes or steps are still to be waited for.
    pub fn note_left(&mut self, left: usize) {
        if self.least_left.is_some_and(|least| left < least) {
            (self.least_left, self.start) = (Some(left), Instant::now());
        }
    }

    /// `None` once the time is up.
    pub async fn within<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let left = self.timeout.checked_sub(self.start.elapsed())?;
        tokio::time::timeout(left, work).await.ok()
    }

    pub async fn pause(&mut self, cause: &str) {
        let waited = self.start.elapsed();
        if waited > QUIET && !std::mem::replace(&mut self.is_explained, true) {
            note(format_args!("Waiting up to {}: {cause}", format_duration(self.timeout)));
        }
        let pause = (waited / 20).clamp(Duration::from_millis(5), Duration::from_millis(500));
        self.within(tokio::time::sleep(pause)).await;
    }

    pub fn timed_out(&self, cause: &str) -> Refusal {
        let message = format!("gave up after {}: {cause}", format_duration(self.timeout));
        Refusal::new(Reason::TimedOut, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_low_earns_a_wait_more_time() {
        let restarts = |least_left| {
            let mut wait = Wait { least_left, ..Wait::new(Duration::ZERO) };
            let mark = Instant::now() + Duration::from_hours(1);
            [3, 3, 2, 3, 2, 0].map(|left| {
                wait.start = mark;
                wait.note_left(left);
                wait.start != mark
            })
        };
        assert_eq!(restarts(Some(usize::MAX)), [true, false, true, false, false, true]);
        assert_eq!(restarts(None), [false; 6]);
    }
}
