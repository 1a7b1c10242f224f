//! How many calls a caller may have open, and how much it may send in them. `docs/performance.md` has these
//! numbers.

use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use hearth_model::{Reason, Refusal};
use hearth_proto::to_status;
use http_body_util::BodyExt;
use hyper::body::{Bytes, Frame};
use tonic::Status;
use tonic::body::Body;

use super::lock;

pub(super) const MAX_CALLS: usize = 512;
/// What a stranger may have in open calls whatever the others do. A registration is far smaller.
const OWN_BYTES: usize = 32 << 10;
const POOL_BYTES: usize = 64 << 20;

/// What all strangers together have in open calls, beyond [`OWN_BYTES`] each.
#[derive(Default)]
pub(super) struct Pool(AtomicUsize);

/// For a known caller over all of its connections, or for one connection of a stranger's.
pub(super) struct Quota {
    limits: Limits,
    pool: Option<Arc<Pool>>,
    calls: AtomicUsize,
    bytes: Mutex<usize>,
}

struct Limits {
    calls: usize,
    message_bytes: usize,
    /// Of the largest message of each open call, together: the buffer for it lasts as long as the call.
    bytes: usize,
}

/// Counts against a quota until dropped.
pub(super) struct Call {
    quota: Arc<Quota>,
    bytes: AtomicUsize,
}

impl Quota {
    pub fn for_caller() -> Arc<Self> {
        Self::new(Limits { calls: MAX_CALLS, message_bytes: 4 << 20, bytes: 16 << 20 }, None)
    }

    /// The largest thing that a stranger has to send is a locked node's envelope.
    pub fn for_stranger(pool: &Arc<Pool>) -> Arc<Self> {
        Self::new(
            Limits { calls: 16, message_bytes: 256 << 10, bytes: 256 << 10 },
            Some(pool.clone()),
        )
    }

    fn new(limits: Limits, pool: Option<Arc<Pool>>) -> Arc<Self> {
        Arc::new(Self { limits, pool, calls: AtomicUsize::new(0), bytes: Mutex::new(0) })
    }

    pub fn open(self: &Arc<Self>) -> Result<Arc<Call>, Refusal> {
        let limit = self.limits.calls;
        if !take(&self.calls, 1, limit) {
            let message = format!(
                "this caller is at its limit of {limit} open calls and streams; close some of them"
            );
            return Err(Refusal::new(Reason::LimitReached, message));
        }
        Ok(Arc::new(Call { quota: self.clone(), bytes: AtomicUsize::new(0) }))
    }

    fn charge(&self, more: usize) -> Result<(), Refusal> {
        let mut bytes = lock(&self.bytes);
        let full = |whose, limit: usize| {
            let message = format!("{whose} limit of {} KiB in open calls; try again", limit >> 10);
            Err(Refusal::new(Reason::Unavailable, message))
        };
        if *bytes + more > self.limits.bytes {
            return full("this caller is at its", self.limits.bytes);
        }
        if let Some(pool) = &self.pool
            && !take(&pool.0, pooled(*bytes + more) - pooled(*bytes), POOL_BYTES)
        {
            return full("the callers that this node does not know are at their", POOL_BYTES);
        }
        *bytes += more;
        Ok(())
    }

    fn refund(&self, less: usize) {
        let mut bytes = lock(&self.bytes);
        if let Some(pool) = &self.pool {
            pool.0.fetch_sub(pooled(*bytes) - pooled(*bytes - less), Relaxed);
        }
        *bytes -= less;
    }
}

fn pooled(bytes: usize) -> usize {
    bytes.saturating_sub(OWN_BYTES)
}

fn take(used: &AtomicUsize, more: usize, limit: usize) -> bool {
    used.fetch_update(Relaxed, Relaxed, |used| Some(used + more).filter(|used| *used <= limit))
        .is_ok()
}

/// The same body, which drops `held` only when it has been sent.
pub(super) fn hold_through(response: Body, held: impl Send + 'static) -> Body {
    Body::new(response.map_err(move |status| {
        let _held = &held;
        status
    }))
}

impl Call {
    /// The same body, which fails at the prefix of a message that is too large, before any is held.
    pub fn meter(self: &Arc<Self>, request: Body) -> Body {
        Body::new(Metered { body: request, call: self.clone(), framing: Framing::default() })
    }

    fn expect(&self, length: usize) -> Result<(), Refusal> {
        let limits = &self.quota.limits;
        if length > limits.message_bytes {
            let limit = limits.message_bytes >> 10;
            let message =
                format!("a message of {length} bytes is over this caller's limit of {limit} KiB");
            return Err(Refusal::new(Reason::LimitReached, message));
        }
        self.quota.charge(length.saturating_sub(self.bytes.load(Relaxed)))?;
        self.bytes.fetch_max(length, Relaxed);
        Ok(())
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.quota.refund(*self.bytes.get_mut());
        self.quota.calls.fetch_sub(1, Relaxed);
    }
}

struct Metered {
    body: Body,
    call: Arc<Call>,
    framing: Framing,
}

impl hyper::body::Body for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, call, framing } = self.get_mut();
        Poll::Ready(ready!(Pin::new(body).poll_frame(context)).map(|frame| {
            let frame = frame?;
            let data = frame.data_ref().map_or(&[][..], |data| data);
            framing.follow(data, |length| call.expect(length)).map_err(to_status)?;
            Ok(frame)
        }))
    }
}

/// A gRPC message is a flag, its length in four bytes, and that many bytes.
#[derive(Default)]
struct Framing {
    prefix_seen: u8,
    length: u32,
    left: usize,
}

impl Framing {
    fn follow<E>(
        &mut self,
        mut data: &[u8],
        mut begin: impl FnMut(usize) -> Result<(), E>,
    ) -> Result<(), E> {
        loop {
            let skipped = self.left.min(data.len());
            self.left -= skipped;
            let Some((byte, rest)) = data[skipped..].split_first() else { return Ok(()) };
            // The flag is shifted out.
            (data, self.length) = (rest, self.length << 8 | u32::from(*byte));
            self.prefix_seen = (self.prefix_seen + 1) % 5;
            if self.prefix_seen == 0 {
                self.left = self.length as usize;
                begin(self.left)?;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_found_however_the_bytes_are_split() {
        let lengths = [0, 3, 300, 0, 70_000, 1];
        let frame = |length: usize| {
            [vec![1], (length as u32).to_be_bytes().into(), vec![0xff; length]].concat()
        };
        let bytes = lengths.map(frame).concat();
        for size in [1, 2, 4, 5, 7, 308, bytes.len()] {
            let (mut framing, mut found) = (Framing::default(), Vec::new());
            for chunk in bytes.chunks(size) {
                let note = |length| {
                    found.push(length);
                    Ok::<_, ()>(())
                };
                framing.follow(chunk, note).unwrap();
            }
            assert_eq!(found, lengths);
        }
    }

    #[test]
    fn fuzz_framing() {
        hearth_fuzz::fuzz(&[b"\0\0\0\0\x02ab\0\0\0\0\0"], |bytes| {
            let (quota, mut framing) = (Quota::for_stranger(&Arc::default()), Framing::default());
            let call = quota.open().unwrap();
            let outcome = bytes
                .chunks(3)
                .try_for_each(|chunk| framing.follow(chunk, |length| call.expect(length)));
            assert!(*lock(&quota.bytes) <= quota.limits.bytes);
            outcome.is_ok()
        });
    }

    #[test]
    fn open_calls_share_their_bytes_and_give_them_back() {
        let quota = Quota::for_stranger(&Arc::default());
        let (one, other) = (quota.open().unwrap(), quota.open().unwrap());
        [200 << 10, 200 << 10, 1].into_iter().try_for_each(|length| one.expect(length)).unwrap();
        assert_eq!(other.expect(100 << 10).unwrap_err().reason, Reason::Unavailable);
        drop(one);
        other.expect(256 << 10).unwrap();
        assert_eq!(other.expect((256 << 10) + 1).unwrap_err().reason, Reason::LimitReached);
        drop(other);
        assert_eq!((quota.calls.load(Relaxed), *lock(&quota.bytes)), (0, 0));
    }

    #[test]
    fn strangers_share_a_pool_for_large_messages_and_need_none_for_small_ones() {
        let pool = Arc::default();
        let send = |length| {
            let call = Quota::for_stranger(&pool).open()?;
            call.expect(length).map(|()| call)
        };
        let large: Vec<_> = (0..1000).map_while(|_| send(160 << 10).ok()).collect();
        assert_eq!(large.len(), 512);
        assert!(send(OWN_BYTES).is_ok() && send(OWN_BYTES + 1).is_err());
        drop(large);
        assert_eq!(pool.0.load(Relaxed), 0);
    }
}
