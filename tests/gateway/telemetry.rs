//! Spans, decoded with OpenTelemetry's own protobuf types, and metrics.

use std::collections::HashMap;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;

use crate::harness::*;

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT: &str = "b7ad6b7169203331";

pub fn collector(grpc: bool) -> Tool {
    let collector = Tool::start();
    collector.answers_with(move || {
        let status = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let frames = [Frame::data(Bytes::from_static(&[0; 5])), Frame::trailers(status)];
        let body = BodyExt::boxed(StreamBody::new(futures_util::stream::iter(frames.map(Ok))));
        if grpc {
            respond(200, &[("content-type", "application/grpc")], "").map(|_| body)
        } else {
            respond(200, &[], "")
        }
    });
    collector
}

pub fn spans(collector: &Tool) -> Vec<Span> {
    let requests = collector.seen().into_iter().map(|seen| match seen.line.as_str() {
        "POST /v1/traces" => seen.body,
        "POST /opentelemetry.proto.collector.trace.v1.TraceService/Export" => seen.body.slice(5..),
        other => panic!("the collector got {other}"),
    });
    let resources =
        requests.flat_map(|body| ExportTraceServiceRequest::decode(body).unwrap().resource_spans);
    resources.flat_map(|resource| resource.scope_spans).flat_map(|scope| scope.spans).collect()
}

pub fn attributes(span: &Span) -> HashMap<&str, Value> {
    let plain = |value: &Any| match value {
        Any::StringValue(text) => json!(text),
        Any::DoubleValue(number) => json!(number),
        _ => Value::Null,
    };
    span.attributes
        .iter()
        .map(|pair| (&*pair.key, plain(pair.value.as_ref().unwrap().value.as_ref().unwrap())))
        .collect()
}

#[test]
fn each_decision_is_a_span_that_continues_the_callers_trace() {
    for protocol in ["http/protobuf", "grpc"] {
        let collector = collector(protocol == "grpc");
        let settings = format!(
            "telemetry = {{ otlp_endpoint = \"http://{}\", otlp_protocol = \"{protocol}\" }}",
            collector.address
        );
        let mut gateway = Gateway::start(&settings, &[PERMIT_ALL, CAP]);
        let request = gateway
            .request("POST /pay/refunds")
            .header("traceparent", &format!("00-{TRACE_ID}-{PARENT}-00"));
        let record = gateway
            .decision_of(&request.header("tracestate", "a=b").json(r#"{"amount":1}"#).send());
        gateway.refund(r#"{"amount":501}"#);
        gateway.stop();

        let [allowed, denied] = <[Span; 2]>::try_from(spans(&collector)).unwrap();
        assert_eq!(
            [hex::encode(&allowed.trace_id), hex::encode(&allowed.parent_span_id)],
            [TRACE_ID, PARENT]
        );
        let passed_on = gateway.tool.last().headers;
        assert_eq!(
            passed_on["traceparent"],
            format!("00-{TRACE_ID}-{}-00", hex::encode(&allowed.span_id))
        );
        assert_eq!(passed_on["tracestate"], "a=b");
        let found = attributes(&allowed);
        for field in ["agent_id", "tool", "decision", "reason", "policy_version"] {
            assert_eq!(found[&*format!("aegis.{field}")], record[field]);
        }
        assert_eq!(
            (&found["aegis.estimated_cost"], &record["parent_span"]),
            (&json!(0.01), &json!(PARENT))
        );
        assert!(found["aegis.latency_ms"].as_f64() > Some(0.0));
        assert_eq!(attributes(&denied)["aegis.reason"], "over the cap");
    }
}

#[test]
fn the_standard_variables_work() {
    let collector = collector(false);
    let mut gateway = Gateway::prepare("", &[PERMIT_ALL]);
    gateway.env = vec![
        ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.address)),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=soc".into()),
        ("OTEL_SERVICE_NAME", "billing-sidecar".into()),
        ("OTEL_TRACES_SAMPLER", "parentbased_always_on".into()),
    ];
    gateway.run();
    for flags in ["00", "01"] {
        gateway
            .request("GET /web/a")
            .header("traceparent", &format!("00-{TRACE_ID}-{PARENT}-{flags}"))
            .send();
    }
    eventually("a span is exported", || {
        (gateway.metric("aegis_spans_exported_total") > 0.0).then_some(())
    });
    gateway.stop();
    assert_eq!(spans(&collector).len(), 1);
    assert_eq!(collector.last().headers["x-tenant"], "soc");
    assert_has(String::from_utf8_lossy(&collector.last().body), "billing-sidecar");
}

#[test]
fn a_dead_or_hung_collector_costs_only_spans() {
    let hung = Tool::start();
    let _never = hung.hangs();
    for (address, protocol) in [
        ("127.0.0.1:1".to_owned(), "grpc"),
        ("127.0.0.1:1".into(), "http/protobuf"),
        (hung.address.to_string(), "http/protobuf"),
    ] {
        let mut gateway = Gateway::prepare(
            &format!("telemetry.otlp_endpoint = \"http://{address}\""),
            &[PERMIT_ALL],
        );
        gateway.env = [
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "8"),
            ("OTEL_BSP_EXPORT_TIMEOUT", "100"),
        ]
        .map(|(name, value)| (name, value.to_owned()))
        .into();
        gateway.run();
        (0..20).for_each(|_| drop(gateway.refund("{}").expect(200)));
        eventually("every span is counted as dropped", || {
            (gateway.metric("aegis_spans_dropped_total") == 20.0).then_some(())
        });
        gateway.probe("/readyz").expect(200);
    }
}

#[test]
fn metrics_count_decisions_and_an_agent_cannot_add_series() {
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    let series = |n: usize| {
        gateway.refund(r#"{"amount":501}"#);
        for line in [
            format!("GET /nowhere{n}"),
            format!("GET /pay/{n}"),
            format!("M{n} /web/{n}"),
            format!("GET /v1/memory/profile/{n}"),
        ] {
            let reply = gateway.request(&line).send();
            if reply.decision() == "allow" {
                gateway.outcome_of(&reply);
            }
        }
        gateway.probe("/metrics").text().lines().count()
    };
    assert_eq!(series(1), series(2));
    assert_eq!(gateway.metric(r#"aegis_decisions_total{agent="billing",action="pay.refund",decision="deny",enforced="true"}"#), 2.0);
    assert!(
        gateway
            .logs()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).unwrap()["level"].is_string())
    );
}
