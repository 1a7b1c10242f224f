//! Lets only so many workers at a time through their handshake and their first call. The others wait in a queue.
//!
//! Serving a whole fleet at once would make each answer too late, and each worker would then start again. Members and
//! users never wait here. [`hearth_client::queue`] has the protocol.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use anyhow::bail;
use futures_util::FutureExt;
use hearth_client::queue::{NOTICE, pauses};
use hearth_curator::network_of;
use hearth_supervisor::Backoff;
use procfs::{Current, LoadAverage};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::lock;

const AT_ONCE: usize = 128;
/// A slow link or TPM is no load on this machine. So a turn ends after the first of these times if a core is idle.
const SHORTEST_TURN: Duration = Duration::from_millis(250);
const LONGEST_TURN: Duration = Duration::from_secs(10);
/// A turn begins only when the store has fewer changes to make, or has had its time for them.
const MAX_BACKLOG: usize = 128;
const BACKLOG_TIME: Duration = Duration::from_secs(10);
const FIRST_LOOK: Duration = Duration::from_millis(10);
const SLOWEST_LOOK: Duration = Duration::from_secs(2);
/// How many from one address may be before the next from another.
const PER_ADDRESS: usize = 16;

pub(super) struct Turns {
    free: Arc<Semaphore>,
    by_network: Mutex<HashMap<IpAddr, Arc<Semaphore>>>,
    waiting: AtomicUsize,
}

/// It ends when it is dropped, or has lasted too long.
pub(super) struct Turn {
    _end: oneshot::Sender<()>,
}

impl Default for Turns {
    fn default() -> Self {
        let free = Arc::new(Semaphore::new(AT_ONCE));
        Self { free, by_network: Mutex::default(), waiting: AtomicUsize::new(0) }
    }
}

impl Turns {
    /// `room` says how many may wait. A caller that finds none, or has waited for too long, goes on with no turn. So the
    /// queue keeps no one out.
    pub async fn wait(
        &self,
        tcp: &mut TcpStream,
        from: IpAddr,
        room: impl Fn() -> usize,
        backlog: impl Fn() -> usize,
    ) -> anyhow::Result<Option<Turn>> {
        let waiter = Waiter::new(self, network_of(from));
        let mut permit =
            pin!(waiter.permit().then(async |permit| (permit, catch_up(backlog).await).0));
        if let Some(permit) = permit.as_mut().now_or_never() {
            return Ok(permit.map(|permit| Turn::begin(permit, has_idle_core)));
        }
        for pause in pauses() {
            if self.waiting.load(Ordering::Relaxed) > room() {
                break;
            }
            tcp.write_all(&NOTICE).await?;
            let mut byte = [0];
            tokio::select! {
                biased;
                // It has nothing to say before the server's hello.
                _ = tcp.peek(&mut byte) => bail!("the caller has left the queue"),
                permit = &mut permit => return Ok(permit.map(|permit| Turn::begin(permit, has_idle_core))),
                () = sleep(pause) => {}
            }
        }
        Ok(None)
    }
}

async fn catch_up(backlog: impl Fn() -> usize) {
    let (start, mut looks) = (Instant::now(), Backoff::new(FIRST_LOOK, SLOWEST_LOOK));
    while backlog() > MAX_BACKLOG && start.elapsed() < BACKLOG_TIME {
        sleep(looks.next_delay()).await;
    }
}

/// The count of running threads includes the caller.
fn has_idle_core() -> bool {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    LoadAverage::current().is_ok_and(|load| load.cur as usize <= *CORES)
}

impl Turn {
    fn begin(permit: OwnedSemaphorePermit, is_idle: fn() -> bool) -> Self {
        let (end, mut ended) = oneshot::channel();
        tokio::spawn(timeout(LONGEST_TURN, async move {
            while timeout(SHORTEST_TURN, &mut ended).await.is_err() && !is_idle() {}
            drop(permit);
        }));
        Self { _end: end }
    }
}

struct Waiter<'a> {
    turns: &'a Turns,
    network: IpAddr,
    /// Always there until it is dropped.
    places: Option<Arc<Semaphore>>,
}

impl<'a> Waiter<'a> {
    fn new(turns: &'a Turns, network: IpAddr) -> Self {
        turns.waiting.fetch_add(1, Ordering::Relaxed);
        let mut all = lock(&turns.by_network);
        let places = all.entry(network).or_insert_with(|| Semaphore::new(PER_ADDRESS).into());
        Self { turns, network, places: Some(places.clone()) }
    }

    /// Both semaphores serve in the order of arrival, and neither is ever closed.
    async fn permit(&self) -> Option<OwnedSemaphorePermit> {
        let _place = self.places.as_ref()?.acquire().await.ok()?;
        self.turns.free.clone().acquire_owned().await.ok()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.turns.waiting.fetch_sub(1, Ordering::Relaxed);
        let mut all = lock(&self.turns.by_network);
        self.places = None;
        if all.get(&self.network).is_some_and(|places| Arc::strong_count(places) == 1) {
            all.remove(&self.network);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;
    use futures_util::stream::FuturesUnordered;
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    const CROWD: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
    const OTHER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));

    fn busy() -> (Turns, OwnedSemaphorePermit) {
        let turns = Turns::default();
        let all = turns.free.clone().try_acquire_many_owned(AT_ONCE as u32).unwrap();
        (turns, all)
    }

    async fn pair() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (client, listener.accept().await.unwrap().0)
    }

    #[tokio::test]
    async fn a_caller_is_told_to_wait_and_then_has_its_turn() {
        let ((turns, taken), (mut client, mut server)) = (busy(), pair().await);
        let call = async {
            let mut notice = [0; NOTICE.len()];
            client.read_exact(&mut notice).await.unwrap();
            assert_eq!(notice, NOTICE);
            drop(taken);
        };
        let (turn, ()) = tokio::join!(turns.wait(&mut server, CROWD, || 1, || 0), call);
        assert!(turn.unwrap().is_some());
        assert!(lock(&turns.by_network).is_empty());
    }

    #[tokio::test]
    async fn a_full_queue_keeps_no_one_out_and_one_that_hangs_up_leaves_it() {
        let ((turns, _taken), (client, mut server)) = (busy(), pair().await);
        assert!(turns.wait(&mut server, CROWD, || 0, || 0).await.unwrap().is_none());
        drop(client);
        assert!(turns.wait(&mut server, CROWD, || 1, || 0).await.is_err());
        assert_eq!(turns.waiting.load(Ordering::Relaxed), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_caller_loses_its_turn_and_sooner_on_an_idle_machine() {
        let cases: [(fn() -> bool, _); 2] = [(|| true, SHORTEST_TURN), (|| false, LONGEST_TURN)];
        for (is_idle, length) in cases {
            let ((turns, mut taken), start) = (busy(), Instant::now());
            let _turn = Turn::begin(taken.split(1).unwrap(), is_idle);
            assert!(Waiter::new(&turns, CROWD).permit().await.is_some());
            assert_eq!(start.elapsed(), length);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_turn_waits_for_the_store_but_not_for_ever() {
        let start = Instant::now();
        catch_up(|| MAX_BACKLOG).await;
        assert_eq!(start.elapsed(), Duration::ZERO);
        catch_up(|| MAX_BACKLOG + 1).await;
        assert!((BACKLOG_TIME..2 * BACKLOG_TIME).contains(&start.elapsed()));
    }

    #[tokio::test]
    async fn a_crowd_at_one_address_does_not_hold_up_another() {
        let (turns, mut taken) = busy();
        let wait = async |from| (Waiter::new(&turns, from).permit().await, from).1;
        let mut all: FuturesUnordered<_> =
            [CROWD; 40].into_iter().chain([OTHER]).map(wait).collect();
        assert!(all.next().now_or_never().is_none());
        drop(taken.split(1));
        let order: Vec<_> = all.collect().await;
        assert_eq!(order.iter().position(|from| *from == OTHER), Some(PER_ADDRESS));
    }
}
