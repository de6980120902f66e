//! The types and the configuration that openraft is given.

use std::fmt;

use bytes::Bytes;
use openraft::impls::leader_id_std;
use openraft::type_config::alias;
use openraft::vote::RaftLeaderId;
use openraft::{Config, SnapshotPolicy};
use serde::{Deserialize, Serialize};

use crate::Settings;
use crate::store::StateMachine;

/// Random, and new whenever a member starts on an empty folder. So a member that has lost its votes and entries is
/// never taken for the one that had them.
pub type MemberId = u64;
/// Random, and chosen by the founder.
pub type GroupId = u64;

/// The bytes of one frame. They are left out of the entries that are only applied.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Payload(pub Bytes);

/// It shows no bytes, since they hold users' messages.
impl fmt::Display for Payload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a frame of {} bytes", self.0.len())
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

openraft::declare_raft_types!(
    pub Types:
        D = Payload,
        R = (),
        NodeId = MemberId,
        // A node is a member's name. Its address comes from the configuration, and so can change.
        Node = String,
        LeaderId = leader_id_std::LeaderId<u64, MemberId>,
);

pub type Raft = openraft::Raft<Types, StateMachine>;
pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type Membership = alias::MembershipOf<Types>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub type Vote = alias::VoteOf<Types>;

pub fn log_id(term: u64, index: u64) -> LogId {
    // A committed leader id is only a term, so any node will do.
    LogId::new(
        leader_id_std::LeaderId::<u64, MemberId>::new(term, 0).to_committed(),
        index,
    )
}

pub fn term_of(id: &LogId) -> u64 {
    id.leader_id.term
}

/// Converts an openraft instant. It wraps a tokio instant, but gives no access to it.
pub fn instant_of(instant: alias::SerdeInstantOf<Types>) -> tokio::time::Instant {
    tokio::time::Instant::now() - openraft::Instant::elapsed(&*instant)
}

pub fn config(settings: &Settings) -> Config {
    let election = settings.election_timeout().as_millis() as u64;
    Config {
        heartbeat_interval: settings.heartbeat().as_millis() as u64,
        election_timeout_min: election * 3 / 4,
        election_timeout_max: election,
        quorum_loss_probe_interval: Some(2 * election),
        enable_pre_vote: Some(true),
        broadcast_submitted_on_append: Some(true),
        // A member stands for election only once it has replayed its log. Restoring would ignore that.
        enable_elect: false,
        enable_leader_restore: Some(false),
        max_payload_entries: 1024,
        // The log is purged when its segments are to be freed, and at no other time.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Config::default()
    }
}
