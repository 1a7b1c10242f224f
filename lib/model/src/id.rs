//! Fixed-size identifiers.

use std::fmt;
use std::str::FromStr;

use data_encoding::{BASE32_NOPAD, HEXLOWER, HEXLOWER_PERMISSIVE};

use crate::text::quoted;
use crate::{Invalid, serde_as_text};

macro_rules! base32_id {
    ($(#[$doc:meta])* $type:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type([u8; 26]);

        impl $type {
            pub fn from_bytes(bytes: [u8; 16]) -> Self {
                let mut text = [0; 26];
                BASE32_NOPAD.encode_mut(&bytes, &mut text);
                text.make_ascii_lowercase();
                Self(text)
            }

            pub fn as_str(&self) -> &str {
                std::str::from_utf8(&self.0).expect("an id is ASCII")
            }
        }

        impl FromStr for $type {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                match <[u8; 26]>::try_from(text.as_bytes()) {
                    Ok(id) if id.iter().all(|c| matches!(c, b'a'..=b'z' | b'2'..=b'7')) => Ok(Self(id)),
                    _ => Err(Invalid::new(format!(
                        "{} is not {}, which is 26 characters of a-z and 2-7",
                        quoted(text),
                        $what
                    ))),
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        serde_as_text!($type);
    };
}

base32_id!(
    /// Names a node for life. Opaque.
    NodeId,
    "a node id"
);
base32_id!(
    /// Names a cluster for life. Opaque.
    ClusterId,
    "a cluster id"
);

/// The SHA-256 of a CA certificate's DER SubjectPublicKeyInfo, written as kubeadm writes it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CaPin([u8; 32]);

impl CaPin {
    pub fn from_digest(digest: [u8; 32]) -> Self {
        Self(digest)
    }
}

impl FromStr for CaPin {
    type Err = Invalid;

    // The text is never repeated: what is pasted here by mistake is often a token.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim().to_ascii_lowercase();
        let invalid = |why: String| {
            Invalid::new(format!("{why}; copy the whole CA pin from `ctl cluster status`"))
        };
        let hex = text
            .strip_prefix("sha256:")
            .ok_or_else(|| invalid("a CA pin starts with \"sha256:\"".into()))?;
        let digest = HEXLOWER_PERMISSIVE.decode(hex.as_bytes()).ok();
        digest.and_then(|digest| digest.try_into().ok()).map(Self).ok_or_else(|| {
            invalid(format!(
                "a CA pin has 64 hex digits after \"sha256:\", and these {} characters do not match that form",
                hex.chars().count()
            ))
        })
    }
}

impl fmt::Display for CaPin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", HEXLOWER.encode(&self.0))
    }
}

impl fmt::Debug for CaPin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

serde_as_text!(CaPin);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_lower_case_base32() {
        let id = NodeId::from_bytes([0xff; 16]);
        assert_eq!(id.as_str(), "77777777777777777777777774");
        assert_eq!(id.as_str().parse(), Ok(id));
        assert!("7777777777777777777777777A".parse::<NodeId>().is_err());
    }

    #[test]
    fn a_pin_ignores_case_and_surrounding_space() {
        let pin: CaPin = format!(" SHA256:{}\n", "AB".repeat(32)).parse().unwrap();
        assert_eq!(pin.to_string(), format!("sha256:{}", "ab".repeat(32)));
        assert!("sha256:abcd".parse::<CaPin>().is_err());
        assert!("ab".repeat(32).parse::<CaPin>().is_err());
    }
}
