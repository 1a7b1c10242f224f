//! Finding the `hearthd` and the `etcd` that `ctl dev`, `ctl enroll` and `ctl image` run or copy.

use std::path::PathBuf;

use hearth_files::find_program;
use hearth_terminal::Failure;

use crate::client::context::path_variable;

/// The one beside this program, which is of the same build, or else the one on `PATH`.
pub fn find_hearthd() -> Result<PathBuf, Failure> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name("hearthd"));
    (beside.filter(|path| path.is_file()).or_else(|| find_program("hearthd"))).ok_or_else(|| {
        Failure::failed("there is no hearthd beside ctl or on PATH; build or install it")
    })
}

pub fn find_etcd() -> Result<PathBuf, Failure> {
    let name = path_variable("HEARTH_ETCD").unwrap_or("etcd".into());
    find_program(&name).ok_or_else(|| {
        let name = name.display();
        Failure::failed(format!("there is no {name} on PATH; install it (in Debian, etcd-server)"))
    })
}
