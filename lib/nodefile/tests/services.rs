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
