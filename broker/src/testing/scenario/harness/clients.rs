//! Several clients, their handles, and their units of work.

use std::ops::{Deref, DerefMut};

use bytes::Bytes;
use keelmq_protocol::{Refusal, Request, Response};

use super::HOUR;
use crate::testing::scenario::{Client, Scenario};

/// A scenario in which another client makes the calls, until this is dropped.
pub struct Acting<'a> {
    scenario: &'a mut Scenario,
    earlier: Client,
}

impl Deref for Acting<'_> {
    type Target = Scenario;

    fn deref(&self) -> &Scenario {
        self.scenario
    }
}

impl DerefMut for Acting<'_> {
    fn deref_mut(&mut self) -> &mut Scenario {
        self.scenario
    }
}

impl Drop for Acting<'_> {
    fn drop(&mut self) {
        self.scenario.client = self.earlier;
    }
}

impl Scenario {
    /// Makes a call as another client: `shop.by(worker).get("Q")`.
    pub fn by(&mut self, client: Client) -> Acting<'_> {
        let earlier = std::mem::replace(&mut self.client, client);
        Acting {
            scenario: self,
            earlier,
        }
    }

    /// Makes a request that is answered at once.
    #[track_caller]
    pub fn call(&mut self, frame: Request) -> Result<Response, Refusal> {
        let number = self.send(frame, "");
        self.response(number)
    }

    /// The answer to a request, which must have come.
    #[track_caller]
    pub fn response(&mut self, number: u64) -> Result<Response, Refusal> {
        let answer = self.answer(number).expect("the request is answered");
        answer.map(|(response, _)| response)
    }

    /// Lets time pass until the moment at which the request is answered.
    #[track_caller]
    pub fn wait_for_answer(&mut self, number: u64) -> Result<(Response, Bytes), Refusal> {
        let limit = self.uptime() + 2 * HOUR;
        loop {
            if let Some(answer) = self.answer(number) {
                return answer;
            }
            assert!(self.uptime() < limit, "the answer never comes");
            assert!(!self.holds_timers, "the answer waits for a held timer");
            let time = self.time_to_next_timer().expect("a timer is set");
            self.wait(time);
        }
    }

    /// Opens a new handle. Later calls of this client use it for the name that this returns.
    fn open_by(&mut self, request: impl FnOnce(u32) -> Request) -> Result<(u32, String), Refusal> {
        // Far from the small numbers that a test may choose itself.
        let handle = 1000 + self.last_number as u32;
        match self.call(request(handle))? {
            Response::Opened { name, .. } => Ok((handle, name)),
            other => panic!("an open is answered by {other:?}"),
        }
    }

    fn remember(&mut self, name: &str, handle: u32) {
        let key = (self.client.connection, name.to_owned());
        self.handles.insert(key, handle);
    }

    /// Opens a further handle, whether or not the client has one for this queue.
    pub fn open(&mut self, queue: &str) -> Result<u32, Refusal> {
        let (handle, _) = self.open_by(|handle| open_request(handle, queue, None, false))?;
        Ok(handle)
    }

    /// Opens a handle that counts in OPPROCS.
    /// Opens a handle with a selector. Other calls then name it as they name a queue, by `name`.
    pub fn select(&mut self, name: &str, queue: &str, selector: &str) -> Result<(), Refusal> {
        let (handle, _) = self.open_by(|handle| Request::OpenSelected {
            handle,
            address: queue.into(),
            selector: selector.to_owned(),
        })?;
        self.remember(name, handle);
        Ok(())
    }

    pub fn open_producer(&mut self, queue: &str) -> u32 {
        let opened = self.open_by(|handle| open_request(handle, queue, None, true));
        opened.unwrap().0
    }

    /// The client's handle for this queue, which its first use opens.
    #[track_caller]
    pub fn handle(&mut self, queue: &str) -> u32 {
        let key = (self.client.connection, queue.to_owned());
        if let Some(handle) = self.handles.get(&key) {
            return *handle;
        }
        let handle = self.open(queue).unwrap();
        self.remember(queue, handle);
        handle
    }

    pub(super) fn topic_handle(&mut self, topic: &str) -> u32 {
        // No queue's name has a space.
        let name = format!("topic {topic}");
        if let Some(handle) = self.handles.get(&(self.client.connection, name.clone())) {
            return *handle;
        }
        let opened = self.open_by(|handle| Request::OpenTopic {
            handle,
            topic: topic.to_owned(),
            last_stored: 0,
        });
        let (handle, _) = opened.unwrap();
        self.remember(&name, handle);
        handle
    }

    /// Closes the handle of [`Self::handle`].
    pub fn close(&mut self, queue: &str) {
        let key = (self.client.connection, queue.to_owned());
        let handle = self.handles.remove(&key).expect("the queue is open");
        self.call(Request::Close { handle }).unwrap();
    }

    /// Returns the name of the new queue.
    pub fn make_queue(&mut self, model: &str, name: Option<&str>) -> Result<String, Refusal> {
        let (handle, name) = self.open_by(|handle| open_request(handle, model, name, false))?;
        self.remember(&name, handle);
        Ok(name)
    }

    /// Returns the name of the subscription's queue.
    pub fn subscribe(&mut self, filter: &str, durable: Option<&str>) -> Result<String, Refusal> {
        let (handle, name) = self.open_by(|handle| Request::Subscribe {
            handle,
            filter: filter.to_owned(),
            durable: durable.map(str::to_owned),
            new_only: false,
        })?;
        self.remember(&name, handle);
        Ok(name)
    }

    /// `operations` is the number of puts and acknowledgements in the unit.
    pub fn commit(&mut self, unit: u64, operations: u32) -> Result<Response, Refusal> {
        self.call(Request::Commit { unit, operations })
    }

    pub fn roll_back(&mut self, unit: u64) {
        self.call(Request::Rollback { unit }).unwrap();
    }
}

fn open_request(handle: u32, queue: &str, dynamic_name: Option<&str>, producer: bool) -> Request {
    Request::Open {
        handle,
        address: queue.into(),
        dynamic_name: dynamic_name.map(str::to_owned),
        producer,
        last_stored: 0,
    }
}
