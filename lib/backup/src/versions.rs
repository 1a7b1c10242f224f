//! Which levels of the store's format, and which versions of etcd, this release can work with.

use hearth_model::Invalid;

/// The highest format level that this release can serve.
pub const FORMAT_LEVEL: u32 = 1;

/// Call this before reporting a bad record: records of a higher level would only look damaged.
pub fn check_format_level(level: u32) -> Result<(), Invalid> {
    if level > FORMAT_LEVEL {
        return Err(Invalid::new(format!(
            "the store is at format level {level}, and this release serves only up to {FORMAT_LEVEL}; upgrade hearthd"
        )));
    }
    Ok(())
}

/// Before 3.4.21 and 3.5.5, a sole member could confirm a write that a crash then lost.
pub fn check_etcd_version(version: &str) -> Result<(), Invalid> {
    let numbers: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    match numbers.first_chunk::<3>() {
        None => Err(Invalid::new(format!("etcd gives its version as {version:?}"))),
        Some(&[3, 4, patch]) if patch >= 21 => Ok(()),
        Some(numbers) if *numbers >= [3, 5, 5] => Ok(()),
        Some(_) => Err(Invalid::new(format!(
            "etcd {version} can lose a confirmed write; install 3.4.21 or a later 3.4, or else 3.5.5 or later"
        ))),
    }
}
