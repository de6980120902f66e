//! Puts and publications.

use std::time::Duration;

use keelmq_protocol::{
    Descriptor, MessageId, Persistence, PropertyValue, PutOptions, PutTarget, Refusal, Request,
    Response,
};

use crate::testing::scenario::Scenario;

/// A put, as a test describes it.
#[derive(Clone)]
pub struct Put {
    target: Target,
    body: String,
    unit: Option<u64>,
    options: PutOptions,
    pub descriptor: Descriptor,
}

#[derive(Clone)]
enum Target {
    Queue(String),
    Topic(String),
    Handle(u32),
}

impl Put {
    fn new(target: Target, body: &str) -> Self {
        Self {
            target,
            body: body.to_owned(),
            unit: None,
            options: PutOptions::default(),
            descriptor: Descriptor::default(),
        }
    }

    pub fn to(queue: &str, body: &str) -> Self {
        Self::new(Target::Queue(queue.to_owned()), body)
    }

    pub fn on_topic(topic: &str, body: &str) -> Self {
        Self::new(Target::Topic(topic.to_owned()), body)
    }

    pub fn through(handle: u32, body: &str) -> Self {
        Self::new(Target::Handle(handle), body)
    }

    pub fn with(mut self, change: impl FnOnce(&mut PutOptions)) -> Self {
        change(&mut self.options);
        self
    }

    pub fn dedup_id(self, id: &str) -> Self {
        self.with(|options| options.dedup_id = Some(id.to_owned()))
    }

    pub fn priority(self, priority: u8) -> Self {
        self.with(|options| options.priority = Some(priority))
    }

    pub fn delay(self, delay: Duration) -> Self {
        self.with(|options| options.delay_ms = Some(delay.as_millis() as u64))
    }

    pub fn expiry(self, expiry: Duration) -> Self {
        self.with(|options| options.expiry_ms = Some(expiry.as_millis() as u64))
    }

    pub fn persistence(self, persistence: Persistence) -> Self {
        self.with(|options| options.persistence = persistence)
    }

    pub fn non_persistent(self) -> Self {
        self.persistence(Persistence::NonPersistent)
    }

    pub fn key(mut self, key: &str) -> Self {
        self.descriptor.key = Some(key.to_owned());
        self
    }

    pub fn correl_id(mut self, id: &str) -> Self {
        self.descriptor.correl_id = Some(id.into());
        self
    }

    pub fn property(mut self, name: &str, value: impl Into<PropertyValue>) -> Self {
        self.descriptor
            .set_properties([(name.to_owned(), value.into())]);
        self
    }

    pub fn in_unit(mut self, unit: u64) -> Self {
        self.unit = Some(unit);
        self
    }
}

impl Scenario {
    /// The engine gets it in one hold with the next request.
    pub fn enqueue_put(&mut self, put: Put) -> u64 {
        let through = |handle| PutTarget::Handle {
            handle,
            after: None,
        };
        let target = match put.target {
            Target::Queue(queue) => PutTarget::Address(queue.into()),
            Target::Topic(topic) => through(self.topic_handle(&topic)),
            Target::Handle(handle) => through(handle),
        };
        let request = Request::Put {
            target,
            unit: put.unit,
            options: put.options,
            descriptor: put.descriptor.into(),
        };
        self.enqueue(request, &put.body)
    }

    /// Returns the request's number, for [`Self::answer`].
    pub fn send_put(&mut self, put: Put) -> u64 {
        let number = self.enqueue_put(put);
        self.settle();
        number
    }

    #[track_caller]
    pub fn put(&mut self, put: Put) -> Result<Response, Refusal> {
        let number = self.send_put(put);
        self.response(number)
    }

    /// Makes a put that must succeed. Returns the id of its message, or for a duplicate that of the original.
    #[track_caller]
    pub fn store(&mut self, put: Put) -> MessageId {
        self.store_all([put])[0]
    }

    /// As [`Self::store`], for puts that share their syncs.
    #[track_caller]
    pub fn store_all(&mut self, puts: impl IntoIterator<Item = Put>) -> Vec<MessageId> {
        let numbers: Vec<u64> = puts.into_iter().map(|put| self.enqueue_put(put)).collect();
        self.settle();
        let mut ids = Vec::new();
        for number in numbers {
            ids.push(match self.response(number).unwrap() {
                Response::Duplicate { original } => original,
                _ => MessageId::new(self.client.session, number),
            });
        }
        ids
    }

    /// Stores a plain message for each body.
    #[track_caller]
    pub fn fill(
        &mut self,
        queue: &str,
        bodies: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Vec<MessageId> {
        self.store_all(bodies.into_iter().map(|body| Put::to(queue, body.as_ref())))
    }
}
