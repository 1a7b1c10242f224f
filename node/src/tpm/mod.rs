//! Finding the TPM, and calling it with a deadline.

mod sealing;

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use hearth_model::{Invalid, Pcrs};
use hearth_pki::{Bytes, SecretKey};
pub(crate) use sealing::{SealedKey, SealedTo};
use tokio::sync::{Mutex, oneshot};
use tss_esapi::TctiNameConf;

const DEVICE: &str = "/dev/tpmrm0";
/// Slow hardware takes several seconds to make a key.
const DEADLINE: Duration = Duration::from_secs(30);

/// Which TPM to use: `auto`, `none`, or a TCTI such as `swtpm:host=127.0.0.1,port=2321`.
#[derive(Clone, Debug)]
pub struct TpmSource(Source);

#[derive(Clone, Debug)]
enum Source {
    Auto(Tpm),
    None,
    Named(Tpm),
}

/// A TPM that ought to be there. Each operation opens it afresh: swtpm serves one client at a time.
#[derive(Clone, Debug)]
pub(crate) struct Tpm {
    name: String,
    tcti: TctiNameConf,
    /// Held by the thread that calls the TPM, so that a hung one is not joined by more.
    turn: Arc<Mutex<()>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TpmError {
    #[error(
        "the TPM at {tpm} is unavailable ({cause}); check that it is there and that this user may open it"
    )]
    Unavailable { tpm: String, cause: String },
    #[error("the TPM could not {operation}: {cause}")]
    Failed { operation: &'static str, cause: tss_esapi::Error },
    #[error("the TPM has no PCR {0} in its SHA-256 bank; turn that bank on in the firmware")]
    NoSuchPcr(u8),
    #[error(
        "this is another TPM than the one that sealed this node, or it has been cleared; put the disk back in \
         its own machine, or seal it to this TPM with `hearthd recover`"
    )]
    Different,
    #[error(
        "the boot state has changed since this node was sealed: {0}; undo the change of firmware or boot settings, or accept it with `hearthd recover`"
    )]
    PcrsChanged(String),
}

impl TpmSource {
    /// `/dev/tpmrm0`, if it exists.
    pub fn auto() -> Self {
        Self(Source::Auto(Tpm::new(&format!("device:{DEVICE}")).expect("it is a valid TCTI")))
    }

    pub fn none() -> Self {
        Self(Source::None)
    }

    /// `None` only if there is no TPM. One that cannot be opened is an error when it is used.
    pub(crate) fn find(&self) -> Option<&Tpm> {
        match &self.0 {
            Source::Auto(tpm) => {
                Some(tpm).filter(|_| !matches!(Path::new(DEVICE).try_exists(), Ok(false)))
            }
            Source::None => None,
            Source::Named(tpm) => Some(tpm),
        }
    }
}

impl FromStr for TpmSource {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim() {
            "auto" => Ok(Self::auto()),
            "none" => Ok(Self::none()),
            path if path.starts_with('/') => {
                Ok(Self(Source::Named(Tpm::new(&format!("device:{path}"))?)))
            }
            tcti => Ok(Self(Source::Named(Tpm::new(tcti)?))),
        }
    }
}

impl fmt::Display for TpmSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Auto(_) => write!(f, "auto, and there is no {DEVICE}"),
            Source::None => f.write_str("none"),
            Source::Named(tpm) => f.write_str(&tpm.name),
        }
    }
}

impl Tpm {
    fn new(name: &str) -> Result<Self, Invalid> {
        let invalid = |why| {
            Invalid::new(format!("{why}; use auto, none, device:PATH or swtpm:host=HOST,port=PORT"))
        };
        // tss-esapi skips what it does not know, and would read `swtpm:path=…` as localhost:2321.
        if let Some(("swtpm" | "mssim", settings)) = name.split_once(':')
            && !settings
                .split(',')
                .all(|setting| setting.starts_with("host=") || setting.starts_with("port="))
        {
            return Err(invalid("a simulated TPM is reached only by host and port"));
        }
        let tcti = name.parse().map_err(|_| invalid("this is not a TCTI"))?;
        Ok(Self { name: name.into(), tcti, turn: Arc::default() })
    }

    /// Checks that the TPM answers.
    pub async fn probe(&self) -> Result<(), TpmError> {
        self.call(|tpm| tpm.get_random(1).map(drop).map_err(sealing::failed("answer"))).await
    }

    /// Seals a key to the PCRs as they are now.
    pub async fn seal(
        &self,
        key: &SecretKey,
        pcrs: &Pcrs,
    ) -> Result<(SealedTo, SealedKey), TpmError> {
        let (key, pcrs) = (key.clone(), pcrs.clone());
        self.call(move |tpm| sealing::seal(tpm, &key, &pcrs)).await
    }

    pub async fn unseal(&self, to: &SealedTo, sealed: &SealedKey) -> Result<SecretKey, TpmError> {
        let (to, sealed) = (to.clone(), sealed.clone());
        self.call(move |tpm| sealing::unseal(tpm, &to, &sealed)).await
    }

    pub async fn endorsement_key(&self) -> Result<Bytes, TpmError> {
        self.call(sealing::endorsement_key).await
    }

    async fn call<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut tss_esapi::Context) -> Result<T, TpmError> + Send + 'static,
    ) -> Result<T, TpmError> {
        let (tpm, (reply, outcome)) = (self.clone(), oneshot::channel());
        let call = async {
            let turn = self.turn.clone().lock_owned().await;
            // A thread of its own: the library blocks, and the runtime would wait for its own threads at exit.
            let work = move || drop((reply.send(tpm.run(operation)), turn));
            std::thread::Builder::new()
                .name("tpm".into())
                .spawn(work)
                .map_err(|error| self.unavailable(error))?;
            outcome.await.map_err(|_| self.unavailable("its library failed"))?
        };
        tokio::time::timeout(DEADLINE, call)
            .await
            .map_err(|_| self.unavailable("it does not answer"))?
    }

    fn run<T>(
        &self,
        operation: impl Fn(&mut tss_esapi::Context) -> Result<T, TpmError>,
    ) -> Result<T, TpmError> {
        // Dropping a context flushes what it loaded.
        let open = || {
            tss_esapi::Context::new(self.tcti.clone())
                .map_err(|_| self.unavailable("it cannot be opened"))
        };
        let outcome = operation(&mut open()?);
        if !outcome.as_ref().is_err_and(sealing::is_out_of_slots) {
            return outcome;
        }
        sealing::flush_leftovers(&mut open()?)?;
        operation(&mut open()?)
    }

    fn unavailable(&self, cause: impl fmt::Display) -> TpmError {
        TpmError::Unavailable { tpm: self.name.clone(), cause: cause.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tcti_that_would_be_misread_is_refused() {
        for good in
            ["auto", "none", "/dev/tpm0", "device:/dev/tpmrm1", "swtpm:host=127.0.0.1,port=2321"]
        {
            assert!(good.parse::<TpmSource>().is_ok(), "{good}");
        }
        for bad in ["", "yes", "swtpm:path=/run/tpm.sock", "swtpm:host=a,prot=1", "swtpm:port=x"] {
            assert!(bad.parse::<TpmSource>().is_err(), "{bad}");
        }
    }
}
