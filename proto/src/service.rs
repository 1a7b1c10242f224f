//! A service's declaration, to and from the wire.

use std::str::FromStr;

use hearth_model::Invalid;
use hearth_model::service::Service;

use crate::convert::{duration_to_wire, optional_duration_from_wire};
use crate::v1::ServiceSpec;

impl From<&Service> for ServiceSpec {
    fn from(service: &Service) -> Self {
        let (files, secrets) = (service.files.iter(), service.secrets.iter());
        Self {
            command: service.command.clone(),
            environment: service.environment.clone(),
            user: or_empty(&service.user),
            role: or_empty(&service.role),
            selector: service.selector.as_ref().map(ToString::to_string),
            files: files.map(|(name, text)| (name.to_string(), text.clone())).collect(),
            secrets: secrets.map(|(name, secret)| (name.to_string(), secret.0.to_vec())).collect(),
            reload_signal: or_empty(&service.reload_signal),
            certificate_lifetime: Some(duration_to_wire(service.certificate_lifetime)),
            batch: service.batch,
            healthy_after: Some(duration_to_wire(service.healthy_after)),
            stop_timeout: Some(duration_to_wire(service.stop_timeout)),
        }
    }
}

impl TryFrom<ServiceSpec> for Service {
    type Error = Invalid;

    fn try_from(wire: ServiceSpec) -> Result<Self, Invalid> {
        let mut service = Self::new(wire.command);
        (service.environment, service.batch) = (wire.environment, wire.batch);
        (service.user, service.role) = (if_given(&wire.user)?, if_given(&wire.role)?);
        service.selector = wire.selector.map(|selector| selector.parse()).transpose()?;
        service.reload_signal = if_given(&wire.reload_signal)?;
        for (name, text) in wire.files {
            service.files.insert(name.parse()?, text);
        }
        for (name, bytes) in wire.secrets {
            service.secrets.insert(name.parse()?, bytes.into());
        }
        for (field, given) in [
            (&mut service.certificate_lifetime, wire.certificate_lifetime),
            (&mut service.healthy_after, wire.healthy_after),
            (&mut service.stop_timeout, wire.stop_timeout),
        ] {
            *field = optional_duration_from_wire(given)?.unwrap_or(*field);
        }
        service.check().map(|()| service)
    }
}

fn or_empty(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn if_given<T: FromStr<Err = Invalid>>(text: &str) -> Result<Option<T>, Invalid> {
    Some(text).filter(|text| !text.is_empty()).map(str::parse).transpose()
}
