//! `hearthd.service`: the one that `enroll` writes, and what any such unit and its drop-ins start.
//!
//! An INI parser would not do: systemd adds up repeated keys, empties a list with `KEY=`, and has its own quoting.

use hearth_model::Invalid;

const TEMPLATE: &str = include_str!("../../../../../packaging/hearthd.service");
/// The first line of a unit that `enroll` wrote. It ends in the digest of the rest, so an edit shows.
const MARK: &str =
    "# Written by `ctl enroll`, which replaces it unless it has been edited. SHA-256: ";
/// Of the unit that 0.1.0 wrote, which has no such line.
const UNMARKED_DIGEST: &str = "2374ffcf13d858664381eeefdb0faa0884e86b1fcdee59412e7ff4bb3fbcc073";

/// Where `enroll` puts the program, and where the template has it.
pub const OWN_PROGRAM: &str = "/usr/local/bin/hearthd";

pub fn write(program: &str) -> String {
    let unit = TEMPLATE.replace(OWN_PROGRAM, program);
    format!("{MARK}{}\n{unit}", hearth_pki::sha256_hex(unit.as_bytes()))
}

/// Whether it is just as some release of `enroll` wrote it.
pub fn is_unedited(unit: &str) -> bool {
    let marked = unit.strip_prefix(MARK).and_then(|rest| rest.split_once('\n'));
    let (digest, rest) = marked.unwrap_or((UNMARKED_DIGEST, unit));
    hearth_pki::sha256_hex(rest.as_bytes()) == digest
}

/// The settings that say how the daemon is started. Escapes, `%` and `$` are left as they are written.
#[derive(Default)]
pub struct Service {
    pub command: Vec<Word>,
    /// Each is `KEY=VALUE`.
    pub environment: Vec<Word>,
    pub environment_files: Vec<Word>,
}

pub struct Word {
    pub text: String,
    /// The file that has it.
    pub file: String,
}

impl Service {
    /// Takes in the unit, and then each of its drop-ins in order.
    pub fn read(&mut self, file: &str, text: &str) {
        let (mut is_service, mut line) = (false, String::new());
        let parts = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        for part in parts.filter(|part| !part.starts_with(['#', ';'])).chain([""]) {
            if let Some(start) = part.strip_suffix('\\') {
                line.extend([start, " "]);
                continue;
            }
            let whole = std::mem::take(&mut line) + part;
            if whole.starts_with('[') {
                is_service = whole == "[Service]";
            } else if let Some((key, value)) = whole.split_once('=').filter(|_| is_service) {
                self.assign(file, key.trim(), value.trim());
            }
        }
    }

    fn assign(&mut self, file: &str, key: &str, value: &str) {
        let (list, words) = match key {
            "ExecStart" => {
                (&mut self.command, split(value.trim_start_matches(['-', '@', ':', '+', '!'])))
            }
            "Environment" => (&mut self.environment, split(value)),
            "EnvironmentFile" => {
                (&mut self.environment_files, vec![value.trim_start_matches('-').into()])
            }
            _ => return,
        };
        if value.is_empty() {
            list.clear();
        } else {
            list.extend(words.into_iter().map(|text| Word { text, file: file.into() }));
        }
    }
}

impl Word {
    /// Refuses a word that systemd would expand, since what it becomes is not known here.
    pub fn literal(&self) -> Result<&str, Invalid> {
        if self.text.contains(['\\', '%', '$', '*', '?']) {
            return Err(Invalid::new(format!(
                "{} has `{}`, which only systemd can expand; write the full value, or set the variable in /etc/default/hearthd",
                self.file, self.text
            )));
        }
        Ok(&self.text)
    }
}

fn split(value: &str) -> Vec<String> {
    let (mut words, mut quote, mut characters) = (vec![String::new()], None, value.chars());
    while let (Some(c), Some(word)) = (characters.next(), words.last_mut()) {
        match (c, quote) {
            ('\\', _) => word.extend([c].into_iter().chain(characters.next())),
            ('"' | '\'', None) => quote = Some(c),
            (' ' | '\t', None) => words.push(String::new()),
            _ if quote == Some(c) => quote = None,
            _ => word.push(c),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_units() {
        let drop_in = "[Service]\nExecStart=\nExecStart=-/bin/hearthd \\\n run 'a b'\nEnvironment=\"A=1 2\" B=\\n\n";
        hearth_fuzz::fuzz(&[TEMPLATE, drop_in], |bytes| {
            let mut service = Service::default();
            service.read("unit", &String::from_utf8_lossy(bytes));
            let words = service.command.iter().chain(&service.environment);
            for text in
                words.filter_map(|word| word.literal().ok()).filter(|text| !text.contains('"'))
            {
                assert_eq!(split(&format!("\"{text}\"")), [text]);
            }
            !service.command.is_empty()
        });
    }
}
