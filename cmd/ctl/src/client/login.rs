//! Swaps an invitation for a certificate. The key is kept before the invitation is spent on it, so a login that is
//! interrupted can be repeated.

use hearth_model::Reason;
use hearth_nodefile::Invitation;
use hearth_pki::Certificate;
use hearth_pki::tls::Trust;
use hearth_proto::convert::bundle_from_wire;
use hearth_terminal::Failure;

use super::Globals;
use super::context::{CLIENT_KEY, Context};
use super::dial::{Curators, target};

pub async fn log_in(
    context: &Context,
    invitation: &Invitation,
    globals: &Globals,
) -> Result<(), Failure> {
    let trust =
        super::successions::trust_for(context, &invitation.ca_pins, &invitation.endpoints, globals)
            .await?;
    let trust = trust.unwrap_or(Trust::Pins(Vec::new()));
    let mut target = target(globals, &context.notes()?, trust);
    target.endpoints.extend(invitation.endpoints.iter().cloned());
    let login = async || -> Result<_, Failure> {
        let curators = Curators::new(&target, Some(&context.client_key_or_new()?))?;
        let (name, secret) = (invitation.user.to_string(), invitation.secret.expose().into());
        Ok(call!(curators, users.login, LoginRequest { name, secret })?)
    };
    let _lock = context.lock()?;
    let reply = match login().await {
        // The context's key is that of a user who was revoked, and is of no more use.
        Err(failure) if failure.reason() == Reason::Revoked => {
            context.retire(CLIENT_KEY)?;
            login().await?
        }
        reply => reply?,
    };

    let cas = bundle_from_wire(&reply.ca_bundle)?;
    context.note_endpoints(&[globals.endpoint.as_slice(), &invitation.endpoints].concat())?;
    context.cas_or(&cas)?;
    super::sso::forget(context)?;
    context.save_client_certificate(&Certificate::try_from(reply.certificate.as_slice())?)?;
    Ok(())
}
