//! The console's files. They hold no data, so they need no token.

use axum::extract::Path;
use axum::response::{IntoResponse, Redirect, Response};
use http::StatusCode;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};

use super::desk::{Answer, Failure};
use crate::call::ApprovalId;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embed {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../console/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "index.html",
    "style.css",
    "icon.svg",
    "app.js",
    "api.js",
    "dom.js",
    "charts.js",
    "overview.js",
    "decisions.js",
    "explain.js",
    "report.js",
    "approvals.js",
    "memory.js",
    "incident.js",
    "lineage.js",
    "fleet.js",
    "trace.js"
];

pub(super) async fn file(name: Option<Path<String>>) -> Response {
    let name = name.as_ref().map_or("index.html", |name| name.as_str());
    let Some((_, text)) = FILES.iter().find(|(own, _)| *own == name) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let media = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let headers = [
        (CONTENT_TYPE, media),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "no-referrer"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, *text).into_response()
}

/// Redirects are relative, so that they hold behind a proxy that adds a prefix.
pub(super) async fn home() -> Redirect {
    Redirect::to("console/")
}

/// The page that messages link to.
pub(super) async fn approval(Path(id): Path<String>) -> Answer<Redirect> {
    let id: ApprovalId = id.parse().map_err(Failure::bad)?;
    Ok(Redirect::to(&format!("../console/#/approvals/{id}")))
}

pub(super) async fn openapi() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], include_str!("../../../docs/admin-openapi.json"))
}
