//! The OpenAPI document, generated from the registry and the request and response types.

use super::conventions;
use crate::{
    model::Object,
    operations::{
        operation::AccessLevel,
        registry::{OPERATIONS, OperationEntry},
    },
    server::response::ProblemDetails,
};
use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

pub(crate) fn build_document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .for_serialize()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut generator = settings.into_generator();
    let mut paths = json!({});
    for entry in OPERATIONS {
        paths[entry.endpoint.path][entry.endpoint.method.to_lowercase()] = build_operation(entry, &mut generator);
    }
    let problem = json!({ "application/problem+json": { "schema": generator.subschema_for::<ProblemDetails>() } });
    json!({
        "openapi": "3.1.0",
        "info": { "title": "flowtrig", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION") },
        "servers": [{ "url": conventions::BASE_PATH }],
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "responses": { "Problem": { "description": "The cause of the error, and the next step.", "content": problem } },
            "schemas": generator.take_definitions(true),
        },
    })
}

fn build_operation(entry: &OperationEntry, generator: &mut SchemaGenerator) -> Value {
    let request_schema = (entry.request_schema)();
    let endpoint = entry.endpoint;
    let mut parameters = Vec::new();
    let mut body_properties = Object::new();
    for property in request_schema.list_properties() {
        let is_path_parameter = endpoint.path.contains(&format!("{{{}}}", property.name));
        if is_path_parameter || !conventions::has_body(endpoint.method) {
            parameters.push(json!({
                "name": property.name,
                "in": if is_path_parameter { "path" } else { "query" },
                "required": is_path_parameter || request_schema.is_required(property.name),
                "schema": remove_null_from_schema(property.schema),
            }));
        } else {
            body_properties.insert(property.name.into(), property.schema.clone());
        }
    }
    if endpoint.access != AccessLevel::Read && endpoint.method != "GET" {
        let description = "For 7 days, repeating the request with this key returns the first response.";
        parameters.push(json!({ "name": "Idempotency-Key", "in": "header", "description": description, "schema": { "type": "string", "minLength": 1 } }));
    }
    let mut content = json!({ "application/json": { "schema": (entry.response_schema)(generator) } });
    if conventions::supports_streaming(entry) {
        content["text/event-stream"] =
            json!({ "schema": { "type": "string", "description": "The data of each event is one JSON response." } });
    }
    let problem = json!({ "$ref": "#/components/responses/Problem" });
    let mut operation = json!({
        "operationId": entry.name,
        "tags": [entry.group],
        "description": request_schema.description(),
        "x-access": format!("{:?}", endpoint.access).to_lowercase(),
        "parameters": parameters,
        "responses": { "200": { "description": "Success.", "content": content }, "4XX": problem, "503": problem },
    });
    if !body_properties.is_empty() {
        let required: Vec<_> = body_properties.keys().filter(|name| request_schema.is_required(name)).collect();
        let schema = json!({ "type": "object", "properties": body_properties, "required": required, "additionalProperties": false });
        operation["requestBody"] =
            json!({ "required": !required.is_empty(), "content": { "application/json": { "schema": schema } } });
    }
    operation
}

/// An optional parameter is omitted, never null.
fn remove_null_from_schema(schema: &Value) -> Value {
    let mut schema = schema.clone();
    for keyword in ["type", "enum"] {
        if let Some(Value::Array(items)) = schema.get_mut(keyword) {
            items.retain(|item| !item.is_null() && item != "null");
        }
    }
    schema
}
