use std::path::PathBuf;
use std::time::Duration;

use hearth_client::Connection;
use hearth_model::{Labels, Role, Token, TokenId, parse_duration};
use hearth_nodefile::{NodeFile, Register, Way};
use hearth_proto::convert::{duration_to_wire, list_from_wire, list_to_wire};
use hearth_proto::v1::*;
use hearth_terminal::{Failure, note, shell_word, warn};
use serde_json::{Value, json};

use crate::out_file::OutFile;
use crate::session::{Session, pages};
use crate::{Globals, show};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token; its secret is shown only this once
    Create(Create),
    /// List the tokens that can still admit a node
    List,
    /// End a token; the nodes that it has admitted stay
    Revoke {
        /// The six characters before the token's dot
        id: String,
    },
}

#[derive(clap::Args)]
pub struct Create {
    /// How long it lasts; 0 is for ever
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
    ttl: Duration,

    /// How many nodes it admits [default: any number]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    uses: Option<u32>,

    /// Let its nodes in without `ctl node approve`
    #[arg(long)]
    auto_approve: bool,

    /// A label for its nodes; it wins over their own
    #[arg(long, value_name = "K=V")]
    label: Vec<String>,

    /// A role that its nodes get when they come up
    #[arg(long)]
    role: Vec<Role>,

    /// A note, for `ctl token list`
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    description: Option<String>,

    /// Write a whole node file for `hearthd run --config`
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Replace FILE if it exists
    #[arg(long, requires = "out")]
    force: bool,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Create(create) => create.execute(globals).await,
            Self::List => list(globals).await,
            Self::Revoke { id } => {
                // Parsed here because clap repeats what it refuses, and this may hold a secret.
                let id = id.parse()?;
                let changed = revoke(&Session::open(globals).await?, &id).await?;
                let text =
                    format!("Token {id} is {}revoked.", if changed { "" } else { "already " });
                globals.terminal.result(json!({"changed": changed, "id": id}), text);
                Ok(())
            }
        }
    }
}

impl Create {
    async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let request = CreateTokenRequest {
            token: String::new(),
            ttl: Some(duration_to_wire(self.ttl)),
            uses: self.uses,
            auto_approve: self.auto_approve,
            labels: Labels::from_arguments(&self.label)?.into(),
            description: self.description.unwrap_or_default(),
            roles: list_to_wire(&self.role),
        };
        self.role.iter().for_each(super::node::warn_if_unused);
        let out = self.out.as_ref().map(|path| OutFile::check(path, self.force)).transpose()?;
        let session = Session::open(globals).await?;
        let status = session.status().await?;
        let (token, info) = create(&session, request).await?;
        if let Some(out) = out
            && let Err(failure) =
                node_file(&status, &token).and_then(|file| out.write(file.to_toml().as_bytes()))
        {
            // No one has the token, so it is of no use.
            revoke(&session, &token.id()).await.map(drop).unwrap_or_else(warn);
            return Err(failure);
        }

        let mut json = info_json(&info);
        json["token"] = token.expose().into();
        json["changed"] = true.into();
        let [id, expires, uses, approval, ..] = row(&info);
        let summary = format!("{id} (expires: {expires}; uses: {uses}; approval: {approval})");
        match &self.out {
            Some(path) => {
                let path = path.display();
                globals.terminal.result(json, format_args!("Wrote {path}, with token {summary}."));
                note(format_args!(
                    "On each new machine:  hearthd run --state-dir DIR --config {}",
                    shell_word(path)
                ));
            }
            None => {
                note(format_args!(
                    "Made token {summary}. With --out FILE you get a whole node file."
                ));
                globals.terminal.result(json, token.expose());
            }
        }
        Ok(())
    }
}

/// The token is made here, so that a call that has to be repeated makes no second one.
pub async fn create(
    session: &Session,
    mut request: CreateTokenRequest,
) -> Result<(Token, TokenInfo), Failure> {
    let token = hearth_pki::generate_token();
    request.token = token.expose().into();
    let create = async |curator: Connection| curator.tokens().create_token(request.clone()).await;
    Ok((token, session.call("CreateToken", create).await?.info.unwrap_or_default()))
}

pub fn node_file(status: &GetStatusResponse, token: &Token) -> Result<NodeFile, Failure> {
    let (endpoints, pins) = (list_from_wire(&status.endpoints)?, list_from_wire(&status.ca_pins)?);
    Ok(NodeFile::new(
        Labels::default(),
        Way::Register(Register::new(endpoints, pins, token.clone())),
    ))
}

async fn revoke(session: &Session, id: &TokenId) -> Result<bool, Failure> {
    let revoke = async |curator: Connection| {
        curator.tokens().revoke_token(RevokeTokenRequest { id: id.to_string() }).await
    };
    Ok(session.call("RevokeToken", revoke).await?.changed)
}

async fn list(globals: &Globals) -> Result<(), Failure> {
    let list = async |curator: Connection| {
        pages(curator.tokens().list_tokens(ListTokensRequest {}).await?).await
    };
    let pages = Session::open(globals).await?.call("ListTokens", list).await?;
    let mut tokens: Vec<_> = pages.into_iter().flat_map(|page| page.tokens).collect();
    tokens.sort_by_key(|token| token.created.map(|time| (time.seconds, time.nanos)));
    let header = ["ID", "EXPIRES", "USES LEFT", "APPROVAL", "ROLES", "LABELS", "DESCRIPTION"];
    globals.terminal.result(
        tokens.iter().map(info_json).collect(),
        show::table(header, tokens.iter().map(row)),
    );
    Ok(())
}

fn info_json(info: &TokenInfo) -> Value {
    json!({
        "id": info.id,
        "expires": show::time(info.expires),
        "uses_left": info.uses_left,
        "auto_approve": info.auto_approve,
        "labels": info.labels,
        "roles": info.roles,
        "description": show::or_null(&info.description),
        "created": show::time(info.created),
    })
}

fn row(info: &TokenInfo) -> [String; 7] {
    [
        info.id.clone(),
        show::time(info.expires).unwrap_or("never".into()),
        info.uses_left.map_or("unlimited".into(), |left| left.to_string()),
        if info.auto_approve { "automatic" } else { "manual" }.into(),
        info.roles.join(","),
        show::labels(&info.labels),
        info.description.clone(),
    ]
}
