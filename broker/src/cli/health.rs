//! `keelmq health`: the health check of a container, whose image has no HTTP client.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ANSWER: u64 = 64 << 10;

#[derive(clap::Args)]
#[command(after_help = "Exit status 1 means that the broker is not healthy, or does not answer.")]
pub struct Args {
    /// The broker's HTTP address
    #[arg(
        long,
        env = "KEELMQ_HTTP",
        value_name = "ADDR",
        default_value = "127.0.0.1:9443"
    )]
    http: String,
}

fn ask(address: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET /healthz HTTP/1.0\r\n\r\n")?;
    std::io::read_to_string(stream.take(MAX_ANSWER))
}

pub fn run(Args { http }: Args) -> anyhow::Result<ExitCode> {
    let answer = ask(&http)
        .with_context(|| format!("no broker answers at {http}. Is it running with --http?"))?;
    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
    ensure!(
        head.split(' ').nth(1) == Some("200"),
        "the broker is not healthy. {}",
        body.trim_end()
    );
    writeln!(std::io::stdout(), "The broker is healthy.")?;
    Ok(ExitCode::SUCCESS)
}
