//! `keelmq browse`.

use std::io::{BufWriter, IsTerminal, Write};
use std::process::ExitCode;

use keelmq_client::{Browser, MessageId};

use super::common::{SelectorArg, unless_pipe_closed};
use super::locate::Target;
use super::print;

#[derive(clap::Args)]
pub struct Args {
    /// The queue. Names are case-sensitive
    queue: String,
    /// Print at most N messages [default: all]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// Only the message with this id
    #[arg(long, value_name = "ID")]
    msg_id: Option<MessageId>,
    /// Only messages with this correlation id
    #[arg(long, value_name = "ID")]
    correl_id: Option<String>,
    #[command(flatten)]
    selector: SelectorArg,
    /// Print each message as one line of JSON, with its descriptor
    #[arg(long)]
    json: bool,
    /// Print a table with one line for each message, and no bodies
    #[arg(long, conflicts_with = "json")]
    headers: bool,
    /// On a terminal, print long bodies whole
    #[arg(long)]
    full: bool,
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let client = target.connect("browse").await?;
    let mut browser = args.selector.open(&client, &args.queue).await?.browse();
    if let Some(id) = args.msg_id {
        browser = browser.message_id(id);
    }
    if let Some(id) = &args.correl_id {
        browser = browser.correl_id(id.as_str());
    }
    unless_pipe_closed(print_all(browser, &args).await).map(|()| ExitCode::SUCCESS)
}

async fn print_all(mut browser: Browser, args: &Args) -> anyhow::Result<()> {
    let mut out = BufWriter::new(std::io::stdout());
    let is_terminal = std::io::stdout().is_terminal();
    if args.headers {
        writeln!(out, "{}", print::headings())?;
    }
    let is_cut = is_terminal && !args.full && args.msg_id.is_none();
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let Some(message) = browser.next_message().await? else {
            break;
        };
        if args.json {
            let mut object = crate::describe::to_json(&message);
            crate::describe::add_standing(&mut object, message.standing());
            writeln!(out, "{object}")?;
        } else if args.headers {
            writeln!(out, "{}", print::headers(&message))?;
        } else {
            if let Some(letter) = message.dead_letter() {
                writeln!(out, "{}", print::explain(&message, letter))?;
            }
            if is_cut {
                print::start_of_body(&mut out, &message)?;
            } else {
                print::body(&mut out, message.body(), is_terminal)?;
            }
        }
    }
    Ok(out.flush()?)
}
