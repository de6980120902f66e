//! What the clients were told, and what must therefore be true. It shares no code with the engine.

use std::collections::{BTreeMap, BTreeSet};

/// A message's number in the model. Its body follows from it.
pub type Number = usize;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Put {
    /// In a unit of work whose commit has not been sent.
    Uncommitted,
    InDoubt,
    Stored,
    Never,
}

#[derive(Debug)]
struct Message {
    put: Put,
    length: usize,
    /// The side whose queue it is for.
    destination: usize,
    /// The earlier plain put on the same way. It must come out first, if it comes out at all.
    follows: Option<Number>,
    /// A keyed message is for the work queue, whose leases can take it back at any time.
    key: Option<u8>,
    deliveries: u32,
    /// An acknowledgement of its last delivery may have taken effect.
    maybe_gone: bool,
    is_gone: bool,
}

/// A unit of work whose commit got no answer. Each get has the deliveries that it had had by then.
#[derive(Debug)]
struct Doubt {
    puts: Vec<Number>,
    gets: Vec<(Number, u32)>,
}

#[derive(Debug, Default)]
pub struct Model {
    messages: Vec<Message>,
    last_plain: BTreeMap<(usize, usize, Option<u8>), Number>,
    /// Puts that a later one has passed, and that therefore were never stored.
    overtaken: BTreeSet<Number>,
    doubts: Vec<Doubt>,
}

impl Model {
    pub fn put(
        &mut self,
        source: usize,
        destination: usize,
        length: usize,
        in_unit: bool,
        key: Option<u8>,
    ) -> (Number, Vec<u8>) {
        let number = self.messages.len();
        let follows = if in_unit { None } else { self.last_plain.insert((source, destination, key), number) };
        let put = if in_unit { Put::Uncommitted } else { Put::InDoubt };
        self.messages.push(Message {
            put,
            length,
            destination,
            follows,
            key,
            deliveries: 0,
            maybe_gone: false,
            is_gone: false,
        });
        (number, self.body(number))
    }

    /// The copies have this number and the next, and the first one's body. Their order is not checked.
    pub fn publish(&mut self, side: usize, length: usize, in_unit: bool) -> ([Number; 2], Vec<u8>) {
        let [(first, body), (second, _)] = [(); 2].map(|()| self.put(side, side, length, true, None));
        if !in_unit {
            self.sent_commit(&[first, second], &[]);
        }
        ([first, second], body)
    }

    pub fn is_keyed(&self, number: Number) -> bool {
        self.messages[number].key.is_some()
    }

    fn body(&self, number: Number) -> Vec<u8> {
        // Its length is odd, so that parts of a long body differ.
        let pattern = [&number.to_le_bytes()[..], b"..."].concat();
        pattern.repeat(self.messages[number].length / pattern.len() + 1)
    }

    pub fn sent_commit(&mut self, puts: &[Number], gets: &[Number]) {
        puts.iter().for_each(|put| self.messages[*put].put = Put::InDoubt);
        gets.iter().for_each(|get| self.messages[*get].maybe_gone = true);
    }

    pub fn took_effect(&mut self, puts: &[Number], gets: &[Number]) {
        puts.iter().for_each(|put| self.messages[*put].put = Put::Stored);
        gets.iter().for_each(|get| self.messages[*get].is_gone = true);
    }

    pub fn was_refused(&mut self, puts: &[Number], gets: &[Number]) {
        for &put in puts {
            assert_eq!(self.messages[put].deliveries, 0, "message {put} was delivered, and then refused");
            self.messages[put].put = Put::Never;
        }
        // Another delivery of a keyed one may have been acknowledged meanwhile.
        gets.iter().for_each(|get| self.messages[*get].maybe_gone &= self.messages[*get].key.is_some());
    }

    pub fn got_no_answer(&mut self, puts: Vec<Number>, gets: &[Number]) {
        if !puts.is_empty() {
            self.doubts.push(Doubt {
                puts,
                gets: gets
                    .iter()
                    .filter(|get| !self.is_keyed(**get))
                    .map(|get| (*get, self.messages[*get].deliveries))
                    .collect(),
            });
        }
    }

    pub fn delivered(&mut self, side: usize, body: &[u8], is_second_copy: bool) -> Number {
        let number = usize::from_le_bytes(*body.first_chunk().expect("a body starts with its number"));
        assert!(body == self.body(number), "message {number} was changed");
        let number = number + usize::from(is_second_copy);
        assert!(!self.overtaken.contains(&number), "message {number} came out after a later one");
        let message = &mut self.messages[number];
        assert!(!message.is_gone, "message {number} came back, or was doubled");
        assert!(
            matches!(message.put, Put::InDoubt | Put::Stored) && message.destination == side,
            "message {number} should not be here: {message:?}"
        );
        (message.deliveries, message.maybe_gone) = (message.deliveries + 1, false);
        let mut earlier = message.follows;
        if let Some(before) = earlier.filter(|_| self.is_keyed(number)).map(|before| &self.messages[before]) {
            assert!(
                before.deliveries == 0 || before.is_gone || before.maybe_gone,
                "message {number} came while its key was busy"
            );
        }
        while let Some(passed) = earlier
            .filter(|earlier| self.messages[*earlier].deliveries == 0 && self.overtaken.insert(*earlier))
        {
            earlier = self.messages[passed].follows;
        }
        number
    }

    /// Once every queue is empty.
    pub fn check_at_end(&self) {
        for (number, message) in self.messages.iter().enumerate() {
            let existed = message.put == Put::Stored || message.deliveries > 0;
            assert!(
                !existed || message.is_gone || message.maybe_gone,
                "message {number} is lost: {message:?}"
            );
        }
        for doubt in &self.doubts {
            let puts = doubt.puts.iter().map(|put| self.messages[*put].deliveries > 0);
            let gets =
                doubt.gets.iter().map(|(get, deliveries)| self.messages[*get].deliveries == *deliveries);
            assert_eq!(
                puts.chain(gets).collect::<BTreeSet<bool>>().len(),
                1,
                "a unit of work is half done: {doubt:?}"
            );
        }
    }
}
