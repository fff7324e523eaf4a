//! Who may act, and from where.

use axum::http::{HeaderMap, HeaderValue, header};
use axum::response::Response;
use subtle::ConstantTimeEq;

use crate::Dashboard;

/// The page has no script, and loads nothing.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; \
                      base-uri 'none'; frame-ancestors 'none'";

pub(crate) async fn harden(mut response: Response) -> Response {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Browsers say where a request comes from. One that says nothing is not from a browser.
pub(crate) fn is_cross_site(headers: &HeaderMap) -> bool {
    match (text(headers, "sec-fetch-site"), text(headers, "origin")) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin.split_once("://").map(|(_, host)| host) != text(headers, "host"),
        (None, None) => false,
    }
}

pub(crate) fn same(given: &str, expected: &str) -> bool {
    given.as_bytes().ct_eq(expected.as_bytes()).into()
}

/// Dashboards on one host share their cookies, and may have different tokens.
fn cookie_name(dashboard: &Dashboard) -> String {
    format!("outbox_token_{}", const_hex::encode(&dashboard.name))
}

pub(crate) fn has_token(dashboard: &Dashboard, headers: &HeaderMap) -> bool {
    let Some(token) = dashboard.token.as_deref() else { return false };
    let bearer = text(headers, "authorization").and_then(|value| value.split_once(' '));
    let cookies = headers.get_all(header::COOKIE).iter().filter_map(|value| value.to_str().ok());
    let mut cookies =
        cookies.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
    bearer.is_some_and(|(scheme, given)| scheme.eq_ignore_ascii_case("bearer") && same(given, token))
        || cookies
            .any(|(name, given)| name == cookie_name(dashboard) && same(given, &const_hex::encode(token)))
}

/// The cookie that keeps a token, or that removes it.
pub(crate) fn cookie(dashboard: &Dashboard, token: Option<&str>, headers: &HeaderMap) -> String {
    let secure = text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"));
    format!(
        "{}={}; Max-Age={}; HttpOnly; SameSite=Strict{}",
        cookie_name(dashboard),
        token.map(const_hex::encode).unwrap_or_default(),
        if token.is_some() { 8 * 3600 } else { 0 },
        if secure { "; Secure" } else { "" }
    )
}
