//! The roles of users, which the curator checks at each call.

use crate::text::named_enum;

named_enum! {
    /// What a person may do. Each role has the rights of those before it.
    UserRole, "a user's role" {
        /// Reads, but no secret.
        Viewer = "viewer",
        /// Also approves, labels, makes credentials for workers, and manages them.
        Operator = "operator",
        /// Also manages users, members, settings and backups.
        Admin = "admin",
    }
}
