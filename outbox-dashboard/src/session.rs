//! Who holds a token. A cookie has only random passes, which this process remembers, so a session that it has
//! ended or forgotten cannot come back.

use std::collections::VecDeque;
use std::time::Duration;

use axum::http::{HeaderMap, header};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use sha2::Sha256;
use subtle::ConstantTimeEq;
use tokio::time::Instant;
use txoutbox_core::Uuid;

use crate::headers::text;
use crate::user::{Token, User};

const LIFE: Duration = Duration::from_secs(8 * 3600);
/// Outboxes can have different tokens, so a cookie has a pass for each that was given.
const MOST_PASSES: usize = 8;
const MOST_SESSIONS: usize = 1024;

fn same(given: &str, expected: &str) -> bool {
    given.as_bytes().ct_eq(expected.as_bytes()).into()
}

pub(crate) fn token_of<'a>(secret: &str, tokens: &[&'a Token]) -> Option<&'a Token> {
    tokens.iter().copied().find(|token| same(secret.trim(), &token.secret))
}

/// A UUID alone is partly a time. With the token as its key, nobody who lacks that can guess it.
fn new_pass(token: &Token) -> Option<String> {
    let signer = Hmac::<Sha256>::new_from_slice(token.secret.as_bytes()).ok()?;
    Some(const_hex::encode(signer.chain_update(Uuid::now_v7()).finalize().into_bytes()))
}

/// What a request has to show for itself.
pub(crate) struct Credentials {
    bearer: Option<String>,
    /// The tokens that opened its sessions, the newest first.
    unlocked: Vec<Token>,
}

impl Credentials {
    /// Who it is where these tokens count. So a session is of no use once its token has changed.
    pub(crate) fn user(&self, tokens: &[&Token]) -> Option<User> {
        let of_bearer = self.bearer.as_deref().and_then(|secret| token_of(secret, tokens));
        let token = of_bearer.or_else(|| self.unlocked.iter().find(|token| tokens.contains(token)))?;
        Some(token.user.clone())
    }
}

struct Session {
    pass: String,
    token: Token,
    began: Instant,
}

pub(crate) struct Sessions {
    cookie_name: String,
    /// The newest first.
    open: Mutex<VecDeque<Session>>,
}

impl Sessions {
    /// Dashboards on one host share their cookies, so the cookie is named after the dashboard.
    pub(crate) fn new(dashboard: &str) -> Self {
        Self {
            cookie_name: format!("outbox_passes_{}", const_hex::encode(dashboard)),
            open: Mutex::default(),
        }
    }

    pub(crate) fn credentials(&self, headers: &HeaderMap) -> Credentials {
        let authorization = text(headers, "authorization").and_then(|value| value.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let mut open = self.open.lock();
        open.retain(|session| session.began.elapsed() < LIFE);
        let passes = self.passes(headers);
        let own = passes.iter().filter_map(|pass| open.iter().find(|session| same(pass, &session.pass)));
        Credentials {
            bearer: bearer.map(|(_, secret)| secret.to_owned()),
            unlocked: own.map(|session| session.token.clone()).collect(),
        }
    }

    /// Opens a session, and returns the request's cookie with its pass added.
    pub(crate) fn begin(&self, token: &Token, headers: &HeaderMap) -> Option<String> {
        let pass = new_pass(token)?;
        let mut passes = self.passes(headers);
        passes.insert(0, &pass);
        // Lock could not reach a pass that has left the cookie.
        self.close(passes.get(MOST_PASSES..).unwrap_or_default());
        passes.truncate(MOST_PASSES);
        let cookie = self.cookie(&passes.join("_"), LIFE, headers);

        let mut open = self.open.lock();
        open.push_front(Session { pass, token: token.clone(), began: Instant::now() });
        open.truncate(MOST_SESSIONS);
        Some(cookie)
    }

    /// Ends all of the request's sessions, and returns a cookie that deletes its own.
    pub(crate) fn end(&self, headers: &HeaderMap) -> String {
        self.close(&self.passes(headers));
        self.cookie("", Duration::ZERO, headers)
    }

    fn close(&self, passes: &[&str]) {
        self.open.lock().retain(|session| !passes.iter().any(|pass| same(pass, &session.pass)));
    }

    /// The newest first.
    fn passes<'a>(&self, headers: &'a HeaderMap) -> Vec<&'a str> {
        let lines = headers.get_all(header::COOKIE).iter().filter_map(|line| line.to_str().ok());
        let cookies =
            lines.flat_map(|line| line.split(';')).filter_map(|cookie| cookie.trim().split_once('='));
        let own = cookies.filter(|(name, _)| *name == self.cookie_name);
        own.flat_map(|(_, value)| value.split_terminator('_')).take(MOST_PASSES).collect()
    }

    /// A reverse proxy may add a prefix that we never see, so only the root is sure to cover every page.
    fn cookie(&self, value: &str, life: Duration, headers: &HeaderMap) -> String {
        let is_secure = text(headers, "origin").is_some_and(|origin| origin.starts_with("https://"));
        format!(
            "{}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Strict{}",
            self.cookie_name,
            life.as_secs(),
            if is_secure { "; Secure" } else { "" }
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_session_ends_with_its_token_and_after_eight_hours() {
        let sessions = Sessions::new("outbox");
        let token = Token::new("sesame", User::operator("ops"));
        let changed = Token::new("barley", User::operator("ops"));
        let cookie = sessions.begin(&token, &HeaderMap::new()).unwrap();
        let headers = HeaderMap::from_iter([(header::COOKIE, cookie.parse().unwrap())]);
        assert_eq!(sessions.credentials(&headers).user(&[&token]), Some(User::operator("ops")));
        assert_eq!(sessions.credentials(&headers).user(&[&changed]), None);
        tokio::time::advance(LIFE).await;
        assert_eq!(sessions.credentials(&headers).user(&[&token]), None);
    }
}
