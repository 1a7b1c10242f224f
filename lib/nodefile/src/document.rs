//! A TOML document whose values remember their lines.
//!
//! Serde is not used, because its errors quote the value that they refuse, and that may be a secret.

use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use hearth_model::{Invalid, closest, printable};
use toml::de::{DeTable, DeValue};
use zeroize::Zeroizing;

use crate::Error;
use crate::error::Errors;

/// Reads a file for `parse`, and puts its path into the error.
pub(crate) fn load<T>(
    path: &Path,
    what: &str,
    parse: impl Fn(&[u8]) -> Result<T, Error>,
) -> Result<T, Error> {
    parse_file(path, hearth_files::read(path), what, parse)
}

pub(crate) fn parse_file<T>(
    path: &Path,
    read: Result<Option<Zeroizing<Vec<u8>>>, hearth_files::Error>,
    what: &str,
    parse: impl Fn(&[u8]) -> Result<T, Error>,
) -> Result<T, Error> {
    let unreadable = |message| Error { path: None, line: None, message };
    let contents = read
        .map_err(|error| unreadable(error.to_string()))?
        .ok_or_else(|| unreadable(format!("there is no {what} at {}", path.display())))?;
    parse(&contents).map_err(|error| Error { path: Some(path.into()), ..error })
}

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark, as Windows saves it.
pub(crate) fn decode(bytes: &[u8]) -> Result<Zeroizing<String>, Error> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = Zeroizing::new(text.into_owned());
    if is_malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let message = "this is not UTF-8 text; save the file as UTF-8".into();
        return Err(Error { path: None, line: Some(line_after(before.as_bytes())), message });
    }
    // The decoder takes one byte-order mark away. A file that was converted can have two.
    Ok(Zeroizing::new(
        text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"),
    ))
}

pub(crate) fn parse(text: &str) -> Result<DeValue<'_>, Error> {
    DeTable::parse(text).map(|table| DeValue::Table(table.into_inner())).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start.min(text.len()));
        let number = line_after(&text.as_bytes()[..offset]);
        let line = text.lines().nth(number - 1).unwrap_or_default();
        let message = format!(
            "this is not TOML ({}); {}",
            error.message().trim(),
            syntax_hint(line, error.message())
        );
        Error { path: None, line: Some(number), message }
    })
}

fn syntax_hint(line: &str, message: &str) -> &'static str {
    let key = line.split('=').next().unwrap_or_default();
    if message.contains("duplicate") {
        "give each key and each table once"
    } else if line.contains(['“', '”', '‘', '’']) {
        "replace the curly quotes with straight ones (\")"
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        "replace the non-breaking spaces with plain ones"
    } else if key.contains('/') && !key.contains('"') {
        "put a key that has '/' in quotes: \"example.com/zone\" = \"a\""
    } else {
        "write KEY = \"value\" on one line, with text in double quotes"
    }
}

fn line_after(before: &[u8]) -> usize {
    before.iter().filter(|byte| **byte == b'\n').count() + 1
}

/// A value, with the key that it stands under.
#[derive(Clone)]
pub(crate) struct Item<'a> {
    text: &'a str,
    pub(crate) key: &'a str,
    value: &'a DeValue<'a>,
    span: Range<usize>,
}

impl<'a> Item<'a> {
    pub(crate) fn root(text: &'a str, value: &'a DeValue<'a>) -> Self {
        Self { text, key: "", value, span: 0..0 }
    }

    /// To be called before the keys are checked: a newer file may have keys that this release does not know.
    pub(crate) fn check_version(&self, what: &str) -> Result<(), Error> {
        match self.entries()?.iter().find(|entry| entry.key == "version") {
            Some(version) if version.scalar()? != "1" => Err(version.error(format_args!(
                "this release reads only version 1 of {what}; upgrade Hearth"
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn error(&self, message: impl Display) -> Error {
        let line = line_after(&self.text.as_bytes()[..self.span.start]);
        Error { path: None, line: Some(line), message: message.to_string() }
    }

    pub(crate) fn invalid(&self, cause: Invalid) -> Error {
        self.error(format_args!("{}: {cause}", self.shown_key()))
    }

    pub(crate) fn is_table(&self) -> bool {
        self.value.is_table()
    }

    /// A table's items, in the file's order.
    pub(crate) fn entries(&self) -> Result<Vec<Self>, Error> {
        let key = self.shown_key();
        let table = (self.value.as_table()).ok_or_else(|| {
            self.error(format_args!(
                "{key} must be a table; write its name in [brackets] on a line of its own"
            ))
        })?;
        let mut entries: Vec<_> = (table.iter())
            .map(|(key, value)| Self {
                text: self.text,
                key: key.get_ref(),
                value: value.get_ref(),
                span: value.span(),
            })
            .collect();
        entries.sort_by_key(|entry| entry.span.start);
        Ok(entries)
    }

    /// A table that may have only the `known` keys. `home` says where a stray key belongs.
    pub(crate) fn fields(
        &self,
        known: &[&str],
        home: fn(&str) -> Option<&'static str>,
    ) -> Result<Fields<'a>, Error> {
        Errors::first_of(|errors| self.known_fields(known, home, errors))
    }

    /// Likewise, and goes on past the stray keys.
    pub(crate) fn known_fields(
        &self,
        known: &[&str],
        home: fn(&str) -> Option<&'static str>,
        errors: &mut Errors,
    ) -> Option<Fields<'a>> {
        if errors.is_full() {
            return None;
        }
        let entries = errors.ok(self.entries())?;
        for stray in entries.iter().filter(|entry| !known.contains(&entry.key)).take(Errors::MOST) {
            let hint = match (home(stray.key), closest(stray.key, known)) {
                (Some(home), _) => format!("it belongs {home}"),
                (_, Some(meant)) => format!("did you mean {meant}?"),
                _ => format!("the keys here are {}", known.join(", ")),
            };
            errors.add(stray.error(format_args!("unknown key {}; {hint}", stray.shown_key())));
        }
        Some(Fields { table: self.clone(), entries })
    }

    /// Where it begins in the text.
    pub(crate) fn offset(&self) -> usize {
        self.span.start
    }

    /// A string without the space round it, or any other plain value just as it is written, so that
    /// `1.10` does not become `1.1`.
    pub(crate) fn scalar(&self) -> Result<&'a str, Error> {
        match self.value {
            DeValue::String(text) => Ok(text.trim()),
            DeValue::Array(_) | DeValue::Table(_) => Err(self
                .error(format_args!("{0} takes one value; write {0} = \"…\"", self.shown_key()))),
            _ => Ok(&self.text[self.span.clone()]),
        }
    }

    /// Like [`Self::scalar`], with a string's spaces.
    pub(crate) fn verbatim(&self) -> Result<&'a str, Error> {
        self.value.as_str().map_or_else(|| self.scalar(), Ok)
    }

    pub(crate) fn flag(&self) -> Result<bool, Error> {
        self.scalar()?.parse().map_err(|_| self.invalid(Invalid::new("write true or false")))
    }

    pub(crate) fn is_array(&self) -> bool {
        self.value.is_array()
    }

    /// An array's elements. A lone value counts as a list of one.
    pub(crate) fn elements(&self) -> Vec<Self> {
        match self.value.as_array() {
            Some(array) => (array.iter())
                .map(|one| Self { value: one.get_ref(), span: one.span(), ..*self })
                .collect(),
            None => vec![self.clone()],
        }
    }

    pub(crate) fn parse<T: FromStr<Err = Invalid>>(&self) -> Result<T, Error> {
        self.scalar()?.parse().map_err(|cause| self.invalid(cause))
    }

    pub(crate) fn parse_list<T: FromStr<Err = Invalid>>(&self) -> Result<Vec<T>, Error> {
        self.elements().iter().map(Self::parse).collect()
    }

    pub(crate) fn shown_key(&self) -> String {
        printable(&self.key[..self.key.floor_char_boundary(80)])
    }
}

pub(crate) struct Fields<'a> {
    table: Item<'a>,
    pub(crate) entries: Vec<Item<'a>>,
}

impl<'a> Fields<'a> {
    pub(crate) fn get(&self, key: &str) -> Option<&Item<'a>> {
        self.entries.iter().find(|entry| entry.key == key)
    }

    /// `None` if the key is not there, or its value is wrong.
    pub(crate) fn read<T>(
        &self,
        key: &str,
        errors: &mut Errors,
        read: impl FnOnce(&Item<'a>) -> Result<T, Error>,
    ) -> Option<T> {
        errors.ok(read(self.get(key)?))
    }

    pub(crate) fn list<T: FromStr<Err = Invalid>>(&self, key: &str) -> Result<Vec<T>, Error> {
        self.get(key).map_or(Ok(Vec::new()), Item::parse_list)
    }

    pub(crate) fn require(&self, key: &str, hint: &str) -> Result<&Item<'a>, Error> {
        self.get(key).ok_or_else(|| match self.table.key {
            "" => self.table.error(format_args!("the file has no {key}; {hint}")),
            table => self.table.error(format_args!("[{table}] has no {key}; {hint}")),
        })
    }
}
