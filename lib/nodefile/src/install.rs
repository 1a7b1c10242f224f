//! The `[install]` table: which disk an installer writes the system to.

use hearth_model::Invalid;
use toml_edit::Value;

use crate::document::Item;
use crate::value::{self, text};
use crate::{Error, keys};

/// With no rule, every disk matches.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Install {
    /// These two are in bytes.
    pub min_size: Option<u64>,
    pub max_size: Option<u64>,
    /// A part of the model's name.
    pub model: Option<String>,
    pub serial: Option<String>,
    /// Whether a disk that has data may be overwritten.
    pub wipe: bool,
}

impl Install {
    /// Case does not count.
    pub fn matches(&self, bytes: u64, model: &str, serial: &str) -> bool {
        (self.min_size.unwrap_or(0)..=self.max_size.unwrap_or(u64::MAX)).contains(&bytes)
            && self
                .model
                .as_ref()
                .is_none_or(|part| model.to_lowercase().contains(&part.to_lowercase()))
            && self.serial.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(serial))
    }

    pub(crate) fn read(table: &Item) -> Result<Self, Error> {
        let fields = table.fields(keys::INSTALL, keys::home)?;
        let size = |key| {
            let parse = |item: &Item| {
                let text = item.scalar()?;
                let bytes = text
                    .parse::<bytesize::ByteSize>()
                    .ok()
                    .filter(|_| text.ends_with(char::is_alphabetic));
                let rule = || {
                    item.invalid(Invalid::new(
                        "write a size with its unit, such as \"500GB\" or \"2TiB\"",
                    ))
                };
                bytes.map(|size| size.as_u64()).ok_or_else(rule)
            };
            fields.get(key).map(parse).transpose()
        };
        let words = |key| {
            // A template whose variable is not set must not match every disk.
            let parse = |item: &Item| match item.scalar()? {
                "" => Err(item.error(format_args!("{key} is empty; fill it in, or remove it"))),
                text => Ok(text.to_owned()),
            };
            fields.get(key).map(parse).transpose()
        };
        let wipe =
            |item: &Item| item.scalar()?.parse().map_err(|_| item.error("wipe is true or false"));
        let install = Self {
            min_size: size("min_size")?,
            max_size: size("max_size")?,
            model: words("model")?,
            serial: words("serial")?,
            wipe: fields.get("wipe").map(wipe).transpose()?.unwrap_or(false),
        };
        if install.min_size.zip(install.max_size).is_some_and(|(least, most)| least > most) {
            return Err(table.error("min_size is above max_size, so no disk would match"));
        }
        Ok(install)
    }

    pub(crate) fn to_toml(&self) -> String {
        format!("[install]\n{}", value::lines(self.values()))
    }

    pub(crate) fn to_json(&self) -> serde_json::Value {
        value::object(self.values())
    }

    fn values(&self) -> [(&'static str, Option<Value>); 5] {
        let size = |bytes: u64| text(format_args!("{bytes}B"));
        [
            ("min_size", self.min_size.map(size)),
            ("max_size", self.max_size.map(size)),
            ("model", self.model.as_ref().map(text)),
            ("serial", self.serial.as_ref().map(text)),
            ("wipe", self.wipe.then(|| true.into())),
        ]
    }
}
