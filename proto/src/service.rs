//! A service's declaration, to and from the wire.

use std::collections::BTreeMap;
use std::str::FromStr;

use hearth_model::service::{Check, Job, JobRun, Override, Probe, Secret, Service};
use hearth_model::{FileName, Invalid};

use crate::convert::{
    duration_to_wire, list_from_wire, list_to_wire, optional_duration_from_wire, time_from_wire,
    time_to_wire,
};
use crate::v1::{self, LimitsSpec, OverrideSpec, ProbeSpec, ServiceSpec};

impl From<&Service> for ServiceSpec {
    fn from(service: &Service) -> Self {
        let (job, limits) = (service.job.as_ref(), service.limits);
        let to_wire = |one: &Override| OverrideSpec {
            selector: one.selector.to_string(),
            environment: one.environment.clone(),
            files: named_to_wire(&one.files, String::clone),
            secrets: named_to_wire(&one.secrets, |secret| secret.0.to_vec()),
        };
        Self {
            command: service.command.clone(),
            environment: service.environment.clone(),
            user: or_empty(&service.user),
            role: or_empty(&service.role),
            selector: service.selector.as_ref().map(ToString::to_string),
            files: named_to_wire(&service.files, String::clone),
            secrets: named_to_wire(&service.secrets, |secret| secret.0.to_vec()),
            reload_signal: or_empty(&service.reload_signal),
            certificate_lifetime: Some(duration_to_wire(service.certificate_lifetime)),
            batch: service.batch,
            healthy_after: Some(duration_to_wire(service.healthy_after)),
            stop_timeout: Some(duration_to_wire(service.stop_timeout)),
            artifact: or_empty(&service.artifact),
            image: or_empty(&service.image),
            canary: service.canary.as_ref().map(ToString::to_string),
            on_failure: service.on_failure.to_string(),
            key_type: service.key_type.to_string(),
            uses: list_to_wire(&service.uses),
            schedule: or_empty(&job.map(|job| &job.schedule)),
            time_zone: or_empty(&job.map(|job| &job.time_zone)),
            deadline: job.map(|job| duration_to_wire(job.deadline)),
            probe: service.probe.as_ref().map(Into::into),
            limits: Some(LimitsSpec {
                memory_bytes: limits.memory,
                millicores: limits.millicores,
                processes: limits.processes,
            }),
            overrides: service.overrides.iter().map(to_wire).collect(),
            unprivileged: service.unprivileged,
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
        service.unprivileged = wire.unprivileged;
        service.reload_signal = if_given(&wire.reload_signal)?;
        service.files = named_from_wire(wire.files)?;
        service.secrets = named_from_wire(wire.secrets)?;
        for (field, given) in [
            (&mut service.certificate_lifetime, wire.certificate_lifetime),
            (&mut service.healthy_after, wire.healthy_after),
            (&mut service.stop_timeout, wire.stop_timeout),
        ] {
            *field = optional_duration_from_wire(given)?.unwrap_or(*field);
        }
        (service.artifact, service.image) = (if_given(&wire.artifact)?, if_given(&wire.image)?);
        service.canary = wire.canary.map(|selector| selector.parse()).transpose()?;
        service.on_failure = if_given(&wire.on_failure)?.unwrap_or_default();
        service.key_type = if_given(&wire.key_type)?.unwrap_or_default();
        service.uses = list_from_wire(&wire.uses)?.into_iter().collect();
        if let Some(schedule) = if_given(&wire.schedule)? {
            let mut job = Job::new(schedule);
            job.time_zone = if_given(&wire.time_zone)?.unwrap_or(job.time_zone);
            job.deadline = optional_duration_from_wire(wire.deadline)?.unwrap_or_default();
            service.job = Some(job);
        } else if !wire.time_zone.is_empty() || wire.deadline.is_some() {
            return Err(Invalid::new("time_zone and deadline are for a job; add a schedule"));
        }
        service.probe = wire.probe.map(TryInto::try_into).transpose()?;
        let (given, limits) = (wire.limits.unwrap_or_default(), &mut service.limits);
        (limits.memory, limits.millicores, limits.processes) =
            (given.memory_bytes, given.millicores, given.processes);
        for wire in wire.overrides {
            let mut one = Override::new(wire.selector.parse()?);
            (one.environment, one.files) = (wire.environment, named_from_wire(wire.files)?);
            one.secrets = named_from_wire::<_, Secret>(wire.secrets)?;
            service.overrides.push(one);
        }
        service.check().map(|()| service)
    }
}

impl From<&Probe> for ProbeSpec {
    fn from(probe: &Probe) -> Self {
        let mut wire = Self {
            interval: Some(duration_to_wire(probe.interval)),
            timeout: Some(duration_to_wire(probe.timeout)),
            failures: Some(probe.failures),
            grace: Some(duration_to_wire(probe.grace)),
            ..Default::default()
        };
        match &probe.check {
            Check::Http(url) => wire.http = url.clone(),
            Check::Tcp(address) => wire.tcp = address.clone(),
            other => wire.command = other.texts().into(),
        }
        wire
    }
}

impl TryFrom<ProbeSpec> for Probe {
    type Error = Invalid;

    fn try_from(wire: ProbeSpec) -> Result<Self, Invalid> {
        let given = [wire.http.len(), wire.tcp.len(), wire.command.len()].map(|length| length > 0);
        let mut probe = Self::new(match given {
            [true, false, false] => Check::Http(wire.http),
            [false, true, false] => Check::Tcp(wire.tcp),
            [false, false, true] => Check::Command(wire.command),
            _ => return Err(Invalid::new("a probe needs exactly one of http, tcp and command")),
        });
        for (field, given) in [
            (&mut probe.interval, wire.interval),
            (&mut probe.timeout, wire.timeout),
            (&mut probe.grace, wire.grace),
        ] {
            *field = optional_duration_from_wire(given)?.unwrap_or(*field);
        }
        probe.failures = wire.failures.unwrap_or(probe.failures);
        Ok(probe)
    }
}

impl From<&[JobRun]> for v1::JobRuns {
    fn from(runs: &[JobRun]) -> Self {
        let to_wire = |run: &JobRun| v1::JobRun {
            started: Some(time_to_wire(run.started)),
            seconds: run.seconds,
            error: or_empty(&run.error),
        };
        Self { runs: runs.iter().map(to_wire).collect() }
    }
}

impl From<v1::JobRun> for JobRun {
    fn from(wire: v1::JobRun) -> Self {
        Self {
            started: time_from_wire(wire.started).unwrap_or_default(),
            seconds: wire.seconds,
            error: Some(wire.error).filter(|error| !error.is_empty()),
        }
    }
}

fn named_to_wire<T, U>(all: &BTreeMap<FileName, T>, convert: fn(&T) -> U) -> BTreeMap<String, U> {
    all.iter().map(|(name, value)| (name.to_string(), convert(value))).collect()
}

fn named_from_wire<T, U: From<T>>(
    all: BTreeMap<String, T>,
) -> Result<BTreeMap<FileName, U>, Invalid> {
    all.into_iter().map(|(name, value)| Ok((name.parse()?, value.into()))).collect()
}

fn or_empty(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}

fn if_given<T: FromStr<Err = Invalid>>(text: &str) -> Result<Option<T>, Invalid> {
    Some(text).filter(|text| !text.is_empty()).map(str::parse).transpose()
}
