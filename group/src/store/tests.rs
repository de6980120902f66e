//! openraft's own tests of a store.

use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use keelmq_storage::MemberLog;
use keelmq_storage::disk::FakeDisk;
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};

use super::{LogStore, Saved, StateMachine, Store};
use crate::raft::Types;
use crate::{Host, Stream, wire};

struct Alone;

impl Host for Alone {
    fn dial<'a>(&'a self, _: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async { Err(io::ErrorKind::ConnectionRefused.into()) })
    }

    fn run(&self, job: Box<dyn FnOnce() + Send>) -> BoxFuture<'_, ()> {
        Box::pin(async { job() })
    }

    fn wall_time(&self) -> u64 {
        0
    }
}

impl StoreBuilder<Types, LogStore, StateMachine> for Alone {
    async fn build(&self) -> Result<((), LogStore, StateMachine), StorageError<Types>> {
        let disk = FakeDisk::default();
        MemberLog::join(&disk, wire::encode(&Saved::default())).unwrap();
        let (store, writer) = Store::open(Arc::new(disk), Arc::new(Alone)).unwrap();
        tokio::spawn(writer.run());
        Ok(((), LogStore(Arc::clone(&store)), StateMachine(store)))
    }
}

#[tokio::test(start_paused = true)]
async fn the_store_passes_the_suite_of_openraft() {
    Suite::test_all(Alone).await.unwrap();
}
