//! Reason codes, and the refusal that carries one.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why a request was refused: IBM MQ's number where it has one, else one from 9000 up.
///
/// A newer broker may send a number that has no constant here.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reason(pub u16);

macro_rules! reasons {
    ($($number:literal $name:ident $transient:literal $meaning:literal;)*) => {
        impl Reason {
            $(#[doc = $meaning] pub const $name: Self = Self($number);)*

            /// Every reason that this version knows.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            fn row(self) -> (&'static str, bool, &'static str) {
                match self.0 {
                    $($number => (stringify!($name), $transient, $meaning),)*
                    _ => ("UNKNOWN_REASON", false, "The reason is newer than this program."),
                }
            }
        }
    };
}

reasons! {
    2001 ALIAS_BASE_Q_TYPE_ERROR false "The alias's TARGET is not a queue that can take messages.";
    2003 BACKED_OUT true "The unit of work was rolled back.";
    2009 CONNECTION_BROKEN true "The connection was lost.";
    2010 DATA_LENGTH_ERROR false "The body is longer than the MAXMSGL of the client's channel.";
    2013 EXPIRY_ERROR false "The expiry is zero, or comes before the end of the delay.";
    2016 GET_INHIBITED true "The queue has GET(DISABLED).";
    2017 HANDLE_NOT_AVAILABLE true "The connection has MAXHANDS queues open.";
    2018 HCONN_ERROR false "The client is closed, or is not the one that the handle belongs to.";
    2019 HOBJ_ERROR false "The handle is not open.";
    2024 SYNCPOINT_LIMIT_REACHED false "The unit of work holds MAXUMSGS messages.";
    2025 MAX_CONNS_LIMIT_REACHED true "The broker has as many connections as it takes.";
    2026 MD_ERROR false "The descriptor is too large or holds a bad value.";
    2027 MISSING_REPLY_TO_Q false "The message names no queue for its answer.";
    2030 MSG_TOO_BIG_FOR_Q false "The body is longer than the queue's MAXMSGL.";
    2031 MSG_TOO_BIG_FOR_Q_MGR false "The body is longer than the queue manager's MAXMSGL.";
    2033 NO_MSG_AVAILABLE true "No message matched in time.";
    2035 NOT_AUTHORIZED false "The user may not do this.";
    2041 OBJECT_CHANGED false "The definition changed under the handle: open the queue again.";
    2042 OBJECT_IN_USE true "The object is open, or has NOSHARE and a reader.";
    2043 OBJECT_TYPE_ERROR false "The object has another type than the request needs.";
    2045 OPTION_NOT_VALID_FOR_TYPE false "A queue on another queue manager takes only puts.";
    2048 PERSISTENT_NOT_ALLOWED false "A temporary queue takes no persistent message.";
    2050 PRIORITY_ERROR false "The priority is above 9.";
    2051 PUT_INHIBITED true "The queue has PUT(DISABLED).";
    2052 Q_DELETED false "The queue was deleted under the handle.";
    2053 Q_FULL true "The queue holds MAXDEPTH messages.";
    2055 Q_NOT_EMPTY false "The queue still holds messages.";
    2056 Q_SPACE_NOT_AVAILABLE true "The disk, the log or the queue has no room.";
    2058 Q_MGR_NAME_ERROR false "The broker that answered is another queue manager.";
    2082 UNKNOWN_ALIAS_BASE_Q false "The alias's TARGET does not exist.";
    2085 UNKNOWN_OBJECT_NAME false "No object has this name.";
    2087 UNKNOWN_REMOTE_Q_MGR false "No route leads to the queue manager.";
    2092 XMIT_Q_USAGE_ERROR false "The queue that the route needs lacks USAGE(XMITQ).";
    2100 OBJECT_ALREADY_EXISTS false "An object has this name already.";
    2152 OBJECT_NAME_ERROR false "The text cannot be a name.";
    2162 Q_MGR_STOPPING true "The broker is stopping.";
    2184 REMOTE_Q_NAME_ERROR false "Remote queue definitions lead nowhere, or in a circle.";
    2185 INCONSISTENT_PERSISTENCE false "The put is persistent, and the message that used its deduplication id is not.";
    2196 UNKNOWN_XMIT_Q false "The transmission queue that a definition names does not exist.";
    2202 CONNECTION_QUIESCING false "An administrator ended the connection.";
    2218 MSG_TOO_BIG_FOR_CHANNEL false "The body is longer than the MAXMSGL that the channel's ends agreed.";
    2260 XQH_ERROR false "A transmission queue takes only messages that are routed to it.";
    2278 CLIENT_CONFIGURATION_ERROR false "MQSERVER or the channel table cannot be used.";
    2298 FUNCTION_NOT_SUPPORTED false "This version of the broker lacks what the request needs.";
    2362 BACKOUT_THRESHOLD_REACHED false "The message was backed out BOTHRESH times.";
    2381 KEY_REPOSITORY_ERROR false "A certificate or a key cannot be used.";
    2393 SSL_INITIALIZATION_ERROR false "The TLS handshake failed.";
    2398 SSL_PEER_NAME_MISMATCH false "The other end's certificate has another subject than was asked for.";
    2425 TOPIC_STRING_ERROR false "The text cannot be a topic string.";
    2428 NO_SUBSCRIPTION false "No durable subscription has this name.";
    2429 SUBSCRIPTION_IN_USE true "Another client has the subscription open.";
    2436 DURABILITY_NOT_ALLOWED false "The topic has DURSUB(NO).";
    2459 SELECTOR_SYNTAX_ERROR false "The selector is not valid.";
    2502 PUBLICATION_FAILURE true "A subscriber that must get the publication cannot, so nobody gets it.";
    2503 SUB_INHIBITED true "The topic has SUB(DISABLED).";
    2510 SUBSCRIPTION_MISMATCH false "The subscription exists with another filter or selector.";
    2537 CHANNEL_NOT_AVAILABLE true "The channel is stopped, or has MAXINST clients.";
    2538 HOST_NOT_AVAILABLE true "No broker answers at the address.";
    2540 UNKNOWN_CHANNEL_NAME false "No channel of a fitting type has this name.";
    2549 CALL_INTERRUPTED false "The connection was lost before the answer came, so the outcome is unknown.";
    9001 PROTOCOL_ERROR false "The peer sent something that the protocol does not allow.";
    9002 UNSUPPORTED_VERSION false "The two ends share no protocol version.";
    9003 PREDECESSOR_REFUSED false "The put that this one follows was not stored: resume the producer.";
    9004 UNKNOWN_DELIVERY false "The delivery is already settled, or its message is gone.";
    9005 LIMIT_REACHED false "A fixed limit of the broker was reached.";
    9006 MESSAGE_DAMAGED true "The stored message failed its checksum, and was set aside.";
    9007 COMMAND_SYNTAX false "The MQSC command is not valid.";
    9008 HOP_LIMIT_REACHED false "The message has crossed MAXHOPS channels, so its route is likely a circle.";
    9009 SEQUENCE_MISMATCH false "A channel's ends disagree on what was delivered: one's data was replaced or restored.";
    9010 CHANNEL_IN_DOUBT false "The channel has messages that its receiver may or may not have.";
    9011 NOT_A_DEAD_LETTER false "The message names no queue that it was meant for.";
    9012 LISTENER_FAILED true "The listener's address cannot be used.";
    9013 ATTRIBUTE_MISSING false "The definition lacks an attribute that its type needs.";
    9014 LEASE_LOST false "The message went back to its queue first, because its lease ran out or the connection was lost.";
    9015 WAIT_TOO_LONG true "The message would wait for longer than MAXWAIT, and its priority is below SHEDPRTY.";
    9016 RETRY_LIMIT_REACHED false "The message still failed after RETRYLIM retries.";
    9017 REJECTED false "A consumer rejected the message.";
    9018 UNKNOWN_XID false "No unit of work is prepared under this XA id.";
    9019 CLAIM_CHECK_FAILED false "The body is not in the configured store, or fails its checksum.";
    9020 STORE_UNAVAILABLE true "The store for claim checks did not answer.";
    9021 NOT_A_TRIGGER false "The message on the initiation queue is not one that the broker wrote.";
    9022 AMBIGUOUS_MESSAGE_ID false "Several dead letters have this id, and were meant for different queues.";
    9023 MESSAGE_EXPIRED false "The dead letter has expired, so it is replayed only on request.";
    9024 SWITCH_FAILED true "The group could not move its leadership to another member.";
    9025 IMPORT_MISMATCH false "The file begins as one that was imported before, and then differs from it.";
}

impl Reason {
    /// The name, such as `Q_FULL`.
    pub fn name(self) -> &'static str {
        self.row().0
    }

    /// Whether the same request can succeed later with no change to it or to a definition's limits.
    pub fn is_transient(self) -> bool {
        self.row().1
    }

    /// One sentence on what the reason means.
    pub fn meaning(self) -> &'static str {
        self.row().2
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.0)
    }
}

impl fmt::Debug for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A refused request: a code for programs, and a text that names the object, the limit and the
/// remedy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}: {text}")]
pub struct Refusal {
    /// The code.
    pub reason: Reason,
    /// The explanation. Its wording may change between releases.
    pub text: String,
    /// For a unit of work or a publication that failed as a whole, the first refusal in it.
    pub cause: Option<Reason>,
    /// When the broker expects that the same request could succeed.
    pub retry_after_ms: Option<u64>,
}

impl Refusal {
    /// Joins a code and its explanation.
    pub fn new(reason: Reason, text: impl Into<String>) -> Self {
        Self {
            reason,
            text: text.into(),
            cause: None,
            retry_after_ms: None,
        }
    }

    /// For a unit of work that was open when its connection ended.
    pub fn unit_lost() -> Self {
        let text = "The unit of work was rolled back, because the connection was lost before its commit. Do all of it again.";
        Self {
            cause: Some(Reason::CONNECTION_BROKEN),
            ..Self::new(Reason::BACKED_OUT, text)
        }
    }

    /// Makes a refusal from another broker safe to keep and to log: one line of bounded length.
    pub fn sanitized(self) -> Self {
        Self::new(self.reason, crate::one_line(&self.text))
    }
}
