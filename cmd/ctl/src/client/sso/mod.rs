//! Single sign-on: swaps an ID token for a short certificate, at a login and again at each renewal.

mod provider;
mod saved;

use std::fs::File;
use std::path::Path;

use hearth_client::Target;
use hearth_model::{CaPin, Reason};
use hearth_pki::{CaBundle, Certificate};
use hearth_proto::convert::bundle_from_wire;
use hearth_terminal::{Failure, warn};
use zeroize::Zeroizing;

use self::provider::Provider;
use self::saved::{SavedLogin, lasting_path, read_id_token};
use super::context::{Context, SSO};
use super::dial::{Curators, target};
use super::{Globals, Wait};

/// Logs in with the token in a file, or else by the device flow.
pub async fn log_in(
    context: &Context,
    pin: Option<CaPin>,
    id_token_file: Option<&Path>,
    globals: &Globals,
) -> Result<(), Failure> {
    let from_file = id_token_file.map(read_id_token).transpose()?;
    let trust = super::successions::trust_for(context, pin.as_slice(), &[], globals)
        .await?
        .ok_or_else(|| {
            Failure::invalid("give --ca-pin PIN; an admin finds the pin in `ctl cluster status`")
        })?;
    let target = target(globals, &context.notes()?, trust);
    if target.endpoints.is_empty() {
        return Err(Failure::invalid("give a curator's address with --endpoint ADDR"));
    }
    let curators = Curators::new(&target, Some(&context.client_key_or_new()?))?;
    let settings = call!(curators, sso.get_sso_provider, GetSsoProviderRequest {})?;
    let (id_token, refresh_token) = match from_file {
        Some(id_token) => (id_token, None),
        None => {
            let provider = Provider::find(&settings).await?;
            // A person needs longer than the usual time limit.
            let wait = Wait::new(globals.given_timeout().unwrap_or(std::time::Duration::MAX));
            let tokens = wait.within(provider.ask_person()).await;
            let tokens =
                tokens.ok_or_else(|| wait.timed_out("no one has confirmed the code"))??;
            (tokens.id_token.ok_or_else(no_id_token)?, tokens.refresh_token)
        }
    };
    let (certificate, cas) = exchange(&curators, &id_token).await?;
    if id_token_file.is_none() && refresh_token.is_none() {
        warn(
            "the provider gave no refresh token, so this login ends with its first certificate; see the setting oidc_scopes",
        );
    }

    let _lock = lock(context, &target).await?;
    context.note_endpoints(&globals.endpoint)?;
    context.cas_or(&cas)?;
    let (issuer, client_id) = (settings.issuer, settings.client_id);
    let id_token_file = id_token_file.and_then(lasting_path);
    SavedLogin { issuer, client_id, refresh_token, id_token_file }.save(context)?;
    context.save_client_certificate(&certificate)
}

/// Whether the context's certificates come through the provider.
pub fn is_used(context: &Context) -> bool {
    context.path(SSO).exists()
}

/// Ends that, for a context that has logged in another way.
pub fn forget(context: &Context) -> Result<(), Failure> {
    Ok(hearth_files::remove(&context.path(SSO)).map(drop)?)
}

/// A new certificate, for a new ID token.
pub async fn renew(context: &Context, target: &Target) -> Result<Certificate, Failure> {
    let curators = Curators::new(target, Some(&context.client_key_or_new()?))?;
    let id_token = match SavedLogin::load(context)?.and_then(|saved| saved.id_token_file) {
        // The command line was right, so this is no mistake of usage.
        Some(file) => read_id_token(&file).map_err(Failure::failed)?,
        None => refresh(context, target, &curators).await?,
    };
    Ok(exchange(&curators, &id_token).await?.0)
}

async fn refresh(
    context: &Context,
    target: &Target,
    curators: &Curators,
) -> Result<Zeroizing<String>, Failure> {
    let log_in_again = |cause| {
        let message = format!("{cause}; run `ctl login --sso --context {}`", context.name);
        Failure::new(Reason::CertificateExpired, message)
    };
    let settings = call!(curators, sso.get_sso_provider, GetSsoProviderRequest {})?;
    // Many providers replace the refresh token at each use, and end the login if they see the old one again. So one
    // command at a time reads it, and only if the next one can be saved.
    let _lock = lock(context, target).await?;
    let saved = SavedLogin::load(context)?;
    let Some(SavedLogin { issuer, client_id, refresh_token: Some(old), .. }) = saved else {
        return Err(log_in_again("this login cannot be renewed"));
    };
    if (&issuer, &client_id) != (&settings.issuer, &settings.client_id) {
        return Err(log_in_again("the cluster's identity provider has changed"));
    }
    hearth_files::check_writable(&context.path(SSO))?;
    let tokens = Provider::find(&settings).await?.refresh(&old).await?;
    let refresh_token = tokens.refresh_token.or(Some(old));
    SavedLogin { issuer, client_id, refresh_token, id_token_file: None }.save(context)?;
    tokens.id_token.ok_or_else(no_id_token)
}

async fn exchange(curators: &Curators, id_token: &str) -> Result<(Certificate, CaBundle), Failure> {
    let reply =
        call!(curators, sso.login_with_sso, LoginWithSsoRequest { id_token: id_token.into() })?;
    Ok((Certificate::try_from(reply.certificate.as_slice())?, bundle_from_wire(&reply.ca_bundle)?))
}

/// Waits for the context's lock, since commands that run side by side renew at the same moment.
async fn lock(context: &Context, target: &Target) -> Result<File, Failure> {
    let mut wait = Wait::new(target.timeout);
    loop {
        match context.lock() {
            Err(busy) if busy.reason() == Reason::Conflict => {
                wait.pause_or_time_out(&busy.to_string()).await?
            }
            locked => return locked,
        }
    }
}

fn no_id_token() -> Failure {
    Failure::failed(
        "the identity provider gave no ID token; allow the scope openid for this client",
    )
}
