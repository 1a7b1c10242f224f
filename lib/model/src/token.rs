//! What admits a node: a token in kubeadm's format or a registration's JWT, and what they grant.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Invalid, Labels, Role, serde_as_text};

/// `[a-z0-9]{6}.[a-z0-9]{16}`: a public id and a secret. It has no `Display`, on purpose.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Token(Zeroizing<String>);

impl Token {
    pub fn id(&self) -> TokenId {
        TokenId(self.0[..6].into())
    }

    /// The whole token, secret and all.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for Token {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = Zeroizing::new(text.trim().to_ascii_lowercase());
        match text.split_once('.') {
            Some((id, secret)) if is_part(id, 6) && is_part(secret, 16) => Ok(Self(text)),
            _ => Err(Invalid::new(format!(
                "a token is 6 letters or digits, a dot and 16 more, and these {} characters do not match that form; \
                 copy the token again, or make one with `ctl token create`",
                text.chars().count()
            ))),
        }
    }
}

impl TryFrom<String> for Token {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        Zeroizing::new(text).parse()
    }
}

impl Serialize for Token {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&self.0)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Token({}.…)", self.id())
    }
}

/// The public half of a token.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TokenId(String);

impl FromStr for TokenId {
    type Err = Invalid;

    /// Takes an id, or a whole token.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let id = text.trim().to_ascii_lowercase();
        if is_part(&id, 6) {
            return Ok(Self(id));
        }
        text.parse().map(|token: Token| token.id()).map_err(|_| {
            Invalid::new(
                "a token's id is the 6 letters or digits before its dot; see `ctl token list`",
            )
        })
    }
}

impl fmt::Display for TokenId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(TokenId);

/// A JSON Web Token in compact form, of which only the shape is known. It has no `Display`.
#[derive(Clone, PartialEq, Eq)]
pub struct Jwt(Zeroizing<String>);

impl Jwt {
    const MAX_BYTES: usize = 8192;

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for Jwt {
    type Err = Invalid;

    /// White space is dropped wherever it is, since editors and mail wrap a line this long.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = Zeroizing::new(text.split_whitespace().collect::<String>());
        let is_base64 = |part: &str| {
            !part.is_empty()
                && part.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
        };
        if text.len() > Self::MAX_BYTES || text.split('.').map(is_base64).ne([true; 3]) {
            return Err(Invalid::new(
                "a JWT is three parts of base64url with dots between them; copy the whole JWT from `ctl registration show`",
            ));
        }
        Ok(Self(text))
    }
}

impl fmt::Debug for Jwt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Jwt(…)")
    }
}

/// What a node presents to be admitted: the `token` of a node file.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub enum Ticket {
    Token(Token),
    Jwt(Jwt),
}

impl Ticket {
    pub fn expose(&self) -> &str {
        match self {
            Self::Token(token) => token.expose(),
            Self::Jwt(jwt) => jwt.expose(),
        }
    }

    pub fn as_token(&self) -> Option<&Token> {
        if let Self::Token(token) = self { Some(token) } else { None }
    }
}

impl FromStr for Ticket {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // This is how `{"` begins in base64. A token's dot comes sooner than any JWT's.
        if text.trim_start().starts_with("eyJ") && text.trim().find('.') != Some(6) {
            return text.parse().map(Self::Jwt);
        }
        text.parse().map(Self::Token)
    }
}

impl TryFrom<String> for Ticket {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        Zeroizing::new(text).parse()
    }
}

impl Serialize for Ticket {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.expose())
    }
}

/// All that it takes to make another token like one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenTerms {
    /// `None` is for ever.
    pub ttl: Option<Duration>,
    pub policy: AdmissionPolicy,
    pub description: String,
}

impl TokenTerms {
    /// A `ttl` of zero is for ever.
    pub fn new(ttl: Duration, policy: AdmissionPolicy, description: String) -> Self {
        Self { ttl: Some(ttl).filter(|ttl| !ttl.is_zero()), policy, description }
    }
}

/// What a credential grants to the nodes that it admits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AdmissionPolicy {
    /// These win over the labels that a node claims for itself.
    pub labels: Labels,
    /// Given when the node comes up.
    pub roles: BTreeSet<Role>,
    pub auto_approve: bool,
    /// How many nodes it admits; `None` is unlimited.
    pub uses: Option<u32>,
}

fn is_part(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_pasted() {
        let token: Token = " ABCDEF.0123456789abcdef\r\n".parse().unwrap();
        assert_eq!(token.expose(), "abcdef.0123456789abcdef");
        assert_eq!(token.expose().parse(), Ok(token.id()));
    }

    #[test]
    fn neither_debug_nor_an_error_shows_the_secret() {
        let token: Token = "abcdef.0123456789abcdef".parse().unwrap();
        assert_eq!(format!("{token:?}"), "Token(abcdef.…)");
        let error = "abcdef.0123456789abcde".parse::<Token>().unwrap_err();
        assert!(!error.to_string().contains("0123"), "{error}");
    }
}
