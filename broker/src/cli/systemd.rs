//! Tells systemd how a service is doing, as sd_notify(3) describes. Without systemd it does nothing.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

/// A socket that nobody reads must not keep the service from handling its signals.
const TIMEOUT: Duration = Duration::from_secs(1);

pub const READY: &str = "READY=1";
pub const STOPPING: &str = "STOPPING=1";
pub const WATCHDOG: &str = "WATCHDOG=1";

/// What `systemctl status` shows.
pub fn status(text: &str) -> String {
    format!("STATUS={}", text.replace('\n', " "))
}

pub fn notify(states: &[&str]) -> std::io::Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return Ok(());
    };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&socket)?,
    };
    let notice = states.join("\n") + "\n";
    let sender = UnixDatagram::unbound()?;
    sender.set_write_timeout(Some(TIMEOUT))?;
    sender.send_to_addr(notice.as_bytes(), &address).map(drop)
}

/// How long systemd waits for [`WATCHDOG`], if it watches this process.
pub fn watchdog_limit() -> Option<Duration> {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    let is_watched = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    number("WATCHDOG_USEC")
        .filter(|_| is_watched)
        .map(Duration::from_micros)
}
