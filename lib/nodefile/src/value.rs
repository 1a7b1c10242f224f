//! TOML values from Hearth's types, for every file that this crate writes.

use std::fmt::Display;

use hearth_model::Labels;
use toml_edit::{InlineTable, Value};

pub(crate) fn labels(labels: &Labels) -> Value {
    InlineTable::from_iter(labels.iter()).into()
}

pub(crate) fn text(value: impl Display) -> Value {
    value.to_string().into()
}

pub(crate) fn list(values: impl IntoIterator<Item: Display>) -> Value {
    values.into_iter().map(text).collect()
}
