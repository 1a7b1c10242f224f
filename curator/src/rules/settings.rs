//! Changing the cluster's settings.

use std::collections::BTreeMap;

use hearth_model::remote::{HIDDEN, RemoteConfig};
use hearth_model::{ClusterConfig, Refusal};

use super::attestation::Requirements;
use super::{services, sso};
use crate::records::{ClusterRecord, Only};
use crate::store::Txn;

/// Returns whether that is a change, and the settings after it. Unless it is `forced`, it locks no node out.
pub(crate) fn change(
    txn: &mut Txn,
    settings: &BTreeMap<String, String>,
    forced: bool,
) -> Result<(bool, ClusterConfig), Refusal> {
    let (state, old) = (txn.unguarded(), txn.single::<ClusterRecord>()?);
    let mut new = old.clone();
    settings.iter().try_for_each(|(key, value)| new.config.set(key, value))?;
    old.config.check_change(&new.config)?;
    sso::check_settings(state, &old.config.oidc, &new.config.oidc)?;
    if new.config.remote != old.config.remote && !new.config.remote.is_default() {
        hearth_remote::Client::new("backup_ca", &new.config.remote.backup_ca)?;
        hearth_remote::Client::new("log_ca", &new.config.remote.log_ca)?;
        // Release 0.1.0 would drop these settings.
        services::require_level(state, 1)?;
    }
    if !forced {
        Requirements { config: &new.config, ..Requirements::of(state)? }.check_lockouts(state)?;
    }
    let describe = |(key, value): (&String, &String)| match key.as_str() {
        // An entry's detail is cut short, so the PEM would hide the settings after it.
        "oidc_ca" | "backup_ca" | "log_ca" if !value.is_empty() => {
            format!("{key}=sha256:{}", hearth_pki::sha256_hex(value.as_bytes()))
        }
        key if RemoteConfig::SECRET_KEYS.contains(&key) => format!("{key}={HIDDEN}"),
        _ => format!("{key}={value}"),
    };
    let settings: Vec<_> = settings.iter().map(describe).collect();
    txn.describe(settings.join(" "));
    Ok((txn.put(&Only, &new), new.config))
}
