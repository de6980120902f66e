//! The settings of `keelmq serve`. Each is a flag, a variable of the environment, and a key of the configuration file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use clap::builder::BoolishValueParser;
use keelmq_storage::SegmentSize;
use serde::{Deserialize, Deserializer};

use super::common::{parse_duration, parse_size};

const MAX_FILE: u64 = 1 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The queue manager's name [default: the name in the data folder, or QM1]
    #[arg(long, env = "KEELMQ_NAME")]
    pub name: Option<String>,
    /// The folder for the log and the socket [default: ~/.local/state/keelmq/NAME]
    #[arg(long, env = "KEELMQ_DATA", value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// The TCP address. Port 0 takes a free one [default: 127.0.0.1:1414]
    #[arg(long, env = "KEELMQ_LISTEN", value_name = "ADDR")]
    pub listen: Option<String>,
    /// The Unix socket [default: keelmq.sock in the data folder]
    #[arg(long, env = "KEELMQ_SOCKET", value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The address for REST, metrics and the console, such as 127.0.0.1:9443 [default: none]
    #[arg(long, env = "KEELMQ_HTTP", value_name = "ADDR")]
    pub http: Option<String>,
    /// A host name by which HTTP may be called without TLS. May be repeated
    #[arg(
        long,
        env = "KEELMQ_HTTP_HOST",
        value_name = "NAME",
        value_delimiter = ','
    )]
    pub http_host: Vec<String>,
    /// Take HTTP passwords from other hosts without TLS
    #[arg(long, env = "KEELMQ_HTTP_CLEAR_PASSWORDS", value_parser = BoolishValueParser::new(), value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub http_clear_passwords: Option<bool>,
    /// A file of MQSC to run at every start, or a folder of *.mqsc files. An object that exists is no error
    #[arg(long, env = "KEELMQ_MQSC", value_name = "PATH")]
    pub mqsc: Vec<PathBuf>,
    /// A file that holds the password of the administrator `admin`. Every start sets it. This user may log in over TCP
    #[arg(long, env = "KEELMQ_ADMIN_PASSWORD_FILE", value_name = "FILE")]
    pub admin_password_file: Option<PathBuf>,
    /// The size of the log's files, for a new data folder [default: 16MB]
    #[arg(long, env = "KEELMQ_SEGMENT_SIZE", value_name = "SIZE", value_parser = segment_size)]
    #[serde(deserialize_with = "segment_size_in_file")]
    pub segment_size: Option<SegmentSize>,
    /// While another broker has the data folder, wait, and then take over
    #[arg(long, env = "KEELMQ_STANDBY", value_parser = BoolishValueParser::new(), value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub standby: Option<bool>,
    /// In a group: this member's name [default: the host's name]
    #[arg(long, env = "KEELMQ_MEMBER", value_name = "NAME")]
    pub member: Option<String>,
    /// The three or five members of a group, each with the address at which the others reach it
    #[arg(
        long,
        env = "KEELMQ_MEMBERS",
        value_name = "NAME=HOST:PORT",
        value_delimiter = ','
    )]
    pub members: Vec<String>,
    /// In a group: the file that `keelmq group key` has made
    #[arg(long, env = "KEELMQ_GROUP_KEY", value_name = "FILE")]
    pub group_key: Option<PathBuf>,
    /// In a group: where to listen for the other members [default: by this member's entry in --members]
    #[arg(long, env = "KEELMQ_GROUP_LISTEN", value_name = "ADDR")]
    pub group_listen: Option<String>,
    /// In a group: how long a leader may be silent before another is elected [default: 2s]
    #[arg(long, env = "KEELMQ_FAILOVER_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    #[serde(deserialize_with = "duration_in_file")]
    pub failover_timeout: Option<Duration>,
    /// How to write the broker's own log [default: text]
    #[arg(
        long,
        env = "KEELMQ_LOG_FORMAT",
        value_name = "FORMAT",
        ignore_case = true
    )]
    pub log_format: Option<LogFormat>,
}

fn segment_size(text: &str) -> Result<SegmentSize, &'static str> {
    SegmentSize::new(parse_size(text)?)
        .ok_or("write a whole number of megabytes, from 1MB to 256MB")
}

fn segment_size_in_file<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<SegmentSize>, D::Error> {
    segment_size(&String::deserialize(from)?)
        .map(Some)
        .map_err(serde::de::Error::custom)
}

fn duration_in_file<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&String::deserialize(from)?)
        .map(Some)
        .map_err(serde::de::Error::custom)
}

impl Settings {
    pub fn is_standby(&self) -> bool {
        self.standby == Some(true)
    }

    pub fn allows_clear_passwords(&self) -> bool {
        self.http_clear_passwords == Some(true)
    }

    /// Fills in from the configuration file what no flag or variable has set. Relative paths in the file are
    /// resolved against the file's own folder.
    pub fn over_file(self, path: &Path) -> anyhow::Result<Self> {
        let text = crate::text_file::read(path, MAX_FILE)?;
        let is_garbled = |line: &str| {
            line.split('#')
                .next()
                .is_some_and(|code| code.contains(char::REPLACEMENT_CHARACTER))
        };
        if let Some(index) = text.lines().position(is_garbled) {
            bail!(
                "line {} of {} is not UTF-8 text. Save the file as UTF-8",
                index + 1,
                path.display()
            );
        }
        let file: Self =
            toml::from_str(&text).with_context(|| format!("cannot use {}", path.display()))?;
        let beside = |relative: PathBuf| path.parent().unwrap_or(path).join(relative);
        Ok(Self {
            name: self.name.or(file.name),
            data: self.data.or(file.data.map(beside)),
            listen: self.listen.or(file.listen),
            socket: self.socket.or(file.socket.map(beside)),
            http: self.http.or(file.http),
            http_host: [file.http_host, self.http_host].concat(),
            http_clear_passwords: self.http_clear_passwords.or(file.http_clear_passwords),
            mqsc: file.mqsc.into_iter().map(beside).chain(self.mqsc).collect(),
            admin_password_file: self
                .admin_password_file
                .or(file.admin_password_file.map(beside)),
            segment_size: self.segment_size.or(file.segment_size),
            standby: self.standby.or(file.standby),
            member: self.member.or(file.member),
            members: if self.members.is_empty() {
                file.members
            } else {
                self.members
            },
            group_key: self.group_key.or(file.group_key.map(beside)),
            group_listen: self.group_listen.or(file.group_listen),
            failover_timeout: self.failover_timeout.or(file.failover_timeout),
            log_format: self.log_format.or(file.log_format),
        })
    }
}
