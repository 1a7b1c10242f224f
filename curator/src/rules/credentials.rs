//! The credentials that stay valid after the user who made them is revoked.
//!
//! A record names its [`Author`]. If an earlier release wrote the record, the audit log names the author.

use std::collections::{BTreeSet, HashMap};

use hearth_model::{NodeId, Reason, Refusal, Role, UserName, UserRole, format_time};
use jiff::Timestamp;

use super::{groups, policy, seals, sso, users};
use crate::records::*;
use crate::store::{State, Txn};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Invitation,
    User,
    Token,
    Registration,
    Host,
    Trust,
    Permit,
    Group,
}

/// Something that can let a machine or a person in, or has done so and still stands.
pub(crate) struct Credential {
    pub author: Author,
    pub kind: Kind,
    /// What the command that ends it takes.
    pub id: String,
    pub detail: String,
}

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Invitation => "invitation",
            Self::User => "user",
            Self::Token => "token",
            Self::Registration => "registration",
            Self::Host => "host",
            Self::Trust => "trust",
            Self::Permit => "permit",
            Self::Group => "group",
        }
    }
}

/// Whether the author has since been revoked, and no admin has chosen to keep what they made.
pub(crate) fn needs_review(state: &State, author: &Author) -> bool {
    if author.user.is_sso() {
        return sso::needs_review(state, author);
    }
    state.get::<UserRecord>(&author.user).is_some_and(|user| {
        (user.revoked.is_some() || user.generation != author.generation)
            && user.kept_generation.is_none_or(|kept| author.generation > kept)
    })
}

/// Accepts what a user made before being revoked. Returns whether that is a change.
pub(crate) fn keep(txn: &mut Txn, name: &UserName) -> Result<bool, Refusal> {
    if name.is_sso() {
        return sso::keep_credentials(txn, name);
    }
    let user = users::find(txn, name)?;
    let generation = match user.revoked {
        Some(_) => user.generation,
        None if !user.earlier_keys.is_empty() => user.generation.saturating_sub(1),
        None => {
            let message = format!("{name} has not been revoked, so there is nothing to keep");
            return Err(Refusal::new(Reason::Conflict, message));
        }
    };
    Ok(txn.put(name, &UserRecord { kept_generation: Some(generation), ..user.clone() }))
}

/// The credentials of the authors that are `wanted`, by user.
pub(crate) fn list(
    state: &State,
    wanted: impl Fn(&Author) -> bool,
    now: Timestamp,
) -> Vec<Credential> {
    let (history, mut found) = (History::of(state), Vec::new());
    let mut add = |kind, id: String, authors: Vec<Author>, detail: &dyn Fn() -> String| {
        let mut authors: Vec<_> = authors.into_iter().filter(&wanted).collect();
        authors.dedup_by(|one, other| one.user == other.user);
        let credential = |author| Credential { author, kind, id: id.clone(), detail: detail() };
        found.extend(authors.into_iter().map(credential));
    };
    let until = |expires: Option<Timestamp>| expires.map_or("never".into(), format_time);
    for (name, user) in state.all::<UserRecord>().filter(|(_, user)| user.revoked.is_none()) {
        let kind = match user.has_logged_in() {
            true => Kind::User,
            false if user.invitation_expires > now => Kind::Invitation,
            false => continue,
        };
        let author = match user.inviter_generation {
            Some(generation) => Author { user: user.invited_by.clone(), generation },
            None => author_at(state, user.invited_by.clone(), user.invited),
        };
        let mut authors = user.changed_by.clone();
        authors.insert(author);
        add(kind, name.to_string(), Vec::from_iter(authors), &|| format!("role: {}", user.rights));
    }
    for (id, token) in state.all::<TokenRecord>().filter(|(_, token)| token.end(now).is_none()) {
        let authors = history.unless(&token.made_by, Kind::Token, &id.to_string());
        add(Kind::Token, id.to_string(), authors, &|| {
            format!("expires: {}; {}", until(token.expires), policy::describe(&token.policy))
        });
    }
    // Its dates say nothing: an earlier JWT may outlast the latest.
    for (name, record) in state.all::<RegistrationRecord>() {
        if record.key.is_some() && record.uses_left() != Some(0) {
            let mut authors = record.shown_to.clone();
            authors.extend(
                history
                    .unless(&None, Kind::Registration, name.as_str())
                    .into_iter()
                    .filter(|logged| record.shown_to.iter().all(|known| known.user != logged.user)),
            );
            add(Kind::Registration, name.to_string(), Vec::from_iter(authors), &|| {
                policy::describe(&record.policy)
            });
        }
    }
    for (id, host) in state.all::<HostRecord>() {
        let authors = history.unless(&host.made_by, Kind::Host, host.name.as_str());
        add(Kind::Host, host.name.to_string(), authors, &|| match state.get::<NodeRecord>(id) {
            Some(_) => admitted(id),
            None => policy::describe(&host.policy),
        });
    }
    for (id, entry) in state.all::<TrustRecord>() {
        let authors = history.unless(&entry.made_by, Kind::Trust, &id.to_string());
        add(Kind::Trust, id.to_string(), authors, &|| match &entry.subject {
            Trusted::Ca { name, .. } => name.clone(),
            Trusted::Ek { admitted: Some(node), .. } => admitted(node),
            Trusted::Ek { policy: Some(policy), .. } => policy::describe(policy),
            Trusted::Ek { hash, .. } => hash.to_string(),
        });
    }
    for (group, grant) in groups::list(state) {
        add(Kind::Group, group.to_string(), vec![grant.made_by.clone()], &|| {
            format!("role: {}", grant.rights)
        });
    }
    // A permit is too short-lived to outlast its audit entry.
    for (id, _) in state.all::<PermitRecord>() {
        if let Some(permit) = seals::current_permit(state, *id, now) {
            let authors = history.unless(&None, Kind::Permit, id.as_str());
            add(Kind::Permit, id.to_string(), authors, &|| {
                format!("{} may reseal until {}", state.name(id), format_time(permit.expires))
            });
        }
    }
    found.sort_by(|one, other| one.author.user.cmp(&other.author.user));
    found
}

/// A credential that can still give a node this role, and that someone who is no admin has made or seen.
pub(crate) fn lesser_grant_of(state: &State, role: &Role, now: Timestamp) -> Option<Credential> {
    let is_admin = |author: &Author| {
        author.user == UserName::owner()
            || state
                .get::<UserRecord>(&author.user)
                .is_some_and(|user| user.rights.role == UserRole::Admin)
            || state
                .get(&author.user)
                .and_then(|user| sso::present_grant(state, &author.user, user).ok())
                .is_some_and(|(_, rights)| rights.role == UserRole::Admin)
    };
    let policy = |Credential { kind, id, .. }: &Credential| match kind {
        Kind::Token => Some(&state.get::<TokenRecord>(&id.parse().ok()?)?.policy),
        Kind::Registration => Some(&state.get::<RegistrationRecord>(&id.parse().ok()?)?.policy),
        Kind::Host => state
            .all::<HostRecord>()
            .find(|(node, host)| {
                host.name.as_str() == id && state.get::<NodeRecord>(node).is_none()
            })
            .map(|(_, host)| &host.policy),
        _ => None,
    };
    list(state, |author| !is_admin(author), now)
        .into_iter()
        .find(|one| policy(one).is_some_and(|policy| policy.roles.contains(role)))
}

fn admitted(node: &NodeId) -> String {
    format!("has admitted node {node}")
}

/// A user's generation is known only since their latest invitation. Any earlier one counts as 0.
fn author_at(state: &State, user: UserName, time: Timestamp) -> Author {
    if let Some(record) = state.get::<SsoUserRecord>(&user) {
        return Author {
            user,
            generation: if time >= record.admitted { record.generation } else { 0 },
        };
    }
    let is_current =
        |record: &&UserRecord| record.earlier_keys.is_empty() || time >= record.invited;
    let generation = state.get(&user).filter(is_current).map_or(0, |record| record.generation);
    Author { user, generation }
}

/// Who the audit log says has made each credential, or has been shown it since.
struct History(HashMap<(Kind, String), BTreeSet<Author>>);

impl History {
    fn of(state: &State) -> Self {
        let mut authors = HashMap::<_, BTreeSet<_>>::new();
        for (id, entry) in state.all::<AuditRecord>() {
            let target = entry.target.as_str();
            let (kind, target, is_new) = match entry.action.as_str() {
                "token.create" => (Kind::Token, target, true),
                "token.refresh" => {
                    let new = entry.detail.strip_prefix("replaced by ");
                    (
                        Kind::Token,
                        new.and_then(|rest| rest.split(';').next()).unwrap_or_default(),
                        true,
                    )
                }
                "registration.create" | "registration.rotate" => (Kind::Registration, target, true),
                "registration.show" | "registration.renew" => (Kind::Registration, target, false),
                "host.apply" => (Kind::Host, target, false),
                "host.delete" => {
                    authors.remove(&(Kind::Host, target.to_owned()));
                    continue;
                }
                "trust.add" => (Kind::Trust, target, true),
                "node.reseal" => (Kind::Permit, target, true),
                _ => continue,
            };
            let known = authors.entry((kind, target.to_owned())).or_default();
            if is_new {
                known.clear();
            }
            known.extend(entry.actor.parse().ok().map(|user| author_at(state, user, id.time)));
        }
        Self(authors)
    }

    /// The log's authors, unless the record has its own.
    fn unless(&self, recorded: &Option<Author>, kind: Kind, id: &str) -> Vec<Author> {
        match recorded {
            Some(author) => vec![author.clone()],
            None => self.0.get(&(kind, id.to_owned())).into_iter().flatten().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value};

    use super::*;
    use crate::rules::tests::apply;

    const NOW: Timestamp = Timestamp::constant(1_798_205_800, 0);

    fn load(records: &Map<String, Value>) -> State {
        let mut state = State::default();
        for (path, record) in records {
            state.apply(path, 1, Some(record.to_string().as_bytes())).unwrap();
        }
        state
    }

    fn to_review(state: &State) -> Vec<String> {
        let line =
            |one: Credential| format!("{} {} {}", one.author.user, one.kind.as_str(), one.id);
        list(state, |author| needs_review(state, author), NOW).into_iter().map(line).collect()
    }

    #[test]
    fn stored_authors_are_listed_with_no_audit_log_until_an_admin_keeps_them() {
        let records: Map<_, _> =
            serde_json::from_str(include_str!("../../golden/store-1-authors.json")).unwrap();
        let mut state = load(&records);
        assert_eq!(state.tables().dump(), records);
        // alice was invited again, and has made the Host since. What carol made has been kept.
        assert_eq!(
            to_review(&state),
            ["alice invitation bob", "alice token owu5eu", "alice registration edge"]
        );
        let alice = "alice".parse().unwrap();
        assert_eq!(apply(&mut state, |txn| keep(txn, &alice)), Ok(true));
        assert_eq!(to_review(&state), [""; 0]);
        apply(&mut state, |txn| users::revoke(txn, &alice, NOW)).unwrap();
        assert_eq!(to_review(&state), ["alice host db-1"]);
    }

    #[test]
    fn the_audit_log_names_the_author_of_a_record_that_has_none() {
        let text =
            include_str!("../../golden/store-1-admission.json").replace("\"owner\",", "\"alice\",");
        let mut state =
            load(serde_json::from_str::<Value>(&text).unwrap()["records"].as_object().unwrap());
        assert_eq!(to_review(&state), [""; 0]);
        apply(&mut state, |txn| users::revoke(txn, &"alice".parse().unwrap(), NOW)).unwrap();
        assert_eq!(
            to_review(&state),
            [
                "alice invitation bob",
                "alice token owu5eu",
                "alice registration edge",
                "alice host db-1"
            ]
        );
    }
}
