//! The file that `--recovery-key` names, for both `ctl` and `hearthd`.

use std::path::Path;

use hearth_model::Invalid;
use hearth_pki::RecoveryKey;

pub fn load_recovery_key(path: &Path) -> Result<RecoveryKey, Invalid> {
    let name = path.display();
    let contents = hearth_files::read(path).map_err(|error| Invalid::new(error.to_string()))?;
    let contents = contents.ok_or_else(|| {
        Invalid::new(format!("there is no {name}; give the recovery key with --recovery-key FILE"))
    })?;
    RecoveryKey::from_file(&contents)
        .map_err(|cause| Invalid::new(format!("cannot use {name}: {cause}")))
}
