//! The rows that a page's query selects.

use std::sync::Arc;
use std::time::SystemTime;

use txoutbox_core::Admin;
use txoutbox_core::admin::{Entry, Filter, State};

use crate::queries::{Cost, PageError};
use crate::text::digest;
use crate::visit::Visit;
use crate::watch::Member;

const TROUBLED: &[State] = &[State::Dead, State::Failing];

/// Reads a time with an offset, or else in UTC.
fn time(text: &str) -> Result<SystemTime, PageError> {
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse()?);
    let time = text.parse::<jiff::Timestamp>().or_else(|_| in_utc());
    time.and_then(SystemTime::try_from)
        .map_err(|_| PageError::Refused("Write a time like 2030-01-31T12:00, in UTC.".to_owned()))
}

impl Visit {
    /// Under a mask, a link names a key by one of its events, and an error always by its digest.
    pub(crate) async fn key(&self, member: &Member) -> Result<Option<String>, PageError> {
        let of_event = |name| Some((name, self.params.raw(name)?));
        let Some((which, event_id)) = of_event("key_of").or(of_event("order_key_of")) else {
            return self
                .params
                .get("key")
                .map(|key| self.require_a_user("a search by key").map(|()| key.to_owned()))
                .transpose();
        };
        self.require_a_user("a search by key")?;
        let entry = self.entry(member, event_id).await?;
        let key = entry.and_then(|entry| if which == "key_of" { entry.key } else { entry.order_key });
        key.map(Some).ok_or_else(|| {
            PageError::Refused(
                "The message that led to this key has gone. Search for the key itself.".to_owned(),
            )
        })
    }

    pub(crate) async fn filter(&self, member: &Member) -> Result<Filter, PageError> {
        let states = match self.params.get("state").map(str::trim) {
            None => TROUBLED.to_vec(),
            Some(all) if all.eq_ignore_ascii_case("all") => State::ALL.to_vec(),
            Some(name) => vec![name.parse().map_err(|error| PageError::Refused(format!("{error}.")))?],
        };
        if !states.iter().all(|state| TROUBLED.contains(state)) {
            self.require_a_user("a list of more than dead and failing messages")?;
        }
        let mut filter = Filter::default().states(&states);
        filter.topic = self.params.get("topic").map(str::to_owned);
        filter.event_type = self.params.get("type").map(str::to_owned);
        filter.key = self.key(member).await?;
        let time_of = |name| self.params.get(name).map(str::trim).map(time).transpose();
        filter.since = time_of("since")?;
        filter.until = time_of("until")?.into_iter().chain(time_of("as_of")?).min();
        if let Some(wanted) = self.params.get("error") {
            self.require_a_user("a search by error")?;
            let gone = || PageError::Refused("No message has that error any longer.".to_owned());
            let reading = member.watched.state.borrow().reading.clone().ok_or(PageError::Pending)?;
            let failure =
                reading.failures.iter().find(|failure| digest(&failure.error) == wanted).ok_or_else(gone)?;
            filter.error = Some(failure.error.clone());
        }
        Ok(filter)
    }

    pub(crate) fn before<T: std::str::FromStr>(&self) -> Result<Option<T>, PageError> {
        let before = self.params.get("before").map(str::parse).transpose();
        before.map_err(|_| PageError::Refused("The link to this page is damaged.".to_owned()))
    }

    pub(crate) async fn list(
        &self,
        member: &Member,
        filter: Filter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Vec<Entry>, PageError> {
        let is_narrowed = filter.key.is_some()
            || filter.topic.is_some()
            || filter.event_type.is_some()
            || filter.error.is_some()
            || filter.since.or(filter.until).is_some();
        let is_indexed = filter.event_ids.is_some()
            || !is_narrowed && [&[State::Dead], State::ALL].contains(&&filter.states[..]);
        let cost = if is_indexed { Cost::Indexed } else { Cost::Scan };
        self.query(member, cost, async move |admin: Arc<dyn Admin>| admin.list(&filter, before, limit).await)
            .await
    }
}
