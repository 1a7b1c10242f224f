//! Finding the TPM, and calling it with a deadline.

mod device;
mod endorsement;
mod quoting;
mod sealing;
mod storage_key;

use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use device::{Device, SavedKeys, failed};
use endorsement::Endorsements;
use hearth_attest::{Credential, PcrValues, Quote};
use hearth_model::{Invalid, Pcrs};
use hearth_pki::{Bytes, SecretKey};
use hearth_supervisor::Backoff;
pub(crate) use sealing::{SealedKey, SealedTo};
use tokio::sync::{Mutex, OnceCell, oneshot};
use tss_esapi::TctiNameConf;
use tss_esapi::constants::tss::{TPM2_PT_FIRMWARE_VERSION_1, TPM2_PT_MANUFACTURER};

const DEVICE: &str = "/dev/tpmrm0";
/// Slow hardware takes several seconds to make a key.
const DEADLINE: Duration = Duration::from_secs(30);
/// For a TPM that is testing itself, or whose memory is busy.
const PATIENCE: Duration = Duration::from_secs(10);
/// A slow chip takes up to a minute for an RSA key.
pub(crate) const RSA_DEADLINE: Duration = Duration::from_mins(2);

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
    turn: Arc<Mutex<SavedKeys>>,
    /// Those with a certificate, and all of them. They are slow to read, and never change.
    endorsements: Arc<[OnceCell<Endorsements>; 2]>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TpmError {
    #[error(
        "the TPM at {tpm} is unavailable ({cause}); check that the TPM exists and that this user may open it"
    )]
    Unavailable { tpm: String, cause: String },
    #[error("the TPM could not {operation}: {cause}")]
    Failed { operation: &'static str, cause: tss_esapi::Error },
    #[error("the TPM {0}")]
    Unfit(&'static str),
    #[error("the TPM has no PCR {0} in its SHA-256 bank; turn that bank on in the firmware")]
    NoSuchPcr(u8),
    #[error(
        "this is another TPM than the one that sealed this node, or it has been cleared or given an owner password; put the disk back in \
         its own machine, or run `ctl node unlock` for the same TPM and `hearthd recover` for a new one \
         (for an image, `ctl node recover`)"
    )]
    Different,
    #[error(
        "the boot state has changed since this node was sealed: {0}; undo the change of firmware or boot settings, \
         or accept the change with `ctl node unlock`"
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
        Ok(Self { name: name.into(), tcti, turn: Arc::default(), endorsements: Arc::default() })
    }

    /// Whether it is the machine's own, and no simulator.
    pub fn is_device(&self) -> bool {
        matches!(self.tcti, TctiNameConf::Device(_))
    }

    /// Its maker and the version of its firmware, such as `IFX 7.85`.
    pub async fn describe(&self) -> Result<String, TpmError> {
        self.call(|tpm| {
            let mut read = |tag| tpm.property(tag).map_err(failed("name its maker"));
            let (maker, version) = (read(TPM2_PT_MANUFACTURER)?, read(TPM2_PT_FIRMWARE_VERSION_1)?);
            let maker = String::from_utf8_lossy(&maker.to_be_bytes()).replace(['\0', ' '], "");
            Ok(format!("{maker} {}.{}", version >> 16, version & 0xffff))
        })
        .await
    }

    /// Checks that the TPM answers.
    pub async fn probe(&self) -> Result<(), TpmError> {
        self.call(|tpm| tpm.get_random(1).map(drop).map_err(failed("answer"))).await
    }

    pub async fn read(&self, pcrs: &Pcrs) -> Result<PcrValues, TpmError> {
        let pcrs = pcrs.clone();
        self.call(move |tpm| sealing::read_pcrs(tpm, pcrs.iter())).await
    }

    /// With no values, the key is sealed to this TPM in any boot state.
    pub async fn seal(
        &self,
        key: &SecretKey,
        values: &PcrValues,
    ) -> Result<(SealedTo, SealedKey), TpmError> {
        let (key, values) = (key.clone(), values.clone());
        self.call_within(RSA_DEADLINE, move |tpm| sealing::seal(tpm, &key, &values)).await
    }

    /// For a node that is sealed already. All of its seals must have one parent.
    pub async fn seal_again(&self, key: &SecretKey, to: &SealedTo) -> Result<SealedKey, TpmError> {
        let (key, to) = (key.clone(), to.clone());
        self.call_within(RSA_DEADLINE, move |tpm| sealing::seal_again(tpm, &key, &to)).await
    }

    pub async fn unseal(&self, to: &SealedTo, sealed: &SealedKey) -> Result<SecretKey, TpmError> {
        let (to, sealed) = (to.clone(), sealed.clone());
        self.call_within(RSA_DEADLINE, move |tpm| sealing::unseal(tpm, &to, &sealed)).await
    }

    /// The `TPMT_PUBLIC` of the key that `ctl node unlock` sends secrets to.
    pub async fn endorsement_key(&self) -> Result<Bytes, TpmError> {
        self.call_within(RSA_DEADLINE, |tpm| endorsement::key_for_unlocking(tpm).map(Bytes)).await
    }

    /// The endorsement keys that have a certificate, or with `all` those that have none too.
    pub async fn endorsements(&self, all: bool) -> Result<Endorsements, TpmError> {
        let read =
            || self.call_within(RSA_DEADLINE, move |tpm| endorsement::endorsements(tpm, all));
        self.endorsements[usize::from(all)].get_or_try_init(read).await.cloned()
    }

    /// Its `TPMT_PUBLIC`.
    pub async fn attestation_key(&self) -> Result<Vec<u8>, TpmError> {
        self.call_within(RSA_DEADLINE, |tpm| Ok(quoting::attestation_key(tpm)?.1)).await
    }

    pub async fn quote(&self, data: Vec<u8>, pcrs: &Pcrs) -> Result<Quote, TpmError> {
        let indices: Vec<_> = pcrs.iter().collect();
        self.call(move |tpm| {
            let (key, _) = quoting::attestation_key(tpm)?;
            quoting::quote(tpm, key, &data, &indices)
        })
        .await
    }

    /// Opens a credential for the attestation key. With no `endorsement_key`, it is under the key for unlocking.
    pub async fn activate(
        &self,
        credential: Credential,
        endorsement_key: Option<&[u8]>,
    ) -> Result<SecretKey, TpmError> {
        let key = endorsement_key.map(<[u8]>::to_vec);
        self.call_within(RSA_DEADLINE, move |tpm| {
            let (subject, _) = quoting::attestation_key(tpm)?;
            endorsement::activate(tpm, key.as_deref(), subject, &credential)
        })
        .await
    }

    async fn call<T: Send + 'static>(
        &self,
        operation: impl Fn(&mut Device) -> Result<T, TpmError> + Send + 'static,
    ) -> Result<T, TpmError> {
        self.call_within(DEADLINE, operation).await
    }

    async fn call_within<T: Send + 'static>(
        &self,
        deadline: Duration,
        operation: impl Fn(&mut Device) -> Result<T, TpmError> + Send + 'static,
    ) -> Result<T, TpmError> {
        let (tpm, (reply, outcome)) = (self.clone(), oneshot::channel());
        let call = async {
            let mut turn = self.turn.clone().lock_owned().await;
            // A thread of its own: the library blocks, and the runtime would wait for its own threads at exit.
            let work = move || drop((reply.send(tpm.run(&mut turn, operation)), turn));
            std::thread::Builder::new()
                .name("tpm".into())
                .spawn(work)
                .map_err(|error| self.unavailable(error))?;
            outcome.await.map_err(|_| self.unavailable("its library failed"))?
        };
        tokio::time::timeout(deadline, call)
            .await
            .map_err(|_| self.unavailable("it does not answer"))?
    }

    fn run<T>(
        &self,
        saved: &mut SavedKeys,
        operation: impl Fn(&mut Device) -> Result<T, TpmError>,
    ) -> Result<T, TpmError> {
        let (start, mut must_flush) = (Instant::now(), false);
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));
        loop {
            let context = tss_esapi::Context::new(self.tcti.clone())
                .map_err(|_| self.unavailable("it cannot be opened"))?;
            let mut tpm = Device { context, saved };
            let flushed = if must_flush { tpm.flush_leftovers() } else { Ok(()) };
            let outcome = flushed.and_then(|()| operation(&mut tpm));
            drop(tpm);
            match &outcome {
                Err(TpmError::Failed { cause, .. })
                    if device::is_out_of_slots(cause) && !must_flush =>
                {
                    must_flush = true;
                }
                Err(TpmError::Failed { cause, .. })
                    if device::is_passing(cause) && start.elapsed() < PATIENCE =>
                {
                    must_flush = false;
                    std::thread::sleep(backoff.next_delay());
                }
                _ => return outcome,
            }
        }
    }

    fn unavailable(&self, cause: impl fmt::Display) -> TpmError {
        TpmError::Unavailable { tpm: self.name.clone(), cause: cause.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_sources() {
        hearth_fuzz::fuzz(&["none", "/dev/tpm0", "swtpm:host=127.0.0.1,port=2321"], |bytes| {
            let Ok(source) = String::from_utf8_lossy(bytes).parse::<TpmSource>() else {
                return false;
            };
            if let Source::Named(tpm) = &source.0 {
                assert_eq!(Tpm::new(&tpm.name).unwrap().tcti, tpm.tcti);
            }
            true
        });
    }

    #[test]
    fn the_templates_of_the_primary_keys_never_change() {
        use tss_esapi::traits::Marshall;
        let storage = [false, true].map(|is_rsa| storage_key::template(is_rsa).unwrap());
        let all = storage.into_iter().chain(quoting::templates().unwrap());
        let lines: String = all
            .map(|one| data_encoding::HEXLOWER.encode(&one.marshall().unwrap()) + "\n")
            .collect();
        assert_eq!(lines, include_str!("../../golden/tpm-templates-1"));
    }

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
