//! `keelmq mqsc`: runs a script, or a prompt, and exits with the same status as runmqsc.

use std::io::{BufReader, IsTerminal, Read};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use keelmq_client::{Outcome, OutputFormat};
use keelmq_protocol::decode_text;

use super::common::print_error;
use super::locate::Target;
use super::mqsc_runner::Runner;
use super::prompt;

const A_COMMAND_FAILED: u8 = 10;
const NOTHING_RAN: u8 = 20;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 all ran, 10 a command failed, 20 nothing could run.")]
pub struct Args {
    /// The script [default: standard input, with a prompt on a terminal]
    file: Option<PathBuf>,
    /// A command to run, after the file's. May be repeated
    #[arg(short = 'e', long = "execute", value_name = "COMMAND")]
    commands: Vec<String>,
    /// Run nothing, and report the errors, what has no effect and what is not built. Needs no broker
    #[arg(long)]
    check: bool,
    /// With --check: also fail for what is not built or not safe
    #[arg(long, requires = "check")]
    strict: bool,
    /// Do not repeat the script's commands in the output, as with runmqsc -e
    #[arg(short, long)]
    quiet: bool,
    /// Print one JSON object for each command
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, target: &Target) -> ExitCode {
    let format = if args.json {
        OutputFormat::Json
    } else {
        OutputFormat::Text
    };
    let mut runner = Runner::new(format);
    let result = run_all(&mut runner, &args, target);
    runner.disconnect();
    if let Err(error) = &result {
        print_error(error);
    }
    match result {
        Ok(()) if args.strict && runner.has_warnings() => A_COMMAND_FAILED.into(),
        Ok(()) if runner.count(Outcome::Done) == runner.total() => ExitCode::SUCCESS,
        Err(_) if runner.total() == 0 => NOTHING_RAN.into(),
        _ => A_COMMAND_FAILED.into(),
    }
}

fn run_all(runner: &mut Runner, args: &Args, target: &Target) -> anyhow::Result<()> {
    if !args.check {
        runner.connect(target)?;
    }
    let script: Box<dyn Read> = match args.file.as_ref().filter(|path| path.as_os_str() != "-") {
        Some(path) => Box::new(
            std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
        ),
        None if args.file.is_none() && !args.commands.is_empty() => Box::new(std::io::empty()),
        None if std::io::stdin().is_terminal() => return prompt::run(runner),
        None => Box::new(std::io::stdin().lock()),
    };
    let is_script = !args.json && (args.file.is_some() || args.commands.is_empty());
    runner.echo = is_script && !args.quiet;
    runner.run_script(BufReader::with_capacity(64 << 10, decode_text(script)))?;
    for command in &args.commands {
        runner.run_until_end(crate::mqsc::split(command, 1).collect())?;
    }
    if is_script {
        runner.summarise()?;
    }
    Ok(())
}
