//! `keelmq import`.

mod dmpmqmsg;
mod ibm_headers;
mod pipeline;
mod reader;
mod rfh2;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use keelmq_client::{Message, Progress, Received};
use sha2::{Digest, Sha256};

pub use self::pipeline::Pipeline;
use self::reader::{Reader, Record};
use super::common::{print_notice, progress_bar};
use super::locate::Target;

#[derive(clap::Args)]
#[command(
    after_help = "If it is interrupted, run it again within a week: it goes on after the last message that it stored."
)]
pub struct Args {
    /// The queue. Names are case-sensitive
    queue: String,
    /// The file from `keelmq export` or from dmpmqmsg [default: standard input]
    file: Option<PathBuf>,
    /// A name for this import. Under another name, the same file is stored again
    #[arg(long, default_value = "", hide_default_value = true)]
    name: String,
    #[command(flatten)]
    identity: Identity,
}

#[derive(clap::Args)]
pub struct Identity {
    /// Give each message a new id, put time and user, and drop its counts and its dead-letter header. Without this, it needs the right SETALL
    #[arg(long)]
    new_identity: bool,
}

impl Identity {
    pub fn message_of(&self, original: &Received) -> Message {
        if self.new_identity {
            original.to_message()
        } else {
            original.to_message_with_identity()
        }
    }
}

fn open(path: Option<&Path>) -> anyhow::Result<Reader> {
    match path {
        Some(path) => Reader::new(
            File::open(path).with_context(|| format!("cannot read {}", path.display()))?,
        ),
        None => Reader::new(std::io::stdin()),
    }
}

/// Reads a whole file first, so that nothing of a malformed one is stored.
fn count_messages(path: &Path) -> anyhow::Result<u64> {
    let mut reader = open(Some(path))?;
    let mut count = 0;
    while reader
        .next_record()
        .context("nothing was imported")?
        .is_some()
    {
        count += 1;
    }
    Ok(count)
}

/// The import's progress after one more record. Its hash covers all messages so far, so the broker can tell a repeat
/// from a file that only begins alike.
fn advance(last: Option<Progress>, name: &str, record: &Record) -> Progress {
    let before = last.as_ref().map_or(name.as_bytes(), |last| &last.hash);
    let digest = Sha256::new()
        .chain_update(before)
        .chain_update(record.digest)
        .finalize();
    let hash = *digest.first_chunk().expect("a digest has 32 bytes");
    Progress {
        file: last.map_or(hash, |last| last.file),
        number: last.map_or(1, |last| last.number + 1),
        hash,
    }
}

pub async fn run(args: Args, target: &Target) -> anyhow::Result<ExitCode> {
    let path = args.file.clone().filter(|path| path.as_os_str() != "-");
    let total = path
        .as_deref()
        .filter(|path| path.is_file())
        .map(count_messages)
        .transpose()?;
    let client = target.connect("import").await?;
    let mut pipeline = Pipeline::open(&client, &args.queue).await?;
    let progress = progress_bar(total);
    let mut last = None;
    let mut expired = 0;
    // The connection has its own thread, so it stays alive while a read blocks this one.
    let sending = async {
        let mut reader = open(path.as_deref())?;
        while let Some(record) = reader.next_record()? {
            let place = *last.insert(advance(last, &args.name, &record));
            let message = &record.message;
            let has_expired = message
                .expires_at()
                .is_some_and(|time| time <= SystemTime::now());
            expired +=
                u64::from(has_expired && message.dead_letter().is_none() && !message.is_expired());
            let message = args.identity.message_of(message).progress(place);
            pipeline
                .send(format!("line {}", record.line), message)
                .await?;
            progress.inc(1);
        }
        Ok(())
    };
    let result = sending.await;
    let result = pipeline.finish(result).await;
    progress.finish_and_clear();
    if result.is_err() && pipeline.stored > 0 {
        print_notice(format_args!(
            "Imported {} messages, and stopped. Run the same command again to go on.",
            pipeline.stored
        ));
    }
    result?;
    let count = last.map_or(0, |last| last.number);
    ensure!(
        pipeline.last_mark.is_none_or(|mark| mark.number() <= count),
        "IMPORT_MISMATCH (9025): A longer file with the same first message was imported here, so nothing of this one was stored. To store it, give it another name with --name."
    );
    let mut err = std::io::stderr().lock();
    let plural = if count == 1 { "" } else { "s" };
    writeln!(
        err,
        "Imported {} of {count} message{plural}.",
        pipeline.stored
    )?;
    if pipeline.stored < count {
        writeln!(
            err,
            "An earlier run has stored the first {}. To store them again, give this import a new --name.",
            count - pipeline.stored
        )?;
    }
    if expired > 0 {
        writeln!(
            err,
            "Past their expiry, and so discarded on arrival: {expired}."
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
