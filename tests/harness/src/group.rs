//! The members of a group as child processes.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use keelmq_client::{Client, Options, Outcome};
use serde_json::Value;
use tempfile::TempDir;

use crate::BrokerProcess;

const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(20);

/// Dropping it kills the members and deletes their data.
pub struct GroupProcess {
    /// Member `n` is named `mq-n`.
    pub members: Vec<BrokerProcess>,
    /// For each member, its client address and then its address for members.
    addresses: Vec<[String; 2]>,
    common: Vec<String>,
    folder: TempDir,
}

/// Members must know each other's ports before they start, and keep them through restarts. So each group gets an
/// address of loopback that nothing else binds, on which a port that is free stays free.
fn free_addresses(count: usize) -> anyhow::Result<Vec<[String; 2]>> {
    static GROUPS: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    let host = Ipv4Addr::new(127, GROUPS.fetch_add(1, Ordering::Relaxed), high, low);
    let bind = || TcpListener::bind((host, 0));
    let held = (0..count)
        .map(|_| Ok([bind()?, bind()?]))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let address = |listener: &TcpListener| anyhow::Ok(listener.local_addr()?.to_string());
    held.iter()
        .map(|[clients, members]| Ok([address(clients)?, address(members)?]))
        .collect()
}

impl GroupProcess {
    /// Makes a key and chooses addresses for three members, and starts none. Each gets `arguments` too.
    pub fn plan(binary: &Path, parent: &Path, arguments: &[&str]) -> anyhow::Result<Self> {
        Self::plan_at(binary, parent, arguments, free_addresses(3)?)
    }

    pub fn plan_at(
        binary: &Path,
        parent: &Path,
        arguments: &[&str],
        addresses: Vec<[String; 2]>,
    ) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("keelmq-group")
            .tempdir_in(parent)?;
        let key = folder.path().join("group.pem");
        let made = Command::new(binary)
            .args(["group", "key"])
            .arg(&key)
            .output()?;
        ensure!(made.status.success(), "{made:?}");
        let entries = addresses
            .iter()
            .enumerate()
            .map(|(index, [_, address])| format!("mq-{index}={address}"));
        let config = format!(
            "members = {:?}\ngroup-key = \"group.pem\"\n",
            entries.collect::<Vec<_>>()
        );
        let path = folder.path().join("group.toml");
        std::fs::write(&path, config)?;
        let mut common = vec!["--config".to_owned(), path.display().to_string()];
        common.extend(arguments.iter().map(ToString::to_string));
        Ok(Self {
            members: Vec::new(),
            addresses,
            common,
            folder,
        })
    }

    /// Starts three members, and returns once all are in sync.
    pub async fn start(binary: &Path, parent: &Path, arguments: &[&str]) -> anyhow::Result<Self> {
        let mut group = Self::plan(binary, parent, arguments)?;
        while group.members.len() < group.addresses.len() {
            group.start_next(vec![binary.into()])?;
        }
        group.until_in_sync().await?;
        Ok(group)
    }

    /// `launcher` is as in [`BrokerProcess::start_through`].
    pub fn start_next(&mut self, launcher: Vec<OsString>) -> anyhow::Result<()> {
        let arguments = self.arguments_of(self.members.len());
        let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
        self.members.push(BrokerProcess::start_through(
            launcher,
            self.folder.path(),
            &arguments,
        )?);
        Ok(())
    }

    pub fn arguments_of(&self, index: usize) -> Vec<String> {
        let own = [
            "--member".to_owned(),
            format!("mq-{index}"),
            "--listen".to_owned(),
            self.addresses[index][0].clone(),
        ];
        [&self.common[..], &own].concat()
    }

    /// Every member's TCP address, with commas between.
    pub fn servers(&self) -> String {
        let addresses: Vec<&str> = self
            .addresses
            .iter()
            .map(|[clients, _]| clients.as_str())
            .collect();
        addresses.join(",")
    }

    /// Every member's Unix socket, through which this user is an administrator.
    pub fn sockets(&self) -> String {
        let sockets: Vec<String> = self.members.iter().map(BrokerProcess::socket).collect();
        sockets.join(",")
    }

    /// A client that follows the leader.
    pub async fn connect(&self) -> anyhow::Result<Client> {
        Ok(Options::new()
            .timeout(PATIENCE)
            .connect(self.servers())
            .await?)
    }

    /// Runs commands that must succeed, and returns what they print.
    pub async fn mqsc(&self, script: &str) -> anyhow::Result<String> {
        let admin = Options::new()
            .timeout(PATIENCE)
            .connect(self.sockets())
            .await?;
        let output = admin.mqsc(script).await?;
        admin.close().await?;
        ensure!(output.outcome == Outcome::Done, "{script}: {}", output.text);
        Ok(output.text)
    }

    /// The group's status, as one member sees it.
    pub async fn status_at(&self, index: usize) -> anyhow::Result<Value> {
        Ok(serde_json::from_str(
            &Options::new()
                .group_status(self.members[index].socket())
                .await?,
        )?)
    }

    /// Returns the first status that `holds` accepts, from the first member that answers.
    pub async fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> anyhow::Result<Value> {
        let started = Instant::now();
        loop {
            let json = Options::new().group_status(self.sockets()).await;
            let status = json
                .ok()
                .and_then(|json| serde_json::from_str(&json).ok())
                .unwrap_or(Value::Null);
            if holds(&status) {
                return Ok(status);
            }
            if started.elapsed() > PATIENCE {
                bail!("it never came true that {what}: {status:#}");
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Waits for a member to serve, and returns its number.
    pub async fn leader(&self) -> anyhow::Result<usize> {
        leader_in(
            &self
                .until("a member leads", |status| status["leader"].is_string())
                .await?,
        )
    }

    /// Waits until every member could take over, and returns the leader's number.
    pub async fn until_in_sync(&self) -> anyhow::Result<usize> {
        let is_in_sync = |status: &Value| {
            let members = status["members"].as_array();
            members.is_some_and(|members| members.iter().all(|member| member["in_sync"] == true))
        };
        let started = Instant::now();
        loop {
            let status = self.until("all members are in sync", is_in_sync).await?;
            let leader = leader_in(&status)?;
            // A follower's view is a moment old, so only the leader knows that it has not just been restarted.
            let own = self.status_at(leader).await.unwrap_or_default();
            if own["leader"] == status["leader"] && is_in_sync(&own) {
                return Ok(leader);
            }
            ensure!(
                started.elapsed() < PATIENCE,
                "the leader never agreed: {own:#}"
            );
            tokio::time::sleep(POLL).await;
        }
    }

    /// Kills a member, and starts it on an empty folder.
    pub fn replace(&mut self, index: usize) -> anyhow::Result<()> {
        let member = &mut self.members[index];
        member.kill()?;
        std::fs::remove_dir_all(member.data())?;
        member.start_again()
    }
}

fn leader_in(status: &Value) -> anyhow::Result<usize> {
    let number = status["leader"]
        .as_str()
        .and_then(|name| name.strip_prefix("mq-"));
    Ok(number.context("no member leads")?.parse()?)
}
