//! A compact, read-only JSON document.
//!
//! A `serde_json::Value` takes 100 to 500 bytes for each value. A [`JsonDocument`] takes 8 bytes for each value and
//! each key, and refers to the source text for every string that has no escape sequence.

mod build;
mod convert;
#[cfg(test)]
mod tests;

use super::Payload;
use bytes::Bytes;
pub use convert::{LimitedBuffer, MAX_GENERATED_BYTES};
use std::{cmp::Ordering, collections::HashMap};

/// A container with more children than this has a lookup table.
const MAX_SCANNED_CHILD_COUNT: usize = 16;

/// Shared bytes that are valid UTF-8.
#[derive(Clone, Debug, Default)]
pub(super) struct SharedText(Bytes);

impl SharedText {
    /// Does not copy `text` if it is a slice of `source`.
    pub fn new(text: std::borrow::Cow<'_, str>, source: &Bytes) -> Self {
        match text {
            std::borrow::Cow::Borrowed(text) => Self(source.slice_ref(text.as_bytes())),
            std::borrow::Cow::Owned(text) => Self(text.into()),
        }
    }

    pub fn as_str(&self) -> &str {
        // SAFETY: `new` takes the bytes from a `str`, and `Bytes` is immutable.
        unsafe { str::from_utf8_unchecked(&self.0) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum EntryKind {
    Null,
    False,
    True,
    Number,
    /// A string or a key.
    String,
    /// A key that occurs earlier in its object.
    DuplicateKey,
    Array,
    Object,
    Embedded,
}

/// One key or value. Entries are in document order, so a container's descendants follow it.
#[derive(Clone, Copy, Debug)]
struct Entry {
    /// For a string or a number: its offset in the text. For a container: the index after its last descendant.
    /// For an embedded payload: its index in `embedded`.
    position: u32,
    /// The kind in the low 4 bits, and above them the byte length or the child count.
    kind_and_length: u32,
}

impl Entry {
    fn new(kind: EntryKind, position: usize, length: usize) -> Self {
        // The limits on a body keep both far below 2^28.
        Self { position: position as u32, kind_and_length: (length as u32) << 4 | kind as u32 }
    }

    fn kind(self) -> EntryKind {
        use EntryKind::*;
        [Null, False, True, Number, String, DuplicateKey, Array, Object, Embedded][self.kind_and_length as usize & 0xf]
    }

    fn position(self) -> usize {
        self.position as usize
    }

    fn length(self) -> usize {
        (self.kind_and_length >> 4) as usize
    }
}

#[derive(Debug, Default)]
pub struct JsonDocument {
    source: SharedText,
    /// Text that is not in `source` verbatim. Its offsets continue from the end of `source`.
    decoded: String,
    entries: Vec<Entry>,
    /// By container index: an array's elements in order, or an object's keys in the order of [`compare_keys`].
    lookup_tables: HashMap<usize, Box<[u32]>>,
    /// From the first occurrence of a duplicate key to the value of its last occurrence.
    overriding_values: HashMap<u32, u32>,
    /// Each is parsed when it is first read.
    embedded: Vec<Payload>,
}

impl JsonDocument {
    pub fn root(&self) -> JsonNode<'_> {
        self.get_node(0)
    }

    fn get_node(&self, index: usize) -> JsonNode<'_> {
        let entry = self.entries[index];
        match entry.kind() {
            EntryKind::Embedded => self.embedded[entry.position()].root(),
            _ => JsonNode { document: self, index },
        }
    }

    fn get_text(&self, index: usize) -> &str {
        let entry = self.entries[index];
        let source = self.source.as_str();
        match entry.position().checked_sub(source.len()) {
            Some(offset) => &self.decoded[offset..offset + entry.length()],
            None => &source[entry.position()..entry.position() + entry.length()],
        }
    }

    /// The index after the entry at `index` and its descendants.
    fn skip_entry(&self, index: usize) -> usize {
        let entry = self.entries[index];
        match entry.kind() {
            EntryKind::Array | EntryKind::Object => entry.position(),
            _ => index + 1,
        }
    }

    /// The indexes of an array's elements, or of an object's distinct keys.
    fn iterate_children(&self, container: usize) -> ChildIndexes<'_> {
        let is_object = self.entries[container].kind() == EntryKind::Object;
        ChildIndexes { document: self, next: container + 1, end: self.skip_entry(container), is_object }
    }

    fn get_value_index(&self, key_index: usize) -> usize {
        self.overriding_values.get(&(key_index as u32)).map_or(key_index + 1, |index| *index as usize)
    }

    fn find_member(&self, object: usize, key: &str) -> Option<usize> {
        let entry = self.entries[object];
        if entry.kind() != EntryKind::Object {
            return None;
        }
        let key_index = match self.lookup_tables.get(&object) {
            Some(table) => {
                let search_result = table.binary_search_by(|index| compare_keys(self.get_text(*index as usize), key));
                table[search_result.ok()?] as usize
            }
            None => self.iterate_children(object).find(|index| self.get_text(*index) == key)?,
        };
        Some(self.get_value_index(key_index))
    }

    fn find_element(&self, array: usize, position: usize) -> Option<usize> {
        if self.entries[array].kind() != EntryKind::Array {
            return None;
        }
        match self.lookup_tables.get(&array) {
            Some(table) => table.get(position).map(|index| *index as usize),
            None => self.iterate_children(array).nth(position),
        }
    }

    /// `key` is a member name in an object, and a decimal index in an array.
    fn find_child(&self, container: usize, key: &str) -> Option<usize> {
        self.find_member(container, key).or_else(|| self.find_element(container, key.parse().ok()?))
    }
}

/// Compares lengths first, which decides most comparisons.
fn compare_keys(left: &str, right: &str) -> Ordering {
    left.len().cmp(&right.len()).then_with(|| left.cmp(right))
}

struct ChildIndexes<'a> {
    document: &'a JsonDocument,
    next: usize,
    end: usize,
    is_object: bool,
}

impl Iterator for ChildIndexes<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.next < self.end {
            let index = self.next;
            self.next = self.document.skip_entry(index + usize::from(self.is_object));
            if self.document.entries[index].kind() != EntryKind::DuplicateKey {
                return Some(index);
            }
        }
        None
    }
}

/// One value in a [`JsonDocument`].
#[derive(Clone, Copy)]
pub struct JsonNode<'a> {
    document: &'a JsonDocument,
    index: usize,
}

/// The type of a [`JsonNode`], with the value of a scalar.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JsonKind<'a> {
    Null,
    Bool(bool),
    /// Its literal, with every digit.
    Number(&'a str),
    String(&'a str),
    Array,
    Object,
}

impl<'a> JsonNode<'a> {
    pub fn kind(self) -> JsonKind<'a> {
        match self.document.entries[self.index].kind() {
            EntryKind::Null => JsonKind::Null,
            EntryKind::False => JsonKind::Bool(false),
            EntryKind::True => JsonKind::Bool(true),
            EntryKind::Number => JsonKind::Number(self.document.get_text(self.index)),
            EntryKind::String => JsonKind::String(self.document.get_text(self.index)),
            EntryKind::Array => JsonKind::Array,
            EntryKind::Object => JsonKind::Object,
            EntryKind::DuplicateKey | EntryKind::Embedded => unreachable!("no node refers to such an entry"),
        }
    }

    pub fn as_str(self) -> Option<&'a str> {
        if let JsonKind::String(text) = self.kind() { Some(text) } else { None }
    }

    /// Zero for a scalar.
    pub fn child_count(self) -> usize {
        let entry = self.document.entries[self.index];
        if matches!(entry.kind(), EntryKind::Array | EntryKind::Object) { entry.length() } else { 0 }
    }

    /// The number of keys and values in this node, itself included.
    pub fn entry_count(self) -> usize {
        self.document.skip_entry(self.index) - self.index
    }

    /// Unique among the nodes of all live documents.
    pub fn address(self) -> usize {
        std::ptr::from_ref(&self.document.entries[self.index]).addr()
    }

    /// An object's member, or the element of an array whose index `key` spells.
    pub fn get(self, key: &str) -> Option<Self> {
        self.document.find_child(self.index, key).map(|index| self.document.get_node(index))
    }

    pub fn get_element(self, position: usize) -> Option<Self> {
        self.document.find_element(self.index, position).map(|index| self.document.get_node(index))
    }

    /// Empty unless this is an array.
    pub fn elements(self) -> JsonElements<'a> {
        JsonElements(self.iterate_children_if(EntryKind::Array))
    }

    /// Empty unless this is an object. A duplicate key has its first position and its last value.
    pub fn members(self) -> JsonMembers<'a> {
        JsonMembers(self.iterate_children_if(EntryKind::Object))
    }

    fn iterate_children_if(self, kind: EntryKind) -> ChildIndexes<'a> {
        let mut children = self.document.iterate_children(self.index);
        if self.document.entries[self.index].kind() != kind {
            children.end = 0;
        }
        children
    }

    /// Structural equality, in which the order of members is ignored and `numbers_equal` compares number literals.
    pub fn equals(self, other: JsonNode<'_>, numbers_equal: fn(&str, &str) -> bool) -> bool {
        if let (JsonKind::Number(left), JsonKind::Number(right)) = (self.kind(), other.kind()) {
            return numbers_equal(left, right);
        }
        let has_member = |(key, value): (&str, Self)| other.get(key).is_some_and(|v| value.equals(v, numbers_equal));
        self.kind() == other.kind()
            && self.child_count() == other.child_count()
            && self.elements().zip(other.elements()).all(|(left, right)| left.equals(right, numbers_equal))
            && self.members().all(has_member)
    }
}

pub struct JsonElements<'a>(ChildIndexes<'a>);

impl<'a> Iterator for JsonElements<'a> {
    type Item = JsonNode<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next().map(|index| self.0.document.get_node(index))
    }
}

pub struct JsonMembers<'a>(ChildIndexes<'a>);

impl<'a> Iterator for JsonMembers<'a> {
    type Item = (&'a str, JsonNode<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let key_index = self.0.next()?;
        let document = self.0.document;
        Some((document.get_text(key_index), document.get_node(document.get_value_index(key_index))))
    }
}
