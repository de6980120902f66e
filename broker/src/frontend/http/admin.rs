//! IBM's MQSC endpoint.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Path;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use keelmq_protocol::limits::MAX_SCRIPT;
use keelmq_protocol::{OutputFormat, Quoted, Reason};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::failure::Failure;
use super::headers::Version;
use super::requester::Requester;
use super::site::{Site, SiteState};
use crate::frontend::admin::commands::ScriptOutput;
use crate::mqsc::is_shown_by_ibm;

const COMMAND_FAILED: u16 = 3008;
/// These take no value in MQSC, and "yes" or "no" in JSON. "no" leaves one out.
const SWITCHES: [&str; 10] = [
    "replace",
    "noreplace",
    "purge",
    "nopurge",
    "force",
    "all",
    "current",
    "saved",
    "short",
    "monitor",
];
/// IBM MQ's flags. Its JSON has `"share": "yes"` for one that is on, and `"noshare": "yes"` for one that is off.
const FLAGS: [&str; 3] = ["share", "trigger", "hardenbo"];
/// Among the response parameters, this asks for all of keelmq's own keys.
const OWN_KEYS: &str = "keelmq";
/// These take a keyword, which must have no quotes.
const KEYWORDS: [&str; 8] = [
    "chltype", "type", "action", "match", "mode", "status", "ignstate", "opentype",
];
/// A line that starts with one of these belongs to the message before it.
const CONTINUATIONS: [&str; 3] = [" ", "Note: ", "Warning: "];

#[derive(Deserialize)]
#[serde(tag = "type", deny_unknown_fields)]
enum Call {
    #[serde(rename = "runCommand")]
    Text { parameters: Script },
    #[serde(rename = "runCommandJSON")]
    Json(JsonCommand),
}

#[derive(Deserialize)]
struct Script {
    command: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct JsonCommand {
    command: String,
    qualifier: String,
    name: Option<String>,
    #[serde(default)]
    parameters: Map<String, Value>,
    #[serde(default)]
    response_parameters: Vec<String>,
}

pub async fn mqsc(
    site: SiteState,
    Path((_, qmgr)): Path<(Version, String)>,
    requester: Requester,
    body: Body,
) -> Result<Response, Failure> {
    requester.check_qmgr(&qmgr)?;
    let (body, _) = site.read_body(body, MAX_SCRIPT).await?;
    let call = serde_json::from_slice(&body).map_err(|error| {
        Failure::bad_request(format!("The body is not a valid command: {error}."))
    })?;
    Ok(match call {
        Call::Text { parameters } => {
            let output = run(&site, requester, parameters.command, OutputFormat::Text).await?;
            response_of(text_items(output))
        }
        Call::Json(command) => {
            let output = run(&site, requester, command.to_mqsc()?, OutputFormat::Json).await?;
            response_of(json_items(&command, output)?)
        }
    })
}

/// Each item becomes text at once. As trees of values, the items of a long script would take ten times the memory.
fn response_of(items: impl IntoIterator<Item = Item>) -> Response {
    let mut text = String::from(r#"{"commandResponse":["#);
    let mut has_failed = false;
    for (index, item) in items.into_iter().enumerate() {
        has_failed |= item.reason.is_some();
        if index > 0 {
            text.push(',');
        }
        text += &item.into_json().to_string();
    }
    text += &format!(
        r#"],"overallCompletionCode":{},"overallReasonCode":{}}}"#,
        completion_code(has_failed),
        if has_failed { COMMAND_FAILED } else { 0 }
    );
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

async fn run(
    site: &Site,
    mut requester: Requester,
    script: String,
    format: OutputFormat,
) -> Result<ScriptOutput, Failure> {
    let commands = Arc::clone(&site.commands);
    let caller = requester.caller().clone();
    let script = (script.len() <= MAX_SCRIPT as usize).then(|| script.into());
    let running = async move {
        commands
            .run_script(caller.engine(), caller.peer(), script, format, 1)
            .await
    };
    requester.run_durably(running).await
}

fn completion_code(has_failed: bool) -> u8 {
    if has_failed { 2 } else { 0 }
}

/// One entry of `commandResponse`.
struct Item {
    reason: Option<Reason>,
    key: &'static str,
    content: Value,
}

impl Item {
    fn into_json(self) -> Value {
        json!({
            "completionCode": completion_code(self.reason.is_some()),
            "reasonCode": self.reason.map_or(0, |reason| reason.0),
            self.key: self.content,
        })
    }
}

/// One item for each message of the output, and so for each object that is displayed.
fn text_items(output: ScriptOutput) -> impl Iterator<Item = Item> {
    output.0.into_iter().flat_map(|command| {
        // A failure is stated by the command's first message.
        let mut reason = command.reason;
        let messages = split_into_messages(&command.text).into_iter();
        messages.map(move |message| Item {
            reason: reason.take(),
            key: "text",
            content: json!([message]),
        })
    })
}

fn split_into_messages(text: &str) -> Vec<String> {
    let mut messages = Vec::<String>::new();
    for line in text.lines() {
        let continues = CONTINUATIONS.iter().any(|start| line.starts_with(start));
        match messages.last_mut() {
            Some(message) if continues => *message += &format!("\n{line}"),
            _ => messages.push(line.to_owned()),
        }
    }
    messages
}

/// One item for each object that is displayed, or else one with the command's message.
fn json_items(asked: &JsonCommand, output: ScriptOutput) -> Result<Vec<Item>, Failure> {
    let [command] = &output.0[..] else {
        return Err(Failure::bad_request("That is not one command."));
    };
    let mut report: Value =
        serde_json::from_str(&command.text).map_err(|_| Failure::unexpected_answer())?;
    let is_display =
        command.reason.is_none() && asked.command.to_ascii_lowercase().starts_with("dis");
    if let Value::Array(objects) = report["objects"].take()
        && (is_display || !objects.is_empty())
    {
        let item = |content| Item {
            reason: None,
            key: "parameters",
            content: asked.in_ibms_form(content),
        };
        return Ok(objects.into_iter().map(item).collect());
    }
    let mut lines = vec![report["message"].take()];
    for key in ["warnings", "notes"] {
        if let Value::Array(remarks) = report[key].take() {
            lines.extend(remarks);
        }
    }
    Ok(vec![Item {
        reason: command.reason,
        key: "message",
        content: lines.into(),
    }])
}

impl JsonCommand {
    /// IBM's clients refuse a key that they do not know, so keelmq's own come only if they were asked for.
    fn in_ibms_form(&self, object: Value) -> Value {
        let Value::Object(fields) = object else {
            return object;
        };
        let qualifier = self.qualifier.to_ascii_uppercase();
        let is_wanted = |key: &str| {
            is_shown_by_ibm(&qualifier, &key.to_ascii_uppercase())
                || self.response_parameters.iter().any(|asked| {
                    asked.eq_ignore_ascii_case(key) || asked.eq_ignore_ascii_case(OWN_KEYS)
                })
        };
        let convert = |(key, value): (String, Value)| match value {
            Value::Bool(false) if FLAGS.contains(&key.as_str()) => {
                (format!("no{key}"), json!("yes"))
            }
            Value::Bool(true) if FLAGS.contains(&key.as_str()) => (key, json!("yes")),
            Value::String(names) if key == "names" => (
                key,
                names.split(',').filter(|name| !name.is_empty()).collect(),
            ),
            value => (key, value),
        };
        fields
            .into_iter()
            .filter(|(key, _)| is_wanted(key))
            .map(convert)
            .collect()
    }

    /// Every keyword is checked and every value is quoted, so no input can add to the command.
    fn to_mqsc(&self) -> Result<String, Failure> {
        let name = self.name.as_deref().map(quoted).transpose()?;
        let mut words = vec![keyword(&self.command)?, keyword(&self.qualifier)?];
        if let Some(name) = name {
            words[1] += &format!("({name})");
        }
        for (key, value) in &self.parameters {
            words.push(parameter(key, value)?);
        }
        let is_own = |key: &String| key.eq_ignore_ascii_case(OWN_KEYS);
        for key in self.response_parameters.iter().filter(|key| !is_own(key)) {
            words.push(keyword(key)?);
        }
        Ok(words.join(" "))
    }
}

fn keyword(text: &str) -> Result<String, Failure> {
    if text.is_empty()
        || !text
            .chars()
            .all(|character| character.is_ascii_alphanumeric())
    {
        return Err(Failure::bad_request(format!(
            "{} is not a keyword.",
            Quoted(text)
        )));
    }
    Ok(text.to_owned())
}

/// An empty text becomes one blank, as MQSC writes it.
fn quoted(text: &str) -> Result<String, Failure> {
    if text.contains(char::is_control) {
        return Err(Failure::bad_request(format!(
            "{} holds a control character.",
            Quoted(text)
        )));
    }
    Ok(format!("'{:1}'", text.replace('\'', "''")))
}

fn text_of(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

fn parameter(key: &str, value: &Value) -> Result<String, Failure> {
    let key = keyword(key)?.to_ascii_lowercase();
    let is_on = value == true || text_of(value).eq_ignore_ascii_case("yes");
    if SWITCHES.contains(&key.as_str()) {
        return Ok(if is_on { key } else { String::new() });
    }
    let flag = key.strip_prefix("no").unwrap_or(&key);
    let is_off = value == false || text_of(value).eq_ignore_ascii_case("no");
    if FLAGS.contains(&flag) && (is_on || is_off) {
        let prefix = if is_on == (flag == key) { "" } else { "no" };
        return Ok(format!("{prefix}{flag}"));
    }
    let values = match value {
        _ if KEYWORDS.contains(&key.as_str()) => keyword(&text_of(value))?,
        Value::String(text) if key == "where" => condition(text)?,
        Value::Array(items) => {
            let items: Result<Vec<_>, _> =
                items.iter().map(|item| quoted(&text_of(item))).collect();
            items?.join(",")
        }
        _ => quoted(&text_of(value))?,
    };
    Ok(format!("{key}({values})"))
}

fn condition(text: &str) -> Result<String, Failure> {
    let [name, operator, wanted] = text.splitn(3, ' ').collect::<Vec<_>>()[..] else {
        return Err(Failure::bad_request(
            "A condition has an attribute, an operator and a value.",
        ));
    };
    Ok(format!(
        "{} {} {}",
        keyword(name)?,
        keyword(operator)?,
        quoted(wanted.trim_matches('\''))?
    ))
}
