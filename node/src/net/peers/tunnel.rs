//! Carrying the peer traffic of Hearth's etcd, and of Kubernetes'. Each other member has a socket here, named as its
//! peer URL is.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures_util::FutureExt;
use hearth_model::NodeId;
use hearth_proto::v1::PeerHello;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::{KubernetesPeers, LocalPeer, wire};
use crate::etcd;
use crate::state::SocketPath;

/// etcd sends something on each of its streams every 1.7 s.
const SILENCE: Duration = Duration::from_secs(4);
/// A tunnel over which nothing has come for this long has lost its other end.
const IDLE: Duration = Duration::from_mins(10);
/// How long a connection waits for a member to be found, or for etcd to start. etcd tries again at
/// once, so refusing at once would only spin.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// Which etcd a tunnel is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Store {
    Hearth,
    Kubernetes,
}

pub(super) type Peer = (Store, NodeId);

/// Follows the other members of one etcd.
struct Others {
    local: LocalPeer,
    store: Store,
    kubernetes: watch::Receiver<Option<Arc<KubernetesPeers>>>,
}

impl Others {
    fn new(local: &LocalPeer, store: Store) -> Self {
        Self { local: local.clone(), store, kubernetes: local.peers.kubernetes.subscribe() }
    }

    fn now(&mut self) -> Vec<NodeId> {
        let mut ids: Vec<_> = match self.store {
            Store::Hearth => self
                .local
                .roster
                .borrow_and_update()
                .iter()
                .flat_map(|roster| &roster.members)
                .map(|member| member.node_id)
                .collect(),
            Store::Kubernetes => self
                .kubernetes
                .borrow_and_update()
                .iter()
                .flat_map(|peers| peers.members.keys())
                .copied()
                .collect(),
        };
        ids.retain(|id| *id != self.local.id);
        ids
    }

    async fn changed(&mut self) -> Result<(), watch::error::RecvError> {
        match self.store {
            Store::Hearth => self.local.roster.changed().await,
            Store::Kubernetes => self.kubernetes.changed().await,
        }
    }
}

impl LocalPeer {
    fn socket_dir(&self, store: Store) -> Option<PathBuf> {
        match store {
            Store::Hearth => Some(etcd::socket_dir(&self.server.layout)),
            Store::Kubernetes => self.peers.kubernetes.get().map(|peers| peers.sockets.clone()),
        }
    }
}

/// For each member: how many tunnels have brought something and are open, and when the last did.
#[derive(Default)]
pub(super) struct Links(Mutex<BTreeMap<Peer, (usize, Instant)>>);

struct Link<'a>(&'a Links, Peer);

impl Links {
    pub fn is_live(&self, id: Peer) -> bool {
        self.lock().get(&id).is_some_and(|(_, heard)| heard.elapsed() < SILENCE)
    }

    fn open(&self, id: Peer) -> Link<'_> {
        self.lock().entry(id).or_insert((0, Instant::now())).0 += 1;
        Link(self, id)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<Peer, (usize, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Link<'_> {
    fn touch(&self) {
        self.0.lock().entry(self.1).and_modify(|(_, heard)| *heard = Instant::now());
    }
}

impl Drop for Link<'_> {
    fn drop(&mut self) {
        let mut links = self.0.lock();
        match links.get_mut(&self.1) {
            Some((count @ 2.., _)) => *count -= 1,
            _ => drop(links.remove(&self.1)),
        }
    }
}

/// Keeps a socket for each other member.
pub(super) async fn run(local: &LocalPeer, store: Store) -> anyhow::Result<()> {
    let (mut others, mut tasks) = (Others::new(local, store), JoinSet::new());
    let mut sockets: BTreeMap<NodeId, AbortHandle> = BTreeMap::new();
    loop {
        let wanted = others.now();
        sockets.extract_if(.., |id, _| !wanted.contains(id)).for_each(|(_, task)| task.abort());
        for id in wanted {
            sockets.entry(id).or_insert_with(|| {
                tasks.spawn(local.context.attribute(listen(local.clone(), (store, id))))
            });
        }
        tokio::select! {
            changed = others.changed() => changed?,
            Some(Ok(Err(error))) = tasks.join_next() => {
                if store == Store::Hearth {
                    return Err(error);
                }
                // Kubernetes' trouble must not end the tunnels of Hearth's own etcd.
                tracing::warn!("{error:#}");
                sleep(MAX_WAIT * 10).await;
                sockets.retain(|_, task| !task.is_finished());
            }
        }
    }
}

async fn listen(local: LocalPeer, peer @ (store, id): Peer) -> anyhow::Result<()> {
    // With no directory the member has just gone, and this task is about to be ended.
    let Some(dir) = local.socket_dir(store) else { return std::future::pending().await };
    let name = etcd::peer_socket(id);
    hearth_files::create_dir(&dir)?;
    // Without a sync, which would stall this thread. If it fails, so does the next step.
    let _ = std::fs::remove_file(dir.join(&name));
    let listener = (SocketPath::new(&dir, &name)
        .and_then(|socket| UnixListener::bind(socket.path())))
    .with_context(|| format!("cannot listen on {}", dir.join(name).display()))?;
    let mut tunnels = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((socket, _)) => drop(tunnels.spawn(local.context.attribute(outbound(local.clone(), peer, socket)))),
                // There are no file descriptors left, and the tunnels that are open must not suffer.
                Err(_) => sleep(MAX_WAIT).await,
            },
            Some(ended) = tunnels.join_next() => {
                ended?.unwrap_or_else(|error| tracing::trace!("no tunnel to {id}: {error:#}"));
            }
        }
    }
}

async fn outbound(local: LocalPeer, peer: Peer, socket: UnixStream) -> anyhow::Result<()> {
    let answer = match peer {
        (Store::Hearth, id) => call_member(&local, id).await?,
        // etcd would try again at once.
        (Store::Kubernetes, id) => match call_controller(&local, id).await {
            Ok(answer) => answer,
            Err(error) => return sleep(MAX_WAIT).map(|()| Err(error)).await,
        },
    };
    Ok(carry(&local, peer, socket, answer.stream).await?)
}

async fn call_controller(local: &LocalPeer, id: NodeId) -> anyhow::Result<wire::Answer> {
    let peers = local.peers.kubernetes.get().context("this node is not a controller")?;
    let (key, address) = peers.members.get(&id).context("the other node is not a controller")?;
    let hello = PeerHello {
        wants_tunnel: true,
        kubernetes_cluster: peers.cluster_id,
        ..Default::default()
    };
    let answer = wire::call(address, &local.credential, |shown| shown == key, &hello).await?;
    ensure!(answer.reply.fellow, "the other controller does not count this node as one");
    Ok(answer)
}

async fn call_member(local: &LocalPeer, id: NodeId) -> anyhow::Result<wire::Answer> {
    let (book, roster) = (&local.peers.book, local.roster().context("this node is not a member")?);
    let mut books = book.subscribe();
    let address =
        timeout(MAX_WAIT, books.wait_for(|book| book.found.contains_key(&id))).await??.found[&id]
            .clone();
    let hello = PeerHello { epoch: roster.epoch, wants_tunnel: true, ..Default::default() };
    let is_it = |key: &_| roster.with_join_key(key).is_some_and(|member| member.node_id == id);
    let answer = wire::call(&address, &local.credential, is_it, &hello).await.and_then(|answer| {
        ensure!(answer.reply.fellow, "the other member does not count this node as a member");
        Ok(answer)
    });
    if answer.is_err() {
        // Discovery looks for it again, and learns why.
        book.send_if_modified(|book| {
            book.found.get(&id) == Some(&address) && book.found.remove(&id).is_some()
        });
    }
    answer
}

pub(super) async fn inbound(local: LocalPeer, peer: Peer, remote: impl AsyncRead + AsyncWrite) {
    let Some(dir) = local.socket_dir(peer.0) else { return };
    let connect = async {
        loop {
            if let Ok(socket) = SocketPath::new(&dir, &etcd::peer_socket(local.id))
                && let Ok(stream) = UnixStream::connect(socket.path()).await
            {
                return stream;
            }
            sleep(MAX_WAIT / 20).await;
        }
    };
    if let Ok(socket) = timeout(MAX_WAIT, connect).await {
        // etcd notices a broken connection by itself.
        let _ = carry(&local, peer, socket, remote).await;
    }
}

/// Copies both ways, until either end closes or the member is one no more.
async fn carry(
    local: &LocalPeer,
    peer @ (store, id): Peer,
    mut socket: UnixStream,
    remote: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let ((mut from_etcd, mut to_etcd), (mut from_peer, mut to_peer)) =
        (socket.split(), tokio::io::split(remote));
    let (mut others, mut link) = (Others::new(local, store), None);
    let departure = async { while others.now().contains(&id) && others.changed().await.is_ok() {} };
    let receive = async {
        let mut buffer = vec![0; 16 << 10];
        while let count @ 1.. = timeout(IDLE, from_peer.read(&mut buffer)).await?? {
            link.get_or_insert_with(|| local.peers.links.open(peer)).touch();
            to_etcd.write_all(&buffer[..count]).await?;
        }
        Ok(())
    };
    tokio::select! {
        received = receive => received,
        sent = tokio::io::copy(&mut from_etcd, &mut to_peer) => sent.map(drop),
        () = departure => Ok(()),
    }
}
