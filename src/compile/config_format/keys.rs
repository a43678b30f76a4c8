//! Deserializes keys into a type, using its JSON Schema, so that TOML, flags, query strings and forms share one
//! validation and one set of error messages.

use crate::model::{Error, ErrorContext, Object, Result, text};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The JSON Schema of a type, with all subschemas inlined.
#[derive(Clone, Debug)]
pub struct ObjectSchema(pub Value);

impl ObjectSchema {
    pub fn from_type<T: JsonSchema>() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
        Self(settings.into_generator().into_root_schema_for::<T>().to_value())
    }

    pub fn list_properties(&self) -> impl Iterator<Item = SchemaProperty<'_>> {
        self.0["properties"].as_object().into_iter().flatten().map(|(name, schema)| SchemaProperty { name, schema })
    }

    pub fn description(&self) -> &str {
        self.0["description"].as_str().unwrap_or_default()
    }

    pub fn is_required(&self, key: &str) -> bool {
        self.0["required"].as_array().is_some_and(|required| required.iter().any(|name| name == key))
    }

    pub fn get_property(&self, name: &str) -> Result<SchemaProperty<'_>> {
        self.list_properties()
            .find(|property| property.name == name)
            .ok_or_else(|| build_unknown_key_error(name, &self.0))
    }
}

#[derive(Clone, Copy)]
pub struct SchemaProperty<'a> {
    pub name: &'a str,
    pub schema: &'a Value,
}

/// The text format of a property's value.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PropertyKind {
    Text,
    Switch,
    Number,
    /// Each text value appends one item.
    List,
    /// Each text value adds one `NAME=VALUE` entry.
    Table,
    /// Shell text, or a JSON list of arguments.
    Command,
    Json,
}

impl<'a> SchemaProperty<'a> {
    pub fn description(self) -> &'a str {
        self.schema["description"].as_str().unwrap_or_default()
    }

    pub fn list_enum_values(self) -> Vec<&'a str> {
        self.schema["enum"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }

    pub fn infer_kind(self) -> PropertyKind {
        let kind = &self.schema["type"];
        match kind.as_str().or(kind[0].as_str()) {
            Some("boolean") => PropertyKind::Switch,
            Some("integer") => PropertyKind::Number,
            Some("array") => PropertyKind::List,
            Some("object") => PropertyKind::Table,
            Some(_) => PropertyKind::Text,
            None if self.schema["anyOf"].is_array() => PropertyKind::Command,
            None => PropertyKind::Json,
        }
    }

    /// Formats `value` as the text that [`Self::set_from_text`] accepts, with one line for each item of a list or a
    /// table.
    pub fn format_value(self, value: &Value) -> String {
        let format_scalar = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        match (self.infer_kind(), value) {
            (_, Value::Null) => String::new(),
            (PropertyKind::Json, json) => format!("{json:#}"),
            (PropertyKind::List, Value::Array(items)) => items.iter().map(format_scalar).collect::<Vec<_>>().join("\n"),
            (PropertyKind::Table, Value::Object(pairs)) => pairs
                .iter()
                .map(|(name, value)| format!("{name}={}", format_scalar(value)))
                .collect::<Vec<_>>()
                .join("\n"),
            (_, other) => format_scalar(other),
        }
    }

    /// Parses `text` and sets this property in `object`. For a list or a table, adds one item.
    pub fn set_from_text(self, object: &mut Object, text: &str) -> Result<()> {
        let slot = object.entry(self.name).or_insert(Value::Null);
        let build_error =
            |expected: &str| Error::invalid(format!("{text:?} is not {expected}")).with_path_prefix(self.name);
        match self.infer_kind() {
            PropertyKind::Text => *slot = text.into(),
            PropertyKind::Switch => {
                *slot = text.to_lowercase().parse::<bool>().map_err(|_| build_error("true or false"))?.into()
            }
            PropertyKind::Number => *slot = text.parse::<i64>().map_err(|_| build_error("a whole number"))?.into(),
            PropertyKind::Command => {
                *slot = serde_json::from_str::<Vec<String>>(text).map_or_else(|_| text.into(), Value::from)
            }
            PropertyKind::Json => {
                *slot = serde_json::from_str(text).map_err(|error| build_error(&format!("JSON ({error})")))?
            }
            PropertyKind::List => match slot {
                Value::Array(items) => items.push(text.into()),
                _ => *slot = vec![text].into(),
            },
            PropertyKind::Table => {
                let (name, value) = text.split_once('=').ok_or_else(|| build_error("NAME=VALUE"))?;
                slot[name] = value.into();
            }
        }
        Ok(())
    }
}

/// Deserializes `value` as a `T`. An error has the path of the invalid key, and a suggestion if the key is unknown.
pub fn deserialize_value<T: DeserializeOwned + JsonSchema>(value: &Value) -> Result<T> {
    let error = match T::deserialize(value) {
        Ok(deserialized) => return Ok(deserialized),
        Err(error) => error,
    };
    let schema = ObjectSchema::from_type::<T>().0;
    validate_keys(value, &schema)?;

    // `serde_json::Error` has neither a kind nor `PartialEq`, so messages are compared as opaque values.
    let message = error.to_string();
    let reproduces_error =
        |input: &Value| T::deserialize(input).is_err_and(|other_error| other_error.to_string() == message);

    // An error that changes once the required keys are present is about a missing key, which has no path.
    let mut completed_value = value.clone();
    insert_missing_keys(&mut completed_value, &schema);
    if !reproduces_error(&completed_value) {
        return Err(Error::invalid(error));
    }

    let path = find_error_path(value, reproduces_error);
    let hint = match find_expected_type(value, &schema, &path) {
        Some(ExpectedType::Array) => Some("the value is a list: write [[double.brackets]] for a list of tables"),
        Some(ExpectedType::Integer) => Some("write a whole number, without quotes"),
        // Some string types accept a number as its digits, and then quotes do not change the error.
        Some(ExpectedType::String) if quote_number(value, &path).as_ref().is_some_and(reproduces_error) => None,
        Some(ExpectedType::String) => Some("put it in quotes"),
        None => None,
    };
    Err(Error { path, hint: hint.map(Into::into), ..Error::invalid(error) })
}

/// The JSON Schema types for which a type error has a hint.
enum ExpectedType {
    Array,
    Integer,
    String,
}

/// Returns the type that `schema` requires of the first value along `path` that has another type.
fn find_expected_type(value: &Value, schema: &Value, path: &[String]) -> Option<ExpectedType> {
    if allows_type(schema, "array") && !value.is_array() {
        // `OneOrMany` also accepts a single element.
        if allows_type(schema, "string") {
            return find_expected_type(value, &schema["items"], path);
        }
        return Some(ExpectedType::Array);
    }
    if allows_type(schema, "string") && !allows_type(schema, "array") {
        return (!value.is_string()).then_some(ExpectedType::String);
    }
    if allows_type(schema, "integer") {
        return Some(ExpectedType::Integer);
    }

    let (key, remaining_path) = path.split_first()?;
    match value {
        Value::Array(items) => {
            find_expected_type(items.get(key.parse::<usize>().ok()?)?, &schema["items"], remaining_path)
        }
        _ => find_expected_type(value.get(key)?, get_member_schema(schema, key)?, remaining_path),
    }
}

fn allows_type(schema: &Value, type_name: &str) -> bool {
    match &schema["type"] {
        Value::Array(type_names) => type_names.iter().any(|allowed_name| allowed_name == type_name),
        allowed_name => allowed_name == type_name,
    }
}

/// Returns the schema of the member `name` of an object, or `None` if `schema` lists its keys and `name` is not one.
fn get_member_schema<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    let pattern_schema = schema["patternProperties"].as_object().and_then(|patterns| patterns.values().next());
    match schema["properties"].get(name).or(pattern_schema) {
        Some(member_schema) => Some(member_schema),
        None if schema["properties"].is_object() => None,
        None => Some(&schema["additionalProperties"]),
    }
}

/// Appends a null member for each key that `schema` requires and `value` lacks, at every level.
fn insert_missing_keys(value: &mut Value, schema: &Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                insert_missing_keys(item, &schema["items"]);
            }
        }
        // `OneOrMany` also accepts a single element.
        Value::Object(_) if allows_type(schema, "array") => insert_missing_keys(value, &schema["items"]),
        Value::Object(members) => {
            for (name, member) in members.iter_mut() {
                if let Some(member_schema) = get_member_schema(schema, name) {
                    insert_missing_keys(member, member_schema);
                }
            }
            for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
                members.entry(name).or_insert(Value::Null);
            }
        }
        _ => {}
    }
}

/// Returns a copy of `root` in which the number at `path` is a string, or `None` if no number is at `path`.
fn quote_number(root: &Value, path: &[String]) -> Option<Value> {
    let pointer: String = path.iter().map(|key| format!("/{}", escape_pointer_token(key))).collect();
    let digits = root.pointer(&pointer)?.as_number()?.to_string();
    let mut quoted_root = root.clone();
    *quoted_root.pointer_mut(&pointer)? = digits.into();
    Some(quoted_root)
}

fn escape_pointer_token(key: &str) -> String {
    key.replace('~', "~0").replace('/', "~1")
}

/// Rejects the first key in `value`, at any level, that `schema` does not define.
fn validate_keys(value: &Value, schema: &Value) -> Result<()> {
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                validate_keys(item, &schema["items"]).with_path_prefix(index)?;
            }
        }
        Value::Object(members) => {
            for (name, member) in members {
                let member_schema =
                    get_member_schema(schema, name).ok_or_else(|| build_unknown_key_error(name, schema))?;
                validate_keys(member, member_schema).with_path_prefix(name)?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn build_unknown_key_error(name: &str, schema: &Value) -> Error {
    let known_keys: Vec<&String> = schema["properties"].as_object().into_iter().flat_map(Object::keys).collect();
    let hint = format!("the valid keys are {}", text::format_list(&known_keys));
    Error::invalid("unknown key").with_hint(hint).with_suggestion(name, known_keys).with_path_prefix(name)
}

/// Returns the path of the value in `root` that causes the error. serde loses the path under `flatten`, so this
/// function reduces the input to one child at each level, for as long as `reproduces_error` is true.
fn find_error_path(root: &Value, reproduces_error: impl Fn(&Value) -> bool) -> Vec<String> {
    let mut path = Vec::new();
    let mut pointer = String::new();
    let mut reduced_root = root.clone();
    while let Some(container) = reduced_root.pointer_mut(&pointer).map(Value::take) {
        let failing_child = split_container(container).into_iter().find(|child| {
            if let Some(slot) = reduced_root.pointer_mut(&pointer) {
                slot.clone_from(&child.container);
            }
            reproduces_error(&reduced_root)
        });
        let Some(child) = failing_child else { break };
        path.push(child.key);
        pointer = format!("{pointer}/{}", child.pointer_token);
    }
    path
}

/// One member of an object or one element of an array, without its siblings.
struct IsolatedChild {
    /// The key or index in the original container.
    key: String,
    /// An object or array that contains only this child.
    container: Value,
    /// The JSON pointer token of the child in `container`.
    pointer_token: String,
}

fn split_container(container: Value) -> Vec<IsolatedChild> {
    match container {
        Value::Object(members) => members
            .into_iter()
            .map(|(key, member)| IsolatedChild {
                pointer_token: escape_pointer_token(&key),
                container: Value::from_iter([(key.clone(), member)]),
                key,
            })
            .collect(),
        Value::Array(items) => items
            .into_iter()
            .enumerate()
            .map(|(index, item)| IsolatedChild {
                key: index.to_string(),
                container: vec![item].into(),
                pointer_token: "0".into(),
            })
            .collect(),
        _ => Vec::new(),
    }
}

/// Returns `def` with the keys of `changes` replaced. A null value removes its key.
pub fn apply_patch<T: serde::Serialize + DeserializeOwned + JsonSchema>(def: &T, changes: &Object) -> Result<T> {
    let mut keys: Object = serde_json::from_value(serde_json::to_value(def)?)?;
    for (key, value) in changes {
        if value.is_null() {
            ObjectSchema::from_type::<T>().get_property(key)?;
            keys.shift_remove(key);
        } else {
            keys.insert(key.clone(), value.clone());
        }
    }
    deserialize_value(&keys.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Duration, OneOrMany};
    use serde_json::json;

    #[derive(Debug, serde::Deserialize, JsonSchema)]
    #[expect(dead_code, reason = "only deserialization errors are tested")]
    struct SampleDef {
        name: String,
        count: u32,
        timeout: Option<Duration>,
        tags: Option<OneOrMany<String>>,
        ports: Option<Vec<u32>>,
    }

    #[test]
    fn deserialization_error_has_path_and_type_hint() {
        for (input, expected_path, expected_hint) in [
            (json!({ "name": "a" }), "", None),
            (json!({ "name": 1 }), "name", Some("put it in quotes")),
            (json!({ "tags": true }), "tags", Some("put it in quotes")),
            (json!({ "tags": ["a", 1] }), "tags.1", Some("put it in quotes")),
            (json!({ "timeout": "invalid" }), "timeout", None),
            (json!({ "count": -1 }), "count", Some("write a whole number, without quotes")),
            (json!({ "ports": [1, "2"] }), "ports.1", Some("write a whole number, without quotes")),
        ] {
            let error = deserialize_value::<SampleDef>(&input).unwrap_err();
            assert_eq!(error.path.join("."), expected_path, "{input}");
            assert_eq!(error.hint.as_deref(), expected_hint, "{input}");
        }
    }
}
