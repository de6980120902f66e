//! The limits that both ends of a connection know without asking.

/// The longest body: the highest value of MAXMSGL.
pub const MAX_BODY: u32 = 100 << 20;
/// The longest name of a queue or queue manager.
pub const MAX_NAME: usize = 48;
/// The highest priority. The lowest is 0.
pub const MAX_PRIORITY: u8 = 9;
/// The longest correlation id given as text, in bytes.
pub const MAX_CORREL_TEXT: usize = 128;
/// The most that a descriptor may hold, in bytes.
pub const MAX_DESCRIPTOR: usize = 32 << 10;
/// The longest frame that a peer may send before its handshake is complete.
pub const MAX_GREETING: u32 = 1 << 10;
/// The longest MQSC script in one request, in bytes.
pub const MAX_SCRIPT: u32 = 1 << 20;
/// The most messages that a consumer may hold credit for.
pub const MAX_CREDIT: u32 = 1 << 16;
/// The most deliveries that one `Taken` frame names.
pub const MAX_TAKEN: usize = 1024;
/// The most messages that one browse request returns.
pub const MAX_BROWSE: u32 = 256;
/// The most messages that one request replays or discards.
pub const MAX_REDRIVE: usize = 64;
/// The longest name of a channel.
pub const MAX_CHANNEL_NAME: usize = 20;
/// The longest deduplication id or ordering key, in bytes.
pub const MAX_LABEL: usize = 256;
/// The longest text of a consumer's error that the broker keeps, in bytes.
pub const MAX_ERROR: usize = 1024;
/// The longest XA id. It holds XA's format number and both of its 64-byte parts in hexadecimal.
pub const MAX_XID: usize = 300;
/// The most XA ids in one answer.
pub const MAX_LISTED_XIDS: usize = 128;
/// The longest topic string, in bytes.
pub const MAX_TOPIC: usize = 10_240;
/// The most levels of a topic string.
pub const MAX_TOPIC_LEVELS: usize = 128;
/// The longest name of a user or a group, in bytes.
pub const MAX_USER: usize = 64;
/// The longest password, in bytes.
pub const MAX_PASSWORD: usize = 256;
/// The longest selector, in bytes.
pub const MAX_SELECTOR: usize = 10_240;
