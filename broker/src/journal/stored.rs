//! The log's own copies of the protocol's types.
//!
//! A record names this module in `#[serde(with = "stored")]`. A change of the protocol then cannot change the bytes
//! on disk: a field that is added or changed there stops this file from compiling.

use std::sync::Arc;

use keelmq_protocol::encoding::id_bytes;
use keelmq_protocol::{
    Address, CorrelId, Feedback, MessageId, Publication, Reports, SessionId, Ticket,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub trait Stored: Sized {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

pub fn serialize<T: Stored, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.write(serializer)
}

pub fn deserialize<'de, T: Stored, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
    T::read(deserializer)
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "MessageId")]
struct StoredMessageId(#[serde(with = "id_bytes")] [u8; 24]);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SessionId")]
struct StoredSessionId([u8; 16]);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Feedback")]
struct StoredFeedback(u16);

#[derive(Serialize, Deserialize)]
#[serde(remote = "CorrelId")]
enum StoredCorrelId {
    Id(#[serde(with = "StoredMessageId")] MessageId),
    Text(String),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Address")]
struct StoredAddress {
    queue: String,
    qmgr: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Reports")]
struct StoredReports {
    arrival: bool,
    delivery: bool,
    expiry: bool,
    exception: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Publication")]
struct StoredPublication {
    topic: String,
    retained: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Ticket")]
struct StoredTicket {
    #[serde(with = "StoredSessionId")]
    session: SessionId,
    secret: [u8; 16],
}

macro_rules! stored_as {
    ($($type:ty => $copy:ty,)*) => {$(
        impl Stored for $type {
            fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                <$copy>::serialize(self, serializer)
            }

            fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <$copy>::deserialize(deserializer).map(Into::into)
            }
        }
    )*};
}

stored_as! {
    MessageId => StoredMessageId,
    Feedback => StoredFeedback,
    CorrelId => StoredCorrelId,
    Address => StoredAddress,
    Arc<Address> => StoredAddress,
    Reports => StoredReports,
    Box<Publication> => StoredPublication,
    Ticket => StoredTicket,
}

impl<T: Stored> Stored for Option<T> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct Borrowed<'a, T>(&'a T);

        impl<T: Stored> Serialize for Borrowed<'_, T> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.0.write(serializer)
            }
        }

        self.as_ref().map(Borrowed).serialize(serializer)
    }

    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(bound = "")]
        struct Owned<T: Stored>(#[serde(deserialize_with = "T::read")] T);

        Ok(Option::<Owned<T>>::deserialize(deserializer)?.map(|owned| owned.0))
    }
}
