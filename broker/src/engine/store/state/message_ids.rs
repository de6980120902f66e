//! The ids of the stored messages, in a third of their length.
//!
//! An id is its sender's session and a number, so the messages of one sender share all but the last bytes.

use keelmq_protocol::MessageId;

use super::pages::Pages;

const PREFIX: usize = 20;
/// The number of prefixes that can be found again. One that is not found is stored twice, which costs only memory.
const REMEMBERED: usize = 4096;

/// Stands for a message id until it is given to [`MessageIds::remove`].
#[derive(Debug, Clone, Copy)]
pub struct ShortId {
    prefix: u32,
    rest: [u8; 4],
}

#[derive(Debug)]
struct Prefix {
    bytes: [u8; PREFIX],
    users: u32,
}

#[derive(Debug)]
pub struct MessageIds {
    prefixes: Pages<Prefix>,
    /// The last key that was given out, by the start of its prefix. It may have been freed or reused since.
    recent: Box<[u32; REMEMBERED]>,
}

impl Default for MessageIds {
    fn default() -> Self {
        Self {
            prefixes: Pages::default(),
            recent: Box::new([0; REMEMBERED]),
        }
    }
}

impl MessageIds {
    pub fn insert(&mut self, id: MessageId) -> ShortId {
        let [bytes @ .., a, b, c, d] = id.0;
        // A session's id is random, so its start serves as a hash.
        let key =
            &mut self.recent[usize::from(u16::from_le_bytes([bytes[0], bytes[1]])) % REMEMBERED];
        match self.prefixes.get_mut(*key as usize) {
            Some(prefix) if prefix.bytes == bytes => prefix.users += 1,
            _ => *key = self.prefixes.insert(Prefix { bytes, users: 1 }) as u32,
        }
        ShortId {
            prefix: *key,
            rest: [a, b, c, d],
        }
    }

    pub fn get(&self, short: ShortId) -> MessageId {
        let mut id = [0; _];
        id[..PREFIX].copy_from_slice(&self.prefixes[short.prefix as usize].bytes);
        id[PREFIX..].copy_from_slice(&short.rest);
        MessageId(id)
    }

    pub fn remove(&mut self, short: ShortId) {
        let key = short.prefix as usize;
        self.prefixes[key].users -= 1;
        if self.prefixes[key].users == 0 {
            self.prefixes.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use keelmq_protocol::SessionId;

    use super::*;

    #[test]
    fn one_senders_messages_share_a_prefix() {
        let mut ids = MessageIds::default();
        for number in 0..3000 {
            ids.insert(MessageId::new(SessionId([number as u8 % 3; 16]), number));
        }
        assert_eq!(ids.prefixes.len(), 3);
    }

    #[test]
    fn every_id_comes_back_whole_and_leaves_nothing_behind() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ids, mut stored) = (MessageIds::default(), Vec::new());
        for step in 0..40_000 {
            if step < 20_000 {
                // Many of these sessions start alike, and so displace each other.
                let mut session = [random.u8(..4); 16];
                session[15] = random.u8(..3);
                let id = MessageId::new(SessionId(session), random.u64(..1 << 33));
                stored.push((ids.insert(id), id));
            }
            if random.u8(..3) < 1 + u8::from(step >= 20_000) * 2 && !stored.is_empty() {
                let (short, id) = stored.swap_remove(random.usize(..stored.len()));
                assert_eq!(ids.get(short), id);
                ids.remove(short);
            }
        }
        assert_eq!((stored.len(), ids.prefixes.len()), (0, 0));
    }
}
