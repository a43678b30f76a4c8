//! Parses and formats TOML documents, and maps an error's path to a line number.

use super::keys;
use crate::model::{Error, ErrorContext, Result};
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value as Json;
use toml::{
    Value as Toml,
    de::{DeTable, DeValue},
};

pub fn parse_toml<T: DeserializeOwned + JsonSchema>(text: &str) -> Result<T> {
    // The parser would keep a Windows line ending inside a multi-line string, where it breaks a script.
    let text = &text.replace("\r\n", "\n");
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let Some(span) = error.span() else { return Error::invalid(error.message()) };
        let error = add_line_number(Error::invalid(error.message()), text, span.start);
        let line = text.get(..span.start).and_then(|prefix| text.split('\n').nth(prefix.matches('\n').count()));
        match line.and_then(|line| line.chars().find(|c| "“”‘’\u{a0}".contains(*c))) {
            Some(character) => error.with_hint(format!("the line contains {character:?}; use plain quotes and spaces")),
            None => error,
        }
    })?;
    keys::deserialize_value(&to_json(table.into())).map_err(|error| locate_error(error, text))
}

/// Adds the number of the line in `text` that defines the error's path, or else its nearest ancestor.
pub fn locate_error(error: Error, text: &str) -> Error {
    let Ok(root) = DeTable::parse(text) else { return error };
    let root = DeValue::Table(root.into_inner());
    let (mut value, mut offset) = (&root, None);
    for key in &error.path {
        let child = match value {
            DeValue::Table(table) => table.get_key_value(key.as_str()).map(|(key, value)| (key.span(), value)),
            DeValue::Array(items) => {
                key.parse().ok().and_then(|index: usize| items.get(index)).map(|item| (item.span(), item))
            }
            _ => None,
        };
        let Some((span, child_value)) = child else { break };
        (value, offset) = (child_value.get_ref(), Some(span.start));
    }
    match offset {
        Some(offset) => add_line_number(error, text, offset),
        None => error,
    }
}

fn add_line_number(error: Error, text: &str, offset: usize) -> Error {
    let line_number = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    Error { message: format!("line {line_number}: {}", error.format_cause()), path: Vec::new(), ..error }
}

fn to_json(value: Toml) -> Json {
    match value {
        Toml::String(text) => text.into(),
        Toml::Integer(number) => number.into(),
        Toml::Float(number) => number.into(),
        Toml::Boolean(boolean) => boolean.into(),
        Toml::Datetime(time) => time.to_string().into(),
        Toml::Array(items) => items.into_iter().map(to_json).collect(),
        Toml::Table(fields) => fields.into_iter().map(|(key, value)| (key, to_json(value))).collect(),
    }
}

pub fn format_toml(value: &impl Serialize) -> Result<String> {
    toml::to_string(&to_toml(serde_json::to_value(value)?)?).map_err(Error::invalid)
}

fn to_toml(value: Json) -> Result<Toml> {
    let build_error = |value: &dyn std::fmt::Display| {
        Error::invalid(format!("TOML cannot represent {value}")).with_hint("use --json")
    };
    Ok(match value {
        Json::Null => return Err(build_error(&"null")),
        Json::Bool(boolean) => boolean.into(),
        Json::String(text) => text.into(),
        Json::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(integer), _) => integer.into(),
            (_, Some(float)) if number.is_f64() => float.into(),
            _ => return Err(build_error(&number)),
        },
        Json::Array(items) => Toml::Array(items.into_iter().map(to_toml).collect::<Result<_>>()?),
        Json::Object(fields) => Toml::Table(
            fields
                .into_iter()
                .map(|(key, value)| Ok((key.clone(), to_toml(value).with_path_prefix(key)?)))
                .collect::<Result<_>>()?,
        ),
    })
}
