//! The keys that each table of a node file may have, so that an error can say where a misplaced key belongs.

use hearth_model::ClusterConfig;

pub(crate) const TOP: &[&str] =
    &["version", "labels", "bootstrap", "register", "network", "install"];
pub(crate) const BOOTSTRAP: &[&str] =
    &["owner_key", "recovery_key", "claim_secret", "roles", "cluster"];
pub(crate) const REGISTER: &[&str] = &["endpoints", "ca_pins", "token", "policy"];
pub(crate) const POLICY: &[&str] =
    &["ttl", "uses", "auto_approve", "roles", "labels", "description"];
pub(crate) const NETWORK: &[&str] = &[
    "interface",
    "addresses",
    "gateways",
    "dns",
    "ntp",
    "hostname",
    "advertise",
    "routes",
    "mtu",
    "proxy",
    "no_proxy",
    "link",
    "bond",
    "vlan",
];
pub(crate) const INSTALL: &[&str] = &["min_size", "max_size", "model", "serial", "wipe"];

pub(crate) fn home(key: &str) -> Option<&'static str> {
    [
        (TOP, "at the top level, outside this table"),
        (BOOTSTRAP, "under [bootstrap]"),
        (&["endpoints"], "under [register] or [bootstrap.cluster]"),
        (REGISTER, "under [register]"),
        (ClusterConfig::KEYS, "under [bootstrap.cluster]"),
        (NETWORK, "under [network], above its other tables"),
        (INSTALL, "under [install]"),
    ]
    .into_iter()
    .find_map(|(keys, home)| keys.contains(&key).then_some(home))
}
