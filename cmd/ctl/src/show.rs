//! Results as tables and as JSON. What comes from the cluster stays text on a terminal.

use std::collections::BTreeMap;

use comfy_table::{Table, presets};
use hearth_model::{format_time, printable};
use hearth_proto::convert::time_from_wire;

/// Columns under a header, with a dash for an empty cell.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = borderless(rows);
    table.set_header(header);
    render(table)
}

/// Lines of `Name:  value`.
pub fn fields(fields: impl IntoIterator<Item = (impl std::fmt::Display, String)>) -> String {
    render(borderless(fields.into_iter().map(|(name, value)| [format!("{name}:"), value])))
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

fn borderless<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Table {
    let cell = |text: String| printable(or_null(&text).unwrap_or("-"));
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows.into_iter().map(|row| row.map(cell)));
    table
}

fn render(mut table: Table) -> String {
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
