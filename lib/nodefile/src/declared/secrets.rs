//! A document's secrets. Each has a slot, which is its place in the document.

use std::collections::{BTreeMap, HashMap};

use hearth_model::Invalid;
use hearth_model::service::Secret;

use super::{Document, Spec};

/// `place` is 0 outside any override, and else the override's number.
pub(crate) fn slot_of(place: usize, name: &str) -> String {
    if place == 0 { name.into() } else { format!("{name} of override {place}") }
}

struct Slot<'a> {
    slot: String,
    /// Its override's selector and its name, which stay the same when the overrides are put in another order.
    owner: (Option<String>, &'a str),
    secret: &'a mut Secret,
}

impl Document {
    /// Those that are given, by slot.
    pub fn secrets(&self) -> BTreeMap<String, Secret> {
        if !matches!(self.spec, Spec::Settings(_) | Spec::Service(..)) {
            return BTreeMap::new();
        }
        let mut spec = self.spec.clone();
        let given = slots(&mut spec).into_iter().filter(|one| !self.kept.contains(&one.slot));
        given.map(|one| (one.slot, one.secret.clone())).collect()
    }

    pub fn keeps_secrets(&self) -> bool {
        !self.kept.is_empty()
    }

    /// Undoes the split into [`Self::to_text`] and [`Self::secrets`].
    pub fn fill_secrets(&mut self, mut given: BTreeMap<String, Secret>) {
        for one in slots(&mut self.spec) {
            if let Some(secret) = given.remove(&one.slot) {
                *one.secret = secret;
                self.kept.remove(&one.slot);
            }
        }
    }

    /// Takes each secret that is to be kept from the same resource as the cluster has it.
    pub fn keep_secrets(&mut self, stored: Option<&Self>) -> Result<(), Invalid> {
        let mut stored = stored.filter(|_| self.keeps_secrets()).map(|stored| stored.spec.clone());
        let mut by_owner = HashMap::<_, Vec<_>>::new();
        for one in stored.iter_mut().flat_map(slots) {
            by_owner.entry(one.owner).or_default().push((one.slot, one.secret));
        }
        for one in slots(&mut self.spec).into_iter().filter(|one| self.kept.contains(&one.slot)) {
            let candidates = by_owner.get(&one.owner).map_or(&[][..], Vec::as_slice);
            let found = match candidates {
                [only] => Some(only),
                several => several.iter().find(|(slot, _)| *slot == one.slot),
            };
            let (_, secret) = found.ok_or_else(|| {
                Invalid::new(format!(
                    "the cluster has no secret {} to keep; give it by file, env or age",
                    one.slot
                ))
            })?;
            *one.secret = Secret::clone(secret);
        }
        self.kept.clear();
        // The secrets count towards a service's size.
        match &self.spec {
            Spec::Service(_, service) => service.check(),
            _ => Ok(()),
        }
    }
}

fn slots(spec: &mut Spec) -> Vec<Slot<'_>> {
    let mut all = Vec::new();
    match spec {
        Spec::Settings(settings) => {
            for (key, secret) in &mut settings.secrets {
                all.push(Slot { slot: slot_of(0, key), owner: (None, key), secret });
            }
        }
        Spec::Service(_, service) => {
            let overrides = service.overrides.iter_mut();
            let overrides = overrides.map(|one| (Some(one.selector.to_string()), &mut one.secrets));
            let tables = [(None, &mut service.secrets)].into_iter().chain(overrides);
            for (place, (selector, secrets)) in tables.enumerate() {
                for (name, secret) in secrets {
                    let name = name.as_str();
                    all.push(Slot {
                        slot: slot_of(place, name),
                        owner: (selector.clone(), name),
                        secret,
                    });
                }
            }
        }
        _ => {}
    }
    all
}
