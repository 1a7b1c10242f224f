//! Carrying etcd's peer traffic. Each other member has a socket here, named as its peer URL is.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use hearth_model::NodeId;
use hearth_proto::v1::PeerHello;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::{LocalPeer, wire};
use crate::etcd;
use crate::state::SocketPath;

/// etcd sends something on each of its streams every 1.7 s.
const SILENCE: Duration = Duration::from_secs(4);
/// A tunnel over which nothing has come for this long has lost its other end.
const IDLE: Duration = Duration::from_mins(10);
/// How long a connection waits for a member to be found, or for etcd to start. etcd tries again at
/// once, so refusing at once would only spin.
const MAX_WAIT: Duration = Duration::from_secs(1);

/// For each member: how many tunnels have brought something and are open, and when the last did.
#[derive(Default)]
pub(super) struct Links(Mutex<BTreeMap<NodeId, (usize, Instant)>>);

struct Link<'a>(&'a Links, NodeId);

impl Links {
    pub fn is_live(&self, id: NodeId) -> bool {
        self.lock().get(&id).is_some_and(|(_, heard)| heard.elapsed() < SILENCE)
    }

    fn open(&self, id: NodeId) -> Link<'_> {
        self.lock().entry(id).or_insert((0, Instant::now())).0 += 1;
        Link(self, id)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<NodeId, (usize, Instant)>> {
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

/// Keeps a socket for each other member of the roster.
pub(super) async fn run(local: &LocalPeer) -> anyhow::Result<()> {
    let (mut rosters, mut tasks) = (local.roster.clone(), JoinSet::new());
    let mut sockets: BTreeMap<NodeId, AbortHandle> = BTreeMap::new();
    loop {
        let roster = rosters.borrow_and_update().clone();
        let wanted: Vec<_> = roster
            .iter()
            .flat_map(|roster| roster.others(local.id))
            .map(|member| member.node_id)
            .collect();
        sockets.extract_if(.., |id, _| !wanted.contains(id)).for_each(|(_, task)| task.abort());
        for id in wanted {
            sockets
                .entry(id)
                .or_insert_with(|| tasks.spawn(local.context.attribute(listen(local.clone(), id))));
        }
        tokio::select! {
            changed = rosters.changed() => changed?,
            Some(Ok(failed)) = tasks.join_next() => return failed,
        }
    }
}

async fn listen(local: LocalPeer, id: NodeId) -> anyhow::Result<()> {
    let (dir, name) = (etcd::socket_dir(&local.server.layout), etcd::peer_socket(id));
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
                Ok((socket, _)) => drop(tunnels.spawn(local.context.attribute(outbound(local.clone(), id, socket)))),
                // There are no file descriptors left, and the tunnels that are open must not suffer.
                Err(_) => sleep(MAX_WAIT).await,
            },
            Some(ended) = tunnels.join_next() => {
                ended?.unwrap_or_else(|error| tracing::trace!("no tunnel to {id}: {error:#}"));
            }
        }
    }
}

async fn outbound(local: LocalPeer, id: NodeId, socket: UnixStream) -> anyhow::Result<()> {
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
    Ok(carry(&local, id, socket, answer?.stream).await?)
}

pub(super) async fn inbound(local: LocalPeer, id: NodeId, remote: impl AsyncRead + AsyncWrite) {
    let dir = etcd::socket_dir(&local.server.layout);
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
        let _ = carry(&local, id, socket, remote).await;
    }
}

/// Copies both ways, until either end closes or the member is one no more.
async fn carry(
    local: &LocalPeer,
    id: NodeId,
    mut socket: UnixStream,
    remote: impl AsyncRead + AsyncWrite,
) -> io::Result<()> {
    let ((mut from_etcd, mut to_etcd), (mut from_peer, mut to_peer)) =
        (socket.split(), tokio::io::split(remote));
    let (mut rosters, mut link) = (local.roster.clone(), None);
    let receive = async {
        let mut buffer = vec![0; 16 << 10];
        while let count @ 1.. = timeout(IDLE, from_peer.read(&mut buffer)).await?? {
            link.get_or_insert_with(|| local.peers.links.open(id)).touch();
            to_etcd.write_all(&buffer[..count]).await?;
        }
        Ok(())
    };
    tokio::select! {
        received = receive => received,
        sent = tokio::io::copy(&mut from_etcd, &mut to_peer) => sent.map(drop),
        _ = rosters.wait_for(|roster| !roster.iter().flat_map(|roster| &roster.members).any(|member| member.node_id == id)) => Ok(()),
    }
}
