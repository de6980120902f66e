//! The thread that takes a group member through its roles: it follows, leads when it is elected, and follows again.
//!
//! Invariant: an engine lives for one term of service. Its threads have ended before the next replica is begun, so
//! nothing that it had not committed can reach a later engine except through the log.

use std::sync::Arc;

use keelmq_group::{Elected, Leadership, Member};
use keelmq_storage::Extent;
use parking_lot::Mutex;

use super::config::Config;
use super::group::Group;
use super::handle::EngineHandle;
use super::startup;
use crate::compactor::Compactor;
use crate::engine::{PortSettings, Replica};

/// What the engine of a group's leader has besides a single broker's.
pub struct Term {
    pub leadership: Leadership,
    pub member: Arc<Member>,
    pub runtime: tokio::runtime::Handle,
}

/// A replica that also keeps the member's copy of the port settings up to date.
struct Follower {
    replica: Replica,
    port_settings: Arc<Mutex<PortSettings>>,
    has_warned: bool,
}

impl keelmq_group::Replica for Follower {
    fn apply(&mut self, extent: Extent, fields: &[u8]) -> Result<(), String> {
        self.replica.apply(extent, fields)
    }

    fn settle(&mut self) -> u32 {
        if let Some(settings) = self.replica.port_settings() {
            *self.port_settings.lock() = settings;
        }
        // Stopping here would stop every follower at once. Keeping the file loses nothing.
        self.replica.settle().unwrap_or_else(|segment| {
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::error!(
                    "The leader has released segment {segment}, in which this member still has a live record. \
                     The file is kept. This is a fault in keelmq: please report it."
                );
            }
            segment
        })
    }
}

/// Returns when the broker stops, after a handover if this member leads.
pub fn run(handle: &EngineHandle, group: &Group, config: &Config) -> anyhow::Result<()> {
    let stop = handle.stop_token();
    let new_follower = || Follower {
        replica: Replica::default(),
        port_settings: Arc::clone(&group.port_settings),
        has_warned: false,
    };
    let mut served = Ok(());
    while served.is_ok()
        && let Some(elected) = group
            .runtime
            .block_on(stop.run_until_cancelled(group.member.follow(new_follower)))
    {
        served = lead(handle, group, config, elected);
    }
    // A leader whose own engine has failed should make way too.
    group.runtime.block_on(
        group
            .failed
            .run_until_cancelled(group.member.hand_over_to_stop()),
    );
    served
}

fn lead(
    handle: &EngineHandle,
    group: &Group,
    config: &Config,
    elected: Elected<Follower>,
) -> anyhow::Result<()> {
    let Elected {
        replica,
        tail,
        reader,
        manager,
        identity,
        leadership,
    } = elected;
    warn_of_unused_settings(config, &replica.replica, tail.segment_size());
    let mut engine = startup::promote(replica.replica, tail, identity, config, true)?;
    let compactor = Compactor::start(manager, reader.clone(), &mut engine)?;
    let winding_down = leadership.winding_down().clone();
    let term = Term {
        leadership,
        member: Arc::clone(&group.member),
        runtime: group.runtime.clone(),
    };
    handle.begin_term(engine, reader, compactor, term)?;
    group.runtime.block_on(
        handle
            .stop_token()
            .run_until_cancelled(winding_down.cancelled()),
    );
    if let Some(engine) = handle.running() {
        *group.port_settings.lock() = engine.port_settings();
    }
    let ended = handle.end_term();
    tracing::info!("This member no longer serves.");
    ended
}

/// The founder's log has decided these for the whole group.
fn warn_of_unused_settings(
    config: &Config,
    replica: &Replica,
    segment_size: keelmq_storage::SegmentSize,
) {
    if let Some(name) = replica
        .qmgr_name()
        .filter(|name| config.name.as_deref().is_some_and(|asked| asked != *name))
    {
        tracing::warn!("--name has no effect: the group's queue manager is {name}.");
    }
    if config
        .segment_size
        .is_some_and(|asked| asked != segment_size)
    {
        tracing::warn!(
            "--segment-size has no effect: the group's log has segments of {} bytes.",
            segment_size.bytes()
        );
    }
}
