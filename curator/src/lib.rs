//! The control plane: API, authorization, rules and store.
//!
//! A call passes the gate ([`Api`]), which refuses whoever its method does not name. Its handler parses
//! the request and runs a rule: a plain function of the records and the time, whose reads and writes
//! become one etcd transaction. One watch feeds the cache that rules read and streams follow.

mod api;
mod caller;
mod founding;
mod gate;
mod presence;
mod records;
mod rules;
mod store;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use caller::Peer;
pub use founding::{FirstNode, Founded, Founding};
pub use gate::Api;
use hearth_model::{NodeId, Refusal};
use hearth_pki::tls::Credential;
use hearth_pki::{PrivateKey, Subject, Validity};
use hearth_supervisor::{Context, Group, Latest, runnable};
use jiff::Timestamp;
pub use store::{Etcd, StoreKeys};

use crate::presence::Roll;
use crate::records::{AuthorityRecord, ClusterRecord};
use crate::store::Store;

/// What a member gives its curator.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    pub node_id: NodeId,
    pub node_key: PrivateKey,
    pub store_keys: StoreKeys,
    /// The local etcd's client socket.
    pub etcd_socket: PathBuf,
}

impl Settings {
    pub fn new(
        node_id: NodeId,
        node_key: PrivateKey,
        store_keys: StoreKeys,
        etcd_socket: PathBuf,
    ) -> Self {
        Self { node_id, node_key, store_keys, etcd_socket }
    }
}

/// A curator that is ready to serve.
#[derive(Clone)]
pub struct Curator(Arc<Parts>);

struct Parts {
    node_id: NodeId,
    node_key: PrivateKey,
    store: Store,
    roll: Roll,
    credential: Mutex<Option<(Validity, Credential)>>,
}

/// What the curator's runnables share.
#[derive(Clone)]
struct Wiring {
    settings: Settings,
    store: Latest<Store>,
    curator: Latest<Curator>,
}

impl Curator {
    /// The runnables of a curator. It is in `curator` while they are all well.
    pub fn group(settings: Settings, curator: Latest<Self>) -> Group {
        let wiring = Wiring { settings, store: Latest::default(), curator };
        Group::new()
            .with("store", runnable(&wiring, follow_store))
            .with("presence", runnable(&wiring, serve))
            .with("expiry", runnable(&wiring, sweep))
    }

    /// The certificate to serve with. It is made afresh at half its life by the wall clock, so that
    /// it is good at once after any time off and any step of the clock.
    pub fn credential(&self) -> Result<Credential, Refusal> {
        let (now, mut held) = (Timestamp::now(), lock(&self.0.credential));
        let state = self.store().cached();
        let (cluster, authority) =
            (state.single::<ClusterRecord>()?, state.single::<AuthorityRecord>()?);
        let lifetime = cluster.config.certificate_lifetime;
        if let Some((validity, credential)) = &*held
            && validity.lifetime() == lifetime
            && (0.0..0.5).contains(&validity.spent(now))
        {
            return Ok(credential.clone());
        }
        let subject = Subject::Curator { node: self.0.node_id, epoch: cluster.epoch };
        let validity = Validity::starting(now, lifetime);
        let certificate = authority.signer.issue(
            &cluster.config.domain,
            &subject,
            &self.0.node_key.public(),
            validity,
        )?;
        // The CA goes along, for clients that have only its pin.
        let credential =
            Credential::new(&self.0.node_key, [&certificate, authority.signer.certificate()])?;
        *held = Some((validity, credential.clone()));
        Ok(credential)
    }

    fn store(&self) -> &Store {
        &self.0.store
    }
}

/// Writes `store`.
async fn follow_store(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let etcd = Etcd::connect(&wiring.settings.etcd_socket).await?;
    let (store, follower) = Store::open(etcd, wiring.settings.store_keys).await?;
    let _published = wiring.store.publish(store);
    context.healthy();
    follower.run().await
}

/// Reads `store`; writes `curator`.
async fn serve(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let Settings { node_id, node_key, .. } = wiring.settings;
    let store = wiring.store.wait().await;
    let publisher = presence::Publisher::start(store.clone(), node_id).await?;
    let roll = publisher.roll();
    let _published = (wiring.curator).publish(Curator(Arc::new(Parts {
        node_id,
        node_key,
        store,
        roll,
        credential: Mutex::default(),
    })));
    tracing::info!("the curator is serving");
    context.healthy();
    publisher.run().await
}

/// Reads `store`. Each deletion compares revisions, so curators need no leader to share this job.
async fn sweep(wiring: Wiring, context: Context) -> anyhow::Result<()> {
    let store = wiring.store.wait().await;
    context.healthy();
    loop {
        while store.transact(|txn| Ok(rules::tokens::sweep(txn, Timestamp::now()))).await? > 0 {}
        tokio::time::sleep(Duration::from_hours(24)).await;
    }
}

/// No invariant here spans a panic, so a poisoned lock is still good.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
