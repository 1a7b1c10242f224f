//! A file such as `/etc/default/hearthd`, read as systemd reads an `EnvironmentFile=`.
//!
//! It looks like a shell script and is none: a value may have spaces without quotes, `#` starts a comment
//! only at the start of a line, and nothing is expanded or run. systemd.exec(5) has the rules.
//! On a machine with no systemd a shell does read the file, so `export` is fine there.
//!
//! It is written here because the dotenv crates follow the shell, and none can change one line and keep the rest.

use std::ops::Range;

use hearth_model::Invalid;

/// The characters that a backslash escapes in double quotes.
const ESCAPED: &[u8] = b"\"\\`$";
/// Before this version of systemd, a comment that ends in a backslash takes in the next line.
const ONE_LINE_COMMENTS: u32 = 254;

pub struct EnvironmentFile {
    /// A comment need not be UTF-8, and is kept as it is.
    bytes: Vec<u8>,
    systemd_version: Option<u32>,
    assignments: Vec<Assignment>,
}

struct Assignment {
    key: String,
    value: String,
    place: Range<usize>,
}

impl EnvironmentFile {
    /// Refuses what makes systemd pass over the whole file.
    pub fn parse(bytes: Vec<u8>, systemd_version: Option<u32>) -> Result<Self, Invalid> {
        if bytes.contains(&0) {
            return Err(Invalid::new(
                "the file has a zero byte, so systemd ignores the file; save the file as UTF-8",
            ));
        }
        let (mut reader, mut assignments) = (Reader { bytes: &bytes, at: 0 }, Vec::new());
        while let Some(first) = reader.next() {
            let start = reader.at - 1;
            match first {
                b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'#' | b';' => {
                    reader.skip_comment(systemd_version.is_some_and(|own| own < ONE_LINE_COMMENTS));
                    continue;
                }
                _ => while reader.next_in_line_if(|byte| byte != b'=').is_some() {},
            }
            let key = bytes[start..reader.at].to_vec();
            if reader.next_in_line().is_none() {
                continue;
            }
            let (Ok(key), Ok(value)) = (String::from_utf8(key), String::from_utf8(reader.value()))
            else {
                let line = line_of(&bytes, start);
                return Err(Invalid::new(format!(
                    "line {line} is not UTF-8, so systemd ignores the whole file"
                )));
            };
            let exported = key.strip_prefix("export ").filter(|_| systemd_version.is_none());
            let key = exported.unwrap_or(&key).trim_matches([' ', '\t']).into();
            assignments.push(Assignment { key, value, place: start..reader.at });
        }
        Ok(Self { bytes, systemd_version, assignments })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// In order, so a later one replaces an earlier one.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_name = |key: &str| {
            !key.starts_with(|c: char| c.is_ascii_digit())
                && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        let valid = self.assignments.iter().filter(move |one| is_name(&one.key));
        valid.map(|one| (one.key.as_str(), one.value.as_str()))
    }

    /// Refuses a line that is meant to set this variable, and that would not give it the value read here.
    pub fn check_spelling(&self, key: &str) -> Result<(), Invalid> {
        let is_meant =
            |one: &&Assignment| one.key.rsplit([' ', '\t', '\u{feff}']).next() == Some(key);
        let Some(one) = self.assignments.iter().rfind(is_meant) else { return Ok(()) };
        let line = line_of(&self.bytes, one.place.start);
        if one.key != key {
            return Err(Invalid::new(format!(
                "systemd ignores line {line}; start the line with {key}=, with no `export` and no byte order mark"
            )));
        }
        let text = String::from_utf8_lossy(&self.bytes[one.place.clone()]).replace("\\$", "");
        let is_quoted = |quote| text.trim_end().ends_with(quote);
        let differs =
            !is_quoted('\'') && (text.contains('$') || !is_quoted('"') && text.contains(" #"));
        if self.systemd_version.is_none() && differs {
            return Err(Invalid::new(format!(
                "only a shell can work out line {line}; write the value out, with no `$` and no comment"
            )));
        }
        Ok(())
    }

    /// Gives a variable a value, and leaves every other byte as it is.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), Invalid> {
        let mut line = format!("{key}=\"").into_bytes();
        for byte in value.bytes() {
            line.extend(ESCAPED.contains(&byte).then_some(b'\\').into_iter().chain([byte]));
        }
        line.push(b'"');
        let old = &self.bytes[..];
        let candidates = match self.assignments.iter().rfind(|one| one.key == key) {
            Some(one) if one.value == value => return Ok(()),
            Some(one) => vec![[&old[..one.place.start], &line, &old[one.place.end..]].concat()],
            // The last line may lack its end, and a backslash there takes one more.
            None => {
                let end: &[u8] = if old.ends_with(b"\r\n") { b"\r\n" } else { b"\n" };
                let fewest = usize::from(!old.is_empty() && !old.ends_with(b"\n"));
                (fewest..=2).map(|count| [old, &end.repeat(count), &line, end].concat()).collect()
            }
        };
        let is_right = |new: &Self| {
            let is_other = |variable: &(&str, &str)| variable.0 != key;
            new.variables().filter(|variable| variable.0 == key).last() == Some((key, value))
                && new.variables().filter(is_other).eq(self.variables().filter(is_other))
        };
        let mut parsed =
            candidates.into_iter().filter_map(|new| Self::parse(new, self.systemd_version).ok());
        *self = parsed.find(is_right).ok_or_else(|| {
            let line = self.assignments.last().map_or(1, |last| line_of(old, last.place.start));
            Invalid::new(format!(
                "the quote in line {line} is never closed, so no line can be added; close the quote"
            ))
        })?;
        Ok(())
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl Reader<'_> {
    fn next(&mut self) -> Option<u8> {
        self.bytes.get(self.at).copied().inspect(|_| self.at += 1)
    }

    fn next_in_line(&mut self) -> Option<u8> {
        self.next_in_line_if(|_| true)
    }

    fn next_in_line_if(&mut self, is_wanted: impl Fn(u8) -> bool) -> Option<u8> {
        let byte = self.bytes.get(self.at).copied();
        byte.filter(|byte| !is_line_end(*byte) && is_wanted(*byte)).inspect(|_| self.at += 1)
    }

    fn skip_comment(&mut self, can_continue: bool) {
        while let Some(byte) = self.next_in_line() {
            if byte == b'\\' && can_continue {
                self.next();
            }
        }
    }

    /// Any number of quoted parts, and then perhaps a bare one, in which quotes mean nothing.
    fn value(&mut self) -> Vec<u8> {
        let mut value = Vec::new();
        while let Some(byte) = self.next_in_line() {
            match byte {
                b' ' | b'\t' => {}
                b'\'' => {
                    value.extend(std::iter::from_fn(|| self.next().filter(|byte| *byte != b'\'')))
                }
                b'"' => self.double_quoted(&mut value),
                _ => {
                    self.at -= 1;
                    self.bare(&mut value);
                }
            }
        }
        value
    }

    fn double_quoted(&mut self, value: &mut Vec<u8>) {
        while let Some(byte) = self.next().filter(|byte| *byte != b'"') {
            match (byte == b'\\').then(|| self.next()) {
                None => value.push(byte),
                Some(None | Some(b'\n')) => {}
                Some(Some(next)) if ESCAPED.contains(&next) => value.push(next),
                Some(Some(next)) => value.extend([byte, next]),
            }
        }
    }

    fn bare(&mut self, value: &mut Vec<u8>) {
        let mut without_trailing_space = value.len();
        while let Some(byte) = self.next_in_line() {
            match byte {
                b'\\' => value.extend(self.next().filter(|next| !is_line_end(*next))),
                _ => value.push(byte),
            }
            if !matches!(byte, b' ' | b'\t') {
                without_trailing_space = value.len();
            }
        }
        value.truncate(without_trailing_space);
    }
}

fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

fn line_of(bytes: &[u8], offset: usize) -> usize {
    bytes[..offset].split(|byte| *byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::process::Command;

    use super::*;

    fn parse(bytes: impl AsRef<[u8]>) -> EnvironmentFile {
        EnvironmentFile::parse(bytes.as_ref().into(), Some(257)).unwrap()
    }

    #[test]
    fn values_are_what_systemd_makes_of_them() {
        for (text, value) in [
            ("A=/var/lib/node 2\n", "/var/lib/node 2"),
            ("  A = x y \t\r\n", "x y"),
            ("A=$(reboot) `id` $HOME; ~ # all text", "$(reboot) `id` $HOME; ~ # all text"),
            ("A='x \\' \"\\\"\\$\\n\" it's", "x \\\"$\\nit's"),
            ("A=x \\\n y\\ \n", "x  y "),
            ("A=\"x\\\ny\nz\"", "xy\nz"),
            ("A=1\n#A=2\n ;A=3\nno value\nA=4\nexport A=5", "4"),
            ("A=1\nA=\n", ""),
        ] {
            assert_eq!(parse(text).variables().last(), Some(("A", value)), "{text:?}");
        }
        let after_comment = |version| {
            EnvironmentFile::parse(b"# caf\xe9 \\\nA=1".into(), Some(version))
                .unwrap()
                .variables()
                .count()
        };
        assert_eq!([252, 254].map(after_comment), [0, 1]);
    }

    #[test]
    fn what_systemd_would_silently_ignore_is_refused() {
        for (bytes, words) in [(&b"A\0=\0"[..], "zero byte"), (b"\nA=caf\xe9", "line 2")] {
            let error = EnvironmentFile::parse(bytes.into(), Some(257)).err().unwrap();
            assert!(error.to_string().contains(words), "{error}");
        }
        for text in ["export A=1", "\u{feff}A=1"] {
            assert!(parse(text).check_spelling("A").is_err(), "{text}");
        }
        assert!(parse("\u{feff}# mine\nexport A=1\nA=1\nexport BA=1").check_spelling("A").is_ok());
    }

    #[test]
    fn setting_a_variable_changes_nothing_else() {
        for (before, after) in [
            (&b""[..], &b"A=\"x y\"\n"[..]),
            (b"# caf\xe9\r\n", b"# caf\xe9\r\nA=\"x y\"\r\n"),
            (b"B=1", b"B=1\nA=\"x y\"\n"),
            (b"B=1\\", b"B=1\\\n\nA=\"x y\"\n"),
            (b" A = 1\\\n2\r\nB='\nA=3\n'\n", b" A=\"x y\"\r\nB='\nA=3\n'\n"),
            (b"A=x y\n", b"A=x y\n"),
        ] {
            let mut file = parse(before);
            file.set("A", "x y").unwrap();
            assert_eq!(file.bytes().escape_ascii().to_string(), after.escape_ascii().to_string());
        }
        assert!(parse("\nB='1\n").set("A", "1").unwrap_err().to_string().contains("line 2"));
    }

    /// This generator reads files with systemd's own parser, and prints the variables for a shell. It also
    /// expands `$`, and passes over an empty value.
    #[test]
    fn random_files_are_read_and_written_as_systemd_itself_reads_them() {
        const GENERATOR: &str =
            "/usr/lib/systemd/user-environment-generators/30-systemd-environment-d-generator";
        const PIECES: [&str; 14] =
            ["a", "é", " ", "\t", "\n", "\r\n", "\\", "\\\n", "'", "\"", "`", "#", ";", "="];
        let version = Command::new("systemctl").arg("--version").output().unwrap().stdout;
        let version =
            String::from_utf8(version).unwrap().split(' ').nth(1).unwrap().parse().unwrap();
        let (dir, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        std::fs::create_dir(dir.path().join("environment.d")).unwrap();
        let mut noise =
            || -> String { (0..random.u8(..7)).map(|_| random.choice(PIECES).unwrap()).collect() };
        let mut expected = BTreeMap::new();
        for case in 0..500 {
            let text =
                format!("{}\nT{case}A={}\nT{case}B{}=b{}", noise(), noise(), noise(), noise());
            let mut file = EnvironmentFile::parse(text.into(), Some(version)).unwrap();
            let key = format!("T{case}{}", ["A", "C"][case % 2]);
            if case % 3 == 0 {
                // It fails after a quote that is never closed, and then changes nothing.
                drop(file.set(&key, &noise()));
            }
            std::fs::write(dir.path().join(format!("environment.d/{case}.conf")), file.bytes())
                .unwrap();
            let set =
                file.variables().filter(|(key, value)| key.starts_with('T') && !value.is_empty());
            expected.extend(set.map(|(key, value)| (key.to_owned(), value.to_owned())));
        }
        let mut generator = Command::new(GENERATOR);
        generator.env_clear().env("XDG_CONFIG_HOME", dir.path());
        let printed = String::from_utf8(generator.output().unwrap().stdout).unwrap();
        // It quotes a value as JSON would, and escapes a backquote too.
        let unquote = |value: &str| match value.starts_with('"') {
            true => serde_json::from_str(&value.replace("\\`", "`")).unwrap(),
            false => value.to_owned(),
        };
        let variables = printed.lines().filter_map(|variable| variable.split_once('='));
        let read: BTreeMap<_, String> = variables
            .map(|(key, value)| (key, unquote(value)))
            .filter(|(key, value)| key.starts_with('T') && !value.is_empty())
            .collect();
        assert!(read.len() > 400, "{printed}");
        for (key, value) in &expected {
            assert_eq!(read.get(key.as_str()), Some(value), "{key}");
        }
        assert_eq!(read.len(), expected.len());
    }

    #[test]
    fn fuzz_files() {
        let sample = "# note \\\nexport B=2\n A = x \\\n y\r\nC='a' \"b\\\"$\" c\n";
        hearth_fuzz::fuzz(&[sample], |bytes| {
            [None, Some(252), Some(257)].into_iter().all(|version| {
                let Ok(mut file) = EnvironmentFile::parse(bytes.into(), version) else {
                    return false;
                };
                drop(file.check_spelling("A"));
                // Whatever can be read can be written.
                if let Some((_, value)) = file.variables().last() {
                    parse("").set("A", value).unwrap();
                }
                match file.set("A", "new") {
                    Ok(()) => assert!(file.variables().any(|variable| variable == ("A", "new"))),
                    Err(_) => assert_eq!(file.bytes(), bytes),
                }
                true
            })
        });
    }
}
