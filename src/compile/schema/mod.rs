//! JSON Schemas for payloads and inputs.

mod instance;
#[cfg(test)]
mod tests;

use super::stack::{StackKind, call_with_stack};
use crate::model::{Error, JsonNode, Result, text};
use instance::{Representation, limit_stack};
use jsonschema::{PatternOptions, Validator};
use serde_json::Value;
use std::collections::HashSet;

/// The limits that apply when a definition is saved.
const MAX_DEPTH: usize = 64;
const MAX_REFERENCE_COUNT: usize = 1000;
/// Up to this [`SchemaSize::recursion_depth`], a schema is compiled and applied on the caller's stack.
const MAX_INLINE_RECURSION_DEPTH: usize = 64;
/// Beyond this [`SchemaSize::recursion_depth`], a stored schema could overflow the large stack too.
const MAX_RECURSION_DEPTH: usize = MAX_DEPTH * (MAX_REFERENCE_COUNT + 1);
/// How much stack the descent into an instance may use, on the caller's stack and on the large stack.
const INLINE_STACK_BYTES: usize = 256 << 10;
const LARGE_STACK_BYTES: usize = 32 << 20;
/// To locate an error, the validator may collect one error for each value, so a larger instance gets no location.
const MAX_DIAGNOSED_ENTRY_COUNT: usize = 100_000;

#[derive(Debug)]
pub struct PayloadSchema {
    /// `None` if the schema exceeds [`MAX_RECURSION_DEPTH`].
    validator: Option<Validator<Representation>>,
    size: SchemaSize,
}

impl PayloadSchema {
    /// Compiles `schema`. The validator never fetches a `$ref`, and matches patterns in linear time.
    pub fn new(schema: &Value) -> Result<Self> {
        if schema.is_string() {
            return Err(Error::invalid("a schema must be given inline here")
                .with_hint("only the command line and definitions files can name a schema's file"));
        }
        let size = SchemaSize::measure(schema);
        if size.recursion_depth() > MAX_RECURSION_DEPTH {
            return Ok(Self { validator: None, size });
        }
        let validator = call_with_stack(size.select_stack(), || {
            let options = jsonschema::options_for().offline().with_pattern_options(PatternOptions::regex());
            options.build(schema).map_err(|error| Error::invalid(format!("the value is not a JSON Schema: {error}")))
        })??;
        Ok(Self { validator: Some(validator), size })
    }

    /// Checks the size limits that apply when a definition is saved.
    pub fn check_limits(&self) -> Result<()> {
        let SchemaSize { depth, reference_count } = self.size;
        if depth > MAX_DEPTH {
            return Err(Error::invalid(format!("the schema is {depth} levels deep, and the limit is {MAX_DEPTH}"))
                .with_hint("move nested schemas to `$defs`"));
        }
        if reference_count > MAX_REFERENCE_COUNT {
            return Err(Error::invalid(format!(
                "the schema has {reference_count} distinct references, and the limit is {MAX_REFERENCE_COUNT}"
            ))
            .with_hint("validate only the fields that the workflow reads"));
        }
        Ok(())
    }

    /// Returns the location and cause of the first validation error in `data`, or `None` if `data` is valid.
    pub fn find_validation_error(&self, data: JsonNode<'_>) -> Option<String> {
        let Some(validator) = &self.validator else {
            return self.check_limits().err().map(|error| error.to_string());
        };
        let validate = |max_stack_bytes| limit_stack(max_stack_bytes, || find_error(validator, data));
        if self.size.select_stack() == StackKind::Current
            && let Some(result) = validate(INLINE_STACK_BYTES)
        {
            return result;
        }
        match call_with_stack(StackKind::Large, || validate(LARGE_STACK_BYTES)) {
            Ok(Some(result)) => result,
            Ok(None) => Some(format!("validation exceeds its stack limit of {} MiB", LARGE_STACK_BYTES >> 20)),
            Err(error) => Some(error.to_string()),
        }
    }
}

/// A chain of references is dropped recursively.
impl Drop for PayloadSchema {
    fn drop(&mut self) {
        let validator = std::mem::ManuallyDrop::new(self.validator.take());
        // If no thread can be started, the validator is leaked.
        call_with_stack(self.size.select_stack(), move || drop(std::mem::ManuallyDrop::into_inner(validator))).ok();
    }
}

fn find_error(validator: &Validator<Representation>, data: JsonNode<'_>) -> Option<String> {
    if data.entry_count() > MAX_DIAGNOSED_ENTRY_COUNT {
        return (!validator.is_valid(data)).then(|| {
            format!(
                "data: invalid; the field is named only in data of up to {MAX_DIAGNOSED_ENTRY_COUNT} keys and values"
            )
        });
    }
    let error = validator.validate(data).err()?;
    let message = error.to_string();
    let message = if message.len() > 200 { error.masked().to_string() } else { message };
    let location = error.instance_path().to_string().replace('/', ".");
    Some(format!("data{}: {}", text::truncate_text(&location, 1000), text::truncate_text(&message, 200)))
}

#[derive(Clone, Copy, Debug)]
struct SchemaSize {
    /// The nesting depth of the schema's JSON.
    depth: usize,
    /// An upper bound on the number of subschemas that its references resolve to.
    reference_count: usize,
}

impl SchemaSize {
    fn measure(schema: &Value) -> Self {
        let mut depth = 0;
        // A reference is relative to the enclosing resource, which is identified here by its address.
        let mut references = HashSet::new();
        let mut pending = vec![(schema, 1, std::ptr::from_ref(schema))];
        while let Some((value, level, mut resource)) = pending.pop() {
            depth = depth.max(level);
            if value["$id"].is_string() || value["id"].is_string() {
                resource = value;
            }
            for keyword in ["$ref", "$dynamicRef", "$recursiveRef"] {
                references.extend(value[keyword].as_str().map(|target| (resource, target)));
            }
            match value {
                Value::Array(elements) => pending.extend(elements.iter().map(|child| (child, level + 1, resource))),
                Value::Object(members) => pending.extend(members.values().map(|child| (child, level + 1, resource))),
                _ => {}
            }
        }
        Self { depth, reference_count: references.len() }
    }

    /// An upper bound on the nested subschemas that apply to one value. The validator detects reference cycles.
    fn recursion_depth(self) -> usize {
        self.depth * (self.reference_count + 1)
    }

    fn select_stack(self) -> StackKind {
        if self.recursion_depth() > MAX_INLINE_RECURSION_DEPTH { StackKind::Large } else { StackKind::Current }
    }
}
