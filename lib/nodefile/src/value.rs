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

/// `KEY = VALUE` on a line each, for those that are given.
pub(crate) fn lines(values: impl IntoIterator<Item = (&'static str, Option<Value>)>) -> String {
    given(values).map(|(key, value)| format!("{key} = {value}\n")).collect()
}

/// Likewise, as JSON.
pub(crate) fn object(
    values: impl IntoIterator<Item = (&'static str, Option<Value>)>,
) -> serde_json::Value {
    given(values).map(|(key, value)| (key, json(&value))).collect()
}

fn given<'a>(
    values: impl IntoIterator<Item = (&'a str, Option<Value>)>,
) -> impl Iterator<Item = (&'a str, Value)> {
    let is_given = |value: &Value| value.as_array().is_none_or(|all| !all.is_empty());
    values.into_iter().filter_map(move |(key, value)| Some((key, value.filter(is_given)?)))
}

fn json(value: &Value) -> serde_json::Value {
    match value {
        Value::Integer(number) => (*number.value()).into(),
        Value::Boolean(flag) => (*flag.value()).into(),
        Value::Array(all) => all.iter().map(json).collect(),
        Value::InlineTable(table) => table.iter().map(|(key, value)| (key, json(value))).collect(),
        other => other.as_str().into(),
    }
}
