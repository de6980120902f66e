//! What every request but a probe passes: the checks against other sites' pages, and its login.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use keelmq_protocol::limits::{MAX_PASSWORD, MAX_USER};
use keelmq_protocol::{Login, Quoted};

use super::failure::Failure;
use super::requester::Requester;
use super::site::{Site, SiteState};
use crate::engine::{Caller, Owner};
use crate::objects::HTTP_CHANNEL;
use crate::server::acceptor::RemotePeer;

/// A browser lets no page of another site send this header, because no route answers with CORS headers.
const CSRF: &str = "ibm-mq-rest-csrf-token";
/// Proxies add these, besides those that begin with `x-forwarded-`.
const PROXY_HEADERS: [&str; 7] = [
    "forwarded",
    "via",
    "x-real-ip",
    "x-client-ip",
    "true-client-ip",
    "cf-connecting-ip",
    "x-envoy-external-address",
];
/// A message's body has the media type that its sender chose, and must still never run as a page.
const PROTECTIONS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "sandbox; default-src 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub async fn screen(
    site: SiteState,
    Extension(peer): Extension<Arc<RemotePeer>>,
    request: Request,
    next: Next,
) -> Response {
    let checked = check_host(&site, &peer, request.headers())
        .and_then(|()| check_csrf(&request))
        .and_then(|()| site.repeats.check(request.headers()));
    let mut response = match checked {
        Ok(()) => next.run(request).await,
        Err(failure) => failure.into_response(),
    };
    let headers = response.headers_mut();
    for (name, value) in PROTECTIONS {
        headers
            .entry(HeaderName::from_static(name))
            .or_insert(HeaderValue::from_static(value));
    }
    if !site.takes_passwords_from(&peer) {
        // A challenge would make a browser send the password in the clear.
        headers.remove(header::WWW_AUTHENTICATE);
    }
    response
}

/// Against DNS rebinding: another site can point its own name here, but it has no certificate for that.
fn check_host(site: &Site, peer: &RemotePeer, headers: &HeaderMap) -> Result<(), Failure> {
    let authority = headers
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let host = authority.as_ref().map_or("", Authority::host);
    let is_address = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_known_name = host.eq_ignore_ascii_case("localhost")
        || site
            .settings
            .hosts
            .iter()
            .any(|name| name.eq_ignore_ascii_case(host));
    if is_address || is_known_name || peer.caller.secured.is_some() {
        return Ok(());
    }
    let text = format!(
        "The broker does not answer to the name {}. Use TLS, or start it with --http-host NAME.",
        Quoted(host)
    );
    Err(Failure::new(StatusCode::MISDIRECTED_REQUEST, text))
}

fn check_csrf(request: &Request) -> Result<(), Failure> {
    if request.method().is_safe() || request.headers().contains_key(CSRF) {
        return Ok(());
    }
    let text = format!("A POST or a DELETE needs the header {CSRF}, with any value.");
    Err(Failure::new(StatusCode::FORBIDDEN, text))
}

/// A handler that takes a [`Requester`] runs only for a caller that the session port has admitted.
impl FromRequestParts<Arc<Site>> for Requester {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Result<Self, Failure> {
        let peer: &Arc<RemotePeer> = parts.extensions.get().expect("each connection adds it");
        let login = login_of(site, peer, &parts.headers)?;
        if let Some(refusal) = &peer.over_limit {
            return Err(Failure::disconnected(refusal.clone()));
        }
        let mut caller = Caller {
            application: "HTTP".to_owned(),
            channel: Some(HTTP_CHANNEL.to_owned()),
            ..peer.caller.clone()
        };
        if caller.owner != Owner::Remote && is_forwarded(&parts.headers) {
            caller.owner = Owner::Forwarded;
        }
        let connecting = async {
            let caller = site.port.authenticate(caller, login).await?;
            Self::connect(caller, Arc::clone(&site.room_for_answers)).await
        };
        connecting.await.map_err(|refusal| {
            site.port.log_refusal(&peer.origin, &refusal);
            Failure::disconnected(refusal)
        })
    }
}

/// The values are not read, because whoever called the proxy may have written them.
fn is_forwarded(headers: &HeaderMap) -> bool {
    let mut names = headers.keys().map(HeaderName::as_str);
    names.any(|name| name.starts_with("x-forwarded-") || PROXY_HEADERS.contains(&name))
}

fn login_of(site: &Site, peer: &RemotePeer, headers: &HeaderMap) -> Result<Option<Login>, Failure> {
    let Some(value) = headers.get(header::AUTHORIZATION) else {
        return Ok(None);
    };
    if !site.takes_passwords_from(peer) {
        return Err(Failure::new(
            StatusCode::FORBIDDEN,
            "A password from another host needs TLS. Use https, or start the broker with --http-clear-passwords.",
        ));
    }
    match parse_basic_login(value) {
        Some(login) => Ok(Some(login)),
        None => Err(Failure::new(
            StatusCode::UNAUTHORIZED,
            "Only Basic authentication is understood, with a user of `keelmq user add`.",
        )),
    }
}

fn parse_basic_login(value: &HeaderValue) -> Option<Login> {
    let (scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("Basic") {
        return None;
    }
    let text = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (user, password) = text.split_once(':')?;
    let fits = user.len() <= MAX_USER && password.len() <= MAX_PASSWORD;
    fits.then(|| Login {
        user: user.to_owned(),
        password: password.to_owned(),
    })
}
