//! The service file, and the files that it names, read into the model's [`Service`].

use std::path::Path;

use hearth_model::service::{
    Secret, Service, check_count, check_references, check_size, check_variable,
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
];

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
        let fields = root.fields(KEYS, |_| None)?;
        let name = fields.require("name", "write name = \"web\"")?.parse()?;
        let hint = "write command = [\"program\", \"argument\"]";
        let mut service = Service::new(command(fields.require("command", hint)?)?);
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
        let (environment, files) = (table(&fields, "environment")?, table(&fields, "files")?);
        let secrets = table(&fields, "secrets")?;
        // A short service file can name many large files, so the reading stops as soon as they are too much.
        let mut bytes = 0;
        let mut read = |entry: &Item| -> Result<(FileName, Secret), Error> {
            let (name, contents) = file(entry, dir)?;
            bytes += contents.0.len();
            check_size(bytes).map_err(|cause| entry.invalid(cause))?;
            Ok((name, contents))
        };
        for entry in environment {
            check_variable(entry.key).map_err(|cause| entry.error(cause))?;
            service.environment.insert(entry.key.into(), template(&entry, entry.verbatim()?)?);
        }
        for entry in files {
            let (name, contents) = read(&entry)?;
            let text = std::str::from_utf8(&contents.0).map_err(|_| {
                entry.invalid(Invalid::new("this is not UTF-8 text; put it under [secrets]"))
            })?;
            service.files.insert(name, template(&entry, text)?);
        }
        for entry in secrets {
            service.secrets.extend([read(&entry)?]);
        }
        service.check().map_err(|cause| Error { line: None, ..root.error(cause) })?;
        Ok(Self { name, service })
    }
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
    match entries.iter().find(|entry| KEYS.contains(&entry.key) && !entry.is_table()) {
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
