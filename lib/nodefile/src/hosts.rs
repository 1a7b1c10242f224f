//! The host file, which `ctl enroll --build-host` prints and `ctl host apply` reads.

use std::collections::BTreeSet;
use std::path::Path;

use hearth_model::{Labels, NodeName, PodCidr, Role};
use hearth_pki::PublicKey;
use serde_json::json;

use crate::document::{self, Fields, Item};
use crate::error::Errors;
use crate::value::{labels, list, text};
use crate::{Error, read};

pub(crate) const KEYS: &[&str] = &["name", "public_key", "roles", "labels", "pod_cidrs"];
const HINT: &str = "`ctl enroll --build-host` prints a complete record";

/// One machine that may register with no token. A host file has one `[[host]]` table for each.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    pub name: NodeName,
    /// The public half of its join key.
    pub public_key: PublicKey,
    pub roles: BTreeSet<Role>,
    pub labels: Labels,
    pub pod_cidrs: BTreeSet<PodCidr>,
}

impl Host {
    pub fn new(name: NodeName, public_key: PublicKey) -> Self {
        Self {
            name,
            public_key,
            roles: BTreeSet::new(),
            labels: Labels::default(),
            pod_cidrs: BTreeSet::new(),
        }
    }

    pub fn load_all(path: &Path) -> Result<Vec<Self>, Error> {
        document::load(path, "host file", Self::parse_all)
    }

    /// Reads TOML, or the same structure in JSON.
    pub fn parse_all(contents: &[u8]) -> Result<Vec<Self>, Error> {
        let text = document::decode(contents)?;
        if !text.trim_start().starts_with('{') {
            return Self::from_toml(&text);
        }
        let table: toml::Table = serde_json::from_str(&text).map_err(|error| Error {
            path: None,
            line: Some(error.line()),
            message: format!("this is not a host file in JSON; {HINT}"),
        })?;
        // As inline values: a table's own form repeats its key in the heading of every table below it.
        let line = |(key, value): (&String, &toml::Value)| {
            format!("{} = {value}\n", toml_edit::Key::new(key))
        };
        Self::from_toml(&table.iter().map(line).collect::<String>())
            .map_err(|error| Error { line: None, ..error })
    }

    /// One table. Several can be joined into one file.
    pub fn to_toml(&self) -> String {
        format!(
            "[[host]]\nname = {}\npublic_key = {}\nroles = {}\nlabels = {}\npod_cidrs = {}\n",
            text(&self.name),
            text(self.public_key),
            list(&self.roles),
            labels(&self.labels),
            list(&self.pod_cidrs),
        )
    }

    pub fn to_json(&self) -> serde_json::Value {
        json!({
            "name": self.name,
            "public_key": self.public_key.to_string(),
            "roles": self.roles,
            "labels": self.labels,
            "pod_cidrs": self.pod_cidrs,
        })
    }

    fn from_toml(text: &str) -> Result<Vec<Self>, Error> {
        let value = document::parse(text)?;
        let root = Item::root(text, &value);
        root.check_version("a host file")?;
        let top = root.fields(&["version", "host"], home)?;
        let one = |table: &Item| {
            let fields = table.fields(KEYS, |_| None)?;
            Errors::first_of(|errors| Self::from_fields(&fields, errors))
        };
        top.require("host", HINT)?.elements().iter().map(one).collect()
    }

    pub(crate) fn from_fields(fields: &Fields, errors: &mut Errors) -> Option<Self> {
        let name = errors.ok(fields.require("name", HINT).and_then(Item::parse));
        let public_key = errors.ok(fields.require("public_key", HINT).and_then(Item::parse));
        let roles = errors.ok(fields.list("roles"));
        let labels = fields.read("labels", errors, read::labels).unwrap_or_default();
        let pod_cidrs = errors.ok(fields.list("pod_cidrs"))?.into_iter().collect();
        let roles = roles?.into_iter().collect();
        Some(Self { name: name?, public_key: public_key?, roles, labels, pod_cidrs })
    }
}

pub(crate) fn home(key: &str) -> Option<&'static str> {
    KEYS.contains(&key).then_some("under [[host]]")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a heading for each table, its TOML would be 20 GB.
    #[test]
    fn json_with_a_long_key_over_many_tables_is_refused() {
        let tables: Vec<_> = (0..40_000).map(|number| format!("\"{number}\":{{}}")).collect();
        let json = format!("{{\"{}\":{{{}}}}}", "k".repeat(500_000), tables.join(","));
        let error = Host::parse_all(json.as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with("unknown key kkk"), "{error}");
    }
}
