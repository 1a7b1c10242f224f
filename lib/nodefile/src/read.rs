//! Reading a node file into a [`NodeFile`]. The other readers share its tables of labels and endpoints.

use std::path::Path;

use hearth_model::remote::RemoteConfig;
use hearth_model::{Address, CaPin, ClusterConfig, Invalid, Labels, TokenTerms, parse_duration};

use crate::document::{self, Fields, Item};
use crate::keys::{BOOTSTRAP, POLICY, REGISTER, TOP, home};
use crate::{Bootstrap, Error, Network, NodeFile, Register, Way};

impl NodeFile {
    /// Reads a file of at most 1 MiB.
    pub fn load(path: &Path) -> Result<Self, Error> {
        document::load(path, "node file", Self::parse)
    }

    /// As [`Self::load`], with another reader than `hearth_files::read`.
    pub fn load_with(
        path: &Path,
        read: impl FnOnce(&Path) -> Result<Option<zeroize::Zeroizing<Vec<u8>>>, hearth_files::Error>,
    ) -> Result<Self, Error> {
        document::parse_file(path, read(path), "node file", Self::parse)
    }

    pub fn parse(contents: &[u8]) -> Result<Self, Error> {
        let text = document::decode(contents)?;
        let value = document::parse(&text)?;
        let root = Item::root(&text, &value);
        root.check_version("the node file")?;
        let fields = root.fields(TOP, home)?;
        let way = match (fields.get("bootstrap"), fields.get("register")) {
            (Some(table), None) => Way::Bootstrap(bootstrap(table)?),
            (None, Some(table)) => Way::Register(register(table)?),
            (Some(_), Some(second)) => {
                return Err(second.error(
                    "the file has both [bootstrap] and [register]; keep [bootstrap] for the first node \
                     only, and [register] for every other",
                ));
            }
            (None, None) => {
                return Err(root.error(
                    "the file has neither [bootstrap] nor [register]; make one with `ctl init --out` or \
                     `ctl token create --out`",
                ));
            }
        };
        Ok(Self {
            labels: fields.get("labels").map(labels).transpose()?.unwrap_or_default(),
            way,
            network: fields.get("network").map(Network::read).transpose()?,
            install: fields.get("install").map(crate::Install::read).transpose()?,
        })
    }
}

pub(crate) fn labels(table: &Item) -> Result<Labels, Error> {
    let mut labels = Labels::default();
    for entry in table.entries()? {
        if entry.is_table() {
            return Err(entry.error(format_args!(
                "TOML splits a bare key at its dots; put the label's whole key in quotes: \"{}.…\" = \"value\"",
                entry.shown_key()
            )));
        }
        labels.insert(entry.key, entry.scalar()?).map_err(|cause| entry.error(cause))?;
    }
    Ok(labels)
}

fn bootstrap(table: &Item) -> Result<Bootstrap, Error> {
    let fields = table.fields(BOOTSTRAP, home)?;
    let hint = "`ctl init --out FILE` writes a complete file";
    Ok(Bootstrap {
        owner_key: fields.require("owner_key", hint)?.parse()?,
        recovery_key: fields.require("recovery_key", hint)?.parse()?,
        claim_secret: fields.require("claim_secret", hint)?.parse()?,
        roles: fields.list("roles")?.into_iter().collect(),
        cluster: fields.get("cluster").map(cluster).transpose()?.unwrap_or_default(),
    })
}

fn cluster(table: &Item) -> Result<ClusterConfig, Error> {
    let mut config = ClusterConfig::default();
    for entry in table.fields(ClusterConfig::KEYS, home)?.entries {
        match entry.key {
            "endpoints" => {
                config.endpoints = entry.parse_list()?;
                config.check()
            }
            "pcrs" => {
                let indices: Vec<_> =
                    entry.elements().iter().map(Item::scalar).collect::<Result<_, _>>()?;
                config.set(entry.key, &indices.join(","))
            }
            key if RemoteConfig::SECRET_KEYS.contains(&key) && !entry.scalar()?.is_empty() => {
                Err(Invalid::new(
                    "a node file is copied about; set this later, with `ctl cluster configure`",
                ))
            }
            key => config.set(key, entry.scalar()?),
        }
        .map_err(|cause| entry.invalid(cause))?;
    }
    config.check_whole().map_err(|cause| table.error(cause))?;
    Ok(config)
}

fn register(table: &Item) -> Result<Register, Error> {
    let fields = table.fields(REGISTER, home)?;
    let (endpoints, ca_pins) =
        cluster_to_call(&fields, "`ctl token create --out FILE` writes a complete file")?;
    let token = fields.get("token").map(Item::parse).transpose()?;
    Ok(Register {
        endpoints,
        ca_pins,
        token,
        policy: fields.get("policy").map(policy).transpose()?,
    })
}

/// The keys `endpoints` and `ca_pins`.
pub(crate) fn cluster_to_call(
    fields: &Fields,
    hint: &str,
) -> Result<(Vec<Address>, Vec<CaPin>), Error> {
    let (endpoints, pins) = (fields.require("endpoints", hint)?, fields.require("ca_pins", hint)?);
    if let Some(empty) = [endpoints, pins].into_iter().find(|list| list.elements().is_empty()) {
        return Err(empty.error(format_args!("{} is empty; {hint}", empty.key)));
    }
    // Every endpoint is dialled, and all are kept in the sealed configuration, which has a size limit.
    if endpoints.elements().len() > Address::MAX_LISTED {
        return Err(endpoints
            .error(format_args!("too many endpoints; list at most {}", Address::MAX_LISTED)));
    }
    Ok((endpoints.parse_list()?, pins.parse_list()?))
}

fn policy(table: &Item) -> Result<TokenTerms, Error> {
    let fields = table.fields(POLICY, home)?;
    let ttl = fields.require("ttl", "give the token's lifetime, such as \"24h\"")?;
    let ttl = parse_duration(ttl.scalar()?).map_err(|cause| ttl.invalid(cause))?;
    let description = fields.get("description").map_or(Ok(""), Item::scalar)?;
    let mut terms = TokenTerms::new(ttl, Default::default(), description.into());
    if let Some(uses) = fields.get("uses") {
        terms.policy.uses =
            Some(uses.scalar()?.parse().map_err(|_| uses.error("uses is a whole number"))?);
    }
    if let Some(flag) = fields.get("auto_approve") {
        terms.policy.auto_approve =
            flag.scalar()?.parse().map_err(|_| flag.error("auto_approve is true or false"))?;
    }
    terms.policy.roles = fields.list("roles")?.into_iter().collect();
    terms.policy.labels = fields.get("labels").map(labels).transpose()?.unwrap_or_default();
    Ok(terms)
}
