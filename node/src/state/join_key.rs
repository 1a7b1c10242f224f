//! A join key that is made before the first boot, so that a Host can name it.

use anyhow::{Context as _, anyhow};
use hearth_model::ClusterConfig;
use hearth_pki::{PrivateKey, SecretKey};
use serde::{Deserialize, Serialize};

use super::Layout;
use super::frame::{self, Format};
use crate::tpm::TpmSource;
use crate::tpm::{SealedKey, SealedTo};

/// The key's seed.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum JoinKeyFile {
    Plain(SecretKey),
    Sealed { to: SealedTo, key: SealedKey },
}

impl Format for JoinKeyFile {
    const KIND: &str = "join-key";
    const VERSION: u32 = 1;
}

impl JoinKeyFile {
    /// Makes one unless there is one. The cluster's PCRs are not known yet, so it is sealed to the usual ones.
    pub async fn create(layout: &Layout, source: &TpmSource) -> anyhow::Result<()> {
        let seed = SecretKey::generate();
        let file = match source.find() {
            Some(tpm) => {
                let (to, key) =
                    tpm.seal(&seed, &tpm.read(&ClusterConfig::default().pcrs).await?).await?;
                Self::Sealed { to, key }
            }
            None => Self::Plain(seed),
        };
        layout.files.create_dir(&layout.boot())?;
        Ok(hearth_files::create(&layout.join_key(), &frame::encode(&file)).map(drop)?)
    }

    pub async fn open(layout: &Layout, source: &TpmSource) -> anyhow::Result<Option<PrivateKey>> {
        let open = async {
            let seed = match frame::read(layout, &layout.join_key())? {
                None => return anyhow::Ok(None),
                Some(Self::Plain(seed)) => seed,
                Some(Self::Sealed { to, key }) => {
                    let tpm = source
                        .find()
                        .ok_or_else(|| anyhow!("it is sealed to a TPM, and --tpm is {source}"))?;
                    tpm.unseal(&to, &key).await?
                }
            };
            Ok(Some(PrivateKey::from_seed(seed.expose())))
        };
        open.await.with_context(|| {
            format!(
                "cannot open {}, which protects nothing yet (`hearthd reset` removes it, and the machine then needs a new Host)",
                layout.join_key().display()
            )
        })
    }
}
