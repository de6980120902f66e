//! The audit log: administrative changes and refusals, one JSON object a line, in a file of bounded size.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

/// A file that reaches this size takes the place of the one before it.
const MAX_SIZE: u64 = 32 << 20;

/// Each line opens the file anew, so that any tool may rotate it.
pub struct AuditLog(Mutex<PathBuf>);

impl AuditLog {
    pub fn new(data: &Path) -> Self {
        Self(Mutex::new(data.join("audit.log")))
    }

    /// The broker's own log has the line too, so a full disk here must not stop administration.
    pub fn write(&self, kind: &str, text: &str) {
        let line = format!(
            "{}\n",
            serde_json::json!({ "time": jiff::Timestamp::now().to_string(), "kind": kind, "text": text })
        );
        let path = self.0.lock();
        let written =
            File::options().create(true).append(true).mode(0o600).open(&*path).and_then(|mut file| {
                file.write_all(line.as_bytes())?;
                if file.metadata()?.len() < MAX_SIZE {
                    Ok(())
                } else {
                    std::fs::rename(&*path, path.with_extension("log.1"))
                }
            });
        if let Err(error) = written {
            tracing::error!("Cannot write {}: {error}", path.display());
        }
    }
}
