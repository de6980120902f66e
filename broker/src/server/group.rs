//! The thread on which a group member's Raft runs, apart from the threads that serve clients.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use keelmq_group::{Failure, GroupKey, GroupStatus, Member, Settings, TcpHost};
use keelmq_protocol::{Reason, Refusal};
use keelmq_storage::disk::Disk;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::config::{Config, GroupConfig, MemberAddress};
use super::startup;
use super::threads::Thread;
use crate::engine::PortSettings;

/// How soon a client should ask again while the group has no leader that serves.
const RETRY_AFTER_MS: u64 = 100;

pub struct Group {
    pub member: Arc<Member>,
    /// The runtime of the member's tasks. It runs until [`Self::close`].
    pub runtime: Handle,
    /// The last known settings, for the time in which this member runs no engine.
    pub port_settings: Arc<Mutex<PortSettings>>,
    /// Cancelled if the member cannot go on.
    pub failed: CancellationToken,
    closing: CancellationToken,
    thread: Mutex<Option<Thread>>,
}

impl Group {
    /// Opens the member's log, and listens for the others. A failure later on cancels `stop`.
    pub fn start(
        config: &Config,
        group: &GroupConfig,
        disk: Arc<dyn Disk>,
        client_address: SocketAddr,
        stop: CancellationToken,
    ) -> anyhow::Result<Self> {
        let own = group
            .members
            .iter()
            .find(|member| member.name == group.member);
        let own = own.with_context(|| format!("`members` does not list {}", group.member))?;
        let key = GroupKey::read(&group.key)
            .map_err(|why| anyhow!("{why} `keelmq group key FILE` makes a group's key"))?;
        let listener = bind(group, own)?;
        let addresses = (group.members.iter())
            .map(|member| (member.name.clone(), (member.host.clone(), member.port)));
        let host = Arc::new(TcpHost::new(key, addresses.collect()));
        let settings = Settings {
            name: group.member.clone(),
            names: group
                .members
                .iter()
                .map(|member| member.name.clone())
                .collect(),
            failover_timeout: group.failover_timeout,
            client_address: advertised(client_address, own),
        };
        let mut random = [0; 16];
        getrandom::fill(&mut random)?;
        let founding = (Arc::clone(&disk), config.clone());
        let prepare = move || {
            let prepared = startup::prepare_to_found(founding.0, &founding.1);
            prepared.map_err(|error| Failure::Other(format!("{error:#}")))
        };

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let handle = runtime.handle().clone();
        let (failed, closing) = (CancellationToken::new(), CancellationToken::new());
        let (opened, has_opened) = std::sync::mpsc::channel();
        let tokens = (stop.clone(), failed.clone(), closing.clone());
        let serve = async move {
            let (stop, failed, closing) = tokens;
            let listener = listener.try_into()?;
            let member = Arc::new(Member::open(settings, disk, Arc::clone(&host) as _).await?);
            _ = opened.send(Arc::clone(&member));
            let result = tokio::select! {
                failure = member.run(u128::from_le_bytes(random), prepare) => Err(failure.into()),
                never = host.accept(listener, &member) => match never {},
                () = closing.cancelled() => Ok(()),
            };
            if result.is_err() {
                failed.cancel();
                stop.cancel();
            }
            // Other threads use this runtime's timers until they have ended.
            closing.cancelled().await;
            member.close().await;
            result
        };
        let thread = Thread::spawn("group", stop, move || runtime.block_on(serve))?;
        let Ok(member) = has_opened.recv() else {
            return Err(thread
                .join()
                .err()
                .unwrap_or_else(|| anyhow!("the member did not start")));
        };
        let name = config.name.as_ref().unwrap_or(&group.member);
        Ok(Self {
            member,
            runtime: handle,
            port_settings: Arc::new(Mutex::new(PortSettings::without_log(name))),
            failed,
            closing,
            thread: Mutex::new(Some(thread)),
        })
    }

    /// What a caller is told while this member does not serve.
    pub fn refusal(&self) -> Refusal {
        refusal_for(&self.member.status())
    }

    /// Fails, with the cause, if this member's disk has stalled. A member that only lacks a leader is healthy.
    pub fn check_health(&self) -> Result<(), String> {
        let status = self.member.status();
        if status.own().is_some_and(|own| own.disk_stalled) {
            return Err("A write to the log has not ended for seconds. Check the disk.".to_owned());
        }
        Ok(())
    }

    pub async fn switch(&self, to: Option<String>) -> Result<String, String> {
        let member = Arc::clone(&self.member);
        let switching = self
            .runtime
            .spawn(async move { member.switch(to.as_deref()).await });
        switching
            .await
            .unwrap_or_else(|_| Err("This member is stopping.".to_owned()))
    }

    /// Closes the log. The error is why the member had failed.
    pub fn close(&self) -> anyhow::Result<()> {
        self.closing.cancel();
        self.thread.lock().take().map_or(Ok(()), Thread::join)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        _ = self.close();
    }
}

/// The reason is 2538, because every released client takes that as a cue to try its next address.
pub fn refusal_for(status: &GroupStatus) -> Refusal {
    let own = &status.member;
    let leader = status.leader.as_ref().filter(|leader| *leader != own);
    let leader = status
        .members
        .iter()
        .find(|member| Some(&member.name) == leader);
    if let Some((leader, address)) =
        leader.and_then(|leader| Some((&leader.name, leader.address.as_ref()?)))
    {
        let text =
            format!("{own} is a follower in its group. The leader is {leader}, at {address}.");
        return Refusal::new(Reason::HOST_NOT_AVAILABLE, text);
    }
    let text = format!(
        "{own} is a member of a group in which no leader serves now. `keelmq group status` shows why."
    );
    Refusal {
        retry_after_ms: Some(RETRY_AFTER_MS),
        ..Refusal::new(Reason::HOST_NOT_AVAILABLE, text)
    }
}

/// Listens for the other members. On the host itself, its name often resolves to loopback, or not at all before it is
/// ready. So a member that is listed by a name other than `localhost` listens on every address.
fn bind(group: &GroupConfig, own: &MemberAddress) -> anyhow::Result<std::net::TcpListener> {
    let candidates = match (&group.listen, own.host.parse::<IpAddr>()) {
        (Some(address), _) => vec![address.clone()],
        (None, Ok(address)) => vec![SocketAddr::new(address, own.port).to_string()],
        (None, Err(_)) if own.host == "localhost" => vec![format!("localhost:{}", own.port)],
        (None, Err(_)) => vec![
            format!("[::]:{}", own.port),
            format!("0.0.0.0:{}", own.port),
        ],
    };
    let bound = candidates
        .iter()
        .map(std::net::TcpListener::bind)
        .find(Result::is_ok);
    let last = &candidates[candidates.len() - 1];
    let listener = bound.unwrap_or_else(|| std::net::TcpListener::bind(last)).with_context(|| {
        format!("cannot listen for members on {last} (check `members`, or choose an address with --group-listen)")
    })?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Where clients find this member.
fn advertised(address: SocketAddr, own: &MemberAddress) -> String {
    match own.host.parse() {
        _ if !address.ip().is_unspecified() => address.to_string(),
        Ok(host) => SocketAddr::new(host, address.port()).to_string(),
        Err(_) => format!("{}:{}", own.host, address.port()),
    }
}
