#![cfg(test)]

use std::path::Path;

use hearth_nodefile::ServiceFile;
use serde_json::json;

#[test]
fn version_one_reads_whole() {
    let ServiceFile { name, mut service, .. } =
        ServiceFile::load("golden/service-1.toml".as_ref(), "golden".as_ref()).unwrap();
    let hosts = service.secrets.remove(&"hosts".parse().unwrap()).unwrap();
    assert_eq!(
        (name.as_str(), &hosts.0[..]),
        ("web", &include_bytes!("../golden/hosts-1.toml")[..])
    );
    let expected = json!({
        "command": ["/usr/bin/web", "--root", "$(HEARTH_DATA_DIR)", " a b "],
        "environment": {"MODE": "1.10"},
        "user": "www-data:33",
        "role": "front",
        "selector": "zone in (a)",
        "files": {"web.conf": "listen $(HEARTH_NODE_ADDRESS)\n"},
        "secrets": {"password": "aHVudGVyMiA="},
        "reload_signal": "SIGHUP",
        "certificate_lifetime": "1h",
        "batch": 2,
        "healthy_after": "30s",
        "stop_timeout": "1m",
    });
    assert_eq!(serde_json::to_value(service).unwrap(), expected);
}

#[test]
fn an_error_names_its_cause_and_no_secret() {
    let good = "name = 'a'\ncommand = ['b']\nrole = 'c'\n";
    let large = format!("{good}[secrets]\nkey = '{}'", "hunter2".repeat(20_000));
    for (file, cause) in [
        ("name = 'a'\ncommand = ['b']".into(), "neither a role nor a selector"),
        ("name = 'a'\ncommand = 'b hunter2'".into(), "line 2: no shell splits"),
        ("name = 'a'\ncommand = []\nrole = 'c'".into(), "names no program"),
        (format!("{good}selecter = ''"), "did you mean selector?"),
        (format!("{good}batch = 0"), "batch is from 1"),
        (format!("{good}reload_signal = 'KILL'"), "use one of: SIGHUP"),
        (format!("{good}certificate_lifetime = '1s'"), "at least 5s"),
        (format!("{good}[environment]\nuser = 'hunter2'"), "line 5: user stands under"),
        (format!("{good}[environment]\n'A=hunter2' = ''"), "cannot name a variable"),
        (format!("{good}[environment]\nA = '$(HEARTH_IP)'"), "HEARTH_NODE_ADDRESS"),
        (format!("{good}[files]\n'../a' = ''"), "not a file's name"),
        (format!("{good}[files]\n'key.pem' = ''"), "Hearth itself writes"),
        (format!("{good}[secrets]\na.pem = 'hunter2'"), "needs quotes"),
        (format!("{good}[secrets]\na = {{ file = 'absent' }}"), "there is no file"),
        (large, "at most 128 KiB"),
        (format!("{good}version = 2"), "upgrade Hearth"),
    ] {
        let error = ServiceFile::parse(file.as_bytes(), Path::new("")).err().unwrap().to_string();
        assert!(error.contains(cause) && !error.contains("hunter2"), "{cause}: {error}");
    }
}

#[test]
fn a_limit_is_checked_before_the_next_file_is_read() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("large"), vec![b'x'; 1_000_000]).unwrap();
    std::fs::write(dir.path().join("quarter"), vec![b'x'; 32 << 10]).unwrap();
    for table in ["files", "secrets"] {
        for (source, count, cause) in [
            ("absent", 2000, format!("line 4: {table}: a service has at most 256 each")),
            ("large", 255, "line 5: f0: a service's command".into()),
            ("quarter", 255, "line 9: f4: a service's command".into()),
        ] {
            let entries: String =
                (0..count).map(|n| format!("f{n} = {{ file = '{source}' }}\n")).collect();
            let file = format!(
                "name = 'a'\ncommand = ['b']\nrole = 'c'\n[{table}]\n{entries}last = {{ file = 'absent' }}"
            );
            let error = ServiceFile::parse(file.as_bytes(), dir.path()).err().unwrap().to_string();
            assert!(error.starts_with(&cause), "{cause}: {error}");
        }
    }
}

#[test]
fn an_error_about_a_huge_path_is_short_and_keeps_its_cause() {
    // The token slides across the place of the cut.
    for length in 490..520 {
        let path = format!("{}abcdef.0123456789abcdef{}", "é".repeat(length), "é".repeat(5000));
        let file = format!("name = 'a'\ncommand = ['b']\n[files]\na = {{ file = '{path}' }}");
        let error = ServiceFile::parse(file.as_bytes(), Path::new("")).err().unwrap().to_string();
        assert!(error.len() < 2100 && !error.contains("abcdef.0"), "{error}");
        assert!(error.starts_with("line 4: cannot read") && error.contains("too long"), "{error}");
    }
}

const SHIPPING: &str = include_str!("../golden/service-1-shipping.toml");

fn parse(file: &str) -> Result<hearth_model::service::Service, String> {
    ServiceFile::parse(file.as_bytes(), Path::new(""))
        .map(|file| file.service)
        .map_err(|error| error.to_string())
}

#[test]
fn the_later_keys_read_whole() {
    let service = serde_json::to_value(parse(SHIPPING).unwrap()).unwrap();
    let expected = json!({
        "command": [],
        "artifact": "till:1.4",
        "image": "base:1",
        "canary": "ring in (first)",
        "on_failure": "roll-back",
        "key_type": "p256",
        "uses": ["db"],
        "probe": {"check": {"http": "http://$(HEARTH_NODE_ADDRESS):8080/ready"}, "interval": "2s", "timeout": "1s", "failures": 5, "grace": "1m"},
        "limits": {"memory": 256 << 20, "millicores": 500, "processes": 100},
        "overrides": [{"selector": "site in (shop-a)", "environment": {"STORE": "a"}, "files": {"motd": "$(HEARTH_ARTIFACT_DIR)"}, "secrets": {"pin": "MTIzNA=="}}],
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&service[key], value, "{key}"));
}

#[test]
fn a_service_that_is_shown_reads_as_it_was_but_for_its_secrets() {
    let job = "name = 'a'\ncommand = ['b']\nrole = 'c'\nschedule = '30 3 * * *'\ntime_zone = 'Asia/Tokyo'\ndeadline = '1h'\nbatch = 2";
    for file in [SHIPPING.replace("secrets = ", "# "), job.into()] {
        let service = parse(&file).unwrap();
        assert!(
            parse(&ServiceFile::render(&"a".parse().unwrap(), &service, false)).unwrap() == service
        );
    }
    let shown = ServiceFile::render(&"a".parse().unwrap(), &parse(SHIPPING).unwrap(), false);
    assert!(
        !shown.contains("1234") && parse(&shown).err().unwrap().contains("override-1/secrets/pin")
    );
}

#[test]
fn names_that_were_free_before_the_later_keys_stay_free() {
    let file = "name = 'a'\ncommand = ['b']\nrole = 'c'\nfiles = { peers = '' }\nenvironment = { image = 'x', HEARTH_ARTIFACT_DIR = 'y' }";
    assert_eq!(parse(file).unwrap().level(), 0);
    assert!(
        parse(&format!("{file}\nuses = 'db'"))
            .err()
            .unwrap()
            .contains("Hearth itself writes peers")
    );
    assert!(
        parse(&format!("{file}\nartifact = 'a'")).err().unwrap().contains("Hearth itself sets")
    );
}

#[test]
fn an_error_in_a_later_key_names_its_cause() {
    for (more, cause) in [
        ("[probe]\ninterval = '1s'", "exactly one of http, tcp and command"),
        ("[probe]\ntcp = 80\nhttp = 'http://a/'", "exactly one of"),
        ("[probe]\nhttp = 'localhost:80'", "is a URL"),
        ("[probe]\ntcp = 'db'", "HOST:PORT"),
        ("[probe]\ntcp = 80\ncanary = 'a'", "it belongs above the first table"),
        ("memory = '1GiB'", "it belongs under [limits]"),
        ("[limits]\nmemory = 256", "give a unit"),
        ("[limits]\ncpu = 'half'", "such as 0.5"),
        ("schedule = '3:30'", "is not a schedule"),
        ("time_zone = 'UTC'", "add a schedule"),
        ("schedule = 'once'\n[probe]\ntcp = 80", "has no probe"),
        ("on_failure = 'undo'", "halt, roll-back"),
        ("environment = { A = '$(HEARTH_ARTIFACT_DIR)' }", "needs an artifact"),
        ("[[override]]\nenvironment = { A = 'b' }", "selector"),
        ("[[override]]\nselector = 'a'\nfiles = { 'ca.pem' = '' }", "Hearth itself writes"),
    ] {
        let error =
            parse(&format!("name = 'a'\ncommand = ['b']\nrole = 'c'\n{more}")).err().unwrap();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}
