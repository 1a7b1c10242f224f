//! Finds a dead connection by the silence of its curator.
//!
//! A curator pings each caller from which it has had no message for a heartbeat. So a node need not ping as well.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hearth_model::{DEFAULT_HEARTBEAT, format_duration};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};

/// For a ping that is late.
const SLACK: Duration = Duration::from_secs(10);

/// How long a curator has been silent, and may be.
#[derive(Clone)]
pub(crate) struct Silence(Arc<Mutex<State>>);

struct State {
    since: Instant,
    heartbeat: Duration,
}

impl Silence {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State { since: Instant::now(), heartbeat: DEFAULT_HEARTBEAT })))
    }

    /// Returns the one before.
    pub fn set_heartbeat(&self, heartbeat: Duration) -> Duration {
        std::mem::replace(&mut self.state().heartbeat, heartbeat)
    }

    /// Whether a ping has been left out. A message that is sent before then puts the next off by one heartbeat.
    pub fn is_long(&self) -> bool {
        let state = self.state();
        state.since.elapsed() > state.heartbeat * 3 / 2
    }

    fn deadline(&self) -> (Instant, Duration) {
        let state = self.state();
        let limit = state.heartbeat * 5 / 2 + SLACK;
        (state.since + limit, limit)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A stream that fails once nothing has come for too long.
pub(crate) struct Watched<Stream> {
    stream: Stream,
    silence: Silence,
    /// It is moved only when it has run out, so a read costs no work on a timer.
    timer: Pin<Box<Sleep>>,
}

impl<Stream: Unpin> Watched<Stream> {
    pub fn new(stream: Stream, silence: Silence) -> Self {
        Self { stream, timer: Box::pin(sleep_until(silence.deadline().0)), silence }
    }

    /// Writes are watched too, since HTTP/2 may stop reading while it cannot write.
    fn watch<T>(
        &mut self,
        context: &mut Context,
        step: impl FnOnce(Pin<&mut Stream>, &mut Context) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let done @ Poll::Ready(_) = step(Pin::new(&mut self.stream), context) {
            return done;
        }
        loop {
            ready!(self.timer.as_mut().poll(context));
            let (deadline, limit) = self.silence.deadline();
            if deadline <= Instant::now() {
                let message = format!("it has been silent for {}", format_duration(limit));
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, message)));
            }
            self.timer.as_mut().reset(deadline);
        }
    }
}

impl<Stream: AsyncRead + Unpin> AsyncRead for Watched<Stream> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(self.watch(context, |stream, context| stream.poll_read(context, buffer)))?;
        self.silence.state().since = Instant::now();
        Poll::Ready(Ok(()))
    }
}

impl<Stream: AsyncWrite + Unpin> AsyncWrite for Watched<Stream> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.watch(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.watch(context, |stream, context| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.watch(context, |stream, context| stream.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.watch(context, |stream, context| stream.poll_shutdown(context))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stream_fails_once_its_curator_is_silent_whether_it_reads_or_writes() {
        for (heartbeat, expected, is_reading) in [(4, 20, true), (60, 160, true), (4, 20, false)] {
            let ((near, mut far), silence) = (tokio::io::duplex(8), Silence::new());
            let mut near = Watched::new(near, silence.clone());
            silence.set_heartbeat(Duration::from_secs(heartbeat));
            for _ in 0..10 {
                let ping = async {
                    tokio::time::sleep(Duration::from_secs(2 * heartbeat)).await;
                    assert!(silence.is_long());
                    far.write_u8(1).await.unwrap();
                };
                assert_eq!(tokio::join!(near.read_u8(), ping).0.unwrap(), 1);
                assert!(!silence.is_long());
            }
            let start = Instant::now();
            let outcome = if is_reading {
                near.read_u8().await.map(drop)
            } else {
                near.write_all(&[0; 9]).await
            };
            assert_eq!(
                (outcome.unwrap_err().kind(), start.elapsed().as_secs()),
                (io::ErrorKind::TimedOut, expected)
            );
        }
    }
}
