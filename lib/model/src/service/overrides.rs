//! Settings that only some of a service's nodes get.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Secret, Service};
use crate::{FileName, Labels, Selector};

pub const MAX_OVERRIDES: usize = 1000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Override {
    pub selector: Selector,
    pub environment: BTreeMap<String, String>,
    pub files: BTreeMap<FileName, String>,
    pub secrets: BTreeMap<FileName, Secret>,
}

impl Override {
    pub fn new(selector: Selector) -> Self {
        let (environment, files, secrets) = Default::default();
        Self { selector, environment, files, secrets }
    }
}

impl Service {
    /// The places of the overrides that are for a node with these granted labels.
    pub fn overrides_for(&self, labels: &Labels) -> Vec<usize> {
        (0..self.overrides.len())
            .filter(|at| self.overrides[*at].selector.matches(labels))
            .collect()
    }

    /// The service as such a node runs it. It has no overrides, and so nothing of another site's.
    pub fn for_node(&self, labels: &Labels) -> Self {
        let mut own = self.clone();
        for one in std::mem::take(&mut own.overrides) {
            if one.selector.matches(labels) {
                own.environment.extend(one.environment);
                own.files.extend(one.files);
                own.secrets.extend(one.secrets);
            }
        }
        own
    }
}
