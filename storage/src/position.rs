//! Positions and extents in the log.

/// The bytes of a record that precede its fields: two checksums and two lengths.
pub(crate) const RECORD_HEADER: u32 = 14;

/// A byte of the log. A later byte compares greater, and the default lies before every record.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(u64);

impl Position {
    pub(crate) fn new(segment: u32, offset: u32) -> Self {
        Self(u64::from(segment) << 32 | u64::from(offset))
    }

    /// The number of its segment.
    pub fn segment(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Its distance from the start of its segment.
    pub fn offset(self) -> u32 {
        self.0 as u32
    }

    pub(crate) fn plus(self, bytes: u32) -> Self {
        Self::new(self.segment(), self.offset() + bytes)
    }

    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// Where one record lies. It is packed, because the broker keeps one for every queued message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(Rust, packed(2))]
pub struct Extent {
    pub(crate) start: Position,
    pub(crate) body_length: u32,
    pub(crate) fields_length: u16,
}

impl Extent {
    /// The record's first byte.
    pub fn start(self) -> Position {
        self.start
    }

    /// The record is durable once the log is synced to here.
    pub fn end(self) -> Position {
        self.start.plus(self.length())
    }

    /// The bytes that the whole record takes.
    pub fn length(self) -> u32 {
        RECORD_HEADER + u32::from(self.fields_length) + self.body_length
    }

    /// The bytes of its body.
    pub fn body_length(self) -> u32 {
        self.body_length
    }
}
