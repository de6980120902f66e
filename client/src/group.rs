//! Questions to a group of brokers, which any member answers, whether or not it leads.

use std::fmt::Display;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use keelmq_protocol::limits::MAX_BODY;
use keelmq_protocol::{Decoder, Piece, ReadBuffer, Request, Response};

use crate::dial::{MAX_FRAME, Miss, first_answer, not_keelmq};
use crate::servers::explain;
use crate::{Error, Options};

/// The status is asked of each server this much later than of the one before it, until one has answered.
const STAGGER: Duration = Duration::from_millis(250);
/// A switch waits for an election, and for the new leader to begin serving.
const SWITCH_TIME: Duration = Duration::from_secs(30);

impl Options {
    /// The roles and the lag of a group's members, as the JSON of `keelmq group status --json`. It is the view of the
    /// first of `servers` that answers.
    pub async fn group_status(&self, servers: impl Display) -> Result<String, Error> {
        let servers = servers.to_string();
        Ok(self.first_member(&servers).await?.1)
    }

    /// Makes the named member the leader of its group, or any other if none is named. It returns the status then.
    /// The program must run as root or as the broker's user, on the host of the first of `servers` that answers.
    pub async fn switch_leader(
        &self,
        servers: impl Display,
        to: Option<&str>,
    ) -> Result<String, Error> {
        let servers = servers.to_string();
        // A switch must not be sent twice, so a member that answers is found first.
        let (server, _) = self.first_member(&servers).await?;
        let request = Request::GroupSwitch {
            to: to.map(str::to_owned),
        };
        let switched = self
            .ask_member(server, &request, self.timeout + SWITCH_TIME)
            .await;
        switched.map_err(|miss| failure([(server, miss)]))
    }

    async fn first_member<'a>(&self, servers: &'a str) -> Result<(&'a str, String), Error> {
        let request = &Request::GroupStatus {};
        let mut asking = FuturesUnordered::new();
        let mut unasked = servers.split(',').map(str::trim);
        let mut misses = Vec::new();
        loop {
            if let Some(server) = unasked.next() {
                asking.push(async move {
                    (server, self.ask_member(server, request, self.timeout).await)
                });
            }
            match tokio::time::timeout(STAGGER, asking.next()).await {
                Ok(Some((server, Ok(status)))) => return Ok((server, status)),
                Ok(Some((server, Err(miss)))) => misses.push((server, miss)),
                Ok(None) => return Err(failure(misses)),
                Err(_) => {}
            }
        }
    }

    async fn ask_member(
        &self,
        server: &str,
        request: &Request,
        timeout: Duration,
    ) -> Result<String, Miss> {
        let exchange = |mut socket| async move {
            let mut decoder = Decoder::new(MAX_FRAME, MAX_BODY as usize);
            match first_answer(
                &mut socket,
                request,
                &mut decoder,
                &mut ReadBuffer::default(),
            )
            .await?
            {
                Piece::Whole {
                    frame: Response::Output { .. },
                    body,
                    ..
                } => Ok(Ok(String::from_utf8_lossy(&body).into_owned())),
                Piece::Whole {
                    frame: Response::Refused { refusal },
                    ..
                } => Ok(Err(refusal)),
                _ => Err(not_keelmq()),
            }
        };
        self.attempt(server, timeout, exchange).await
    }
}

fn failure<'a>(misses: impl IntoIterator<Item = (&'a str, Miss)>) -> Error {
    Error::Disconnected(explain(misses).why)
}
