//! Redis with `appendfsync always`: a stream and a consumer group, pipelined.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use keelmq_harness::{Memory, memory_of};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Value, cmd};
use tempfile::TempDir;

use crate::system::{System, Task, Until, WINDOW};

const STREAM: &str = "bench";
const GROUP: &str = "workers";

pub struct Redis {
    folder: TempDir,
    port: u16,
    child: Child,
}

impl Redis {
    pub async fn start(scratch: &Path) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new().prefix("redis").tempdir_in(scratch)?;
        // Redis takes port 0 to mean no TCP at all.
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let mut redis = Self { child: spawn(folder.path(), port)?, folder, port };
        redis.wait_until_ready().await?;
        redis.empty().await?;
        Ok(redis)
    }

    async fn connect(&self) -> anyhow::Result<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(WINDOW);
        Ok(redis::Client::open(("127.0.0.1", self.port))?
            .get_multiplexed_async_connection_with_config(&config)
            .await?)
    }

    /// It refuses connections, and then commands, until it has loaded its file.
    async fn wait_until_ready(&mut self) -> anyhow::Result<()> {
        while async { anyhow::Ok(cmd("EXISTS").arg(STREAM).exec_async(&mut self.connect().await?).await?) }
            .await
            .is_err()
        {
            if let Some(status) = self.child.try_wait()? {
                bail!("redis-server ended with {status}");
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    }
}

fn spawn(folder: &Path, port: u16) -> anyhow::Result<Child> {
    let mut command = Command::new("redis-server");
    command.args([
        "--bind",
        "127.0.0.1",
        "--port",
        &port.to_string(),
        "--appendonly",
        "yes",
        "--appendfsync",
        "always",
        "--save",
        "",
    ]);
    command
        .arg("--dir")
        .arg(folder)
        .stdout(Stdio::null())
        .spawn()
        .context("cannot run redis-server: install Debian's package of that name")
}

impl Drop for Redis {
    fn drop(&mut self) {
        _ = self.kill();
    }
}

fn read_group(count: usize) -> redis::Cmd {
    let mut read = cmd("XREADGROUP");
    read.arg(&["GROUP", GROUP, "one", "BLOCK", "0", "COUNT"]).arg(count).arg(&["STREAMS", STREAM, ">"]);
    read
}

/// The ids and bodies in an answer to XREADGROUP: `[[stream, [[id, [field, body]], ...]]]`.
fn entries(answer: Value) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    let last = |value: Value| value.into_sequence().ok()?.pop();
    let entry = |entry: Value| match <[Value; 2]>::try_from(entry.into_sequence().ok()?).ok()? {
        [Value::BulkString(id), fields] => match last(fields)? {
            Value::BulkString(body) => Some((id, body)),
            _ => None,
        },
        _ => None,
    };
    last(last(answer)?)?.into_sequence().ok()?.into_iter().map(entry).collect()
}

/// One round trip, and so one sync, settles a batch and fetches the next.
async fn consume(mut connection: MultiplexedConnection) -> anyhow::Result<u64> {
    let (mut pipeline, mut count) = (redis::pipe(), 0);
    loop {
        let mut answers: Vec<Value> =
            pipeline.add_command(read_group(4 * WINDOW)).query_async(&mut connection).await?;
        let batch = answers.pop().and_then(entries).context("XREADGROUP gave no entries")?;
        let ids: Vec<&[u8]> = batch.iter().map(|(id, _)| &id[..]).collect();
        pipeline.clear();
        pipeline.cmd("XACK").arg(STREAM).arg(GROUP).arg(&ids).cmd("XDEL").arg(STREAM).arg(&ids);
        count += batch.len() as u64;
        if batch.last().is_some_and(|(_, body)| body.is_empty()) {
            pipeline.exec_async(&mut connection).await?;
            return Ok(count - 1);
        }
    }
}

async fn produce(
    connection: MultiplexedConnection,
    body: Bytes,
    window: usize,
    until: Until,
) -> anyhow::Result<u64> {
    let mut add = cmd("XADD");
    add.arg(&[STREAM, "*", "body"]).arg(&body[..]);
    let add = &add;
    let puts = futures_util::stream::iter((0..).take_while(|sent| until.allows(*sent))).map(|_| {
        let mut connection = connection.clone();
        async move { add.exec_async(&mut connection).await }
    });
    Ok(puts.buffer_unordered(window).try_fold(0, |count, ()| std::future::ready(Ok(count + 1))).await?)
}

impl System for Redis {
    async fn producer(
        &self,
        body: Bytes,
        window: usize,
    ) -> anyhow::Result<impl FnOnce(Until) -> Task + use<>> {
        let connection = self.connect().await?;
        Ok(move |until| produce(connection, body, window, until).boxed())
    }

    async fn consumer(&self) -> anyhow::Result<Task> {
        Ok(consume(self.connect().await?).boxed())
    }

    async fn get_one(&self) -> anyhow::Result<Bytes> {
        let answer = read_group(1).query_async(&mut self.connect().await?).await?;
        Ok(entries(answer).and_then(|mut entries| entries.pop()).context("the stream is empty")?.1.into())
    }

    async fn empty(&mut self) -> anyhow::Result<()> {
        let mut commands = redis::pipe();
        commands.cmd("DEL").arg(STREAM).cmd("XGROUP").arg(&["CREATE", STREAM, GROUP, "0", "MKSTREAM"]);
        Ok(commands.exec_async(&mut self.connect().await?).await?)
    }

    fn kill(&mut self) -> anyhow::Result<()> {
        // A child that rewrites its file would outlive it, and load the disk during the next run.
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.child.id()))
            .unwrap_or_default();
        self.child.kill()?;
        let children =
            children.split_whitespace().filter_map(|pid| rustix::process::Pid::from_raw(pid.parse().ok()?));
        children.for_each(|pid| _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL));
        Ok(self.child.wait().map(drop)?)
    }

    async fn start_again(&mut self) -> anyhow::Result<()> {
        self.child = spawn(self.folder.path(), self.port)?;
        self.wait_until_ready().await
    }

    fn memory(&self) -> anyhow::Result<Memory> {
        memory_of(self.child.id())
    }
}
