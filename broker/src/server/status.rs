//! Collects the broker's status for `keelmq status`, the console and the metrics.

use std::sync::Arc;

use bytes::Bytes;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{Reason, Refusal};

use super::os_users::lookup_fault;
use super::port::Admitted;
use super::shared_engine::{SharedEngine, stopping_refusal};
use super::tls::KeyStore;
use crate::engine::collect_status;
use crate::status::{Severity, Status, advice};

/// Collects the status and renders it. Both can take long, so they run off the threads that carry messages.
pub async fn render<T: Send + 'static>(
    caller: Admitted,
    render: impl FnOnce(Status) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let tls = caller.keys().status(&caller.engine().port_settings()).await;
    let rendering = tokio::task::spawn_blocking(move || {
        let engine = Arc::as_ref(caller.engine());
        let mut status = collect_status(&mut &*engine, caller.peer())?;
        status.log_fault = engine.check_health().err().or(status.log_fault);
        status.busy_time = engine.busy_time().as_secs_f64();
        status.tls = tls;
        status.group = engine.term().map(|term| term.member.status());
        status.loopback_fault = lookup_fault().map(str::to_owned);
        status.findings = advice::findings(&status);
        render(status)
    });
    rendering.await.unwrap_or_else(|_| Err(stopping_refusal()))
}

/// The status as `keelmq status --json` prints it.
pub async fn as_json(caller: Admitted) -> Result<Bytes, Refusal> {
    render(caller, |status| {
        let json = serde_json::to_vec(&status).expect("the status is plain data");
        if json.len() > MAX_BODY as usize {
            return Err(Refusal::new(
                Reason::LIMIT_REACHED,
                "There are too many queues for one answer. Use DISPLAY QSTATUS with a prefix.",
            ));
        }
        Ok(json.into())
    })
    .await
}

/// Loads the certificates, and logs what would keep callers out.
pub async fn check_at_start(keys: &KeyStore, engine: &SharedEngine) {
    // The status has the cause of a failure, unless the broker simply has no certificate.
    let settings = engine.port_settings();
    _ = keys.keys(&settings).await;
    let status = Status {
        qmgr: engine.qmgr_name().to_string(),
        tls: keys.status(&settings).await,
        loopback_fault: lookup_fault().map(str::to_owned),
        ..Status::default()
    };
    for finding in advice::access::findings(&status) {
        match finding.severity {
            Severity::Critical => tracing::error!("{} {}", finding.text, finding.next_step),
            _ => tracing::warn!("{} {}", finding.text, finding.next_step),
        }
    }
}
