//! From a query to its page.

use axum::http::StatusCode;
use axum::response::Response;
use txoutbox_core::admin::Filter;
use txoutbox_core::{Uuid, printable};

use crate::pages;
use crate::queries::PageError;
use crate::visit::Visit;
use crate::watch::Member;

pub(crate) async fn show(visit: Visit) -> Response {
    let page = match (&visit.member, visit.params.get("outbox")) {
        (Some(member), _) => of_member(&visit, member).await,
        (None, None) => Ok(pages::overview(&visit)),
        (None, Some(name)) => {
            let unknown =
                PageError::Refused(format!("There is no outbox or consumer named {}.", printable(name)));
            return pages::lacking(&visit, unknown, StatusCode::NOT_FOUND);
        }
    };
    page.unwrap_or_else(|error| {
        let has_failed =
            matches!((&error, visit.is_browser), (PageError::Failed(_), _) | (PageError::Pending, false));
        pages::lacking(
            &visit,
            error,
            if has_failed { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK },
        )
    })
}

async fn of_member(visit: &Visit, member: &Member) -> Result<Response, PageError> {
    match (visit.params.text("view"), visit.params.raw("id"), visit.params.get("find")) {
        ("messages", ..) => pages::messages(visit, member).await,
        ("audit", ..) => pages::audit(visit, member).await,
        ("key", ..) => pages::key(visit, member, visit.key(member).await?.unwrap_or_default()).await,
        (_, Some(event_id), _) => {
            let gone = "This message is no longer here. It was discarded, handled by its consumer, or deleted after it was published.";
            if let Some(entry) = visit.entry(member, event_id).await? {
                return pages::message(visit, member, entry).await;
            }
            let handled = pages::handled(visit, member, event_id).await?;
            Err(PageError::Refused(handled.unwrap_or_else(|| gone.to_owned())))
        }
        (_, _, Some(typed)) if !typed.trim().is_empty() => match visit.entry(member, typed.trim()).await? {
            Some(entry) => pages::message(visit, member, entry).await,
            None => {
                // A producer's ids can look like keys, whose page must not be hidden.
                if typed.trim().parse::<Uuid>().is_ok()
                    && let Some(handled) = pages::handled(visit, member, typed.trim()).await?
                {
                    return Err(PageError::Refused(handled));
                }
                let as_typed = || visit.list(member, Filter::default().key(typed), None, 1);
                let has_its_spaces = typed != typed.trim() && !as_typed().await?.is_empty();
                pages::key(visit, member, if has_its_spaces { typed } else { typed.trim() }.to_owned()).await
            }
        },
        _ => Ok(pages::status(visit, member).await),
    }
}
