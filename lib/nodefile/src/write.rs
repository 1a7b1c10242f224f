use std::fmt::Display;

use hearth_model::{ClusterConfig, format_duration};
use serde_json::json;
use toml::Value;
use zeroize::Zeroizing;

use crate::{Bootstrap, NodeFile, Way};

impl NodeFile {
    /// The file's text, secrets and all.
    pub fn to_toml(&self) -> Zeroizing<String> {
        self.render(|secret| secret)
    }

    /// The file's text with its secret left out, for showing.
    pub fn to_redacted_toml(&self) -> String {
        self.render(|_| "(hidden)").to_string()
    }

    /// The file's structure without its secret. Of a token, only the public id is given.
    pub fn to_redacted_json(&self) -> serde_json::Value {
        match &self.way {
            Way::Bootstrap(table) => json!({
                "labels": self.labels,
                "bootstrap": {
                    "owner_key": table.owner_key.to_string(),
                    "recovery_key": table.recovery_key,
                    "cluster": table.cluster,
                },
            }),
            Way::Register(table) => json!({
                "labels": self.labels,
                "register": {
                    "endpoints": table.endpoints,
                    "ca_pins": table.ca_pins,
                    "token_id": table.token.as_ref().map(|token| token.id()),
                },
            }),
        }
    }

    /// `[labels]` comes last and only if there are any, so that one can be added by appending.
    fn render(&self, show: fn(&str) -> &str) -> Zeroizing<String> {
        let mut lines = Zeroizing::new(match &self.way {
            Way::Bootstrap(table) => vec![
                "# Makes a new Hearth cluster. Use it on one machine only, and keep it secret."
                    .into(),
                "[bootstrap]".into(),
                format!("owner_key = {}", text(table.owner_key)),
                format!("recovery_key = {}", text(&table.recovery_key)),
                format!("claim_secret = {}", text(show(table.claim_secret.expose()))),
                "\n[bootstrap.cluster]".into(),
                format!("domain = {}", text(&table.cluster.domain)),
                format!("tpm = {}", text(table.cluster.tpm)),
                format!("pcrs = {}", Value::from(table.cluster.pcrs.iter().collect::<Vec<_>>())),
                format!("storage = {}", text(table.cluster.storage)),
                format!(
                    "certificate_lifetime = {}",
                    text(format_duration(table.cluster.certificate_lifetime))
                ),
                format!("endpoints = {}", list(&table.cluster.endpoints)),
            ],
            Way::Register(table) => {
                let token = table
                    .token
                    .iter()
                    .map(|token| format!("token = {}", text(show(token.expose()))));
                let public = [
                    "# Registers machines with a Hearth cluster. Keep it secret.".into(),
                    "[register]".into(),
                    format!("endpoints = {}", list(&table.endpoints)),
                    format!("ca_pins = {}", list(&table.ca_pins)),
                ];
                public.into_iter().chain(token).collect()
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
        }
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

fn text(value: impl Display) -> Value {
    Value::String(value.to_string())
}

fn list(values: &[impl Display]) -> Value {
    Value::Array(values.iter().map(text).collect())
}
