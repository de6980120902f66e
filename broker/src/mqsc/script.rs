//! Splits a script into statements: comments, continuation marks and semicolons.

/// The longest statement with its continuation lines and comments, in bytes.
pub const MAX_STATEMENT: usize = 32 << 10;

/// A statement that starts further along its line counts its columns from its own start. Otherwise a line of many short
/// statements would take memory with the square of its length.
const MAX_INDENT: usize = 256;

pub const SECRET_KEYWORDS: [&str; 7] = [
    "PASSWORD", "LDAPPWD", "KEYRPWD", "INITKEY", "SSLCRYP", "SSLKEYP", "PWDHASH",
];

/// One command's text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Statement {
    /// As it was written, with its first column kept up to [`MAX_INDENT`]. Splitting it again gives the same statement.
    pub source: String,
    pub first_line: u32,
    /// Without comments and continuation marks.
    pub(super) text: String,
    /// The offset in `source` of each byte of `text`.
    origins: Vec<usize>,
}

impl Statement {
    /// The line and column of a byte of the text, from 1, and that line as it was written.
    pub(super) fn locate(&self, offset: usize) -> (u32, usize, &str) {
        let at = self
            .origins
            .get(offset)
            .copied()
            .unwrap_or(self.source.len());
        let line_start = self.source[..at]
            .rfind('\n')
            .map_or(0, |newline| newline + 1);
        let line = self
            .first_line
            .saturating_add(self.source[..at].matches('\n').count() as u32);
        (
            line,
            self.source[line_start..at].chars().count() + 1,
            self.source[line_start..].lines().next().unwrap_or(""),
        )
    }

    /// A copy with `*` for each byte of a password, so that it can be shown or logged. The
    /// statement need not be valid.
    pub fn masked(&self) -> Self {
        let capitals = self.text.to_ascii_uppercase();
        // Whether a value has reached each byte outside quotes, and inside them. A value that reaches it in the same way
        // has the same end, so no byte is read more than twice.
        let mut reached = vec![[false; 2]; self.text.len()];
        for (at, keyword) in SECRET_KEYWORDS
            .iter()
            .flat_map(|keyword| capitals.match_indices(keyword))
        {
            let after = &self.text[at + keyword.len()..];
            let Some(value) = after.trim_start().strip_prefix('(') else {
                continue;
            };
            let start = self.text.len() - value.len();
            let mut is_quoted = false;
            for (byte, reached) in value.bytes().zip(&mut reached[start..]) {
                is_quoted ^= byte == b'\'';
                let is_end = !is_quoted && byte == b')';
                if is_end || std::mem::replace(&mut reached[usize::from(is_quoted)], true) {
                    break;
                }
            }
        }
        let mut text = self.text.clone().into_bytes();
        let mut source = self.source.clone().into_bytes();
        for at in (0..reached.len()).filter(|at| reached[*at].contains(&true)) {
            text[at] = b'*';
            source[self.origins[at]] = b'*';
        }
        let [text, source] = [text, source]
            .map(|bytes| String::from_utf8(bytes).expect("whole characters are replaced"));
        Self {
            text,
            source,
            ..self.clone()
        }
    }

    pub fn masked_text(&self) -> String {
        self.masked().text
    }

    pub(super) fn is_too_long(&self) -> bool {
        self.source.len() > MAX_STATEMENT
    }

    /// END, EXIT and QUIT stop a script.
    pub fn is_end(&self) -> bool {
        ["END", "EXIT", "QUIT"]
            .iter()
            .any(|word| self.text.eq_ignore_ascii_case(word))
    }
}

/// Takes lines one at a time, so that a prompt and a file share it.
#[derive(Debug)]
pub struct Splitter {
    next_line: u32,
    /// The lines of the statement that is being continued.
    open: Option<Statement>,
    /// After `+` the next line resumes at its first non-blank, and after `-` at its first column.
    skip_blanks: bool,
}

impl Splitter {
    pub fn new(first_line: u32) -> Self {
        Self {
            next_line: first_line,
            open: None,
            skip_blanks: true,
        }
    }

    pub fn is_continuing(&self) -> bool {
        self.open.is_some()
    }

    /// The text of the statement that is being continued.
    pub fn so_far(&self) -> &str {
        self.open.as_ref().map_or("", |open| &open.text)
    }

    /// Returns the statements that this line completes.
    pub fn push_line(&mut self, line: &str) -> Vec<Statement> {
        // A bare CR also ends a line. Otherwise a file with only CRs that begins with a comment
        // would be read as one comment.
        line.trim_end()
            .split('\r')
            .flat_map(|line| self.push_one_line(line))
            .collect()
    }

    fn push_one_line(&mut self, line: &str) -> Vec<Statement> {
        let line = line.trim_start_matches('\u{feff}').trim_end();
        let first_line = self.next_line;
        self.next_line = self.next_line.saturating_add(1);
        let is_comment = if self.open.is_some() {
            line.is_empty() || line.starts_with('*')
        } else {
            line.trim_start().starts_with('*')
        };
        if is_comment && self.open.is_none() {
            return Vec::new();
        }
        let open = self.open.get_or_insert_with(|| Statement {
            source: String::new(),
            first_line,
            text: String::new(),
            origins: Vec::new(),
        });
        let continues = line.ends_with(['+', '-']);
        if !open.is_too_long() {
            let line = &line[..line.ceil_char_boundary(MAX_STATEMENT + 1)];
            let end = if continues && line.ends_with(['+', '-']) {
                line.len() - 1
            } else {
                line.len()
            };
            let start = if self.skip_blanks {
                line.len() - line.trim_start().len()
            } else {
                0
            }
            .min(end);
            if !is_comment {
                open.text.push_str(&line[start..end]);
                open.origins
                    .extend(open.source.len() + start..open.source.len() + end);
            }
            open.source.push_str(line);
            open.source.push('\n');
        }
        if is_comment {
            return Vec::new();
        }
        self.skip_blanks = !line.ends_with('-');
        if continues { Vec::new() } else { self.finish() }
    }

    /// Ends the input, and returns the statements that its last line left open.
    pub fn finish(&mut self) -> Vec<Statement> {
        self.skip_blanks = true;
        let Some(whole) = self.open.take() else {
            return Vec::new();
        };
        if whole.is_too_long() {
            return vec![whole];
        }
        let mut statements = Vec::new();
        let mut start = 0;
        let mut quoted = false;
        let mut cursor = Cursor::at_start_of(&whole);
        for (at, byte) in whole.text.bytes().enumerate() {
            quoted ^= byte == b'\'';
            if byte == b';' && !quoted {
                statements.extend(part(&whole, &mut cursor, start, at));
                start = at + 1;
                if whole.text[start..].trim_start().starts_with('*') {
                    return statements;
                }
            }
        }
        statements.extend(part(&whole, &mut cursor, start, whole.text.len()));
        statements
    }
}

/// A place in a statement's source. It only moves forward, so each character is counted once.
struct Cursor {
    offset: usize,
    line: u32,
    /// The characters before it on its line.
    indent: usize,
}

impl Cursor {
    fn at_start_of(whole: &Statement) -> Self {
        Self {
            offset: 0,
            line: whole.first_line,
            indent: 0,
        }
    }

    fn advance_to(&mut self, offset: usize, source: &str) {
        for character in source[self.offset..offset].chars() {
            if character == '\n' {
                self.line = self.line.saturating_add(1);
                self.indent = 0;
            } else {
                self.indent += 1;
            }
        }
        self.offset = offset;
    }
}

/// The statement between two offsets of the text, unless it is blank.
fn part(whole: &Statement, cursor: &mut Cursor, start: usize, end: usize) -> Option<Statement> {
    let text = whole.text[start..end].trim();
    let start = end - whole.text[start..end].trim_start().len();
    let origins = &whole.origins[start..start + text.len()];
    let from = *origins.first()?;
    let to = origins.last()? + 1;
    cursor.advance_to(from, &whole.source);
    let indent = if cursor.indent <= MAX_INDENT {
        cursor.indent
    } else {
        0
    };
    Some(Statement {
        source: " ".repeat(indent) + &whole.source[from..to],
        first_line: cursor.line,
        text: text.to_owned(),
        origins: origins
            .iter()
            .map(|origin| origin - from + indent)
            .collect(),
    })
}

/// The statements of a script, up to its END.
pub fn split(script: &str, first_line: u32) -> impl Iterator<Item = Statement> {
    let mut splitter = Splitter::new(first_line);
    let lines = script.lines().map(Some).chain([None]);
    lines
        .flat_map(move |line| match line {
            Some(line) => splitter.push_line(line),
            None => splitter.finish(),
        })
        .take_while(|statement| !statement.is_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(script: &str) -> Vec<String> {
        split(script, 1).map(|statement| statement.text).collect()
    }

    #[test]
    fn continuation_adds_no_space_and_skips_comments() {
        assert_eq!(
            texts("DEF QL(A) DE+\n* note +\n\n   SCR('a -\n  b') +\n"),
            ["DEF QL(A) DESCR('a   b')"]
        );
    }

    #[test]
    fn a_file_from_windows_reads_like_a_clean_one() {
        assert_eq!(
            texts("\u{feff}* top\r\n\r\nDEF QL(A) + \r\n\tPUT(DISABLED)\r\n"),
            texts("DEF QL(A) PUT(DISABLED)")
        );
    }

    #[test]
    fn a_bare_cr_ends_a_line() {
        assert_eq!(texts("* top\rA\rB"), ["A", "B"]);
    }

    #[test]
    fn a_semicolon_ends_a_command_outside_quotes_and_end_ends_the_script() {
        assert_eq!(
            texts("A('x;y'); B ;; * why; C\n end \nD"),
            ["A('x;y')", "B"]
        );
    }

    #[test]
    fn a_statement_splits_again_into_itself() {
        for statement in split("\n\nA; DEF é +\n* c\n  QL(B) ; DIS -\n Q(*)", 1) {
            assert_eq!(
                split(&statement.source, statement.first_line).collect::<Vec<_>>(),
                [statement]
            );
        }
    }

    #[test]
    fn a_line_of_many_statements_takes_memory_in_step_with_its_length() {
        let line = "A;".repeat(16_000);
        let sources = split(&line, 1).map(|statement| statement.source.len());
        assert!(sources.sum::<usize>() < 2 * line.len());
    }

    #[test]
    fn a_password_is_hidden_behind_a_text_that_only_looks_like_one() {
        let statement = split("DESCR('PASSWORD(') PASSWORD('se)cret') X", 1).next();
        let masked = statement.unwrap().masked_text();
        assert_eq!(masked, format!("DESCR('PASSWORD({}) X", "*".repeat(21)));
    }

    #[test]
    fn an_endless_statement_is_cut_and_the_next_is_intact() {
        let statements: Vec<_> = split(&("AAAAAAAé +\n".repeat(50_000) + "Z\nB"), 1).collect();
        assert!(statements[0].is_too_long() && statements[0].source.len() < 2 * MAX_STATEMENT);
        assert_eq!(
            (statements[1].text.as_str(), statements[1].first_line),
            ("B", 50_002)
        );
    }
}
