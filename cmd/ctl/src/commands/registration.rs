//! `ctl registration`: named credentials, whose JWTs admit the machines of an image.

use std::time::Duration;

use hearth_model::{Address, Reason, RegistrationName, format_time, parse_duration};
use hearth_proto::convert::{duration_to_wire, list_to_wire, time_from_wire};
use hearth_proto::v1::{GetStatusResponse, Registration};
use hearth_terminal::{Failure, shell_word, warn};
use serde_json::{Value, json};

use super::admission::{self, Grants, NodeFileOut};
use crate::client::{Globals, Session, services};
use crate::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a registration, unless one with that name exists
    Create {
        #[command(flatten)]
        subject: Subject,
        /// How long each of its JWTs lasts [default: for ever]
        #[arg(long, visible_alias = "ttl", value_parser = parse_duration)]
        duration: Option<Duration>,
        /// Its URI, if machines fetch it through a proxy [default: https://DOMAIN:PORT/registrations/NAME]
        #[arg(long)]
        url: Option<String>,
        #[command(flatten)]
        grants: Grants,
    },
    /// List the registrations, without their JWTs
    List,
    /// Show a registration, with its JWT and a curl command that fetches its node file
    Show(Subject),
    /// Sign a new JWT with the same key; earlier JWTs stay valid until they expire
    Renew(Reissue),
    /// Replace the key, which ends every JWT issued
    Rotate(Reissue),
    /// End every JWT issued; the nodes that they have admitted stay
    Delete { name: RegistrationName },
}

#[derive(clap::Args)]
pub struct Subject {
    name: RegistrationName,
    #[command(flatten)]
    out: NodeFileOut,
}

#[derive(clap::Args)]
pub struct Reissue {
    #[command(flatten)]
    subject: Subject,
    /// How long this JWT and later ones last; 0 is for ever [default: as before]
    #[arg(long, visible_alias = "ttl", value_parser = parse_duration)]
    duration: Option<Duration>,
}

impl Command {
    pub async fn execute(self, globals: &Globals) -> Result<(), Failure> {
        let open = Session::open(globals);
        match self {
            Self::List => list(&open.await?, globals).await,
            Self::Create { subject, duration, url, grants } => {
                let (policy, description) = grants.parse()?;
                let create = async |session: &Session, name: String| {
                    services::warn_of_unused_roles(session, &policy.roles).await;
                    let reply = call!(
                        session,
                        registrations.create_registration,
                        CreateRegistrationRequest {
                            name,
                            url: url.unwrap_or_default(),
                            duration: duration.map(duration_to_wire),
                            uses: policy.uses,
                            auto_approve: policy.auto_approve,
                            roles: list_to_wire(&policy.roles),
                            labels: policy.labels.into(),
                            description,
                        }
                    )?;
                    if reply.differs {
                        warn(
                            "this registration exists with other settings, and keeps them; to change the settings, first delete the registration",
                        );
                    }
                    Ok((Some(reply.changed), reply.registration))
                };
                subject.present(globals, create).await
            }
            Self::Show(subject) => {
                subject
                    .present(globals, async |session, name| {
                        Ok((None, Some(get(session, &name).await?)))
                    })
                    .await
            }
            Self::Renew(Reissue { subject, duration }) => {
                let renew = async |session: &Session, name: String| {
                    let (serial, duration) =
                        (Some(find(session, &name).await?.serial), duration.map(duration_to_wire));
                    let reply = call!(
                        session,
                        registrations.renew_registration,
                        RenewRegistrationRequest { name, serial, duration }
                    )?;
                    Ok((Some(true), reply.registration))
                };
                subject.present(globals, renew).await
            }
            Self::Rotate(Reissue { subject, duration }) => {
                let rotate = async |session: &Session, name: String| {
                    let (public_key, duration) =
                        (find(session, &name).await?.public_key, duration.map(duration_to_wire));
                    globals
                        .terminal
                        .confirm(format_args!("This ends every JWT that {name} has issued."))?;
                    let reply = call!(
                        session,
                        registrations.rotate_registration,
                        RotateRegistrationRequest { name, public_key, duration }
                    )?;
                    Ok((Some(true), reply.registration))
                };
                subject.present(globals, rotate).await
            }
            Self::Delete { name } => {
                let session = open.await?;
                globals.terminal.confirm(format_args!(
                    "This deletes {name}, and ends every JWT that it has issued."
                ))?;
                let changed = call!(
                    session,
                    registrations.delete_registration,
                    DeleteRegistrationRequest { name: name.to_string() }
                )?
                .changed;
                let text = format!(
                    "Registration {name} is {}deleted.",
                    if changed { "" } else { "already " }
                );
                globals.terminal.result(json!({"changed": changed, "name": name}), text);
                Ok(())
            }
        }
    }
}

impl Subject {
    /// Shows what `call` gives: whether it has changed anything, if it might have, and the registration.
    async fn present(
        self,
        globals: &Globals,
        call: impl AsyncFnOnce(
            &Session,
            String,
        ) -> Result<(Option<bool>, Option<Registration>), Failure>,
    ) -> Result<(), Failure> {
        let out = self.out.check()?;
        let session = Session::open(globals).await?;
        let status = session.status().await?;
        let (changed, registration) = call(&session, self.name.to_string()).await?;
        let registration = registration.unwrap_or_default();
        if let Some(out) = out {
            let table = admission::register_table(&status, Some(registration.token.parse()?))?;
            out.write(admission::node_file(table).as_bytes())?;
        }
        if let Some(time) =
            time_from_wire(registration.expires).filter(|time| *time <= jiff::Timestamp::now())
        {
            warn(format_args!(
                "this JWT expired at {}; get another with `ctl registration renew {}`",
                format_time(time),
                self.name
            ));
        }
        let curl = curl(&session, &status, &registration)?;
        let mut json = public_json(&registration);
        (json["token"], json["curl"]) = (registration.token.as_str().into(), curl.as_str().into());
        if let Some(changed) = changed {
            json["changed"] = changed.into();
        }
        let names =
            ["Name", "Expires", "Uses left", "Approval", "Roles", "Labels", "Description", "URI"];
        let fields = output::fields(names.into_iter().zip(row(&registration)));
        let text = match &self.out.out {
            Some(path) => format!("{fields}\n\nWrote {}.", path.display()),
            None => format!(
                "{fields}\n\nJWT:\n{}\n\nCA certificate:\n{}\nThis fetches a current node file. On another machine, put the CA certificate in a file for --cacert:\n{curl}",
                registration.token, registration.ca_cert
            ),
        };
        globals.terminal.result(json, text);
        self.out.say_how_to_use();
        Ok(())
    }
}

/// Without their JWTs.
async fn all(session: &Session) -> Result<Vec<Registration>, Failure> {
    list!(session, registrations.list_registrations, ListRegistrationsRequest {}, registrations)
}

/// Without its JWT.
async fn find(session: &Session, name: &str) -> Result<Registration, Failure> {
    let all = all(session).await?;
    let missing = format!("there is no registration {name}; see `ctl registration list`");
    all.into_iter().find(|one| one.name == name).ok_or(Failure::new(Reason::NotFound, missing))
}

async fn get(session: &Session, name: &str) -> Result<Registration, Failure> {
    let name = name.into();
    let reply = call!(session, registrations.get_registration, GetRegistrationRequest { name })?;
    Ok(reply.registration.unwrap_or_default())
}

async fn list(session: &Session, globals: &Globals) -> Result<(), Failure> {
    let all = all(session).await?;
    let header =
        ["NAME", "EXPIRES", "USES LEFT", "APPROVAL", "ROLES", "LABELS", "DESCRIPTION", "URI"];
    globals
        .terminal
        .result(all.iter().map(public_json).collect(), output::table(header, all.iter().map(row)));
    Ok(())
}

/// It goes to a curator itself, whatever the URI, since a curator's certificate has only the domain.
fn curl(
    session: &Session,
    status: &GetStatusResponse,
    registration: &Registration,
) -> Result<String, Failure> {
    let endpoint: Address = status.endpoints.first().map_or("", String::as_str).parse()?;
    let server = format!("{}:{}", status.domain, endpoint.port());
    Ok(format!(
        "curl -fsS --noproxy '*' --cacert {} --connect-to {} -H {} {}",
        shell_word(session.context().path(crate::client::context::CA).display()),
        shell_word(format_args!("{server}:{endpoint}")),
        shell_word(format_args!("Authorization: Bearer {}", registration.token)),
        shell_word(format_args!("https://{server}/registrations/{}", registration.name)),
    ))
}

fn public_json(registration: &Registration) -> Value {
    json!({
        "name": registration.name,
        "uri": registration.uri,
        "ca_cert": registration.ca_cert,
        "public_key": registration.public_key,
        "created": output::time(registration.created),
        "expires": output::time(registration.expires),
        "uses_left": registration.uses_left,
        "auto_approve": registration.auto_approve,
        "labels": registration.labels,
        "roles": registration.roles,
        "description": output::or_null(&registration.description),
    })
}

fn row(one: &Registration) -> [String; 8] {
    let [expires, uses, approval] = admission::cells(one.expires, one.uses_left, one.auto_approve);
    [
        one.name.clone(),
        expires,
        uses,
        approval,
        one.roles.join(","),
        output::labels(&one.labels),
        one.description.clone(),
        one.uri.clone(),
    ]
}
