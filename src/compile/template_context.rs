//! The namespace of variables that filters and templates read.

use super::path::{PathSegment, ValuePath, visit_path_values};
use crate::model::{Event, EventBody, JsonDocument, JsonNode, Object, Payload};
use serde_json::{Value, json};
use std::{
    io,
    sync::{Arc, OnceLock},
};

/// Top-level names that never fall back to the payload, even if they have no value.
const RESERVED_NAMES: [&str; 6] = ["event", "headers", "card", "gates", "run", "steps"];

/// The variables of one event. Clones share their data, which is parsed or built on first access.
#[derive(Clone, Debug)]
pub struct TemplateContext(Arc<TemplateContextInner>);

#[derive(Debug)]
struct TemplateContextInner {
    event: Event,
    body: EventBody,
    /// The values of `card`, `gates`, `run`, `steps` and `event.merged`. Empty if there is no run.
    extra_fields: Object,
    embedded: Vec<EmbeddedPayload>,
    builtin_fields: OnceLock<JsonDocument>,
}

/// JSON data of any size under a built-in name, such as a step's output. It is parsed on first access.
#[derive(Debug)]
pub struct EmbeddedPayload {
    /// The path, from the root of the namespace, of the null placeholder that `payload` replaces.
    path: Vec<String>,
    payload: Payload,
}

impl EmbeddedPayload {
    pub fn new(path: &[&str], payload: Payload) -> Self {
        Self { path: path.iter().map(|key| (*key).into()).collect(), payload }
    }
}

impl TemplateContext {
    pub fn new(event: Event, body: EventBody) -> Self {
        Self::with_extra_fields(event, body, Object::new(), Vec::new())
    }

    /// Creates a context with `extra_fields` as top-level names, except `merged`, which becomes `event.merged`.
    pub fn with_extra_fields(
        event: Event,
        body: EventBody,
        extra_fields: Object,
        embedded: Vec<EmbeddedPayload>,
    ) -> Self {
        Self(Arc::new(TemplateContextInner { event, body, extra_fields, embedded, builtin_fields: OnceLock::new() }))
    }

    pub fn event(&self) -> &Event {
        &self.0.event
    }

    pub fn body(&self) -> &EventBody {
        &self.0.body
    }

    pub fn payload(&self) -> &Payload {
        &self.0.body.payload
    }

    /// Frees the parsed documents, unless a clone shares this context.
    pub fn release_documents(&mut self) {
        if let Some(inner) = Arc::get_mut(&mut self.0) {
            inner.body.payload = inner.body.payload.without_document();
            inner.builtin_fields.take();
            for embedded in &mut inner.embedded {
                embedded.payload = embedded.payload.without_document();
            }
        }
    }

    fn get_or_build_builtin_fields(&self) -> &JsonDocument {
        self.0.builtin_fields.get_or_init(|| {
            let TemplateContextInner { body, extra_fields, embedded, .. } = &*self.0;
            let mut event = build_event_fields(self.event());
            if let Some(Value::Object(event_fields)) = body.normalized_fields.get("event") {
                for (name, value) in event_fields {
                    event[name] = value.clone();
                }
            }
            if let Some(merged) = extra_fields.get("merged") {
                event["merged"] = merged.clone();
            }
            let headers = Value::Object(body.headers.clone());
            let members = body.normalized_fields.iter().chain(extra_fields).map(|(name, value)| (name.as_str(), value));
            let members = members.filter(|(name, _)| !matches!(*name, "event" | "merged"));
            let mut document = JsonDocument::from_members(members.chain([("event", &event), ("headers", &headers)]));
            for EmbeddedPayload { path, payload } in embedded {
                document.embed_payload(path, payload.clone());
            }
            document
        })
    }

    /// Calls `visit` with each value at `path` until it returns true. Returns whether any call returned true.
    pub fn visit_values<'a>(&'a self, path: &ValuePath, visit: &mut dyn FnMut(JsonNode<'a>) -> bool) -> bool {
        let remaining_segments = path.0.get(1..).unwrap_or_default();
        match (path.root(), remaining_segments) {
            (Some("data"), _) => return visit_path_values(self.payload().root(), remaining_segments, visit),
            (Some("headers"), [PathSegment::Key(name)]) => {
                let mut headers =
                    self.get_or_build_builtin_fields().root().get("headers").into_iter().flat_map(JsonNode::members);
                return headers.any(|(key, value)| key.eq_ignore_ascii_case(name) && visit(value));
            }
            (Some(name), _) if RESERVED_NAMES.contains(&name) => {
                return visit_path_values(self.get_or_build_builtin_fields().root(), &path.0, visit);
            }
            _ => {}
        }
        let is_normalized = path.root().is_some_and(|name| self.body().normalized_fields.contains_key(name))
            && visit_path_values(self.get_or_build_builtin_fields().root(), &path.0, &mut |_| true);
        let root = if is_normalized { self.get_or_build_builtin_fields().root() } else { self.payload().root() };
        visit_path_values(root, &path.0, visit)
    }

    pub fn find_value(&self, path: &ValuePath) -> Option<JsonNode<'_>> {
        let mut first_value = None;
        self.visit_values(path, &mut |value| first_value.replace(value).is_none());
        first_value
    }

    /// Returns `path` with the prefix `data.` if the payload contains it, for a payload key that a built-in name
    /// shadows.
    pub fn suggest_data_path(&self, path: &ValuePath) -> Option<String> {
        visit_path_values(self.payload().root(), &path.0, &mut |_| true).then(|| format!("data.{path}"))
    }

    /// Writes the whole namespace as JSON text.
    pub fn write_json(&self, writer: &mut impl io::Write) -> io::Result<()> {
        writer.write_all(br#"{"data":"#)?;
        self.payload().write_json(writer)?;
        writer.write_all(b",")?;
        self.get_or_build_builtin_fields().write_members(writer)?;
        writer.write_all(b"}")
    }
}

/// Builds the value of the template variable `event`.
pub fn build_event_fields(event: &Event) -> Value {
    json!({ "id": event.id, "type": event.kind, "source": event.source, "key": event.key, "time": event.occurred_at })
}

#[cfg(test)]
impl TemplateContext {
    pub fn build_sample(event_type: &str, json: &str) -> Self {
        use crate::model::{EventRoute, NewEvent, Timestamp};
        let payload = Payload::parse(json.to_owned().into(), Some("application/json")).unwrap();
        let (event, mut body) =
            Event::from_new_event(NewEvent::from_kind(event_type), EventRoute::Sent, payload, Timestamp(0));
        body.headers.insert("x-github-event".into(), "push".into());
        body.normalized_fields.insert("issue".into(), json!({ "title": "Normalised" }));
        Self::new(event, body)
    }
}
