//! The invitation file, which lets one new user get a first certificate.

use std::path::Path;

use hearth_model::{Address, CaPin, Token, UserName};
use zeroize::Zeroizing;

use crate::Error;
use crate::document::{self, Item};
use crate::read::cluster_to_call;
use crate::value::{list, text};

/// What `ctl user invite` writes, and `ctl login` swaps for a certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Invitation {
    pub user: UserName,
    pub endpoints: Vec<Address>,
    pub ca_pins: Vec<CaPin>,
    pub secret: Token,
}

impl Invitation {
    pub fn new(
        user: UserName,
        endpoints: Vec<Address>,
        ca_pins: Vec<CaPin>,
        secret: Token,
    ) -> Self {
        Self { user, endpoints, ca_pins, secret }
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        document::load(path, "invitation", Self::parse)
    }

    pub fn parse(contents: &[u8]) -> Result<Self, Error> {
        const HINT: &str = "ask for the whole file that `ctl user invite` wrote";
        let text = document::decode(contents)?;
        let value = document::parse(&text)?;
        let root = Item::root(&text, &value);
        root.check_version("an invitation")?;
        if !root.entries()?.iter().any(|entry| entry.key == "invitation") {
            return Err(root.error(format_args!("the file has no [invitation]; {HINT}")));
        }
        let top = root.fields(&["version", "invitation"], |_| None)?;
        let fields = top
            .require("invitation", HINT)?
            .fields(&["user", "endpoints", "ca_pins", "secret"], |_| None)?;
        let (endpoints, ca_pins) = cluster_to_call(&fields, HINT)?;
        let secret = fields.require("secret", HINT)?;
        Ok(Self {
            user: fields.require("user", HINT)?.parse()?,
            secret: secret.parse().map_err(|_| {
                secret.error(format_args!("the secret is truncated or altered; {HINT}"))
            })?,
            endpoints,
            ca_pins,
        })
    }

    pub fn to_toml(&self) -> Zeroizing<String> {
        Zeroizing::new(format!(
            "# An invitation to a Hearth cluster, for `ctl login FILE`. It works once. Keep it secret.\n\
             [invitation]\nuser = {}\nendpoints = {}\nca_pins = {}\nsecret = {}\n",
            text(&self.user),
            list(&self.endpoints),
            list(&self.ca_pins),
            text(self.secret.expose()),
        ))
    }
}
