//! Writing a node file: whole, without its secret for showing, or with only its token replaced.

use hearth_model::{ClusterConfig, Ticket, TokenTerms, format_duration};
use serde_json::json;
use toml_edit::{DocumentMut, InlineTable, Item, Value};
use zeroize::Zeroizing;

use crate::value::{labels, list, text};
use crate::{Bootstrap, Error, Install, Network, NodeFile, Register, Way, document};

impl NodeFile {
    /// The file's text, secrets and all.
    pub fn to_toml(&self) -> Zeroizing<String> {
        self.render(|secret| secret, Network::to_toml)
    }

    /// The file's text with its secret left out, for showing.
    pub fn to_redacted_toml(&self) -> String {
        self.render(|_| "(hidden)", Network::to_redacted_toml).to_string()
    }

    /// The file's structure without its secret. Of a token, only the public id is given.
    pub fn to_redacted_json(&self) -> serde_json::Value {
        let mut json = match &self.way {
            Way::Bootstrap(table) => json!({
                "labels": self.labels,
                "bootstrap": {
                    "owner_key": table.owner_key.to_string(),
                    "recovery_key": table.recovery_key,
                    "cluster": table.cluster,
                    "roles": table.roles,
                },
            }),
            Way::Register(table) => json!({
                "labels": self.labels,
                "register": {
                    "endpoints": table.endpoints,
                    "ca_pins": table.ca_pins,
                    "token_id": table.token.as_ref().and_then(Ticket::as_token).map(|token| token.id()),
                },
            }),
        };
        if let Some(network) = &self.network {
            json["network"] = network.to_json();
        }
        if let Some(install) = &self.install {
            json["install"] = install.to_json();
        }
        json
    }

    /// `[labels]` comes last and only if there are any, so that one can be added by appending.
    fn render(&self, show: fn(&str) -> &str, network: fn(&Network) -> String) -> Zeroizing<String> {
        let mut lines = Zeroizing::new(match &self.way {
            Way::Bootstrap(table) => vec![
                "# Makes a new Hearth cluster. Use it on one machine only, and keep it secret."
                    .into(),
                "[bootstrap]".into(),
                format!("owner_key = {}", text(table.owner_key)),
                format!("recovery_key = {}", text(&table.recovery_key)),
                format!("claim_secret = {}", text(show(table.claim_secret.expose()))),
                // An earlier release refuses the key.
                match Vec::from_iter(&table.roles).as_slice() {
                    [] => "\n[bootstrap.cluster]".into(),
                    roles => format!("roles = {}\n\n[bootstrap.cluster]", list(roles)),
                },
                format!("domain = {}", text(&table.cluster.domain)),
                format!("tpm = {}", text(table.cluster.tpm)),
                format!("pcrs = {}", Value::from_iter(table.cluster.pcrs.iter().map(i64::from))),
                format!("storage = {}", text(table.cluster.storage)),
                format!(
                    "certificate_lifetime = {}",
                    text(format_duration(table.cluster.certificate_lifetime))
                ),
                format!("endpoints = {}", list(&table.cluster.endpoints)),
            ],
            Way::Register(table) => {
                let head = [
                    "# Registers machines with a Hearth cluster. Keep it secret.".into(),
                    "[register]".into(),
                ];
                head.into_iter()
                    .chain(table.values(show).map(|(key, value)| format!("{key} = {value}")))
                    .collect()
            }
        });
        if let Way::Bootstrap(Bootstrap { cluster, .. }) = &self.way {
            let defaults = ClusterConfig::default();
            if (cluster.backup_interval, cluster.backup_count)
                != (defaults.backup_interval, defaults.backup_count)
            {
                lines.push(format!(
                    "backup_interval = {}",
                    text(format_duration(cluster.backup_interval))
                ));
                lines.push(format!("backup_count = {}", cluster.backup_count));
            }
            if (cluster.audit_retention, cluster.audit_count)
                != (defaults.audit_retention, defaults.audit_count)
            {
                lines.push(format!(
                    "audit_retention = {}",
                    text(format_duration(cluster.audit_retention))
                ));
                lines.push(format!("audit_count = {}", cluster.audit_count));
            }
            if cluster.site_label != defaults.site_label {
                lines.push(format!("site_label = {}", text(&cluster.site_label)));
            }
            let optional = |of: &ClusterConfig| {
                of.oidc.settings().into_iter().chain(of.remote.shown_settings())
            };
            for (own, default) in optional(cluster).zip(optional(&defaults)) {
                if own != default {
                    let (key, value) = own;
                    lines.push(format!("{key} = {}", text(value)));
                }
            }
            if cluster.attestation != defaults.attestation {
                lines.push(format!("attestation = {}", text(cluster.attestation)));
            }
        }
        let tables =
            self.network.iter().map(network).chain(self.install.iter().map(Install::to_toml));
        lines.extend(tables.map(|table| format!("\n{}", table.trim_end())));
        if !self.labels.is_empty() {
            lines.push("\n[labels]".into());
            lines.extend(
                self.labels.iter().map(|(key, value)| format!("{} = {}", text(key), text(value))),
            );
        }
        lines.push(String::new());
        Zeroizing::new(lines.join("\n"))
    }
}

impl Register {
    /// The text of a node file with these values in its `[register]` table. Comments and all else stay.
    pub fn rewrite(&self, file: &[u8]) -> Result<Zeroizing<String>, Error> {
        let unfit = || Error {
            path: None,
            line: None,
            message: "it is not a node file with a [register] table".into(),
        };
        let mut document: DocumentMut = document::decode(file)?.parse().map_err(|_| unfit())?;
        let table =
            document.get_mut("register").and_then(Item::as_table_like_mut).ok_or_else(unfit)?;
        for (key, mut value) in self.values(|secret| secret) {
            match table.get_mut(key) {
                Some(Item::Value(old)) => {
                    *value.decor_mut() = old.decor().clone();
                    *old = value;
                }
                _ => {
                    // A table's name has no space after it, as a value's key has.
                    table.remove(key);
                    table.insert(key, value.into());
                }
            }
        }
        Ok(Zeroizing::new(document.to_string()))
    }

    fn values(&self, show: fn(&str) -> &str) -> impl Iterator<Item = (&str, Value)> {
        let token = self.token.as_ref().map(|token| ("token", text(show(token.expose()))));
        let policy = self.policy.as_ref().map(|terms| ("policy", policy(terms)));
        [("endpoints", list(&self.endpoints)), ("ca_pins", list(&self.ca_pins))]
            .into_iter()
            .chain(token)
            .chain(policy)
    }
}

/// On one line, and without what is at its default.
fn policy(TokenTerms { ttl, policy, description, .. }: &TokenTerms) -> Value {
    let values = [
        ("ttl", Some(text(format_duration(ttl.unwrap_or_default())))),
        ("uses", policy.uses.map(|uses| i64::from(uses).into())),
        ("auto_approve", policy.auto_approve.then(|| true.into())),
        ("roles", (!policy.roles.is_empty()).then(|| list(&policy.roles))),
        ("labels", (!policy.labels.is_empty()).then(|| labels(&policy.labels))),
        ("description", (!description.is_empty()).then(|| text(description))),
    ];
    InlineTable::from_iter(values.into_iter().filter_map(|(key, value)| Some((key, value?)))).into()
}
