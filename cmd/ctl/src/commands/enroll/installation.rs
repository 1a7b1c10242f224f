//! Which parts of Hearth a machine already has, and which of those parts `enroll` may replace.
//!
//! `enroll` owns the program and the unit only at the paths where it would put them itself. A package, a link or an
//! edit shows that they belong to someone else. Everything else is used unchanged.

use std::collections::BTreeMap;

use hearth_model::Invalid;

use super::environment_file::EnvironmentFile;
use super::ssh::Results;
use super::unit::{self, OWN_PROGRAM, Service};

const SETTINGS: &str = "/etc/default/hearthd";
const OWN_UNIT: &str = "/etc/systemd/system/hearthd.service";
/// `remote.sh` sends one byte more than this of a file.
const MAX_FILE_BYTES: usize = 64 << 10;

/// The variables that the steps on the machine depend on.
pub const NEEDED: [&str; 7] = [
    "HEARTH_STATE_DIR",
    "HEARTH_TPM",
    "HEARTH_ETCD",
    "HEARTH_LISTEN",
    "HEARTH_ADVERTISE",
    "PATH",
    "LD_LIBRARY_PATH",
];

/// What the step `survey` has found.
#[derive(Default)]
pub struct Survey {
    systemd_version: Option<u32>,
    /// Units and drop-ins are in systemd's order of precedence.
    files: Vec<(String, Vec<u8>)>,
    /// A `hearthd` that a package owns.
    packaged: Option<String>,
    /// Whether another program is in front of that one.
    is_shadowed: bool,
    /// Which of `enroll`'s own paths are links, or a package's.
    foreign: Vec<String>,
}

pub struct Installation {
    pub program: String,
    pub is_program_ours: bool,
    /// The unit to write, unless the machine has one of its own.
    pub unit: Option<String>,
    pub has_unit: bool,
    /// What the daemon will run with.
    pub variables: BTreeMap<String, String>,
    pub settings: Option<NewSettings>,
}

pub struct NewSettings {
    pub bytes: Vec<u8>,
    /// Of the file that they were made from.
    pub old_digest: String,
}

impl Survey {
    pub fn new(found: &Results) -> Result<Self, Invalid> {
        let mut survey = Self {
            systemd_version: found
                .get("systemd")
                .map(|version| version.parse().unwrap_or(u32::MAX)),
            files: Vec::new(),
            packaged: found.get("packaged").map(Into::into),
            is_shadowed: found.get("shadowed").is_some(),
            foreign: found.all("foreign").map(Into::into).collect(),
        };
        survey.add_files(found)?;
        Ok(survey)
    }

    pub fn add_files(&mut self, found: &Results) -> Result<(), Invalid> {
        if found.get("shown").is_none() {
            return Err(Invalid::new(
                "the machine's hearthd.service has more drop-ins than can be read",
            ));
        }
        for (hex, path) in found.all("file").filter_map(|file| file.split_once(' ')) {
            let bytes = data_encoding::HEXLOWER.decode(hex.as_bytes());
            let bytes = bytes.map_err(|_| Invalid::new(format!("{path} did not arrive whole")))?;
            if bytes.len() > MAX_FILE_BYTES {
                return Err(Invalid::new(format!("{path} is over {} KiB", MAX_FILE_BYTES >> 10)));
            }
            self.files.push((path.into(), bytes));
        }
        Ok(())
    }

    /// The files that the unit takes variables from, besides the usual one.
    pub fn other_environment_files(&self) -> Result<Vec<String>, Invalid> {
        let files = self.service()?.environment_files;
        let others = files.iter().filter(|file| file.text != SETTINGS);
        others.map(|file| file.literal().map(Into::into)).collect()
    }

    /// `settings` are the variables that the user has asked for.
    pub fn plan(&self, settings: &[(&str, String)]) -> Result<Installation, Invalid> {
        let service = self.service()?;
        let program = self.program(&service)?;
        let mut file = self.environment_file(SETTINGS)?;
        let old = file.bytes().to_vec();
        for (key, value) in settings {
            file.set(key, value).map_err(|cause| Invalid::new(format!("{SETTINGS}: {cause}")))?;
        }
        let variables = self.variables(&service, &file)?;
        if let Some((key, _)) =
            settings.iter().find(|(key, value)| variables.get(*key) != Some(value))
        {
            return Err(Invalid::new(format!(
                "hearthd.service does not take {key} from {SETTINGS}; run `systemctl cat hearthd` on the machine, and set {key} in only one place"
            )));
        }
        let old_digest = hearth_pki::sha256_hex(&old);
        Ok(Installation {
            is_program_ours: program == OWN_PROGRAM && self.is_ours(OWN_PROGRAM),
            program,
            unit: self.own_unit(),
            has_unit: self.units().next().is_some(),
            variables,
            settings: (file.bytes() != old)
                .then(|| NewSettings { bytes: file.bytes().into(), old_digest }),
        })
    }

    fn is_ours(&self, path: &str) -> bool {
        self.foreign.iter().all(|foreign| foreign != path)
    }

    fn units(&self) -> impl Iterator<Item = &(String, Vec<u8>)> {
        self.files.iter().filter(|(path, _)| path.ends_with("/hearthd.service"))
    }

    fn own_unit(&self) -> Option<String> {
        let is_free = self.units().next().is_none_or(|(path, bytes)| {
            path == OWN_UNIT
                && self.is_ours(path)
                && unit::is_unedited(&String::from_utf8_lossy(bytes))
        });
        is_free.then(|| unit::write(self.packaged.as_deref().unwrap_or(OWN_PROGRAM)))
    }

    /// The unit as it will be, with its drop-ins.
    fn service(&self) -> Result<Service, Invalid> {
        let mut service = Service::default();
        match (self.own_unit(), self.units().next()) {
            (None, Some((_, bytes))) if bytes.is_empty() => {
                return Err(Invalid::new(
                    "hearthd.service is masked on the machine; first run `systemctl unmask hearthd`",
                ));
            }
            (None, Some((path, bytes))) => service.read(path, &String::from_utf8_lossy(bytes)),
            (own, _) => service.read(OWN_UNIT, &own.unwrap_or_default()),
        }
        // They apply in the order of their names, and of two with one name only the first does.
        let mut drop_ins = BTreeMap::new();
        for (path, bytes) in &self.files {
            if let Some((_, name)) =
                path.rsplit_once("service.d/").filter(|_| path.ends_with(".conf"))
            {
                drop_ins.entry(name).or_insert((path, bytes));
            }
        }
        drop_ins
            .values()
            .for_each(|(path, bytes)| service.read(path, &String::from_utf8_lossy(bytes)));
        Ok(service)
    }

    fn program(&self, service: &Service) -> Result<String, Invalid> {
        // It may follow a wrapper, such as `nice`.
        let program =
            service.command.iter().find(|word| word.text.rsplit('/').next() == Some("hearthd"));
        let program = program.ok_or_else(|| {
            Invalid::new("hearthd.service starts no program named hearthd; run `systemctl cat hearthd` on the machine")
        })?;
        let program = match program.literal()? {
            "hearthd" => self.packaged.as_deref().unwrap_or(OWN_PROGRAM),
            path => path,
        };
        let Some(packaged) = self.packaged.as_deref() else { return Ok(program.into()) };
        let would_shadow = program == OWN_PROGRAM && self.is_ours(OWN_PROGRAM);
        let hides_unit = self.own_unit().is_some() && self.units().count() > 1;
        let in_front = [(self.is_shadowed, OWN_PROGRAM), (hides_unit, OWN_UNIT)];
        let in_front: Vec<_> = in_front.iter().filter(|one| one.0).map(|one| one.1).collect();
        if !in_front.is_empty() {
            return Err(Invalid::new(format!(
                "a package has installed {packaged}, and files of an earlier enrolment hide it; either remove the \
                 package, or check that the package is not older and run `rm {} && systemctl daemon-reload && systemctl reenable --now hearthd` on the machine",
                in_front.join(" ")
            )));
        }
        if would_shadow {
            return Err(Invalid::new(format!(
                "a package has installed {packaged}, but hearthd.service starts {OWN_PROGRAM}; run `systemctl cat hearthd` on the machine, and change that path"
            )));
        }
        Ok(program.into())
    }

    /// A file wins over `Environment=`, and a flag over both.
    fn variables(
        &self,
        service: &Service,
        settings: &EnvironmentFile,
    ) -> Result<BTreeMap<String, String>, Invalid> {
        let mut variables = BTreeMap::new();
        for word in &service.environment {
            if let Some((key, value)) =
                word.text.split_once('=').filter(|(key, _)| NEEDED.contains(key))
            {
                word.literal()?;
                variables.insert(key.to_owned(), value.to_owned());
            }
        }
        for path in service.environment_files.iter().map(|file| file.text.as_str()) {
            let other = (path != SETTINGS).then(|| self.environment_file(path)).transpose()?;
            let own = other.as_ref().unwrap_or(settings).variables();
            variables.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
        }
        for (index, word) in service.command.iter().enumerate() {
            // Such as `$OPTIONS`, which may have any flag.
            if word.text.starts_with('$') {
                word.literal()?;
            }
            let Some(flag) = word.text.strip_prefix("--") else { continue };
            let (name, attached) =
                flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            let key = format!("HEARTH_{}", name.to_uppercase().replace('-', "_"));
            if NEEDED.contains(&key.as_str()) || name == "name" {
                let value = match (attached, service.command.get(index + 1)) {
                    (None, Some(next)) => next.literal()?,
                    _ => word.literal().map(|_| attached.unwrap_or_default())?,
                };
                variables.insert(key, value.into());
            }
        }
        Ok(variables)
    }

    /// One that is absent is empty.
    fn environment_file(&self, path: &str) -> Result<EnvironmentFile, Invalid> {
        let bytes = self.files.iter().find(|file| file.0 == path).map(|file| file.1.clone());
        let parse = || {
            let file = EnvironmentFile::parse(bytes.unwrap_or_default(), self.systemd_version)?;
            let mut ours = NEEDED.iter().filter(|key| key.starts_with("HEARTH_"));
            ours.try_for_each(|key| file.check_spelling(key)).map(|()| file)
        };
        parse().map_err(|cause| Invalid::new(format!("{path}: {cause}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DROP_IN: &str = "/etc/systemd/system/hearthd.service.d/mine.conf";

    fn survey(files: &[(&str, &str)]) -> Survey {
        let files = files.iter().map(|(path, text)| ((*path).into(), text.as_bytes().into()));
        Survey { files: files.collect(), systemd_version: Some(257), ..Survey::default() }
    }

    #[test]
    fn with_no_systemd_the_settings_are_a_shells() {
        let with = |line| Survey { systemd_version: None, ..survey(&[(SETTINGS, line)]) };
        for line in ["export HEARTH_STATE_DIR=/srv/h", "HEARTH_STATE_DIR='/srv/h'"] {
            assert_eq!(with(line).plan(&[]).unwrap().variables["HEARTH_STATE_DIR"], "/srv/h");
        }
        for line in ["HEARTH_STATE_DIR=/srv/h # big", "HEARTH_STATE_DIR=\"$BASE/h\""] {
            refused(&with(line), "only a shell can work out line 1");
        }
    }

    /// An input is a report, a drop-in and the settings, with a NUL between them.
    #[test]
    fn fuzz_surveys() {
        let sample = format!(
            "hearth: shown yes\nhearth: systemd 257\nhearth: file 0a /etc/other\n\0\
            [Service]\nExecStart=\nExecStart=nice /usr/bin/hearthd run --listen=:1 --state-dir /a\nEnvironment=PATH=/b\n\
            EnvironmentFile=-/etc/other\n\0HEARTH_ETCD=/c\n#{OWN_UNIT}"
        );
        hearth_fuzz::fuzz(&[sample], |bytes| {
            let mut parts = bytes.splitn(3, |byte| *byte == 0);
            let report = String::from_utf8_lossy(parts.next().unwrap_or_default());
            let Ok(mut survey) = Survey::new(&Results::parse(&report)) else { return false };
            let files = [DROP_IN, SETTINGS].into_iter().zip(parts);
            survey.files.extend(files.map(|(path, bytes)| (path.into(), bytes.into())));
            drop(survey.other_environment_files());
            let Ok(plan) = survey.plan(&[("HEARTH_TPM", "none".into())]) else { return false };
            assert_eq!(plan.variables["HEARTH_TPM"], "none");
            true
        });
    }

    #[test]
    fn flags_from_a_variable_are_refused() {
        let unit = "[Service]\nExecStart=\nExecStart=/usr/bin/hearthd run $OPTIONS";
        refused(&survey(&[(DROP_IN, unit)]), "$OPTIONS");
    }

    #[track_caller]
    fn refused(survey: &Survey, words: &str) {
        let error = survey.plan(&[("HEARTH_TPM", "none".into())]).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }

    #[test]
    fn only_a_unit_that_is_as_enroll_wrote_it_is_replaced() {
        let (own, released) =
            (unit::write(OWN_PROGRAM), include_str!("golden/hearthd-0.1.0.service"));
        let is_replaced =
            |path, text: &str| survey(&[(path, text)]).plan(&[]).unwrap().unit.is_some();
        assert!(is_replaced(OWN_UNIT, &own) && is_replaced(OWN_UNIT, released));
        assert!(!is_replaced(OWN_UNIT, &own.replace("RestartSec=2", "RestartSec=9")));
        assert!(!is_replaced(OWN_UNIT, &format!("{released}# mine\n")));
        assert!(!is_replaced("/lib/systemd/system/hearthd.service", released));
        refused(&survey(&[(OWN_UNIT, "")]), "masked");
    }

    #[test]
    fn a_program_that_is_not_ours_is_used_and_never_hidden() {
        let uses = |survey: Survey| {
            survey.plan(&[]).map(|plan| (plan.program, plan.is_program_ours)).unwrap()
        };
        let packaged =
            |files| Survey { packaged: Some("/usr/bin/hearthd".into()), ..survey(files) };
        assert_eq!(uses(survey(&[])), (OWN_PROGRAM.into(), true));
        assert_eq!(uses(packaged(&[])), ("/usr/bin/hearthd".into(), false));
        assert!(!uses(Survey { foreign: vec![OWN_PROGRAM.into()], ..survey(&[]) }).1);
        let wrapped =
            [(DROP_IN, "[Service]\nExecStart=\nExecStart=-/bin/nice '/opt/a b/hearthd' run")];
        assert_eq!(uses(survey(&wrapped)), ("/opt/a b/hearthd".into(), false));

        refused(&Survey { is_shadowed: true, ..packaged(&[]) }, "rm /usr/local/bin/hearthd &&");
        let own = unit::write(OWN_PROGRAM);
        let both = [(OWN_UNIT, own.as_str()), ("/lib/systemd/system/hearthd.service", "[Unit]")];
        refused(&packaged(&both), "rm /etc/systemd/system/hearthd.service &&");
        refused(
            &packaged(&[(DROP_IN, "[Service]\nExecStart=\nExecStart=/usr/local/bin/hearthd run")]),
            "change that",
        );
        refused(
            &survey(&[(DROP_IN, "[Service]\nExecStart=\nExecStart=/opt/start")]),
            "no program named",
        );
    }

    #[test]
    fn variables_come_from_wherever_the_unit_takes_them() {
        let state_dir = |files: &[(&str, &str)]| {
            survey(files).plan(&[]).unwrap().variables["HEARTH_STATE_DIR"].clone()
        };
        let inline = "[Service]\r\nEnvironment=A=%h \\\r\n# note\r\n \"HEARTH_STATE_DIR=/a b\"\r\n";
        let settings = (SETTINGS, "HEARTH_STATE_DIR=/c d");
        assert_eq!(state_dir(&[(DROP_IN, inline)]), "/a b");
        assert_eq!(state_dir(&[(DROP_IN, inline), settings]), "/c d");
        let other = [
            (DROP_IN, "[Service]\nEnvironmentFile=-/etc/e f"),
            settings,
            ("/etc/e f", "HEARTH_STATE_DIR=/e"),
        ];
        assert_eq!(survey(&other).other_environment_files().unwrap(), ["/etc/e f"]);
        assert_eq!(state_dir(&other), "/e");
        let flag = "[Service]\nExecStart=\nExecStart=hearthd run --state-dir /g --tpm=auto";
        assert_eq!(state_dir(&[(DROP_IN, flag), settings]), "/g");
        let hidden = "/lib/systemd/system/hearthd.service.d/mine.conf";
        assert_eq!(state_dir(&[(DROP_IN, ""), (hidden, flag), settings]), "/c d");

        refused(&survey(&[(DROP_IN, flag)]), "does not take HEARTH_TPM");
        refused(
            &survey(&[(DROP_IN, "[Service]\nEnvironment=HEARTH_STATE_DIR=%S/a")]),
            "mine.conf has",
        );
        refused(
            &survey(&[(SETTINGS, "export HEARTH_STATE_DIR=/a")]),
            "hearthd: systemd ignores line 1",
        );
    }
}
