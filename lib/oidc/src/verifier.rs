//! Verifying ID tokens, with a cache of the provider's keys.
//!
//! Anyone can send a token, so the provider is asked at a bounded rate whatever they send. Keys are fetched only for a
//! call that needs them: there is no timer.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hearth_model::oidc::OidcConfig;
use hearth_model::{Reason, Refusal};
use jiff::Timestamp;
use tokio::time::Instant;

use crate::keys::KeySet;
use crate::token::{IdToken, invalid};
use crate::{HttpClient, Identity};

/// A key that the provider has withdrawn works for at most this long, even if the provider is then down.
const MAX_KEY_AGE: Duration = Duration::from_mins(5);
/// Between the end of one fetch and the start of the next.
const FETCH_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Verifier(Arc<Fetches>);

#[derive(Default)]
struct Fetches {
    /// A token that these keys have signed never waits for a fetch.
    last_good: Mutex<Option<Fetch>>,
    /// Locked during a fetch, so that all who wait share the next one.
    last: Arc<tokio::sync::Mutex<Option<Fetch>>>,
}

#[derive(Clone)]
struct Fetch {
    issuer: String,
    ca: String,
    started: Instant,
    ended: Instant,
    keys: Result<Arc<KeySet>, Refusal>,
}

impl Verifier {
    pub async fn verify(
        &self,
        config: &OidcConfig,
        token: &str,
        now: Timestamp,
    ) -> Result<Identity, Refusal> {
        // The claims go first, so that a token for another cluster causes no fetch.
        let token = IdToken::parse(token)?;
        let identity = token.check(config, now)?;
        if self.cached(config).is_some_and(|keys| keys.has_signed(&token))
            || self.fresh(config).await?.has_signed(&token)
        {
            return Ok(identity);
        }
        Err(invalid("is not signed by any of the provider's present keys"))
    }

    fn cached(&self, config: &OidcConfig) -> Option<Arc<KeySet>> {
        let is_usable =
            |fetch: &&Fetch| fetch.is_for(config) && fetch.started.elapsed() < MAX_KEY_AGE;
        self.last_good().as_ref().filter(is_usable)?.keys.clone().ok()
    }

    /// The keys from a fetch that starts after this call, so that a key that was added a moment ago is among them.
    async fn fresh(&self, config: &OidcConfig) -> Result<Arc<KeySet>, Refusal> {
        let asked = Instant::now();
        let mut last = self.0.last.clone().lock_owned().await;
        if let Some(fetch) = last.as_ref().filter(|fetch| fetch.is_for(config)) {
            let next = fetch.ended + FETCH_PAUSE;
            if fetch.started >= asked || fetch.keys.is_err() && asked < next {
                return fetch.keys.clone();
            }
            tokio::time::sleep_until(next).await;
        }
        // In a task of its own, or a caller could hang up to cut the fetch short, and so escape the pause.
        let (verifier, issuer, ca) = (self.clone(), config.issuer.clone(), config.ca.clone());
        let task = tokio::spawn(async move {
            let fetch = last.insert(Fetch::run(issuer, ca).await);
            if fetch.keys.is_ok() {
                *verifier.last_good() = Some(fetch.clone());
            }
            fetch.keys.clone()
        });
        let stopped =
            |_| Refusal::new(Reason::Unavailable, "the fetch of the provider's keys stopped");
        task.await.map_err(stopped)?
    }

    fn last_good(&self) -> MutexGuard<'_, Option<Fetch>> {
        self.0.last_good.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Fetch {
    async fn run(issuer: String, ca: String) -> Self {
        let started = Instant::now();
        let keys = async { KeySet::fetch(&HttpClient::new(&issuer, &ca)?).await.map(Arc::new) };
        let keys =
            keys.await.map_err(|cause| Refusal::new(cause.reason, format!("the curator {cause}")));
        Self { issuer, ca, started, ended: Instant::now(), keys }
    }

    fn is_for(&self, config: &OidcConfig) -> bool {
        self.issuer == config.issuer && self.ca == config.ca
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_kept_for_a_limited_time_and_for_one_issuer() {
        let (verifier, mut config) = (Verifier::default(), OidcConfig::default());
        let fetched = |started| Fetch {
            issuer: String::new(),
            ca: String::new(),
            started,
            ended: started,
            keys: Ok(Arc::default()),
        };
        *verifier.last_good() = Some(fetched(Instant::now() - MAX_KEY_AGE));
        assert!(verifier.cached(&config).is_none());
        *verifier.last_good() = Some(fetched(Instant::now()));
        assert!(verifier.cached(&config).is_some());
        config.issuer = "https://id.example".into();
        assert!(verifier.cached(&config).is_none());
    }
}
