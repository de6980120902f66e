//! The counters and timings of the queue manager and its objects, since the broker started.

mod histograms;
mod history;
mod rates;

use std::time::Duration;

use foldhash::HashMap;
pub use histograms::{Timeline, Timing};
use history::History;
use rates::Meter;

use super::env::Counter;
use super::store::Store;
use crate::ids::{Id, ObjectId, QueueId};
use crate::status::{Latency, Point, Segment};

#[derive(Debug)]
pub struct Metrics {
    /// The wall time of the first hold of the lock.
    pub started_at: Option<u64>,
    timeline: Timeline,
    /// By [`Segment`].
    timings: [Timing; 5],
    objects: HashMap<ObjectId, ObjectMetrics>,
}

#[derive(Debug, Default)]
struct ObjectMetrics {
    counters: [u64; Counter::Skipped as usize + 1],
    arrivals: Meter,
    departures: Meter,
    mean_size: u64,
    wait: Timing,
    consumer: Timing,
    activity: Activity,
    history: History,
    /// None until the first look at the queue.
    interval: Option<Interval>,
}

/// A queue's traffic since its statistics were last reset.
#[derive(Debug, Clone, Copy, Default)]
pub struct Interval {
    /// The uptime at which it began.
    pub start: Duration,
    pub greatest_depth: u64,
    pub arrived: u64,
    pub departed: u64,
    /// The queue's own two counters at the last look.
    seen: (u64, u64),
}

/// When a queue was last used, and how long its last messages waited.
#[derive(Debug, Clone, Copy, Default)]
pub struct Activity {
    /// Wall times.
    pub last_put: Option<u64>,
    pub last_get: Option<u64>,
    /// A short and a long moving mean, in microseconds.
    pub recent_waits: Option<[f64; 2]>,
}

/// Messages a second.
#[derive(Debug, Clone, Copy, Default)]
pub struct Rates {
    pub arriving: f64,
    pub leaving: f64,
    /// False if what arrived was a burst that is over.
    pub keeps_arriving: bool,
}

impl Metrics {
    /// `timeline` dates the messages that replay has found.
    pub fn new(timeline: Timeline) -> Self {
        Self {
            started_at: None,
            timeline,
            timings: Default::default(),
            objects: HashMap::default(),
        }
    }

    /// Dates the ids that are given out from now on.
    pub fn mark_time(&mut self, store: &Store) {
        self.started_at.get_or_insert(store.env.now().wall);
        self.timeline
            .mark(store.state().next_id(), store.steady_time());
    }

    fn of(&mut self, object: impl Into<ObjectId>) -> &mut ObjectMetrics {
        self.objects.entry(object.into()).or_default()
    }

    pub fn count(&mut self, object: ObjectId, counter: Counter) {
        self.of(object).counters[counter as usize] += 1;
    }

    pub fn note_time(&mut self, store: &Store, segment: Segment, took: Duration) {
        self.timings[segment as usize].record(store.uptime(), took);
    }

    pub fn note_sent(&mut self, store: &Store, queue: QueueId, arrival: Id, ago: Duration) {
        let waited = self.age(store, arrival).saturating_sub(ago);
        let metrics = self.of(queue);
        metrics.wait.record(store.uptime(), waited);
        metrics.history.note_wait(store.uptime(), waited);
        metrics.activity.last_get = Some(store.env.now().wall);
        let micros = waited.as_secs_f64() * 1e6;
        let [short, long] = metrics.activity.recent_waits.get_or_insert([micros; 2]);
        *short += (micros - *short) / 8.0;
        *long += (micros - *long) / 128.0;
        self.note_time(store, Segment::Wait, waited);
    }

    pub fn note_handled(&mut self, store: &Store, queue: QueueId, took: Duration) {
        let metrics = self.of(queue);
        metrics.consumer.record(store.uptime(), took);
        metrics.history.note_consumer_time(store.uptime(), took);
        self.note_time(store, Segment::Consumer, took);
    }

    pub fn note_flow(&mut self, store: &Store, id: QueueId) {
        let queue = store.state().queue(id);
        let metrics = self.of(id);
        metrics
            .arrivals
            .observe(store.uptime(), queue.departed + queue.depth);
        metrics.departures.observe(store.uptime(), queue.departed);
        let seen = (queue.departed + queue.depth, queue.departed);
        let interval = metrics.interval.get_or_insert(Interval {
            start: store.uptime(),
            seen,
            ..Interval::default()
        });
        if seen.0 > interval.seen.0 {
            metrics.activity.last_put = Some(store.env.now().wall);
        }
        let arrived = seen.0.saturating_sub(interval.seen.0);
        let departed = seen.1.saturating_sub(interval.seen.1);
        metrics
            .history
            .note_flow(store.uptime(), arrived, departed, queue.depth);
        interval.arrived += arrived;
        interval.departed += departed;
        interval.greatest_depth = interval.greatest_depth.max(queue.depth);
        interval.seen = seen;
        metrics.mean_size = queue
            .bytes
            .checked_div(queue.depth)
            .unwrap_or(metrics.mean_size);
    }

    pub fn forget(&mut self, object: ObjectId) {
        self.objects.remove(&object);
    }

    pub fn activity(&self, queue: QueueId) -> Activity {
        let metrics = self.objects.get(&queue.into());
        metrics.map(|metrics| metrics.activity).unwrap_or_default()
    }

    pub fn history(&self, store: &Store, queue: QueueId) -> Vec<Point> {
        let unused = History::default();
        let history = self
            .objects
            .get(&queue.into())
            .map_or(&unused, |metrics| &metrics.history);
        history.points(store.uptime(), store.depth(queue))
    }

    /// Returns the interval that it ends.
    pub fn reset_interval(&mut self, store: &Store, queue: QueueId) -> Interval {
        self.note_flow(store, queue);
        let interval = self.of(queue).interval.get_or_insert_default();
        let next = Interval {
            start: store.uptime(),
            greatest_depth: store.depth(queue),
            seen: interval.seen,
            ..Interval::default()
        };
        std::mem::replace(interval, next)
    }

    /// The time since an id was given out.
    pub fn age(&self, store: &Store, id: Id) -> Duration {
        self.timeline.age(id.0, store.steady_time())
    }

    pub fn oldest_age(&self, store: &Store, queue: QueueId) -> Duration {
        let oldest = store
            .state()
            .queue(queue)
            .heads(store.messages())
            .map(|slot| store.arrival_of(slot))
            .min();
        oldest.map_or(Duration::ZERO, |arrival| self.age(store, arrival))
    }

    pub fn counter(&self, object: ObjectId, counter: Counter) -> u64 {
        self.objects
            .get(&object)
            .map_or(0, |metrics| metrics.counters[counter as usize])
    }

    pub fn rates(&self, store: &Store, queue: QueueId) -> Rates {
        let Some(metrics) = self.objects.get(&queue.into()) else {
            return Rates::default();
        };
        Rates {
            arriving: metrics.arrivals.rate(store.uptime()),
            leaving: metrics.departures.rate(store.uptime()),
            keeps_arriving: metrics.arrivals.goes_on(store.uptime()),
        }
    }

    pub fn mean_size(&self, queue: QueueId) -> u64 {
        self.objects
            .get(&queue.into())
            .map_or(0, |metrics| metrics.mean_size)
    }

    pub fn latency(&self, segment: Segment) -> Option<Latency> {
        self.timings[segment as usize].latency()
    }

    /// A queue has only the wait and the consumer's time.
    pub fn queue_latency(&self, queue: QueueId, segment: Segment) -> Option<Latency> {
        let metrics = self.objects.get(&queue.into())?;
        match segment {
            Segment::Wait => metrics.wait.latency(),
            Segment::Consumer => metrics.consumer.latency(),
            Segment::Processing | Segment::Sync | Segment::Transit => None,
        }
    }
}
