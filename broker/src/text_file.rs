//! Reads a whole text file of the user's.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use keelmq_protocol::decode_text;

/// An invalid byte becomes U+FFFD, so that one in a comment is harmless.
pub fn read(path: &Path, limit: u64) -> anyhow::Result<String> {
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| decode_text(file).take(limit + 1).read_to_end(&mut text))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        text.len() as u64 <= limit,
        "{} is too long: it may have {limit} bytes",
        path.display()
    );
    Ok(String::from_utf8_lossy(&text).into_owned())
}
