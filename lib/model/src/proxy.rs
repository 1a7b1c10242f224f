//! The address of an HTTP proxy, with its login.

use std::fmt;
use std::str::FromStr;

use zeroize::Zeroizing;

use crate::{Address, Invalid};

/// As curl has it.
const DEFAULT_PORT: u16 = 1080;
/// A limit on the whole URL would refuse some of what [`ProxyUrl::expose`] writes, which adds a scheme and a port.
const MAX_LOGIN_BYTES: usize = 1024;
const HIDDEN: &str = "(hidden)";

/// `[http://][USER[:PASSWORD]@]HOST[:PORT]`. It is shown without the login.
#[derive(Clone, PartialEq, Eq)]
pub struct ProxyUrl {
    address: Address,
    /// Percent-encoded, as it was written.
    login: Option<Zeroizing<String>>,
}

impl ProxyUrl {
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn login(&self) -> Option<&str> {
        self.login.as_deref().map(String::as_str)
    }

    /// With the login.
    pub fn expose(&self) -> Zeroizing<String> {
        let login = self.login().map(|login| format!("{login}@")).unwrap_or_default();
        format!("http://{login}{}", self.address).into()
    }
}

impl FromStr for ProxyUrl {
    type Err = Invalid;

    /// No error repeats the text, which may have a password.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let rest = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => rest,
            Some(_) => {
                return Err(Invalid::new(
                    "only a proxy that takes HTTP CONNECT will do; its URL starts with http://",
                ));
            }
            None => text,
        };
        let (login, host) =
            rest.rsplit_once('@').map_or((None, rest), |(login, host)| (Some(login), host));
        if login == Some(HIDDEN) {
            return Err(Invalid::new(format!(
                "put the proxy's login back in the place of {HIDDEN}"
            )));
        }
        let address = Address::parse_with_port(host.trim_end_matches('/'), DEFAULT_PORT).ok();
        let address = address
            .filter(|_| login.unwrap_or_default().len() <= MAX_LOGIN_BYTES)
            .ok_or_else(|| {
                Invalid::new("write a proxy as http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT")
            })?;
        Ok(Self { address, login: login.map(|login| login.to_owned().into()) })
    }
}

impl fmt::Display for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let login = self.login.as_ref().map(|_| format!("{HIDDEN}@")).unwrap_or_default();
        write!(f, "http://{login}{}", self.address)
    }
}

impl fmt::Debug for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_as_curl_reads_it_and_never_shows_its_password() {
        for (text, whole) in [
            ("proxy", "http://proxy:1080"),
            (" HTTP://Proxy:3128/ ", "http://proxy:3128"),
            ("http://ann:p@ss/word@[fd00::1]:8080", "http://ann:p@ss/word@[fd00::1]:8080"),
        ] {
            let url: ProxyUrl = text.parse().unwrap();
            assert_eq!(*url.expose(), whole);
            assert!(!format!("{url} {url:?}").contains("word"));
        }
        for text in [
            "socks5://ann:word@proxy",
            "https://proxy",
            "http://(hidden)@proxy",
            "http://ann:word",
            "",
            "http://proxy/path",
        ] {
            assert!(!text.parse::<ProxyUrl>().unwrap_err().to_string().contains("word"), "{text}");
        }
    }

    #[test]
    fn the_longest_proxy_reads_back() {
        let with_login = |length| format!("{}@proxy", "a".repeat(length)).parse::<ProxyUrl>();
        let url = with_login(MAX_LOGIN_BYTES).unwrap();
        assert_eq!(url.expose().parse::<ProxyUrl>().unwrap(), url);
        assert!(with_login(MAX_LOGIN_BYTES + 1).is_err());
    }
}
