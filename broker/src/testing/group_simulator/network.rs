//! The members' hosts: a network that can be cut in either direction, and disks that can be slow.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_util::future::BoxFuture;
use keelmq_group::{Host, Stream};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::sync::mpsc;

const SOCKET_BUFFER: usize = 1 << 20;

pub fn name_of(index: usize) -> String {
    format!("mq-{index}")
}

#[derive(Default)]
struct Port {
    listener: Option<mpsc::UnboundedSender<Box<dyn Stream>>>,
    /// The members whose bytes do not reach this one.
    deaf_to: Vec<usize>,
    /// The reads that wait for the network to be repaired.
    waiting: Vec<Waker>,
    disk_delay: Duration,
}

pub struct Network(Vec<Mutex<Port>>);

impl Network {
    pub fn new(count: usize) -> Self {
        Self((0..count).map(|_| Mutex::default()).collect())
    }

    pub fn names(&self) -> Vec<String> {
        (0..self.0.len()).map(name_of).collect()
    }

    pub fn listen(&self, index: usize) -> mpsc::UnboundedReceiver<Box<dyn Stream>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0[index].lock().listener = Some(sender);
        receiver
    }

    /// As with TCP, the bytes are held back and not dropped, so they can arrive long after they were sent.
    pub fn cut(&self, from: usize, to: usize) {
        self.0[to].lock().deaf_to.push(from);
    }

    pub fn repair(&self) {
        for port in &self.0 {
            let port = &mut *port.lock();
            port.deaf_to.clear();
            port.waiting.drain(..).for_each(Waker::wake);
        }
    }

    pub fn delay_disk(&self, index: usize, delay: Duration) {
        self.0[index].lock().disk_delay = delay;
    }
}

struct Socket {
    stream: DuplexStream,
    network: Arc<Network>,
    own: usize,
    other: usize,
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let mut port = self.network.0[self.own].lock();
        if port.deaf_to.contains(&self.other) {
            port.waiting.push(context.waker().clone());
            return Poll::Pending;
        }
        drop(port);
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

pub struct FakeHost {
    pub network: Arc<Network>,
    pub index: usize,
}

impl Host for FakeHost {
    fn dial<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        let other = self
            .network
            .names()
            .iter()
            .position(|listed| listed == name)
            .unwrap();
        let (near, far) = tokio::io::duplex(SOCKET_BUFFER);
        let socket = |stream, own, other| -> Box<dyn Stream> {
            let network = Arc::clone(&self.network);
            Box::new(Socket {
                stream,
                network,
                own,
                other,
            })
        };
        let listener = self.network.0[other].lock().listener.clone();
        let accepted =
            listener.and_then(|listener| listener.send(socket(far, other, self.index)).ok());
        let dialled = accepted.map(|()| socket(near, self.index, other));
        Box::pin(async { dialled.ok_or(io::ErrorKind::ConnectionRefused.into()) })
    }

    fn run(&self, job: Box<dyn FnOnce() + Send>) -> BoxFuture<'_, ()> {
        let delay = self.network.0[self.index].lock().disk_delay;
        Box::pin(async move {
            tokio::time::sleep(delay.max(Duration::from_millis(1))).await;
            job();
        })
    }

    fn wall_time(&self) -> u64 {
        0
    }
}
