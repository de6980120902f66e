//! The consumers of one connection, and the frames that keep the broker up to date with them.
//!
//! Invariant: in each write, `Taken` comes before the settlements of those deliveries, and `Demand` after
//! them. So a message that was returned is back in its place before the next is chosen.

use std::task::{Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use keelmq_protocol::limits::MAX_TAKEN;
use keelmq_protocol::{Outbound, Request, Response, VERSION_2};
use tokio::time::Instant;

use crate::Error;
use crate::feed::{Buffered, Feed};
use crate::shared::State;

/// How often the driver looks for stale buffers, while any holds a message.
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(crate) struct Feeds {
    by_id: HashMap<u64, Feed>,
    /// The id for the number of each subscription's request.
    ids: HashMap<u64, u64>,
    /// The feeds whose demand goes out with the next write.
    with_news: Vec<u64>,
    /// The deliveries that handlers have taken since the last write, and when.
    taken: Vec<(u64, Instant)>,
    pub may_have_buffered: bool,
}

impl Feeds {
    /// The broker takes back all that a lost connection held.
    pub fn lose_connection(&mut self) {
        self.ids.clear();
        self.taken.clear();
        for feed in self.by_id.values_mut() {
            feed.unsubscribe();
        }
    }

    pub fn has_news(&self) -> bool {
        !self.with_news.is_empty()
    }
}

impl State {
    pub fn add_feed(&mut self, id: u64, feed: Feed) {
        self.feeds.by_id.insert(id, feed);
        self.restart_feed(id);
    }

    /// The broker takes back what no handler saw.
    pub fn remove_feed(&mut self, id: u64) {
        if let Some((request, seen_through)) = self
            .feeds
            .by_id
            .remove(&id)
            .and_then(|feed| feed.position())
        {
            self.feeds.ids.remove(&request);
            self.notify(&Request::Cancel {
                request,
                seen_through,
            });
        }
    }

    /// Starts every consumer again on a new connection, in their old order.
    pub fn resume_feeds(&mut self) {
        let mut ids: Vec<u64> = self.feeds.by_id.keys().copied().collect();
        ids.sort_unstable();
        for id in ids {
            self.restart_feed(id);
        }
    }

    /// Replaces the broker's consumer with a new one, which returns every delivery that no handler saw.
    fn restart_feed(&mut self, id: u64) {
        let feed = self.feeds.by_id.get_mut(&id).expect("its consumer exists");
        let replaces = feed.position();
        feed.unsubscribe();
        if let Some((old, _)) = replaces {
            self.feeds.ids.remove(&old);
        }
        if feed.has_failed() {
            if let Some((request, seen_through)) = replaces {
                self.notify(&Request::Cancel {
                    request,
                    seen_through,
                });
            }
        } else if self.is_connected && self.ended.is_none() {
            self.last_number += 1;
            let request = feed.subscribe(self.last_number, replaces, self.version >= VERSION_2);
            self.feeds.ids.insert(self.last_number, id);
            self.outbound.push(self.last_number, &request, Bytes::new());
        }
    }

    /// Changes a feed, and sends what follows from that.
    pub fn with_feed<T>(&mut self, id: u64, change: impl FnOnce(&mut Feed) -> T) -> T {
        let feed = self.feeds.by_id.get_mut(&id).expect("its consumer exists");
        let had_news = feed.has_news;
        let result = change(feed);
        if feed.has_news && !had_news {
            self.feeds.with_news.push(id);
        }
        if feed.must_restart {
            self.restart_feed(id);
        }
        result
    }

    pub fn check_not_ended(&self) -> Result<(), Error> {
        self.ended
            .clone()
            .map_or(Ok(()), |why| Err(Error::Disconnected(why)))
    }

    pub fn poll_feed(
        &mut self,
        id: u64,
        waker: &Waker,
        handlers: u32,
        now: Instant,
    ) -> Poll<Result<Buffered, Error>> {
        self.check_not_ended()?;
        let mut expired = Vec::new();
        let next = self.with_feed(id, |feed| {
            feed.poll_next(waker, handlers, now, &mut expired)
        });
        for delivery in expired {
            // The broker expires it, so that its count and its report are as for any other.
            self.notify(&Request::Return {
                delivery,
                counted: false,
                error: None,
            });
        }
        if let Poll::Ready(Ok(taken)) = &next
            && self.version >= VERSION_2
        {
            self.feeds.taken.push((taken.delivery, now));
        }
        next
    }

    /// Ignores a response to a request that is not a current subscription.
    pub fn route_to_feed(&mut self, request: u64, response: Response, body: Bytes, now: Instant) {
        if let Some(&id) = self.feeds.ids.get(&request) {
            self.feeds.may_have_buffered = true;
            self.with_feed(id, |feed| feed.receive(response, body, now));
        }
    }

    /// Returns the buffers that their handlers have not reached in time.
    pub fn sweep_feeds(&mut self) {
        let now = Instant::now();
        let buffered = self
            .feeds
            .by_id
            .iter()
            .filter(|(_, feed)| feed.has_buffered());
        let ids: Vec<u64> = buffered.map(|(id, _)| *id).collect();
        self.feeds.may_have_buffered = !ids.is_empty();
        for id in ids {
            self.with_feed(id, |feed| feed.check_staleness(now));
        }
    }

    /// Completes the next write. `front` is written before all that is queued.
    pub fn report_feeds(&mut self, front: &mut Outbound) {
        for group in self.feeds.taken.chunks(MAX_TAKEN) {
            let now = Instant::now();
            let age = |time: Instant| u32::try_from((now - time).as_micros()).unwrap_or(u32::MAX);
            let deliveries = group
                .iter()
                .map(|(delivery, time)| (*delivery, age(*time)))
                .collect();
            front.push_start(0, &Request::Taken { deliveries }, 0);
        }
        self.feeds.taken.clear();
        while let Some(id) = self.feeds.with_news.pop() {
            if let Some(demand) = self.feeds.by_id.get_mut(&id).and_then(Feed::demand) {
                self.notify(&demand);
            }
        }
    }
}
