use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use crate::clocks::{set_clock, with_clock};
use crate::harness::*;
use crate::machine_faults::flip_a_bit;

#[test]
fn a_damaged_backup_or_the_wrong_key_changes_nothing() {
    let (lab, first) = Lab::with_cluster("");
    let made = lab.json("backup create --out good.age");
    assert_eq!(lab.path("good.age").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    lab.ctl("backup create --out good.age").fails(1, &["--force"]);
    first.kill();
    let checked = lab.json("backup verify good.age");
    assert_eq!(
        [&checked["cluster_id"], &checked["taken"], &checked["nodes"]],
        [&made["cluster_id"], &made["taken"], &1.into()]
    );

    let good = fs::read(lab.path("good.age")).unwrap();
    fs::write(lab.path("short.age"), &good[..good.len() - 100]).unwrap();
    let blank = lab.host();
    for (file, words) in [
        ("short.age", "damaged"),
        ("first.toml", "not an age file"),
        ("/dev/zero", "not an age file"),
        ("absent", "No such file"),
        ("node-1/state/boot/recovery.age", "not a backup"),
    ] {
        lab.ctl(&format!("backup verify {file}")).fails(1, &[file, words]);
        lab.recover(&blank, &format!("--from {file}")).fails(1, &[file, words]);
    }
    lab.json("init --context other --out other.toml");
    let (before, wrong) = (first.fingerprint(), "--recovery-key contexts/other/recovery.key");
    lab.ctl(&format!("backup verify good.age {wrong}")).fails(1, &["another recovery key"]);
    for (host, words) in [(&blank, "--from good.age"), (&first, "--sole-member"), (&first, "")] {
        run(lab.hearthd(host).args(format!("recover {wrong} {words}").split_whitespace()))
            .fails(1, &["another recovery key"]);
    }
    lab.recover(&first, "--from good.age").fails(1, &["only into an empty state directory"]);
    lab.recover(&blank, "--from good.age --etcd /bin/false").fails(1, &["/bin/false ended"]);
    lab.recover(&blank, "--from good.age --sole-member").fails(2, &[]);
    assert_eq!((blank.fingerprint().len(), first.fingerprint()), (0, before));
}

#[test]
fn members_keep_scheduled_backups_that_restore() {
    let (lab, first) = Lab::with_cluster("");
    lab.json("node label node-1 kept=yes");
    lab.json("cluster configure --set backup_interval=1s backup_count=2");
    let kept = || {
        let mut files = files_under(&first.file("backups"));
        files.retain(|file| file.extension().is_some_and(|extension| extension == "age"));
        files.sort();
        files
    };
    let oldest = eventually(kept, |files| !files.is_empty()).remove(0);
    let own = oldest.with_file_name("mine");
    fs::write(&own, "").unwrap();
    eventually(kept, |files| files.len() == 2 && !files.contains(&oldest));
    first.kill();
    first.hearthd("reset --yes").succeeds();
    assert!(own.exists());

    let latest = kept().pop().unwrap();
    lab.recover(
        &first,
        &format!("--name again --from {}", latest.strip_prefix(lab.path("")).unwrap().display()),
    )
    .succeeds();
    first.start_with(|run| run.args(["--name", "again"]));
    assert_eq!(lab.json("node describe node-1")["labels"]["kept"], "yes");
}

#[test]
fn a_wrong_clock_costs_no_backup_and_a_damaged_one_is_replaced() {
    let (lab, first) = Lab::with_cluster("");
    let (clock, dir) = (lab.path("clock"), first.file("backups"));
    let dir = dir.join(text(&lab.json("cluster status")["id"]));
    let listed = || {
        let list = fs::read_to_string(dir.join("SHA256SUMS")).unwrap_or_default();
        list.lines().map(|line| dir.join(&line[66..])).collect::<Vec<_>>()
    };
    lab.json("cluster configure --set backup_interval=1s backup_count=2");
    first.kill();
    set_clock(&clock, "+365d");
    first.start_with(|run| with_clock(run, &clock));
    let year_ahead = (jiff::Timestamp::now() + Duration::from_hours(364 * 24)).strftime("%Y%m%d");
    let is_ahead = |file: &PathBuf| {
        file.to_string_lossy().rsplit_once('-').unwrap().1 > year_ahead.to_string().as_str()
    };
    eventually(listed, |files| files.len() == 2 && files.iter().all(is_ahead));
    set_clock(&clock, "+0");
    eventually(listed, |files| files.len() == 2 && !files.iter().any(is_ahead));

    lab.json("cluster configure --set backup_interval=1h backup_count=9");
    first.kill();
    let damaged = listed().pop().unwrap();
    flip_a_bit(&damaged);
    first.start();
    let files = eventually(listed, |files| files.len() >= 2 && !files.contains(&damaged));
    assert!(damaged.with_extension("damaged").exists());
    assert_mentions(&first.log(), &["a backup is damaged"]);
    run(Command::new("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&dir)).succeeds();
    run(lab.ctl_command("backup verify").arg(files.last().unwrap())).succeeds();
}
