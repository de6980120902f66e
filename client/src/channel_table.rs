//! Reads IBM's client channel definition table, in its JSON form.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use keelmq_protocol::{Quoted, Refusal, decode_text};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Endpoint;
use crate::endpoint::unusable;

const MAX_TABLE: u64 = 16 << 20;

#[derive(Deserialize)]
struct Table {
    channel: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Entry {
    name: String,
    /// One type, or a list of them.
    r#type: Value,
    client_connection: Connections,
    connection_management: Management,
    transmission_security: Security,
    exits: Value,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Connections {
    queue_manager: String,
    connection: Vec<Host>,
}

#[derive(Deserialize)]
struct Host {
    host: String,
    port: Option<u16>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Management {
    client_weight: u32,
    affinity: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Security {
    cipher_specification: String,
    certificate_peer_name: String,
    #[serde(flatten)]
    unused: Map<String, Value>,
}

/// A path stays as it is, and a `file:` URL becomes one.
pub fn path_of(location: &Path) -> Result<PathBuf, Refusal> {
    let text = location.to_str().unwrap_or_default().trim();
    match text.split_once(':') {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("file") => {
            let rest = rest.strip_prefix("//").unwrap_or(rest);
            let path = match rest.split_at_checked("localhost".len()) {
                Some((host, path))
                    if host.eq_ignore_ascii_case("localhost") && path.starts_with('/') =>
                {
                    path
                }
                _ => rest,
            };
            Ok(percent_encoding::percent_decode_str(path)
                .decode_utf8_lossy()
                .as_ref()
                .into())
        }
        Some((scheme, rest))
            if rest.starts_with("//") && scheme.chars().all(|c| c.is_ascii_alphabetic()) =>
        {
            Err(unusable(
                format_args!("The table's {scheme} URL"),
                "only a file is read. Download the table first",
            ))
        }
        _ => Ok(location.to_owned()),
    }
}

pub fn read(path: &Path, qmgr: Option<&str>) -> Result<Endpoint, Refusal> {
    let failed = |why: String| unusable(path.display(), why);
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| decode_text(file).take(MAX_TABLE).read_to_end(&mut text))
        .map_err(|error| failed(error.to_string()))?;
    let table: Table = serde_json::from_slice(&text).map_err(|error| {
        failed(format!(
            "{error}. It must be the JSON form of the table, and not the binary one"
        ))
    })?;
    let entries: Vec<Entry> = table
        .channel
        .into_iter()
        .filter(Entry::is_for_clients)
        .collect();
    let has_blank = entries.iter().any(|entry| entry.qmgr().is_empty());
    let wanted = match (qmgr, entries.first()) {
        (Some(name), _) => name.strip_prefix('*').unwrap_or(name),
        (None, Some(first)) if !has_blank => first.qmgr(),
        (None, _) => "",
    };
    let required = qmgr.filter(|name| !name.is_empty() && !name.starts_with('*'));
    let mut endpoints: Vec<Endpoint> = Vec::new();
    let chosen = || entries.iter().filter(|entry| entry.qmgr() == wanted);
    // An entry with an exit is an error only if there is no other.
    let has_plain = chosen().any(|entry| !names_an_exit(&entry.exits));
    for entry in chosen().filter(|entry| !(has_plain && names_an_exit(&entry.exits))) {
        let endpoint = entry.to_endpoint(required).map_err(failed)?;
        match endpoints.last_mut() {
            Some(last) if endpoint.weight == 0 && differs_only_in_servers(last, &endpoint) => {
                last.servers = format!("{},{}", last.servers, endpoint.servers);
            }
            _ => endpoints.push(endpoint),
        }
    }
    if endpoints.is_empty() {
        let name = if wanted.is_empty() {
            "a blank queue manager"
        } else {
            wanted
        };
        return Err(failed(format!("it has no clientConnection for {name}")));
    }
    let first = endpoints.remove(0);
    Ok(Endpoint {
        others: endpoints,
        ..first
    })
}

fn differs_only_in_servers(first: &Endpoint, second: &Endpoint) -> bool {
    *first
        == Endpoint {
            servers: first.servers.clone(),
            ..second.clone()
        }
}

impl Entry {
    fn is_for_clients(&self) -> bool {
        let types = self
            .r#type
            .as_array()
            .map_or(std::slice::from_ref(&self.r#type), Vec::as_slice);
        types
            .iter()
            .filter_map(Value::as_str)
            .any(|name| name.eq_ignore_ascii_case("clientConnection"))
    }

    fn qmgr(&self) -> &str {
        self.client_connection.queue_manager.trim()
    }

    fn to_endpoint(&self, qmgr: Option<&str>) -> Result<Endpoint, String> {
        let channel = Quoted(self.name.trim());
        let security = &self.transmission_security;
        // Other keys are ignored. A misspelling of these two would silently turn a check off.
        let is_misspelled = |key: &&String| {
            ["ciph", "peer"]
                .iter()
                .any(|part| key.to_ascii_lowercase().contains(part))
        };
        if let Some(key) = security.unused.keys().find(is_misspelled) {
            return Err(format!(
                "channel {channel} has the unknown field {}. Write cipherSpecification or certificatePeerName",
                Quoted(key)
            ));
        }
        if names_an_exit(&self.exits) {
            return Err(format!(
                "channel {channel} has an exit, and keelmq runs none"
            ));
        }
        let hosts = &self.client_connection.connection;
        if hosts.is_empty() {
            return Err(format!("channel {channel} has no connection"));
        }
        let addresses = hosts
            .iter()
            .map(|Host { host, port }| (host.trim().to_owned(), port.unwrap_or(1414)));
        let unless_blank =
            |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
        Ok(Endpoint {
            cipher: unless_blank(&security.cipher_specification),
            peer_name: unless_blank(&security.certificate_peer_name),
            qmgr: qmgr.map(str::to_owned),
            weight: self.connection_management.client_weight,
            has_affinity: !self
                .connection_management
                .affinity
                .eq_ignore_ascii_case("none"),
            ..Endpoint::new(self.name.trim(), addresses)
        })
    }
}

fn names_an_exit(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(names_an_exit),
        Value::Object(fields) => fields.iter().any(|(key, value)| {
            if key == "name" {
                value.as_str().is_some_and(|name| !name.trim().is_empty())
            } else {
                names_an_exit(value)
            }
        }),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_file_url_gives_its_path() {
        for url in [
            "/a b/t.json",
            "file:/a%20b/t.json",
            "file:///a b/t.json",
            "FILE://localhost/a%20b/t.json",
        ] {
            assert_eq!(
                path_of(Path::new(url)).unwrap(),
                Path::new("/a b/t.json"),
                "{url}"
            );
        }
        assert!(
            path_of(Path::new("https://user:secret@host/t.json"))
                .is_err_and(|why| !why.text.contains("secret"))
        );
    }
}
