//! Finds the user and the group that a service runs as, and switches to them.

use std::ffi::CString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context as _, ensure};
use hearth_artifact::container::Config;
use hearth_model::service::Account;
use nix::unistd::{Gid, Group, Uid, User};
use rustix::thread::{CapabilitySet, CapabilitySets};

/// An image has no list of users, and these two have the same numbers everywhere.
const WELL_KNOWN: [(&str, u32); 2] = [("root", 0), ("nobody", 65534)];
/// Debian reserves it, so no machine has such a user. As `nobody`, a service could read the secrets of others.
const UNPRIVILEGED: u32 = 65533;

pub(super) struct Identity {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    /// For a container.
    pub inner: Option<InnerUser>,
}

/// The user as a container sees it. If `hearthd` is not root, these numbers stand for its own.
pub(super) struct InnerUser {
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

impl Identity {
    pub fn find(account: Option<&Account>) -> anyhow::Result<Self> {
        let own = Uid::effective();
        let usual = if own.is_root() { "nobody".into() } else { own.to_string() };
        let name = account.map_or(usual.as_str(), Account::user);
        let listed = match name.parse() {
            Ok(number) => User::from_uid(Uid::from_raw(number)),
            Err(_) => User::from_name(name),
        };
        let listed = listed.ok().flatten();
        let uid = (listed.as_ref().map(|user| user.uid.as_raw()).or_else(|| number(name)))
            .with_context(|| {
                format!("this machine has no user {name}; add the user, or give a numeric id")
            })?;
        let mut gid = listed.as_ref().map_or(Gid::from_raw(uid), |user| user.gid);
        if let Some(name) = account.and_then(Account::group) {
            let listed = Group::from_name(name).ok().flatten().map(|group| group.gid);
            gid = (listed.or_else(|| number(name).map(Gid::from_raw))).with_context(|| {
                format!("this machine has no group {name}; add the group, or give a numeric id")
            })?;
        }
        if !own.is_root() {
            let is_own = uid == own.as_raw()
                && (account.and_then(Account::group).is_none() || gid == Gid::effective());
            ensure!(
                is_own,
                "hearthd does not run as root here, so a service can have only its user; leave `user` out"
            );
            gid = Gid::effective();
        }
        let groups = match &listed {
            Some(user) => nix::unistd::getgrouplist(&CString::new(user.name.as_str())?, gid)?,
            None => vec![gid],
        };
        let name = listed.map_or(name.into(), |user| user.name);
        Ok(Self { name, uid: Uid::from_raw(uid), gid, groups, inner: None })
    }

    /// For a deployer's service. A container has no user namespace, so its image may not choose a user or a group either.
    pub fn unprivileged(is_container: bool, data_dir: &std::path::Path) -> anyhow::Result<Self> {
        ensure!(
            Uid::effective().is_root(),
            "hearthd does not run as root here, so a deployer's service could read the node's keys"
        );
        let is_roots = data_dir.metadata().is_ok_and(|dir| dir.uid() == 0);
        ensure!(
            !is_roots || hearth_files::list(data_dir)?.is_empty(),
            "a service that ran as root has left data under this name, which a deployer's service does not get"
        );
        let (uid, gid) = (Uid::from_raw(UNPRIVILEGED), Gid::from_raw(UNPRIVILEGED));
        let inner = is_container.then(|| InnerUser {
            uid: UNPRIVILEGED,
            gid: UNPRIVILEGED,
            home: super::CONTAINER_DATA_DIR.into(),
        });
        Ok(Self { name: uid.to_string(), uid, gid, groups: vec![gid], inner })
    }

    /// The service's user or else the image's, by the image's own lists.
    pub fn in_image(account: Option<&Account>, image: &Config) -> anyhow::Result<Self> {
        let account = match account {
            Some(account) => account.clone(),
            None => if image.user.is_empty() { "root" } else { &image.user }.parse()?,
        };
        let rows = |text: &str| {
            text.lines()
                .map(|line| line.split(':').map(String::from).collect::<Vec<_>>())
                .filter(|row| row.len() >= 4)
                .collect::<Vec<_>>()
        };
        let (users, groups) = (rows(&image.passwd), rows(&image.group));
        let find = |rows: &[Vec<String>], name: &str| {
            rows.iter().find(|row| row[0] == name || row[2] == name).cloned()
        };
        let id = |rows: &[Vec<String>], name: &str, kind: &str| {
            let found = find(rows, name).and_then(|row| number(&row[2])).or_else(|| number(name));
            found.with_context(|| format!("the image has no {kind} {name}; give a numeric id"))
        };
        let (user, uid) = (find(&users, account.user()), id(&users, account.user(), "user")?);
        let gid = match account.group() {
            Some(name) => id(&groups, name, "group")?,
            None => user.as_ref().and_then(|row| number(&row[3])).unwrap_or(uid),
        };
        let name = user.as_ref().map_or(account.user(), |row| &row[0]).to_owned();
        let home =
            user.and_then(|row| row.get(5).cloned()).unwrap_or(super::CONTAINER_DATA_DIR.into());
        let inner = Some(InnerUser { uid, gid, home });
        if !Uid::effective().is_root() {
            return Ok(Self {
                name,
                uid: Uid::effective(),
                gid: Gid::effective(),
                groups: Vec::new(),
                inner,
            });
        }
        let others = groups.iter().filter(|row| row[3].split(',').any(|member| member == name));
        let groups = others.filter_map(|row| number(&row[2])).map(Gid::from_raw).collect();
        Ok(Self { name, uid: Uid::from_raw(uid), gid: Gid::from_raw(gid), groups, inner })
    }

    /// Does some work as this user, in a shim that may still be root.
    pub fn act<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        let (uid, gid) = (Uid::effective(), Gid::effective());
        nix::unistd::setegid(self.gid).and_then(|()| nix::unistd::seteuid(self.uid))?;
        let outcome = work();
        nix::unistd::seteuid(uid).and_then(|()| nix::unistd::setegid(gid))?;
        outcome
    }

    pub fn is_root(&self) -> bool {
        self.uid.is_root()
    }

    pub fn can_enter(&self, dir: &Metadata) -> bool {
        let bit = match () {
            () if dir.uid() == self.uid.as_raw() => 0o100,
            () if self.groups.contains(&Gid::from_raw(dir.gid())) => 0o010,
            () => 0o001,
        };
        dir.mode() & bit != 0
    }

    /// Becomes this user for good. Of root's rights, another keeps only that to listen on a low port.
    pub fn assume(&self) -> anyhow::Result<()> {
        if Uid::effective().is_root() {
            let switch = || {
                rustix::thread::set_keep_capabilities(true)?;
                nix::unistd::setgroups(&self.groups)?;
                nix::unistd::setgid(self.gid)?;
                anyhow::Ok(nix::unistd::setuid(self.uid)?)
            };
            switch().with_context(|| format!("cannot become the user {}", self.name))?;
        }
        if self.is_root() {
            return Ok(());
        }
        let kept = rustix::thread::capabilities(None)?.permitted & CapabilitySet::NET_BIND_SERVICE;
        rustix::thread::set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
        )?;
        if !kept.is_empty() {
            rustix::thread::configure_capability_in_ambient_set(kept, true)?;
        }
        Ok(rustix::thread::set_no_new_privs(true)?)
    }
}

/// The highest number means "leave as it is" to the kernel.
fn number(name: &str) -> Option<u32> {
    let known = WELL_KNOWN.iter().find(|(known, _)| *known == name).map(|(_, number)| *number);
    known.or(name.parse().ok()).filter(|number| *number != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The input is an image's user, its `/etc/passwd` and its `/etc/group`, with a `|` between them.
    #[test]
    fn fuzz_the_users_of_an_image() {
        let lists = "|root:x:0:0::/root:/bin/sh\ntill:x:7:7::/srv:\n|till:x:7:\nlp:x:9:till,root\n";
        let samples = ["", "till", "7:lp"].map(|user| format!("{user}{lists}"));
        hearth_fuzz::fuzz(&samples, |bytes| {
            let (text, mut image) = (String::from_utf8_lossy(bytes), Config::default());
            let mut parts = text.splitn(3, '|').map(String::from);
            for field in [&mut image.user, &mut image.passwd, &mut image.group] {
                *field = parts.next().unwrap_or_default();
            }
            let Ok(identity) = Identity::in_image(None, &image) else { return false };
            let inner = identity.inner.unwrap();
            assert!(inner.uid != u32::MAX && inner.gid != u32::MAX, "the shim would stay root");
            true
        });
    }
}
