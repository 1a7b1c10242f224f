//! Network addresses, as flags and files give them. Nothing here looks a name up.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use crate::text::quoted;
use crate::{Invalid, serde_as_text};

pub const DEFAULT_PORT: u16 = 7835;

/// `HOST[:PORT]`, where HOST is a name, an IPv4 address or an IPv6 address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    host: String,
    port: u16,
}

impl Address {
    /// The most addresses that a list of endpoints may have.
    pub const MAX_LISTED: usize = 64;

    /// Parses as `FromStr` does, with another default port.
    pub fn parse_with_port(text: &str, default_port: u16) -> Result<Self, Invalid> {
        let text = text.trim();
        let invalid =
            |why: &str| Invalid::new(format!("{} is not an address: {why}", quoted(text)));
        if text.contains("://") {
            return Err(invalid("write HOST or HOST:PORT, with no scheme"));
        }
        let unbracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        if let Ok(ip) = unbracketed.unwrap_or(text).parse::<IpAddr>() {
            return Ok(SocketAddr::new(ip, default_port).into());
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => match port.parse::<u16>() {
                Ok(port) if port != 0 => (host, port),
                _ => return Err(invalid("the port must be a number from 1 to 65535")),
            },
            None => (text, default_port),
        };
        if let Some(inner) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let ip: Ipv6Addr = inner.parse().map_err(|_| invalid("bad IPv6 address"))?;
            return Ok(SocketAddr::new(ip.into(), port).into());
        }
        if host.chars().all(|c| c.is_ascii_digit() || c == '.') && host.parse::<IpAddr>().is_err() {
            return Err(invalid("write a host name or a complete IP address, such as 10.0.0.1"));
        }
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
        };
        if host.len() > 253 || !host.strip_suffix('.').unwrap_or(host).split('.').all(is_label) {
            return Err(invalid("write HOST, HOST:PORT or [IPv6]:PORT"));
        }
        Ok(Self { host: host.to_ascii_lowercase(), port })
    }

    /// Refuses what serves only for listening, such as `0.0.0.0`.
    pub fn check_dialable(&self) -> Result<(), Invalid> {
        if self.port == 0 || self.ip().is_some_and(|ip| ip.is_unspecified()) {
            return Err(Invalid::new(format!("no one can dial {self}; give a specific address")));
        }
        Ok(())
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// The host, if it is an IP address and not a name.
    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self { host: socket.ip().to_canonical().to_string(), port: socket.port() }
    }
}

impl FromStr for Address {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse_with_port(text, DEFAULT_PORT)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

serde_as_text!(Address);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_host_takes_the_default_port() {
        for (text, want) in [
            ("10.0.0.1", "10.0.0.1:7835"),
            (" 10.0.0.1:1\n", "10.0.0.1:1"),
            ("Curator.Example.", "curator.example.:7835"),
            ("::1", "[::1]:7835"),
            ("[::1]", "[::1]:7835"),
            ("[FD00::0:1]:9", "[fd00::1]:9"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), want);
        }
    }

    #[test]
    fn malformed_addresses_are_refused() {
        for text in
            ["", ":1", "a:0", "a:65536", "a:", "https://a", "10.0.0", "a b", "[x]:1", "7835"]
        {
            assert!(text.parse::<Address>().is_err(), "{text:?}");
        }
    }
}
