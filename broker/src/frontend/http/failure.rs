//! A request that fails, as a status and IBM's form of an error.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use keelmq_protocol::{Reason, Refusal};
use serde_json::json;

const CHALLENGE: &str = "Basic realm=\"keelmq\", charset=\"UTF-8\"";

#[derive(Debug)]
pub struct Failure {
    status: StatusCode,
    reason: Option<Reason>,
    text: String,
    retry_after_seconds: Option<u64>,
}

impl Failure {
    pub fn new(status: StatusCode, text: impl Into<String>) -> Self {
        Self {
            status,
            reason: None,
            text: text.into(),
            retry_after_seconds: None,
        }
    }

    pub fn bad_request(text: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, text)
    }

    fn with_refusal(status: StatusCode, refusal: &Refusal) -> Self {
        Self {
            reason: Some(refusal.reason),
            ..Self::new(status, refusal.to_string())
        }
    }

    /// The caller was not admitted, or the broker ended its connection. The request had no effect.
    pub fn disconnected(refusal: Refusal) -> Self {
        let status = match refusal.reason {
            Reason::NOT_AUTHORIZED => StatusCode::UNAUTHORIZED,
            _ => status_of(&refusal).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
        };
        Self::with_refusal(status, &refusal)
    }

    /// The connection ended before the answer came.
    pub fn outcome_unknown(why: &Refusal) -> Self {
        let text = format!(
            "The request may or may not have taken effect, because the connection ended first. {}",
            why.text
        );
        let refusal = Refusal::new(Reason::CALL_INTERRUPTED, text);
        Self::with_refusal(StatusCode::INTERNAL_SERVER_ERROR, &refusal)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn unexpected_answer() -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            "The engine gave an answer that does not fit the request.",
        )
    }
}

/// `None` for a lasting refusal that has no status of its own.
fn status_of(refusal: &Refusal) -> Option<StatusCode> {
    let can_pass = refusal.reason.is_transient() && refusal.cause.is_none_or(Reason::is_transient);
    Some(match refusal.reason {
        Reason::NOT_AUTHORIZED => StatusCode::FORBIDDEN,
        Reason::UNKNOWN_OBJECT_NAME | Reason::UNKNOWN_REMOTE_Q_MGR | Reason::Q_MGR_NAME_ERROR => {
            StatusCode::NOT_FOUND
        }
        Reason::PUT_INHIBITED | Reason::GET_INHIBITED => StatusCode::METHOD_NOT_ALLOWED,
        Reason::MSG_TOO_BIG_FOR_Q | Reason::MSG_TOO_BIG_FOR_Q_MGR | Reason::DATA_LENGTH_ERROR => {
            StatusCode::PAYLOAD_TOO_LARGE
        }
        Reason::LEASE_LOST => StatusCode::GONE,
        _ if can_pass => StatusCode::SERVICE_UNAVAILABLE,
        _ => return None,
    })
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = status_of(&refusal).unwrap_or(StatusCode::BAD_REQUEST);
        Self {
            retry_after_seconds: refusal.retry_after_ms.map(|wait| wait / 1000 + 1),
            ..Self::with_refusal(status, &refusal)
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let error = json!({
            "type": "rest",
            "msgId": self.reason.map_or("HTTP_ERROR", Reason::name),
            "message": self.text,
            "explanation": self.reason.map_or("", Reason::meaning),
            "action": "",
            "completionCode": 2,
            "reasonCode": self.reason.map_or(0, |reason| reason.0),
        });
        let mut response = (self.status, Json(json!({ "error": [error] }))).into_response();
        let headers = response.headers_mut();
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(
                header::WWW_AUTHENTICATE,
                HeaderValue::from_static(CHALLENGE),
            );
        }
        if let Some(seconds) = self.retry_after_seconds {
            headers.insert(header::RETRY_AFTER, seconds.into());
        }
        response
    }
}
