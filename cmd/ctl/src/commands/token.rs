//! `ctl token`: the tokens that admit nodes, and the node files that carry them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hearth_model::{Ticket, Token, TokenId, TokenTerms, parse_duration};
use hearth_nodefile::{NodeFile, Register, Way};
use hearth_proto::convert::{duration_from_wire, duration_to_wire, list_to_wire, policy_from_wire};
use hearth_proto::v1::{CreateTokenRequest, GetStatusResponse, TokenInfo};
use hearth_terminal::{Failure, note, warn};
use serde_json::{Value, json};

use super::admission::{self, Grants, NodeFileOut};
use crate::client::{Globals, Session, services};
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a token; its secret is shown only this once
    Create(Create),
    /// Replace a node file's token if the token is past half its lifetime, expired or used up; safe to run from a timer
    Refresh { file: PathBuf },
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

    #[command(flatten)]
    grants: Grants,
    #[command(flatten)]
    out: NodeFileOut,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        match self {
            Self::Create(create) => create.execute(globals).await,
            Self::Refresh { file } => refresh(&file, globals).await,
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
        let (policy, description) = self.grants.parse()?;
        let (terms, out) = (TokenTerms::new(self.ttl, policy, description), self.out.check()?);
        let session = Session::open(globals).await?;
        services::warn_of_unused_roles(&session, &terms.policy.roles).await;
        let status = session.status().await?;
        let (token, info) = create(&session, &terms).await?;
        if let Some(out) = out {
            let written = table(&status, &token, &info)
                .and_then(|table| out.write(admission::node_file(table).as_bytes()));
            revoke_unless(written, &session, &token).await?;
        }
        let mut json = info_json(&info);
        json["token"] = token.expose().into();
        json["changed"] = true.into();
        match &self.out.out {
            Some(path) => globals.terminal.result(
                json,
                format_args!("Wrote {}, with token {}.", path.display(), summary(&info)),
            ),
            None => {
                note(format_args!(
                    "Made token {}. With --out FILE you get a complete node file.",
                    summary(&info)
                ));
                globals.terminal.result(json, token.expose());
            }
        }
        self.out.say_how_to_use();
        Ok(())
    }
}

/// The token is made here, so that a call that has to be repeated makes no second one.
pub async fn create(session: &Session, terms: &TokenTerms) -> Result<(Token, TokenInfo), Failure> {
    let token = hearth_pki::generate_token();
    let made =
        call!(session, tokens.create_token, CreateTokenRequest { ..request(&token, terms) })?;
    Ok((token, made.info.unwrap_or_default()))
}

/// The `[register]` table for a token, with its policy.
pub fn table(
    status: &GetStatusResponse,
    token: &Token,
    info: &TokenInfo,
) -> Result<Register, Failure> {
    let mut table = admission::register_table(status, Some(Ticket::Token(token.clone())))?;
    let policy = policy_from_wire(info.labels.clone(), &info.roles, info.auto_approve, info.uses)?;
    table.policy =
        Some(TokenTerms::new(duration_from_wire(info.ttl)?, policy, info.description.clone()));
    Ok(table)
}

async fn refresh(file: &Path, globals: &Globals) -> Result<(), Failure> {
    let name = file.display();
    let unusable = |why: &str| Failure::invalid(format_args!("{name} {why}"));
    // A link is followed, and a device or a pipe is never replaced by a file.
    let path = file.canonicalize().ok().filter(|path| path.is_file());
    let path = path.ok_or_else(|| {
        unusable(
            "is not there, or is not a regular file; make the file with `ctl token create --out`",
        )
    })?;
    let Way::Register(old) = NodeFile::load(file).map_err(Failure::invalid)?.way else {
        return Err(unusable("is a first node's file, and has no token"));
    };
    let token = match &old.token {
        Some(Ticket::Token(token)) => token,
        Some(_) => {
            return Err(unusable(
                "has a registration's JWT; use `ctl registration renew NAME --out FILE --force`",
            ));
        }
        None => return Err(unusable("has no token")),
    };
    hearth_files::check_writable(&path)?;
    let session = Session::open(globals).await?;
    let status = session.status().await?;
    if !session.known_pins()?.iter().any(|pin| old.ca_pins.contains(pin)) {
        return Err(Failure::failed(format_args!(
            "{name} is for another cluster than that of context {}",
            session.context().name
        )));
    }
    let new = hearth_pki::generate_token();
    let replacement = match &old.policy {
        Some(terms) => request(&new, terms),
        None => CreateTokenRequest { token: new.expose().into(), ..Default::default() },
    };
    let reply = call!(
        session,
        tokens.refresh_token,
        RefreshTokenRequest { token: token.expose().into(), replacement: Some(replacement) }
    )?;
    let info = reply.info.unwrap_or_default();
    if reply.changed {
        let write = || {
            let text = hearth_files::read(&path)?.ok_or_else(|| unusable("has gone"))?;
            let text = table(&status, &new, &info)?.rewrite(&text).map_err(Failure::failed)?;
            Ok(hearth_files::update(&path, text.as_bytes())?)
        };
        revoke_unless(write(), &session, &new).await?;
    }
    let mut json = info_json(&info);
    json["changed"] = reply.changed.into();
    let verb = if reply.changed { "now has" } else { "keeps" };
    globals.terminal.result(json, format_args!("{name} {verb} token {}.", summary(&info)));
    Ok(())
}

fn request(
    token: &Token,
    TokenTerms { ttl, policy, description, .. }: &TokenTerms,
) -> CreateTokenRequest {
    CreateTokenRequest {
        token: token.expose().into(),
        ttl: Some(duration_to_wire(ttl.unwrap_or_default())),
        uses: policy.uses,
        auto_approve: policy.auto_approve,
        labels: policy.labels.clone().into(),
        description: description.clone(),
        roles: list_to_wire(&policy.roles),
    }
}

/// A token whose file could not be written is of no use to anyone.
async fn revoke_unless(
    written: Result<(), Failure>,
    session: &Session,
    token: &Token,
) -> Result<(), Failure> {
    if written.is_err() {
        revoke(session, &token.id()).await.map(drop).unwrap_or_else(warn);
    }
    written
}

async fn revoke(session: &Session, id: &TokenId) -> Result<bool, Failure> {
    Ok(call!(session, tokens.revoke_token, RevokeTokenRequest { id: id.to_string() })?.changed)
}

async fn list(globals: &Globals) -> Result<(), Failure> {
    let mut tokens =
        list!(Session::open(globals).await?, tokens.list_tokens, ListTokensRequest {}, tokens)?;
    tokens.sort_by_key(|token| token.created.map(|time| (time.seconds, time.nanos)));
    let header = ["ID", "EXPIRES", "USES LEFT", "APPROVAL", "ROLES", "LABELS", "DESCRIPTION"];
    globals.terminal.result(
        tokens.iter().map(info_json).collect(),
        output::table(header, tokens.iter().map(row)),
    );
    Ok(())
}

fn info_json(info: &TokenInfo) -> Value {
    json!({
        "id": info.id,
        "expires": output::time(info.expires),
        "uses_left": info.uses_left,
        "auto_approve": info.auto_approve,
        "labels": info.labels,
        "roles": info.roles,
        "description": output::or_null(&info.description),
        "created": output::time(info.created),
    })
}

fn summary(info: &TokenInfo) -> String {
    let [id, expires, uses, approval, roles, ..] = row(info);
    let roles = if roles.is_empty() { roles } else { format!("; roles: {roles}") };
    format!("{id} (expires: {expires}; uses: {uses}; approval: {approval}{roles})")
}

fn row(info: &TokenInfo) -> [String; 7] {
    let [expires, uses, approval] =
        admission::cells(info.expires, info.uses_left, info.auto_approve);
    [
        info.id.clone(),
        expires,
        uses,
        approval,
        info.roles.join(","),
        output::labels(&info.labels),
        info.description.clone(),
    ]
}
