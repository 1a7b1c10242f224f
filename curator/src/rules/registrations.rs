//! Registrations, as a resource: a named key that signs JWTs, each of which admits nodes by the same policy.

use std::time::Duration;

use hearth_model::{
    AdmissionPolicy, DEFAULT_PORT, Invalid, Jwt, Reason, Refusal, RegistrationName, Rights,
    TokenTerms, UserRole, format_time,
};
use hearth_pki::{PrivateKey, PublicKey, jwt};
use jiff::Timestamp;

use super::resource::{self, Change, Diff, Request, Resource};
use super::{policy, scope};
use crate::records::{ClusterRecord, RegistrationRecord};
use crate::store::{State, Txn};

pub(crate) const PATH: &str = "/registrations/";
/// A JWT of a key that is older than these looks like a guess.
const EARLIER_KEYS: usize = 16;
/// The curator that signed a JWT may be this far ahead of the one that checks it.
const CLOCK_LEEWAY: i64 = 600;
const MAX_URL_BYTES: usize = 1024;

/// A registration that is to be made. The `ttl` of its terms is that of each JWT.
pub(crate) struct NewRegistration {
    pub url: Option<String>,
    pub terms: TokenTerms,
}

impl RegistrationRecord {
    pub fn uses_left(&self) -> Option<u32> {
        self.policy.uses.map(|uses| uses.saturating_sub(self.used))
    }

    pub fn duration(&self) -> Option<Duration> {
        self.expires?.duration_since(self.issued).try_into().ok()
    }

    pub fn public_key(&self) -> Option<PublicKey> {
        self.key.as_ref().map(PrivateKey::public)
    }

    pub fn jwt(&self, state: &State, name: &RegistrationName) -> Result<Jwt, Refusal> {
        let claims = jwt::Claims {
            iss: issuer(state)?,
            sub: self.uri.clone(),
            aud: self.uri.clone(),
            iat: self.issued.as_second(),
            nbf: self.issued.as_second(),
            exp: self.expires.map(Timestamp::as_second),
            jti: self.serial.to_string(),
        };
        let key = self.key.as_ref().ok_or_else(|| resource::missing::<Self>(name))?;
        Ok(jwt::sign(name, key, &claims)?)
    }

    /// Dates the next JWT. Its times are whole seconds, so its life is rounded up.
    fn issue(&mut self, duration: Option<Duration>, now: Timestamp) -> Result<(), Invalid> {
        let too_long = |_| Invalid::new("the duration is too long; use 0 for no limit");
        let whole = |life: Duration| Duration::from_secs(life.as_secs_f64().ceil() as u64);
        (self.serial, self.issued) =
            (self.serial + 1, Timestamp::from_second(now.as_second()).unwrap_or(now));
        let life = duration.filter(|life| !life.is_zero()).map(whole);
        self.expires =
            life.map(|life| self.issued.checked_add(life)).transpose().map_err(too_long)?;
        Ok(())
    }

    fn replace_key(&mut self, key: Option<PrivateKey>) {
        self.earlier_keys.splice(..0, self.public_key());
        self.earlier_keys.truncate(EARLIER_KEYS);
        self.key = key;
        self.shown_to.clear();
    }

    /// For the audit log.
    fn describe(&self) -> String {
        let expires = self.expires.map_or("never".into(), format_time);
        format!("expires: {expires}; {}", policy::describe(&self.policy))
    }
}

impl Resource for RegistrationRecord {
    type Name = RegistrationName;
    type Spec = NewRegistration;
    const NOUN: &str = "registration";
    const COMMAND: &str = "ctl registration";

    fn id(name: &RegistrationName, _: &Self::Spec) -> RegistrationName {
        name.clone()
    }

    fn id_by_name(_: &State, name: &RegistrationName) -> Option<RegistrationName> {
        Some(name.clone())
    }

    fn check_scope(
        _: &mut Txn,
        _: &RegistrationName,
        new: &NewRegistration,
        by: &Rights,
    ) -> Result<(), Refusal> {
        scope::check_policy(&by.selector, &new.terms.policy)
    }

    fn is_seen(&self, _: &State, _: &RegistrationName, by: &Rights) -> bool {
        by.selector.matches(&self.policy.labels)
    }

    fn validate(txn: &mut Txn, new: &NewRegistration, by: UserRole) -> Result<(), Refusal> {
        policy::check(txn.unguarded(), &new.terms.policy, &new.terms.description, by)?;
        Ok(new.url.as_deref().map_or(Ok(()), check_url)?)
    }

    /// Whoever gets a registration has its JWT, and can make a node with its roles.
    fn authorize(&self, txn: &mut Txn, by: UserRole) -> Result<(), Refusal> {
        policy::check_roles(txn.unguarded(), &self.policy.roles, by)
    }

    fn matches(&self, new: &NewRegistration) -> bool {
        let duration = self.duration().unwrap_or_default();
        TokenTerms::new(duration, self.policy.clone(), self.description.clone()) == new.terms
            && new.url.as_ref().is_none_or(|url| *url == self.uri)
    }

    /// One that exists stays as it is, since its JWTs are in use.
    fn change(
        txn: &mut Txn,
        name: &RegistrationName,
        new: &NewRegistration,
        diff: Diff<Self>,
        request: Request,
    ) -> Result<Change<Self>, Refusal> {
        if let Some(old) = diff.stored() {
            return Ok(Change::Keep(old.clone()));
        }
        let tombstone = txn.get::<Self>(name);
        let mut record = Self {
            key: Some(PrivateKey::generate()),
            earlier_keys: tombstone.map(|old| old.earlier_keys.clone()).unwrap_or_default(),
            key_rotation: super::rotation::count(txn),
            uri: new.url.clone().map_or_else(|| default_uri(txn, name), Ok)?,
            description: new.terms.description.clone(),
            policy: new.terms.policy.clone(),
            used: 0,
            created: request.now,
            serial: 0,
            issued: request.now,
            expires: None,
            shown_to: txn.author().into_iter().collect(),
        };
        record.issue(new.terms.ttl, request.now)?;
        let description = record.describe();
        Ok(Change::Write(record, description))
    }

    /// The tombstone tells the holder of a JWT that it was revoked.
    fn on_delete(
        &self,
        _: &State,
        _: &RegistrationName,
        _: Request,
    ) -> Result<Option<Self>, Refusal> {
        let mut tombstone = self.clone();
        tombstone.replace_key(None);
        Ok(Some(tombstone))
    }

    fn is_tombstone(&self) -> bool {
        self.key.is_none()
    }
}

/// Notes that the caller is given a registration's JWT.
pub(crate) fn show(
    txn: &mut Txn,
    name: &RegistrationName,
    by: UserRole,
) -> Result<RegistrationRecord, Refusal> {
    let mut record = resource::get::<RegistrationRecord>(txn, name, by)?.clone();
    record.shown_to.extend(txn.author());
    txn.put(name, &record);
    Ok(record)
}

/// What the next JWT is signed with, and the sign that an earlier try of the same call has signed it.
pub(crate) enum Reissue {
    SameKey { serial: Option<u64> },
    NewKey { old: Option<String> },
}

/// A `duration` of `None` keeps the one that it has.
pub(crate) fn reissue(
    txn: &mut Txn,
    name: &RegistrationName,
    how: &Reissue,
    duration: Option<Duration>,
    by: UserRole,
    now: Timestamp,
) -> Result<RegistrationRecord, Refusal> {
    // An answer that changes nothing else has the JWT too.
    let mut record = show(txn, name, by)?;
    match how {
        Reissue::SameKey { serial: Some(seen) } if record.serial > *seen => return Ok(record),
        Reissue::SameKey { .. } => {}
        Reissue::NewKey { old: Some(old) }
            if record.public_key().is_some_and(|key| key.to_pem() != *old) =>
        {
            return Ok(record);
        }
        Reissue::NewKey { .. } => {
            record.replace_key(Some(PrivateKey::generate()));
            record.key_rotation = super::rotation::count(txn);
        }
    }
    record.issue(duration.or(record.duration()), now)?;
    record.shown_to.extend(txn.author());
    txn.describe(record.describe());
    txn.put(name, &record);
    Ok(record)
}

/// Takes one use.
pub(crate) fn spend<'a>(
    txn: &mut Txn<'a>,
    jwt: &Jwt,
    now: Timestamp,
) -> Result<(RegistrationName, &'a AdmissionPolicy), Refusal> {
    let (name, record) = verify(txn, jwt, None, now)?;
    // An unlimited one's record is never written, so that a fleet does not queue on it.
    if record.policy.uses.is_some() {
        txn.put(&name, &RegistrationRecord { used: record.used + 1, ..record.clone() });
    }
    Ok((name, &record.policy))
}

/// Checks that a JWT could admit a node now, and is for `path` if it was sent to one. Only a JWT that
/// the cluster has signed gets any refusal but [`unknown_jwt`].
pub(crate) fn verify<'a>(
    txn: &mut Txn<'a>,
    jwt: &Jwt,
    path: Option<&str>,
    now: Timestamp,
) -> Result<(RegistrationName, &'a RegistrationRecord), Refusal> {
    let name = jwt::registration(jwt).ok_or_else(unknown_jwt)?;
    let record = txn.get::<RegistrationRecord>(&name).ok_or_else(unknown_jwt)?;
    let refuse = |reason, what: String| {
        Err(Refusal::new(reason, format!("this JWT of registration {name} {what}")))
    };
    let Some(claims) = record.public_key().and_then(|key| jwt::verify(jwt, &key)) else {
        if record.earlier_keys.iter().all(|key| jwt::verify(jwt, key).is_none()) {
            return Err(unknown_jwt());
        }
        return refuse(Reason::TokenRevoked, "was revoked, by `ctl registration rotate` or `delete`; get a current one with `ctl registration show`".into());
    };
    let is_own_path = |path: &str| {
        path.strip_prefix(PATH) == Some(name.as_str())
            || record.uri.parse::<http::Uri>().is_ok_and(|uri| uri.path() == path)
    };
    if claims.iss != issuer(txn.unguarded())?
        || [&claims.sub, &claims.aud] != [&record.uri; 2]
        || !path.is_none_or(is_own_path)
    {
        return refuse(Reason::TokenInvalid, "is for another audience".into());
    }
    let time =
        |second| Timestamp::from_second(second).map_or("a time out of range".into(), format_time);
    if let Some(end) = claims.exp.filter(|end| *end <= now.as_second()) {
        let message =
            format!("expired at {}; get another with `ctl registration renew {name}`", time(end));
        return refuse(Reason::TokenExpired, message);
    }
    if claims.nbf > now.as_second() + CLOCK_LEEWAY {
        return refuse(
            Reason::TokenInvalid,
            format!(
                "is not valid until {}, and the curator's clock says {}",
                time(claims.nbf),
                format_time(now)
            ),
        );
    }
    if record.uses_left() == Some(0) {
        let message = "has spent its last use; make another registration".into();
        return refuse(Reason::TokenSpent, message);
    }
    Ok((name, record))
}

pub(crate) fn unknown_jwt() -> Refusal {
    let message =
        "the cluster does not know this JWT; get a current one with `ctl registration show`";
    Refusal::new(Reason::TokenInvalid, message)
}

fn issuer(state: &State) -> Result<String, Refusal> {
    Ok(format!("spiffe://{}", state.single::<ClusterRecord>()?.config.domain))
}

fn check_url(url: &str) -> Result<(), Invalid> {
    let is_fit = |uri: http::Uri| {
        uri.scheme_str() == Some("https")
            && uri
                .authority()
                .is_some_and(|host| !host.host().is_empty() && !host.as_str().contains('@'))
    };
    if url.len() > MAX_URL_BYTES || !url.is_ascii() || !url.parse().is_ok_and(is_fit) {
        return Err(Invalid::new(
            "a registration's URL is https://HOST[:PORT]/PATH, in ASCII and with no user name",
        ));
    }
    Ok(())
}

fn default_uri(txn: &mut Txn, name: &RegistrationName) -> Result<String, Refusal> {
    let port = txn.unguarded().endpoints()?.first().map_or(DEFAULT_PORT, |first| first.port());
    Ok(format!("https://{}:{port}{PATH}{name}", txn.single::<ClusterRecord>()?.config.domain))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::read_golden;

    #[test]
    fn a_stored_registration_signs_the_jwt_that_it_did() {
        let (state, _) = read_golden(include_str!("../../golden/store-1-admission.json"));
        let name = "edge".parse().unwrap();
        let jwt = state.get::<RegistrationRecord>(&name).unwrap().jwt(&state, &name).unwrap();
        assert!(
            include_str!("../../../lib/nodefile/golden/register-1-jwt.toml").contains(jwt.expose())
        );
    }
}
