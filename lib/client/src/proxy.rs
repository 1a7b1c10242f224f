//! Reaching a curator through an HTTP proxy, by `CONNECT`. TLS still runs from end to end.

use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use hearth_model::{Address, Invalid, ProxyUrl, Refusal};
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, StatusCode};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::route::unavailable;

static CHOSEN: RwLock<Option<Arc<Settings>>> = RwLock::new(None);

static FROM_ENVIRONMENT: LazyLock<Option<Arc<Settings>>> = LazyLock::new(|| {
    // As for curl, the name in lower case wins.
    let read = |name: &str| {
        let names = [name.to_lowercase(), name.into()];
        names
            .iter()
            .filter_map(|name| std::env::var(name).ok())
            .find(|value| !value.trim().is_empty())
    };
    let url =
        read("HTTPS_PROXY")?.parse().map_err(|why| Invalid::new(format!("HTTPS_PROXY: {why}")));
    Some(Arc::new(Settings::new(url, &read("NO_PROXY").unwrap_or_default())))
});

struct Settings {
    /// One that cannot be used is an error only for an address that it is meant for.
    url: Result<ProxyUrl, Invalid>,
    /// It matches every address but the exceptions.
    matcher: Matcher,
}

/// Has this process reach curators through a proxy, except at the names, addresses and ranges in `no_proxy`.
/// With none, `HTTPS_PROXY` and `NO_PROXY` count.
pub fn set_proxy(url: Option<&ProxyUrl>, no_proxy: &[String]) {
    let settings = url.map(|url| Arc::new(Settings::new(Ok(url.clone()), &no_proxy.join(","))));
    *CHOSEN.write().unwrap_or_else(PoisonError::into_inner) = settings;
}

/// The proxy for a curator's address, if it has one.
pub fn proxy_for(address: &Address) -> Result<Option<ProxyUrl>, Invalid> {
    let chosen = CHOSEN.read().unwrap_or_else(PoisonError::into_inner).clone();
    chosen
        .or_else(|| FROM_ENVIRONMENT.clone())
        .and_then(|settings| settings.url_for(address))
        .transpose()
}

impl Settings {
    fn new(url: Result<ProxyUrl, Invalid>, no_proxy: &str) -> Self {
        // The library takes `*` for every name, and curl for every address too.
        let no_proxy = if no_proxy.trim() == "*" { "*,0.0.0.0/0,::/0" } else { no_proxy };
        Self { url, matcher: Matcher::builder().https("http://proxy").no(no_proxy).build() }
    }

    fn url_for(&self, address: &Address) -> Option<Result<ProxyUrl, Invalid>> {
        let is_loopback = |address: &Address| {
            address.host() == "localhost" || address.ip().is_some_and(|ip| ip.is_loopback())
        };
        // To a proxy on another machine, loopback means that machine.
        if is_loopback(address) && !self.url.as_ref().is_ok_and(|url| is_loopback(url.address())) {
            return None;
        }
        self.matcher
            .intercept(&format!("https://{address}").parse().ok()?)
            .map(|_| self.url.clone())
    }
}

/// Has the proxy at the other end of `tcp` pass it on to an address. The proxy looks the name up.
pub(crate) async fn tunnel(
    tcp: TcpStream,
    proxy: &ProxyUrl,
    to: &Address,
) -> Result<TcpStream, Refusal> {
    let no_http = |error: hyper::Error| {
        unavailable(format_args!("the proxy gives no answer in HTTP ({error})"))
    };
    let mut request = Request::connect(to.to_string()).header(HOST, to.to_string());
    if let Some(login) = proxy.login() {
        let mut login: Vec<_> = percent_encoding::percent_decode_str(login).collect();
        login.extend((!login.contains(&b':')).then_some(b':'));
        let value =
            HeaderValue::try_from(format!("Basic {}", data_encoding::BASE64.encode(&login)));
        request = request.header(PROXY_AUTHORIZATION, value.map_err(unavailable)?);
    }
    let request = request.body(String::new()).map_err(unavailable)?;
    let mut client = hyper::client::conn::http1::Builder::new();
    let handshake = client.title_case_headers(true).handshake(TokioIo::new(tcp));
    let (mut sender, connection) = handshake.await.map_err(no_http)?;
    let exchange = async {
        let reply = sender.send_request(request).await.map_err(no_http)?;
        let cause = match reply.status() {
            status if status.is_success() => {
                return hyper::upgrade::on(reply).await.map_err(no_http);
            }
            StatusCode::PROXY_AUTHENTICATION_REQUIRED | StatusCode::UNAUTHORIZED
                if proxy.login().is_some() =>
            {
                "refuses the login".into()
            }
            StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
                "needs a login; write it as http://USER:PASSWORD@HOST:PORT".into()
            }
            StatusCode::FORBIDDEN => {
                format!("forbids it; have it allow CONNECT to port {}", to.port())
            }
            status => format!("answers {status}"),
        };
        Err(unavailable(format_args!("the proxy {cause}")))
    };
    // The exchange has the connection's error too.
    let drive = async {
        drop(connection.with_upgrades().await);
        std::future::pending().await
    };
    let upgraded = tokio::select! {
        upgraded = exchange => upgraded?,
        never = drive => never,
    };
    let parts =
        upgraded.downcast::<TokioIo<TcpStream>>().ok().filter(|parts| parts.read_buf.is_empty());
    Ok(parts.ok_or_else(|| unavailable("the proxy sends more than its answer"))?.io.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exceptions_are_curls_and_loopback() {
        for (proxy, no_proxy, address, is_used) in [
            ("proxy", "", "10.0.0.1", true),
            ("proxy", "*", "10.0.0.1", false),
            ("proxy", "a.test, .example.com", "curator.example.com", false),
            ("proxy", "example.com", "notexample.com", true),
            ("proxy", "10.0.0.0/8", "10.1.2.3:9", false),
            ("proxy", "fd00::1", "[fd00::1]", false),
            ("proxy", "", "127.0.0.1", false),
            ("socks5://localhost", "", "localhost", false),
            ("localhost", "", "127.0.0.1", true),
        ] {
            let found = Settings::new(proxy.parse(), no_proxy).url_for(&address.parse().unwrap());
            assert_eq!(found.is_some(), is_used, "{proxy} {no_proxy} {address}");
        }
    }
}
