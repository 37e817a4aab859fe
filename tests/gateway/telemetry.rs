//! Spans, log records and metrics, decoded with OpenTelemetry's own protobuf types.

use std::collections::HashMap;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::logs::v1::LogRecord;
use opentelemetry_proto::tonic::metrics::v1::{metric::Data, number_data_point::Value::AsDouble};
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

/// The requests that were sent to one signal's path, or to its gRPC service.
fn received<T: Message + Default>(collector: &Tool, path: &str, service: &str) -> Vec<T> {
    let bodies = collector.seen().into_iter().filter_map(|seen| match &*seen.line {
        line if line == format!("POST /v1/{path}") => Some(seen.body),
        line if line == format!("POST /opentelemetry.proto.collector.{service}Service/Export") => {
            Some(seen.body.slice(5..))
        }
        _ => None,
    });
    bodies.map(|body| T::decode(body).unwrap()).collect()
}

pub fn spans(collector: &Tool) -> Vec<Span> {
    let requests = received::<ExportTraceServiceRequest>(collector, "traces", "trace.v1.Trace");
    let resources = requests.into_iter().flat_map(|it| it.resource_spans);
    resources.flat_map(|resource| resource.scope_spans).flat_map(|scope| scope.spans).collect()
}

pub fn logs(collector: &Tool) -> Vec<LogRecord> {
    let requests = received::<ExportLogsServiceRequest>(collector, "logs", "logs.v1.Logs");
    let resources = requests.into_iter().flat_map(|it| it.resource_logs);
    resources.flat_map(|resource| resource.scope_logs).flat_map(|scope| scope.log_records).collect()
}

fn body(record: &LogRecord) -> Value {
    let Some(Any::StringValue(text)) = &record.body.as_ref().unwrap().value else { panic!() };
    serde_json::from_str(text).unwrap()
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
    for path in ["traces", "logs", "metrics"] {
        let seen = collector.seen().into_iter().find(|it| it.line.ends_with(path)).unwrap();
        assert_eq!(seen.headers["x-tenant"], "soc");
        assert_has(String::from_utf8_lossy(&seen.body), "billing-sidecar");
    }
    assert_eq!(logs(&collector).iter().filter(|it| it.event_name == "aegis.decision").count(), 2);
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

#[test]
fn decisions_also_leave_as_log_records_and_the_metrics_as_otlp() {
    for protocol in ["http/protobuf", "grpc"] {
        let collector = collector(protocol == "grpc");
        let settings = format!(
            "telemetry = {{ otlp_endpoint = \"http://{}\", otlp_protocol = \"{protocol}\" }}",
            collector.address
        );
        let mut gateway = Gateway::start(&settings, &[PERMIT_ALL, CAP]);
        let request = gateway
            .request("POST /pay/refunds")
            .header("traceparent", &format!("00-{TRACE_ID}-{PARENT}-01"));
        let denied = gateway.decision_of(&request.json(LARGE).send());
        eventually("it is exported", || logs(&collector).into_iter().find(|it| body(it) == denied));
        gateway.refund(r#"{"amount": 1}"#);
        gateway.stop();

        let all = logs(&collector);
        let said = Vec::from_iter(all.iter().map(|it| (&*it.event_name, &*it.severity_text)));
        assert_eq!(
            said,
            [("aegis.event", "INFO"), ("aegis.decision", "WARN"), ("aegis.decision", "INFO")]
        );
        assert_eq!(hex::encode(&all[1].trace_id), TRACE_ID);
        assert!(all[1].attributes.iter().any(|it| it.key == "aegis.policy_ids"));

        let mut export =
            received::<ExportMetricsServiceRequest>(&collector, "metrics", "metrics.v1.Metrics")
                .pop()
                .unwrap();
        let metrics = export.resource_metrics.remove(0).scope_metrics.remove(0).metrics;
        let data = |name| metrics.iter().find(|it| it.name == name).unwrap().data.clone().unwrap();
        let (Data::Sum(decisions), Data::Histogram(seconds)) =
            (data("aegis_decisions"), data("aegis_decision_seconds"))
        else {
            panic!()
        };
        assert!(decisions.is_monotonic && decisions.data_points.len() == 2);
        assert!(
            decisions
                .data_points
                .iter()
                .all(|it| it.value == Some(AsDouble(1.0)) && it.attributes[1].key == "action")
        );
        let point = &seconds.data_points[0];
        assert_eq!(
            (point.count, point.bucket_counts.iter().sum(), point.bucket_counts.len()),
            (2, 2, point.explicit_bounds.len() + 1)
        );
    }
}

#[test]
fn log_records_wait_in_the_trace_for_a_collector_that_is_away() {
    let collector = Tool::start();
    collector.answers(503, &[], "");
    let mut gateway = Gateway::prepare("trace.segment_size = \"4KiB\"", &[PERMIT_ALL]);
    gateway.env = vec![
        ("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", format!("http://{}/v1/logs", collector.address)),
        ("OTEL_BLRP_SCHEDULE_DELAY", "20".into()),
    ];
    gateway.run();
    let seqs: std::collections::BTreeSet<_> =
        (0..20).map(|_| gateway.refund("{}").seq() as u64).collect();
    eventually("it is behind", || (gateway.metric("aegis_logs_behind") >= 40.0).then_some(()));
    collector.answers(200, &[], "");
    eventually("it has caught up", || {
        (gateway.metric("aegis_logs_exported_total") == 21.0).then_some(())
    });
    assert!(
        seqs.is_subset(
            &logs(&collector).iter().map(|it| body(it)["seq"].as_u64().unwrap()).collect()
        )
    );
    assert!(collector.seen().iter().all(|it| it.line == "POST /v1/logs"));
}

#[test]
fn evictions_and_the_stores_latency_are_measured() {
    let gateway = Gateway::start(
        "memory.events = { tier = \"log\", max_entries = 2 }\nmemory.pad = { tier = \"scratch\", max_bytes = \"3KiB\" }",
        &[PERMIT_ALL],
    );
    for n in 0..5 {
        gateway.request("POST /v1/memory/events/a").json(r#"{"value": 1}"#).send().expect(200);
        gateway
            .request(&format!("PUT /v1/memory/pad/{n}"))
            .json(r#"{"value": 1}"#)
            .send()
            .expect(200);
    }
    assert_eq!(
        ["log", "scratch"]
            .map(|tier| gateway.metric(&format!("aegis_evictions_total{{tier=\"{tier}\"}}"))),
        [3.0; 2]
    );
    assert!(gateway.metric(r#"aegis_storage_seconds_count{operation="write"}"#) >= 5.0);
}
