//! The kinds of document that declare a cluster.

use crate::text::named_enum;

named_enum! {
    /// In the order in which they are applied.
    DocumentKind, "a kind of document" {
        Trust = "trust",
        Policy = "policy",
        OfflinePolicy = "offline-policy",
        LinkPolicy = "link-policy",
        Node = "node",
        Settings = "settings",
        Service = "service",
        Registration = "registration",
        Group = "group",
        Host = "host",
    }
}
