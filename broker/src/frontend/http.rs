//! HTTP: IBM's REST calls, leases, health, metrics and the console.
//!
//! Invariant: a request reaches messages and definitions only after the session port has admitted its user. Only the
//! probes, the console's files and a group's status need no user, and a lease's token stands in for one.

mod admin;
mod console;
mod failure;
mod guard;
mod headers;
mod lease_holder;
mod leases;
mod messaging;
mod metrics;
mod requester;
mod site;

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use hyper::body::Incoming;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use keelmq_tls::secured;
use rustix::net::sockopt::set_tcp_user_timeout;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use self::failure::Failure;
use self::requester::Requester;
use self::site::{IDLE_TIMEOUT, SiteState};
pub use self::site::{Settings, Site};
use crate::server::acceptor::{HANDSHAKE_DEADLINE, RemotePeer};
use crate::server::tls::KeyStore;

const MAX_HEAD: usize = 128 << 10;
/// The first byte of a TLS handshake. No HTTP method begins with it.
const TLS_HANDSHAKE: u8 = 0x16;

type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// Serves the port until the broker stops.
pub async fn serve(site: Site, keys: Arc<KeyStore>, listener: TcpListener) {
    let site = Arc::new(site);
    let server = Arc::new(Server {
        routes: routes(Arc::clone(&site)),
        site: Arc::clone(&site),
        keys,
    });
    let serve = move |stream, peer| Arc::clone(&server).serve_connection(stream, peer);
    site.acceptor.accept_tcp(listener, serve).await;
}

struct Server {
    site: Arc<Site>,
    routes: Router,
    keys: Arc<KeyStore>,
}

impl Server {
    async fn serve_connection(self: Arc<Self>, stream: TcpStream, mut peer: RemotePeer) {
        if let Some(refusal) = &peer.over_limit {
            self.log_denial(&peer, refusal);
        }
        // A caller that stops reading would otherwise keep its answer in memory for ever.
        _ = set_tcp_user_timeout(&stream, IDLE_TIMEOUT.as_millis() as u32);
        let securing = tokio::time::timeout(
            HANDSHAKE_DEADLINE,
            self.accept_tls_if_asked(stream, &mut peer),
        );
        match self
            .site
            .port
            .stop_token()
            .run_until_cancelled(securing)
            .await
        {
            Some(Ok(Ok(stream))) => self.serve_requests(stream, Arc::new(peer)).await,
            Some(Ok(Err(why))) => self.log_denial(&peer, why),
            Some(Err(_)) | None => {}
        }
    }

    fn log_denial(&self, peer: &RemotePeer, why: impl std::fmt::Display) {
        let origin = &peer.origin;
        self.site
            .port
            .log_denial(format_args!("{origin} is not admitted to HTTP. {why}"));
    }

    async fn accept_tls_if_asked(
        &self,
        stream: TcpStream,
        peer: &mut RemotePeer,
    ) -> Result<Stream, String> {
        let mut first = [0];
        // A connection that is broken shows it again at its first read.
        _ = stream.peek(&mut first).await;
        if first[0] != TLS_HANDSHAKE {
            return Ok(Either::Left(stream));
        }
        let settings = self.site.port.handle().port_settings();
        let stream = self.keys.accept(&settings, stream).await?;
        peer.caller.secured = Some(secured(stream.get_ref().1).into());
        Ok(Either::Right(Box::new(stream)))
    }

    async fn serve_requests(&self, stream: Stream, peer: Arc<RemotePeer>) {
        let routes = TowerToHyperService::new(self.routes.clone());
        let service = service_fn(|mut request: hyper::Request<Incoming>| {
            request.extensions_mut().insert(Arc::clone(&peer));
            routes.call(request)
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(MAX_HEAD)
            .keep_alive(peer.over_limit.is_none());
        let mut connection =
            std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = connection.as_mut() => return,
            () = self.site.port.stop_token().cancelled() => connection.as_mut().graceful_shutdown(),
        }
        _ = connection.await;
    }
}

fn routes(site: Arc<Site>) -> Router {
    let guard = axum::middleware::from_fn_with_state(Arc::clone(&site), guard::screen);
    console::assets()
        .nest("/ibmmq/rest/{version}", ibm_routes())
        .nest("/keelmq/v1", own_routes())
        .route("/metrics", get(metrics::scrape))
        .fallback(no_such_route)
        .layer(guard)
        // These come after the guard, so that a probe may use any host name.
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .route("/leaderz", get(leadership))
        .with_state(site)
}

fn ibm_routes() -> Router<Arc<Site>> {
    let message = post(messaging::put)
        .get(messaging::browse)
        .delete(messaging::get);
    Router::new()
        .route("/messaging/qmgr/{qmgr}/queue/{queue}/message", message)
        .route(
            "/messaging/qmgr/{qmgr}/queue/{queue}/messagelist",
            get(messaging::list),
        )
        .route(
            "/messaging/qmgr/{qmgr}/topic/{*rest}",
            post(messaging::publish),
        )
        .route("/admin/action/qmgr/{qmgr}/mqsc", post(admin::mqsc))
}

fn own_routes() -> Router<Arc<Site>> {
    Router::new()
        .nest("/console", console::routes())
        .route("/status", get(status))
        .route("/queues/{queue}/leases", post(leases::take))
        .route("/leases/{token}/{verb}", post(leases::settle))
}

async fn status(mut requester: Requester) -> Result<impl IntoResponse, Failure> {
    let collecting = crate::server::status::as_json(requester.caller().clone());
    let json = requester.run_durably(collecting).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json))
}

async fn no_such_route() -> Failure {
    Failure::new(
        StatusCode::NOT_FOUND,
        "There is no such route. docs/reference/http.md lists them.",
    )
}

type ProbeAnswer = Result<&'static str, (StatusCode, String)>;

fn unavailable(why: String) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, why + "\n")
}

async fn health(State(site): SiteState) -> ProbeAnswer {
    site.port.handle().check_health().map_err(unavailable)?;
    Ok("ok\n")
}

/// Whether a put could be stored now. A follower is ready if it could take over.
async fn readiness(State(site): SiteState) -> ProbeAnswer {
    let handle = site.port.handle();
    handle.check_health().map_err(unavailable)?;
    match (handle.current(), handle.group()) {
        (Ok(engine), _) => {
            let takes_puts = engine.with_engine(|engine| engine.check_takes_puts());
            takes_puts.map_err(|why| unavailable(why.text))?;
        }
        (Err(_), Some(group)) if group.member.status().own().is_some_and(|own| own.in_sync) => {}
        (Err(_), _) => {
            let why = "This member is not in sync with a leader. `keelmq group status` shows why.";
            return Err(unavailable(why.to_owned()));
        }
    }
    Ok("ok\n")
}

/// Whether this broker admits clients, as a single broker and a group's leader do.
async fn leadership(State(site): SiteState) -> ProbeAnswer {
    site.port
        .handle()
        .current()
        .map_err(|why| unavailable(why.text))?;
    Ok("ok\n")
}
