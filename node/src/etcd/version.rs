//! Which etcd may be started on a member's data.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::bail;
use hearth_supervisor::Process;

use crate::state::Layout;

/// Before this, a member that came in as a learner stays one in its database, and 3.6 does not start on that.
const BEFORE_3_6: [u32; 3] = [3, 5, 26];
/// Only 3.6 and later write this key to the database.
const MARK_OF_3_6: &[u8] = b"storageVersion";
const DEADLINE: Duration = Duration::from_secs(30);

/// What a program says that it is. `None` if it does not say; starting it then shows why.
pub(crate) async fn of_program(program: &Path) -> Option<String> {
    let mut command = Command::new(program);
    command.env_clear().arg("--version");
    if cfg!(target_arch = "aarch64") {
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    let output = Process::new(command).output(&[], DEADLINE).await.ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    Some(text.lines().find_map(|line| line.strip_prefix("etcd Version: "))?.trim().into())
}

pub(crate) fn is_3_6_or_later(version: &str) -> bool {
    numbers(version) >= [3, 6, 0]
}

/// Whether `version` is of an earlier series than `other`, such as 3.4 and 3.5.
pub(crate) fn is_earlier_series(version: &str, other: &str) -> bool {
    numbers(version)[..2] < numbers(other)[..2]
}

/// For data from a release that noted no version. It blocks.
pub(crate) fn was_written_by_3_6(layout: &Layout) -> bool {
    let Ok(mut file) = File::open(layout.etcd_member().join("snap/db")) else { return false };
    let mut window = Vec::new();
    while let Ok(1..) = (&mut file).take(1 << 20).read_to_end(&mut window) {
        if memchr::memmem::find(&window, MARK_OF_3_6).is_some() {
            return true;
        }
        window.drain(..window.len().saturating_sub(MARK_OF_3_6.len()));
    }
    false
}

/// `members` has each member's name, and the etcd that has last run there if that is known.
pub(crate) fn check_step_to_3_6(
    version: &str,
    members: &[(String, Option<String>)],
) -> anyhow::Result<()> {
    let behind = members.iter().filter_map(|(name, ran)| match ran {
        Some(ran) if numbers(ran) >= BEFORE_3_6 => None,
        Some(ran) => Some(format!("{name} has last run {ran}")),
        None => Some(format!("{name} has not reported its etcd version")),
    });
    let behind: Vec<_> = behind.collect();
    if !behind.is_empty() {
        bail!(
            "etcd {version} is not started, and the data is unchanged: first run etcd 3.5.26 or a later 3.5 on \
             every member ({})",
            behind.join("; ")
        );
    }
    Ok(())
}

/// The words for an etcd that is too old for its data.
pub(crate) fn too_old(version: &str, needed: &str) -> String {
    format!(
        "this is etcd {version}, {TOO_OLD} {needed}, and etcd cannot go back; install that version again, or \
         name it in HEARTH_ETCD"
    )
}

/// In those words, and in no others.
pub(crate) const TOO_OLD: &str = "but the data is from etcd";

fn numbers(version: &str) -> [u32; 3] {
    let mut parts = version.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    std::array::from_fn(|_| parts.next().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_member_must_have_run_3_5_26_before_3_6() {
        let check = |ran: [Option<&str>; 2]| {
            let members = [("a", ran[0]), ("b", ran[1])];
            check_step_to_3_6(
                "3.6.4",
                &members.map(|(name, ran)| (name.into(), ran.map(Into::into))),
            )
        };
        check([Some("3.5.26"), Some("3.6.0")]).unwrap();
        let refusal = check([Some("3.5.30"), Some("3.5.16")]).unwrap_err().to_string();
        assert!(refusal.ends_with("(b has last run 3.5.16)"), "{refusal}");
        assert!(check([None, Some("3.5.30")]).is_err());
        assert!(is_3_6_or_later("3.6.0-rc.1") && !is_3_6_or_later("3.5.30"));
        assert!(is_earlier_series("3.4.23", "3.5") && !is_earlier_series("3.5.5", "3.5.16"));
    }

    #[test]
    fn the_mark_of_3_6_is_found_across_two_reads() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout::new(dir.path());
        let database = layout.etcd_member().join("snap/db");
        std::fs::create_dir_all(database.parent().unwrap()).unwrap();
        let padding = vec![0; (1 << 20) - 4];
        std::fs::write(&database, &padding).unwrap();
        assert!(!was_written_by_3_6(&layout));
        std::fs::write(&database, [&padding, MARK_OF_3_6, &padding].concat()).unwrap();
        assert!(was_written_by_3_6(&layout));
    }
}
