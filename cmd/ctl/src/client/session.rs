//! Calling a context's cluster as its user, with a certificate that renews itself.

use std::time::Duration;

use hearth_client::{Connection, Target};
use hearth_model::{Address, CaPin, Reason, Refusal, RosterVersion, UserName};
use hearth_pki::tls::{Credential, Trust};
use hearth_pki::{CaBundle, Certificate, PrivateKey, Subject};
use hearth_proto::convert::list_from_wire;
use hearth_proto::v1::GetStatusResponse;
use hearth_terminal::{Failure, note, warn};
use jiff::Timestamp;
use tonic::{Response, Status, Streaming};

use super::context::{Context, Contexts, OWNER_KEY, job};
use super::dial::{Curators, target};
use super::globals::Globals;
use super::login::log_in;
use super::sso;

/// Keeps a stream that breaks at once, again and again, from spinning.
const STREAM_PAUSE: Duration = Duration::from_millis(100);

pub struct Session {
    context: Context,
    target: Target,
    curators: Curators,
    client_key: PrivateKey,
}

impl Session {
    /// Returns once a curator has answered, and the context has learned where all of them are.
    pub async fn open(globals: &Globals) -> Result<Self, Failure> {
        let context = match globals.context.as_ref().map_or_else(job::context, |_| Ok(None))? {
            Some((context, invitation)) => {
                log_in(&context, &invitation, globals).await.map(|()| context)?
            }
            None => Contexts::find()?.chosen(globals.context.as_ref())?,
        };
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
            // The provider may be down, or a job's token may have ended, while the certificate is still good.
            Some((certificate, spent)) if spent < 1.0 && sso::is_used(&session.context) => {
                if let Err(failure) = session.renew().await {
                    warn(format_args!("the certificate ends soon, and was not renewed: {failure}"));
                    session.present(&certificate)?
                }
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
        Ok(Self { context, curators: Curators::new(&target, None)?, target, client_key })
    }

    /// Gets a new certificate: the owner by proving the owner key, and a user by proving their own.
    pub async fn renew(&self) -> Result<(), Failure> {
        // The session may have followed a succession since it began.
        let mut target = self.target.clone();
        target.trust = self.curators.client.target().trust;
        let der = match self.context.owner_key()? {
            Some(owner_key) => {
                let owner = Curators::new(&target, Some(&owner_key))?;
                let public_key = self.client_key.public().as_bytes().into();
                call!(
                    owner,
                    ownership.issue_owner_certificate,
                    IssueOwnerCertificateRequest { public_key }
                )
                .map_err(|refusal| self.context.explain_unfinished_rotation(refusal))?
                .certificate
            }
            None if sso::is_used(&self.context) => {
                Box::pin(sso::renew(&self.context, &target)).await?.der().into()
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
                let user = Curators::new(&target, Some(&self.client_key))?;
                call!(user, users.renew_user_certificate, RenewUserCertificateRequest {})?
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
        let outcome = match self.curators.call(name, &call).await {
            Err(refusal) if refusal.reason == Reason::Revoked && self.lacks_owner_key()? => {
                Err(refusal)
            }
            // The curator's clock is the one that counts, and a new owner key may have been put in place.
            Err(refusal)
                if matches!(refusal.reason, Reason::CertificateExpired | Reason::Revoked) =>
            {
                self.renew().await?;
                self.curators.call(name, &call).await
            }
            outcome => outcome,
        };
        let epoch = self.curators.client.epoch();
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
        self.curators.client.next(stream).await
    }

    /// Also tries these addresses, for as long as this command runs.
    pub fn add_endpoints(&self, addresses: Vec<Address>) {
        self.curators.client.retarget(|target| target.endpoints.extend(addresses));
    }

    /// The cluster's status, from which the context also learns where the curators are.
    pub async fn status(&self) -> Result<GetStatusResponse, Failure> {
        let status = call!(self, cluster.get_status, GetStatusRequest {})?;
        let (id, mut curators) =
            (status.cluster_id.parse()?, list_from_wire::<Address>(&status.endpoints)?);
        for address in status.members.iter().filter_map(|member| member.address.parse().ok()) {
            if !curators.contains(&address) {
                curators.push(address);
            }
        }
        let roster = RosterVersion { epoch: status.epoch, generation: status.roster_generation };
        // The curator that is in use may be about to leave, even if --endpoint named only that one.
        self.curators.client.retarget(|target| {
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
            let named = |member: &hearth_proto::v1::Member| {
                Some((member.node_id.parse().ok()?, member.name.clone()))
            };
            notes.member_names = status.members.iter().filter_map(named).collect();
            notes.roster = notes.roster.max(roster);
        }));
        self.follow_successions(status.succession_version).await?;
        Ok(status)
    }

    /// Those of the cluster's CAs, and of the CAs that those have replaced, as of the last status.
    pub fn known_pins(&self) -> Result<Vec<CaPin>, Failure> {
        self.curators
            .client
            .anchor()
            .map_or_else(|| self.context.known_pins(), |anchor| Ok(anchor.known_pins()))
    }

    async fn follow_successions(&self, version: u64) -> Result<(), Failure> {
        let client = &self.curators.client;
        if version != 0 && client.anchor().is_none_or(|anchor| anchor.version() != version) {
            // The next command tries again.
            let _ = client.follow_successions().await;
        }
        if let Some(anchor) =
            client.anchor().filter(|anchor| Some(anchor) != self.target.trust.anchor())
        {
            let (is_same_ca, saved) =
                (self.context.cas()? == Some(anchor.cas()), self.context.save_anchor(&anchor));
            // A context that cannot be written to is told only when its CA is out of date.
            self.remember(if is_same_ca { Ok(()) } else { saved });
        }
        Ok(())
    }

    fn present(&self, certificate: &Certificate) -> Result<(), Failure> {
        let credential = Credential::new(&self.client_key, [certificate])?;
        self.curators.client.retarget(|target| target.credential = Some(credential));
        self.curators.client.disconnect();
        Ok(())
    }

    /// A context that cannot be written to, such as a mounted secret, can still be used.
    fn remember(&self, saved: Result<(), Failure>) {
        if let Err(failure) = saved {
            warn(failure);
        }
    }
}
