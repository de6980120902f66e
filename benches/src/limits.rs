//! What the disk and the loopback can do with no broker in the way.

use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};
use rustix::io::{ReadWriteFlags, pwritev2};

use crate::loads::SMALL;
use crate::report::percentile;

const LENGTH: Duration = Duration::from_millis(300);
const MIB: usize = 1 << 20;
const BLOCK: usize = 4096;
const FILE_BYTES: usize = 16 * MIB;

/// Calls `step` with a rising count for a short while, and returns the time of each call.
fn times(mut step: impl FnMut(usize) -> std::io::Result<()>) -> std::io::Result<Vec<Duration>> {
    let (started, mut times) = (Instant::now(), Vec::new());
    while started.elapsed() < LENGTH {
        let began = Instant::now();
        step(times.len())?;
        times.push(began.elapsed());
    }
    Ok(times)
}

fn per_second(times: &[Duration]) -> f64 {
    times.len() as f64 / times.iter().sum::<Duration>().as_secs_f64()
}

/// The fastest kind of sync: a direct write over blocks that were written before.
struct Overwriter {
    file: File,
    memory: Vec<u8>,
}

impl Overwriter {
    fn new(scratch: &Path) -> std::io::Result<Self> {
        let overwriter = Self {
            file: tempfile::tempfile_in(scratch)?,
            memory: vec![7; MIB + BLOCK],
        };
        fcntl_setfl(&overwriter.file, OFlags::DIRECT)?;
        (0..FILE_BYTES / MIB).try_for_each(|index| overwriter.sync(index, MIB))?;
        Ok(overwriter)
    }

    fn sync(&self, index: usize, size: usize) -> std::io::Result<()> {
        let aligned = &self.memory[self.memory.as_ptr().align_offset(BLOCK)..];
        let offset = (index * size % FILE_BYTES) as u64;
        let written = pwritev2(
            &self.file,
            &[IoSlice::new(&aligned[..size])],
            offset,
            ReadWriteFlags::DSYNC,
        )?;
        if written < size {
            return Err(std::io::ErrorKind::WriteZero.into());
        }
        Ok(())
    }
}

/// Puts a second of a server that only reads 1 KiB, writes one synced block and answers, all on one thread.
pub fn bare_server(scratch: &Path, length: Duration) -> std::io::Result<f64> {
    let disk = Overwriter::new(scratch)?;
    let (mut client, mut server) = tcp_pair()?;
    let serving = std::thread::spawn(move || {
        let (mut body, mut index) = ([0; SMALL], 0);
        while server.read_exact(&mut body).is_ok() {
            disk.sync(index, BLOCK)?;
            server.write_all(&[1])?;
            index += 1;
        }
        std::io::Result::Ok(())
    });
    let (started, mut puts) = (Instant::now(), 0.0);
    while started.elapsed() < length {
        client.write_all(&[7; SMALL])?;
        client.read_exact(&mut [0])?;
        puts += 1.0;
    }
    let rate = puts / started.elapsed().as_secs_f64();
    drop(client);
    serving.join().expect("it does not panic").map(|()| rate)
}

/// The p99 of a small sync in µs, while another thread syncs 256 KiB at a time, as keelmq does.
pub fn crowded_sync(scratch: &Path) -> std::io::Result<f64> {
    let (small, large, done) = (
        Overwriter::new(scratch)?,
        tempfile::tempfile_in(scratch)?,
        AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..)
                .take_while(|_| !done.load(Ordering::Relaxed))
                .try_for_each(|_| append(&large, &small.memory[..MIB / 4]))
        });
        let times = times(|index| small.sync(index, BLOCK));
        done.store(true, Ordering::Relaxed);
        Ok(percentile(&mut times?, 99))
    })
}

fn append(mut file: &File, bytes: &[u8]) -> std::io::Result<()> {
    file.write_all(bytes)?;
    file.sync_data()
}

/// MiB a second, in synced writes of 1 MiB over blocks that were written before, as keelmq writes.
pub fn overwrite_bandwidth(scratch: &Path) -> std::io::Result<f64> {
    let disk = Overwriter::new(scratch)?;
    Ok(per_second(&times(|index| disk.sync(index, MIB))?))
}

/// The median round trip through a Unix socket in µs, with one begun at each `interval`.
pub fn unix_round_trip(interval: Duration) -> std::io::Result<f64> {
    let (near, far) = UnixStream::pair()?;
    Ok(percentile(&mut round_trips(near, far, interval)?, 50))
}

fn round_trips<S: Read + Write + Send + 'static>(
    mut near: S,
    mut far: S,
    interval: Duration,
) -> std::io::Result<Vec<Duration>> {
    let mut bytes = [7; SMALL];
    std::thread::spawn(move || {
        while far
            .read_exact(&mut bytes)
            .and_then(|()| far.write_all(&bytes))
            .is_ok()
        {}
    });
    let (started, mut trips) = (Instant::now(), Vec::new());
    times(|index| {
        spin_until(started + interval * index as u32);
        let sent = Instant::now();
        near.write_all(&bytes)?;
        near.read_exact(&mut bytes)
            .map(|()| trips.push(sent.elapsed()))
    })?;
    Ok(trips)
}

/// A sleep would overshoot by more than a round trip.
pub fn spin_until(due: Instant) {
    while Instant::now() < due {
        std::thread::yield_now();
    }
}

fn tcp_pair() -> std::io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let pair = (
        TcpStream::connect(listener.local_addr()?)?,
        listener.accept()?.0,
    );
    pair.0
        .set_nodelay(true)
        .and(pair.1.set_nodelay(true))
        .map(|()| pair)
}

/// Takes files out of the page cache.
pub fn evict(files: &[PathBuf]) -> std::io::Result<()> {
    files
        .iter()
        .try_for_each(|path| Ok(fadvise(File::open(path)?, 0, None, Advice::DontNeed)?))
}

/// MiB a second, reading files that are not in the page cache from start to end.
pub fn read_bandwidth(files: &[PathBuf]) -> std::io::Result<f64> {
    evict(files)?;
    let (started, mut buffer, mut bytes) = (Instant::now(), vec![0; MIB], 0);
    for path in files {
        let mut file = File::open(path)?;
        while let count @ 1.. = file.read(&mut buffer)? {
            bytes += count;
        }
    }
    Ok(bytes as f64 / MIB as f64 / started.elapsed().as_secs_f64())
}
