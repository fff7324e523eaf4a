//! The rows that a page's query selects.

use std::sync::Arc;
use std::time::SystemTime;

use txoutbox_core::Admin;
use txoutbox_core::admin::{Entry, Filter, State};

use crate::lookups::{Cost, Found, Gap};
use crate::text::digest;
use crate::visit::Visit;
use crate::watch::Member;

const TROUBLED: &[State] = &[State::Dead, State::Failing];

/// With an offset, or else in UTC.
fn time(text: &str) -> Result<SystemTime, Gap> {
    let in_utc = || {
        text.parse::<jiff::civil::DateTime>()?.to_zoned(jiff::tz::TimeZone::UTC).map(|time| time.timestamp())
    };
    let time = text.parse::<jiff::Timestamp>().or_else(|_| in_utc());
    time.map(Into::into).map_err(|_| Gap::Refused("Write a time like 2030-01-31T12:00, in UTC.".to_owned()))
}

/// Tells one filter's lookups from another's. Its `Debug` leaves out the key.
pub(crate) fn name_of(filter: &Filter) -> String {
    format!("{:?}", (filter, &filter.key, &filter.error, filter.since, filter.until))
}

impl Visit {
    /// Under a mask, a link names a key by one of its events, and an error always by its digest.
    pub(crate) async fn key(&self, member: &Member) -> Result<Option<String>, Gap> {
        let of_event = |name| Some((name, self.place.raw(name)?));
        let Some((which, event_id)) = of_event("key_of").or(of_event("order_key_of")) else {
            return self
                .place
                .get("key")
                .map(|key| self.require_a_user("a search by key").map(|()| key.to_owned()))
                .transpose();
        };
        self.require_a_user("a search by key")?;
        let entry = self.entry(member, event_id).await?;
        let key = entry.and_then(|entry| if which == "key_of" { entry.key } else { entry.order_key });
        key.map(Some).ok_or_else(|| {
            Gap::Refused("The message that led to this key has gone. Search for the key itself.".to_owned())
        })
    }

    pub(crate) async fn filter(&self, member: &Member) -> Result<Filter, Gap> {
        let states = match self.place.get("state").map(str::trim) {
            None => TROUBLED.to_vec(),
            Some(all) if all.eq_ignore_ascii_case("all") => State::ALL.to_vec(),
            Some(name) => vec![name.parse().map_err(|error| Gap::Refused(format!("{error}.")))?],
        };
        if !states.iter().all(|state| TROUBLED.contains(state)) {
            self.require_a_user("a list of more than dead and failing messages")?;
        }
        let mut filter = Filter::default().states(&states);
        (filter.topic, filter.key) = (self.place.get("topic").map(str::to_owned), self.key(member).await?);
        let [since, until, pinned] =
            ["since", "until", "as_of"].map(|name| self.place.get(name).map(str::trim).map(time).transpose());
        (filter.since, filter.until) = (since?, until?.into_iter().chain(pinned?).min());
        if let Some(wanted) = self.place.get("error") {
            self.require_a_user("a search by error")?;
            let gone = || Gap::Refused("No message has that error any longer.".to_owned());
            let reading = member.watched.state.borrow().reading.clone().ok_or(Gap::Running(0.0))?;
            let failure =
                reading.failures.iter().find(|failure| digest(&failure.error) == wanted).ok_or_else(gone)?;
            filter.error = Some(failure.error.clone());
        }
        Ok(filter)
    }

    pub(crate) fn before<T: std::str::FromStr>(&self) -> Result<Option<T>, Gap> {
        let before = self.place.get("before").map(str::parse).transpose();
        before.map_err(|_| Gap::Refused("The link to this page is damaged.".to_owned()))
    }

    pub(crate) async fn list(
        &self,
        member: &Member,
        filter: Filter,
        before: Option<i64>,
        limit: usize,
    ) -> Result<Found<Vec<Entry>>, Gap> {
        let is_narrowed = filter.key.is_some()
            || filter.topic.is_some()
            || filter.error.is_some()
            || filter.since.or(filter.until).is_some();
        let is_indexed = filter.event_ids.is_some()
            || !is_narrowed && [&[State::Dead], State::ALL].contains(&&filter.states[..]);
        let name = (
            format!("list {} {before:?} {limit}", name_of(&filter)),
            if is_indexed { Cost::Indexed } else { Cost::Scan },
        );
        self.look(member, name, async move |admin: Arc<dyn Admin>| admin.list(&filter, before, limit).await)
            .await
    }
}
