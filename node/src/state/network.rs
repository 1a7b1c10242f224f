//! The node file's `[network]`, which the node keeps after the file is erased.

use hearth_nodefile::Network;

use super::Layout;

impl Layout {
    /// A node with none, or with one that cannot be read, uses the defaults.
    pub fn load_network(&self) -> Network {
        let kept =
            Some(self.network()).filter(|path| path.exists()).map(|path| Network::load(&path));
        kept.and_then(|kept| {
            kept.inspect_err(|error| tracing::warn!("using the default network: {error}")).ok()
        })
        .unwrap_or_default()
    }

    pub fn save_network(&self, network: &Network) -> Result<(), hearth_files::Error> {
        self.files.create_dir(&self.boot())?;
        self.files
            .replace(&self.network(), format!("version = 1\n\n{}", network.to_toml()).as_bytes())
    }
}

/// From now on, this process reaches curators as these settings say.
pub(crate) fn use_proxy(network: &Network) {
    hearth_client::set_proxy(network.proxy.as_ref(), &network.no_proxy);
}
