//! The service file, and the files that it names, read into the model's [`Service`].

use std::path::Path;

use hearth_model::service::{
    Check, Job, Limits, MAX_OVERRIDES, Override, Probe, Secret, Service, check_count,
    check_references, check_size, check_variable,
};
use hearth_model::{FileName, Invalid, ServiceName, parse_duration};

use crate::Error;
use crate::document::{self, Fields, Item};

const KEYS: &[&str] = &[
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
];
/// No variable, file or secret may have one of these names. The later keys' names were free in release 0.1.0.
const RESERVED: &[&str] = KEYS.split_at(14).0;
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
        let fields = root.fields(KEYS, home)?;
        let name = fields.require("name", "write name = \"web\"")?.parse()?;
        let hint = "write command = [\"program\", \"argument\"]";
        let words = match fields.get("image") {
            Some(_) => fields.get("command"),
            None => Some(fields.require("command", hint)?),
        };
        let mut service = Service::new(words.map(command).transpose()?.unwrap_or_default());
        service.user = fields.get("user").map(Item::parse).transpose()?;
        service.role = fields.get("role").map(Item::parse).transpose()?;
        service.selector = fields.get("selector").map(Item::parse).transpose()?;
        service.reload_signal = convert(&fields, "reload_signal", |name| {
            format!("SIG{}", name.to_uppercase().trim_start_matches("SIG")).parse()
        })?;
        service.batch = convert(&fields, "batch", |count| {
            count.parse().map_err(|_| Invalid::new("write a number of nodes, such as 2"))
        })?;
        for (key, field) in [
            ("certificate_lifetime", &mut service.certificate_lifetime),
            ("healthy_after", &mut service.healthy_after),
            ("stop_timeout", &mut service.stop_timeout),
        ] {
            *field = convert(&fields, key, parse_duration)?.unwrap_or(*field);
        }
        service.artifact = fields.get("artifact").map(Item::parse).transpose()?;
        service.image = fields.get("image").map(Item::parse).transpose()?;
        service.canary = fields.get("canary").map(Item::parse).transpose()?;
        service.on_failure = convert(&fields, "on_failure", str::parse)?.unwrap_or_default();
        service.key_type =
            convert(&fields, "key_type", |name| name.to_lowercase().replace('-', "").parse())?
                .unwrap_or_default();
        service.uses = fields.list("uses")?.into_iter().collect();
        service.job = job(&fields)?;
        service.probe = fields.get("probe").map(probe).transpose()?;
        service.limits = fields.get("limits").map(limits).transpose()?.unwrap_or_default();

        let mut reader = Reader { dir, bytes: 0 };
        let Override { environment, files, secrets, .. } =
            reader.settings(&fields, Override::new(Default::default()))?;
        (service.environment, service.files, service.secrets) = (environment, files, secrets);
        for (count, item) in
            fields.get("override").iter().flat_map(|all| all.elements()).enumerate()
        {
            if count == MAX_OVERRIDES {
                return Err(
                    item.error(format_args!("a service has at most {MAX_OVERRIDES} overrides"))
                );
            }
            let fields = item.fields(OVERRIDE_KEYS, home)?;
            let selector =
                fields.require("selector", "write selector = \"site=shop-a\"")?.parse()?;
            service.overrides.push(reader.settings(&fields, Override::new(selector))?);
        }
        service.check().map_err(|cause| Error { line: None, ..root.error(cause) })?;
        Ok(Self { name, service })
    }
}

/// Reads variables, files and secrets.
struct Reader<'a> {
    dir: &'a Path,
    /// A short service file can name many large files, so the reading stops as soon as they are too much.
    bytes: usize,
}

impl Reader<'_> {
    fn settings(&mut self, fields: &Fields, mut into: Override) -> Result<Override, Error> {
        let (environment, files) = (table(fields, "environment")?, table(fields, "files")?);
        let secrets = table(fields, "secrets")?;
        for entry in environment {
            check_variable(entry.key).map_err(|cause| entry.error(cause))?;
            into.environment.insert(entry.key.into(), template(&entry, entry.verbatim()?)?);
        }
        for entry in files {
            let (name, contents) = self.file(&entry)?;
            let text = std::str::from_utf8(&contents.0).map_err(|_| {
                entry.invalid(Invalid::new("this is not UTF-8 text; put it under [secrets]"))
            })?;
            into.files.insert(name, template(&entry, text)?);
        }
        for entry in secrets {
            into.secrets.extend([self.file(&entry)?]);
        }
        Ok(into)
    }

    fn file(&mut self, entry: &Item) -> Result<(FileName, Secret), Error> {
        let (name, contents) = file(entry, self.dir)?;
        self.bytes += contents.0.len();
        check_size(self.bytes).map_err(|cause| entry.invalid(cause))?;
        Ok((name, contents))
    }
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

/// `NAME = "contents"`, or `NAME = { file = "path" }`.
fn file(entry: &Item, dir: &Path) -> Result<(FileName, Secret), Error> {
    let name = entry.key.parse().map_err(|cause| entry.error(cause))?;
    if !entry.is_table() {
        return Ok((name, entry.verbatim()?.as_bytes().to_vec().into()));
    }
    let path = match entry.entries()?.as_slice() {
        [only] if only.key == "file" => dir.join(only.verbatim()?),
        _ => {
            return Err(entry.error(format_args!(
                "write {0} = \"contents\" or {0} = {{ file = \"path\" }}; a name with a dot needs quotes",
                entry.shown_key()
            )));
        }
    };
    match hearth_files::read(&path).map_err(|error| entry.error(error))? {
        Some(contents) => Ok((name, Secret(contents))),
        None => Err(entry.error(format_args!("there is no file {}", path.display()))),
    }
}
