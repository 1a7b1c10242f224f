//! Refusals over gRPC.

use std::error::Error;

use hearth_model::{Reason, Refusal, printable};
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

const REASON_KEY: &str = "hearth-reason";

/// The message travels in a header, and HTTP/2 peers drop a connection over one that is too large.
const MAX_MESSAGE_BYTES: usize = 2048;

pub fn to_status(refusal: Refusal) -> Status {
    let code = match refusal.reason {
        Reason::InvalidInput | Reason::Ambiguous => Code::InvalidArgument,
        Reason::NotFound => Code::NotFound,
        Reason::Conflict | Reason::PolicyForbids | Reason::WouldLockOut => Code::FailedPrecondition,
        Reason::CertificateExpired => Code::Unauthenticated,
        Reason::Unavailable => Code::Unavailable,
        Reason::TimedOut => Code::DeadlineExceeded,
        Reason::LimitReached => Code::ResourceExhausted,
        Reason::Failed => Code::Internal,
        _ => Code::PermissionDenied,
    };
    let mut status = Status::new(
        code,
        &refusal.message[..refusal.message.floor_char_boundary(MAX_MESSAGE_BYTES)],
    );
    status.metadata_mut().insert(REASON_KEY, MetadataValue::from_static(refusal.reason.as_str()));
    status
}

/// A status with no reason did not come from a curator's rules: mostly, the connection broke.
pub fn to_refusal(status: Status) -> Refusal {
    let message = printable(status.message());
    if let Some(reason) = status.metadata().get(REASON_KEY) {
        let reason = reason.to_str().ok().and_then(|reason| reason.parse().ok());
        return Refusal::new(reason.unwrap_or(Reason::Failed), message);
    }
    match status.code() {
        Code::Unavailable
        | Code::Unknown
        | Code::Cancelled
        | Code::Internal
        | Code::DeadlineExceeded => {
            let cause = std::iter::successors(status.source(), |&error| error.source()).last();
            let cause = cause.map_or(message, ToString::to_string);
            // rustls has a paragraph for this, which is only what a killed process looks like.
            let cause = if cause.contains("close_notify") { "it was closed" } else { &cause };
            Refusal::new(
                Reason::Unavailable,
                format!("the connection to the curator broke: {cause}"),
            )
        }
        code => Refusal::new(Reason::Failed, format!("the curator answered {code:?}: {message}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_reason_survives_the_wire() {
        for reason in Reason::ALL {
            let refusal = Refusal::new(*reason, "why");
            assert_eq!(to_refusal(to_status(refusal.clone())), refusal);
        }
    }
}
