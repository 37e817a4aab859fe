//! The metrics as OTLP has them. They are read from what `/metrics` gives, so the two cannot differ.

use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value::AsDouble;
use opentelemetry_proto::tonic::metrics::v1::{
    AggregationTemporality, Gauge, Histogram, HistogramDataPoint, Metric, NumberDataPoint, Sum,
};

use super::attribute;

/// `times` are those of the start and of now. No label's value has a quote or a backslash.
pub(super) fn of(text: &str, times: (u64, u64)) -> Vec<Metric> {
    let mut all = Vec::<Metric>::new();
    for line in text.lines() {
        let mut words = line.splitn(4, ' ').skip(2);
        if line.starts_with("# HELP ") {
            let [name, description] =
                [words.next(), words.next()].map(|it| it.unwrap_or_default().to_owned());
            all.push(Metric { name, description, ..Metric::default() });
        } else if let Some(metric) = all.last_mut().filter(|_| line.starts_with("# TYPE ")) {
            let aggregation_temporality = AggregationTemporality::Cumulative.into();
            let sort = words.nth(1).unwrap_or_default();
            metric.name += if sort == "info" { "_info" } else { "" };
            metric.data = Some(match sort {
                "counter" => Data::Sum(Sum {
                    data_points: Vec::new(),
                    aggregation_temporality,
                    is_monotonic: true,
                }),
                "histogram" => {
                    Data::Histogram(Histogram { data_points: Vec::new(), aggregation_temporality })
                }
                _ => Data::Gauge(Gauge::default()),
            });
        } else if let Some(data) = all.last_mut().and_then(|it| it.data.as_mut()) {
            add(data, line, times);
        }
    }
    all
}

fn add(
    data: &mut Data,
    sample: &str,
    (start_time_unix_nano, time_unix_nano): (u64, u64),
) -> Option<()> {
    let (series, value) = sample.rsplit_once(' ')?;
    let ((name, labels), value) =
        (series.split_once('{').unwrap_or((series, "")), value.parse::<f64>().ok()?);
    let labels = labels.split('"').collect::<Vec<_>>();
    let labels =
        labels.as_chunks().0.iter().map(|[name, value]| (name.trim_matches([',', '=']), *value));
    let attributes: Vec<KeyValue> = labels
        .clone()
        .map(|(name, value)| attribute(name.into(), Any::StringValue(value.into())))
        .collect();
    match data {
        Data::Sum(Sum { data_points, .. }) | Data::Gauge(Gauge { data_points }) => {
            let value = Some(AsDouble(value));
            data_points.push(NumberDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano,
                value,
                ..Default::default()
            });
        }
        // Each series gives its sum, its count, and then its buckets.
        Data::Histogram(Histogram { data_points, .. }) if name.ends_with("_sum") => {
            let sum = Some(value);
            data_points.push(HistogramDataPoint {
                attributes,
                start_time_unix_nano,
                time_unix_nano,
                sum,
                ..Default::default()
            });
        }
        Data::Histogram(Histogram { data_points, .. }) => {
            let point = data_points.last_mut()?;
            match labels.into_iter().find(|(name, _)| *name == "le") {
                Some((_, bound)) => {
                    point
                        .explicit_bounds
                        .extend(bound.parse::<f64>().ok().filter(|it| it.is_finite()));
                    point
                        .bucket_counts
                        .push((value as u64).saturating_sub(point.bucket_counts.iter().sum()));
                }
                None => point.count = value as u64,
            }
        }
        _ => {}
    }
    Some(())
}
