//! The gRPC handlers. Each parses its request, runs a rule, and puts the answer on the wire.

mod arrival;
mod attestation;
mod audit;
mod backup;
mod cluster;
mod enrolment;
mod hosts;
mod inspection;
mod membership;
mod node_change;
mod node_view;
mod nodes;
mod ownership;
mod presence;
mod registrations;
mod seals;
mod services;
mod store;
mod tokens;
mod users;

use futures_util::stream::{self, BoxStream, StreamExt};
use hearth_model::{Reason, Refusal};
use hearth_proto::{to_status, v1};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Response, Status};

use crate::Curator;
use crate::audit::Target;
use crate::gate::Authorized;
use crate::records::{Author, UserRecord};
use crate::store::Txn;

/// A page of this many of the largest nodes or tokens fits gRPC's usual limit of 4 MiB.
const PAGE: usize = 32;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub(crate) fn add_services(routes: Routes, curator: &Curator) -> Routes {
    let handlers = || Handlers(curator.clone());
    routes
        .add_service(v1::cluster_service_server::ClusterServiceServer::new(handlers()))
        .add_service(v1::enrolment_service_server::EnrolmentServiceServer::new(handlers()))
        .add_service(v1::backup_service_server::BackupServiceServer::new(handlers()))
        .add_service(v1::membership_service_server::MembershipServiceServer::new(handlers()))
        .add_service(v1::node_service_server::NodeServiceServer::new(handlers()))
        .add_service(v1::ownership_service_server::OwnershipServiceServer::new(handlers()))
        .add_service(v1::presence_service_server::PresenceServiceServer::new(handlers()))
        .add_service(v1::token_service_server::TokenServiceServer::new(handlers()))
        .add_service(v1::attestation_service_server::AttestationServiceServer::new(handlers()))
        .add_service(v1::seal_service_server::SealServiceServer::new(handlers()))
        .add_service(v1::audit_service_server::AuditServiceServer::new(handlers()))
        .add_service(v1::host_service_server::HostServiceServer::new(handlers()))
        .add_service(v1::registration_service_server::RegistrationServiceServer::new(handlers()))
        .add_service(v1::user_service_server::UserServiceServer::new(handlers()))
        .add_service(v1::service_service_server::ServiceServiceServer::new(handlers()))
        .add_service(v1::credential_service_server::CredentialServiceServer::new(handlers()))
        .add_service(v1::store_service_server::StoreServiceServer::new(handlers()))
        .add_service(v1::inspection_service_server::InspectionServiceServer::new(handlers()))
}

/// Keeps the services' methods off the public [`Curator`], so that none can be called past the gate.
struct Handlers(Curator);

async fn reply<T>(answer: impl Future<Output = Result<T, Refusal>>) -> Reply<T> {
    answer.await.map(Response::new).map_err(to_status)
}

/// Makes a transaction depend on its caller's not having been revoked, and makes a user its author.
fn confirm(who: &Authorized, txn: &mut Txn) -> Result<(), Refusal> {
    who.confirm(txn)?;
    if let Ok((name, _)) = who.user() {
        let generation = txn.unguarded().get::<UserRecord>(name).map_or(0, |user| user.generation);
        txn.set_author(Author { user: name.clone(), generation });
    }
    Ok(())
}

/// Where a stream's messages go. Sending waits for the reader. A channel has room for 32 items whatever
/// its bound, so they are boxed.
struct Outbox<T>(mpsc::Sender<Box<T>>);

impl<T> Outbox<T> {
    async fn send(&self, message: T) -> Result<(), Refusal> {
        self.0
            .send(Box::new(message))
            .await
            .map_err(|_| Refusal::new(Reason::Unavailable, "the reader has gone"))
    }
}

impl Handlers {
    fn store(&self) -> &crate::store::Store {
        self.0.store()
    }

    /// Runs a rule for a caller. If it changes anything, the same transaction records that.
    async fn audited<T>(
        &self,
        who: &Authorized,
        target: Target,
        rule: impl Fn(&mut Txn) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        who.aim_at(&target);
        let audited = |txn: &mut Txn| {
            confirm(who, txn)?;
            let outcome = rule(txn)?;
            if txn.has_writes() {
                who.deed().record(txn, &target);
            }
            Ok(outcome)
        };
        self.store().transact(audited).await
    }

    /// Streams a list, in pages.
    fn pages<Item, T>(
        &self,
        who: Authorized,
        items: Vec<Item>,
        page: fn(Vec<Item>) -> T,
    ) -> Replies<T>
    where
        Item: Send + 'static,
        T: Send + 'static,
    {
        self.stream(who, async move |_, outbox| {
            let mut items = items.into_iter();
            while items.len() > 0 {
                let next = page(items.by_ref().take(PAGE).collect());
                outbox.send(next).await?;
            }
            Ok(())
        })
    }

    /// Streams what `produce` sends, until it returns, the reader goes, or the caller is revoked.
    fn stream<T, Work>(
        &self,
        who: Authorized,
        produce: impl FnOnce(Curator, Outbox<T>) -> Work,
    ) -> Replies<T>
    where
        T: Send + 'static,
        Work: Future<Output = Result<(), Refusal>> + Send + 'static,
    {
        let (sender, messages) = mpsc::channel(1);
        // Boxed, or each future that it is moved into would keep room for it.
        let work = Box::pin(produce(self.0.clone(), Outbox(sender)));
        let curator = self.0.clone();
        let end = async move {
            tokio::select! {
                biased;
                refusal = curator.clock_refusal(who.peer()) => Some(refusal),
                refusal = who.peer().revoked(curator.store(), who.caller()) => Some(refusal),
                outcome = work => outcome.err(),
            }
        };
        let end = stream::once(end).filter_map(async |refusal| Some(Err(to_status(refusal?))));
        stream::select(ReceiverStream::new(messages).map(|message| Ok(*message)), end).boxed()
    }
}
