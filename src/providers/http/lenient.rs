//! Deserializes a vendor's JSON into typed responses, in which any field may be missing, null or of another type.
//!
//! Such a field gets an empty value, so that one unexpected field does not invalidate the whole response:
//!
//! | Field type | Value |
//! |---|---|
//! | `String` | Empty. A number is converted to its digits |
//! | `bool` | `false` |
//! | `Vec<T>` | Empty |
//! | A struct | Each of its fields is empty |
//! | `Option<T>` | `None` if the field is missing or null |
//! | A `#[serde(field_identifier)]` enum | Its last variant, which also holds any unknown string |

use super::{ApiError, ApiErrorKind};
use crate::providers::json::JsonValueExt;
use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeOwned, IntoDeserializer, Visitor,
        value::{MapDeserializer, SeqDeserializer},
    },
    forward_to_deserialize_any,
};
use serde_json::{Error, Value};

/// Converts `json` to a `T`. Fails only if `T` has a field of a type that the table above does not list.
pub(in crate::providers) fn parse_response<T: DeserializeOwned>(json: &Value) -> Result<T, ApiError> {
    T::deserialize(LenientDeserializer(json))
        .map_err(|error| ApiErrorKind::Indeterminate.with_message(format!("the response is invalid: {error}")))
}

/// For `deserialize_with`: returns `None` for any value other than an unsigned integer.
pub(in crate::providers) fn deserialize_integer<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<u64>, D::Error> {
    Ok(u64::deserialize(deserializer).ok())
}

/// For `deserialize_with`: returns `None` for any value other than a string.
pub(in crate::providers) fn deserialize_string<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    Ok(<&str>::deserialize(deserializer).ok().map(str::to_owned))
}

struct LenientDeserializer<'de>(&'de Value);

impl<'de> Deserializer<'de> for LenientDeserializer<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(*self.0 == true)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_string(self.0.to_text())
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::String(text) => visitor.visit_str(text),
            other => visitor.visit_str(&other.to_text()),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(self.0.as_slice_or_empty().iter().map(Self)))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        field_names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let fields = field_names.iter().map(|&name| (name, Self(&self.0[name])));
        visitor.visit_map(MapDeserializer::new(fields))
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf
        unit unit_struct newtype_struct tuple tuple_struct map enum ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Error> for LenientDeserializer<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[derive(Debug, Deserialize, PartialEq)]
    #[serde(field_identifier, rename_all = "snake_case")]
    enum Status {
        Success,
        Other(String),
    }

    #[derive(Debug, Deserialize, PartialEq)]
    struct Job {
        status: Status,
        name: String,
        is_optional: bool,
        children: Vec<Job>,
        #[serde(deserialize_with = "deserialize_integer")]
        id: Option<u64>,
        #[serde(deserialize_with = "deserialize_string")]
        hash: Option<String>,
    }

    #[test]
    fn missing_null_and_mistyped_fields_are_empty() {
        let expected = Job {
            status: Status::Other(String::new()),
            name: String::new(),
            is_optional: false,
            children: Vec::new(),
            id: None,
            hash: None,
        };
        for json in [
            json!({}),
            json!(null),
            json!(["success"]),
            json!({"status": null, "name": null, "is_optional": null, "children": null, "id": null, "hash": null}),
            json!({"status": {"success": null}, "name": [], "is_optional": 1, "children": 1, "id": "1", "hash": 1}),
        ] {
            assert_eq!(parse_response::<Job>(&json).unwrap(), expected, "{json}");
        }
    }

    #[test]
    fn numbers_convert_to_text_and_unknown_variants_keep_their_text() {
        let json = json!({"status": "success", "name": 7, "id": 8, "hash": "abc", "children": [{"status": "new"}]});
        let job: Job = parse_response(&json).unwrap();
        assert_eq!(job.status, Status::Success);
        assert_eq!(job.name, "7");
        assert_eq!(job.id, Some(8));
        assert_eq!(job.hash.as_deref(), Some("abc"));
        assert_eq!(job.children[0].status, Status::Other("new".into()));
    }
}
