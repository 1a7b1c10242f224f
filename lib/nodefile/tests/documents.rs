//! Documents, as `ctl apply` reads them and `ctl export` writes them.
#![cfg(test)]

use hearth_nodefile::{Document, Sources};

const GOLDEN: &str = include_str!("../golden/documents-1.toml");

fn parse(text: &str) -> Document {
    Document::parse(text, &mut Sources::default()).unwrap().remove(0).document
}

#[test]
fn version_one_reads_and_is_written_as_it_was_however_it_is_saved() {
    let dir = tempfile::tempdir().unwrap();
    for text in GOLDEN.split("---\n").chain([include_str!("../golden/links-1.toml")]) {
        let windows = format!("\u{feff}{}", text.replace(" = ", "\t=\t").replace('\n', " \r\n"));
        let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.into(), windows.clone().into_bytes(), wide] {
            let path = dir.path().join("a.toml");
            std::fs::write::<_, Vec<u8>>(&path, bytes).unwrap();
            assert_eq!(
                Document::load(&path, &mut Sources::default()).unwrap()[0].document.to_text(),
                text
            );
        }
    }
}

#[test]
fn a_kept_secret_follows_its_override_to_another_place() {
    let service = |overrides: [(&str, &str); 2]| {
        let tables = overrides
            .map(|(site, pin)| format!("[[override]]\nselector = '{site}'\nsecrets.pin = {pin}\n"));
        parse(&format!("name = 'a'\nselector = ''\ncommand = 'a'\n{}", tables.concat()))
    };
    let (stored, keep) = (service([("a", "'one'"), ("b", "'two'")]), "{ keep = true }");
    let mut moved = service([("b", keep), ("a", keep)]);
    moved.keep_secrets(Some(&stored)).unwrap();
    assert!(moved.matches(&service([("b", "'two'"), ("a", "'one'")])));
    assert!(service([("c", keep), ("a", keep)]).keep_secrets(Some(&stored)).is_err());
}

#[test]
fn text_from_the_wire_reads_no_file_and_no_variable() {
    let with = |source: &str| format!("kind = 'settings'\nbackup_secret_key = {source}");
    assert!(Document::parse(&with("{ file = '/etc/hostname' }"), &mut Sources::default()).is_err());
    assert!(parse(&with("{ env = 'PATH' }")).secrets().is_empty());
}
