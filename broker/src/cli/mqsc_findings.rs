//! The summary that ends `keelmq mqsc --check`.

use std::collections::BTreeMap;
use std::fmt;

use crate::mqsc::Report;

/// The most line numbers that are shown for one finding.
const SHOWN_LINES: usize = 5;

/// The lines of each distinct finding.
type Grouped = BTreeMap<String, Vec<u32>>;

#[derive(Default)]
pub struct Findings {
    errors: Vec<(u32, String)>,
    warnings: Grouped,
    /// These are grouped by attribute, since a dump sets the same ones on every object.
    notes: Grouped,
}

impl Findings {
    pub fn add(&mut self, line: u32, report: &Report) {
        if report.reason.is_some() {
            self.errors.push((line, report.message.clone()));
        }
        for warning in &report.warnings {
            self.warnings.entry(warning.clone()).or_default().push(line);
        }
        let notes = match &report.without_effect[..] {
            [] => report.notes.clone(),
            attributes => attributes.iter().map(ToString::to_string).collect(),
        };
        for note in notes {
            self.notes.entry(note).or_default().push(line);
        }
    }

    pub fn has_warnings(&self) -> bool {
        !self.warnings.is_empty()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.errors.is_empty() {
            writeln!(f, "\nErrors: {}", self.errors.len())?;
        }
        for (line, text) in &self.errors {
            writeln!(f, "  line {line}: {text}")?;
        }
        write_grouped(f, "Not built, or not safe", &self.warnings)?;
        write_grouped(f, "Stored, with no effect", &self.notes)
    }
}

fn write_grouped(f: &mut fmt::Formatter<'_>, heading: &str, findings: &Grouped) -> fmt::Result {
    if !findings.is_empty() {
        writeln!(f, "\n{heading}: {}", findings.len())?;
    }
    let mut findings: Vec<_> = findings.iter().collect();
    findings.sort_by_key(|(_, lines)| lines[0]);
    for (text, lines) in findings {
        let shown: Vec<String> = lines.iter().take(SHOWN_LINES).map(u32::to_string).collect();
        let noun = if lines.len() == 1 { "line" } else { "lines" };
        write!(f, "  {noun} {}", shown.join(", "))?;
        if lines.len() > SHOWN_LINES {
            write!(f, " and {} more", lines.len() - SHOWN_LINES)?;
        }
        writeln!(f, ": {text}")?;
    }
    Ok(())
}
