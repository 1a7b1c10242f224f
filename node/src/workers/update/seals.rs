//! Sealing an image's key for a system that has yet to boot, beside the seal for the system that is running.

use std::io::Read;
use std::path::PathBuf;

use anyhow::Context as _;
use hearth_attest::boot::{self, BootHistory, LOADER_PCR, SYSTEM_PCR};
use hearth_attest::{PcrValue, PcrValues};
use hearth_model::artifact::{Digest, SystemHashes};

use super::Updates;
use crate::os;
use crate::state::Storage;
use crate::tpm::TpmSource;

/// Seals for each boot state that the system in `file` may have. With Secure Boot, that is mostly the present one.
pub(super) async fn add(
    updates: &Updates,
    storage: &Storage,
    source: &TpmSource,
    (file, digest): (PathBuf, Digest),
) -> anyhow::Result<()> {
    let sealed = storage.seal().sealed();
    let (Some(tpm), Some(pcrs)) = (source.find(), sealed.pcrs()) else { return Ok(()) };
    let mut values = sealed.pcr_values();
    anyhow::ensure!(
        !values.0.contains_key(&boot::TABLE_PCR),
        "the node is sealed to PCR 5, which a commit changes"
    );
    if ![LOADER_PCR, SYSTEM_PCR].iter().any(|index| values.0.contains_key(index)) {
        return Ok(());
    }
    let measure_both = updates.on_slots(move |slots| {
        Ok((measure(slots.open_running()?)?, measure(std::fs::File::open(file)?)?))
    });
    let (running, new) = measure_both.await?;
    values.0.entry(SYSTEM_PCR).and_modify(|value| *value = PcrValue(new.pcr11.0));
    let (mut states, mut usual) = (vec![values.clone()], sealed.configuration.usual_boot);
    if let Some(now) = tpm.read(&pcrs).await?.0.get(&LOADER_PCR) {
        let history = BootHistory::of(&os::event_log()?, *now, &running)?;
        // A trial is the firmware's first attempt. Other boots may come after attempts that fail.
        if !os::trial::is_this_boot() {
            usual = Some(history.before_system);
        }
        let mut befores = Vec::from_iter(usual.into_iter().chain([history.before_first_attempt]));
        befores.dedup();
        let with = |loader| {
            PcrValues(values.0.clone().into_iter().chain([(LOADER_PCR, loader)]).collect())
        };
        states = befores
            .into_iter()
            .flat_map(|before| boot::after_loading(before, &new))
            .map(with)
            .collect();
    }
    let seals = sealed.seal_for(tpm, digest, &states).await?;
    let add = move |sealed: &mut crate::state::Sealed| {
        sealed.add_seals(seals);
        sealed.configuration.usual_boot = usual;
    };
    storage.change_seal(add).await
}

/// Makes the running system's seal the node's own, and drops those of a system that has failed.
/// The former system's stays until its slot is to be `overwritten`.
pub(super) async fn prune(
    storage: &Storage,
    running: Digest,
    overwritten: bool,
) -> anyhow::Result<()> {
    if storage.seal().sealed().prune_seals(running, overwritten) {
        storage.change_seal(move |sealed| _ = sealed.prune_seals(running, overwritten)).await?;
    }
    Ok(())
}

fn measure(mut system: impl Read) -> anyhow::Result<SystemHashes> {
    let mut bytes = Vec::new();
    system.read_to_end(&mut bytes)?;
    hearth_image::measure(&bytes)?.context("a slot holds no system of Hearth's")
}
