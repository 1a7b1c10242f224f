//! Results as tables, as JSON and as files. What comes from the cluster stays text on a terminal.
//!
//! This file has the parts that all tables share. A view that several commands show has a module here.

pub mod cluster;
mod file;
mod fit;
pub mod node;

use std::collections::BTreeMap;

use comfy_table::{Table, presets};
use hearth_model::{format_time, printable};
use hearth_proto::convert::time_from_wire;
use serde::Serializer;

pub use self::file::{OutFile, file_stem};
use self::fit::{GAP, fit};

/// Columns under a header, with a dash for an empty cell. On a terminal, it is made to fit.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table_sparing(header, rows, &[])
}

/// Likewise. The `spare` columns are the first to go.
pub fn table_sparing<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    spare: &[&str],
) -> String {
    let (table, is_lossy) = table_within(hearth_terminal::width(), header, rows, spare);
    if is_lossy { table + "\n(Cut to fit. A pipe or -o json shows everything.)" } else { table }
}

/// With whether anything is lost.
pub fn table_within<const N: usize>(
    width: Option<usize>,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    spare: &[&str],
) -> (String, bool) {
    let mut rows = cells(std::iter::once(header.map(String::from)).chain(rows));
    let is_lossy = width.is_some_and(|width| fit(&mut rows, width, spare));
    (render(rows), is_lossy)
}

/// For columns that are known only at run time. The first row is the header, and nothing is cut.
pub fn table_of_any_width(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    render(cells(rows))
}

/// Lines of `Name:  value`.
pub fn fields(fields: impl IntoIterator<Item = (impl std::fmt::Display, String)>) -> String {
    render(cells(fields.into_iter().map(|(name, value)| [format!("{name}:"), value])))
}

/// What `{:#}` gives for an array. It holds one item at a time, since a `Value` is many times the size of its text.
pub fn json_array(items: impl IntoIterator<Item = serde_json::Value>) -> String {
    let mut text = Vec::new();
    serde_json::Serializer::pretty(&mut text).collect_seq(items).expect("a `Vec` takes any value");
    String::from_utf8(text).expect("JSON is UTF-8")
}

/// RFC 3339, or `None` for never and not yet.
pub fn time(time: Option<prost_types::Timestamp>) -> Option<String> {
    time_from_wire(time).map(format_time)
}

pub fn labels(labels: &BTreeMap<String, String>) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

pub fn yes_or_no(value: bool) -> String {
    if value { "yes" } else { "no" }.into()
}

/// The wire's empty string is JSON's `null`.
pub fn or_null(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn cells(rows: impl IntoIterator<Item: IntoIterator<Item = String>>) -> Vec<Vec<String>> {
    let cell = |text: String| printable(or_null(&text).unwrap_or("-"));
    rows.into_iter().map(|row| row.into_iter().map(cell).collect()).collect()
}

fn render(rows: Vec<Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, GAP as u16));
    }
    table.trim_fmt()
}
