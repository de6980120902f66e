//! A broker as a child process, on a free port and its own data folder.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, ensure};
use keelmq_client::{Client, Outcome};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Dropping it kills the broker and deletes its data.
pub struct BrokerProcess {
    /// The binary, or a program that runs it, with that program's arguments.
    launcher: Vec<OsString>,
    arguments: Vec<String>,
    folder: TempDir,
    child: Child,
    address: String,
}

impl BrokerProcess {
    /// Runs `keelmq serve` with these further arguments, in a new folder under `parent`.
    pub fn start(binary: &Path, parent: &Path, arguments: &[&str]) -> anyhow::Result<Self> {
        Self::start_through(vec![binary.into()], parent, arguments)
    }

    /// `launcher` must end with the binary, and become it without a fork, as `ip netns exec` does.
    pub fn start_through(
        launcher: Vec<OsString>,
        parent: &Path,
        arguments: &[&str],
    ) -> anyhow::Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("keelmq")
            .tempdir_in(parent)?;
        let arguments: Vec<String> = arguments.iter().map(ToString::to_string).collect();
        let (child, address) = spawn(&launcher, folder.path(), &arguments)?;
        Ok(Self {
            launcher,
            arguments,
            folder,
            child,
            address,
        })
    }

    /// Starts the broker again on the same folder, after it has ended. Its port changes.
    pub fn start_again(&mut self) -> anyhow::Result<()> {
        (self.child, self.address) = spawn(&self.launcher, self.folder.path(), &self.arguments)?;
        Ok(())
    }

    /// As [`Self::start_again`], with other arguments from now on.
    pub fn start_again_with(&mut self, arguments: &[&str]) -> anyhow::Result<()> {
        self.arguments = arguments.iter().map(ToString::to_string).collect();
        self.start_again()
    }

    /// Whether it has not exited.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Sends SIGKILL, and waits for the broker to exit.
    pub fn kill(&mut self) -> anyhow::Result<()> {
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }

    pub fn kill_and_restart(&mut self) -> anyhow::Result<()> {
        self.kill()?;
        self.start_again()
    }

    pub fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Sends SIGTERM, and waits for the broker to exit.
    pub fn terminate(&mut self) -> anyhow::Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        Ok(self.child.wait()?)
    }

    /// The TCP address.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// The address of the Unix socket, through which this user is an administrator.
    pub fn socket(&self) -> String {
        format!("unix:{}", self.data().join("keelmq.sock").display())
    }

    /// All that it has written to standard error, in every run.
    pub fn log(&self) -> String {
        log_in(self.folder.path())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn memory(&self) -> anyhow::Result<Memory> {
        memory_of(self.child.id())
    }

    /// Connects over TCP, for as long as this run of the broker lasts: the next has another port.
    pub async fn connect(&self) -> anyhow::Result<Client> {
        Ok(keelmq_client::Options::new()
            .no_reconnect()
            .connect(&self.address)
            .await?)
    }

    /// Runs commands that must succeed, and returns what they print.
    pub async fn mqsc(&self, script: &str) -> anyhow::Result<String> {
        let admin = keelmq_client::connect(self.socket()).await?;
        let output = admin.mqsc(script).await?;
        admin.close().await?;
        ensure!(output.outcome == Outcome::Done, "{script}: {}", output.text);
        Ok(output.text)
    }
}

impl Drop for BrokerProcess {
    fn drop(&mut self) {
        _ = self.kill();
        if std::thread::panicking() {
            eprintln!("The broker's log:\n{}", self.log());
        }
    }
}

fn log_in(folder: &Path) -> String {
    std::fs::read_to_string(folder.join("stderr")).unwrap_or_default()
}

fn spawn(
    launcher: &[OsString],
    folder: &Path,
    arguments: &[String],
) -> anyhow::Result<(Child, String)> {
    let mut command = Command::new(&launcher[0]);
    command.args(&launcher[1..]);
    command
        .arg("serve")
        .arg("--data")
        .arg(folder.join("data"))
        .args(arguments);
    if !arguments.iter().any(|argument| argument == "--listen") {
        command.args(["--listen", "127.0.0.1:0"]);
    }
    let log = File::options()
        .create(true)
        .append(true)
        .open(folder.join("stderr"))?;
    let spawned = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(log)
        .spawn();
    let mut child = spawned.with_context(|| format!("cannot run {}", launcher[0].display()))?;
    let mut ready = String::new();
    BufReader::new(child.stdout.take().expect("it is piped")).read_line(&mut ready)?;
    match ready.trim_end().split_once(" ready on ") {
        Some((_, address)) => Ok((child, address.to_owned())),
        None => anyhow::bail!(
            "the broker ended with {}:\n{}",
            child.wait()?,
            log_in(folder)
        ),
    }
}

/// A process's resident memory, in MiB.
#[derive(Debug, Clone, Copy)]
pub struct Memory {
    pub now: f64,
    pub peak: f64,
}

pub fn memory_of(pid: u32) -> anyhow::Result<Memory> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let mebibytes = |name: &str| {
        let kibibytes = status.lines().find_map(|line| {
            line.strip_prefix(name)?
                .trim()
                .strip_suffix(" kB")?
                .parse::<f64>()
                .ok()
        });
        kibibytes
            .map(|kibibytes| kibibytes / 1024.0)
            .with_context(|| format!("the status has no {name}"))
    };
    Ok(Memory {
        now: mebibytes("VmRSS:")?,
        peak: mebibytes("VmHWM:")?,
    })
}
