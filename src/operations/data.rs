//! A payload inside a request or a response.

use super::local_files;
use crate::{
    model::{self, JsonDocument, Payload, PayloadFormat, Result},
    store::memory::LARGE_BODY_BYTES,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _, ser::Error as _};
use serde_json::value::RawValue;
use std::borrow::Cow;

/// Any JSON value, kept verbatim and subject to the same limits as a webhook body.
#[derive(Clone, Debug)]
pub struct JsonPayload(pub Payload);

impl JsonPayload {
    pub fn parse(json: impl Into<bytes::Bytes>) -> Result<Self> {
        Payload::parse(json.into(), Some("application/json")).map(Self)
    }

    /// For a flag: JSON, `@file`, or `@-` for standard input.
    pub fn parse_argument(text: &str) -> Result<Self> {
        let data = Self::parse(local_files::read_argument(text)?).map_err(|error| {
            match std::path::Path::new(text).is_file() {
                true => error.with_hint(format!("to read that file, write @{text}")),
                false => error,
            }
        })?;
        if data.0.format() == PayloadFormat::Json {
            Ok(data)
        } else {
            Err(model::Error::invalid("the value is empty").with_hint("pass JSON, such as {}"))
        }
    }

    /// No data counts as an empty object.
    pub(crate) fn into_payload_or_empty(data: Option<Self>) -> Result<Payload> {
        data.map_or_else(|| Self::parse("{}"), Ok).map(|data| data.0)
    }
}

impl Serialize for JsonPayload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serialize_payload(&self.0, serializer)
    }
}

/// A JSON body is serialized verbatim, without building its document.
fn serialize_payload<S: Serializer>(payload: &Payload, serializer: S) -> Result<S::Ok, S::Error> {
    if payload.format() != PayloadFormat::Json {
        return payload.without_document().root().serialize(serializer);
    }
    serde_json::from_str::<&RawValue>(&payload.decode_json()).map_err(S::Error::custom)?.serialize(serializer)
}

/// A step's output. That of a `wait` step is as large as a payload.
#[derive(Clone, Debug)]
pub struct StepOutput(pub Payload);

impl Serialize for StepOutput {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A pretty printer indents a document, but not verbatim text.
        if self.0.bytes().len() <= LARGE_BODY_BYTES {
            return self.0.root().serialize(serializer);
        }
        serialize_payload(&self.0, serializer)
    }
}

/// Unlike [`JsonPayload`], it can be deserialized inside a flattened struct.
impl<'de> Deserialize<'de> for StepOutput {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = serde_json::to_vec(&JsonDocument::deserialize(deserializer)?.root()).map_err(D::Error::custom)?;
        Ok(Self(Payload::from_stored(json.into(), PayloadFormat::Json, "utf-8")))
    }
}

impl<'de> Deserialize<'de> for JsonPayload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse(String::from(Box::<str>::from(Box::<RawValue>::deserialize(deserializer)?)))
            .map_err(D::Error::custom)
    }
}

impl schemars::JsonSchema for JsonPayload {
    fn schema_name() -> Cow<'static, str> {
        "Data".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({})
    }
}
