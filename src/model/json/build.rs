//! Builds a [`JsonDocument`] from JSON text, form fields, plain text or a `Value`.

use super::{Entry, EntryKind, JsonDocument, MAX_SCANNED_CHILD_COUNT, SharedText, compare_keys};
use crate::model::Payload;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use std::fmt::{self, Write};

/// With `arbitrary_precision`, serde_json presents a number that is not a 64-bit integer as a map with this key.
const NUMBER_KEY: &str = "$serde_json::private::Number";

impl JsonDocument {
    pub(in crate::model) fn parse(source: SharedText) -> serde_json::Result<Self> {
        let mut document = Self { source: source.clone(), ..Self::default() };
        let mut deserializer = serde_json::Deserializer::from_str(source.as_str());
        EntryVisitor(&mut document).deserialize(&mut deserializer)?;
        deserializer.end()?;
        Ok(document)
    }

    /// A document that is one string.
    pub(in crate::model) fn from_text(source: SharedText) -> Self {
        let entries = vec![Entry::new(EntryKind::String, 0, source.as_str().len())];
        Self { source, entries, ..Self::default() }
    }

    pub fn from_value(value: &Value) -> Self {
        let mut document = Self::default();
        document.push_value(value);
        document
    }

    /// A document that is an object with these members.
    pub fn from_members<'a>(members: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Self {
        let mut document = Self::default();
        document.push_object(members);
        document
    }

    /// An object in which the values of a repeated field form an array.
    pub(in crate::model) fn from_form(fields: impl Iterator<Item = (String, String)>) -> Self {
        // First a flat object, whose duplicate keys are then grouped.
        let mut flat = Self::default();
        for (name, value) in fields {
            flat.push_text(EntryKind::String, &name);
            flat.push_text(EntryKind::String, &value);
        }
        let mut keys: Vec<u32> = (0..flat.entries.len() as u32).step_by(2).collect();
        flat.sort_keys(&mut keys);
        let mut group_starts = Vec::new();
        for position in 0..keys.len() {
            if position == 0 || !flat.has_equal_text(keys[position - 1], keys[position]) {
                group_starts.push(position as u32);
            }
        }
        group_starts.sort_unstable_by_key(|position| keys[*position as usize]);

        let flat_entries = std::mem::take(&mut flat.entries);
        let mut document = flat;
        let object_index = document.open_container();
        for start in group_starts {
            let remaining = &keys[start as usize..];
            let key = flat_entries[remaining[0] as usize];
            let name = |entry: Entry| &document.decoded[entry.position()..][..entry.length()];
            let count = remaining.iter().take_while(|index| name(flat_entries[**index as usize]) == name(key)).count();
            document.entries.push(key);
            let array = (count > 1).then(|| document.open_container());
            document.entries.extend(remaining[..count].iter().map(|index| flat_entries[*index as usize + 1]));
            if let Some(array) = array {
                document.close_array(array, count);
            }
        }
        drop((flat_entries, keys));
        document.close_object(object_index);
        document
    }

    /// Replaces the scalar at `path` with the data of `payload`, without parsing it. Ignores any other `path`.
    pub fn embed_payload(&mut self, path: &[String], payload: Payload) {
        let node_index = path.iter().try_fold(0, |index, key| self.find_child(index, key));
        if let Some(index) = node_index.filter(|index| self.skip_entry(*index) == index + 1) {
            self.entries[index] = Entry::new(EntryKind::Embedded, self.embedded.len(), 0);
            self.embedded.push(payload);
        }
    }

    fn push_value(&mut self, value: &Value) {
        match value {
            Value::Null => self.push_literal(EntryKind::Null),
            Value::Bool(value) => self.push_bool(*value),
            Value::Number(number) => self.push_text(EntryKind::Number, number.as_str()),
            Value::String(text) => self.push_text(EntryKind::String, text),
            Value::Array(elements) => {
                let array = self.open_container();
                for element in elements {
                    self.push_value(element);
                }
                self.close_array(array, elements.len());
            }
            Value::Object(members) => self.push_object(members.iter().map(|(key, value)| (key.as_str(), value))),
        }
    }

    fn push_object<'a>(&mut self, members: impl IntoIterator<Item = (&'a str, &'a Value)>) {
        let object_index = self.open_container();
        for (key, value) in members {
            self.push_text(EntryKind::String, key);
            self.push_value(value);
        }
        self.close_object(object_index);
    }

    fn push_literal(&mut self, kind: EntryKind) {
        self.entries.push(Entry::new(kind, 0, 0));
    }

    fn push_bool(&mut self, value: bool) {
        self.push_literal(if value { EntryKind::True } else { EntryKind::False });
    }

    fn push_integer(&mut self, integer: impl fmt::Display) {
        let offset = self.decoded.len();
        write!(self.decoded, "{integer}").expect("writing to a String cannot fail");
        let position = self.source.as_str().len() + offset;
        self.entries.push(Entry::new(EntryKind::Number, position, self.decoded.len() - offset));
    }

    /// Copies `text` unless it is a slice of the source.
    fn push_text(&mut self, kind: EntryKind, text: &str) {
        let source = self.source.as_str();
        let mut position = text.as_ptr().addr().wrapping_sub(source.as_ptr().addr());
        if position >= source.len() {
            position = source.len() + self.decoded.len();
            self.decoded.push_str(text);
        }
        self.entries.push(Entry::new(kind, position, text.len()));
    }

    /// Returns the index of a placeholder, which `close_array` or `close_object` replaces.
    fn open_container(&mut self) -> usize {
        self.push_literal(EntryKind::Null);
        self.entries.len() - 1
    }

    fn close_array(&mut self, array: usize, element_count: usize) {
        self.entries[array] = Entry::new(EntryKind::Array, self.entries.len(), element_count);
        if element_count > MAX_SCANNED_CHILD_COUNT {
            let table = self.iterate_children(array).map(|index| index as u32).collect();
            self.lookup_tables.insert(array, table);
        }
    }

    fn close_object(&mut self, object_index: usize) {
        let end = self.entries.len();
        self.entries[object_index] = Entry::new(EntryKind::Object, end, 0);
        let mut keys: Vec<u32> = self.iterate_children(object_index).map(|index| index as u32).collect();
        let needs_table = keys.len() > MAX_SCANNED_CHILD_COUNT;
        self.sort_keys(&mut keys);
        keys.dedup_by(|later, first| {
            let is_duplicate = self.has_equal_text(*later, *first);
            if is_duplicate {
                let entry = self.entries[*later as usize];
                self.entries[*later as usize] = Entry::new(EntryKind::DuplicateKey, entry.position(), entry.length());
                self.overriding_values.insert(*first, *later + 1);
            }
            is_duplicate
        });
        self.entries[object_index] = Entry::new(EntryKind::Object, end, keys.len());
        if needs_table {
            self.lookup_tables.insert(object_index, keys.into());
        }
    }

    /// Equal keys stay in document order.
    fn sort_keys(&self, keys: &mut [u32]) {
        keys.sort_by(|left, right| compare_keys(self.get_text(*left as usize), self.get_text(*right as usize)));
    }

    fn has_equal_text(&self, left: u32, right: u32) -> bool {
        self.get_text(left as usize) == self.get_text(right as usize)
    }
}

impl<'de> serde::Deserialize<'de> for JsonDocument {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut document = Self::default();
        EntryVisitor(&mut document).deserialize(deserializer)?;
        Ok(document)
    }
}

/// Appends one key, or one value with its descendants.
struct EntryVisitor<'a>(&'a mut JsonDocument);

impl<'de> DeserializeSeed<'de> for EntryVisitor<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for EntryVisitor<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.0.push_literal(EntryKind::Null);
        Ok(())
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.0.push_bool(value);
        Ok(())
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.0.push_integer(value);
        Ok(())
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.0.push_integer(value);
        Ok(())
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.0.push_text(EntryKind::String, text);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        let array = self.0.open_container();
        let mut element_count = 0;
        while elements.next_element_seed(EntryVisitor(self.0))?.is_some() {
            element_count += 1;
        }
        self.0.close_array(array, element_count);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        let document = self.0;
        let object_index = document.open_container();
        let decoded_length = document.decoded.len();
        while members.next_key_seed(EntryVisitor(document))?.is_some() {
            let is_first_key = document.entries.len() == object_index + 2;
            let is_copied = document.decoded.len() > decoded_length;
            let is_number = is_first_key && is_copied && document.get_text(object_index + 1) == NUMBER_KEY;
            if is_number {
                document.entries.truncate(object_index);
                document.decoded.truncate(decoded_length);
                let number: serde_json::Number = members.next_value::<String>()?.parse().map_err(de::Error::custom)?;
                document.push_text(EntryKind::Number, number.as_str());
                return Ok(());
            }
            members.next_value_seed(EntryVisitor(document))?;
        }
        document.close_object(object_index);
        Ok(())
    }
}
