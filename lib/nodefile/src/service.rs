//! The service file, and the files that it names, read into the model's [`Service`].

use std::collections::BTreeSet;
use std::path::Path;

use hearth_model::service::{
    Check, Job, Limits, MAX_OVERRIDES, Override, Probe, Secret, Service, check_count,
    check_references, check_size, check_variable,
};
use hearth_model::{FileName, Invalid, ServiceName, parse_duration};

use crate::declared::slot_of;
use crate::document::{self, Fields, Item};
use crate::error::Errors;
use crate::{Error, Sources, load_age_keys};

pub(crate) const KEYS: &[&str] = &[
    "version",
    "name",
    "command",
    "user",
    "role",
    "selector",
    "reload_signal",
    "certificate_lifetime",
    "batch",
    "healthy_after",
    "stop_timeout",
    "environment",
    "files",
    "secrets",
    "artifact",
    "image",
    "canary",
    "on_failure",
    "key_type",
    "uses",
    "schedule",
    "time_zone",
    "deadline",
    "probe",
    "limits",
    "override",
    "unprivileged",
    "kind",
];
/// No variable, file or secret may have one of these names. The later keys' names were free in release 0.1.0.
pub(crate) const RESERVED: &[&str] = KEYS.split_at(14).0;
const PROBE_KEYS: &[&str] = &["http", "tcp", "command", "interval", "timeout", "failures", "grace"];
const LIMIT_KEYS: &[&str] = &["memory", "cpu", "processes"];
const OVERRIDE_KEYS: &[&str] = &["selector", "environment", "files", "secrets"];

/// One service, as `ctl service apply` reads it.
#[non_exhaustive]
pub struct ServiceFile {
    pub name: ServiceName,
    pub service: Service,
}

impl ServiceFile {
    /// Also reads the files that it names, which are relative to `dir`.
    pub fn load(path: &Path, dir: &Path) -> Result<Self, Error> {
        document::load(path, "service file", |contents| Self::parse(contents, dir))
    }

    pub fn parse(contents: &[u8], dir: &Path) -> Result<Self, Error> {
        let text = document::decode(contents)?;
        let value = document::parse(&text)?;
        let root = Item::root(&text, &value);
        root.check_version("a service file")?;
        let is_other = |entry: &&Item| entry.key == "kind" && entry.scalar() != Ok("service");
        if let Some(kind) = root.entries()?.iter().find(is_other) {
            return Err(kind.error("this is not a service; use `ctl apply`"));
        }
        // Only a file with an encrypted secret needs them, and that then says so.
        let keys = load_age_keys(&[]).unwrap_or_default();
        let sources = &mut Sources::new(dir, Some(&keys));
        let (name, service, kept) = Errors::first_of(|errors| read(&root, sources, errors))?;
        match kept.first() {
            Some(slot) => {
                let words = format!("the secret {slot} is to be kept, which only `ctl apply` does");
                Err(Error { line: None, ..root.error(words) })
            }
            None => Ok(Self { name, service }),
        }
    }
}

/// Also gives the slots of the secrets that are to be kept.
pub(crate) fn read(
    root: &Item,
    sources: &mut Sources,
    errors: &mut Errors,
) -> Option<(ServiceName, Service, BTreeSet<String>)> {
    let fields = root.known_fields(KEYS, home, errors)?;
    let name = errors.ok(fields.require("name", "write name = \"web\"").and_then(Item::parse));
    if fields.get("image").is_none() {
        errors.ok(fields.require("command", "write command = [\"program\", \"argument\"]"));
    }
    let mut service = Service::new(fields.read("command", errors, command).unwrap_or_default());
    service.user = fields.read("user", errors, Item::parse);
    let unprivileged = |item: &Item| match item.flag()? {
        true if service.user.is_some() => {
            Err(item.error("an unprivileged service has no user; remove one of the two"))
        }
        flag => Ok(flag),
    };
    service.unprivileged = fields.read("unprivileged", errors, unprivileged).unwrap_or(false);
    service.role = fields.read("role", errors, Item::parse);
    service.selector = fields.read("selector", errors, Item::parse);
    let signal =
        |name: &str| format!("SIG{}", name.to_uppercase().trim_start_matches("SIG")).parse();
    service.reload_signal = errors.ok(convert(&fields, "reload_signal", signal)).flatten();
    let batch =
        |count: &str| count.parse().map_err(|_| Invalid::new("write a number of nodes, such as 2"));
    service.batch = errors.ok(convert(&fields, "batch", batch)).flatten();
    for (key, field) in [
        ("certificate_lifetime", &mut service.certificate_lifetime),
        ("healthy_after", &mut service.healthy_after),
        ("stop_timeout", &mut service.stop_timeout),
    ] {
        *field = errors.ok(convert(&fields, key, parse_duration)).flatten().unwrap_or(*field);
    }
    service.artifact = fields.read("artifact", errors, Item::parse);
    service.image = fields.read("image", errors, Item::parse);
    service.canary = fields.read("canary", errors, Item::parse);
    service.on_failure = fields.read("on_failure", errors, Item::parse).unwrap_or_default();
    let key_type = |name: &str| name.to_lowercase().replace('-', "").parse();
    service.key_type =
        errors.ok(convert(&fields, "key_type", key_type)).flatten().unwrap_or_default();
    service.uses.extend(errors.ok(fields.list("uses")).unwrap_or_default());
    service.job = errors.ok(job(&fields)).flatten();
    service.probe = fields.read("probe", errors, probe);
    service.limits = fields.read("limits", errors, limits).unwrap_or_default();

    let mut reader = Reader { sources, bytes: 0, kept: BTreeSet::new() };
    let Override { environment, files, secrets, .. } = reader.settings(&fields, 0, errors)?;
    (service.environment, service.files, service.secrets) = (environment, files, secrets);
    for (item, place) in fields.get("override").iter().flat_map(|all| all.elements()).zip(1..) {
        if place > MAX_OVERRIDES {
            errors.add(item.error(format_args!("a service has at most {MAX_OVERRIDES} overrides")));
            return None;
        }
        let fields = item.known_fields(OVERRIDE_KEYS, home, errors)?;
        let selector = fields.require("selector", "write selector = \"site=shop-a\"");
        let selector = errors.ok(selector.and_then(Item::parse)).unwrap_or_default();
        let mut one = reader.settings(&fields, place, errors)?;
        one.selector = selector;
        service.overrides.push(one);
    }
    // After an error, the service lacks what that key would have given it.
    if errors.is_empty() {
        errors.ok(service.check().map_err(|cause| Error { line: None, ..root.error(cause) }));
    }
    Some((name?, service, reader.kept))
}

/// Reads variables, files and secrets.
struct Reader<'a, 'b> {
    sources: &'a mut Sources<'b>,
    /// A short service file can name many large files, so the reading stops as soon as they are too much.
    bytes: usize,
    kept: BTreeSet<String>,
}

impl Reader<'_, '_> {
    fn settings(&mut self, fields: &Fields, place: usize, errors: &mut Errors) -> Option<Override> {
        let mut into = Override::new(Default::default());
        for key in ["environment", "files", "secrets"] {
            for entry in errors.ok(table(fields, key)).unwrap_or_default() {
                errors.ok(match key {
                    "environment" => variable(&entry).map(|one| into.environment.extend([one])),
                    "files" => self.file(&entry).map(|one| into.files.extend([one])),
                    _ => self.secret(&entry, place).map(|one| into.secrets.extend([one])),
                });
                errors.ok(check_size(self.bytes).map_err(|cause| entry.invalid(cause)))?;
                if errors.is_full() {
                    return None;
                }
            }
        }
        Some(into)
    }

    fn file(&mut self, entry: &Item) -> Result<(FileName, String), Error> {
        let name = entry.key.parse().map_err(|cause| entry.error(cause))?;
        let contents = self.sources.contents(entry)?;
        self.bytes += contents.0.len();
        let text = std::str::from_utf8(&contents.0).map_err(|_| {
            entry.invalid(Invalid::new("this is not UTF-8 text; put it under [secrets]"))
        })?;
        Ok((name, template(entry, text)?))
    }

    fn secret(&mut self, entry: &Item, place: usize) -> Result<(FileName, Secret), Error> {
        let name: FileName = entry.key.parse().map_err(|cause| entry.error(cause))?;
        let secret = self.sources.secret(entry)?.unwrap_or_else(|| {
            self.kept.insert(slot_of(place, name.as_str()));
            Vec::new().into()
        });
        self.bytes += secret.0.len();
        Ok((name, secret))
    }
}

fn variable(entry: &Item) -> Result<(String, String), Error> {
    check_variable(entry.key).map_err(|cause| entry.error(cause))?;
    let inner = if entry.is_table() { entry.entries()? } else { Vec::new() };
    let value = match inner.as_slice() {
        [only] if only.key == "text" => only.verbatim()?,
        _ => entry.verbatim()?,
    };
    Ok((entry.key.into(), template(entry, value)?))
}

/// Where a key belongs that stands in another table.
fn home(key: &str) -> Option<&'static str> {
    let homes = [
        (KEYS, "above the first table"),
        (PROBE_KEYS, "under [probe]"),
        (LIMIT_KEYS, "under [limits]"),
    ];
    homes.into_iter().find(|(keys, _)| keys.contains(&key)).map(|(_, home)| home)
}

fn job(fields: &Fields) -> Result<Option<Job>, Error> {
    let Some(schedule) = fields.get("schedule") else {
        let stray = fields.get("time_zone").or(fields.get("deadline"));
        return stray.map_or(Ok(None), |stray| {
            Err(stray.error(format_args!("{} is for a job; add a schedule", stray.key)))
        });
    };
    let mut job = Job::new(schedule.parse()?);
    job.time_zone = convert(fields, "time_zone", str::parse)?.unwrap_or(job.time_zone);
    job.deadline = convert(fields, "deadline", parse_duration)?.unwrap_or_default();
    Ok(Some(job))
}

fn probe(item: &Item) -> Result<Probe, Error> {
    let fields = item.fields(PROBE_KEYS, home)?;
    let mut probe = Probe::new(match ["http", "tcp", "command"].map(|key| fields.get(key)) {
        [Some(url), None, None] => Check::Http(template(url, url.scalar()?)?),
        [None, Some(address), None] => Check::Tcp(template(address, address.scalar()?)?),
        [None, None, Some(words)] => Check::Command(command(words)?),
        _ => return Err(item.error("[probe] needs exactly one of http, tcp and command")),
    });
    for (key, field) in [
        ("interval", &mut probe.interval),
        ("timeout", &mut probe.timeout),
        ("grace", &mut probe.grace),
    ] {
        *field = convert(&fields, key, parse_duration)?.unwrap_or(*field);
    }
    probe.failures = convert(&fields, "failures", count)?.unwrap_or(probe.failures);
    Ok(probe)
}

fn limits(item: &Item) -> Result<Limits, Error> {
    let (fields, mut limits) = (item.fields(LIMIT_KEYS, home)?, Limits::default());
    limits.memory = convert(&fields, "memory", Limits::parse_memory)?;
    limits.millicores = convert(&fields, "cpu", Limits::parse_cores)?;
    limits.processes = convert(&fields, "processes", count)?;
    Ok(limits)
}

fn count(text: &str) -> Result<u32, Invalid> {
    text.replace('_', "").parse().map_err(|_| Invalid::new("write a whole number, such as 3"))
}

fn command(item: &Item) -> Result<Vec<String>, Error> {
    if !item.is_array() && item.scalar()?.contains(char::is_whitespace) {
        return Err(item.error(
            "no shell splits a command; write its words as a list: command = [\"program\", \"argument\"]",
        ));
    }
    let words = item.elements();
    check_count(words.len()).map_err(|cause| item.invalid(cause))?;
    words.iter().map(|word| template(word, word.verbatim()?)).collect()
}

fn convert<T>(
    fields: &Fields,
    key: &str,
    parse: impl Fn(&str) -> Result<T, Invalid>,
) -> Result<Option<T>, Error> {
    let convert = |item: &Item| parse(item.scalar()?).map_err(|cause| item.invalid(cause));
    fields.get(key).map(convert).transpose()
}

/// A table whose keys are the user's own. One of the file's keys is there only by a slip.
fn table<'a>(fields: &Fields<'a>, key: &str) -> Result<Vec<Item<'a>>, Error> {
    let Some(table) = fields.get(key) else { return Ok(Vec::new()) };
    let entries = table.entries()?;
    check_count(entries.len()).map_err(|cause| table.invalid(cause))?;
    match entries.iter().find(|entry| RESERVED.contains(&entry.key) && !entry.is_table()) {
        Some(stray) => Err(stray.error(format_args!(
            "{} stands under [{key}]; move it above the first table, or call it something else",
            stray.key
        ))),
        None => Ok(entries),
    }
}

fn template(item: &Item, text: &str) -> Result<String, Error> {
    check_references(text).map(|()| text.into()).map_err(|cause| item.invalid(cause))
}
