//! Writes a service as a service file, for people to read.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_model::service::{Check, Limits, Secret, Service};
use hearth_model::{FileName, ServiceName, format_duration};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, Value, value};

use crate::ServiceFile;
use crate::service::RESERVED;

impl ServiceFile {
    /// Keys that have their defaults are left out. A secret is shown as a file in `secrets/`, so that the text cannot
    /// be applied without it. With `hides_values`, so is each file, and a variable has no value.
    pub fn render(name: &ServiceName, service: &Service, hides_values: bool) -> String {
        let mut file = DocumentMut::new();
        let secret = |place, name: &str| elsewhere(place, "secrets", name);
        write(file.as_table_mut(), name, service, hides_values, &secret);
        file.to_string()
    }
}

/// Gives what stands for a secret, by its override's number, or 0, and its name.
type ShowSecret<'a> = &'a dyn Fn(usize, &str) -> Value;

pub(crate) fn write(
    top: &mut Table,
    name: &ServiceName,
    service: &Service,
    hides_values: bool,
    secret: ShowSecret,
) {
    let (usual, job) = (Service::new(Vec::new()), service.job.as_ref());
    let unless = |own: Duration, usual: Duration| (own != usual).then(|| format_duration(own));
    set(top, "name", Some(name));
    set(top, "role", service.role.as_ref());
    set(top, "selector", service.selector.as_ref());
    set(top, "artifact", service.artifact.as_ref());
    set(top, "image", service.image.as_ref());
    list(top, "command", &service.command);
    set(top, "user", service.user.as_ref());
    top.extend(service.unprivileged.then_some(("unprivileged", true)));
    set(top, "schedule", job.map(|job| &job.schedule));
    set(top, "time_zone", job.filter(|job| !job.is_once()).map(|job| &job.time_zone));
    set(top, "deadline", job.and_then(|job| unless(job.deadline, Duration::ZERO)));
    list(top, "uses", &service.uses);
    set(top, "reload_signal", service.reload_signal);
    set(top, "key_type", Some(service.key_type).filter(|own| *own != usual.key_type));
    set(
        top,
        "certificate_lifetime",
        unless(service.certificate_lifetime, usual.certificate_lifetime),
    );
    set(top, "canary", service.canary.as_ref());
    set(top, "on_failure", Some(service.on_failure).filter(|own| *own != usual.on_failure));
    top.extend(service.batch.map(|batch| ("batch", i64::from(batch))));
    set(top, "healthy_after", unless(service.healthy_after, usual.healthy_after));
    set(top, "stop_timeout", unless(service.stop_timeout, usual.stop_timeout));
    if let Some(probe) = &service.probe {
        let mut table = Table::new();
        match &probe.check {
            Check::Http(url) => set(&mut table, "http", Some(url)),
            Check::Tcp(address) => set(&mut table, "tcp", Some(address)),
            other => list(&mut table, "command", other.texts()),
        }
        set(&mut table, "interval", Some(format_duration(probe.interval)));
        set(&mut table, "timeout", Some(format_duration(probe.timeout)));
        table.insert("failures", value(i64::from(probe.failures)));
        set(&mut table, "grace", unless(probe.grace, Duration::ZERO));
        add(top, "probe", table);
    }
    let mut limits = Table::new();
    set(&mut limits, "memory", service.limits.memory.map(Limits::format_memory));
    limits.extend(service.limits.millicores.map(|cores| ("cpu", f64::from(cores) / 1000.0)));
    limits.extend(service.limits.processes.map(|count| ("processes", i64::from(count))));
    add(top, "limits", limits);
    settings(
        top,
        (&service.environment, &service.files, &service.secrets),
        0,
        hides_values,
        secret,
    );
    let overrides = service.overrides.iter().zip(1..).map(|(one, number)| {
        let mut table = Table::new();
        set(&mut table, "selector", Some(&one.selector));
        settings(
            &mut table,
            (&one.environment, &one.files, &one.secrets),
            number,
            hides_values,
            secret,
        );
        table
    });
    top.insert("override", Item::ArrayOfTables(overrides.collect()));
}

type Settings<'a> =
    (&'a BTreeMap<String, String>, &'a BTreeMap<FileName, String>, &'a BTreeMap<FileName, Secret>);

fn settings(
    into: &mut Table,
    (environment, files, secrets): Settings,
    place: usize,
    hides_values: bool,
    secret: ShowSecret,
) {
    // Written plainly, one with the name of a key would be taken for a slip.
    let given = |name: &str, text: &String| match RESERVED.contains(&name) {
        true => InlineTable::from_iter([("text", text)]).into(),
        false => Value::from(text),
    };
    let variable =
        |name: &String, text| if hides_values { "(hidden)".into() } else { given(name, text) };
    let file = |name: &FileName, text| match hides_values {
        true => elsewhere(place, "files", name.as_str()),
        false => given(name.as_str(), text),
    };
    add(
        into,
        "environment",
        environment.iter().map(|(name, text)| (name.as_str(), variable(name, text))).collect(),
    );
    add(
        into,
        "files",
        files.iter().map(|(name, text)| (name.as_str(), file(name, text))).collect(),
    );
    add(
        into,
        "secrets",
        secrets.keys().map(|name| (name.as_str(), secret(place, name.as_str()))).collect(),
    );
}

fn elsewhere(place: usize, kind: &str, name: &str) -> Value {
    let dir = if place == 0 { String::new() } else { format!("override-{place}/") };
    InlineTable::from_iter([("file", format!("{dir}{kind}/{name}"))]).into()
}

pub(crate) fn add(into: &mut Table, key: &str, table: Table) {
    if !table.is_empty() {
        into.insert(key, Item::Table(table));
    }
}

pub(crate) fn set(into: &mut Table, key: &str, text: Option<impl ToString>) {
    into.extend(text.map(|text| (key, text.to_string())));
}

fn list(into: &mut Table, key: &str, all: impl IntoIterator<Item: ToString>) {
    let array: Array = all.into_iter().map(|one| one.to_string()).collect();
    into.extend((!array.is_empty()).then_some((key, array)));
}
