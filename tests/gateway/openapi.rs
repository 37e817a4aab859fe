//! Tools from an OpenAPI file.

use crate::harness::*;

const SPEC: &str = r##"openapi: 3.0.3
info: {title: Shop, version: 1.0}
paths:
  /orders/{id}/refunds:
    parameters:
      - $ref: '#/components/parameters/Id'
    post:
      operationId: refunds/create
      parameters:
        - {name: notify, in: query, schema: {type: boolean}}
      requestBody:
        content:
          application/json:
            schema: {$ref: '#/components/schemas/Refund'}
      responses:
        200: {description: done}
  /orders/{id}/notes:
    put:
      parameters:
        - {name: draft, in: query, schema: {type: boolean}}
      requestBody:
        content:
          text/plain: {}
  /people/{name}:
    patch:
      operationId: rename
      requestBody:
        content:
          application/json:
            schema: {properties: {name: {type: string}}}
  /compare/{a}...{b}:
    get: {}
  /people/all:
    patch:
      operationId: rename
      requestBody: {$ref: 'other.yaml#/Body'}
  /files/*:
    get: {}
components:
  parameters:
    Id: {name: id, in: path, required: true, schema: {type: integer}}
  schemas:
    Refund:
      required: [money]
      properties:
        money:
          required: [amount]
          properties:
            amount: {type: number}
            country: {enum: [NO, SE]}
        reason: {oneOf: [{type: string}, {type: integer}]}
"##;
const SETTINGS: &str =
    "upstreams.shop = { url = \"TOOL\", openapi = \"spec\", tools.rename.cost = 3 }";
const RULE: &str = r#"forbid (principal, action == Action::"shop.refunds/create", resource)
when { context.input.money.amount.greaterThan(decimal("5.0")) || context.input.id == 13 };"#;

fn with_spec(spec: impl AsRef<[u8]>) -> Gateway {
    let gateway = Gateway::prepare(SETTINGS, &[PERMIT_ALL, RULE]);
    gateway.write("spec", spec);
    gateway
}

#[test]
fn operations_are_actions_and_their_schemas_are_input() {
    let mut gateway = with_spec(SPEC);
    gateway.run();
    for (id, amount, status) in [(1, "5", 200), (1, "6", 403), (13, "5", 403), (1, "\"5\"", 403)] {
        gateway
            .request(&format!("POST /shop/orders/{id}/refunds?notify=1"))
            .json(&format!(r#"{{"money":{{"amount":{amount}}}}}"#))
            .send()
            .expect(status);
    }
    let note = gateway
        .request("PUT /shop/orders/1/notes?draft=1")
        .body("text/plain", "fine")
        .send()
        .expect(200);
    assert_eq!(gateway.decision_of(&note)["action"], "shop.put_orders_id_notes");
    let renamed =
        gateway.request("PATCH /shop/people/a").json(r#"{"name":"b"}"#).send().expect(200);
    assert_eq!(gateway.decision_of(&renamed)["cost"], 3.0);
    for (line, action) in [
        ("GET /shop/compare/a...b", "shop.get_compare_a_b"),
        ("PATCH /shop/people/all", "shop.patch_people_all"),
    ] {
        assert_eq!(gateway.decision_of(&gateway.request(line).send())["action"], action);
    }
    gateway.request("GET /shop/files/a").send().refused(403, "no tool");

    let warnings = gateway.cli("policy check").stderr;
    assert_has(&warnings, "`GET /files/*` is left out");
    assert_has(&warnings, "`shop.refunds/create`: reason");
}

#[test]
fn the_file_loads_however_it_is_saved() {
    let expected = with_spec(SPEC).output("policy schema");
    assert_has(&expected, r#""country"?: String"#);
    let options = serde_saphyr::options! { strict_booleans: true };
    let json =
        format!("{:#}", serde_saphyr::from_str_with_options::<Value>(SPEC, options).unwrap())
            .replace("3.0.3", "3.1.0");
    let utf16 = |text: &str| {
        format!("\u{FEFF}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()
    };
    for saved in [
        format!("\u{FEFF}---\n{SPEC}").replace('\n', "\r\n").into(),
        utf16(SPEC),
        utf16(&json),
        format!("// ours\n{json}").into(),
        json.into(),
    ] {
        assert_eq!(with_spec(saved).output("policy schema"), expected);
    }
}

#[test]
fn a_file_that_cannot_be_used_says_why() {
    for (spec, cause) in [
        ("swagger: '2.0'", "not OpenAPI 3"),
        ("{\n\"a\": ]", "spec:2"),
        ("a: [", "not YAML"),
        ("openapi: 3.1.0", "no operations"),
    ] {
        assert_has(with_spec(spec).failure("policy check"), cause);
    }
}
