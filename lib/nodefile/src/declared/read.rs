//! Reads a file into documents, and finds as many of its errors as it can.

use std::collections::BTreeSet;
use std::path::Path;

use hearth_attest::{EkHash, PcrValues, VendorCertificate, boot};
use hearth_model::remote::RemoteConfig;
use hearth_model::{
    AdmissionPolicy, ClusterConfig, DocumentKind, Invalid, LinkLimits, OFFLINE_LIMITS, Rights,
    Role, TokenTerms, parse_duration,
};

use super::{Document, NodeSpec, Settings, Spec};
use crate::document::{self, Fields, Item};
use crate::error::Errors;
use crate::sources::{self, Sources};
use crate::{Error, Host, hosts, read, service};

/// A document, and where it stands in its file.
pub struct Located {
    pub document: Document,
    /// `None` in JSON.
    pub line: Option<usize>,
    lines: Vec<(String, usize)>,
}

impl Located {
    /// The line of one of its keys, or else its first.
    pub fn line_of(&self, key: &str) -> Option<usize> {
        self.lines.iter().find(|(own, _)| own == key).map(|(_, line)| *line).or(self.line)
    }
}

impl Document {
    /// A file has one document, or else several Hosts, or a bundle of CAs.
    pub fn load(path: &Path, sources: &mut Sources) -> Result<Vec<Located>, Vec<Error>> {
        let text = sources::load_text(path).map_err(|error| vec![error])?;
        let placed = |error| Error { path: Some(path.into()), ..error };
        Self::parse(&text, sources).map_err(|errors| errors.into_iter().map(placed).collect())
    }

    pub fn parse(text: &str, sources: &mut Sources) -> Result<Vec<Located>, Vec<Error>> {
        if text.trim_start().starts_with('{') {
            let locate =
                |host| Located { document: Spec::Host(host).into(), line: None, lines: Vec::new() };
            let hosts = Host::parse_all(text.as_bytes()).map_err(|error| vec![error])?;
            return Ok(hosts.into_iter().map(locate).collect());
        }
        let value = document::parse(text).map_err(|error| vec![error])?;
        let (root, mut errors) = (Item::root(text, &value), Errors::default());
        let tables = read_file(&root, sources, &mut errors);
        errors.finish()?;
        let ends: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line = |item: &Item| ends.partition_point(|end| *end < item.offset()) + 1;
        let locate = |(table, document): (Item, Document)| {
            let entries = table.entries().unwrap_or_default();
            let lines: Vec<_> = entries.iter().map(|one| (one.key.to_owned(), line(one))).collect();
            Located { document, line: Some(line(entries.first().unwrap_or(&table))), lines }
        };
        Ok(tables.into_iter().flatten().map(locate).collect())
    }
}

/// A kind's keys, besides `kind` and `version`.
fn keys(kind: DocumentKind) -> &'static [&'static str] {
    match kind {
        DocumentKind::Settings => ClusterConfig::KEYS,
        DocumentKind::Host => hosts::KEYS,
        DocumentKind::Registration => {
            &["name", "description", "url", "duration", "uses", "auto_approve", "roles", "labels"]
        }
        DocumentKind::Policy => &["name", "selector", "artifact", "pcrs"],
        DocumentKind::Trust => &["ca", "ek", "admits", "roles", "labels"],
        DocumentKind::OfflinePolicy => &["name", "selector", "for", "alone"],
        DocumentKind::LinkPolicy => &["name", "selector", "heartbeat", "download", "upload"],
        DocumentKind::Group => &["name", "role", "selector"],
        DocumentKind::Node => &["name", "id", "roles", "labels"],
        _ => service::KEYS,
    }
}

fn read_file<'a>(
    root: &Item<'a>,
    sources: &mut Sources,
    errors: &mut Errors,
) -> Option<Vec<(Item<'a>, Document)>> {
    errors.ok(root.check_version("a document"))?;
    let entries = errors.ok(root.entries())?;
    let find = |key| entries.iter().find(|entry| entry.key == key);
    let kind = match (find("kind"), find("host")) {
        (Some(kind), _) => errors.ok(kind.parse())?,
        (None, Some(_)) => DocumentKind::Host,
        (None, None)
            if ["command", "image", "selector", "role"].iter().any(|key| find(key).is_some()) =>
        {
            DocumentKind::Service
        }
        (None, None) => {
            let kinds: Vec<_> = DocumentKind::ALL.iter().map(|kind| kind.as_str()).collect();
            let words = format!(
                "the file has no kind; begin it with kind = \"…\", one of {}",
                kinds.join(", ")
            );
            return errors.ok(Err(root.error(words)));
        }
    };
    if kind == DocumentKind::Service {
        let (name, service, kept) = service::read(root, sources, errors)?;
        let document = Document { spec: Spec::Service(name, service.into()), kept };
        return Some(vec![(root.clone(), document)]);
    }
    if let Some(tables) = find("host").filter(|_| kind == DocumentKind::Host) {
        root.known_fields(&["kind", "version", "host"], hosts::home, errors);
        let one = |table: Item<'a>| {
            let fields = table.known_fields(hosts::KEYS, |_| None, errors)?;
            Some((table, Spec::Host(Host::from_fields(&fields, errors)?).into()))
        };
        return Some(tables.elements().into_iter().filter_map(one).collect());
    }
    let fields =
        root.known_fields(&[&["kind", "version"], keys(kind)].concat(), |_| None, errors)?;
    let mut reader = Reader { fields: &fields, sources, errors, kept: BTreeSet::new() };
    let specs = match kind {
        DocumentKind::Trust => reader.trust(root)?,
        DocumentKind::Settings => vec![reader.settings()],
        DocumentKind::Host => vec![Spec::Host(Host::from_fields(&fields, reader.errors)?)],
        DocumentKind::Registration => vec![reader.registration()?],
        DocumentKind::Policy => vec![reader.policy(root)?],
        DocumentKind::OfflinePolicy => vec![reader.offline_policy()?],
        DocumentKind::LinkPolicy => vec![reader.link_policy(root)?],
        DocumentKind::Group => vec![reader.group()?],
        _ => vec![reader.node()?],
    };
    let document = |spec| (root.clone(), Document { spec, kept: reader.kept.clone() });
    Some(specs.into_iter().map(document).collect())
}

/// Each method notes what is wrong and goes on, so it may give a value that is not to be used.
struct Reader<'a, 'b> {
    fields: &'a Fields<'a>,
    sources: &'a mut Sources<'b>,
    errors: &'a mut Errors,
    kept: BTreeSet<String>,
}

impl<'a> Reader<'a, '_> {
    fn settings(&mut self) -> Spec {
        let mut settings = Settings::default();
        for key in ClusterConfig::KEYS {
            match self.optional_with(key, |entry, sources| setting(entry, sources)) {
                Some(Some(value)) => settings.insert(key, value),
                Some(None) => {
                    settings.secrets.insert(key, Vec::new().into());
                    self.kept.insert(key.to_string());
                }
                None => {}
            }
        }
        Spec::Settings(settings)
    }

    fn registration(&mut self) -> Option<Spec> {
        let mut policy = self.grants();
        policy.auto_approve = self.optional("auto_approve", Item::flag).unwrap_or(false);
        policy.uses = self.optional("uses", |item| {
            let uses = item.scalar()?.replace('_', "").parse().ok().filter(|uses| *uses > 0);
            uses.ok_or_else(|| {
                item.error("uses is a whole number from 1; leave it out for no limit")
            })
        });
        let description = self.optional("description", Item::verbatim).unwrap_or_default();
        let duration = self.optional("duration", duration).unwrap_or_default();
        let url = self.optional("url", Item::scalar).map(String::from);
        let terms = TokenTerms::new(duration, policy, description.into());
        Some(Spec::Registration { name: self.required("name", Item::parse)?, url, terms })
    }

    fn policy(&mut self, root: &Item) -> Option<Spec> {
        let selector = self.optional("selector", Item::parse).unwrap_or_default();
        let artifact = self.optional("artifact", Item::parse);
        let (entries, mut pcrs) = (self.optional("pcrs", Item::entries), PcrValues::default());
        if self.fields.get("artifact").is_none() && entries.as_ref().is_none_or(Vec::is_empty) {
            self.errors.add(root.error("a policy needs an artifact, or values under [pcrs]"));
        }
        for entry in entries.iter().flatten() {
            let value = match entry.key.parse::<u8>() {
                Ok(boot::LOADER_PCR | boot::SYSTEM_PCR) if artifact.is_some() => {
                    Err(entry.error("PCRs 4 and 11 follow from the artifact; leave them out"))
                }
                Ok(index @ 0..24) if !pcrs.0.contains_key(&index) => {
                    entry.parse().map(|value| (index, value))
                }
                _ => Err(entry.error("a key under [pcrs] is a number from 0 to 23, given once")),
            };
            pcrs.0.extend(self.errors.ok(value));
        }
        Some(Spec::Policy { name: self.required("name", Item::parse)?, selector, pcrs, artifact })
    }

    fn trust(&mut self, root: &Item) -> Option<Vec<Spec>> {
        let given = |keys: &[&str]| keys.iter().find_map(|key| self.fields.get(key));
        let (grant, of_ek) =
            (given(&["roles", "labels"]), given(&["ek", "admits", "roles", "labels"]));
        match (self.fields.get("ca"), of_ek) {
            (Some(_), Some(stray)) => self
                .errors
                .ok(Err(stray.error("a CA takes no other key; give an ek a file of its own"))),
            (Some(_), None) => self.optional_with("ca", certificates),
            (None, None) => self.errors.ok(Err(root.error("the file has neither ca nor ek"))),
            (None, Some(_)) => {
                let (mut policy, admits) =
                    (self.grants(), self.optional("admits", Item::flag).unwrap_or(true));
                (policy.auto_approve, policy.uses) = (true, Some(1));
                if let Some(grant) = grant.filter(|_| !admits) {
                    self.errors
                        .add(grant.error("with admits = false, no node gets roles or labels"));
                }
                let hash = self.required("ek", |item| {
                    EkHash::parse_new(item.scalar()?).map_err(|cause| item.invalid(cause))
                });
                Some(vec![Spec::TrustedEk(hash?, admits.then_some(policy))])
            }
        }
    }

    fn offline_policy(&mut self) -> Option<Spec> {
        let (name, selector) =
            (self.required("name", Item::parse), self.required("selector", Item::parse));
        let (limit, alone) =
            (self.required("for", offline_limit), self.optional("alone", Item::flag));
        Some(Spec::OfflinePolicy {
            name: name?,
            selector: selector?,
            limit: limit?,
            alone: alone.unwrap_or(false),
        })
    }

    fn link_policy(&mut self, root: &Item) -> Option<Spec> {
        let (name, selector) =
            (self.required("name", Item::parse), self.required("selector", Item::parse));
        let heartbeat = self.optional("heartbeat", |item| {
            LinkLimits::check_heartbeat(duration(item)?).map_err(|cause| item.invalid(cause))
        });
        let download = self.optional("download", |item| {
            LinkLimits::check_download(item.parse()?).map_err(|cause| item.invalid(cause))
        });
        let limits = LinkLimits::new(heartbeat, download, self.optional("upload", Item::parse));
        // A limit that is wrong has its own error.
        let has_limit =
            ["heartbeat", "download", "upload"].iter().any(|key| self.fields.get(key).is_some());
        if let (Err(cause), false) = (&limits, has_limit) {
            self.errors.add(root.error(cause.to_string()));
        }
        Some(Spec::LinkPolicy { name: name?, selector: selector?, limits: limits.ok()? })
    }

    fn group(&mut self) -> Option<Spec> {
        let selector: hearth_model::Selector =
            self.optional("selector", Item::parse).unwrap_or_default();
        let name = self.required("name", Item::parse);
        let rights = self.required("role", |item| {
            Rights::new(item.scalar()?, selector).map_err(|cause| item.invalid(cause))
        });
        Some(Spec::Group(name?, rights?))
    }

    fn node(&mut self) -> Option<Spec> {
        let name = match self.fields.get("id") {
            Some(_) => self.optional("name", Item::parse),
            None => self.required("name", Item::parse),
        };
        Some(Spec::Node(NodeSpec {
            name,
            id: self.optional("id", Item::parse),
            roles: self.optional("roles", roles),
            labels: self.optional("labels", read::labels),
        }))
    }

    fn grants(&mut self) -> AdmissionPolicy {
        let mut policy = AdmissionPolicy::default();
        policy.roles = self.optional("roles", roles).unwrap_or_default();
        policy.labels = self.optional("labels", read::labels).unwrap_or_default();
        policy
    }

    fn optional<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&Item<'a>) -> Result<T, Error>,
    ) -> Option<T> {
        self.optional_with(key, |item, _| read(item))
    }

    fn optional_with<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&Item<'a>, &mut Sources) -> Result<T, Error>,
    ) -> Option<T> {
        self.errors.ok(read(self.fields.get(key)?, self.sources))
    }

    fn required<T>(
        &mut self,
        key: &str,
        read: impl FnOnce(&Item<'a>) -> Result<T, Error>,
    ) -> Option<T> {
        self.errors
            .ok(self.fields.require(key, "`ctl export` writes complete files").and_then(read))
    }
}

/// The value as the cluster would show it. `None` for a secret that is kept.
fn setting(entry: &Item, sources: &mut Sources) -> Result<Option<String>, Error> {
    let text = if RemoteConfig::SECRET_KEYS.contains(&entry.key) {
        let Some(secret) = sources.secret(entry)? else { return Ok(None) };
        sources::as_text(entry, &secret)?
    } else if entry.is_array() && ["pcrs", "endpoints"].contains(&entry.key) {
        let items: Result<Vec<_>, _> = entry.elements().iter().map(Item::scalar).collect();
        items?.join(",").into()
    } else {
        sources.text(entry)?
    };
    let mut config = ClusterConfig::default();
    config.set(entry.key, &text).map_err(|cause| entry.invalid(cause))?;
    Ok(config.settings().find(|(key, _)| *key == entry.key).map(|(_, value)| value))
}

fn certificates(item: &Item, sources: &mut Sources) -> Result<Vec<Spec>, Error> {
    let found = VendorCertificate::find_all(&sources.contents(item)?.0);
    if found.is_empty() {
        return Err(item.invalid(Invalid::new("give a certificate in PEM, or { file = \"path\" }")));
    }
    found
        .iter()
        .try_for_each(VendorCertificate::check_can_issue)
        .map_err(|cause| item.invalid(cause))?;
    let distinct: BTreeSet<_> = found.iter().map(|one| one.der().to_vec()).collect();
    Ok(distinct.into_iter().map(Spec::TrustedCa).collect())
}

fn roles(item: &Item) -> Result<BTreeSet<Role>, Error> {
    let roles = BTreeSet::from_iter(item.parse_list()?);
    if roles.len() > Role::MAX_PER_NODE {
        return Err(item.error(format_args!("a node has at most {} roles", Role::MAX_PER_NODE)));
    }
    Ok(roles)
}

fn offline_limit(item: &Item) -> Result<std::time::Duration, Error> {
    let limit = duration(item)?;
    OFFLINE_LIMITS
        .contains(&limit)
        .then_some(limit)
        .ok_or_else(|| item.error("for is from 10s to 365d"))
}

fn duration(item: &Item) -> Result<std::time::Duration, Error> {
    parse_duration(item.scalar()?).map_err(|cause| item.invalid(cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schema_has_each_kind_with_just_its_keys() {
        let schema: serde_json::Value = serde_json::from_str(crate::SCHEMA).unwrap();
        for kind in DocumentKind::ALL {
            let listed = schema["definitions"][kind.as_str()]["properties"].as_object().unwrap();
            let listed: BTreeSet<_> = listed.keys().map(String::as_str).collect();
            let known: BTreeSet<_> =
                keys(*kind).iter().copied().chain(["kind", "version"]).collect();
            assert_eq!(listed, known, "{kind}");
        }
    }
}
