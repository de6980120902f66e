//! What a command answers, as text in runmqsc's layout or as JSON.

use std::fmt::Write;

use keelmq_protocol::{Outcome, OutputFormat, Reason, Refusal};
use serde_json::{Map, json};

use super::lexer::SyntaxError;
use super::script::Statement;
use crate::objects::Value;

/// Two columns of this width follow an indent of three.
const COLUMN: usize = 40;
/// The most characters of its line that an error shows on each side of its position.
const EXCERPT: usize = 70;

/// One object's attributes.
pub type Row = Vec<(&'static str, Value)>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Location {
    pub line: u32,
    pub column: usize,
    text: String,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    /// The id that runmqsc gives the same message, for scripts that look for it.
    pub(super) id: Option<&'static str>,
    pub message: String,
    pub reason: Option<Reason>,
    pub location: Option<Location>,
    pub notes: Vec<String>,
    /// What is not built, or not safe.
    pub warnings: Vec<String>,
    /// The attributes that the command set and that have no effect. One of the notes names them too.
    pub without_effect: Vec<&'static str>,
    pub(super) rows: Vec<Row>,
}

impl Report {
    pub fn done(id: &'static str, message: impl Into<String>, notes: Vec<String>) -> Self {
        Self {
            id: Some(id).filter(|id| !id.is_empty()),
            message: message.into(),
            reason: None,
            location: None,
            notes,
            warnings: Vec::new(),
            without_effect: Vec::new(),
            rows: Vec::new(),
        }
    }

    /// For a command that was checked and not run.
    pub fn valid() -> Self {
        Self::said("The command is valid.")
    }

    /// A success with no message id, for a command that runmqsc lacks.
    pub fn said(message: impl Into<String>) -> Self {
        Self::done("", message, Vec::new())
    }

    pub fn refused(Refusal { reason, text, .. }: Refusal) -> Self {
        let id = match reason {
            Reason::UNKNOWN_OBJECT_NAME => Some("AMQ8147E"),
            Reason::OBJECT_ALREADY_EXISTS => Some("AMQ8150E"),
            Reason::COMMAND_SYNTAX => Some("AMQ8405I"),
            _ => None,
        };
        Self {
            id,
            message: text,
            reason: Some(reason),
            location: None,
            notes: Vec::new(),
            warnings: Vec::new(),
            without_effect: Vec::new(),
            rows: Vec::new(),
        }
    }

    pub(super) fn syntax_error(statement: &Statement, error: SyntaxError) -> Self {
        let statement = statement.masked();
        let (line, column, text) = statement.locate(error.at);
        let location = Some(Location {
            line,
            column,
            text: text.to_owned(),
        });
        Self {
            location,
            ..Self::refused(Refusal::new(Reason::COMMAND_SYNTAX, error.text))
        }
    }

    pub fn outcome(&self) -> Outcome {
        match self.reason {
            None => Outcome::Done,
            Some(Reason::COMMAND_SYNTAX) => Outcome::SyntaxError,
            Some(_) => Outcome::Failed,
        }
    }

    /// The report in the given format. It ends with a newline.
    pub fn render(&self, format: OutputFormat) -> String {
        match format {
            OutputFormat::Text => self.to_string(),
            OutputFormat::Json => format!("{}\n", self.to_json()),
        }
    }

    fn to_json(&self) -> serde_json::Value {
        let object = |row: &Row| -> Map<_, _> {
            let value = |value: &Value| match value {
                Value::Number(number) => json!(number),
                Value::Text(text) => json!(text),
                Value::Time(millis) => json!(*millis as f64 / 1000.0),
                Value::Flag(on) => json!(on),
            };
            row.iter()
                .map(|(name, found)| (name.to_ascii_lowercase(), value(found)))
                .collect()
        };
        let mut report = json!({ "ok": self.reason.is_none(), "message": self.message });
        if let Some(reason) = self.reason {
            report["reason"] = json!(reason.0);
            report["reason_name"] = json!(reason.name());
        }
        if let Some(location) = &self.location {
            report["line"] = json!(location.line);
            report["column"] = json!(location.column);
        }
        report["notes"] = json!(self.notes);
        if !self.warnings.is_empty() {
            report["warnings"] = json!(self.warnings);
        }
        report["objects"] = self.rows.iter().map(object).collect();
        report
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let id = self.id.map(|id| format!("{id}: ")).unwrap_or_default();
        match (&self.location, self.reason) {
            (Some(Location { line, column, text }), _) => {
                let skipped = column.saturating_sub(EXCERPT);
                let excerpt = text
                    .chars()
                    .skip(skipped)
                    .take(2 * EXCERPT)
                    .map(|c| if c.is_control() { ' ' } else { c });
                writeln!(
                    f,
                    "{id}Syntax error at line {line}, column {column}: {}",
                    self.message
                )?;
                writeln!(
                    f,
                    "   {}\n   {:>width$}",
                    excerpt.collect::<String>(),
                    '^',
                    width = column - skipped
                )?;
            }
            (None, Some(reason)) => writeln!(f, "{id}{reason}: {}", self.message)?,
            (None, None) if self.rows.is_empty() => writeln!(f, "{id}{}", self.message)?,
            (None, None) => {}
        }
        for row in &self.rows {
            writeln!(f, "{id}{}", self.message)?;
            write_columns(f, row)?;
        }
        for warning in &self.warnings {
            writeln!(f, "Warning: {warning}")?;
        }
        for note in &self.notes {
            writeln!(f, "Note: {note}")?;
        }
        Ok(())
    }
}

fn write_columns(out: &mut impl Write, row: &Row) -> std::fmt::Result {
    let items = row.iter().map(|(name, value)| match value {
        Value::Flag(true) => (*name).to_owned(),
        Value::Flag(false) => format!("NO{name}"),
        Value::Text(text) if text.is_empty() => format!("{name}( )"),
        value => format!("{name}({value})"),
    });
    let fits = |item: &String| item.chars().count() < COLUMN;
    let mut items = items.peekable();
    while let Some(left) = items.next() {
        match items.next_if(|right| fits(&left) && fits(right)) {
            Some(right) => writeln!(out, "   {left:COLUMN$}{right}")?,
            None => writeln!(out, "   {left}")?,
        }
    }
    Ok(())
}
