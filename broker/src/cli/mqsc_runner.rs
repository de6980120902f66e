//! Sends MQSC statements to the broker, or only checks them, and prints the results in order.

use std::io::{BufRead, BufReader, Read, Write};

use anyhow::{Context, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use keelmq_client::{Client, MqscOutput, Outcome, OutputFormat};
use keelmq_protocol::limits::MAX_SCRIPT;
use tokio::runtime::Runtime;

use super::locate::Target;
use super::mqsc_findings::Findings;
use crate::mqsc::{self, Splitter, Statement};

/// The most statements that are sent without waiting for an answer, so that they share their syncs.
const WINDOW: usize = 256;

/// Runs statements, and counts how they end.
pub struct Runner {
    /// None when only checking.
    broker: Option<(Runtime, Client)>,
    format: OutputFormat,
    /// Whether a script's commands are printed with their answers.
    pub echo: bool,
    /// Statements that have been read, and are not yet sent.
    pending: Vec<Statement>,
    /// The number of statements with each `Outcome`.
    outcomes: [usize; 3],
    findings: Findings,
}

impl Runner {
    /// A runner that only checks statements, until it is connected.
    pub fn new(format: OutputFormat) -> Self {
        Self {
            broker: None,
            format,
            echo: false,
            pending: Vec::new(),
            outcomes: [0; 3],
            findings: Default::default(),
        }
    }

    pub fn connect(&mut self, target: &Target) -> anyhow::Result<()> {
        let runtime = super::common::runtime()?;
        let client = runtime.block_on(target.connect("mqsc"))?;
        self.broker = Some((runtime, client));
        Ok(())
    }

    /// Ends the session, which the broker would otherwise keep for SESSINT.
    pub fn disconnect(&mut self) {
        if let Some((runtime, client)) = self.broker.take() {
            runtime.block_on(super::common::close(&client));
        }
    }

    pub fn has_warnings(&self) -> bool {
        self.findings.has_warnings()
    }

    pub fn count(&self, outcome: Outcome) -> usize {
        self.outcomes[outcome as usize]
    }

    pub fn total(&self) -> usize {
        self.outcomes.iter().sum()
    }

    pub fn run_script(&mut self, mut script: BufReader<impl Read>) -> anyhow::Result<()> {
        let mut splitter = Splitter::new(1);
        for number in 1.. {
            // The next read may block, and the script's writer may be waiting for the answers so
            // far.
            if self.pending.len() >= WINDOW || !script.buffer().contains(&b'\n') {
                self.run_pending()?;
            }
            let mut line = Vec::new();
            let length = (&mut script)
                .take(MAX_SCRIPT.into())
                .read_until(b'\n', &mut line)
                .with_context(|| format!("cannot read line {number}"))?;
            if length == MAX_SCRIPT as usize {
                bail!(
                    "line {number} has more than {MAX_SCRIPT} bytes, so this is not an MQSC script"
                );
            }
            let statements = if length == 0 {
                splitter.finish()
            } else {
                splitter.push_line(&String::from_utf8_lossy(&line))
            };
            if !self.add_until_end(statements) || length == 0 {
                break;
            }
        }
        self.run_pending()
    }

    /// Runs statements up to the first END. Returns false if there was one.
    pub fn run_until_end(&mut self, statements: Vec<Statement>) -> anyhow::Result<bool> {
        let goes_on = self.add_until_end(statements);
        self.run_pending().map(|()| goes_on)
    }

    fn add_until_end(&mut self, statements: Vec<Statement>) -> bool {
        for statement in statements {
            if statement.is_end() {
                return false;
            }
            self.pending.push(statement);
        }
        true
    }

    /// Pipelines the pending statements. The broker still runs them one after another, in order.
    fn run_pending(&mut self) -> anyhow::Result<()> {
        let statements = std::mem::take(&mut self.pending);
        let Some((runtime, client)) = self.broker.take() else {
            return statements
                .iter()
                .try_for_each(|statement| self.report(statement, None));
        };
        let format = self.format;
        let reported = runtime.block_on(async {
            let mut outputs: FuturesOrdered<_> = statements
                .iter()
                .map(|statement| client.mqsc_with(&statement.source, format, statement.first_line))
                .collect();
            for statement in &statements {
                let output = outputs
                    .next()
                    .await
                    .expect("each statement has an output")?;
                self.report(statement, Some(output))?;
            }
            Ok(())
        });
        self.broker = Some((runtime, client));
        reported
    }

    /// Prints what the broker said of a statement, or else what a check finds.
    fn report(&mut self, statement: &Statement, output: Option<MqscOutput>) -> anyhow::Result<()> {
        let (outcome, text) = match output {
            Some(output) => (output.outcome, output.text),
            None => self.check(statement),
        };
        self.outcomes[outcome as usize] += 1;
        let mut out = std::io::stdout().lock();
        for (number, line) in (statement.first_line..)
            .zip(statement.masked().source.lines())
            .filter(|_| self.echo)
        {
            writeln!(out, "{number:>6} : {}", line.replace(char::is_control, " "))?;
        }
        Ok(out.write_all(text.as_bytes())?)
    }

    /// Checks a statement without a broker, and keeps its findings for the summary.
    fn check(&mut self, statement: &Statement) -> (Outcome, String) {
        let report = mqsc::check(statement);
        let line = report
            .location
            .as_ref()
            .map_or(statement.first_line, |location| location.line);
        self.findings.add(line, &report);
        (report.outcome(), report.render(self.format))
    }

    /// Prints the totals in runmqsc's words.
    pub fn summarise(&self) -> anyhow::Result<()> {
        let mut out = std::io::stdout().lock();
        match self.total() {
            0 => writeln!(out, "No MQSC commands read.")?,
            1 => writeln!(out, "One MQSC command read.")?,
            count => writeln!(out, "{count} MQSC commands read.")?,
        }
        match self.count(Outcome::SyntaxError) {
            0 => writeln!(out, "No commands have a syntax error.")?,
            1 => writeln!(out, "One command has a syntax error.")?,
            count => writeln!(out, "{count} commands have a syntax error.")?,
        }
        match self.count(Outcome::Failed) {
            0 if self.broker.is_none() => {}
            0 => writeln!(out, "All valid MQSC commands were processed.")?,
            1 => writeln!(out, "One valid MQSC command could not be processed.")?,
            count => writeln!(out, "{count} valid MQSC commands could not be processed.")?,
        }
        Ok(write!(out, "{}", self.findings)?)
    }

    pub fn qmgr(&self) -> &str {
        self.broker
            .as_ref()
            .map_or("check", |(_, client)| client.qmgr())
    }

    /// The names of the broker's objects, for completion. Errors are ignored here, since the next
    /// command reports them.
    pub fn object_names(&self) -> Vec<String> {
        let of_type = |keyword: &str| -> Option<Vec<String>> {
            let (runtime, client) = self.broker.as_ref()?;
            let output = runtime
                .block_on(client.mqsc_with(&format!("DISPLAY {keyword}(*)"), OutputFormat::Json, 1))
                .ok()?;
            let report: serde_json::Value = serde_json::from_str(&output.text).ok()?;
            Some(
                report["objects"]
                    .as_array()?
                    .iter()
                    .filter_map(|object| Some(object[keyword].as_str()?.to_owned()))
                    .collect(),
            )
        };
        ["queue", "channel", "listener"]
            .into_iter()
            .filter_map(of_type)
            .flatten()
            .collect()
    }
}
