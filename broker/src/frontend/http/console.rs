//! The console's files, and the routes that only it calls. Those may change in any release.

mod dead_letters;
mod messages;
mod overview;
mod plans;

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::{get, post};
pub use plans::Plans;

use super::site::Site;

const POLICY: &str =
    "default-src 'self'; frame-ancestors 'none'; form-action 'none'; base-uri 'none'";

/// A file's path, its media type and its text.
macro_rules! asset {
    ($name:literal, $media_type:literal) => {
        (
            concat!("/", $name),
            $media_type,
            include_str!(concat!("../../../console/", $name)),
        )
    };
    ($name:literal) => {
        asset!($name, "text/javascript")
    };
}

const FILES: &[(&str, &str, &str)] = &[
    (
        "/",
        "text/html; charset=utf-8",
        include_str!("../../../console/index.html"),
    ),
    asset!("console.css", "text/css"),
    asset!("icon.svg", "image/svg+xml"),
    asset!("actions.js"),
    asset!("api.js"),
    asset!("channels.js"),
    asset!("connections.js"),
    asset!("dead-letters.js"),
    asset!("dom.js"),
    asset!("findings.js"),
    asset!("format.js"),
    asset!("group.js"),
    asset!("main.js"),
    asset!("message.js"),
    asset!("messages.js"),
    asset!("mqsc.js"),
    asset!("overview.js"),
    asset!("plot.js"),
    asset!("queue.js"),
    asset!("sign-in.js"),
    asset!("topics.js"),
    asset!("view.js"),
];

pub fn assets<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    for &(path, media_type, text) in FILES {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
        ];
        router = router.route(path, get((headers, text)));
    }
    router
}

pub fn routes() -> Router<Arc<Site>> {
    Router::new()
        .route("/session", get(overview::session))
        .route("/overview", get(overview::overview))
        .route("/group", get(overview::group))
        .route("/queues/{queue}/messages", get(messages::search))
        .route("/queues/{queue}/body", get(messages::body))
        .route("/queues/{queue}/dead-letters", get(dead_letters::groups))
        .route("/queues/{queue}/plans", post(plans::make))
        .route("/plans/{token}", post(plans::run))
}
