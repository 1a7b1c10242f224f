//! What a [`Client`](crate::Client) needs in order to dial: addresses, whom to trust, and its own credential.

use std::time::Duration;

use hearth_model::{Address, RosterVersion};
use hearth_pki::tls::{Credential, Trust};

/// How far outside its dates a curator's certificate is still accepted.
pub const DEFAULT_CLOCK_LEEWAY: Duration = Duration::from_mins(10);

/// Whom to call, and as whom.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Target {
    /// Tried in order, the next a moment after the last, until one answers.
    pub endpoints: Vec<Address>,
    /// Those that are never reached through a proxy, such as a member's own and its fellow members'.
    pub direct: Vec<Address>,
    pub trust: Trust,
    /// `None` calls anonymously.
    pub credential: Option<Credential>,
    /// The highest epoch seen so far.
    pub epoch: u64,
    /// The latest seen so far.
    pub roster: RosterVersion,
    pub clock_leeway: Duration,
    /// Bounds each call, with the dialling that it needs; never a stream, once it is open.
    pub timeout: Duration,
    /// If not, it finds a dead connection by the lack of the curator's pings. See [`Connection::keep_alive`](crate::Connection::keep_alive).
    pub sends_pings: bool,
    /// Whether a busy curator may have it wait for up to ten minutes. The timeout starts again after that wait.
    pub may_be_queued: bool,
}

impl Target {
    pub fn new(endpoints: Vec<Address>, trust: Trust) -> Self {
        let timeout = Duration::from_secs(15);
        Self {
            endpoints,
            direct: Vec::new(),
            trust,
            credential: None,
            epoch: 0,
            roster: RosterVersion::default(),
            clock_leeway: DEFAULT_CLOCK_LEEWAY,
            timeout,
            sends_pings: true,
            may_be_queued: false,
        }
    }
}
