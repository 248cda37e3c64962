//! Logs on standard error, and traces over OTLP when the standard `OTEL_` variables name a receiver.

use indicatif::MultiProgress;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState, TracerProvider};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::{EnvFilter, Targets};
use tracing_subscriber::prelude::*;
use trailgate_protocol::batch::BatchId;

/// Every progress bar belongs to this, so that log lines do not tear them.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write(line))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends the last traces when dropped.
pub struct Telemetry(Option<SdkTracerProvider>);

/// `level` applies unless `TRAILGATE_LOG` says otherwise.
pub fn start(level: &str) -> Telemetry {
    let has_receiver = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        .iter()
        .any(|name| std::env::var_os(name).is_some());
    let exporter = has_receiver.then(|| opentelemetry_otlp::SpanExporter::builder().with_http().build());
    let exporter =
        exporter.and_then(|built| built.inspect_err(|error| eprintln!("traces are not exported: {error}")).ok());
    let provider = exporter.map(|exporter| {
        let service = std::env::var("OTEL_SERVICE_NAME").unwrap_or_else(|_| "trailgate".into());
        let resource = Resource::builder().with_service_name(service).build();
        SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build()
    });
    let traces = provider.as_ref().map(|provider| {
        let ours = Targets::new().with_target("trailgate", Level::DEBUG);
        tracing_opentelemetry::layer().with_tracer(provider.tracer("trailgate")).with_filter(ours)
    });
    let filter =
        EnvFilter::try_from_env("TRAILGATE_LOG").unwrap_or_else(|_| EnvFilter::new(format!("trailgate={level}")));
    let logs = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false)
        .with_ansi(io::stderr().is_terminal())
        .with_writer(|| AboveBars);
    tracing_subscriber::registry().with(logs.with_filter(filter)).with(traces).init();
    Telemetry(provider)
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.as_ref().map(SdkTracerProvider::shutdown) {
            eprintln!("the last traces were not exported: {error}");
        }
    }
}

/// Puts `span` in the trace of one batch. The batch's id is the trace's, so every node arrives at it alone.
pub fn of_batch(span: Span, batch: BatchId) -> Span {
    if !span.is_disabled() {
        let trace = TraceId::from(u128::from(batch.epoch) << 64 | u128::from(batch.sequence));
        let root = SpanContext::new(trace, SpanId::from(batch.epoch | 1), TraceFlags::SAMPLED, true, TraceState::NONE);
        // This fails only where no traces are exported.
        let _ = span.set_parent(opentelemetry::Context::new().with_remote_span_context(root));
    }
    span
}
