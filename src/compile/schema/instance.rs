//! Lets `jsonschema` validate a `JsonDocument` in place.

use crate::model::{JsonDocument, JsonElements, JsonKind, JsonMembers, JsonNode};
use jsonschema::{
    JsonType,
    json::{Array, Json, Node, NodeIdentity, Object, cmp},
};
use serde_json::{Number, Value};
use std::{
    borrow::Cow,
    cell::Cell,
    hash::{BuildHasher, RandomState},
};

/// An error message shows at most 200 bytes of an instance, so a truncated copy is sufficient.
const MAX_REPORTED_WEIGHT: usize = 8 << 10;

thread_local! {
    /// The validator does not descend into a container while the stack pointer is below this address.
    static MIN_STACK_ADDRESS: Cell<usize> = const { Cell::new(0) };
    static HAS_EXCEEDED_STACK: Cell<bool> = const { Cell::new(false) };
}

/// Returns `None` if `validate` descended into the instance with more than `max_stack_bytes` of stack in use.
pub(super) fn limit_stack<T>(max_stack_bytes: usize, validate: impl FnOnce() -> T) -> Option<T> {
    MIN_STACK_ADDRESS.set(get_stack_address().saturating_sub(max_stack_bytes));
    HAS_EXCEEDED_STACK.set(false);
    let result = validate();
    (!HAS_EXCEEDED_STACK.get()).then_some(result)
}

fn get_stack_address() -> usize {
    let local = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

fn can_descend() -> bool {
    if get_stack_address() < MIN_STACK_ADDRESS.get() {
        HAS_EXCEEDED_STACK.set(true);
    }
    !HAS_EXCEEDED_STACK.get()
}

pub(super) struct Representation;

impl Json for Representation {
    type Node<'a> = JsonNode<'a>;
    type PreparedKey = String;
    type StringBuffer = ();

    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.into()
    }

    fn with_string_node<T>(_: &mut (), string: &str, function: impl FnOnce(JsonNode<'_>) -> T) -> T {
        function(JsonDocument::from_value(&string.into()).root())
    }
}

impl<'a> Node<'a, Representation> for JsonNode<'a> {
    type Object = Self;
    type Array = Self;
    type Number = Number;

    fn as_object(&self) -> Option<Self> {
        (self.kind() == JsonKind::Object).then_some(*self)
    }

    fn as_array(&self) -> Option<Self> {
        (self.kind() == JsonKind::Array).then_some(*self)
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        self.as_str().map(Cow::Borrowed)
    }

    fn as_number(&self) -> Option<Number> {
        if let JsonKind::Number(literal) = self.kind() { literal.parse().ok() } else { None }
    }

    fn as_boolean(&self) -> Option<bool> {
        if let JsonKind::Bool(value) = self.kind() { Some(value) } else { None }
    }

    fn is_null(&self) -> bool {
        self.kind() == JsonKind::Null
    }

    fn json_type(&self) -> JsonType {
        match self.kind() {
            JsonKind::Null => JsonType::Null,
            JsonKind::Bool(_) => JsonType::Boolean,
            JsonKind::Number(_) => JsonType::Number,
            JsonKind::String(_) => JsonType::String,
            JsonKind::Array => JsonType::Array,
            JsonKind::Object => JsonType::Object,
        }
    }

    fn equals_value(&self, expected: &Value) -> bool {
        match expected {
            Value::String(expected) => self.as_str() == Some(expected),
            _ => self.equals(JsonDocument::from_value(expected).root(), are_numbers_equal),
        }
    }

    /// Called only to build errors, because `equals_value` and `is_unique` are overridden.
    fn to_value(&self) -> Cow<'a, Value> {
        Cow::Owned(self.to_truncated_value(MAX_REPORTED_WEIGHT))
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Some(NodeIdentity::new(self.address()))
    }

    /// The validator caches results by this identity. A small container is cheaper to validate again.
    fn container_identity(&self) -> Option<NodeIdentity> {
        const MIN_CACHED_ENTRY_COUNT: usize = 8;
        self.identity().filter(|_| self.entry_count() >= MIN_CACHED_ENTRY_COUNT)
    }
}

impl<'a> Object<'a, Representation> for JsonNode<'a> {
    type Node = Self;
    type MemberName = &'a str;
    type MembersIter = std::iter::Take<JsonMembers<'a>>;

    fn len(&self) -> usize {
        self.child_count()
    }

    fn get(&self, key: &String) -> Option<Self> {
        JsonNode::get(*self, key).filter(|_| can_descend())
    }

    fn members(&self) -> Self::MembersIter {
        JsonNode::members(*self).take(if can_descend() { usize::MAX } else { 0 })
    }
}

impl<'a> Array<'a, Representation> for JsonNode<'a> {
    type Node = Self;
    type ElementsIter = std::iter::Take<JsonElements<'a>>;

    fn len(&self) -> usize {
        self.child_count()
    }

    fn elements(&self) -> Self::ElementsIter {
        JsonNode::elements(*self).take(if can_descend() { usize::MAX } else { 0 })
    }

    fn is_unique(&self) -> bool {
        let hasher = RandomState::new();
        let hashes = JsonNode::elements(*self).map(|element| hash_node(element, &hasher));
        let mut hashes: Vec<(u64, usize)> = hashes.zip(0..).collect();
        hashes.sort_unstable();
        let are_equal = |left, right| match (self.get_element(left), self.get_element(right)) {
            (Some(left), Some(right)) => left.equals(right, are_numbers_equal),
            _ => false,
        };
        for group in hashes.chunk_by(|left, right| left.0 == right.0) {
            for (position, (_, index)) in group.iter().enumerate() {
                if group[..position].iter().any(|(_, earlier_index)| are_equal(*earlier_index, *index)) {
                    return false;
                }
            }
        }
        true
    }
}

/// Mathematical equality: `1` equals `1.0`.
fn are_numbers_equal(left: &str, right: &str) -> bool {
    match (left.parse(), right.parse()) {
        (Ok(left), Ok(right)) => cmp::equal(&Value::Number(left), &Value::Number(right)),
        _ => false,
    }
}

/// Nodes that are equal under [`are_numbers_equal`] have the same hash.
fn hash_node(node: JsonNode<'_>, hasher: &RandomState) -> u64 {
    match node.kind() {
        JsonKind::Null => 0,
        JsonKind::Bool(value) => hasher.hash_one(value),
        // Adding zero turns -0.0 into 0.0.
        JsonKind::Number(literal) => hasher.hash_one((literal.parse::<f64>().unwrap_or_default() + 0.0).to_bits()),
        JsonKind::String(text) => hasher.hash_one(text),
        JsonKind::Array => node.elements().fold(1, |hash, element| hasher.hash_one((hash, hash_node(element, hasher)))),
        JsonKind::Object => node
            .members()
            .map(|(key, value)| hasher.hash_one((key, hash_node(value, hasher))))
            .fold(2, u64::wrapping_add),
    }
}
