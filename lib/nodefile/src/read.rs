use hearth_model::{Address, ClusterConfig, Labels};

use crate::document::{self, Item};
use crate::{Bootstrap, Error, NodeFile, Register, Way};

const TOP: &[&str] = &["version", "labels", "bootstrap", "register"];
const BOOTSTRAP: &[&str] = &["owner_key", "recovery_key", "claim_secret", "cluster"];
const REGISTER: &[&str] = &["endpoints", "ca_pins", "token"];

impl NodeFile {
    pub fn parse(contents: &[u8]) -> Result<Self, Error> {
        let text = document::decode(contents)?;
        let value = document::parse(&text)?;
        let root = Item::root(&text, &value);
        // Before the keys are checked: a newer file may have keys that this release does not know.
        if let Some(version) = root.entries()?.iter().find(|entry| entry.key == "version")
            && version.scalar()? != "1"
        {
            return Err(
                version.error("this release reads only version 1 of the node file; upgrade Hearth")
            );
        }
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
        Ok(Self { labels: fields.get("labels").map(labels).transpose()?.unwrap_or_default(), way })
    }
}

fn labels(table: &Item) -> Result<Labels, Error> {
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
    let hint = "`ctl init --out FILE` writes a whole file";
    Ok(Bootstrap {
        owner_key: fields.require("owner_key", hint)?.parse()?,
        recovery_key: fields.require("recovery_key", hint)?.parse()?,
        claim_secret: fields.require("claim_secret", hint)?.parse()?,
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
            key => config.set(key, entry.scalar()?),
        }
        .map_err(|cause| entry.invalid(cause))?;
    }
    Ok(config)
}

fn register(table: &Item) -> Result<Register, Error> {
    let fields = table.fields(REGISTER, home)?;
    let hint = "`ctl token create --out FILE` writes a whole file";
    let (endpoints, pins) = (fields.require("endpoints", hint)?, fields.require("ca_pins", hint)?);
    if let Some(empty) = [endpoints, pins].into_iter().find(|list| list.elements().is_empty()) {
        return Err(empty.error(format_args!("{} is empty; {hint}", empty.key)));
    }
    let register = Register {
        endpoints: endpoints.parse_list()?,
        ca_pins: pins.parse_list()?,
        token: Some(fields.require("token", hint)?.parse()?),
    };
    // Every endpoint is dialled, and all are kept in the sealed configuration, which has a size limit.
    if register.endpoints.len() > Address::MAX_LISTED {
        return Err(endpoints
            .error(format_args!("too many endpoints; list at most {}", Address::MAX_LISTED)));
    }
    Ok(register)
}

fn home(key: &str) -> Option<&'static str> {
    [
        (TOP, "at the top level, outside this table"),
        (BOOTSTRAP, "under [bootstrap]"),
        (&["endpoints"], "under [register] or [bootstrap.cluster]"),
        (REGISTER, "under [register]"),
        (ClusterConfig::KEYS, "under [bootstrap.cluster]"),
    ]
    .into_iter()
    .find_map(|(keys, home)| keys.contains(&key).then_some(home))
}
