//! Terminal output. Every text line passes through [`escape_for_terminal`], so user input cannot inject escape sequences.

use flowtrig::{
    compile::{calendar::Zone, config_format::document},
    engine::definitions::draft::DefinitionChange,
    model::{Result, Timestamp},
};
use serde::Serialize;
use std::{
    borrow::Cow,
    fmt::Display,
    io::{ErrorKind, IsTerminal, Write},
    sync::LazyLock,
};
use tabled::{
    builder::Builder,
    settings::{Padding, Style},
};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

pub fn format_change(change: &DefinitionChange) -> String {
    let detail = change.detail.as_ref().map_or_default(|detail| format!(": {detail}"));
    format!("{} {} {}{detail}", change.action, change.kind, change.name)
}

/// The maximum width of a table cell, except in the last column.
const MAX_CELL_WIDTH: usize = 60;
const MAX_LAST_CELL_WIDTH: usize = 500;

/// Control characters, and the bidirectional text controls.
fn is_unsafe_character(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_characters(text: &str, is_exempt: fn(char) -> bool, format_escape: fn(char) -> String) -> Cow<'_, str> {
    let needs_escape = |character: char| is_unsafe_character(character) && !is_exempt(character);
    if !text.contains(needs_escape) {
        return text.into();
    }
    text.chars()
        .map(|character| if needs_escape(character) { format_escape(character) } else { character.into() })
        .collect::<String>()
        .into()
}

/// Escapes control characters, including line breaks.
pub fn escape_for_terminal(text: &str) -> Cow<'_, str> {
    escape_characters(text, |_| false, |character| character.escape_default().to_string())
}

/// Exits with status 0 if the reader has closed the pipe, as `head` does.
pub fn print_raw(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        result => Ok(result?),
    }
}

pub fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<()> {
    print_raw(
        &lines
            .into_iter()
            .map(|line| escape_for_terminal(line.trim_end_matches(' ')).into_owned() + "\n")
            .collect::<String>(),
    )
}

/// Prints `text` verbatim to a pipe. For a terminal, escapes every control sequence except color codes.
pub fn print_log(text: &str) -> Result<()> {
    static ESCAPED_COLOR_CODE: LazyLock<regex::Regex> =
        LazyLock::new(|| regex::Regex::new(r"\\u\{1b\}(\[[0-9;]*m)").expect("a valid pattern"));
    if !std::io::stdout().is_terminal() {
        return print_raw(text);
    }
    let escaped_text = escape_characters(
        text,
        |character| matches!(character, '\n' | '\t' | '\r'),
        |character| character.escape_default().to_string(),
    );
    print_raw(&(ESCAPED_COLOR_CODE.replace_all(&escaped_text, "\x1b$1") + "\x1b[0m"))
}

fn print_escaped_json(json: &str) -> Result<()> {
    print_raw(
        &(escape_characters(
            json,
            |character| character.is_ascii_whitespace(),
            |character| format!("\\u{:04x}", u32::from(character)),
        ) + "\n"),
    )
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_escaped_json(&serde_json::to_string_pretty(value)?)
}

pub fn print_json_line(value: &impl Serialize) -> Result<()> {
    print_escaped_json(&serde_json::to_string(value)?)
}

pub fn print_to_stderr(text: &str) {
    writeln!(std::io::stderr(), "{text}").ok();
}

/// Returns `None` if stdout is not a terminal and COLUMNS is not set.
pub fn get_terminal_width() -> Option<usize> {
    let configured_width = std::env::var("COLUMNS").ok().and_then(|columns| columns.parse().ok());
    configured_width.or_else(|| terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| width.0.into()))
}

/// Escapes `text`, and truncates it to `width` columns.
pub fn truncate_to_width(text: &str, width: usize) -> String {
    let text = escape_for_terminal(text);
    if text.width() <= width {
        return text.into();
    }
    let mut used_width = 1;
    let is_within_width = |character: &char| {
        used_width += character.width().unwrap_or(0);
        used_width <= width
    };
    text.chars().take_while(is_within_width).chain(['…']).collect()
}

pub fn format_grid(rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let mut table = Builder::from_iter(rows).build();
    table
        .with(Style::empty())
        .with(Padding::new(0, 2, 0, 0))
        .to_string()
        .lines()
        .map(|line| line.trim_end().into())
        .collect()
}

/// On a terminal, each line is truncated to the terminal width.
pub fn format_table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let truncate_cells = |row: [String; N]| {
        row.iter()
            .enumerate()
            .map(|(column_index, cell)| {
                truncate_to_width(cell, if column_index + 1 < N { MAX_CELL_WIDTH } else { MAX_LAST_CELL_WIDTH })
            })
            .collect()
    };
    let lines = format_grid([headings.map(String::from)].into_iter().chain(rows).map(truncate_cells));
    let width = get_terminal_width().unwrap_or(usize::MAX);
    lines.iter().map(|line| truncate_to_width(line, width)).collect()
}

/// Formats one line for each label and value, omitting empty values.
pub fn format_fields<const N: usize>(pairs: [(&str, String); N]) -> Vec<String> {
    let width = pairs.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    pairs
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(label, value)| format!("{label:width$}  {value}"))
        .collect()
}

/// Formats `heading` and the indented `lines`. Returns nothing if `lines` is empty.
pub fn format_section<T: Display>(heading: &str, lines: impl IntoIterator<Item = T>) -> Vec<String> {
    let lines: Vec<String> = lines.into_iter().map(|line| format!("  {line}")).collect();
    if lines.is_empty() { lines } else { [vec![String::new(), heading.into()], lines].concat() }
}

/// Returns an empty string for `None`.
pub fn format_optional<T: Display>(value: &Option<T>) -> String {
    value.as_ref().map_or_default(T::to_string)
}

/// Formats `time` in the host's time zone.
pub fn format_time(time: Timestamp) -> String {
    static ZONE: LazyLock<Zone> = LazyLock::new(Zone::from_host);
    ZONE.format_time_without_zone(time)
}

pub fn format_optional_time(time: Option<Timestamp>) -> String {
    time.map_or_default(format_time)
}

/// Formats `definition` as TOML, or as JSON if TOML cannot represent it.
pub fn format_definition(definition: &impl Serialize) -> Vec<String> {
    let text = document::format_toml(definition).or_else(|_| serde_json::to_string_pretty(definition));
    text.unwrap_or_default().lines().map(Into::into).collect()
}
