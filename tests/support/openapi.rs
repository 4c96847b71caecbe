//! Holding a reply against the OpenAPI document.

use std::sync::LazyLock;

use serde_json::Value;

pub const DOCUMENT: &str = include_str!("../../src/frontend/http/openapi.json");

/// Every schema of a reply, by its JSON pointer.
static SCHEMAS: LazyLock<(boon::Schemas, Vec<(String, boon::SchemaIndex)>)> = LazyLock::new(|| {
    let document: Value = serde_json::from_str(DOCUMENT).unwrap();
    let (mut compiler, mut schemas, mut found) = (boon::Compiler::new(), boon::Schemas::new(), Vec::new());
    compiler.add_resource("urn:openapi", document.clone()).unwrap();
    for (path, item) in document["paths"].as_object().unwrap() {
        for (status, response) in item["post"]["responses"].as_object().into_iter().flatten() {
            let pointer =
                pointer(path, status, response["content"].as_object().unwrap().keys().next().unwrap());
            found.push((
                pointer.clone(),
                compiler.compile(&format!("urn:openapi#{pointer}"), &mut schemas).unwrap(),
            ));
        }
    }
    (schemas, found)
});

fn pointer(path: &str, status: &str, content_type: &str) -> String {
    let escape = |part: &str| part.replace('/', "~1").replace('{', "%7B").replace('}', "%7D");
    format!("/paths/{}/post/responses/{status}/content/{}/schema", escape(path), escape(content_type))
}

/// Every reply that a test gets from the publish API goes through here.
#[track_caller]
pub fn check(path: &str, status: u16, content_type: &str, body: &str) {
    let templates = [
        ("/v1/publish/", "/v1/publish/{exchange}/{key}"),
        ("/v1/batch", "/v1/batch"),
        ("/api/", "/api/exchanges/{vhost}/{name}/publish"),
    ];
    let Some((_, template)) = templates.iter().find(|(start, _)| path.starts_with(start)) else { return };
    let wanted = pointer(template, &status.to_string(), content_type);
    let (_, schema) =
        SCHEMAS.1.iter().find(|known| known.0 == wanted).unwrap_or_else(|| panic!("undocumented: {wanted}"));
    for line in body.lines().take(2000) {
        let value = serde_json::from_str(line).unwrap();
        SCHEMAS.0.validate(&value, *schema).unwrap_or_else(|error| panic!("{line}: {error:#}"));
    }
}
