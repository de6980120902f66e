//! What a lost connection does to the calls that wait, and how the next connection takes them up.
//!
//! Invariant: a call is told "no effect" only if that is certain. A put, an acknowledgement or a commit
//! is sent again only within its session, where the broker knows whether it took effect.

use std::time::Duration;

use bytes::Bytes;
use keelmq_protocol::{Continuity, Outbound, Reason, Refusal, Request, Resumption, Ticket};
use tokio::time::Instant;

use crate::dial::Connection;
use crate::servers::{Dialer, ELECTION_BACKOFF};
use crate::shared::{Shared, State};
use crate::waiter::{Idempotence, Waiter};
use crate::{Backoff, Error, Event};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5));

impl State {
    /// `all_answered` means that the broker closed the connection itself, after answering every
    /// request that it carried out.
    fn disconnect(&mut self, all_answered: bool) {
        if std::mem::take(&mut self.is_connected) && !all_answered {
            self.sent_through = self.last_number;
        }
        self.outbound = Outbound::default();
        self.lost_through = self.last_delivery;
        self.feeds.lose_connection();
    }

    pub fn lose_connection(&mut self, why: &Refusal, all_answered: bool) {
        self.disconnect(all_answered);
        self.epoch += 1;
        self.fail_waiters(|waiter, is_sent| match waiter.idempotence()? {
            Idempotence::InUnit => Some(Refusal::unit_lost().into()),
            Idempotence::Unrepeatable if is_sent => Some(Error::OutcomeUnknown(why.clone())),
            _ => None,
        });
        // Browsers see their channel close, and send their request again.
        self.waiters
            .retain(|_, waiter| !matches!(waiter, Waiter::Stream(..)));
    }

    /// Fails every waiting call, and refuses all later ones.
    pub fn end_with(&mut self, why: &Refusal, all_answered: bool) {
        self.disconnect(all_answered);
        self.ended.get_or_insert_with(|| why.clone());
        self.requesters.clear();
        self.fail_waiters(|waiter, is_sent| Some(waiter.unanswered_error(is_sent, why)));
    }

    fn fail_waiters(&mut self, failure: impl Fn(&Waiter, bool) -> Option<Error>) {
        let failed: Vec<_> = self
            .waiters
            .iter()
            .filter_map(|(number, waiter)| {
                Some((*number, failure(waiter, *number <= self.sent_through)?))
            })
            .collect();
        for (number, error) in failed {
            self.waiters
                .remove(&number)
                .expect("it was just listed")
                .finish(Err(error));
        }
    }

    /// Opens the handles again, and sends what has no answer, in its old order.
    fn resume(&mut self, ticket: Ticket, version: u16) {
        self.version = version;
        if ticket != self.ticket {
            // A put's message id comes from its session, so even an unsent put cannot move to a new
            // session.
            let why = Refusal::new(
                Reason::CONNECTION_BROKEN,
                "The broker no longer has the client's session: the client was away for longer than SESSINT, or the data was replaced or repaired.",
            );
            self.fail_waiters(|waiter, is_sent| {
                matches!(
                    waiter.idempotence()?,
                    Idempotence::Once | Idempotence::InUnit
                )
                .then(|| waiter.unanswered_error(is_sent, &why))
            });
            self.ticket = ticket;
            self.sent_through = 0;
        }
        self.is_connected = true;
        self.settled_below = 1;
        // The reply queue and its consumer are asked for again below.
        self.replies_ended = None;
        for open in self.handles.values() {
            self.outbound.push(0, &open.request, Bytes::new());
        }
        let mut unanswered: Vec<_> = self
            .waiters
            .iter()
            .map(|(number, waiter)| (*number, waiter.request()))
            .collect();
        unanswered.sort_unstable_by_key(|(number, _)| *number);
        let has_goodbye = matches!(unanswered.last(), Some((_, (Request::Goodbye {}, _))));
        for (number, (request, body)) in unanswered {
            self.outbound.push(number, request, body);
        }
        for (&handle, _) in self
            .handles
            .iter()
            .filter(|(_, open)| open.closed_after.is_some())
        {
            self.outbound
                .push(0, &Request::Close { handle }, Bytes::new());
        }
        self.resume_feeds();
        if self.ended.is_some() && !has_goodbye {
            self.outbound.push(0, &Request::Goodbye {}, Bytes::new());
        }
    }

    /// Whether to reconnect. A closed client does so only to learn outcomes that a caller still
    /// awaits.
    pub fn wants_connection(&self) -> bool {
        self.ended.is_none()
            || self.waiters.values().any(|waiter| {
                waiter.idempotence() == Some(Idempotence::Once) && waiter.is_awaited()
            })
    }
}

impl Dialer {
    /// Connects again with backoff, and resumes the session. The error says why it gave up.
    pub async fn reconnect(&self, shared: &Shared, lost: &Refusal) -> Result<Connection, Refusal> {
        let is_unwanted = async {
            while shared.state.lock().wants_connection() {
                shared.has_output.notified().await;
            }
        };
        let connection = tokio::select! {
            biased;
            () = is_unwanted => return Err(lost.clone()),
            connection = self.keep_trying(shared, lost) => connection?,
        };
        shared
            .state
            .lock()
            .resume(connection.ticket, connection.version);
        self.options
            .report(Event::Restored(connection.server.clone()));
        Ok(connection)
    }

    async fn keep_trying(&self, shared: &Shared, lost: &Refusal) -> Result<Connection, Refusal> {
        self.options.report(Event::Lost(lost.clone()));
        let State {
            ticket,
            sent_through,
            last_delivery,
            ..
        } = *shared.state.lock();
        let continuity = Continuity::Resume(Resumption {
            qmgr: shared.qmgr.clone(),
            ticket,
            sent_through,
            last_delivery,
        });
        let started = Instant::now();
        let patience = self.options.reconnect_for;
        let mut backoff = BACKOFF;
        for attempt in 0.. {
            tokio::time::sleep(
                backoff
                    .wait(attempt)
                    .min(patience.saturating_sub(started.elapsed())),
            )
            .await;
            let dialled = self.dial_any(&continuity).await.map_err(|missed| {
                backoff = if missed.group.is_some() {
                    ELECTION_BACKOFF
                } else {
                    BACKOFF
                };
                missed.why
            });
            match dialled {
                Ok(connection) => return Ok(connection),
                Err(why) if !why.reason.is_transient() => return Err(why),
                Err(why) if started.elapsed() >= patience => {
                    return Err(Refusal::new(
                        why.reason,
                        format!(
                            "{} The client tried for {patience:?} to reconnect. {}",
                            lost.text, why.text
                        ),
                    ));
                }
                Err(_) => {}
            }
        }
        Err(lost.clone())
    }
}
