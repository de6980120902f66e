//! The command line: one file for each subcommand. All but `serve`, `check`, `health` and `group` talk to the broker
//! only through the client's public API.

mod backup;
mod bench;
mod browse;
mod check;
mod child;
mod common;
mod dlq_handler;
mod dump;
mod export;
mod filters;
mod get;
mod group;
mod group_demo;
mod group_settings;
mod health;
mod import;
mod locate;
mod logging;
mod manuals;
mod mqsc;
mod mqsc_findings;
mod mqsc_runner;
mod password;
mod print;
mod prompt;
mod put;
mod put_dedup;
mod put_input;
mod put_json;
mod redrive;
mod route;
mod serve;
mod settings;
mod status;
mod subscribe;
mod systemd;
mod trigger_monitor;
mod user;
mod work;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use common::{print_error, runtime};

/// A durable queue manager: queues, units of work and MQSC in one small binary.
#[derive(Parser)]
#[command(name = "keelmq", version, after_help = EXIT_STATUS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    target: locate::Target,
}

const EXIT_STATUS: &str =
    "Exit status: 0 done, 1 refused or failed, 2 usage, 3 no message. mqsc exits 0, 10 or 20.";

#[derive(Subcommand)]
enum Command {
    /// Run the broker
    Serve(serve::Args),
    /// Run MQSC commands: define, alter, delete and display objects
    Mqsc(mqsc::Args),
    /// Show each queue and channel, what is wrong, and what to do
    Status(status::Args),
    /// Check that a broker is alive, as a container's health check does
    Health(health::Args),
    /// Put messages on a queue, and print each id once the message is on disk
    Put(put::QueueArgs),
    /// Take messages from a queue, and print them
    Get(get::Args),
    /// Print a queue's messages, and leave them there
    Browse(browse::Args),
    /// Run a program for each message, with retries and backout by its exit status
    Work(work::Args),
    /// Publish messages on a topic, and print each id once the message is on disk
    Publish(put::TopicArgs),
    /// Print the publications that match a filter
    Subscribe(subscribe::Args),
    /// End a durable subscription, and discard what waits for it
    Unsubscribe(subscribe::UnsubscribeArgs),
    /// Start a worker program when messages arrive on a triggered queue
    TriggerMonitor(trigger_monitor::Args),
    #[command(hide = true)]
    Reap,
    /// List every MAXMSGL on the way to a queue, and say whether a message would pass
    Route(route::Args),
    /// Move dead letters to the queues that they were meant for
    Replay(redrive::ReplayArgs),
    /// Delete dead letters, or a message by its id
    Discard(redrive::Args),
    /// Retry, forward or discard dead letters by a table of rules, as runmqdlq does
    DlqHandler(dlq_handler::Args),
    /// Move messages to another queue, each in one atomic step
    Move(redrive::MoveArgs),
    /// Copy messages to another queue
    Copy(export::CopyArgs),
    /// Print a queue's messages with all their fields, for `import`, and leave them there
    Export(export::Args),
    /// Put the messages of a file from `export` or from IBM's dmpmqmsg
    Import(import::Args),
    /// Add, change, remove and list the users that have passwords
    #[command(subcommand)]
    User(user::Command),
    /// Run one queue manager on three or five hosts
    #[command(subcommand)]
    Group(group::Command),
    /// Print all definitions as MQSC
    Dump,
    /// Copy the data of a running broker
    Backup(backup::Args),
    /// Verify the data folder of a stopped broker, or repair it
    Check(check::Args),
    /// Measure a running broker's rate and latency
    Bench(bench::Args),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { folder: std::path::PathBuf },
}

/// An empty variable counts as unset, because that is how compose files and `docker run -e NAME=` say "none".
fn without_empty_variables(command: clap::Command) -> clap::Command {
    command
        .mut_args(|arg| match arg.get_env().and_then(std::env::var_os) {
            Some(value) if value.is_empty() => arg.env(None),
            _ => arg,
        })
        .mut_subcommands(without_empty_variables)
}

pub fn main() -> ExitCode {
    let matches = without_empty_variables(Cli::command()).get_matches();
    let Cli { command, target } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match command {
        Command::Serve(args) => serve::run(args, &target),
        Command::Mqsc(args) => return mqsc::run(args, &target),
        Command::Status(args) => block_on(&target, status::run(args, &target)),
        Command::Health(args) => health::run(args),
        Command::Put(args) => block_on(&target, put::run(args, &target)),
        Command::Get(args) => block_on(&target, get::run(args, &target)),
        Command::Browse(args) => block_on(&target, browse::run(args, &target)),
        Command::Work(args) => block_on(&target, work::run(args, &target)),
        Command::Publish(args) => block_on(&target, put::publish(args, &target)),
        Command::Subscribe(args) => block_on(&target, subscribe::run(args, &target)),
        Command::Unsubscribe(args) => block_on(&target, subscribe::unsubscribe(args, &target)),
        Command::TriggerMonitor(args) => block_on(&target, trigger_monitor::run(args, &target)),
        Command::Completions { shell } => manuals::completions(Cli::command(), shell),
        Command::Man { folder } => manuals::man_pages(Cli::command(), &folder),
        Command::Reap => child::reap(),
        Command::Route(args) => block_on(&target, route::run(args, &target)),
        Command::Replay(args) => block_on(&target, redrive::replay(args, &target)),
        Command::Discard(args) => block_on(&target, redrive::discard(args, &target)),
        Command::DlqHandler(args) => block_on(&target, dlq_handler::run(args, &target)),
        Command::Move(args) => block_on(&target, redrive::move_messages(args, &target)),
        Command::Copy(args) => block_on(&target, export::copy(args, &target)),
        Command::Export(args) => block_on(&target, export::run(args, &target)),
        Command::Import(args) => block_on(&target, import::run(args, &target)),
        Command::User(command) => block_on(&target, user::run(command, &target)),
        Command::Group(command) => group::run(command, &target),
        Command::Dump => block_on(&target, dump::run(&target)),
        Command::Backup(args) => block_on(&target, backup::run(args, &target)),
        Command::Check(args) => check::run(args),
        Command::Bench(args) => bench::run(args, &target),
    };
    result.unwrap_or_else(|error| {
        print_error(&error);
        ExitCode::FAILURE
    })
}

fn block_on(
    target: &locate::Target,
    command: impl Future<Output = anyhow::Result<ExitCode>>,
) -> anyhow::Result<ExitCode> {
    runtime()?.block_on(async {
        let result = command.await;
        target.close_all().await;
        result
    })
}
