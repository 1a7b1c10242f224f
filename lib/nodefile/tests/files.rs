#![cfg(test)]

use hearth_nodefile::{Host, Invitation, Network, NodeFile, Way};

const BOOTSTRAP: &str = include_str!("../golden/bootstrap-1.toml");
const REGISTER: &str = include_str!("../golden/register-1.toml");
const JWT: &str = include_str!("../golden/register-1-jwt.toml");
const POLICY: &str = include_str!("../golden/register-1-policy.toml");
const HOSTS: &str = include_str!("../golden/hosts-1.toml");
const INVITATION: &str = include_str!("../golden/invitation-1.toml");
const NETWORK: &str = include_str!("../golden/network-1.toml");
const SECRET: &str = "0123456789abcdef";

fn parse(text: impl AsRef<[u8]>) -> NodeFile {
    NodeFile::parse(text.as_ref()).unwrap()
}

#[test]
fn version_one_files_are_read_and_written_as_they_were() {
    for golden in [BOOTSTRAP, REGISTER, JWT, POLICY] {
        assert_eq!(*parse(golden).to_toml(), golden);
    }
    assert_eq!(Host::parse_all(HOSTS.as_bytes()).unwrap()[0].to_toml(), HOSTS);
    assert_eq!(*Invitation::parse(INVITATION.as_bytes()).unwrap().to_toml(), INVITATION);
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let pin = REGISTER.split('"').find(|part| part.starts_with("sha256:")).unwrap();
    let token = format!("\"abcdef.{SECRET}\"");
    let texts = [
        REGISTER.replace('\n', "\r\n"),
        format!("\u{feff}{REGISTER}"),
        format!("version = 1\n{}", REGISTER.trim_end()),
        REGISTER.replace(&token, &format!("\" abcdef.{SECRET}\\n\"")),
        REGISTER.replace(&token, &format!("\"\"\"\n  abcdef.{SECRET}\n\"\"\"")),
        REGISTER.replace(pin, &format!(" {} ", pin.to_uppercase())),
        REGISTER.replace(&format!("[\"{pin}\"]"), &format!("'{pin}'")),
    ];
    for text in texts {
        assert_eq!(parse(&text), parse(REGISTER), "{text}");
    }
    let utf16: Vec<u8> =
        format!("\u{feff}{REGISTER}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(parse(utf16), parse(REGISTER));
}

#[test]
fn a_jwt_may_be_wrapped_and_is_never_repeated() {
    let jwt = JWT.split('"').find(|part| part.starts_with("eyJ")).unwrap();
    let wrapped = format!("\"\"{}\r\n  {}\n\"\"", &jwt[..70], &jwt[70..]);
    assert_eq!(parse(JWT.replace(jwt, &wrapped)), parse(JWT));
    let signature = &jwt[jwt.len() - 20..];
    for text in [
        JWT.replace(jwt, &format!("{jwt}!")),
        JWT.replace("endpoints = [", &format!("endpoints = ['{jwt}', ")),
    ] {
        assert!(!NodeFile::parse(text.as_bytes()).unwrap_err().to_string().contains(signature));
    }
    assert!(!parse(JWT).to_redacted_toml().contains(signature));
}

#[test]
fn a_table_is_rewritten_in_place_however_it_is_written() {
    let Way::Register(table) = parse(POLICY).way else { panic!("no [register]") };
    for old in [
        format!("\u{feff}{REGISTER}[labels] # kept\na = 1\n").replace('\n', "\r\n"),
        format!("{REGISTER}[register.policy]\nttl = '1h'\n[labels] # kept\na = 1\n"),
        "register = { endpoints = 'a', token = 'x' } # kept\nlabels.a = 1".into(),
    ] {
        let new = table.rewrite(old.as_bytes()).unwrap();
        assert_eq!(
            (parse(&*new).way, parse(&*new).labels.to_string()),
            (parse(POLICY).way, "a=1".into())
        );
        assert!(new.contains("# kept"));
    }
}

#[test]
fn a_host_file_may_be_json_and_its_errors_name_the_cause() {
    let hosts = Host::parse_all(HOSTS.as_bytes()).unwrap();
    let json = format!("{{\"version\": 1, \"host\": [{}]}}", hosts[0].to_json());
    assert_eq!(Host::parse_all(json.as_bytes()).unwrap(), hosts);
    for (text, expected) in [
        (
            HOSTS.replace("pod_cidrs", "pod_cidr"),
            "line 6: unknown key pod_cidr; did you mean pod_cidrs?",
        ),
        (HOSTS.replace("[[host]]", ""), "unknown key name; it belongs under [[host]]"),
        (HOSTS.replace("ssh-ed25519", "ssh-rsa"), "line 3: public_key:"),
        (format!("version = 2\n{HOSTS}"), "only version 1"),
        (json.replace("1.0/24", "1.1/24"), "did you mean 10.244.1.0/24?"),
        (String::new(), "the file has no host"),
    ] {
        let error = Host::parse_all(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_network_table_is_kept_as_it_was_and_its_errors_name_the_cause() {
    let table = NETWORK.trim_start_matches("version = 1\n\n");
    let kept =
        Network::load(concat!(env!("CARGO_MANIFEST_DIR"), "/golden/network-1.toml").as_ref());
    assert_eq!(kept.as_ref().unwrap().to_toml(), table);
    let file = format!("{REGISTER}\n{table}");
    assert_eq!(
        (parse(&file).network, parse(&file).to_toml().to_string()),
        (kept.ok(), file.clone())
    );
    assert_eq!(parse(&file).to_redacted_json()["network"]["dns"][0], "10.0.0.53");
    let typed = file
        .replace("52:54:00:12:34:56", "52-54-00-12-34-56")
        .replace(":123", "")
        .replace("fd00", "FD00");
    assert_eq!(parse(typed), parse(&file));
    for (good, bad, expected) in [
        ("10.0.0.5/24", "10.0.0.5", "line 9: addresses: write an address with its prefix length"),
        ("10.0.0.5/24", "10.0.0.0/24", "not an address that a node can have"),
        ("10.0.0.5/24", "127.0.0.5/8", "not an address that a node can have"),
        ("\"10.0.0.5/24\", ", "", "line 10: an IPv4 gateway needs an IPv4 address"),
        ("fe80::1", "10.0.0.2", "only one IPv4 gateway"),
        ("fd00::5/64", "fe80::5/64", "not an address that a node can have"),
        ("\"10.0.0.1\"", "\"10.0.0.5\"", "this machine itself"),
        ("10.0.0.53", "10.0.0.53:53", "line 11: dns:"),
        ("52:54:00:12:34:56", "enp1s0", "such as eth0"),
        ("gateways", "gateway", "did you mean gateways?"),
        ("[network]", "", "it belongs under [network]"),
    ] {
        let error = NodeFile::parse(file.replace(good, bad).as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_number_or_boolean_label_is_taken_as_written() {
    let file = parse(format!("{REGISTER}[labels]\nrack = 7\nversion = 1.10\ngpu = true\n"));
    assert_eq!(file.labels.to_string(), "gpu=true,rack=7,version=1.10");
}

#[test]
fn an_error_has_the_line_the_cause_and_a_suggestion_and_no_secret() {
    let cases = [
        (REGISTER.replace("token", "tokn"), "line 5: unknown key tokn; did you mean token?"),
        (REGISTER.replace(SECRET, &format!("{SECRET}0")), "line 5: token: a token is 6 letters"),
        (REGISTER.replace(&format!("{SECRET}\""), SECRET), "line 5: this is not TOML"),
        (REGISTER.replace('"', "”"), "replace the curly quotes"),
        (REGISTER.replace("sha256:", "sha256:0"), "line 4: ca_pins:"),
        (REGISTER.replace("127.0.7.1", "https://a"), "line 3: endpoints:"),
        (
            format!("{REGISTER}tpm = 'required'"),
            "line 6: unknown key tpm; it belongs under [bootstrap.cluster]",
        ),
        (format!("{REGISTER}[labels]\na.b = 'c'"), "line 7: TOML splits a bare key at its dots"),
        (format!("{REGISTER}[labels]\na = 'b c'"), "line 7:"),
        (format!("{REGISTER}{BOOTSTRAP}"), "both [bootstrap] and [register]"),
        (
            format!("version = 2\nnovelty = 1\n{REGISTER}"),
            "line 1: this release reads only version 1",
        ),
        (BOOTSTRAP.replace("best-effort", "best_effort"), "line 9: tpm:"),
        (BOOTSTRAP.replace("[7]", "[24]"), "line 10: pcrs:"),
        (BOOTSTRAP.replace("24h", "4s"), "at least 5s"),
        (format!("{REGISTER}'abcdef.{SECRET}' = 1"), "line 6: unknown key abcdef.****"),
        (BOOTSTRAP.replace("[]", "['0.0.0.0']"), "no one can dial"),
        (String::new(), "neither [bootstrap] nor [register]"),
    ];
    for (text, expected) in cases {
        let error = NodeFile::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
        assert!(!error.contains(SECRET), "{error}");
    }
}

#[test]
fn no_truncation_and_no_stray_byte_causes_a_panic() {
    for golden in [BOOTSTRAP, REGISTER].map(str::as_bytes) {
        let mut refused = 0;
        for index in 0..golden.len() {
            for stray in [&b""[..], b"\xff", b"\"", b"[", b"\0", "é".as_bytes()] {
                let spliced = [&golden[..index], stray, &golden[index..]].concat();
                refused += usize::from(NodeFile::parse(&spliced).is_err());
                refused += usize::from(NodeFile::parse(&spliced[..index + stray.len()]).is_err());
            }
        }
        assert!(refused > golden.len());
    }
}
