//! Names that people choose.

use std::fmt;
use std::str::FromStr;

use crate::text::{is_unprintable, quoted};
use crate::{Invalid, serde_as_text};

macro_rules! name {
    ($(#[$doc:meta])* $type:ident, $valid:expr, $rule:literal) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(String);

        impl $type {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $type {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                let text = text.trim();
                if $valid(text) {
                    Ok(Self(text.into()))
                } else {
                    Err(Invalid::new(format!("{} is not {}", quoted(text), $rule)))
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        serde_as_text!($type);
    };
}

name!(
    /// The cluster's SPIFFE trust domain, and the DNS name in its curators' certificates.
    Domain,
    is_domain,
    "a domain: write a DNS name in lower case, such as hearth.internal"
);
name!(
    /// What people call a node. Need not be unique.
    NodeName,
    |text: &str| (1..=253).contains(&text.len()) && !text.chars().any(is_unprintable),
    "a node name: use 1 to 253 bytes, with no control characters"
);
name!(
    /// A job that a node is given.
    Role,
    is_dns_label,
    "a role: use up to 63 lower-case letters, digits and inner dashes"
);
name!(
    /// A person's name in a certificate. One with an `@` is from single sign-on.
    UserName,
    |text: &str| is_dns_label(text) || crate::oidc::is_sso_name(text),
    "a user name: use up to 63 lower-case letters, digits and inner dashes"
);

name!(
    /// The last part of a registration's URI.
    RegistrationName,
    is_dns_label,
    "a registration's name: use up to 63 lower-case letters, digits and inner dashes"
);

name!(
    /// Names a set of accepted PCR values.
    PolicyName,
    |text: &str| text.len() <= 63 && text.split('.').all(is_dns_word),
    "a policy's name: use up to 63 lower-case letters, digits, and inner dashes and dots"
);

name!(
    /// The last part of a service's SPIFFE id.
    ServiceName,
    is_dns_label,
    "a service's name: use up to 63 lower-case letters, digits and inner dashes"
);

name!(
    /// Names one of a service's files or secrets.
    FileName,
    |text: &str| (1..=128).contains(&text.len())
        && !text.starts_with('.')
        && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-".contains(&c)),
    "a file's name: use up to 128 letters, digits, '.', '_' and '-', and no dot at the start"
);

name!(
    /// Names an artifact. By custom, a version follows a colon.
    ArtifactName,
    |text: &str| text.len() <= 128
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-+:".contains(&c)),
    "an artifact's name: use up to 128 letters, digits and . _ - + : such as till:1.4"
);

impl ServiceName {
    /// The DNS name in its certificates. It need not resolve.
    pub fn dns_name(&self, domain: &Domain) -> String {
        format!("{self}.service.{domain}")
    }
}

impl Default for Domain {
    fn default() -> Self {
        Self("hearth.internal".into())
    }
}

impl Role {
    pub const MAX_PER_NODE: usize = 32;

    /// The built-in role of the nodes that run etcd and a curator.
    pub fn consensus() -> Self {
        Self("consensus".into())
    }

    /// The role of the nodes that run Kubernetes' control plane, once that is enabled.
    pub fn kubernetes_controller() -> Self {
        Self("kubernetes-controller".into())
    }

    /// The role of the nodes that run pods, once Kubernetes is enabled.
    pub fn kubernetes_worker() -> Self {
        Self("kubernetes-worker".into())
    }
}

impl UserName {
    /// The user who holds the owner key.
    pub fn owner() -> Self {
        Self("owner".into())
    }
}

pub(crate) fn is_domain(text: &str) -> bool {
    // TLS reads a name that ends in a number as an IP address.
    let ends_in_number =
        text.rsplit('.').take(1).all(|last| last.bytes().all(|c| c.is_ascii_digit()));
    text.len() <= 253 && text.split('.').all(is_dns_label) && !ends_in_number
}

fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_dns_word(text)
}

/// Lower-case letters, digits and inner dashes, of any length but zero.
pub(crate) fn is_dns_word(text: &str) -> bool {
    !text.is_empty()
        && !text.starts_with('-')
        && !text.ends_with('-')
        && text.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_is_a_name_that_tls_can_verify() {
        for good in ["a", "hearth.internal", "1.example"] {
            assert!(good.parse::<Domain>().is_ok(), "{good}");
        }
        for bad in ["", "Hearth", "a..b", "a.", "10.0.0.1", "a.1", "*.a", "a/b", "-a"] {
            assert!(bad.parse::<Domain>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_node_name_cannot_hold_a_terminal_escape() {
        assert!("rack 4 $(x) é".parse::<NodeName>().is_ok());
        assert!("a\x1b[2J".parse::<NodeName>().is_err());
        assert!("a\nb".parse::<NodeName>().is_err());
    }
}
