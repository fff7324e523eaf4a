//! Who holds a token. The cookie has an expiry that the token has signed, so any replica can check it, it ends when
//! the token changes, and it is no use as a token itself.

use std::time::UNIX_EPOCH;

use axum::http::{HeaderMap, header};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;
use txoutbox_core::Uuid;

use crate::headers::text;
use crate::{Site, Token, User, lock};

const LIFE_SECONDS: u64 = 8 * 3600;
/// Outboxes can have different tokens, so a cookie has a pass for each that was given.
const MOST_PASSES: usize = 8;
const MOST_REVOKED: usize = 1024;

fn same(given: &str, expected: &str) -> bool {
    given.as_bytes().ct_eq(expected.as_bytes()).into()
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A pass is `EXPIRY.NONCE.SIGNATURE`.
fn signed(token: &Token, claim: &str) -> Option<String> {
    let signer = Hmac::<Sha256>::new_from_slice(token.secret.as_bytes()).ok()?;
    let signature = signer.chain_update(format!("txoutbox {claim} {}", token.user.name)).finalize();
    Some(format!("{claim}.{}", const_hex::encode(signature.into_bytes())))
}

fn signer<'a>(site: &Site, pass: &str, tokens: &[&'a Token]) -> Option<&'a Token> {
    let (claim, expiry) = (pass.rsplit_once('.')?.0, pass.split_once('.')?.0.parse::<u64>().ok()?);
    let is_good = expiry > now() && !lock(&site.revoked_passes).iter().any(|revoked| revoked == pass);
    tokens
        .iter()
        .copied()
        .find(|token| is_good && signed(token, claim).is_some_and(|right| same(pass, &right)))
}

/// A browser may keep a cookie for each path, and only one can be taken from it.
pub(crate) fn revoke(site: &Site, tokens: &[&Token], headers: &HeaderMap) {
    for pass in passes(site, headers).filter(|pass| signer(site, pass, tokens).is_some()) {
        let mut revoked = lock(&site.revoked_passes);
        revoked.truncate(MOST_REVOKED - 1);
        revoked.push_front(pass.to_owned());
    }
}

/// Dashboards on one host share their cookies.
fn cookie_name(site: &Site) -> String {
    format!("outbox_session_{}", const_hex::encode(&site.name))
}

/// The newest first.
fn passes<'a>(site: &Site, headers: &'a HeaderMap) -> impl Iterator<Item = &'a str> {
    let (ours, lines) = (cookie_name(site), headers.get_all(header::COOKIE).iter());
    let cookies = lines.filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(';'));
    let values =
        cookies.filter_map(|cookie| cookie.trim().split_once('=')).filter(move |(name, _)| *name == ours);
    values.flat_map(|(_, value)| value.split_terminator('_')).take(MOST_PASSES)
}

pub(crate) fn token_of<'a>(secret: &str, tokens: &[&'a Token]) -> Option<&'a Token> {
    tokens.iter().copied().find(|token| same(secret.trim(), &token.secret))
}

pub(crate) fn user(site: &Site, tokens: &[&Token], headers: &HeaderMap) -> Option<User> {
    let bearer = text(headers, "authorization").and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = bearer
        .and_then(|(_, secret)| token_of(secret, tokens))
        .or_else(|| passes(site, headers).find_map(|pass| signer(site, pass, tokens)));
    token.map(|token| token.user.clone())
}

/// The cookie that gains a pass for this token, or with none loses them all.
pub(crate) fn cookie(site: &Site, token: Option<&Token>, headers: &HeaderMap) -> String {
    let new = token
        .and_then(|token| signed(token, &format!("{}.{}", now() + LIFE_SECONDS, Uuid::now_v7().simple())));
    let kept = new.iter().flat_map(|new| [&**new].into_iter().chain(passes(site, headers))).take(MOST_PASSES);
    let is_secure = text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"));
    format!(
        "{}={}; Max-Age={}; HttpOnly; SameSite=Strict{}",
        cookie_name(site),
        Vec::from_iter(kept).join("_"),
        if new.is_some() { LIFE_SECONDS } else { 0 },
        if is_secure { "; Secure" } else { "" }
    )
}
