//! Where to connect, as IBM MQ's clients are told: the MQSERVER variable, or a JSON channel definition table.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use keelmq_protocol::{Quoted, Reason, Refusal, parse_addresses};

use crate::servers::Server;
use crate::{Client, Error, Options, Tls, channel_table};

/// The table's name if only its folder is given.
const DEFAULT_TABLE: &str = "AMQCLCHL.TAB";

/// A client channel, and the servers that have it. One from a table also knows the table's other entries that fit.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The SVRCONN channel.
    pub channel: String,
    /// As [`crate::connect`] takes them.
    pub servers: String,
    /// IBM's name for a cipher, if it needs TLS.
    pub cipher: Option<String>,
    /// The subject that the broker's certificate must have.
    pub peer_name: Option<String>,
    /// The name that the queue manager must have.
    pub(crate) qmgr: Option<String>,
    /// The table's `clientWeight`. Entries of weight 0 come first, and the rest are drawn by their weights.
    pub(crate) weight: u32,
    /// Whether this host always draws the same order, as with the affinity `preferred`.
    pub(crate) has_affinity: bool,
    pub(crate) others: Vec<Endpoint>,
}

pub(crate) fn unusable(what: impl std::fmt::Display, why: impl std::fmt::Display) -> Refusal {
    Refusal::new(
        Reason::CLIENT_CONFIGURATION_ERROR,
        format!("{what} cannot be used: {why}."),
    )
}

impl Endpoint {
    pub(crate) fn new(channel: &str, addresses: impl IntoIterator<Item = (String, u16)>) -> Self {
        let written = addresses.into_iter().map(|(host, port)| {
            if host.contains(':') {
                format!("[{host}]:{port}")
            } else {
                format!("{host}:{port}")
            }
        });
        Self {
            channel: channel.to_owned(),
            servers: written.collect::<Vec<_>>().join(","),
            cipher: None,
            peer_name: None,
            qmgr: None,
            weight: 0,
            has_affinity: true,
            others: Vec::new(),
        }
    }

    /// From `MQSERVER`, or else the table that `MQCCDTURL` names, or `MQCHLLIB` and `MQCHLTAB`. None if none is set.
    pub fn from_environment(qmgr: Option<&str>) -> Result<Option<Self>, Refusal> {
        let variable = |name| {
            std::env::var(name)
                .ok()
                .filter(|value| !value.trim().is_empty())
        };
        if let Some(server) = variable("MQSERVER") {
            return Self::from_mqserver(&server).map(Some);
        }
        let table = match (
            variable("MQCCDTURL"),
            variable("MQCHLLIB"),
            variable("MQCHLTAB"),
        ) {
            (Some(url), ..) => channel_table::path_of(Path::new(&url))?,
            (None, None, None) => return Ok(None),
            (None, folder, name) => channel_table::path_of(Path::new(&folder.unwrap_or_default()))?
                .join(name.as_deref().unwrap_or(DEFAULT_TABLE)),
        };
        Self::from_ccdt(&table, qmgr).map(Some)
    }

    /// Reads `CHANNEL/TCP/host(port),host(port)`.
    pub fn from_mqserver(text: &str) -> Result<Self, Refusal> {
        let mut parts = text.splitn(3, '/').map(str::trim);
        match (
            parts.next(),
            parts.next(),
            parts.next().and_then(parse_addresses),
        ) {
            (Some(channel), Some(transport), Some(addresses))
                if transport.eq_ignore_ascii_case("TCP") =>
            {
                Ok(Self::new(channel, addresses))
            }
            _ => Err(unusable(
                format_args!("MQSERVER={}", Quoted(text)),
                "write CHANNEL/TCP/host(port)",
            )),
        }
    }

    /// Reads a table from a path or a `file:` URL, and takes the entries for `qmgr`.
    ///
    /// A plain name must also be that of the queue manager that answers. With a `*` before it, it names a group, and
    /// any may answer. `*` alone, a blank or None takes the entries that name no queue manager. If there are none,
    /// None takes those that name the same as the first.
    pub fn from_ccdt(path: &Path, qmgr: Option<&str>) -> Result<Self, Refusal> {
        channel_table::read(&channel_table::path_of(path)?, qmgr.map(str::trim))
    }

    /// Uses this channel for every entry.
    pub fn with_channel(mut self, channel: &str) -> Self {
        for other in &mut self.others {
            other.channel = channel.to_owned();
        }
        self.channel = channel.to_owned();
        self
    }

    /// The servers of every entry, as [`crate::connect`] takes them.
    pub fn all_servers(&self) -> String {
        let servers: Vec<&str> = self.entries().map(|entry| entry.servers.as_str()).collect();
        servers.join(",")
    }

    fn entries(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.others)
    }

    fn draw_order(&self, random: &mut fastrand::Rng) -> Vec<&Self> {
        let (mut order, mut weighted): (Vec<_>, Vec<_>) =
            self.entries().partition(|entry| entry.weight == 0);
        while !weighted.is_empty() {
            let weight = |entry: &&Self| u64::from(entry.weight);
            let mut lot = random.u64(..weighted.iter().map(weight).sum::<u64>());
            let drawn = weighted.iter().position(|entry| {
                lot.checked_sub(weight(entry))
                    .map(|left| lot = left)
                    .is_none()
            });
            order.push(weighted.remove(drawn.expect("the lot is below the sum")));
        }
        order
    }

    /// If it needs TLS and the options have none, the system's authorities are trusted.
    fn options(&self, base: &Options) -> Result<Options, Refusal> {
        let mut options = base.clone().channel(&self.channel);
        if self.cipher.is_some() || self.peer_name.is_some() {
            let mut tls = match options.tls.take() {
                Some(tls) => tls,
                None => Tls::from_files(None, None)?,
            };
            tls = tls.cipher(self.cipher.as_deref().unwrap_or_default());
            if let Some(name) = &self.peer_name {
                tls = tls.peer_name(name)?;
            }
            options.tls = Some(tls);
        }
        Ok(options)
    }
}

fn random_of_this_host() -> fastrand::Rng {
    let mut hasher = DefaultHasher::new();
    gethostname::gethostname().hash(&mut hasher);
    fastrand::Rng::with_seed(hasher.finish())
}

impl Options {
    /// Connects through the first of the endpoint's entries that admits the client. A later reconnect goes only to
    /// the same queue manager, because no other knows what became of the client's calls.
    pub async fn connect_to(&self, endpoint: &Endpoint) -> Result<Client, Error> {
        let mut random = if endpoint.entries().all(|entry| entry.has_affinity) {
            random_of_this_host()
        } else {
            fastrand::Rng::new()
        };
        let mut servers = Vec::new();
        for (index, entry) in endpoint.draw_order(&mut random).into_iter().enumerate() {
            servers.extend(
                Server::list(&entry.servers, &entry.options(self)?).map(|server| Server {
                    qmgr: entry.qmgr.clone(),
                    entry: index,
                    ..server
                }),
            );
        }
        self.connect_to_any(servers).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_without_weight_come_first_and_the_rest_are_drawn_by_weight() {
        let entry = |channel, weight| Endpoint {
            weight,
            ..Endpoint::new(channel, [])
        };
        let table = Endpoint {
            others: vec![entry("FIRST", 0), entry("HEAVY", 9)],
            ..entry("LIGHT", 1)
        };
        let mut random = fastrand::Rng::with_seed(1);
        let mut heavy = 0;
        for _ in 0..1000 {
            let order = table.draw_order(&mut random);
            assert_eq!((order.len(), order[0].channel.as_str()), (3, "FIRST"));
            heavy += u32::from(order[1].channel == "HEAVY");
        }
        assert!((860..940).contains(&heavy), "{heavy}");
    }
}
