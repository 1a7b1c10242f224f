//! Reading an ID token, and judging its claims. `keys` checks its signature.

use std::collections::BTreeSet;

use data_encoding::BASE64URL_NOPAD;
use hearth_model::oidc::{GroupName, OidcConfig};
use hearth_model::{Reason, Refusal, UserName, format_time, one_line};
use jiff::{SignedDuration, Timestamp};
use jsonwebtoken::{Algorithm, AlgorithmFamily};
use serde_json::Value;

pub const MAX_TOKEN_BYTES: usize = 64 << 10;
const MAX_SUBJECT_BYTES: usize = 255;
/// How far the provider's clock may be ahead.
const CLOCK_LEEWAY: SignedDuration = SignedDuration::from_mins(1);

/// Whom a provider vouches for. Only [`Verifier`](crate::Verifier) gives one out.
#[derive(Debug)]
#[non_exhaustive]
pub struct Identity {
    /// With the issuer, this is the person. Their name may change, or be another's too.
    pub subject: String,
    pub name: UserName,
    pub groups: BTreeSet<GroupName>,
    pub issued: Timestamp,
}

/// A token that is not yet verified.
pub(crate) struct IdToken<'a> {
    pub text: &'a str,
    pub algorithm: Algorithm,
    pub algorithm_name: String,
    pub key_id: Option<String>,
    claims: Value,
}

impl<'a> IdToken<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Refusal> {
        if text.len() > MAX_TOKEN_BYTES {
            return Err(invalid(format!("is over {} KiB", MAX_TOKEN_BYTES >> 10)));
        }
        let object = |part: &str| {
            let json = BASE64URL_NOPAD.decode(part.as_bytes()).ok()?;
            serde_json::from_slice(&json).ok().filter(Value::is_object)
        };
        let parts = match text.splitn(4, '.').collect::<Vec<_>>()[..] {
            [header, claims, _] => object(header).zip(object(claims)),
            _ => None,
        };
        let (header, claims) = parts.ok_or_else(|| invalid("is not a signed JWT"))?;
        let name = header["alg"].as_str().unwrap_or_default();
        // With HMAC, the provider's public key would do as the secret.
        let algorithm = name.parse::<Algorithm>().ok();
        let algorithm =
            algorithm.filter(|one| one.family() != AlgorithmFamily::Hmac).ok_or_else(|| {
                invalid(format!(
                    "has the algorithm {name:.16}, and needs an RSA, ECDSA or EdDSA signature"
                ))
            })?;
        if header.get("crit").is_some() {
            return Err(invalid("has a critical header that Hearth does not know"));
        }
        let key_id = header["kid"].as_str().map(Into::into);
        Ok(Self { text, algorithm, algorithm_name: name.into(), key_id, claims })
    }

    /// Whom the token names, if its signature turns out to be good.
    pub fn check(&self, config: &OidcConfig, now: Timestamp) -> Result<Identity, Refusal> {
        let issuer = self.text_of("iss").unwrap_or("no one");
        if issuer != config.issuer {
            return Err(invalid(format!(
                "is from the issuer {issuer:.200}, and oidc_issuer is {}",
                config.issuer
            )));
        }
        self.check_audience(&config.client_id)?;
        let subject = self.text_of("sub").filter(|subject| subject.len() <= MAX_SUBJECT_BYTES);
        let subject = subject.ok_or_else(|| lacks("sub"))?;
        Ok(Identity {
            issued: self.check_dates(now)?,
            subject: subject.into(),
            name: UserName::from_claim(self.name(&config.name_claim).unwrap_or(subject))?,
            groups: strings(self.claim(&config.groups_claim)).flat_map(str::parse).collect(),
        })
    }

    fn check_audience(&self, client_id: &str) -> Result<(), Refusal> {
        let audiences: Vec<_> = strings(&self.claims["aud"]).collect();
        if !audiences.contains(&client_id) {
            return Err(invalid(format!(
                "is for the audience [{:.200}], and oidc_client_id is {client_id}",
                audiences.join(", ")
            )));
        }
        match self.text_of("azp") {
            Some(party) if party != client_id => Err(invalid(format!(
                "was issued to the client {party:.200}, and not to {client_id}"
            ))),
            _ => Ok(()),
        }
    }

    /// Returns when the token was issued.
    fn check_dates(&self, now: Timestamp) -> Result<Timestamp, Refusal> {
        let time = |name| {
            let seconds = self.claims[name].as_f64();
            seconds.and_then(|at| Timestamp::from_second(at as i64).ok()).ok_or_else(|| lacks(name))
        };
        let (issued, expires) = (time("iat")?, time("exp")?);
        let start = if self.claims["nbf"].is_null() { issued } else { time("nbf")?.max(issued) };
        let refuse = |reason, what, at| {
            let (at, now) = (format_time(at), format_time(now));
            let message = format!("the ID token {what} {at}, and the curator's clock says {now}");
            Err(Refusal::new(reason, message))
        };
        if expires <= now {
            refuse(Reason::TokenExpired, "expired at", expires)
        } else if start.duration_since(now) > CLOCK_LEEWAY {
            refuse(Reason::ClockSkew, "is not valid before", start)
        } else {
            Ok(issued)
        }
    }

    fn name(&self, claim: &str) -> Option<&str> {
        // At some providers, people can type in any address, and it may be their user name too.
        let verified = &self.claims["email_verified"];
        match claim {
            "" | "email" if *verified == false || *verified == "false" => None,
            "" => self.text_of("email").or_else(|| self.text_of("preferred_username")),
            claim => self.text_of(claim),
        }
    }

    fn text_of(&self, claim: &str) -> Option<&str> {
        self.claim(claim).as_str().filter(|text| !text.is_empty())
    }

    /// The claim with this name, which may be a URL; or else the one at this path, such as `realm_access.roles`.
    fn claim(&self, name: &str) -> &Value {
        let nested = || name.split('.').fold(&self.claims, |object, key| &object[key]);
        self.claims.get(name).unwrap_or_else(nested)
    }
}

/// A claim with one value need not be a list.
fn strings(claim: &Value) -> impl Iterator<Item = &str> {
    claim
        .as_array()
        .map_or(std::slice::from_ref(claim), Vec::as_slice)
        .iter()
        .flat_map(Value::as_str)
}

fn lacks(claim: &str) -> Refusal {
    invalid(format!("has no valid claim {claim}"))
}

pub(crate) fn invalid(what: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::TokenInvalid, one_line(&format!("the ID token {what}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(claims: &[u8]) -> Result<Identity, Refusal> {
        let mut config = OidcConfig::default();
        (config.issuer, config.client_id) = ("https://id.example".into(), "hearth".into());
        config.groups_claim = "access.roles".into();
        let [header, claims] =
            [br#"{"alg":"RS256"}"#, claims].map(|part| BASE64URL_NOPAD.encode(part));
        IdToken::parse(&format!("{header}.{claims}."))?
            .check(&config, Timestamp::from_second(1000).unwrap())
    }

    fn claims_with(changes: Value) -> String {
        let mut claims = json!({"iss": "https://id.example", "aud": "hearth", "sub": "7", "iat": 990, "exp": 1001});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.to_string()
    }

    #[test]
    fn each_claim_is_judged() {
        for (changes, cause) in [
            (json!({"iss": ["https://id.example"]}), "issuer"),
            (json!({"aud": null}), "audience"),
            (json!({"aud": ["hearth", "wiki"], "azp": "wiki"}), "client wiki"),
            (json!({"azp": "wiki"}), "client wiki"),
            (json!({"sub": ""}), "claim sub"),
            (json!({"iat": null}), "claim iat"),
            (json!({"exp": 1e300}), "claim exp"),
            (json!({"exp": 1000}), "expired"),
            (json!({"iat": 1061, "exp": 2000}), "not valid before"),
            (json!({"nbf": 1061}), "not valid before"),
        ] {
            let message = check(claims_with(changes).as_bytes()).unwrap_err().message;
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn names_and_groups_come_in_several_forms() {
        let read = |changes| {
            let identity = check(claims_with(changes).as_bytes()).unwrap();
            format!("{} {}", identity.name, json!(identity.groups))
        };
        assert_eq!(read(json!({"access.roles": "ops"})), r#"7@sso ["ops"]"#);
        let nested = json!({"email": "a@b", "access": {"roles": ["/x/y", 1, " admins"]}});
        assert_eq!(read(nested), r#"a@b ["/x/y"]"#);
        let unverified =
            json!({"email": "a@b", "email_verified": false, "preferred_username": "a@b"});
        assert_eq!(read(unverified), "7@sso []");
    }

    #[test]
    fn fuzz_claims() {
        let sample = claims_with(json!({"email": "a@b", "access": {"roles": ["ops"]}}));
        hearth_fuzz::fuzz(&[sample], |claims| check(claims).is_ok());
    }

    #[test]
    fn fuzz_headers() {
        hearth_fuzz::fuzz(&[r#"{"alg":"RS256","kid":"1","typ":"JWT"}"#], |header| {
            let text = format!("{}.e30.", BASE64URL_NOPAD.encode(header));
            IdToken::parse(&text)
                .inspect(|token| assert!(!token.algorithm_name.starts_with("HS")))
                .inspect_err(|refusal| assert!(!refusal.message.contains(char::is_control)))
                .is_ok()
        });
    }
}
