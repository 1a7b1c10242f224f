//! The documents of `ctl apply`. Each declares one resource.
//!
//! [`Document::to_text`] gives one text for one meaning, with no secret in it. That text is what `ctl export` writes,
//! what `ctl diff` compares, and what goes to a curator, with the secrets beside it.

mod read;
mod secrets;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hearth_attest::{EkHash, PcrValues};
use hearth_model::artifact::ArtifactName;
use hearth_model::oidc::GroupName;
use hearth_model::remote::RemoteConfig;
use hearth_model::service::{Secret, Service};
use hearth_model::{
    AdmissionPolicy, ClusterConfig, DocumentKind, Labels, LinkLimits, NodeId, NodeName, PolicyName,
    RegistrationName, Rights, Role, Selector, ServiceName, TokenTerms,
};
pub use read::Located;
pub(crate) use secrets::slot_of;
pub use text::Shown;

use crate::Host;

/// The JSON Schema of a document.
pub const SCHEMA: &str = include_str!("../../hearth.schema.json");

#[derive(Clone)]
pub struct Document {
    pub spec: Spec,
    /// The slots of the secrets that are to stay as the cluster has them. They are empty in `spec`.
    kept: BTreeSet<String>,
}

/// What is `None` or left out stays as it is.
#[derive(Clone)]
pub enum Spec {
    Settings(Settings),
    Service(ServiceName, Box<Service>),
    Host(Host),
    Registration {
        name: RegistrationName,
        url: Option<String>,
        terms: TokenTerms,
    },
    /// With an artifact, `pcrs` lacks those that follow from it.
    Policy {
        name: PolicyName,
        selector: Selector,
        pcrs: PcrValues,
        artifact: Option<ArtifactName>,
    },
    /// A certificate in DER.
    TrustedCa(Vec<u8>),
    /// With a policy, it admits one node.
    TrustedEk(EkHash, Option<AdmissionPolicy>),
    OfflinePolicy {
        name: PolicyName,
        selector: Selector,
        limit: Duration,
        alone: bool,
    },
    LinkPolicy {
        name: PolicyName,
        selector: Selector,
        limits: LinkLimits,
    },
    Group(GroupName, Rights),
    Node(NodeSpec),
}

#[derive(Clone, Default)]
pub struct Settings {
    /// As [`ClusterConfig::settings`] gives them. A secret that is not set is here.
    pub values: BTreeMap<&'static str, String>,
    pub secrets: BTreeMap<&'static str, Secret>,
}

#[derive(Clone)]
pub struct NodeSpec {
    /// It finds the node only if there is no id.
    pub name: Option<NodeName>,
    pub id: Option<NodeId>,
    pub roles: Option<BTreeSet<Role>>,
    /// The granted ones.
    pub labels: Option<Labels>,
}

impl Document {
    pub fn kind(&self) -> DocumentKind {
        match self.spec {
            Spec::Settings(_) => DocumentKind::Settings,
            Spec::Service(..) => DocumentKind::Service,
            Spec::Host(_) => DocumentKind::Host,
            Spec::Registration { .. } => DocumentKind::Registration,
            Spec::Policy { .. } => DocumentKind::Policy,
            Spec::TrustedCa(_) | Spec::TrustedEk(..) => DocumentKind::Trust,
            Spec::OfflinePolicy { .. } => DocumentKind::OfflinePolicy,
            Spec::LinkPolicy { .. } => DocumentKind::LinkPolicy,
            Spec::Group(..) => DocumentKind::Group,
            Spec::Node(_) => DocumentKind::Node,
        }
    }

    /// What people call it.
    pub fn name(&self) -> String {
        match &self.spec {
            Spec::Settings(_) => "cluster".into(),
            Spec::Service(name, _) => name.to_string(),
            Spec::Host(host) => host.name.to_string(),
            Spec::Registration { name, .. } => name.to_string(),
            Spec::Policy { name, .. }
            | Spec::OfflinePolicy { name, .. }
            | Spec::LinkPolicy { name, .. } => name.to_string(),
            Spec::TrustedCa(der) => hearth_attest::ca_trust_id(der),
            Spec::TrustedEk(hash, _) => hash.trust_id(),
            Spec::Group(name, _) => name.to_string(),
            Spec::Node(node) => node.name.as_ref().map_or_else(|| self.id(), ToString::to_string),
        }
    }

    /// No two resources of a kind have the same. It is the name, except for a node that is given by its id.
    pub fn id(&self) -> String {
        match &self.spec {
            Spec::Node(NodeSpec { id: Some(id), .. }) => id.to_string(),
            Spec::Node(NodeSpec { name: None, .. }) => String::new(),
            _ => self.name(),
        }
    }

    /// Fills in what is left out, from the same resource as the cluster has it.
    pub fn inherit(&mut self, stored: &Self) {
        match (&mut self.spec, &stored.spec) {
            (Spec::Settings(own), Spec::Settings(stored)) => {
                let given: BTreeSet<_> =
                    own.values.keys().chain(own.secrets.keys()).copied().collect();
                own.values.extend(
                    stored.values.clone().into_iter().filter(|(key, _)| !given.contains(key)),
                );
                own.secrets.extend(
                    stored.secrets.clone().into_iter().filter(|(key, _)| !given.contains(key)),
                );
            }
            (
                Spec::Registration { url: url @ None, .. },
                Spec::Registration { url: stored, .. },
            ) => {
                url.clone_from(stored);
            }
            // An admin's edit must not make a deployer's image run as root.
            (Spec::Service(_, own), Spec::Service(_, stored)) => {
                own.unprivileged |= stored.unprivileged && own.user.is_none();
            }
            (Spec::Node(own), Spec::Node(stored)) => {
                (own.name, own.id) = (stored.name.clone(), stored.id);
                own.roles = own.roles.take().or_else(|| stored.roles.clone());
                own.labels = own.labels.take().or_else(|| stored.labels.clone());
            }
            _ => {}
        }
    }

    /// Whether both declare the same, with the same secrets.
    pub fn matches(&self, other: &Self) -> bool {
        self.to_text() == other.to_text() && self.secrets() == other.secrets()
    }
}

impl From<Spec> for Document {
    fn from(spec: Spec) -> Self {
        Self { spec, kept: BTreeSet::new() }
    }
}

impl Settings {
    /// Every setting of a cluster.
    pub fn of(config: &ClusterConfig) -> Self {
        let mut settings = Self::default();
        config.settings().for_each(|(key, value)| settings.insert(key, value));
        settings
    }

    /// As [`ClusterConfig::set`] takes them.
    pub fn to_arguments(&self) -> BTreeMap<String, String> {
        let secrets =
            self.secrets.iter().map(|(key, secret)| (key, String::from_utf8_lossy(&secret.0)));
        let values = self.values.iter().map(|(key, value)| (key, value.into()));
        values.chain(secrets).map(|(key, value)| (key.to_string(), value.into())).collect()
    }

    fn insert(&mut self, key: &'static str, value: String) {
        if RemoteConfig::SECRET_KEYS.contains(&key) && !value.is_empty() {
            self.secrets.insert(key, value.into_bytes().into());
        } else {
            self.values.insert(key, value);
        }
    }
}
