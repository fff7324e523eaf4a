//! From a query to its page.

use axum::http::StatusCode;
use axum::response::Response;
use txoutbox_core::admin::Filter;
use txoutbox_core::printable;

use crate::lookups::Gap;
use crate::pages;
use crate::visit::Visit;
use crate::watch::Member;

pub(crate) async fn show(visit: Visit) -> Response {
    let page = match (&visit.member, visit.place.get("outbox")) {
        (Some(member), _) => of_member(&visit, member).await,
        (None, None) => Ok(pages::overview(&visit)),
        (None, Some(name)) => {
            let unknown = Gap::Refused(format!("There is no outbox or consumer named {}.", printable(name)));
            return pages::lacking(&visit, unknown, StatusCode::NOT_FOUND);
        }
    };
    page.unwrap_or_else(|gap| {
        let has_failed = matches!((&gap, visit.is_browser), (Gap::Failed(_), _) | (Gap::Running(_), false));
        pages::lacking(&visit, gap, if has_failed { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK })
    })
}

async fn of_member(visit: &Visit, member: &Member) -> Result<Response, Gap> {
    match (visit.place.text("view"), visit.place.raw("id"), visit.place.get("find")) {
        ("messages", ..) => pages::messages(visit, member).await,
        ("audit", ..) => pages::audit(visit, member).await,
        ("key", ..) => pages::key(visit, member, visit.key(member).await?.unwrap_or_default()).await,
        (_, Some(event_id), _) => {
            let gone = "This message is no longer here. It was discarded, handled by its consumer, or deleted after it was published.";
            pages::message(
                visit,
                member,
                visit.entry(member, event_id).await?.ok_or(Gap::Refused(gone.to_owned()))?,
            )
            .await
        }
        (_, _, Some(typed)) if !typed.trim().is_empty() => match visit.entry(member, typed.trim()).await? {
            Some(entry) => pages::message(visit, member, entry).await,
            None => {
                let as_typed = || visit.list(member, Filter::default().key(typed), None, 1);
                let has_its_spaces = typed != typed.trim() && !as_typed().await?.value.is_empty();
                pages::key(visit, member, if has_its_spaces { typed } else { typed.trim() }.to_owned()).await
            }
        },
        _ => Ok(pages::status(visit, member).await),
    }
}
