//! The console's files, and the routes that only it calls. Those may change in any release.

mod dead_letters;
mod messages;
mod overview;
mod plans;
mod repeats;

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::{get, post};
pub use plans::Plans;
pub use repeats::Repeats;

use super::failure::Failure;
use super::requester::Requester;
use super::site::Site;
use crate::objects::{Kind, Namespace};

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

/// Opening a model queue would make a queue, which a look at it must not do.
async fn open_existing(
    requester: &mut Requester,
    name: &str,
    selector: Option<&str>,
) -> Result<(), Failure> {
    let is_model = requester.caller().engine().with_engine(|engine| {
        let catalog = engine.inspector().catalog();
        catalog
            .lookup(Namespace::Queue, name)
            .is_some_and(|object| object.kind == Kind::ModelQueue)
    });
    match selector {
        _ if is_model => Err(Failure::bad_request(
            "This is a model queue, which holds no messages.",
        )),
        Some(selector) => requester.open_selection(name, selector).await,
        None => requester.open_queue(name).await,
    }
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
