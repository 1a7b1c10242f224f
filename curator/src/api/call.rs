//! What a handler is given: its caller, the curator's parts, and the usual ways to answer.

use std::sync::Arc;

use futures_util::TryFutureExt;
use futures_util::stream::{self, BoxStream, StreamExt};
use hearth_model::{Reason, Refusal};
use hearth_proto::to_status;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::Handlers;
use crate::audit::Target;
use crate::auth::{Authorized, Authorizer};
use crate::controllers::log_forwarding::LogForwarder;
use crate::controllers::membership::Members;
use crate::rules::not_allowed;
use crate::rules::resource::{self, Applied, Request, Resource};
use crate::sessions::NodeSessions;
use crate::store::{Store, Txn};

/// A page of this many of the largest nodes or tokens fits gRPC's usual limit of 4 MiB.
pub(super) const PAGE: usize = 32;

pub(super) type Reply<T> = Result<T, Refusal>;
pub(super) type StreamReply<T> = Reply<Messages<T>>;
pub(super) type Messages<T> = BoxStream<'static, Result<T, tonic::Status>>;

/// One authorized call.
pub(super) struct Call {
    pub who: Authorized,
    pub store: Store,
    pub auth: Arc<Authorizer>,
    pub sessions: Arc<NodeSessions>,
    pub members: Arc<Members>,
    pub artifacts: Option<hearth_artifact::Store>,
    pub logs: Arc<LogForwarder>,
}

impl Call {
    pub fn new(handlers: &Handlers, extensions: &http::Extensions) -> Reply<Self> {
        let who = extensions.get::<Authorized>().cloned();
        let who = who.ok_or_else(|| not_allowed("the call has not been authorized"))?;
        let Handlers { store, auth, sessions, members, artifacts, logs } = handlers.clone();
        Ok(Self { who, store, auth, sessions, members, artifacts, logs })
    }

    /// Runs a rule for the caller. If it changes anything, the same transaction records that.
    pub async fn audited<T>(
        &self,
        target: Target,
        rule: impl Fn(&mut Txn) -> Reply<T>,
    ) -> Reply<T> {
        self.store.transact(self.with_audit(target, rule)).await
    }

    /// The rule that [`Self::audited`] runs.
    pub fn with_audit<T>(
        &self,
        target: Target,
        rule: impl Fn(&mut Txn) -> Reply<T>,
    ) -> impl Fn(&mut Txn) -> Reply<T> {
        self.who.set_target(&target);
        move |txn: &mut Txn| {
            self.who.confirm_as_author(txn)?;
            let outcome = rule(txn)?;
            if txn.has_writes() {
                self.who.event().record(txn, &target);
            }
            Ok(outcome)
        }
    }

    /// The caller's request to change a resource now.
    pub fn request(&self, force: bool) -> Reply<Request<'_>> {
        Ok(Request {
            rights: self.who.rights()?,
            by: self.who.role()?,
            now: Timestamp::now(),
            force,
        })
    }

    pub async fn apply<R: Resource>(
        &self,
        name: &R::Name,
        spec: &R::Spec,
        force: bool,
    ) -> Reply<Applied<R>> {
        let apply = |txn: &mut Txn| resource::apply(txn, name, spec, self.request(force)?);
        self.audited(Target::new(name), apply).await
    }

    /// Returns whether that is a change.
    pub async fn delete<R: Resource>(&self, name: &R::Name, force: bool) -> Reply<bool> {
        let delete = |txn: &mut Txn| resource::delete::<R>(txn, name, self.request(force)?);
        self.audited(Target::new(name), delete).await
    }

    /// Streams messages that are ready.
    pub fn send_all<T: Send + 'static>(&self, messages: Vec<T>) -> StreamReply<T> {
        self.stream(async move |outbox| {
            for message in messages {
                outbox.send(message).await?;
            }
            Ok(())
        })
    }

    /// Streams a list, in pages.
    pub fn pages<Item: Send + 'static, T: Send + 'static>(
        &self,
        items: Vec<Item>,
        page: fn(Vec<Item>) -> T,
    ) -> StreamReply<T> {
        self.stream(async move |outbox| {
            let mut items = items.into_iter();
            while items.len() > 0 {
                let next = page(items.by_ref().take(PAGE).collect());
                outbox.send(next).await?;
            }
            Ok(())
        })
    }

    /// Streams what `produce` sends, until it returns, the reader goes, or the caller is revoked.
    pub fn stream<T, Work>(&self, produce: impl FnOnce(Outbox<T>) -> Work) -> StreamReply<T>
    where
        T: Send + 'static,
        Work: Future<Output = Result<(), Refusal>> + Send + 'static,
    {
        let (sender, messages) = mpsc::channel(1);
        // Boxed, or each future that it is moved into would keep room for it.
        let work = Box::pin(produce(Outbox(sender)));
        let (who, auth, store) = (self.who.clone(), self.auth.clone(), self.store.clone());
        let end = async move {
            tokio::select! {
                biased;
                refusal = auth.clock_refusal(who.peer()) => Some(refusal),
                refusal = who.peer().revoked(&store, who.caller()) => Some(refusal),
                outcome = work => outcome.err(),
            }
        };
        let end = stream::once(end).filter_map(async |refusal| Some(Err(to_status(refusal?))));
        Ok(stream::select(ReceiverStream::new(messages).map(|message| Ok(*message)), end).boxed())
    }
}

/// Where a stream's messages go. Sending waits for the reader. A channel has room for 32 items whatever
/// its bound, so they are boxed.
pub(super) struct Outbox<T>(mpsc::Sender<Box<T>>);

impl<T> Outbox<T> {
    /// Not an `async fn`, whose future would have room for the whole message.
    pub fn send(&self, message: T) -> impl Future<Output = Result<(), Refusal>> {
        (self.0.send(Box::new(message)))
            .map_err(|_| Refusal::new(Reason::Unavailable, "the reader has disconnected"))
    }
}
