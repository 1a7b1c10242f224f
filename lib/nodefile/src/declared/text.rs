//! Writes a document as TOML. A table has a line for each entry, so that a diff is small.

use std::collections::BTreeMap;

use hearth_model::{AdmissionPolicy, ClusterConfig, Labels, format_duration};
use toml_edit::{DocumentMut, InlineTable, Item, Table, Value};

use super::{Document, Settings, Spec, slot_of};
use crate::service_text::{self, set};
use crate::value::{list, text};

const COUNTS: [&str; 3] = ["backup_count", "audit_count", "backup_url_count"];

/// How much a diff shows of a service's variables and files. Of a secret, it shows at most that it has changed.
#[derive(Clone, Copy, PartialEq)]
pub enum Shown {
    Values,
    /// Which of them have changed.
    Changes,
    /// Not even that, since it would confirm a guess.
    Names,
}

impl Document {
    /// Each secret is `{ keep = true }`.
    pub fn to_text(&self) -> String {
        self.render(&|_| InlineTable::from_iter([("keep", true)]).into())
    }

    /// For a diff against `earlier`. It has no secret.
    pub fn to_shown_text(&self, earlier: Option<&Self>, shown: Shown) -> String {
        let earlier = earlier.filter(|_| shown != Shown::Names);
        let (own, old) = (self.secrets(), earlier.map(Self::secrets).unwrap_or_default());
        let differs = |slot: &str| old.get(slot).is_some_and(|old| Some(old) != own.get(slot));
        let mut document = self.clone();
        if let Spec::Service(_, service) = &mut document.spec
            && shown != Shown::Values
        {
            let old = earlier.and_then(|earlier| match &earlier.spec {
                Spec::Service(_, old) => Some(old),
                _ => None,
            });
            hide(&mut service.environment, old.map(|old| &old.environment));
            hide(&mut service.files, old.map(|old| &old.files));
            for (place, one) in service.overrides.iter_mut().enumerate() {
                let old = old.and_then(|old| old.overrides.get(place));
                hide(&mut one.environment, old.map(|old| &old.environment));
                hide(&mut one.files, old.map(|old| &old.files));
            }
        }
        document.render(&|slot| text(if differs(slot) { "(secret, changed)" } else { "(secret)" }))
    }

    fn render(&self, secret: &dyn Fn(&str) -> Value) -> String {
        let mut file = DocumentMut::new();
        let top = file.as_table_mut();
        set(top, "kind", Some(self.kind()));
        match &self.spec {
            Spec::Settings(settings) => write_settings(top, settings, secret),
            Spec::Service(name, service) => {
                let secret = |place, name: &str| secret(&slot_of(place, name));
                service_text::write(top, name, service, false, &secret);
            }
            Spec::Host(host) => {
                top.extend([
                    ("name", text(&host.name)),
                    ("public_key", text(host.public_key)),
                    ("roles", list(&host.roles)),
                    ("pod_cidrs", list(&host.pod_cidrs)),
                ]);
                write_labels(top, &host.labels);
            }
            Spec::Registration { name, url, terms } => {
                set(top, "name", Some(name));
                set(top, "description", Some(&terms.description).filter(|text| !text.is_empty()));
                set(top, "url", url.as_ref());
                set(top, "duration", terms.ttl.map(format_duration));
                top.extend(terms.policy.uses.map(|uses| ("uses", i64::from(uses))));
                top.extend([("auto_approve", terms.policy.auto_approve)]);
                write_grants(top, &terms.policy);
            }
            Spec::Policy { name, selector, pcrs, artifact } => {
                top.extend([("name", text(name)), ("selector", text(selector))]);
                set(top, "artifact", artifact.as_ref());
                let values = pcrs.0.iter().map(|(index, value)| (index.to_string(), text(value)));
                service_text::add(top, "pcrs", values.collect());
            }
            Spec::TrustedCa(der) => {
                let form = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
                set(
                    top,
                    "ca",
                    Some(pem::encode_config(&pem::Pem::new("CERTIFICATE", der.clone()), form)),
                );
            }
            Spec::TrustedEk(hash, policy) => {
                top.extend([("ek", text(hash)), ("admits", policy.is_some().into())]);
                policy.iter().for_each(|policy| write_grants(top, policy));
            }
            Spec::OfflinePolicy { name, selector, limit, alone } => top.extend([
                ("name", text(name)),
                ("selector", text(selector)),
                ("for", text(format_duration(*limit))),
                ("alone", (*alone).into()),
            ]),
            Spec::LinkPolicy { name, selector, limits } => {
                top.extend([("name", text(name)), ("selector", text(selector))]);
                top.extend(limits.entries().map(|(key, value)| (key, text(value))));
            }
            Spec::Group(name, rights) => {
                top.extend([("name", text(name)), ("role", text(rights.role_name()))]);
                set(top, "selector", Some(&rights.selector).filter(|own| !own.is_empty()));
            }
            Spec::Node(node) => {
                set(top, "name", node.name.as_ref());
                set(top, "id", node.id);
                top.extend(node.roles.as_ref().map(|roles| ("roles", list(roles))));
                node.labels.iter().for_each(|labels| write_labels(top, labels));
            }
        }
        file.to_string()
    }
}

fn hide<Name: Ord>(values: &mut BTreeMap<Name, String>, earlier: Option<&BTreeMap<Name, String>>) {
    for (name, value) in values {
        let differs = earlier.and_then(|earlier| earlier.get(name)).is_some_and(|old| old != value);
        *value = if differs { "(hidden, changed)" } else { "(hidden)" }.into();
    }
}

fn write_settings(top: &mut Table, settings: &Settings, secret: &dyn Fn(&str) -> Value) {
    let number = |digits: &str| digits.parse::<i64>().map_or_else(|_| text(digits), Value::from);
    for key in ClusterConfig::KEYS {
        let value = match (*key, settings.values.get(key)) {
            (_, None) => settings.secrets.get(key).map(|_| secret(key)),
            ("pcrs", Some(all)) => Some(all.split_terminator(',').map(number).collect()),
            ("endpoints", Some(all)) => Some(list(all.split_terminator(','))),
            (key, Some(count)) if COUNTS.contains(&key) => Some(number(count)),
            (_, Some(other)) => Some(text(other)),
        };
        top.extend(value.map(|value| (*key, value)));
    }
}

fn write_grants(top: &mut Table, policy: &AdmissionPolicy) {
    top.extend([("roles", list(&policy.roles))]);
    write_labels(top, &policy.labels);
}

/// An empty table is written too: for a node, that is not the same as none.
fn write_labels(top: &mut Table, labels: &Labels) {
    top.insert("labels", Item::Table(labels.iter().collect()));
}
