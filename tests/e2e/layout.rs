//! In each of these crates, a top-level module imports only from those before it. So there are no circles.

use std::path::Path;

use crate::harness::*;

const ORDERS: [(&str, &str); 3] = [
    (
        "node",
        "tpm config status state etcd os net enrolment session workers recover preflight observe daemon simulated",
    ),
    ("curator", "records store audit rules auth sessions controllers backup api curator"),
    ("cmd/ctl", "client output commands"),
];

#[test]
fn no_import_runs_backwards() {
    let mut faults = Vec::new();
    for (package, order) in ORDERS {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(package).join("src");
        for file in files_under(&source) {
            let path = file.strip_prefix(&source).unwrap().to_str().unwrap();
            if path.ends_with(".rs") && !["lib.rs", "main.rs"].contains(&path) {
                let found = check(order, path, &std::fs::read_to_string(&file).unwrap());
                faults
                    .extend(found.into_iter().map(|fault| format!("{package}/src/{path} {fault}")));
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn each_way_to_import_backwards_is_found() {
    for (path, code, expected) in [
        ("b/mod.rs", "use crate::a::{c, X};\nuse super::a::Y;\n// crate::c", None),
        ("a.rs", "fn f() { crate::b::g() }", Some("imports b")),
        ("b/x.rs", "use crate::{a::X, c::{self, Y}};", Some("imports c")),
        ("b/x.rs", "use super::c;\nuse super::super::c::Y;", Some("imports c")),
        ("b/x.rs", "use crate::ReExported;", Some("imports ReExported")),
        ("new.rs", "", Some("is in no listed module")),
    ] {
        assert_eq!(check("a b c", path, code), Vec::from_iter(expected), "{code}");
    }
}

/// A file's tests may import anything.
fn check(order: &str, path: &str, code: &str) -> Vec<String> {
    let modules: Vec<_> =
        path.trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
    let order: Vec<_> = order.split(' ').collect();
    let Some(own) = order.iter().position(|module| *module == modules[0]) else {
        return vec!["is in no listed module".into()];
    };
    if modules.contains(&"tests") {
        return Vec::new();
    }
    let lines = code.lines().take_while(|line| !line.starts_with("mod tests {"));
    let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
    let code = code.replace(&"super::".repeat(modules.len()), "crate::");
    let imported = code.split("crate::").skip(1).flat_map(first_names);
    imported
        .filter(|name| !order[..=own].contains(name))
        .map(|name| format!("imports {name}"))
        .collect()
}

/// The first name of a path, or of each path in a group.
fn first_names(text: &str) -> Vec<&str> {
    fn name(text: &str) -> &str {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    }
    let (mut names, mut depth) = (vec![name(text)], 0);
    for (at, c) in text.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        if depth == 0 {
            break;
        }
        if depth == 1 && "{,".contains(c) {
            names.push(name(&text[at + 1..]));
        }
    }
    names.retain(|name| !name.is_empty());
    names
}
