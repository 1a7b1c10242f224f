//! Finds the user and the group that a service runs as, and switches to them.

use std::ffi::CString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context as _, ensure};
use hearth_model::service::Account;
use nix::unistd::{Gid, Group, Uid, User};
use rustix::thread::{CapabilitySet, CapabilitySets};

/// An image has no list of users, and these two have the same numbers everywhere.
const WELL_KNOWN: [(&str, u32); 2] = [("root", 0), ("nobody", 65534)];

pub(super) struct Identity {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    groups: Vec<Gid>,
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
        Ok(Self { name, uid: Uid::from_raw(uid), gid, groups })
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
