//! The local socket that `hearthd status` reads.

use std::io;
use std::path::Path;

use anyhow::Context as _;
use hearth_supervisor::Context;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::state::{Layout, SocketPath};
use crate::status::{Status, StatusBoard};

const SOCKET: &str = "status.sock";
const MAX_READERS: usize = 64;

/// Sends each reader the status as a line of JSON, and another at each change.
pub(crate) async fn serve(
    (layout, board): (Layout, StatusBoard),
    context: Context,
) -> anyhow::Result<()> {
    let run_dir = layout.run();
    // The state directory's lock shows that whoever made an old socket is gone.
    hearth_files::remove(&run_dir.join(SOCKET))?;
    let listener = (SocketPath::new(&run_dir, SOCKET)
        .and_then(|socket| UnixListener::bind(socket.path())))
    .with_context(|| format!("cannot listen on {}", run_dir.join(SOCKET).display()))?;
    context.healthy();
    let mut readers = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if readers.len() < MAX_READERS => match accepted {
                Ok((reader, _)) => drop(readers.spawn(tell(board.clone(), reader))),
                Err(_) => tokio::time::sleep(crate::net::listener::ACCEPT_PAUSE).await,
            },
            Some(_) = readers.join_next() => {}
        }
    }
}

async fn tell(board: StatusBoard, mut reader: UnixStream) -> io::Result<()> {
    let mut status = board.current();
    loop {
        reader.write_all(format!("{}\n", serde_json::to_string(&status)?).as_bytes()).await?;
        status = tokio::select! {
            next = board.wait_for(|next| *next != status) => next,
            _ = reader.read_u8() => return Ok(()),
        };
    }
}

/// The status of the daemon that has a state directory, from outside it.
pub struct StatusStream(Lines<BufReader<UnixStream>>);

impl StatusStream {
    pub async fn connect(state_dir: &Path) -> io::Result<Self> {
        let socket = SocketPath::new(&Layout::new(state_dir).run(), SOCKET)?;
        Ok(Self(BufReader::new(UnixStream::connect(socket.path()).await?).lines()))
    }

    /// The status now, on the first call; after that, its next change.
    pub async fn next(&mut self) -> io::Result<Status> {
        let line = self.0.next_line().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(serde_json::from_str(&line)?)
    }
}
