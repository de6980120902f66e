//! `keelmq group`.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use keelmq_group::GroupKey;
use keelmq_storage::Contents;

use super::locate::Target;
use super::status::{describe_findings, member_table};
use super::{block_on, group_demo};
use crate::Config;
use crate::engine::Replica;
use crate::server::{LOG, startup};
use crate::status::GroupReport;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the key file that every member of a group needs
    Key {
        /// A file that does not exist yet
        file: PathBuf,
    },
    /// Run three members on this machine, to try a group out
    Demo(group_demo::Args),
    /// Show each member's role and lag. Any member answers
    Status {
        /// Print it as one line of JSON
        #[arg(long)]
        json: bool,
    },
    /// Make another member the leader, with no failed put
    #[command(after_help = "Run it on the host of any member, as root or as the broker's user.")]
    Switch {
        /// The member that is to lead [default: the one that is furthest ahead]
        name: Option<String>,
    },
    /// Turn a stopped member into a single broker, after a majority is permanently lost
    #[command(
        after_help = "Stop every other member first. Messages that only the others had are lost, and messages that only they knew to be consumed come again."
    )]
    Force {
        /// The member's data folder
        #[arg(long, value_name = "DIR")]
        data: PathBuf,
        /// Confirm that confirmed messages may be lost or repeated
        #[arg(long)]
        accept_loss: bool,
    },
}

pub fn run(command: Command, target: &Target) -> anyhow::Result<ExitCode> {
    let text = match command {
        Command::Key { file } => {
            write_key(&file)?;
            format!(
                "Made {}. Copy it to every member's host, and keep it secret: it gives access to all messages.",
                file.display()
            )
        }
        Command::Demo(args) => return block_on(target, group_demo::run(args)),
        Command::Status { json } => return block_on(target, show_status(target, json)),
        Command::Switch { name } => return block_on(target, switch(target, name)),
        Command::Force { data, accept_loss } => force(&data, accept_loss)?,
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

pub fn write_key(path: &Path) -> anyhow::Result<()> {
    let key = GroupKey::generate().map_err(|why| anyhow!("cannot make a key: {why}"))?;
    let mut options = std::fs::File::options();
    let written = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .and_then(|mut file| {
            file.write_all(key.as_bytes())?;
            file.sync_all()
        });
    written.with_context(|| format!("cannot make {}", path.display()))
}

pub async fn show_status(target: &Target, as_json: bool) -> anyhow::Result<ExitCode> {
    let (options, servers) = target.options_and_servers("group status")?;
    let json = options.group_status(servers).await?;
    let text = if as_json {
        json
    } else {
        render(&serde_json::from_str(&json)?)
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

fn render(GroupReport { status, findings }: &GroupReport) -> String {
    let heading = match &status.leader {
        Some(leader) => format!("{leader} leads the group, as {} sees it.", status.member),
        None => format!("No leader serves, as {} sees it.", status.member),
    };
    let mut sections = vec![heading];
    sections.extend(member_table(status));
    sections.extend(describe_findings(findings));
    sections.join("\n\n")
}

async fn switch(target: &Target, to: Option<String>) -> anyhow::Result<ExitCode> {
    let (options, servers) = target.options_and_servers("group switch")?;
    let json = options.switch_leader(servers, to.as_deref()).await?;
    writeln!(
        std::io::stdout(),
        "{}",
        render(&serde_json::from_str(&json)?)
    )?;
    Ok(ExitCode::SUCCESS)
}

fn force(data: &Path, accepts_loss: bool) -> anyhow::Result<String> {
    ensure!(
        accepts_loss,
        "this can lose or repeat confirmed messages, and is only for a group that has permanently lost its majority. \
         Stop every member, and add --accept-loss"
    );
    let log = data.join(LOG);
    ensure!(
        log.join("manifest").exists(),
        "{} holds no copy of a log. Name the data folder of the member that had the smallest backlog",
        data.display()
    );
    let disk = Arc::new(startup::lock_folder(&log)?);
    ensure!(
        Contents::of(&*disk)? == Contents::Member,
        "{} is a single broker's folder already",
        data.display()
    );
    let mut count = 0;
    keelmq_storage::leave_group(
        disk,
        Replica::default(),
        Replica::apply,
        |replica, mut log| {
            let mut engine =
                startup::promote(replica, log.tail, log.identity, &Config::new(data), false)?;
            engine.accept_loss();
            count = engine.inspector().message_count();
            anyhow::Ok(startup::write_all(&mut engine, &mut log.writer)?)
        },
    )?;
    Ok(format!(
        "{} is now a single broker's folder, with {count} messages. Empty the data folders of the other members, and start \
         all of them to form a new group. Then check the channels and the prepared units of work.",
        data.display()
    ))
}
