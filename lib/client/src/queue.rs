//! Waiting for a turn at a busy curator. The node's listener has the other half.
//!
//! A worker offers [`PROTOCOL`] in its TLS hello. A curator that has no time for it yet sends a [`NOTICE`] now and then,
//! and goes on with the handshake later. Meanwhile the worker neither gives up nor dials another curator, since either
//! would add to the load.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// An ALPN name that is offered beside `h2`, and never chosen.
pub const PROTOCOL: &[u8] = b"hearth-queue/1";
/// TLS 1.3's empty `change_cipher_spec` record, which RFC 8446, section 5, allows at any time after the hello.
pub const NOTICE: [u8; 6] = [20, 3, 3, 0, 1, 1];
/// For a notice that is late.
const SLACK: Duration = Duration::from_secs(15);

/// The pause after each notice. They grow, since a fleet's notices are a load too. They end after ten minutes, since
/// anyone on the path can send notices, and must not keep a node from the other curators for ever.
pub fn pauses() -> impl Iterator<Item = Duration> {
    [10, 20, 30].into_iter().chain([60; 9]).map(Duration::from_secs)
}

/// The timers of one call. They stand still while it is in a curator's queue, and then start again.
#[derive(Default)]
pub(crate) struct Timers {
    restart: watch::Sender<Option<Instant>>,
    is_queued: AtomicBool,
}

/// How a wait in a curator's queue has ended.
#[derive(Debug, PartialEq)]
pub(crate) enum Waited {
    ItsTurn,
    /// The call has a place at another curator. A busy one sends its first notice late, so a node may have dialled them
    /// all by then. If each kept it, a fleet would need that many times the room.
    Elsewhere,
}

impl Timers {
    pub async fn sleep(&self, duration: Duration) {
        let (start, mut changes) = (Instant::now(), self.restart.subscribe());
        loop {
            let from = changes.borrow_and_update().map_or(start, |restart| restart.max(start));
            if timeout_at(from + duration, changes.changed()).await.is_err() {
                return;
            }
        }
    }

    /// `None` if the time runs out.
    pub async fn timeout<T>(
        &self,
        limit: Duration,
        work: Pin<&mut impl Future<Output = T>>,
    ) -> Option<T> {
        tokio::select! {
            biased;
            done = work => Some(done),
            () = self.sleep(limit) => None,
        }
    }

    /// Reads notices until the server sends something else. The hello must have been sent.
    pub async fn wait_in_queue(&self, tcp: &mut TcpStream) -> io::Result<Waited> {
        let (mut record, mut queued) = ([0; NOTICE.len()], None);
        let mut pauses = pauses();
        while tcp.peek(&mut record[..1]).await? == 1 && record[0] == NOTICE[0] {
            let pause = pauses.next().ok_or_else(|| io::Error::other("it stays too busy"))?;
            tcp.read_exact(&mut record).await?;
            if queued.is_none() && self.is_queued.swap(true, Ordering::Relaxed) {
                return Ok(Waited::Elsewhere);
            }
            queued.get_or_insert_with(|| Queued(self));
            self.restart.send_replace(Some(Instant::now() + pause + SLACK));
        }
        Ok(Waited::ItsTurn)
    }
}

/// Starts the timers again, however the wait ends.
struct Queued<'a>(&'a Timers);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.is_queued.store(false, Ordering::Relaxed);
        self.0.restart.send_replace(Some(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    async fn sent(bytes: &[u8]) -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut server = listener.accept().await.unwrap().0;
        server.write_all(bytes).await.unwrap();
        client.readable().await.unwrap();
        (client, server)
    }

    #[tokio::test]
    async fn a_notice_stops_the_timers_until_the_next_is_overdue() {
        let ((mut client, _server), timers) = (sent(&NOTICE).await, Timers::default());
        tokio::time::pause();
        let (start, limit) = (Instant::now(), Duration::from_secs(3));
        assert!(timers.timeout(limit, pin!(timers.wait_in_queue(&mut client))).await.is_none());
        assert_eq!(start.elapsed().as_secs(), 28);
    }

    #[tokio::test]
    async fn the_handshake_gets_what_follows_the_notices_and_the_usual_time() {
        let (mut client, _server) = sent(&[&NOTICE[..], &NOTICE, &[22]].concat()).await;
        let timers = Timers::default();
        timers.wait_in_queue(&mut client).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), 22);
        tokio::time::pause();
        let start = Instant::now();
        timers.sleep(Duration::from_secs(3)).await;
        assert_eq!(start.elapsed().as_secs(), 3);
    }

    #[tokio::test]
    async fn a_call_keeps_a_place_in_one_queue_at_a_time() {
        let ((mut first, mut server), timers) = (sent(&NOTICE).await, Timers::default());
        let (mut second, _server) = sent(&NOTICE).await;
        let then = async {
            let waited = timers.wait_in_queue(&mut second).await.unwrap();
            server.write_all(&[22]).await.unwrap();
            waited
        };
        let (first, second) = tokio::join!(biased; timers.wait_in_queue(&mut first), then);
        assert_eq!((first.unwrap(), second), (Waited::ItsTurn, Waited::Elsewhere));
        let (mut third, _server) = sent(&[&NOTICE[..], &[22]].concat()).await;
        assert_eq!(timers.wait_in_queue(&mut third).await.unwrap(), Waited::ItsTurn);
    }

    #[tokio::test]
    async fn notices_do_not_hold_a_node_for_ever() {
        let (mut client, _server) = sent(&NOTICE.repeat(pauses().count() + 1)).await;
        let error = Timers::default().wait_in_queue(&mut client).await.unwrap_err();
        assert!(error.to_string().contains("too busy"));
    }
}
